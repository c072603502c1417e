"""Gives a model its first values, the same on all ranks: rank 0's, a file's or an initialiser's."""

import collections
import functools
import gc
import inspect
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch._compile import _disable_dynamo
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from ezpz.common.errors import EzpzError
from ezpz.distributed.model_tensors import (
    TensorSlot,
    find_tensor_slots,
    temporarily_replace_tensors,
)
from ezpz.distributed.seeds import preserve_random_state, seed_this_device
from ezpz.distributed.wrap.sharded_tensor import is_sharded
from ezpz.distributed.wrap.weight_loading import load_weights
from ezpz.log import get_logger
from ezpz.torch_private import local_shard_and_slices

# MERGED ezpz.distributed.initialising
# Initialises a model that was made on the meta device, one unit at a time.
#
# Each unit is made whole from plain tensors, with the same random numbers on every rank, while the
# rest of the model is meta. So any initialiser works, and the weights do not depend on the ranks.

Initialiser = Callable[[nn.Module], object]

_UNSET_BYTE = 0xA5


@torch.no_grad()
def initialise(
    model: nn.Module,
    wanted: Sequence[TensorSlot],
    units: Sequence[nn.Module],
    init: Initialiser | None,
    seed: int,
    device: torch.device,
) -> list[TensorSlot]:
    """Return the slots that no initialiser set. They hold values for which `is_unset` is true."""
    unit_of = {module: unit for unit in reversed(units) for module in unit.modules()}
    batches: dict[nn.Module | None, list[TensorSlot]] = collections.defaultdict(list)
    for slot in wanted:
        batches[unit_of.get(slot.places[0][0])].append(slot)
    targets = {slot: slot.tensor for slot in wanted}
    hollow = {slot: _like(slot.tensor, torch.device("meta")) for slot in find_tensor_slots(model)}
    unset = []
    with preserve_random_state(), temporarily_replace_tensors(hollow):
        seed_this_device(seed)
        for batch in batches.values():
            with temporarily_replace_tensors({slot: _blank(targets[slot]) for slot in batch}):
                with device:
                    _run_initialisers(model, [name for s in batch for name in s.names], init)
                for slot in batch:
                    local, box = local_shard_and_slices(targets[slot])
                    if local.numel():
                        local.copy_(slot.tensor[box])
                    if is_unset(slot.tensor):
                        unset.append(slot)
        if init and (attributes := meta_attributes(model)):
            with device:
                _run_initialisers(model, attributes, init)
    return unset


def meta_attributes(model: nn.Module) -> list[str]:
    """Name the meta tensors that are neither parameters nor buffers. torch ignores them in sums."""
    names = []
    for path, module in model.named_modules():
        for key, value in vars(module).items():
            # Recurrent layers and the older weight norms renew these in each forward pass.
            is_renewed = key == "_flat_weights" or {f"{key}_g", f"{key}_orig"} & {
                *module._parameters
            }
            if key not in ("_parameters", "_buffers", "_modules") and not is_renewed:
                leaves = pytree.tree_leaves(value)
                if any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in leaves):
                    names.append(f"{path}.{key}".lstrip("."))
    return names


def _like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    blank = _like(tensor, tensor.device)
    if blank.is_floating_point():
        return blank.fill_(torch.nan)
    blank.flatten().view(torch.uint8).fill_(_UNSET_BYTE)
    return blank


def is_unset(tensor: torch.Tensor) -> bool:
    local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
    if local.is_meta or not local.numel():
        return local.is_meta
    if local.is_floating_point():
        return bool(local.max().isnan())
    return bool((local.flatten().view(torch.uint8) == _UNSET_BYTE).all())


def _run_initialisers(model: nn.Module, names: Sequence[str], init: Initialiser | None) -> None:
    """In the order of a model's construction: the layers' own, the library's, the user's."""
    paths = {""}
    for name in names:
        while name := name.rpartition(".")[0]:
            paths.add(name)
    modules = list(_children_first(model, "", paths, None))
    for module, _ in modules:
        for method in ("reset_parameters", "_reset_parameters"):
            if hasattr(type(module), method):
                getattr(module, method)()
                break
    for module, pretrained in modules:
        if pretrained is not None:
            pretrained._init_weights(module)
    for module, _ in modules:
        if hasattr(type(module), "reset_lora_parameters"):
            owner: Any = next(m for m, _ in modules if hasattr(m, "peft_config"))
            for adapter, config in owner.peft_config.items():
                module.reset_lora_parameters(adapter, config.init_lora_weights)
    for module, _ in modules if init else ():
        init(module)  # type: ignore[misc]


def _children_first(
    module: nn.Module, path: str, paths: set[str], pretrained: Any
) -> Iterator[tuple[Any, Any]]:
    """Yield the modules on these paths, each with the nearest owner of `_init_weights(module)`."""
    method = getattr(type(module), "_init_weights", None)
    if method and len(inspect.signature(module._init_weights).parameters) == 1:  # type: ignore[arg-type]
        pretrained = module
    for name, child in module.named_children():
        if (child_path := f"{path}.{name}".lstrip(".")) in paths:
            yield from _children_first(child, child_path, paths, pretrained)
    yield module, pretrained


def unset_error(names: Sequence[str]) -> EzpzError:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return EzpzError(
        f"nothing has set {names[0]}{more} since the model left the meta device; set it in "
        "wrap_model's init=, or make it a parameter or buffer that is loaded or reset"
    )


def refuse_to_run_unset(model: nn.Module, unset: Sequence[TensorSlot]) -> None:
    """The program may yet load or set them itself, until the first forward pass."""

    @_disable_dynamo
    def check(*_: object) -> None:
        if names := [slot.name for slot in unset if is_unset(slot.tensor)] + meta_attributes(model):
            raise unset_error(names)
        handle.remove()

    handle = model.register_forward_pre_hook(check, prepend=True)


# MERGED ezpz.distributed.start
# Gives a model its first values, the same on all ranks: rank 0's, a file's or an initialiser's.

logger = get_logger(__name__)

T = TypeVar("T")


class WeightSources(NamedTuple):
    weights: str | os.PathLike[str] | None = None
    init: Initialiser | None = None
    strict: bool = True


class _Layout(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_meta: bool
    is_trainable: bool

    @classmethod
    def of(cls, slot: TensorSlot) -> "_Layout":
        tensor = slot.tensor
        return cls(
            slot.name, tuple(tensor.shape), tensor.dtype, tensor.is_meta, tensor.requires_grad
        )


class WeightInitializer:
    """Make this before sharding, and call `fill` after.

    `groups` lead to the ranks that hold the same part of the model, and are used in turn. The
    tensors named in `ignored` are each rank's own.
    """

    def __init__(
        self,
        model: nn.Module,
        sources: WeightSources,
        groups: Sequence[ProcessGroup],
        device: torch.device,
        ignored: Collection[str] = (),
    ) -> None:
        self._model, self._sources, self._groups, self._device = model, sources, groups, device
        self._slots = [slot for slot in find_tensor_slots(model) if slot.name not in ignored]
        self._sharded = sharded_parameters(model)
        split = [t for slot in self._slots if self._is_split(t := slot.tensor)]
        self._tensor_groups = [split[0].device_mesh.get_group(-1)] if split else []  # type: ignore[attr-defined]
        self._first_ranks: dict[TensorSlot, torch.Tensor] = {}
        """What only the first rank has values for. Other ranks have meta tensors here."""
        self._empty: list[TensorSlot] = []
        (self._was_meta,) = self._on_any_rank([any(slot.tensor.is_meta for slot in self._slots)])
        if self._was_meta or groups:
            self._compare_with_first_rank()

    def _is_split(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, DTensor) and id(tensor) not in self._sharded

    def _on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        if not self._groups:
            return list(flags)
        tensor = torch.tensor(flags, dtype=torch.int32, device=self._device)
        for group in self._groups:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
        return list(map(bool, tensor.tolist()))

    def _of_first_rank(self, value: T, groups: Sequence[ProcessGroup]) -> T:
        box = [value]
        for group in groups:
            dist.broadcast_object_list(box, dist.get_global_rank(group, 0), group)
        return box[0]

    def _compare_with_first_rank(self) -> None:
        own = [_Layout.of(slot) for slot in self._slots]
        first = self._of_first_rank(own, self._groups)
        differences = sorted({row[:2] for row in own} ^ {row[:2] for row in first})
        by_name = {slot.name: slot for slot in self._slots}
        would_be_lost = not differences and any(
            row.is_meta and not by_name[row.name].tensor.is_meta for row in first
        )
        is_different, is_lost = self._on_any_rank([bool(differences), would_be_lost])
        if is_different:
            where = f" at {differences[0][0]}" if differences else ""
            raise EzpzError(f"the ranks' models differ{where}; build the same model on every rank")
        if is_lost:
            raise EzpzError("rank 0 has a meta tensor where another has values; load on rank 0")
        self._slots = [by_name[name] for name, *_ in first]
        is_lacking = self._on_any_rank([slot.tensor.is_meta for slot in self._slots])
        for slot, row, lacks in zip(self._slots, first, is_lacking, strict=True):
            # Loading and building a model may not freeze the same weights.
            slot.tensor.requires_grad_(row.is_trainable)
            if row.is_meta:
                self._empty.append(slot)
            elif lacks and isinstance(slot.tensor, DTensor):
                raise EzpzError("a split model must be meta on all ranks, or on none")
            elif lacks:
                self._first_ranks[slot] = slot.tensor.detach()
                slot.become(torch.empty(row.shape, dtype=row.dtype, device="meta"))

    @property
    def is_hollow(self) -> bool:
        return bool(self._empty)

    @property
    def is_all_meta(self) -> bool:
        return bool(self._empty) and not self._first_ranks

    @torch.no_grad()
    def copy_from_first_rank(self) -> None:
        """Start from one set of weights, as DDP does, even when every rank has its own seed."""
        for slot in self._slots:
            tensor = slot.tensor
            if tensor.is_meta or id(tensor) in self._sharded or not tensor.numel():
                continue
            local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
            # The buffers of a tensor parallel model may be each rank's own slice.
            is_whole = slot.is_parameter and not isinstance(tensor, DTensor)
            travelling = local.to(self._device, copy=True).contiguous()
            _broadcast(travelling, [*self._groups, *(self._tensor_groups if is_whole else ())])
            self._overwrite(local, travelling)

    @torch.no_grad()
    def copy_attributes_from_first_rank(self) -> None:
        """Do the same for tensors and arrays that are neither parameters nor buffers."""
        own = _plain_attributes(self._model)
        layouts = [(name, tensor.shape, tensor.dtype) for name, tensor in own.items()]
        for name, shape, dtype in self._of_first_rank(layouts, self._groups):
            tensor = own.get(name)
            if tensor is None or (tensor.shape, tensor.dtype) != (shape, dtype):
                tensor = torch.empty(shape, dtype=dtype)
            travelling = tensor.to(self._device, copy=True).contiguous()
            _broadcast(travelling.view(-1).view(torch.uint8), self._groups)
            if tensor is own.get(name):
                self._overwrite(tensor, travelling)

    def _overwrite(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        # An expanded tensor cannot be written to, and is the same everywhere.
        if not torch.equal(values, tensor.to(self._device)):
            for target in (*self._copies_of(tensor), tensor):
                target.copy_(values)

    def _copies_of(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Find its copies outside the model, as in a target network or a moving average.

        Its values are this rank's own random ones, so whatever equals it was copied from it.
        """
        first = tensor[(0,) * tensor.ndim]
        is_constant = bool((tensor == first).all())
        if is_constant and (tensor.numel() > 1 or not tensor.is_floating_point()):
            return []
        candidates = self._other_tensors.get(_likeness(tensor), ())
        return [other for other in candidates if torch.equal(other.to(tensor.device), tensor)]

    @functools.cached_property
    def _other_tensors(self) -> dict[tuple[Any, ...], list[torch.Tensor]]:
        own = [slot.tensor for slot in self._slots] + list(_plain_attributes(self._model).values())
        ids, shapes = set(map(id, own)), {tensor.shape for tensor in own}
        others = collections.defaultdict(list)
        for thing in gc.get_objects():
            is_other = type(thing) in (torch.Tensor, nn.Parameter) and id(thing) not in ids
            if is_other and _is_writable(thing) and thing.shape in shapes and thing.is_leaf:
                others[_likeness(thing)].append(thing)
        return others

    @torch.no_grad()
    def fill(self, units: Sequence[nn.Module]) -> None:
        self._allocate()
        for slot in list(self._first_ranks):
            whole = self._first_ranks.pop(slot)
            dtype, target = slot.tensor.dtype, slot.tensor
            if whole.is_meta:
                whole = torch.empty(whole.shape, dtype=dtype, device=self._device)
            whole = whole.to(self._device, dtype).contiguous()
            _broadcast(whole, self._groups)
            local, box = local_shard_and_slices(target)
            if local.numel():
                local.copy_(whole[box])
        empty = self._empty
        weights, init, strict = self._sources
        if weights is not None:
            groups = [*self._groups, *self._tensor_groups]
            loaded = load_weights(self._model, self._slots, Path(weights), strict, groups)
            empty = [slot for slot in empty if slot not in loaded]
        if self._was_meta:
            self._initialise(empty, units)
        elif init and weights is None:
            raise EzpzError("init= is for a model on the meta device; use model.apply(init) here")

    def _allocate(self) -> None:
        def real(tensor: Any) -> Any:
            return torch.empty_like(tensor, device=self._device) if tensor.is_meta else tensor

        for slot in self._slots:
            if slot.tensor.is_meta and not isinstance(slot.tensor, DTensor):
                slot.become(real(slot.tensor.detach()))
        if any(slot.tensor.is_meta for slot in self._slots):
            self._model._apply(real)  # As `to_empty` does, which lets FSDP follow.

    def _initialise(self, empty: Sequence[TensorSlot], units: Sequence[nn.Module]) -> None:
        own_seed = int(torch.randint(2**31, (), device="cpu")) if empty else 0
        seed = self._of_first_rank(own_seed, [*self._groups, *self._tensor_groups])
        init = self._sources.init
        unset = initialise(self._model, empty, units, init, seed, self._device)
        names = [slot.name for slot in unset] + meta_attributes(self._model)
        if names and self._sources != WeightSources():
            raise unset_error(names)
        if names:
            refuse_to_run_unset(self._model, unset)
        if empty and not init and self._sources.weights is None:
            logger.info(
                "Initialised the meta model with its modules' reset_parameters and _init_weights. "
                "If its constructor does more than that, pass init=."
            )


def _is_writable(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized
    if not is_dense or tensor.is_meta or tensor.is_inference():
        return False
    return bool(tensor.numel() and all(tensor.stride()) and tensor.untyped_storage().size())


def _plain_attributes(model: nn.Module) -> dict[str, torch.Tensor]:
    found = {}
    for path, module in model.named_modules():
        for key, value in vars(module).items():
            members = value if type(value) in (list, tuple) else [value]
            for index, member in enumerate(members):
                if type(member) is np.ndarray and member.dtype.kind in "fi":
                    is_plain = member.flags.writeable and member.flags.c_contiguous
                    member = torch.from_numpy(member) if is_plain else None
                if type(member) is torch.Tensor and member.is_leaf and _is_writable(member):
                    found[f"{path}.{key}.{index}"] = member
    return found


def _likeness(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor[(0,) * tensor.ndim].item()


def _broadcast(tensor: torch.Tensor, groups: Sequence[ProcessGroup]) -> None:
    for group in groups:
        dist.broadcast(tensor, dist.get_global_rank(group, 0), group)


def sharded_parameters(model: nn.Module) -> set[int]:
    """Return the ids of those that are sharded already, by the user or with another model."""
    parts = (part for part in model.modules() if isinstance(part, FSDPModule))
    shared = (parameter for parameter in model.parameters() if is_sharded(parameter))
    return {*map(id, shared), *(id(parameter) for part in parts for parameter in part.parameters())}
