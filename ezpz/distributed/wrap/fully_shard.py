"""Applies torch's `fully_shard` to a model, unit by unit."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ezpz.cluster.hostlist import brief
from ezpz.common.errors import EzpzError
from ezpz.distributed.mesh import making_groups
from ezpz.distributed.sharded_tensor import is_sharded
from ezpz.distributed.slots import find_slots
from ezpz.distributed.wrap import precision
from ezpz.distributed.wrap.fsdp_units import GatheredParameter
from ezpz.distributed.wrap.moved_parameters import leave_forwarding_address
from ezpz.log import get_logger

logger = get_logger(__name__)

# oneCCL lacks the average in some of its algorithms.
_SUMS_ONLY = ("xccl", "ccl")


def shard_in_place(
    model: nn.Module,
    mesh: DeviceMesh,
    units: Sequence[nn.Module],
    policy: MixedPrecisionPolicy,
    widens: bool,
    options: Mapping[str, Any],
) -> None:
    """Apply `fully_shard`, with `options`, to each unit and then to the model."""
    for name, layer in model.named_modules():
        if getattr(layer, "sparse", None) is True and isinstance(
            layer, nn.Embedding | nn.EmbeddingBag
        ):
            raise EzpzError(
                f"FSDP cannot shard the sparse gradient of {name or 'the model'}; make it with "
                "sparse=False, or give wrap_model use_fsdp=False"
            )
        if isinstance(layer, nn.RNNBase):  # cuDNN would move the weights out of FSDP's storage.
            vars(layer)["flatten_parameters"] = _do_nothing
    places: dict[tuple[int, torch.device], str] = {}
    for name, parameter in model.named_parameters():
        is_plain = type(parameter) is nn.Parameter and not parameter.is_meta and parameter.numel()
        place = (parameter.data_ptr(), parameter.device) if is_plain else None
        if place and places.setdefault(place, name) != name:
            raise EzpzError(
                f"{name} shares its memory with {places[place]}, which FSDP cannot keep so; give "
                "both modules the same Parameter, or give wrap_model use_fsdp=False"
            )
    needs_sums = dist.get_backend(mesh.get_group(0)).rpartition(":")[2] in _SUMS_ONLY
    for module in (*units, model):
        if widens:  # One unit at a time, so that the whole never takes twice its size.
            precision.widen(module)
        # FSDP cannot split a parameter with no dimension, nor a complex one.
        ignored = {p for p in module.parameters() if not p.ndim or p.is_complex()}
        ignored |= {p for p in module.parameters() if is_sharded(p)}  # Another model's.
        ignored |= set(options.get("ignored_params") or ())
        slots = [slot for slot in find_slots(module) if slot.is_parameter]
        before = {slot: slot.tensor for slot in slots if not is_sharded(slot.tensor)}
        for tensor in before.values():
            if not tensor.is_contiguous():
                tensor.data = tensor.data.contiguous()
        own = {**options, "ignored_params": ignored or None}
        with making_groups(mesh.device_type):  # Resharding to a smaller group makes a mesh.
            sharded: Any = fully_shard(module, mesh=mesh, mp_policy=policy, **own)
        if needs_sums:
            sharded.set_force_sum_reduction_for_comms(True)
        for slot, old in before.items():
            if (new := slot.tensor) is not old:
                find = functools.partial(_present_parameter, *slot.places[0], new)
                leave_forwarding_address(old, new, find)
    names = [name for name, part in model.named_modules() if name and isinstance(part, FSDPModule)]
    logger.info(
        "FSDP's units: %s.", f"{brief(names)}, and the rest" if names else "the whole model"
    )


def _do_nothing() -> None:
    pass


def _present_parameter(module: nn.Module, name: str, sharded: torch.Tensor) -> torch.Tensor:
    present = module._parameters.get(name)
    return present if isinstance(present, DTensor | GatheredParameter) else sharded
