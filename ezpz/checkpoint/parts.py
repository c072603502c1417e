"""How each kind of object is saved and restored.

A part has tensors that the ranks share, which torch.distributed.checkpoint reshards, and state
that is each rank's own, which is pickled.
"""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

from ezpz.checkpoint.optimizer_state import OptimizerPart
from ezpz.checkpoint_io.reader import CheckpointPartReader
from ezpz.checkpoint_io.tensors import Tensors
from ezpz.common.errors import EzpzError
from ezpz.distributed.model_tensors import reshard_model, strip_wrapper_prefixes, unwrap_model


class CheckpointPart(Protocol):
    def state(self) -> tuple[Tensors, Any]:
        """Return the named tensors, and the rest."""

    def targets(self, current: Tensors, saved: CheckpointPartReader, own: Any) -> Tensors:
        """Return the tensors to load into, given those of `state`. This changes nothing."""

    def restore(self, tensors: Tensors, own: Any) -> None: ...


class ModelPart:
    def __init__(self, model: nn.Module) -> None:
        if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
            raise EzpzError("FSDP1 models are not supported; use wrap_model, or state_dict_type")
        self._model = model

    def state(self) -> tuple[Tensors, Any]:
        state: dict[str, Any] = get_model_state_dict(self._model)
        tensors = {name: value for name, value in state.items() if torch.is_tensor(value)}
        return tensors, {name: value for name, value in state.items() if name not in tensors}

    def targets(self, current: Tensors, saved: CheckpointPartReader, own: Any) -> Tensors:
        return current

    def restore(self, tensors: Tensors, own: Any) -> None:
        set_model_state_dict(self._model, {**tensors, **own})

    def trainable(self) -> set[str]:
        parameters = unwrap_model(self._model).named_parameters(remove_duplicate=False)
        return {
            strip_wrapper_prefixes(name)
            for name, parameter in parameters
            if parameter.requires_grad
        }

    def broadcast_buffers(self) -> set[str]:
        """Return the buffers that torch's DDP replaces with rank 0's at the next forward pass."""
        return {
            strip_wrapper_prefixes(name)
            for wrapper in (self._model, self._model._modules.get("_orig_mod"))
            if isinstance(wrapper, DistributedDataParallel)
            and getattr(wrapper, "broadcast_buffers", False)  # wrap_model's subclass has none.
            for name, _ in wrapper.module.named_buffers(remove_duplicate=False)
            if name not in wrapper.parameters_to_ignore
        }


class StatefulPart:
    """Anything with `state_dict` and `load_state_dict`: a scheduler, a scaler, a data loader."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing

    def state(self) -> tuple[Tensors, Any]:
        state = self._thing.state_dict()
        leaves, structure = pytree.tree_flatten_with_path(state)
        shards = {pytree.keystr(path): x for path, x in leaves if isinstance(x, DTensor)}
        if shards:
            state = structure.unflatten(None if isinstance(x, DTensor) else x for _, x in leaves)
        return dict(shards), state

    def targets(self, current: Tensors, saved: CheckpointPartReader, own: Any) -> Tensors:
        return current

    def restore(self, tensors: Tensors, own: Any) -> None:
        # The saving run may have had no GPU, so the object itself says where its tensors belong.
        leaves, _ = pytree.tree_flatten_with_path(self._thing.state_dict())
        devices = {
            pytree.keystr(path): x.device
            for path, x in leaves
            if torch.is_tensor(x) and not x.is_meta
        }

        def place(path: pytree.KeyPath, saved: Any) -> Any:
            if (name := pytree.keystr(path)) in tensors:
                return tensors[name]
            return saved.to(devices[name]) if name in devices and torch.is_tensor(saved) else saved

        if devices:
            own = pytree.tree_map_with_path(place, own)
        self._thing.load_state_dict(own)


def make_checkpoint_parts(things: Mapping[str, Any]) -> dict[str, CheckpointPart]:
    names: dict[torch.Tensor, str] = {}
    parts: dict[str, CheckpointPart] = {}
    for label, thing in things.items():
        if isinstance(thing, nn.Module):
            parts[label] = ModelPart(thing)
            reshard_model(thing)
            for name, parameter in unwrap_model(thing).named_parameters():
                names.setdefault(parameter, f"{label}.{strip_wrapper_prefixes(name)}")
    for label, thing in things.items():
        if isinstance(thing, Optimizer):
            parts[label] = OptimizerPart(thing, names)
        elif label not in parts and thing is not None:
            if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
                remedy = (
                    "use torchdata's StatefulDataLoader, or derive its position from the step"
                    if isinstance(thing, DataLoader)
                    else "put it in an object that has both"
                )
                raise TypeError(
                    f"{label}= must have state_dict() and load_state_dict(), "
                    f"and {type(thing).__name__} does not; {remedy}"
                )
            parts[label] = StatefulPart(thing)
    return parts
