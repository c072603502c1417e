"""Combines the buffers that ranks update from their own batches, in the way that the user names."""

import dataclasses
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ezpz.common.errors import EzpzError
from ezpz.distributed.busy_time import waiting_for_ranks
from ezpz.distributed.collective_schedule import ScheduledCollective, ScheduleParticipant
from ezpz.distributed.model_tensors import TensorSlot, find_tensor_slots, strip_wrapper_prefixes

BufferRules = str | Mapping[str, str] | None

_RULES = ("mean", "sum", "max", "min", "first", "local")


def choose_rules(model: nn.Module, rules: BufferRules) -> dict[TensorSlot, str]:
    """Return the rule of each buffer that has one."""
    patterns = {"*": rules} if isinstance(rules, str) else dict(rules or {})
    buffers = [slot for slot in find_tensor_slots(model) if not slot.is_parameter]
    # Its running statistics are means over the batch.
    instance_norm = nn.modules.instancenorm._InstanceNorm
    chosen = {slot: "mean" for slot in buffers if isinstance(slot.places[0][0], instance_norm)}
    for pattern, rule in patterns.items():
        if rule not in _RULES:
            raise EzpzError(f"buffers has the rule {rule!r}; use one of {', '.join(_RULES)}")
        matches = [
            slot
            for slot in buffers
            if any(
                fnmatch.fnmatchcase(strip_wrapper_prefixes(name), pattern) for name in slot.names
            )
            # One that is never saved is usually a cache, whose size may differ by rank.
            and (slot.is_saved or pattern != "*")
        ]
        if not matches and pattern != "*":
            raise EzpzError(
                f"buffers has {pattern!r}, which is no buffer of this model; give a name from "
                "model.named_buffers(), or a pattern such as 'layers.*.count'"
            )
        chosen.update(dict.fromkeys(matches, rule))
    return chosen


@dataclasses.dataclass
class _Buffer:
    slot: TensorSlot
    rule: str
    before: torch.Tensor | None = None
    """For a sum, the value that the ranks last had in common."""


class BufferCombiner(ScheduleParticipant):
    """Gives all ranks the same buffers again, after each has run its own batch."""

    def __init__(
        self,
        owner: ScheduleParticipant,
        groups: Sequence[dist.ProcessGroup],
        rules: Mapping[TensorSlot, str],
    ) -> None:
        super().__init__(owner.schedule, owner)
        self._groups = groups
        self.buffers = [_Buffer(slot, rule) for slot, rule in rules.items() if rule != "local"]

    def before_forward(self) -> None:
        """The program may have updated, loaded or reset them since the last call."""
        self._combine("mean", "max", "min")
        for buffer in self.buffers:
            if buffer.rule == "sum":
                buffer.before = buffer.slot.tensor.detach().clone()

    def after_forward(self) -> None:
        self._combine(*_RULES)

    def _combine(self, *rules: str) -> None:
        if any(buffer.rule in rules for buffer in self.buffers):
            operation = ScheduledCollective(self.number, "combine", rules, order=2)
            self.schedule.reach(operation)
            self.serve(operation)

    @torch.no_grad()
    def serve(self, operation: ScheduledCollective) -> bool:
        alike: dict[tuple[str, torch.dtype], list[_Buffer]] = {}
        for buffer in self.buffers:
            if buffer.rule in operation.detail:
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
            for tensor, values in zip(
                tensors, flat.split([t.numel() for t in tensors]), strict=True
            ):
                if all(tensor.stride()):  # An expanded tensor cannot be written to.
                    tensor.data.copy_(values.view(tensor.shape))  # Autograd may have saved it.
        for buffer in self.buffers:
            buffer.before = None
        return True

    @waiting_for_ranks
    def _combined(self, flat: torch.Tensor, rule: str) -> torch.Tensor:
        for group in self._groups:
            if rule == "first":
                dist.broadcast(flat, dist.get_global_rank(group, 0), group)
            else:
                dist.all_reduce(
                    flat, getattr(dist.ReduceOp, rule.replace("mean", "sum").upper()), group
                )
            if rule == "mean":
                flat = flat / group.size() if flat.is_floating_point() else flat // group.size()
        return flat

    def explain_spoilt(self, operation: ScheduledCollective) -> str:
        return "the ranks call a model with rules for its buffers unequally often; call it alike"


def _flat(tensors: Sequence[Any]) -> torch.Tensor:
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    if flat.is_floating_point():
        return flat.to(torch.promote_types(flat.dtype, torch.float32))
    return flat if flat.is_complex() else flat.long()
