"""What DDP and FSDP have in common: keeping equal the tensors that every rank holds whole."""

import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from ezpz.common.errors import EzpzError
from ezpz.distributed.collective_schedule import CollectiveSchedule, ScheduleParticipant, StepPhase
from ezpz.distributed.model_tensors import TensorSlot, find_tensor_slots
from ezpz.distributed.process_groups import (
    MeshGroups,
    all_reduce_over_groups,
    broadcast_over_groups,
    count_ranks,
)
from ezpz.distributed.wrap import batch_norm
from ezpz.distributed.wrap.autograd_grad import AutogradGradRule
from ezpz.distributed.wrap.buffers import BufferCombiner, BufferRules, choose_buffer_rules
from ezpz.distributed.wrap.gradient_reducer import GradientReducer
from ezpz.torch_private import BatchNormBase

CHANGE_ALIKE_ADVICE = (
    "change weights and gradients alike on all ranks, with the same random numbers, and combine "
    "what comes from a rank's own batch with ezpz.all_reduce"
)
NO_CHECK_ADVICE = "If the ranks are meant to differ, give wrap_model check_replicas=False"

wrapped_models: "weakref.WeakSet[DataParallelManager]" = weakref.WeakSet()


class WrapOptions(NamedTuple):
    """The arguments of `wrap_model` that hold under both DDP and FSDP."""

    keep_dtype: bool = False
    buffers: BufferRules = None
    check_replicas: bool = True
    autograd_grad: str | None = None


class DataParallelManager(ScheduleParticipant):
    """Keeps one wrapped model's replicated parameters and its buffers the same on all ranks."""

    registrations = 0
    """How often any module has been given a parameter or a child."""
    ownership_changes = 0
    """How often a model has been wrapped, or has given up a parameter."""

    def __init__(
        self,
        model: nn.Module,
        schedule: CollectiveSchedule,
        groups: MeshGroups,
        device: torch.device,
        options: WrapOptions,
        ignored: Iterable[torch.Tensor] = (),
    ) -> None:
        super().__init__(schedule)
        self.model, self.groups, self.device, self.options = model, groups, device, options
        self.reducer = GradientReducer(self, groups, device)
        self.autograd_grad = AutogradGradRule(self, groups, device, options.autograd_grad)
        self._handles: dict[int, RemovableHandle] = {}
        self._numbers = itertools.count(-1, -1)  # Apart from those of sharded weights.
        self._ids_in_model: set[int] = set()
        self._unwrapped_norms = batch_norm.UnwrappedBatchNormCheck()
        self._rules = choose_buffer_rules(model, options.buffers)
        self._combiner = BufferCombiner(self, groups, self._rules)
        self._known = {id(tensor): tensor for tensor in ignored}
        self._names: dict[int, str] = {}
        self._batch_norms: list[batch_norm.JoinedBatchNorm] = []
        self._checked_buffers: list[TensorSlot] = []
        self._registrations_seen = 0
        self._calls: list[bool] = []
        """For each call that is under way, whether it must combine the buffers."""
        _count_registrations()
        wrapped_models.add(self)

    def scan_model(self) -> None:
        """Begin to look after the parameters, batch norms and buffers that the model has now."""
        self._registrations_seen = DataParallelManager.registrations
        added = self._new_parameters()
        self._ids_in_model.update(map(id, added.values()))
        self._adopt(added)
        with_rule = {slot.module for slot in self._rules}
        batch_norm.layers_with_buffer_rule.update(with_rule)
        for name, layer in self.model.named_modules():
            if batch_norm.needs_joined_batch_norm(layer) and layer not in with_rule:
                self._batch_norms.append(batch_norm.JoinedBatchNorm(layer, name, self))
        names_with_rule = {slot.name for slot in self._rules}
        joined = {norm.layer for norm in self._batch_norms if isinstance(norm.layer, BatchNormBase)}
        self._checked_buffers = [
            slot
            for slot in find_tensor_slots(self.model)
            if not slot.is_parameter and slot.is_saved and slot.name not in names_with_rule
            if slot.module not in joined and id(slot.tensor) not in self._known
        ]
        if self._batch_norms or self._combiner.buffers:
            self.schedule.forward_needs_ranks = True

    def _new_parameters(self) -> dict[str, torch.Tensor]:
        return {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if isinstance(parameter, nn.Parameter) and not self.is_known(parameter)
        }

    def is_known(self, tensor: torch.Tensor) -> bool:
        """Say whether a parameter is already kept the same on all ranks, or need not be."""
        return id(tensor) in self._known or isinstance(tensor, DTensor)

    def parameter_ids(self) -> set[int]:
        """Return the ids of the parameters that belong to this model."""
        return {*self._known, *map(id, self.model.parameters())}

    def _adopt(self, parameters: dict[str, torch.Tensor]) -> None:
        self.reducer.add(parameters.values())
        for name, parameter in parameters.items():
            self._known[id(parameter)], self._names[id(parameter)] = parameter, name
            if parameter.is_floating_point() or parameter.is_complex():
                handle = self.autograd_grad.watch(parameter, next(self._numbers), name)
                self._handles[id(parameter)] = handle

    @torch.no_grad()
    def adopt_if_equal(self, parameters: Collection[torch.Tensor]) -> None:
        """Look after further parameters of the model's optimizer. They must equal rank 0's."""
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        named = {}
        for number, parameter in enumerate(parameters, 1):
            outside = f"a parameter of shape {list(parameter.shape)} outside the model ({number})"
            named[names.get(id(parameter), outside)] = parameter
        flags = [not torch.equal(self._of_first_rank(p), p.to(self.device)) for p in parameters]
        differs = torch.tensor(flags, dtype=torch.int32, device=self.device)
        all_reduce_over_groups(differs, self.groups)
        for name, is_different in zip(named, differs.tolist(), strict=True):
            if is_different:
                raise EzpzError(
                    f"the optimizer has {name}, which differs between ranks; make it a part "
                    f"of the model before wrap_model. {NO_CHECK_ADVICE}"
                )
        self._adopt(named)

    def _of_first_rank(self, tensor: torch.Tensor) -> torch.Tensor:
        values = tensor.detach().to(self.device, copy=True).contiguous()
        return broadcast_over_groups(values, self.groups)

    def enter_forward(self, module: nn.Module, part: int, expects_backward: bool) -> None:
        """Begin a call of the model's submodule number `part`. `leave_forward` must follow."""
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
            self._adopt_additions()
        if joins or combines:  # So that all ranks' calls pair up, whichever layers they use.
            self.schedule.open_pass()
        if combines:
            self._combiner.before_forward()

    def leave_forward(self) -> None:
        """End the call that `enter_forward` began, combining the buffers if it trained."""
        try:
            if self._calls.pop():
                self._combiner.after_forward()
        finally:
            self.schedule.leave_forward()

    @torch.no_grad()
    def _adopt_additions(self) -> None:
        """A parameter that was added after wrapping starts from rank 0's values, like the rest."""
        if added := self._new_parameters():
            self.schedule.meet(StepPhase.STEP, f"the first call with {next(iter(added))}")
            for parameter in added.values():
                parameter.data.copy_(self._of_first_rank(parameter))
            self._forget_replaced()
        self.scan_model()

    def _forget_replaced(self) -> None:
        """Let go of the parameters that have left the model. One that is used again comes back."""
        present = set(map(id, self.model.parameters()))
        for key in self._ids_in_model - present:
            self.reducer.remove(self._known.pop(key))
            del self._names[key]
            if handle := self._handles.pop(key, None):
                handle.remove()
            DataParallelManager.ownership_changes += 1
        self._ids_in_model &= present

    def sample_replicas(self) -> None:
        if not self.options.check_replicas:
            return
        check, parameters = self.schedule.replica_check, self.reducer.parameters
        if self._batch_norms:
            self._unwrapped_norms.sample(check)
        buffers = {}
        for slot in self._checked_buffers:
            tensor = getattr(*slot.places[0], None)
            if tensor is not None and not isinstance(tensor, DTensor):
                buffers[slot.name] = tensor

        def explain(index: int) -> str:
            if index < len(parameters):
                return (
                    f"{self._names[id(parameters[index])]} has come to differ between ranks; "
                    f"{CHANGE_ALIKE_ADVICE}. {NO_CHECK_ADVICE}"
                )
            name = list(buffers)[index - len(parameters)]
            return (
                f"the buffer {name} has come to differ between ranks; update it from statistics "
                "that ezpz.all_reduce has combined, or, if it is itself a plain mean, sum or "
                "extreme over the batch, give wrap_model a rule such as "
                f"buffers={{'{name}': 'mean'}}"
            )

        check.sample(self.number, [*parameters, *buffers.values()], explain)

    def averaging_closure(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Wrap an optimizer's closure to return the mean loss of all ranks, as L-BFGS needs."""

        def averaged() -> Any:
            loss = closure()
            if not isinstance(loss, float) and not (torch.is_tensor(loss) and loss.numel() == 1):
                return loss
            self.schedule.meet(StepPhase.STEP, "an optimizer's closure", (), ())
            own = torch.as_tensor(loss).detach().to(self.device, copy=True)
            own = own.to(torch.promote_types(own.dtype, torch.float32))
            mean = all_reduce_over_groups(own, self.groups) / count_ranks(self.groups)
            return mean.item() if isinstance(loss, float) else mean.to(loss.device)

        return averaged

    def complete_gradients(self, parameter_ids: set[int]) -> None:
        """Before an optimizer's step, average whatever of these gradients is still unreduced."""
        self.reducer.reduce_before_step(parameter_ids)

    def begin_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        """Prepare the model for an optimizer's step, once all ranks have come to it."""

    def end_step(self) -> None:
        """Undo what `begin_step` did for the length of an optimizer's step."""

    def detach(self) -> None:
        """Remove all hooks from the model, so that another wrapper can take it."""
        self.reducer.remove_hooks()
        for handle in self._handles.values():
            handle.remove()
        for norm in self._batch_norms:
            vars(norm.layer).pop("forward", None)
        wrapped_models.discard(self)


@functools.cache
def _count_registrations() -> None:
    def count(*_: Any) -> None:
        DataParallelManager.registrations += 1

    nn.modules.module.register_module_parameter_registration_hook(count)
    nn.modules.module.register_module_module_registration_hook(count)
