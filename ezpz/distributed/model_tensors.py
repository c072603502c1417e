"""Reaches a model's own tensors, classes and hooks, through whatever has wrapped it."""

import contextlib
import copyreg
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from ezpz import torch_private
from ezpz.torch_private import own_buffers, own_parameters

_WRAPPER_PREFIX = re.compile(rf"({'|'.join(torch_private.WRAPPER_MODULE_NAMES)})\.")


class TensorSlot:
    """A parameter or buffer with every module that holds it, so that replacing it keeps it tied."""

    def __init__(self, is_parameter: bool) -> None:
        self.is_parameter = is_parameter
        self.names: list[str] = []
        self.places: list[tuple[nn.Module, str]] = []

    @property
    def name(self) -> str:
        """The tensor's first dotted name in the model."""
        return self.names[0]

    @property
    def module(self) -> nn.Module:
        """The first module that holds the tensor."""
        return self.places[0][0]

    @property
    def tensor(self) -> torch.Tensor:
        """The parameter or buffer that the model now holds under this name."""
        module, key = self.places[0]
        holder = own_parameters(module) if self.is_parameter else own_buffers(module)
        return holder[key]  # type: ignore[no-any-return]

    @property
    def in_state_dict(self) -> bool:
        """Whether the model's `state_dict` includes the tensor."""
        return torch_private.is_in_state_dict(*self.places[0])

    def replace_tensor(self, tensor: torch.Tensor) -> None:
        """Replace this parameter or buffer with another tensor, in every module that holds it."""
        if self.is_parameter and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, self.tensor.requires_grad)
        for module, key in self.places:
            is_parameter = key in own_parameters(module)
            holder = own_parameters(module) if is_parameter else own_buffers(module)
            holder[key] = tensor

    def swap_contents(self, values: torch.Tensor) -> None:
        """Give the tensor new contents, but keep the object, which an optimizer may hold."""
        old = self.tensor
        new = nn.Parameter(values, old.requires_grad) if self.is_parameter else values
        vars(new).update(vars(old))
        try:
            torch.utils.swap_tensors(old, new)
        except RuntimeError:  # It has weak references, as a recurrent layer's weights do.
            self.replace_tensor(new)


def find_tensor_slots(model: nn.Module) -> list[TensorSlot]:
    """Return each distinct parameter and buffer of a model, with the modules that hold it."""
    slots: dict[int, TensorSlot] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        parameters = own_parameters(module)
        for key, tensor in (*parameters.items(), *own_buffers(module).items()):
            if tensor is not None:
                slot = slots.setdefault(id(tensor), TensorSlot(key in parameters))
                slot.names.append(f"{path}.{key}" if path else key)
                slot.places.append((module, key))
    return list(slots.values())


@contextlib.contextmanager
def temporarily_replace_tensors(replacements: Mapping[TensorSlot, torch.Tensor]) -> Iterator[None]:
    """Replace some of a model's parameters and buffers for the length of a `with` block."""
    originals = {slot: slot.tensor for slot in replacements}
    try:
        for slot, tensor in replacements.items():
            slot.replace_tensor(tensor)
        yield
    finally:
        for slot, tensor in originals.items():
            slot.replace_tensor(tensor)


def strip_wrapper_prefixes(name: str) -> str:
    """Return a tensor's name without what torch.compile and activation checkpointing add."""
    return _WRAPPER_PREFIX.sub("", name)


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the model inside torch.compile's and DDP's wrappers."""
    if (inner := torch_private.module_inside_compiled(model)) is not None:
        model = inner
    return unwrap_model(model.module) if isinstance(model, DistributedDataParallel) else model


def reshard_model(model: nn.Module) -> None:
    """Give a model its sharded parameters again: after a forward pass it may hold gathered ones."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def class_before_wrapping(module: nn.Module) -> type:
    """Return the class that a module had before FSDP or `wrap_model` gave it a subclass."""
    if recorded := getattr(module, "_ezpz_plain_class", None):
        return recorded  # type: ignore[no-any-return]
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))


def view_as_original_class(module: nn.Module) -> Any:
    """Return an object of a wrapped module's original class that shares all its attributes."""
    view: Any = object.__new__(class_before_wrapping(module))
    object.__setattr__(view, "__dict__", module.__dict__)
    return view


def reduce_ex_as_original_class(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Do a wrapped module's `__reduce_ex__`, so that it is loaded with its original class."""
    rebuild = copyreg._reconstructor  # type: ignore[attr-defined]
    return rebuild, (class_before_wrapping(module), object, None), module.__getstate__()


def is_hook_from_package(hook: object, *packages: str) -> bool:
    """Say whether a callable is defined in a module whose name begins with one of `packages`."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith(packages)


def is_added_by_wrapping(hook: object) -> bool:
    """Say whether FSDP or `wrap_model` has put this hook or method on a module."""
    return is_hook_from_package(hook, "torch.distributed.fsdp", "ezpz.distributed")
