"""Makes torch's usual ways to save and copy a model give all of a sharded one.

A state dict that all ranks take holds their shards, as torch.distributed.checkpoint needs. One that
only some ranks take is gathered for them at once, before a file is opened.
"""

import contextlib
import contextvars
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ezpz.common.errors import EzpzError
from ezpz.distributed.collective_schedule import CollectiveIssuer, StepPhase
from ezpz.distributed.model_tensors import (
    class_before_wrapping,
    is_added_by_wrapping,
    reduce_ex_as_original_class,
)
from ezpz.distributed.wrap.sharded_tensor import gather_detached, is_sharded_tensor
from ezpz.torch_private import attributes_added_by_torch

_MAX_GPU_BYTES = 2**30

_skips_gathering = contextvars.ContextVar("skips_gathering", default=False)


@contextlib.contextmanager
def skip_state_dict_gathering() -> Iterator[None]:
    """In this block, FSDP's `state_dict` gathers nothing, so that one rank may list its keys."""
    token = _skips_gathering.set(True)
    try:
        yield
    finally:
        _skips_gathering.reset(token)


def add_gather_on_save_hooks(model: nn.Module, manager: CollectiveIssuer) -> None:
    """Hook an FSDP model's `state_dict`, pickling and copying, so that they give full tensors."""
    outermost: list[int] = []

    def enter(part: int, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        if not outermost:
            outermost.append(part)

    def leave(part: int, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        if outermost == [part]:
            outermost.clear()
            own = {name: value for name, value in state.items() if name.startswith(prefix)}
            state.update(gather_state_dict_if_needed(own, manager, part))

    for part, module in enumerate(model.modules()):
        if next(module.parameters(), None) is not None:
            module.register_state_dict_pre_hook(functools.partial(enter, part))
            module.register_state_dict_post_hook(functools.partial(leave, part))
            vars(module)["__deepcopy__"] = functools.partial(_unwrapped_copy, module, None)
            vars(module)["__reduce_ex__"] = functools.partial(_pickle_whole, module)


def gather_state_dict_if_needed(
    state: dict[Any, Any], manager: CollectiveIssuer, *what: Any
) -> dict[Any, Any]:
    """All-gather a state dict's DTensors if only some ranks called `state_dict`; else return {}."""
    sharded: dict[Any, Any] = {k: v for k, v in state.items() if isinstance(v, DTensor)}
    if not sharded or _skips_gathering.get():
        return {}
    if manager.schedule.sync_ranks(StepPhase.STATE_DICT, manager.number, *what):
        return {}
    if not all(map(is_sharded_tensor, sharded.values())):
        raise EzpzError(
            "only some ranks take this tensor parallel or quantised state_dict, and each has a "
            "part; call ezpz.save_checkpoint or ezpz.save_pretrained on every rank"
        )
    is_large = sum(v.numel() * v.element_size() for v in sharded.values()) > _MAX_GPU_BYTES
    wholes: dict[Any, torch.Tensor] = {}  # Tied weights stay tied.
    for value in sharded.values():
        if value._origin.key not in wholes:
            wholes[value._origin.key] = gather_detached(value).to("cpu" if is_large else None)
    return {name: wholes[value._origin.key] for name, value in sharded.items()}


def _pickle_whole(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    return reduce_ex_as_original_class(_unwrapped_copy(module, torch.device("cpu"), {}), protocol)


def _unwrapped_copy(model: nn.Module, device: torch.device | None, memo: dict[int, Any]) -> Any:
    """Return an ordinary module with whole weights, as if the model had never been wrapped."""
    for name, parameter in model.named_parameters():
        if is_sharded_tensor(parameter) and id(parameter) not in memo:
            whole = gather_detached(parameter).to(device)
            memo[id(parameter)] = nn.Parameter(whole, parameter.requires_grad)
        elif isinstance(parameter, DTensor) and not is_sharded_tensor(parameter):
            raise EzpzError(
                f"{name} is tensor parallel, so the model cannot be copied or pickled; copy it "
                "before splitting it, and save it with ezpz.save_checkpoint"
            )
    modules = [module for module in model.modules() if id(module) not in memo]
    for module in modules:
        memo[id(module)] = object.__new__(class_before_wrapping(module))
    for module in modules:
        state = _attributes_without_wrapping(module)
        memo.setdefault(id(memo), []).append(state)  # Kept alive, so that no id is used again.
        vars(memo[id(module)]).update(copy.deepcopy(state, memo))
    return memo[id(model)]


def _attributes_without_wrapping(module: nn.Module) -> dict[str, Any]:
    state, torchs_own = {}, attributes_added_by_torch()
    for name, value in vars(module).items():
        # A batch norm's `forward` knows how to copy itself.
        is_added = name != "forward" and callable(value) and is_added_by_wrapping(value)
        if name.endswith("_hooks") and isinstance(value, dict):
            kept = ((key, hook) for key, hook in value.items() if not is_added_by_wrapping(hook))
            state[name] = type(value)(kept)
        elif not is_added and name not in torchs_own:
            state[name] = value
    return state
