"""Makes torch's usual ways to save and copy a model give all of a sharded one.

A state dict that all ranks take holds their shards, as torch.distributed.checkpoint needs. One that
only some ranks take is gathered for them at once, before a file is opened.
"""

import contextlib
import contextvars
import copy
import copyreg
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ezpz.common.errors import EzpzError
from ezpz.distributed.collective_schedule import StepPhase
from ezpz.distributed.wrap.shard_origin import ShardOrigin
from ezpz.distributed.wrap.sharded_tensor import (
    ShardedTensor,
    is_sharded,
    plain_alias,
    shard_like,
    tag,
    whole_of,
)

_MOST_ON_GPU_BYTES = 2**30
_WRAPPING_PACKAGES = ("torch.distributed.fsdp", "ezpz.distributed")
_WRAPPING_ATTRIBUTES = (REGISTRY_KEY, STATE_KEY, "_is_fsdp_managed_module", "_fsdp_use_orig_params")

_unchecked_state: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()
_names_only = contextvars.ContextVar("names_only", default=False)


@contextlib.contextmanager
def skip_state_dict_gathering() -> Iterator[None]:
    """Let one rank take a state dict without the others, as it has the values from elsewhere."""
    token = _names_only.set(True)
    try:
        yield
    finally:
        _names_only.reset(token)


def make_saving_whole(model: nn.Module, sharding: Any) -> None:
    """Hook the `state_dict`, the pickling and the copying of each module that has parameters."""
    outermost: list[int] = []

    def enter(part: int, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        if not outermost:
            outermost.append(part)

    def leave(part: int, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        if outermost == [part]:
            outermost.clear()
            own = {name: value for name, value in state.items() if name.startswith(prefix)}
            state.update(_whole_unless_all_ask(own, sharding, part))

    for part, module in enumerate(model.modules()):
        if next(module.parameters(), None) is not None:
            module.register_state_dict_pre_hook(functools.partial(enter, part))
            module.register_state_dict_post_hook(functools.partial(leave, part))
            vars(module)["__deepcopy__"] = functools.partial(_plain_copy, module, None)
            vars(module)["__reduce_ex__"] = functools.partial(_reduce, module)


def _whole_unless_all_ask(state: dict[Any, Any], sharding: Any, *what: Any) -> dict[Any, Any]:
    """Return the entries to replace."""
    sharded: dict[Any, Any] = {k: v for k, v in state.items() if isinstance(v, DTensor)}
    if not sharded or _names_only.get():
        return {}
    if sharding.schedule.meet(StepPhase.STATE_DICT, sharding.number, *what):
        return {}
    if any(type(value) is not ShardedTensor for value in sharded.values()):
        raise EzpzError(
            "only some ranks take this tensor parallel or quantised state_dict, and each has a "
            "part; call ezpz.save_checkpoint or ezpz.save_pretrained on every rank"
        )
    is_large = sum(v.numel() * v.element_size() for v in sharded.values()) > _MOST_ON_GPU_BYTES
    device = "cpu" if is_large else None
    wholes: dict[Any, torch.Tensor] = {}  # Tied weights stay tied.
    for value in sharded.values():
        if (key := value._origin.key) not in wholes:
            wholes[key] = whole_of(value).to(device)
    return {name: wholes[value._origin.key] for name, value in sharded.items()}


def make_optimizer_saving_whole(
    optimizer: torch.optim.Optimizer, parameters: Sequence[Any], sharding: Any
) -> str:
    """Do for an optimizer's `state_dict` what `make_saving_whole` does. Return its name."""
    for name, known in sharding.optimizers.items():
        if known is optimizer:
            return str(name)
    first = parameters[0]._origin.key[1]
    sharding.optimizer_counts[first] += 1  # All ranks first step these in the same order.
    name = f"{first} {sharding.optimizer_counts[first]}"
    sharding.optimizers[name] = optimizer
    _unchecked_state.add(optimizer)
    optimizer.register_load_state_dict_post_hook(_unchecked_state.add)
    optimizer.register_state_dict_post_hook(functools.partial(_mend_state_dict, name, sharding))
    return name


def _mend_state_dict(
    name: str, sharding: Any, optimizer: torch.optim.Optimizer, packed: dict[str, Any]
) -> None:
    parameters: list[Any] = [p for group in optimizer.param_groups for p in group["params"]]
    state = {}
    for index, values in packed["state"].items():
        parameter = parameters[index] if isinstance(index, int) else None
        origin = getattr(parameter, "_origin", None)
        if origin is None or origin.sharding is not sharding or not origin.key:
            continue
        for key, value in values.items():
            if isinstance(value, DTensor) and type(value._local_tensor) is torch.Tensor:
                place = ("state", origin.key[1], name, key)
                own = ShardOrigin(sharding, place, value._local_tensor)
                state[index, key] = tag(plain_alias(value), own)
            elif isinstance(value, DTensor):  # Quantised here, but perhaps not on another rank.
                state[index, key] = value
    state |= _whole_unless_all_ask(state, sharding, -1, name)
    for (index, key), value in state.items():
        # The inner dicts are the optimizer's own.
        packed["state"][index] = {**packed["state"][index], key: value}


def shard_state(optimizer: torch.optim.Optimizer, parameters: Sequence[Any]) -> None:
    """Shard the state that was loaded whole, or made before the model was sharded."""
    if optimizer not in _unchecked_state:
        return
    _unchecked_state.discard(optimizer)
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if type(value) is ShardedTensor:
                state[key] = plain_alias(value)  # So that it gets an origin of its own.
            elif type(value) is torch.Tensor and value.shape == parameter.shape:
                state[key] = shard_like(parameter, value.to(parameter.device))


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    twin = _plain_copy(module, torch.device("cpu"), {})
    rebuild = copyreg._reconstructor  # type: ignore[attr-defined]
    return rebuild, (type(twin), object, None), twin.__getstate__()


def _plain_copy(model: nn.Module, device: torch.device | None, memo: dict[int, Any]) -> nn.Module:
    """Return an ordinary module with whole weights, as if the model had never been wrapped."""
    for name, parameter in model.named_parameters():
        if is_sharded(parameter) and id(parameter) not in memo:
            whole = whole_of(parameter).to(device)
            memo[id(parameter)] = nn.Parameter(whole, parameter.requires_grad)
        elif isinstance(parameter, DTensor) and not is_sharded(parameter):
            raise EzpzError(
                f"{name} is tensor parallel, so the model cannot be copied or pickled; copy it "
                "before splitting it, and save it with ezpz.save_checkpoint"
            )
    modules = [module for module in model.modules() if id(module) not in memo]
    for module in modules:
        memo[id(module)] = object.__new__(plain_class(module))
    for module in modules:
        state = _without_wrapping(vars(module))
        memo.setdefault(id(memo), []).append(state)  # Alive, so that no id is used again.
        vars(memo[id(module)]).update(copy.deepcopy(state, memo))
    twin: nn.Module = memo[id(model)]
    return twin


def plain_class(module: nn.Module) -> type:
    """Return the class that a module had before it was wrapped."""
    kinds = (kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))
    return getattr(module, "_ezpz_plain_class", None) or next(kinds)


def _without_wrapping(attributes: dict[str, Any]) -> dict[str, Any]:
    state = {
        name: value
        for name, value in attributes.items()
        if name not in _WRAPPING_ATTRIBUTES and not (callable(value) and _is_wrappings(value))
    }
    state.pop("_compiled_call_impl", None)
    if "forward" in attributes:  # A batch norm's knows how to copy itself.
        state["forward"] = attributes["forward"]
    for name, hooks in attributes.items():
        if name.endswith("_hooks") and isinstance(hooks, dict):
            state[name] = type(hooks)((k, v) for k, v in hooks.items() if not _is_wrappings(v))
    return state


def _is_wrappings(hook: Any) -> bool:
    function = getattr(hook, "func", None) or getattr(hook, "hook", None) or hook
    return str(getattr(function, "__module__", "")).startswith(_WRAPPING_PACKAGES)
