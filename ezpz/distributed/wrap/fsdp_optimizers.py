"""Lets any optimizer step a sharded model's parameters, and save and load their state."""

import collections
import functools
import sys
import weakref
from typing import Any

import torch
from torch import optim
from torch.distributed.tensor import DTensor

from ezpz.common.errors import EzpzError
from ezpz.distributed.wrap.saving import gather_state_dict_if_needed
from ezpz.distributed.wrap.shard_origin import ShardOrigin
from ezpz.distributed.wrap.shard_registry import ShardRegistry
from ezpz.distributed.wrap.sharded_tensor import (
    ShardedTensor,
    detach_as_dtensor,
    make_sharded_tensor,
    shard_like,
)
from ezpz.torch_private import DisableTorchFunctionSubclass, local_tensor

# These work value by value, so they are right on plain DTensors, which are faster.
_POINTWISE_OPTIMIZERS = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.Adadelta),
)

_may_have_whole_state: "weakref.WeakSet[optim.Optimizer]" = weakref.WeakSet()


class ShardedOptimizerSteps:
    """Lets any optimizer step an FSDP2 model, on plain DTensors if it is known to handle them."""

    def __init__(self, registry: ShardRegistry) -> None:
        self._registry = registry
        self._optimizer_counts = collections.Counter[int]()
        self._made_plain: list[torch.Tensor] = []
        self._stepping: tuple[optim.Optimizer, str, list[Any]] | None = None

    def before_step(self, optimizer: optim.Optimizer, has_closure: bool) -> None:
        """Before an optimizer's step, make its tensors plain DTensors, if it can handle those."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        known = {id(weight.sharded_param) for weight in self._registry.weights}
        own = [
            p for p in parameters if type(p) is ShardedTensor and id(p) in known and p._origin.key
        ]
        if not own:
            return
        name = self._register(optimizer, own[0])
        with DisableTorchFunctionSubclass():
            gradients = [parameter.grad for parameter in own]
            is_mixed = any(
                p.ndim and type(p) is not DTensor and id(p) not in known for p in parameters
            )
        has_no_gradients = all(gradient is None for gradient in gradients)
        if not has_closure and has_no_gradients and self._registry.schedule.training_forwards > 1:
            raise EzpzError(
                "the optimizer steps, but no gradient has reached the sharded model; call "
                "loss.backward() without inputs=, or give wrap_model use_fsdp=False"
            )
        if has_closure or is_mixed or not _takes_dtensors(optimizer):
            return
        if optimizer in _may_have_whole_state:
            _may_have_whole_state.discard(optimizer)
            _shard_state(optimizer, own)
        states = [value for p in own for value in optimizer.state.get(p, {}).values()]
        self._made_plain += [t for t in (*own, *gradients, *states) if type(t) is ShardedTensor]
        self._stepping = optimizer, name, own
        for tensor in self._made_plain:
            tensor.__class__ = DTensor

    def after_step(self) -> None:
        """After an optimizer's step, turn its DTensors, and new state, back into ShardedTensors."""
        for tensor in self._made_plain:
            tensor.__class__ = ShardedTensor
        self._made_plain.clear()
        if not self._stepping:
            return
        (optimizer, name, parameters), self._stepping = self._stepping, None
        for parameter in parameters:  # A program may log the state, or reset a part of it.
            for key, value in optimizer.state.get(parameter, {}).items():
                if type(value) is DTensor and type(local_tensor(value)) is torch.Tensor:
                    make_sharded_tensor(value, _state_origin(parameter, name, key, value))

    def _register(self, optimizer: optim.Optimizer, first_parameter: Any) -> str:
        """Return an optimizer's name on all ranks. A new one gets its `state_dict` hooked."""
        registry = self._registry
        for name, known in registry.optimizers.items():
            if known is optimizer:
                return name
        first = first_parameter._origin.key[1]
        self._optimizer_counts[first] += 1  # All ranks first step these in the same order.
        name = f"{first} {self._optimizer_counts[first]}"
        registry.optimizers[name] = optimizer
        _may_have_whole_state.add(optimizer)
        optimizer.register_load_state_dict_post_hook(_may_have_whole_state.add)
        optimizer.register_state_dict_post_hook(functools.partial(_gather_state, name, registry))
        return name


def _takes_dtensors(optimizer: optim.Optimizer) -> bool:
    """Say whether an optimizer is right on plain DTensors, or is written for them."""
    if type(optimizer) in _POINTWISE_OPTIMIZERS:
        return True
    source = sys.modules.get(type(optimizer).__module__)
    return source is not sys.modules["__main__"] and getattr(source, "DTensor", None) is DTensor


def _state_origin(parameter: Any, optimizer_name: str, key: str, value: DTensor) -> ShardOrigin:
    place = ("state", parameter._origin.key[1], optimizer_name, key)
    return ShardOrigin(parameter._origin.registry, place, local_tensor(value))


def _gather_state(
    name: str, registry: ShardRegistry, optimizer: optim.Optimizer, packed: dict[str, Any]
) -> None:
    """Make the entries of an optimizer's `state_dict` act as whole tensors, or gather them."""
    parameters: list[Any] = [p for group in optimizer.param_groups for p in group["params"]]
    state = {}
    for index, values in packed["state"].items():
        parameter = parameters[index] if isinstance(index, int) else None
        origin = getattr(parameter, "_origin", None)
        if origin is None or origin.registry is not registry or not origin.key:
            continue
        for key, value in values.items():
            if isinstance(value, DTensor) and type(local_tensor(value)) is torch.Tensor:
                own = _state_origin(parameter, name, key, value)
                state[index, key] = make_sharded_tensor(detach_as_dtensor(value), own)
            elif isinstance(value, DTensor):  # Quantised here, but perhaps not on another rank.
                state[index, key] = value
    state |= gather_state_dict_if_needed(state, registry.manager, -1, name)
    for (index, key), value in state.items():
        # The inner dicts are the optimizer's own.
        packed["state"][index] = {**packed["state"][index], key: value}


def _shard_state(optimizer: optim.Optimizer, parameters: list[Any]) -> None:
    """Shard the state that was loaded whole, or made before the model was sharded."""
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if type(value) is ShardedTensor:
                state[key] = detach_as_dtensor(value)  # So that it gets an origin of its own.
            elif type(value) is torch.Tensor and value.shape == parameter.shape:
                state[key] = shard_like(parameter, value.to(parameter.device))
