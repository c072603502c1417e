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
from ezpz.distributed.collective_schedule import CollectiveIssuer, CollectiveSchedule, StepPhase
from ezpz.distributed.model_tensors import TensorSlot, find_tensor_slots
from ezpz.distributed.process_groups import (
    MeshGroups,
    all_reduce_over_groups,
    broadcast_over_groups,
    count_ranks,
)
from ezpz.distributed.wrap import batch_norm
from ezpz.distributed.wrap.autograd_grad import AutogradGradAverager
from ezpz.distributed.wrap.buffers import BufferRules, BufferSynchronizer, choose_buffer_reductions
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


class DataParallelManager(CollectiveIssuer):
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
        self.autograd_grad = AutogradGradAverager(self, groups, device, options.autograd_grad)
        self._handles: dict[int, RemovableHandle] = {}
        self._numbers = itertools.count(-1, -1)  # Apart from those of sharded weights.
        self._ids_in_model: set[int] = set()
        self._unwrapped_norms = batch_norm.UnwrappedBatchNormCheck()
        self._rules = choose_buffer_reductions(model, options.buffers)
        self._combiner = BufferSynchronizer(self, groups, self._rules)
        self._known = {id(tensor): tensor for tensor in ignored}
        self._names: dict[int, str] = {}
        self._batch_norms: list[batch_norm.CrossRankBatchNorm] = []
        self._checked_buffers: list[TensorSlot] = []
        self._registrations_seen = 0
        self._calls: list[bool] = []
        """For each call that is under way, whether it must combine the buffers."""
        _count_registrations()
        wrapped_models.add(self)

    def register_model_tensors(self) -> None:
        """Begin to keep the model's present parameters, batch norms and buffers equal on ranks."""
        self._registrations_seen = DataParallelManager.registrations
        added = self._new_parameters()
        self._ids_in_model.update(map(id, added.values()))
        self._adopt(added)
        with_rule = {slot.module for slot in self._rules}
        batch_norm.layers_with_buffer_rule.update(with_rule)
        for name, layer in self.model.named_modules():
            if batch_norm.needs_cross_rank_batch_norm(layer) and layer not in with_rule:
                self._batch_norms.append(batch_norm.CrossRankBatchNorm(layer, name, self))
        names_with_rule = {slot.name for slot in self._rules}
        joined = {norm.layer for norm in self._batch_norms if isinstance(norm.layer, BatchNormBase)}
        self._checked_buffers = [
            slot
            for slot in find_tensor_slots(self.model)
            if not slot.is_parameter and slot.in_state_dict and slot.name not in names_with_rule
            if slot.module not in joined and id(slot.tensor) not in self._known
        ]
        if self._batch_norms or self._combiner.buffers:
            self.schedule.forward_needs_ranks = True

    def _new_parameters(self) -> dict[str, torch.Tensor]:
        return {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if isinstance(parameter, nn.Parameter) and not self.manages_parameter(parameter)
        }

    def manages_parameter(self, tensor: torch.Tensor) -> bool:
        """Say whether a parameter is already kept the same on all ranks, or need not be."""
        return id(tensor) in self._known or isinstance(tensor, DTensor)

    def parameter_ids(self) -> set[int]:
        """Return the ids of the parameters that belong to this model."""
        return {*self._known, *map(id, self.model.parameters())}

    def _adopt(self, parameters: dict[str, torch.Tensor]) -> None:
        self.reducer.add_parameters(parameters.values())
        for name, parameter in parameters.items():
            self._known[id(parameter)], self._names[id(parameter)] = parameter, name
            if parameter.is_floating_point() or parameter.is_complex():
                handle = self.autograd_grad.hook_parameter(parameter, next(self._numbers), name)
                self._handles[id(parameter)] = handle

    @torch.no_grad()
    def add_extra_parameters(self, parameters: Collection[torch.Tensor]) -> None:
        """Average the gradients of an optimizer's extra parameters. Raise if ranks differ."""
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
            self.schedule.sync_pass_start()
        if combines:
            self._combiner.before_forward()

    def leave_forward(self) -> None:
        """End a forward call of the model. In training mode, reduce its buffers across ranks."""
        try:
            if self._calls.pop():
                self._combiner.after_forward()
        finally:
            self.schedule.leave_forward()

    @torch.no_grad()
    def _adopt_additions(self) -> None:
        """A parameter that was added after wrapping starts from rank 0's values, like the rest."""
        if added := self._new_parameters():
            self.schedule.sync_ranks(StepPhase.STEP, f"the first call with {next(iter(added))}")
            for parameter in added.values():
                parameter.data.copy_(self._of_first_rank(parameter))
            self._forget_replaced()
        self.register_model_tensors()

    def _forget_replaced(self) -> None:
        """Let go of the parameters that have left the model. One that is used again comes back."""
        present = set(map(id, self.model.parameters()))
        for key in self._ids_in_model - present:
            self.reducer.remove_parameter(self._known.pop(key))
            del self._names[key]
            if handle := self._handles.pop(key, None):
                handle.remove()
            DataParallelManager.ownership_changes += 1
        self._ids_in_model &= present

    def sample_replicated_tensors(self) -> None:
        if not self.options.check_replicas:
            return
        check, parameters = self.schedule.replica_check, self.reducer.parameters
        if self._batch_norms:
            self._unwrapped_norms.sample_running_stats(check)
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

        check.sample_tensors(self.number, [*parameters, *buffers.values()], explain)

    def loss_averaging_closure(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Wrap an optimizer's closure to return the mean loss of all ranks, as L-BFGS needs."""

        def averaged() -> Any:
            loss = closure()
            if not isinstance(loss, float) and not (torch.is_tensor(loss) and loss.numel() == 1):
                return loss
            self.schedule.sync_ranks(StepPhase.STEP, "an optimizer's closure", (), ())
            own = torch.as_tensor(loss).detach().to(self.device, copy=True)
            own = own.to(torch.promote_types(own.dtype, torch.float32))
            mean = all_reduce_over_groups(own, self.groups) / count_ranks(self.groups)
            return mean.item() if isinstance(loss, float) else mean.to(loss.device)

        return averaged

    def finish_gradient_reduction(self, parameter_ids: set[int]) -> None:
        """Before an optimizer's step, average these parameters' still unreduced gradients."""
        self.reducer.reduce_before_step(parameter_ids)

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        """Prepare the model for an optimizer's step, once all ranks have come to it."""

    def after_optimizer_step(self) -> None:
        """After an optimizer's step, undo the temporary changes made to the model for it."""

    def remove_hooks(self) -> None:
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
