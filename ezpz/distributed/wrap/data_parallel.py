"""What DDP and FSDP have in common: the tensors that every rank holds whole, and their upkeep."""

import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from ezpz.common.errors import EzpzError
from ezpz.distributed.collective_schedule import CollectiveSchedule, ScheduleParticipant, StepPhase
from ezpz.distributed.model_tensors import TensorSlot, find_tensor_slots
from ezpz.distributed.wrap.autograd_grad import AutogradGrad
from ezpz.distributed.wrap.batch_norm import (
    JoinedBatchNorm,
    UnwrappedBatchNorms,
    is_joinable,
    with_rule,
)
from ezpz.distributed.wrap.buffers import BufferCombiner, BufferRules, choose_rules
from ezpz.distributed.wrap.gradient_reducer import GradientReducer
from ezpz.distributed.wrap.precision import BATCH_NORM

CHANGE_ALIKE = (
    "change weights and gradients alike on all ranks, with the same random numbers, and combine "
    "what comes from a rank's own batch with ezpz.all_reduce"
)
IF_MEANT = "If the ranks are meant to differ, give wrap_model check_replicas=False"


class WrapOptions(NamedTuple):
    """The arguments of `wrap_model` that hold under both DDP and FSDP."""

    keep_dtype: bool = False
    buffers: BufferRules = None
    check_replicas: bool = True
    autograd_grad: str | None = None


class DataParallelManager(ScheduleParticipant):
    """Keeps one model's replicated parameters and its buffers the same on all ranks."""

    registrations = 0
    """How often any module has been given a parameter or a child."""
    ownership = 0
    """Grows when a model is wrapped, or gives up parameters."""

    def __init__(
        self,
        model: nn.Module,
        schedule: CollectiveSchedule,
        groups: Sequence[dist.ProcessGroup],
        device: torch.device,
        options: WrapOptions,
        ignored: Iterable[torch.Tensor] = (),
    ) -> None:
        super().__init__(schedule)
        self.model, self.groups, self.device, self.options = model, groups, device, options
        self.reducer = GradientReducer(self, groups, device)
        self.autograd_grad = AutogradGrad(self, list(groups), device, options.autograd_grad)
        self._handles: dict[int, RemovableHandle] = {}
        self._numbers = itertools.count(-1, -1)  # Apart from those of sharded weights.
        self._of_the_model: set[int] = set()
        self._unwrapped_norms = UnwrappedBatchNorms()
        self._rules = choose_rules(model, options.buffers)
        self._combiner = BufferCombiner(self, groups, self._rules)
        self._known = {id(tensor): tensor for tensor in ignored}
        self._names: dict[int, str] = {}
        self._batch_norms: list[JoinedBatchNorm] = []
        self._checked_buffers: list[TensorSlot] = []
        self._registrations_seen = 0
        self._calls: list[bool] = []
        """For each call that is under way, whether it must combine the buffers."""
        _count_registrations()
        wrapped_models.add(self)

    def take_stock(self) -> None:
        """Look after the parameters, batch norms and buffers that the model has now."""
        self._registrations_seen = DataParallelManager.registrations
        added = self._new_parameters()
        self._of_the_model.update(map(id, added.values()))
        self.adopt(added)
        unjoined = {slot.places[0][0] for slot in self._rules}
        with_rule.update(unjoined)
        for name, layer in self.model.named_modules():
            if is_joinable(layer) and layer not in unjoined:
                self._batch_norms.append(JoinedBatchNorm(layer, name, self))
        own_way = {slot.name for slot in self._rules}
        joined = {norm.layer for norm in self._batch_norms if isinstance(norm.layer, BATCH_NORM)}
        self._checked_buffers = [
            slot
            for slot in find_tensor_slots(self.model)
            if not slot.is_parameter and slot.is_saved and slot.name not in own_way
            if slot.places[0][0] not in joined and id(slot.tensor) not in self._known
        ]
        if self._batch_norms or self._combiner.buffers:
            self.schedule.has_shared_forward = True

    def _new_parameters(self) -> dict[str, torch.Tensor]:
        return {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if isinstance(parameter, nn.Parameter) and not self.is_known(parameter)
        }

    def is_known(self, tensor: torch.Tensor) -> bool:
        """Say whether something keeps this parameter the same on all ranks, or need not."""
        return id(tensor) in self._known or isinstance(tensor, DTensor)

    def owned(self) -> set[int]:
        """Return the ids of the parameters that belong to this model."""
        return {*self._known, *map(id, self.model.parameters())}

    def adopt(self, parameters: dict[str, torch.Tensor]) -> None:
        self._known.update({id(parameter): parameter for parameter in parameters.values()})
        self._names.update({id(parameter): name for name, parameter in parameters.items()})
        self.reducer.add(parameters.values())
        for name, parameter in parameters.items():
            if parameter.is_floating_point() or parameter.is_complex():
                handle = self.autograd_grad.watch(parameter, next(self._numbers), name)
                self._handles[id(parameter)] = handle

    @torch.no_grad()
    def adopt_if_equal(self, parameters: Collection[torch.Tensor]) -> None:
        """Average the gradients of parameters that share an optimizer with the model's."""
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        outside = "a parameter of shape {} outside the model"
        named = {
            names.get(
                id(parameter), f"{outside.format(list(parameter.shape))} ({index + 1})"
            ): parameter
            for index, parameter in enumerate(parameters)
        }
        flags = [not torch.equal(self._first_ranks(p), p.to(self.device)) for p in parameters]
        differs = torch.tensor(flags, dtype=torch.int32, device=self.device)
        for group in self.groups:
            dist.all_reduce(differs, group=group)
        if different := [name for name, flag in zip(named, differs.tolist(), strict=True) if flag]:
            raise EzpzError(
                f"the optimizer has {different[0]}, which differs between ranks; make it a part "
                f"of the model before wrap_model. {IF_MEANT}"
            )
        self.adopt(named)

    def _first_ranks(self, tensor: torch.Tensor) -> torch.Tensor:
        values = tensor.detach().to(self.device, copy=True).contiguous()
        for group in self.groups:
            dist.broadcast(values, dist.get_global_rank(group, 0), group)
        return values

    def enter_forward(self, module: nn.Module, part: int, expects_backward: bool) -> None:
        """Begin a call of the model or of its `part`. `leave_forward` must always follow."""
        is_outermost = not self._calls
        is_training = module.training and is_outermost and not self.schedule.is_in_backward
        combines = is_training and bool(self._combiner.buffers)
        self._calls.append(combines)
        joins = is_training and any(norm.layer.training for norm in self._batch_norms)
        # A negative part is a `generate`, which turns gradients off only inside.
        trains = module.training and part >= 0
        self.schedule.enter_forward(self, part, trains, expects_backward or joins)
        is_changed = self._registrations_seen != DataParallelManager.registrations
        if is_training and is_changed and torch.is_grad_enabled():
            self._take_in_additions()
        if joins or combines:  # So that all ranks' calls pair up, whichever layers they use.
            self.schedule.open_pass()
        if combines:
            self._combiner.before_forward()

    def leave_forward(self) -> None:
        try:
            if self._calls.pop():
                self._combiner.after_forward()
        finally:
            self.schedule.leave_forward()

    @torch.no_grad()
    def _take_in_additions(self) -> None:
        """A parameter that was added after wrapping starts from rank 0's values, like the rest."""
        if added := self._new_parameters():
            self.schedule.meet(StepPhase.STEP, f"the first call with {next(iter(added))}")
            for parameter in added.values():
                parameter.data.copy_(self._first_ranks(parameter))
            self._retire_replaced()
        self.take_stock()

    def _retire_replaced(self) -> None:
        """Let go of the parameters that have left the model. One that is used again comes back."""
        present = set(map(id, self.model.parameters()))
        for key in self._of_the_model - present:
            self.reducer.retire(self._known.pop(key))
            del self._names[key]
            if handle := self._handles.pop(key, None):
                handle.remove()
            DataParallelManager.ownership += 1
        self._of_the_model &= present

    def note_replicas(self) -> None:
        if not self.options.check_replicas:
            return
        if self._batch_norms:
            self._unwrapped_norms.note(self.schedule.replicas)
        parameters = self.reducer.parameters
        present = ((slot.name, getattr(*slot.places[0], None)) for slot in self._checked_buffers)
        buffers = {
            name: tensor
            for name, tensor in present
            if tensor is not None and not isinstance(tensor, DTensor)
        }

        def explain(index: int) -> str:
            if index < len(parameters):
                return (
                    f"{self._names[id(parameters[index])]} has come to differ between ranks; "
                    f"{CHANGE_ALIKE}. {IF_MEANT}"
                )
            name = list(buffers)[index - len(parameters)]
            return (
                f"the buffer {name} has come to differ between ranks; update it from statistics "
                "that ezpz.all_reduce has combined, or, if it is itself a plain mean, sum or "
                "extreme over the batch, give wrap_model a rule such as "
                f"buffers={{'{name}': 'mean'}}"
            )

        self.schedule.replicas.note(self.number, [*parameters, *buffers.values()], explain)

    def before_step(self, optimizer: torch.optim.Optimizer, parameters: set[int]) -> None:
        """Complete the gradients of the parameters with these ids."""
        self.reducer.reduce_before_step(parameters)

    def averaging(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Have an optimizer's closure return the joined batch's loss, which L-BFGS steers by."""

        def averaged() -> Any:
            loss = closure()
            if not isinstance(loss, float) and not (torch.is_tensor(loss) and loss.numel() == 1):
                return loss
            self.schedule.meet(StepPhase.STEP, "an optimizer's closure", (), ())
            mean = torch.as_tensor(loss).detach().to(self.device, copy=True)
            mean = mean.to(torch.promote_types(mean.dtype, torch.float32))
            for group in self.groups:
                dist.all_reduce(mean, group=group)
                mean /= group.size()
            return mean.item() if isinstance(loss, float) else mean.to(loss.device)

        return averaged

    def begin_update(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        """Called once all ranks are at the optimizer's step."""

    def end_update(self) -> None:
        """Called after the optimizer's step."""

    def detach(self) -> None:
        """Leave the model to something else."""
        self.reducer.remove_hooks()
        for handle in self._handles.values():
            handle.remove()
        for norm in self._batch_norms:
            norm.detach()
        wrapped_models.discard(self)


wrapped_models: "weakref.WeakSet[DataParallelManager]" = weakref.WeakSet()


@functools.cache
def _count_registrations() -> None:
    def count(*_: Any) -> None:
        DataParallelManager.registrations += 1

    nn.modules.module.register_module_parameter_registration_hook(count)
    nn.modules.module.register_module_module_registration_hook(count)
