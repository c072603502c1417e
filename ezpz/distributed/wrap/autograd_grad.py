"""What `torch.autograd.grad` gives for a wrapped model's weights.

An adaptive loss weight wants the gradient of the joined batch, and a meta-learner's inner step that
of the rank's own task. The call looks the same, so the user says which. Only a gradient that stays
in the graph is known to be a part of the rank's own loss.
"""

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from ezpz.common.errors import EzpzError
from ezpz.distributed.busy_time import waiting_for_ranks
from ezpz.distributed.collective_schedule import ScheduledCollective, ScheduleParticipant

RULES = (None, "mean", "local")

_NEW_TENSOR = 2**62


class AutogradGrad(ScheduleParticipant):
    """Applies `wrap_model`'s `autograd_grad` rule."""

    def __init__(
        self,
        owner: ScheduleParticipant,
        groups: list[dist.ProcessGroup],
        device: torch.device,
        rule: str | None,
    ) -> None:
        super().__init__(owner.schedule, owner)
        self._groups, self._device, self._rule = groups, device, rule
        self._names: dict[int, str] = {}

    def watch(self, leaf: torch.Tensor, number: int, name: str) -> RemovableHandle:
        """Hook a parameter, which has this `number` on all ranks."""
        self._names[number] = name

        def on_gradient(gradient: torch.Tensor) -> torch.Tensor | None:
            try:  # It refuses to answer for a leaf whose gradient is returned and not stored.
                torch._C._will_engine_execute_node(torch._C._current_autograd_node())
            except RuntimeError:
                return self._answer(gradient, number)
            return None

        is_trainable = leaf.requires_grad
        handle: RemovableHandle = leaf.requires_grad_(True).register_hook(on_gradient)
        leaf.requires_grad_(is_trainable)
        # Or pickling the model would warn of it.
        torch.utils.hooks.unserializable_hook(on_gradient)
        return handle

    @_disable_dynamo
    def _answer(self, gradient: torch.Tensor | None, number: int) -> torch.Tensor | None:
        if self._rule is None and not torch.is_grad_enabled():
            raise EzpzError(
                f"torch.autograd.grad was asked for the gradient of {self._names[number]}; give "
                "wrap_model autograd_grad='mean' for that of the joined batch, or 'local' for that "
                "of each rank's own"
            )
        if self._rule != "mean" or gradient is None or isinstance(gradient, DTensor):
            return None
        # The value is the mean. The rank's own derivative of it is averaged in the end.
        return self.mean(gradient, number) + (gradient - gradient.detach())

    def mean(self, gradient: torch.Tensor, number: int = _NEW_TENSOR) -> torch.Tensor:
        """Return the mean over the ranks, all of which must ask for it."""
        dtype = torch.promote_types(gradient.dtype, torch.float32)
        detail = (number, tuple(gradient.shape), str(dtype).removeprefix("torch."))
        self.schedule.reach(ScheduledCollective(self.number, "mean", detail))
        own = gradient.detach().to(self._device, dtype, copy=True).contiguous()
        return self._averaged(own).to(gradient)

    @waiting_for_ranks
    def _averaged(self, tensor: torch.Tensor) -> torch.Tensor:
        for group in self._groups:
            dist.all_reduce(tensor, group=group)
            tensor /= group.size()
        return tensor

    def serve(self, operation: ScheduledCollective) -> bool:
        _, shape, dtype = operation.detail
        self._averaged(torch.zeros(shape, dtype=getattr(torch, dtype), device=self._device))
        return False

    def explain_spoilt(self, operation: ScheduledCollective) -> str:
        if operation.detail[0] == _NEW_TENSOR:
            return "only some ranks train a copy of a sharded weight; make it before wrap_model"
        return (
            f"only some ranks ask torch.autograd.grad for the mean gradient of "
            f"{self._names[operation.detail[0]]}; ask on all, or use autograd_grad='local'"
        )
