"""Shards a model with torch's `fully_shard`, in units that FSDP gathers one at a time.

Units are the repeated blocks and other large parts. The rest stays with the root, which is whole
throughout a call. The choice bears on memory and speed, and never on the result.
"""

import collections
import fnmatch
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

from ezpz.cluster.hosts import abbreviate_hosts
from ezpz.common.errors import EzpzError
from ezpz.distributed.model_tensors import find_tensor_slots
from ezpz.distributed.process_groups import creating_process_groups
from ezpz.distributed.wrap import precision
from ezpz.distributed.wrap.fsdp_units import GatheredParameter
from ezpz.distributed.wrap.replaced_parameters import redirect_replaced_parameter
from ezpz.distributed.wrap.sharded_tensor import is_sharded_tensor
from ezpz.log import get_logger
from ezpz.torch_private import own_parameters

logger = get_logger(__name__)

UnitSelector = type | str | nn.Module
"""Names FSDP units: by their class, its name, their path in the model, or as a module."""

_LARGE_PARAMETER_COUNT = 1 << 20
# oneCCL lacks the average in some of its algorithms.
_SUMS_ONLY = ("xccl", "ccl")


def choose_fsdp_units(
    model: nn.Module, chosen: Iterable[UnitSelector] | UnitSelector | None = None
) -> list[nn.Module]:
    """Return the submodules that FSDP should gather one at a time, inner ones first."""
    uses = _parameter_uses(model)

    def is_tied_outside(unit: nn.Module) -> bool:
        return any(uses[key] != count for key, count in _parameter_uses(unit).items())

    if chosen is not None:
        units = _chosen_units(model, chosen)
        if tied := [name for name, unit in units.items() if is_tied_outside(unit)]:
            raise EzpzError(f"{tied[0]} shares weights with another module; leave it out of units")
        return list(reversed(units.values()))
    blocks = _named_blocks(model)
    # Beside blocks, a small child is not worth collectives of its own.
    has_blocks = bool(list(_units_below(model, blocks, smallest=None)))
    found = _units_below(model, blocks, _LARGE_PARAMETER_COUNT if has_blocks else 1)
    distinct = dict.fromkeys(found)  # In order. A block may be in the model twice.
    return [unit for unit in distinct if not is_tied_outside(unit)]


def _named_blocks(model: nn.Module) -> set[str]:
    """Hugging Face's models name their blocks' classes."""
    return {name for m in model.modules() for name in getattr(m, "_no_split_modules", None) or ()}


def _chosen_units(
    model: nn.Module, chosen: Iterable[UnitSelector] | UnitSelector
) -> dict[str, nn.Module]:
    is_one = isinstance(chosen, str | type) or (
        isinstance(chosen, nn.Module) and _has_forward(chosen)
    )
    modules = {
        name: module for name, module in model.named_modules() if name and _has_forward(module)
    }
    names = set()
    for wanted in [chosen] if is_one else chosen:  # type: ignore[union-attr]
        matches = {name for name in modules if _matches(wanted, name, modules[name])}
        if not matches:
            shown = wanted if isinstance(wanted, str | type) else type(wanted)
            raise EzpzError(
                f"units has {shown!r}, which is no module of this model that has a forward; "
                "give a class, its name, or a path such as 'layers.*'"
            )
        names |= matches
    return {name: module for name, module in modules.items() if name in names}


def _matches(wanted: object, name: str, module: nn.Module) -> bool:
    if isinstance(wanted, str):
        is_as_deep = name.count(".") == wanted.count(".")
        return wanted in _class_names(module) or (is_as_deep and fnmatch.fnmatchcase(name, wanted))
    return isinstance(module, wanted) if isinstance(wanted, type) else module is wanted


def _class_names(module: nn.Module) -> set[str]:
    return {kind.__name__ for kind in type(module).__mro__}


def _parameter_uses(module: nn.Module) -> collections.Counter[int]:
    return collections.Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _units_below(module: nn.Module, named: set[str], smallest: int | None) -> Iterator[nn.Module]:
    """Yield the blocks, and with `smallest`, the other children that are at least so large."""
    in_stack, is_sequence = _is_stack(module), isinstance(module, nn.Sequential)
    for child in module.children():
        # Removing a parametrization needs the class that FSDP would replace.
        if not _size(child) or parametrize.is_parametrized(child):
            continue
        is_named = _has_forward(child) and not named.isdisjoint(_class_names(child))
        if is_named or (in_stack and _is_block(child)):
            yield child
        elif blocks := list(_units_below(child, named, None)):
            yield from blocks
        elif smallest and _has_forward(child) and (is_sequence or _size(child) >= smallest):
            yield child


def _is_stack(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleDict):
        return all(key.isdecimal() for key in module)
    if isinstance(module, nn.Sequential):
        kinds = collections.Counter(type(child) for child in module if _is_block(child))
        return max(kinds.values(), default=0) > 1
    return isinstance(module, nn.ModuleList)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _is_block(module: nn.Module) -> bool:
    return _has_forward(module) and any(map(_size, module.children()))


def shard_in_place(
    model: nn.Module,
    mesh: DeviceMesh,
    units: Sequence[nn.Module],
    policy: MixedPrecisionPolicy,
    upcasts: bool,
    options: Mapping[str, Any],
) -> None:
    """Shard a model: call `fully_shard` with `options` on the given submodules, then the root."""
    _check_shardable(model)
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):  # cuDNN would move the weights out of FSDP's storage.
            vars(layer)["flatten_parameters"] = _do_nothing
    needs_sums = dist.get_backend(mesh.get_group(0)).rpartition(":")[2] in _SUMS_ONLY
    for module in (*units, model):
        if upcasts:  # One unit at a time, so that the whole never takes twice its size.
            precision.upcast_trainable_weights(module)
        # FSDP cannot split a parameter with no dimension, nor a complex one.
        ignored = {p for p in module.parameters() if not p.ndim or p.is_complex()}
        ignored |= {p for p in module.parameters() if is_sharded_tensor(p)}  # Another model's.
        ignored |= set(options.get("ignored_params") or ())
        slots = [slot for slot in find_tensor_slots(module) if slot.is_parameter]
        before = {slot: slot.tensor for slot in slots if not is_sharded_tensor(slot.tensor)}
        for tensor in before.values():
            if not tensor.is_contiguous():
                tensor.data = tensor.data.contiguous()
        own = {**options, "ignored_params": ignored or None}
        with creating_process_groups(
            mesh.device_type
        ):  # Resharding to a smaller group makes a mesh.
            sharded: Any = fully_shard(module, mesh=mesh, mp_policy=policy, **own)
        if needs_sums:
            sharded.set_force_sum_reduction_for_comms(True)
        for slot, old in before.items():
            new = slot.tensor
            if new is not old:
                find = functools.partial(_present_parameter, *slot.places[0], new)
                redirect_replaced_parameter(old, new, find)
    names = [name for name, part in model.named_modules() if name and isinstance(part, FSDPModule)]
    logger.info(
        "FSDP's units: %s.",
        f"{abbreviate_hosts(names)}, and the rest" if names else "the whole model",
    )


def _check_shardable(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            raise EzpzError(
                f"FSDP cannot shard the sparse gradient of {name or 'the model'}; make it with "
                "sparse=False, or give wrap_model use_fsdp=False"
            )
    names_by_address: dict[tuple[int, torch.device], str] = {}
    for name, parameter in model.named_parameters():
        if type(parameter) is nn.Parameter and not parameter.is_meta and parameter.numel():
            first = names_by_address.setdefault((parameter.data_ptr(), parameter.device), name)
            if first != name:
                raise EzpzError(
                    f"{name} shares its memory with {first}, which FSDP cannot keep so; give "
                    "both modules the same Parameter, or give wrap_model use_fsdp=False"
                )


def _do_nothing() -> None:
    pass


def _present_parameter(module: nn.Module, name: str, sharded: torch.Tensor) -> torch.Tensor:
    present = own_parameters(module).get(name)
    return present if isinstance(present, DTensor | GatheredParameter) else sharded
