"""Combines the buffers that ranks update from their own batches, by the rule the user names."""

import dataclasses
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ezpz.common.errors import EzpzError
from ezpz.distributed.busy_time import waiting_for_ranks
from ezpz.distributed.collective_schedule import CollectiveIssuer, ScheduledCollective
from ezpz.distributed.model_tensors import TensorSlot, find_tensor_slots, strip_wrapper_prefixes
from ezpz.distributed.process_groups import (
    MeshGroups,
    all_reduce_over_groups,
    broadcast_over_groups,
    count_ranks,
)
from ezpz.torch_private import InstanceNormBase

BufferRules = str | Mapping[str, str] | None

_RULES = ("mean", "sum", "max", "min", "first", "local")


def choose_buffer_reductions(model: nn.Module, rules: BufferRules) -> dict[TensorSlot, str]:
    """Return how each buffer is combined across ranks, from `wrap_model`'s `buffers` argument."""
    patterns = {"*": rules} if isinstance(rules, str) else dict(rules or {})
    buffers = [slot for slot in find_tensor_slots(model) if not slot.is_parameter]
    # An instance norm's running statistics are means over the batch.
    chosen = {slot: "mean" for slot in buffers if isinstance(slot.module, InstanceNormBase)}
    for pattern, rule in patterns.items():
        if rule not in _RULES:
            raise EzpzError(f"buffers has the rule {rule!r}; use one of {', '.join(_RULES)}")
        matches = {slot: rule for slot in buffers if _matches(slot, pattern)}
        if not matches and pattern != "*":
            raise EzpzError(
                f"buffers has {pattern!r}, which is no buffer of this model; give a name from "
                "model.named_buffers(), or a pattern such as 'layers.*.count'"
            )
        chosen |= matches
    return chosen


def _matches(slot: TensorSlot, pattern: str) -> bool:
    if pattern == "*":  # A buffer that is never saved is usually a cache, of any size.
        return slot.in_state_dict
    return any(fnmatch.fnmatchcase(strip_wrapper_prefixes(name), pattern) for name in slot.names)


@dataclasses.dataclass
class _Buffer:
    slot: TensorSlot
    rule: str
    before: torch.Tensor | None = None
    """For a sum, the value that the ranks last had in common."""


class BufferSynchronizer(CollectiveIssuer):
    """Makes a model's buffers equal on all ranks again, after each has run its own batch."""

    def __init__(
        self, owner: CollectiveIssuer, groups: MeshGroups, rules: Mapping[TensorSlot, str]
    ) -> None:
        super().__init__(owner.schedule, owner)
        self._groups = groups
        self.buffers = [_Buffer(slot, rule) for slot, rule in rules.items() if rule != "local"]

    def before_forward(self) -> None:
        """Reduce across ranks the buffers that may have changed since the last forward pass."""
        self._combine("mean", "max", "min")
        for buffer in self.buffers:
            if buffer.rule == "sum":
                buffer.before = buffer.slot.tensor.detach().clone()

    def after_forward(self) -> None:
        """Combine the changes that the ranks' forward passes have made to the buffers."""
        self._combine(*_RULES)

    def _combine(self, *rules: str) -> None:
        if any(buffer.rule in rules for buffer in self.buffers):
            collective = ScheduledCollective(self.number, "combine", rules, order=2)
            self.schedule.wait_for_turn(collective)
            self.join_collective(collective)

    @torch.no_grad()
    def join_collective(self, collective: ScheduledCollective) -> bool:
        alike: dict[tuple[str, torch.dtype], list[_Buffer]] = {}
        for buffer in self.buffers:
            if buffer.rule in collective.detail:
                alike.setdefault((buffer.rule, buffer.slot.tensor.dtype), []).append(buffer)
        for (rule, _), buffers in alike.items():
            tensors = [buffer.slot.tensor for buffer in buffers]
            flat = _flat(tensors)
            if rule == "sum":
                befores = [buffer.before for buffer in buffers]
                base = flat if any(before is None for before in befores) else _flat(befores)
                flat = base + self._combined(flat - base, rule)
            else:
                flat = self._combined(flat, rule)
            parts = flat.split([tensor.numel() for tensor in tensors])
            for tensor, values in zip(tensors, parts, strict=True):
                if all(tensor.stride()):  # An expanded tensor cannot be written to.
                    tensor.data.copy_(values.view(tensor.shape))  # Autograd may have saved it.
        for buffer in self.buffers:
            buffer.before = None
        return True

    @waiting_for_ranks
    def _combined(self, flat: torch.Tensor, rule: str) -> torch.Tensor:
        if rule == "first":
            return broadcast_over_groups(flat, self._groups)
        if rule != "mean":
            return all_reduce_over_groups(flat, self._groups, getattr(dist.ReduceOp, rule.upper()))
        total, ranks = all_reduce_over_groups(flat, self._groups), count_ranks(self._groups)
        return total / ranks if total.is_floating_point() else total // ranks

    def explain_skipped_call(self, collective: ScheduledCollective) -> str:
        return "the ranks call a model with rules for its buffers unequally often; call it alike"


def _flat(tensors: Sequence[Any]) -> torch.Tensor:
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    if flat.is_floating_point():
        return flat.to(torch.promote_types(flat.dtype, torch.float32))
    return flat if flat.is_complex() else flat.long()
