"""A model's tensors with the places that hold them, so that replacing one keeps its ties."""

import contextlib
import re
from collections.abc import Iterator, Mapping

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

_WRAPPER_NAMES = re.compile(r"(_orig_mod|_checkpoint_wrapped_module)\.")


class TensorSlot:
    def __init__(self, is_parameter: bool) -> None:
        self.is_parameter = is_parameter
        self.names: list[str] = []
        self.places: list[tuple[nn.Module, str]] = []

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def tensor(self) -> torch.Tensor:
        module, key = self.places[0]
        tensor = (module._parameters if self.is_parameter else module._buffers)[key]
        assert tensor is not None
        return tensor

    @property
    def is_saved(self) -> bool:
        module, key = self.places[0]
        return key not in module._non_persistent_buffers_set

    def put(self, tensor: torch.Tensor) -> None:
        if self.is_parameter and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, self.tensor.requires_grad)
        for module, key in self.places:
            holder = module._parameters if key in module._parameters else module._buffers
            holder[key] = tensor  # type: ignore[assignment]

    def become(self, values: torch.Tensor) -> None:
        """Like `put`, but an optimizer that holds the parameter already goes on holding it."""
        old = self.tensor
        new = nn.Parameter(values, old.requires_grad) if self.is_parameter else values
        vars(new).update(vars(old))
        try:
            torch.utils.swap_tensors(old, new)
        except RuntimeError:  # It has weak references, as a recurrent layer's weights do.
            self.put(new)


def find_tensor_slots(model: nn.Module) -> list[TensorSlot]:
    slots: dict[int, TensorSlot] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                slot = slots.setdefault(id(tensor), TensorSlot(key in module._parameters))
                slot.names.append(f"{path}.{key}" if path else key)
                slot.places.append((module, key))
    return list(slots.values())


@contextlib.contextmanager
def temporarily_replace_tensors(stand_ins: Mapping[TensorSlot, torch.Tensor]) -> Iterator[None]:
    originals = {slot: slot.tensor for slot in stand_ins}
    try:
        for slot, tensor in stand_ins.items():
            slot.put(tensor)
        yield
    finally:
        for slot, tensor in originals.items():
            slot.put(tensor)


def strip_wrapper_prefixes(name: str) -> str:
    return _WRAPPER_NAMES.sub("", name)


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the model inside torch.compile's and DDP's wrappers."""
    if (inner := model._modules.get("_orig_mod")) is not None:
        model = inner
    return unwrap_model(model.module) if isinstance(model, DistributedDataParallel) else model


def reshard_model(model: nn.Module) -> None:
    """After a forward pass, FSDP2 may still hold gathered stand-ins for the parameters."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
