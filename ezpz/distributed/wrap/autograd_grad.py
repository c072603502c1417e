"""Decides what `torch.autograd.grad` gives for a wrapped model's weights.

An adaptive loss weight wants the gradient of the joined batch, and a meta-learner's inner step that
of the rank's own task. The call looks the same, so the user says which. Only a gradient that stays
in the graph is known to be a part of the rank's own loss.
"""

import torch
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from ezpz.common.errors import EzpzError
from ezpz.distributed.busy_time import waiting_for_ranks
from ezpz.distributed.collective_schedule import CollectiveIssuer, ScheduledCollective
from ezpz.distributed.process_groups import MeshGroups, all_reduce_over_groups, count_ranks
from ezpz.torch_private import disable_dynamo, is_inside_autograd_grad

_NEW_TENSOR = 2**62


class AutogradGradAverager(CollectiveIssuer):
    """Makes `torch.autograd.grad` give the ranks' mean gradient, this rank's own, or an error."""

    def __init__(
        self, owner: CollectiveIssuer, groups: MeshGroups, device: torch.device, rule: str | None
    ) -> None:
        super().__init__(owner.schedule, owner)
        self._groups, self._device, self._rule = groups, device, rule
        self._names: dict[int, str] = {}

    def hook_parameter(self, leaf: torch.Tensor, number: int, name: str) -> RemovableHandle:
        """Hook a parameter to intercept `torch.autograd.grad`. `number` is its id on all ranks."""
        self._names[number] = name

        def on_gradient(gradient: torch.Tensor) -> torch.Tensor | None:
            return self._apply_rule(gradient, number) if is_inside_autograd_grad() else None

        is_trainable = leaf.requires_grad
        handle: RemovableHandle = leaf.requires_grad_(True).register_hook(on_gradient)
        leaf.requires_grad_(is_trainable)
        torch.utils.hooks.unserializable_hook(on_gradient)  # Or pickling the model would warn.
        return handle

    @disable_dynamo
    def _apply_rule(self, gradient: torch.Tensor | None, number: int) -> torch.Tensor | None:
        if self._rule is None and not torch.is_grad_enabled():
            raise EzpzError(
                f"torch.autograd.grad was asked for the gradient of {self._names[number]}; give "
                "wrap_model autograd_grad='mean' for that of the joined batch, or 'local' for that "
                "of each rank's own"
            )
        if self._rule != "mean" or gradient is None or isinstance(gradient, DTensor):
            return None
        # The value is the mean. The rank's own derivative of it is averaged in the end.
        return self.mean_over_ranks(gradient, number) + (gradient - gradient.detach())

    def mean_over_ranks(self, gradient: torch.Tensor, number: int = _NEW_TENSOR) -> torch.Tensor:
        """Return a gradient's mean over the ranks, all of which must ask for it."""
        dtype = torch.promote_types(gradient.dtype, torch.float32)
        detail = (number, tuple(gradient.shape), str(dtype).removeprefix("torch."))
        self.schedule.wait_for_turn(ScheduledCollective(self.number, "mean", detail))
        own = gradient.detach().to(self._device, dtype, copy=True).contiguous()
        with waiting_for_ranks:
            all_reduce_over_groups(own, self._groups)
        return own.div_(count_ranks(self._groups)).to(gradient)

    def join_collective(self, collective: ScheduledCollective) -> bool:
        _, shape, dtype = collective.detail
        zeros = torch.zeros(shape, dtype=getattr(torch, dtype), device=self._device)
        all_reduce_over_groups(zeros, self._groups)
        return False

    def explain_skipped_call(self, collective: ScheduledCollective) -> str:
        if collective.detail[0] == _NEW_TENSOR:
            return "only some ranks train a copy of a sharded weight; make it before wrap_model"
        return (
            f"only some ranks ask torch.autograd.grad for the mean gradient of "
            f"{self._names[collective.detail[0]]}; ask on all, or use autograd_grad='local'"
        )
