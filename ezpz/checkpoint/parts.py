"""Saves and restores each kind of object in a checkpoint; one object is called a part."""

import fnmatch
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ezpz.checkpoint.data.tracking import is_plain_loader, position_in_own_loop
from ezpz.checkpoint.optimizer_state import OptimizerCheckpointer
from ezpz.checkpoint.saved_tensors import SavedTensors
from ezpz.checkpoint_io.tensors import Tensors, find_nonfinite_tensors
from ezpz.common.errors import EzpzError
from ezpz.distributed.model_tensors import reshard_model, strip_wrapper_prefixes, unwrap_model
from ezpz.torch_private import module_inside_compiled, pytree


class ObjectCheckpointer(Protocol):
    """Saves and restores one object of a checkpoint, such as the model or the optimizer."""

    def state_to_save(self) -> tuple[Tensors, Any]:
        """Return the object's state to save: tensors that torch reshards, and a rest to pickle."""

    def tensors_to_load_into(self, current: Tensors, saved: SavedTensors, own: Any) -> Tensors:
        """Return the tensors to load a checkpoint into, leaving the `current` ones unchanged."""
        return current

    def restore(self, tensors: Tensors, own: Any) -> None:
        """Put a checkpoint's tensors and unpickled state into the model or other object."""


Parts = Mapping[str, ObjectCheckpointer]


class ModelCheckpointer(ObjectCheckpointer):
    """Saves and restores a model, under names that do not depend on how it is wrapped."""

    def __init__(self, model: nn.Module) -> None:
        if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
            raise EzpzError("FSDP1 models are not supported; use wrap_model, or state_dict_type")
        self._model = model

    def state_to_save(self) -> tuple[Tensors, Any]:
        state: dict[str, Any] = get_model_state_dict(self._model)
        tensors = {name: value for name, value in state.items() if torch.is_tensor(value)}
        return tensors, {name: value for name, value in state.items() if name not in tensors}

    def restore(self, tensors: Tensors, own: Any) -> None:
        set_model_state_dict(self._model, {**tensors, **own})

    def trainable_parameter_names(self) -> set[str]:
        """Return the names of the parameters that require gradients."""
        parameters = unwrap_model(self._model).named_parameters(remove_duplicate=False)
        return {strip_wrapper_prefixes(name) for name, p in parameters if p.requires_grad}

    def ddp_broadcast_buffer_names(self) -> set[str]:
        """Return the buffers that torch's DDP replaces with rank 0's at the next forward pass."""
        return {
            strip_wrapper_prefixes(name)
            for wrapper in (self._model, module_inside_compiled(self._model))
            if isinstance(wrapper, DistributedDataParallel)
            and getattr(wrapper, "broadcast_buffers", False)  # wrap_model's subclass has none.
            for name, _ in wrapper.module.named_buffers(remove_duplicate=False)
            if name not in wrapper.parameters_to_ignore
        }


class _StatefulCheckpointer(ObjectCheckpointer):
    """Saves and restores any object with a `state_dict`, such as a scheduler or data loader."""

    def __init__(self, label: str, obj: Any) -> None:
        if is_plain_loader(obj):
            obj = position_in_own_loop(obj)
        if not (hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")):
            remedy = "put it in an object that has both"
            if isinstance(obj, DataLoader):
                remedy = "use a plain DataLoader or torchdata's StatefulDataLoader, or ezpz.steps"
            raise TypeError(
                f"{label}= must have state_dict() and load_state_dict(), "
                f"and {type(obj).__name__} does not; {remedy}"
            )
        self._object = obj

    def state_to_save(self) -> tuple[Tensors, Any]:
        state = self._object.state_dict()
        leaves, structure = pytree.tree_flatten_with_path(state)
        shards = {pytree.keystr(path): x for path, x in leaves if isinstance(x, DTensor)}
        if shards:
            state = structure.unflatten(None if isinstance(x, DTensor) else x for _, x in leaves)
        return dict(shards), state

    def restore(self, tensors: Tensors, own: Any) -> None:
        # The saving run may have had no GPU, so the object itself says where its tensors belong.
        leaves, _ = pytree.tree_flatten_with_path(self._object.state_dict())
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
        self._object.load_state_dict(own)


class _ZeroShard:
    """This rank's state in a ZeroRedundancyOptimizer, whose own `state_dict` needs all ranks'."""

    def __init__(self, optimizer: Any) -> None:
        self._own, self._groups = optimizer.optim, optimizer.param_groups

    def state_dict(self) -> dict[str, Any]:
        groups = [{k: v for k, v in group.items() if k != "params"} for group in self._groups]
        return {"own": self._own.state_dict(), "groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._own.load_state_dict(state["own"])
        for group, saved in zip(self._groups, state["groups"], strict=True):
            group.update(saved)


def _is_zero_optimizer(thing: Any) -> bool:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")  # Slow to import.
    return module is not None and isinstance(thing, module.ZeroRedundancyOptimizer)


def make_checkpointers(objects: Mapping[str, Any]) -> dict[str, ObjectCheckpointer]:
    """Return a saver and loader for each model, optimizer or other named object but None."""
    names: dict[torch.Tensor, str] = {}
    parts: dict[str, ObjectCheckpointer] = {}
    for label, obj in objects.items():
        if isinstance(obj, nn.Module):
            parts[label] = ModelCheckpointer(obj)
            reshard_model(obj)
            for name, parameter in unwrap_model(obj).named_parameters():
                names.setdefault(parameter, f"{label}.{strip_wrapper_prefixes(name)}")
    for label, obj in objects.items():
        if _is_zero_optimizer(obj):
            parts[label] = _StatefulCheckpointer(label, _ZeroShard(obj))
        elif isinstance(obj, Optimizer):
            parts[label] = OptimizerCheckpointer(obj, names)
        elif label not in parts and obj is not None:
            parts[label] = _StatefulCheckpointer(label, obj)
    return parts


def require_finite(
    parts: Parts, tensors: Tensors, allowed: str | Iterable[str], step: int, root: Path
) -> None:
    """Raise if the parts' tensors show divergence. Untrained ones may be infinite, as masks are."""
    trainable = {
        f"{label}.{name}"
        for label, part in parts.items()
        if isinstance(part, ModelCheckpointer)
        for name in part.trainable_parameter_names()
    }
    optimizers = tuple(
        f"{k}." for k, part in parts.items() if isinstance(part, OptimizerCheckpointer)
    )
    untrained = {name for name in tensors.keys() - trainable if not name.startswith(optimizers)}
    patterns = [allowed] if isinstance(allowed, str) else list(allowed)
    names = [
        name
        for name in find_nonfinite_tensors(tensors, may_be_infinite=untrained)
        if name not in patterns and not any(fnmatch.fnmatchcase(name, each) for each in patterns)
    ]
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise EzpzError(
            f"step {step} was not saved: there is a NaN or an infinity in {names[0]}{more}, "
            f"so training has diverged. Earlier checkpoints in {root} are intact; resume with "
            f"safer settings, or pass allow_nonfinite={names[0]!r} if such values are meant"
        )
