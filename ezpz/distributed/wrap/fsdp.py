"""Runs a sharded model: its calls, under autocast and a `CollectiveSchedule`, and its updates."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn, optim
from torch._C import DisableTorchFunctionSubclass
from torch._compile import _disable_dynamo
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ezpz.common.errors import EzpzError
from ezpz.distributed.collective_schedule import (
    CollectiveSchedule,
    ScheduledCollective,
    is_autograd_running,
)
from ezpz.distributed.wrap import fsdp_units, precision, saving, sharded_tensor
from ezpz.distributed.wrap.data_parallel import (
    CHANGE_ALIKE,
    IF_MEANT,
    DataParallelManager,
    WrapOptions,
)
from ezpz.distributed.wrap.fsdp_forward import SideOutputs, mark_for_backward, next_node, widened
from ezpz.distributed.wrap.fsdp_units import FsdpUnit, FsdpWeight
from ezpz.distributed.wrap.shard_origin import Key, ShardOrigin, gather_by_identity, gather_now
from ezpz.distributed.wrap.sharded_tensor import ShardedTensor

# They work value by value, so torch's own DTensor serves them, and is faster.
_POINTWISE_OPTIMIZERS = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.Adadelta),
)


@dataclasses.dataclass
class _Assigned:
    """This rank's part of a tensor that was assigned to a weight's `.data`."""

    storage: "weakref.ref[torch.UntypedStorage]"
    place: tuple[Any, ...]
    values: torch.Tensor
    """What it held when the weight last followed it."""
    owner: torch.Tensor | None
    """Keeps the storage until the next step. After that, only the program's use of it does."""

    @classmethod
    def of(cls, part: torch.Tensor) -> "_Assigned":
        place = part.storage_offset(), part.shape, part.stride()
        return cls(weakref.ref(part.untyped_storage()), place, part.clone(), part)

    def source(self) -> torch.Tensor | None:
        storage = self.storage()
        return None if storage is None else self.values.new_empty(0).set_(storage, *self.place)


class FsdpModelManager(DataParallelManager):
    """Looks after a model that FSDP2 has sharded."""

    def __init__(
        self,
        model: Any,
        schedule: CollectiveSchedule,
        mesh: DeviceMesh,
        device: torch.device,
        options: WrapOptions,
        ignored: Sequence[torch.Tensor],
        own_units: Sequence[nn.Module],
        dtype: torch.dtype | None,
        loaded_dtype: torch.dtype | None,
    ) -> None:
        """`dtype` is what `own_units` compute in, or None with the user's own policy."""
        groups = [mesh.get_group(dimension) for dimension in range(mesh.ndim)]
        super().__init__(model, schedule, groups, device, options, ignored)
        schedule.has_shared_forward = True
        self._dtype, self._loaded_dtype = dtype, loaded_dtype
        self.weights: list[FsdpWeight] = []
        self.weight_version = self._gradient_version = 0
        self.shards_lent = 0
        """How often the program has taken a shard with `to_local`, perhaps to write to it."""
        self.resident: set[FsdpUnit] = set()
        """The units that may be whole."""
        self.deferring: set[FsdpUnit] = set()
        """The units with gradients that `no_sync` has left on this rank."""
        self.optimizers = weakref.WeakValueDictionary[str, optim.Optimizer]()
        self.optimizer_counts = collections.Counter[int]()
        self._units: list[FsdpUnit] = []
        self._root_units: list[FsdpUnit] = []
        self._outermost: tuple[int, contextlib.ExitStack, bool] | None = None
        self._recursion = 0
        self._autocast_parts: set[int] = set()
        self._untagged: list[torch.Tensor] = []
        self._stepping: tuple[optim.Optimizer, str, list[Any]] | None = None
        self._is_in_backward = False
        self.foreign = {m for m in model.modules() if fsdp_units.is_claimed(m)}
        """The units that this model shares with one that was wrapped before it."""
        self.kept = weakref.WeakSet[ShardOrigin]()
        """The origins that have an identity."""
        self.other_writes = 0
        self._assigned: dict[FsdpWeight, _Assigned] = {}
        self._adopt_modules(mesh, set(own_units))
        self.take_stock()
        for parameter in self.reducer.parameters:
            parameter.data = parameter.data.to(device)
        if dtype in precision.NARROW:
            precision.promote_where_types_meet(model)
        saving.make_saving_whole(model, self)

    def _adopt_modules(self, mesh: DeviceMesh, own_units: set[nn.Module]) -> None:
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        inside_units: set[nn.Module] = set()
        module: Any
        for part, (name, module) in enumerate(self.model.named_modules()):
            is_root, is_unit = module is self.model, isinstance(module, FSDPModule)
            units = []
            for group in fsdp_units.parameter_groups(module) if is_unit else ():
                if fsdp_units.is_unclaimed(group, mesh):
                    dtype = self._dtype if is_root or module in own_units else None
                    units.append(FsdpUnit(group, name, self, dtype, is_root))
            for weight in (weight for unit in units for weight in unit.weights):
                weight.name, weight.number = names[id(weight.sharded_param)], len(self.weights)
                self.weights.append(weight)
                self.tag(weight)
            self._units += units
            if is_root:
                self._root_units = units
            if module in self.foreign:
                inside_units.update(module.modules())
            elif is_unit:
                vars(module)["apply"] = functools.partial(_apply_as_plain, module)
                self._hook_unit(module, part, units)
                inside_units.update(() if is_root else module.modules())
            elif module not in inside_units and next(module.parameters(), None) is not None:
                self._hook_part(module, part)
            if callable(getattr(type(module), "generate", None)):
                vars(module)["generate"] = functools.partial(self._generate, module, part)

    def tag(self, weight: FsdpWeight) -> None:
        """Make a parameter act as a whole tensor. A tensor parallel one stays a plain DTensor."""
        parameter: Any = weight.sharded_param
        if not weight.is_dtensor and type(parameter._local_tensor) in (torch.Tensor, nn.Parameter):
            origin = ShardOrigin(self, ("weight", weight.number), parameter._local_tensor)
            sharded_tensor.tag(parameter, origin)

    def belongs_elsewhere(self, parameter: torch.Tensor, weight: FsdpWeight) -> bool:
        """Say whether the program has tied another weight to the place of this one."""
        return parameter is not weight.sharded_param and any(
            parameter is other.sharded_param for other in self.weights
        )

    def is_known(self, tensor: torch.Tensor) -> bool:
        return super().is_known(tensor) or any(
            tensor is getattr(weight, "_unsharded_param", None) for weight in self.weights
        )

    def owned(self) -> set[int]:
        return super().owned() | {id(weight.sharded_param) for weight in self.weights}

    # Calls of the model.

    def _hook_unit(self, module: nn.Module, part: int, units: list[FsdpUnit]) -> None:
        side_outputs = SideOutputs(module) if units and module is not self.model else None

        @_disable_dynamo
        def enter(_: nn.Module, args: Any) -> None:
            self._enter(module, part, gathers_root=False)
            for unit in units:
                unit.before_call()
                unit.first_node = next_node()
            if side_outputs and torch.is_grad_enabled():
                side_outputs.follow_hooks()

        @_disable_dynamo
        def prepare_backward(_: nn.Module, args: Any, output: Any) -> Any:
            if not torch.is_grad_enabled() or is_autograd_running():
                return None
            if side_outputs:
                side_outputs.follow_attributes()
            return mark_for_backward(output, units)

        @_disable_dynamo
        def leave(_: nn.Module, args: Any, output: Any) -> Any:
            return self._leave(part, output)

        module.register_forward_pre_hook(enter, prepend=True)
        # FSDP's own hook came last, so the program's hooks see the whole weights.
        handle = module.register_forward_hook(prepare_backward)
        hooks: Any = module._forward_hooks
        for key in [key for key, hook in hooks.items() if _is_fsdps(hook) and key != handle.id]:
            hooks.move_to_end(key)
        module.register_forward_hook(leave, always_call=True)

    def _hook_part(self, module: nn.Module, part: int) -> None:
        """Let a call such as `model.decoder(z)` work as one of the whole model does."""

        # Within another call they do nothing, and so leave torch.compile's graph whole.
        def enter(_: nn.Module, args: Any) -> None:
            if self._outermost is None:
                self._enter(module, part, gathers_root=True)

        def leave(_: nn.Module, args: Any, output: Any) -> Any:
            is_outermost = self._outermost is not None and self._outermost[0] == part
            return self._leave(part, output) if is_outermost else None

        module.register_forward_pre_hook(enter, prepend=True)
        module.register_forward_hook(leave, always_call=True)

    def _generate(self, module: Any, part: int, *args: Any, **kwargs: Any) -> Any:
        """Run Hugging Face's `generate` as one call, in which a rank that has finished serves."""
        generate = type(module).generate
        if "synced_gpus" in inspect.signature(generate).parameters:
            kwargs.setdefault("synced_gpus", False)
        if self._outermost:
            return generate(module, *args, **kwargs)
        try:
            self._enter(module, -1 - part, gathers_root=False)
            self._gather_root()
            return generate(module, *args, **kwargs)
        finally:
            self._leave(-1 - part, None)

    @_disable_dynamo
    def _enter(self, module: nn.Module, part: int, gathers_root: bool) -> None:
        if self._outermost:
            self._recursion += self._outermost[0] == part
            return
        if torch._C._is_tracing():
            raise EzpzError("a sharded model cannot be traced; trace copy.deepcopy(model)")
        is_recomputing = is_autograd_running()
        kind = self.device.type
        casts = self._dtype in precision.NARROW and not torch.is_autocast_enabled(kind)
        if is_recomputing:  # Activation checkpointing must get what the first call got.
            casts = casts and part in self._autocast_parts
        elif casts:
            self._autocast_parts.add(part)
        stack = contextlib.ExitStack()
        self._outermost = part, stack, casts
        stack.callback(self.leave_forward)
        self.enter_forward(module, part, expects_backward=True)
        if not is_recomputing:
            fsdp_units.initialise_as_root(self.model, self.foreign)
            fsdp_units.forget_failed_backward(self.model)
            self.end_update()
            self.follow_assigned(self.weights)
        if casts:
            stack.enter_context(precision.autocast(kind, self._dtype))
        if gathers_root:
            self._gather_root()

    def _gather_root(self) -> None:
        for unit in self._root_units:
            unit.gather_for_call()
            unit.pin()

    @_disable_dynamo
    def _leave(self, part: int, output: Any) -> Any:
        if not self._outermost or self._outermost[0] != part:
            return None
        if self._recursion:
            self._recursion -= 1
            return None
        (_, stack, has_cast), self._outermost = self._outermost, None
        if has_cast and output is None and type(error := sys.exception()) is RuntimeError:
            error.add_note(
                f"ezpz: the model runs under autocast in {self._dtype}. If that is the cause, give "
                "wrap_model dtype='fp32'."
            )
        with stack:
            if not is_autograd_running():
                fsdp_units.forget_failed_forward(self.model)
                self._hide_all()
                if not torch.is_grad_enabled() and not self._calls_await_backward():
                    self._release_root()
        is_fp32_model = self._loaded_dtype is None
        return widened(output, self._dtype) if has_cast and is_fp32_model else None

    def _calls_await_backward(self) -> bool:
        return any(unit.awaits_backward for unit in self._root_units)

    def _release_root(self) -> None:
        for unit in self._root_units:
            if unit.reshards_after_forward:
                unit.release()

    def _hide_all(self) -> None:
        for unit in self.resident:
            unit.is_running = False
            unit.hide()
        self.resident = {unit for unit in self.resident if not unit.is_free}

    # Backward passes.

    def enter_backward(self, unit: FsdpUnit) -> None:
        self.schedule.enter_backward(unit)
        if not self._is_in_backward:
            self._is_in_backward = True
            self.schedule.enter_backward(self)
            self.schedule.open_pass()
            for resident in self.resident:  # For activation checkpointing.
                resident.show()

    def abandon_backward(self) -> None:
        for unit in self._units:
            unit.abandon_backward()

    def finish_backward(self, gradients: int) -> None:
        self._is_in_backward = False
        if not self._outermost:
            self._hide_all()

    def reduce_deferred(self) -> None:
        """Reduce what `no_sync` has left on this rank, as the program now needs the gradients."""
        if self.deferring and not is_autograd_running():
            units, self.deferring = self.deferring, set()
            units = {unit for unit in units if unit.has_local_gradients}
            if units:
                with self.schedule.backward_by_hand(*units), DisableTorchFunctionSubclass():
                    for unit in sorted(units, key=lambda unit: -unit.number):
                        unit.reduce()

    # Reads and writes of sharded tensors.

    def look_up(self, key: Key) -> Any:
        """Return the live tensor that an `ShardOrigin` names."""
        parameter = self.weights[key[1]].sharded_param
        if self._assigned and key[0] == "weight":
            self.follow_assigned([self.weights[key[1]]])
        if key[0] == "state":
            optimizer = self.optimizers.get(key[2])
            return optimizer.state.get(parameter, {}).get(key[3]) if optimizer else None
        with DisableTorchFunctionSubclass():
            return parameter if key[0] == "weight" else parameter.grad

    def version_of(self, key: Key) -> tuple[int, ...]:
        if key[0] == "gradient":
            return self._gradient_version, self.schedule.backward_passes
        return (self.weight_version,)

    def serve(self, operation: ScheduledCollective) -> bool:
        if operation.kind == "copy":
            return gather_by_identity(self, operation.detail[0], None) is not None
        _, *which = operation.detail
        tensor = self.look_up((operation.kind, *which))
        if tensor is None and operation.kind == "gradient":
            tensor = self.schedule.dropped.get((self.number, which[0]))
        stand_in = self.weights[which[0]].sharded_param
        gather_now(stand_in if tensor is None else tensor, self.device)
        return tensor is not None

    def explain_spoilt(self, operation: ScheduledCollective) -> str:
        return f"only some ranks have the {operation.kind} that one of them reads; keep it on all"

    def before_write(
        self, key: Key | None, numbers: list[float], wholes: list[torch.Tensor]
    ) -> None:
        """Count a change to the tensor of `key`, or to another sharded tensor."""
        self.schedule.pass_by_to_write(
            id(self.weights[key[1]]) if key and key[0] == "weight" else None
        )
        self.count_write(numbers, changes_weights=key is not None and key[0] != "gradient")
        if key is None:
            self.other_writes += 1
            self.note_write("a tensor that was computed from sharded ones", wholes)
            return
        self._gradient_version += key[0] == "gradient"
        name = self.weights[key[1]].name
        self.note_write(name if key[0] == "weight" else f"the {key[0]} of {name}", wholes)

    def rebind(self, weight: FsdpWeight, local: torch.Tensor, source: torch.Tensor) -> None:
        """Do `weight.data = ...`. `local` is a copy of `source`, the assigned tensor's part."""
        weight.rebind(local)
        self._assigned[weight] = _Assigned.of(source)

    def follow_assigned(self, weights: Iterable[FsdpWeight]) -> None:
        """In one process a weight shares its memory with what was assigned to its `.data`."""
        for weight in [w for w in weights if w in self._assigned] if self._assigned else ():
            assigned = self._assigned[weight]
            if (source := assigned.source()) is None:
                del self._assigned[weight]
            if source is None or torch.equal(source, assigned.values):
                continue
            shard = weight._sharded_local_tensor.detach()
            if not torch.equal(shard, assigned.values) and not torch.equal(shard, source):
                raise EzpzError(
                    f"{weight.name} and the tensor that was assigned to its .data have both "
                    "changed since, but a shard cannot share its memory; assign a clone, or tie "
                    "the parameters themselves before wrap_model"
                )
            shard.copy_(assigned.values.copy_(source))
            self.shards_lent += 1

    def drop_gradient(self, key: Key | None, gradient: torch.Tensor) -> None:
        """Keep it until the ranks next meet, as one that is behind may yet read it."""
        self._gradient_version += 1
        if key:
            self.schedule.dropped[self.number, key[1]] = gradient

    def before_clearing_gradient(self) -> None:
        self.schedule.pass_by_to_write(None, is_clearing=True)
        self.schedule.cleared_gradients += 1
        self._gradient_version += 1

    def count_write(self, numbers: Sequence[float] = (), changes_weights: bool = True) -> None:
        self.weight_version += changes_weights
        if self.options.check_replicas:
            finite = [number for number in numbers if not math.isnan(number)]
            self.schedule.writes = hash((self.schedule.writes, *finite))

    def note_write(self, name: str, wholes: list[torch.Tensor]) -> None:
        def explain(_: int) -> str:
            return f"the ranks wrote different values to {name}; {CHANGE_ALIKE}. {IF_MEANT}"

        if self.options.check_replicas:
            key = (self.number, name, *(tuple(whole.shape) for whole in wholes))
            self.schedule.replicas.note(key, wholes, explain, accumulate=True)

    # Optimizers' steps.

    def before_step(self, optimizer: optim.Optimizer, parameters: set[int]) -> None:
        self.reduce_deferred()
        super().before_step(optimizer, parameters)

    def begin_update(self, optimizer: optim.Optimizer, has_closure: bool) -> None:
        if not self.schedule.is_in_backward:
            for unit in self.resident:
                unit.release()
        self.weight_version += 1
        self.follow_assigned(self.weights)
        for assigned in self._assigned.values():
            assigned.owner = None
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        known = {id(weight.sharded_param) for weight in self.weights}
        own = [
            p for p in parameters if type(p) is ShardedTensor and id(p) in known and p._origin.key
        ]
        if not own:
            return
        name = saving.make_optimizer_saving_whole(optimizer, own, self)
        with DisableTorchFunctionSubclass():
            gradients = [gradient for p in own if (gradient := p.grad) is not None]
            is_mixed = any(
                p.ndim and type(p) is not DTensor and id(p) not in known for p in parameters
            )
        if not has_closure:
            self._check_gradients_arrive(gradients)
        if has_closure or is_mixed or not _takes_dtensors(optimizer):
            return
        saving.shard_state(optimizer, own)
        states = [value for p in own for value in optimizer.state.get(p, {}).values()]
        self._untagged += [t for t in (*own, *gradients, *states) if type(t) is ShardedTensor]
        self._stepping = optimizer, name, own
        for tensor in self._untagged:
            tensor.__class__ = DTensor

    def end_update(self) -> None:
        for tensor in self._untagged:
            tensor.__class__ = ShardedTensor
        self._untagged.clear()
        if self._stepping:
            self._tag_new_state(*self._stepping)
            self._stepping = None

    def _tag_new_state(self, optimizer: optim.Optimizer, name: str, parameters: list[Any]) -> None:
        """A program may log an optimizer's state, or reset a part of it."""
        for parameter in parameters:
            for key, value in optimizer.state.get(parameter, {}).items():
                if type(value) is DTensor and type(value._local_tensor) is torch.Tensor:
                    place = ("state", parameter._origin.key[1], name, key)
                    sharded_tensor.tag(value, ShardOrigin(self, place, value._local_tensor))

    def _check_gradients_arrive(self, gradients: list[torch.Tensor]) -> None:
        if not gradients and self.schedule.training_forwards > 1:
            raise EzpzError(
                "the optimizer steps, but no gradient has reached the sharded model; call "
                "loss.backward() without inputs=, or give wrap_model use_fsdp=False"
            )


def _takes_dtensors(optimizer: optim.Optimizer) -> bool:
    """Say whether an optimizer is right on plain DTensors, or is written for them."""
    source = sys.modules.get(type(optimizer).__module__)
    return type(optimizer) in _POINTWISE_OPTIMIZERS or (
        source is not sys.modules["__main__"] and getattr(source, "DTensor", None) is DTensor
    )


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def _apply_as_plain(unit: nn.Module, function: Callable[[nn.Module], None]) -> nn.Module:
    """FSDP changes a unit's class, which an initialiser may test by `type(m) == nn.Linear`."""
    for child in unit.children():
        child.apply(function)
    view: Any = object.__new__(saving.plain_class(unit))
    object.__setattr__(view, "__dict__", vars(unit))
    function(view)
    return unit
