"""Gives a model its first values, the same on all ranks: rank 0's, a file's or an initialiser's.

A model on the meta device is initialised one unit at a time. Each unit is made whole from plain
tensors, with the same random numbers on every rank, while the rest of the model is meta. So any
initialiser works, and the weights do not depend on the number of ranks.
"""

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
from torch.distributed.tensor import DTensor

from ezpz import torch_private
from ezpz.common.errors import EzpzError
from ezpz.distributed.model_tensors import (
    TensorSlot,
    find_tensor_slots,
    temporarily_replace_tensors,
)
from ezpz.distributed.process_groups import (
    MeshGroups,
    all_reduce_over_groups,
    broadcast_over_groups,
)
from ezpz.distributed.seeds import preserve_random_state, seed_this_device
from ezpz.distributed.wrap.sharded_tensor import sharded_parameter_ids
from ezpz.distributed.wrap.weight_loading import load_weights
from ezpz.log import get_logger

logger = get_logger(__name__)

T = TypeVar("T")
InitFunction = Callable[[nn.Module], object]

# Fills a tensor that cannot hold NaN, to tell whether anything has set it since.
_UNSET_BYTE = 0xA5


class WeightSources(NamedTuple):
    """The arguments of `wrap_model` that say where a model's initial weights come from."""

    weights: str | os.PathLike[str] | None = None
    init: InitFunction | None = None
    strict: bool = True


class _Layout(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_meta: bool
    is_trainable: bool


class WeightInitializer:
    """Gives a model the same initial weights on all ranks.

    Create it before sharding, and call `materialize_weights` after. `groups` span the ranks that
    hold the same part of the model. The tensors named in `ignored` may differ between ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        sources: WeightSources,
        groups: MeshGroups,
        device: torch.device,
        ignored: Collection[str] = (),
    ) -> None:
        self._model, self._sources, self._groups, self._device = model, sources, groups, device
        self._slots = [slot for slot in find_tensor_slots(model) if slot.name not in ignored]
        self._sharded = sharded_parameter_ids(model)
        tensors = [slot.tensor for slot in self._slots]
        split = [t for t in tensors if isinstance(t, DTensor) and id(t) not in self._sharded]
        self._groups_with_tp = [*groups, split[0].device_mesh.get_group(-1)] if split else groups
        self._on_first_rank: dict[TensorSlot, torch.Tensor] = {}
        """What only the first rank has values for. Other ranks have meta tensors here."""
        self.meta_slots: list[TensorSlot] = []
        """What no rank has values for."""
        (self._was_meta,) = self._on_any_rank([any(tensor.is_meta for tensor in tensors)])
        if self._was_meta or groups:
            self._compare_with_first_rank()

    @property
    def is_model_on_meta_device(self) -> bool:
        """Whether the model is on the meta device, with no values on rank 0 to send the others."""
        return bool(self.meta_slots) and not self._on_first_rank

    def _on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        if not self._groups:
            return list(flags)
        tensor = torch.tensor(flags, dtype=torch.int32, device=self._device)
        all_reduce_over_groups(tensor, self._groups, dist.ReduceOp.MAX)
        return list(map(bool, tensor.tolist()))

    def _compare_with_first_rank(self) -> None:
        own = [_layout_of(slot) for slot in self._slots]
        first = _of_first_rank(own, self._groups)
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
        self._slots = [by_name[row.name] for row in first]
        is_lacking = self._on_any_rank([slot.tensor.is_meta for slot in self._slots])
        for slot, row, lacks in zip(self._slots, first, is_lacking, strict=True):
            # Loading and building a model may not freeze the same weights.
            slot.tensor.requires_grad_(row.is_trainable)
            if row.is_meta:
                self.meta_slots.append(slot)
            elif lacks and isinstance(slot.tensor, DTensor):
                raise EzpzError("a split model must be meta on all ranks, or on none")
            elif lacks:
                self._on_first_rank[slot] = slot.tensor.detach()
                slot.swap_contents(torch.empty(row.shape, dtype=row.dtype, device="meta"))

    @torch.no_grad()
    def copy_from_first_rank(self, with_attributes: bool) -> None:
        """Give every rank the first rank's parameters and buffers, as DDP does.

        `with_attributes` does the same for the modules' other tensors and NumPy arrays.
        """
        for slot in self._slots:
            tensor = slot.tensor
            if tensor.is_meta or id(tensor) in self._sharded or not tensor.numel():
                continue
            local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
            # The buffers of a tensor parallel model may be each rank's own slice.
            is_whole = slot.is_parameter and not isinstance(tensor, DTensor)
            values = local.to(self._device, copy=True).contiguous()
            broadcast_over_groups(values, self._groups_with_tp if is_whole else self._groups)
            self._overwrite(local, values)
        if not with_attributes:
            return
        own = _attribute_tensors(self._model)
        layouts = [(name, tensor.shape, tensor.dtype) for name, tensor in own.items()]
        for name, shape, dtype in _of_first_rank(layouts, self._groups):
            fits = name in own and (own[name].shape, own[name].dtype) == (shape, dtype)
            tensor = own[name] if fits else torch.empty(shape, dtype=dtype)
            values = tensor.to(self._device, copy=True).contiguous()
            broadcast_over_groups(values.view(-1).view(torch.uint8), self._groups)
            if fits:
                self._overwrite(tensor, values)

    def _overwrite(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        # An expanded tensor cannot be written to, and is the same everywhere.
        if not torch.equal(values, tensor.to(self._device)):
            for target in (*self._copies_of(tensor), tensor):
                target.copy_(values)

    def _copies_of(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Find a tensor's copies outside the model, as in a target network or a moving average.

        Its values are this rank's own random ones, so whatever equals it was copied from it.
        """
        is_constant = bool((tensor == tensor[(0,) * tensor.ndim]).all())
        if is_constant and (tensor.numel() > 1 or not tensor.is_floating_point()):
            return []
        candidates = self._other_tensors.get(_fingerprint(tensor), ())
        return [other for other in candidates if torch.equal(other.to(tensor.device), tensor)]

    @functools.cached_property
    def _other_tensors(self) -> dict[tuple[Any, ...], list[torch.Tensor]]:
        own = [*(slot.tensor for slot in self._slots), *_attribute_tensors(self._model).values()]
        ids, shapes = set(map(id, own)), {tensor.shape for tensor in own}
        others = collections.defaultdict(list)
        for thing in gc.get_objects():
            is_other = type(thing) in (torch.Tensor, nn.Parameter) and id(thing) not in ids
            if is_other and _is_writable(thing) and thing.shape in shapes and thing.is_leaf:
                others[_fingerprint(thing)].append(thing)
        return others

    @torch.no_grad()
    def materialize_weights(self, units: Sequence[nn.Module]) -> None:
        """Allocate and initialise the model's meta tensors, or load them from `weights=`."""
        self._allocate()
        for slot in list(self._on_first_rank):
            whole, dtype = self._on_first_rank.pop(slot), slot.tensor.dtype
            if whole.is_meta:
                whole = torch.empty(whole.shape, dtype=dtype, device=self._device)
            whole = whole.to(self._device, dtype).contiguous()
            _copy_own_part(broadcast_over_groups(whole, self._groups), slot.tensor)
        empty = self.meta_slots
        weights, init, strict = self._sources
        if weights is not None:
            groups = self._groups_with_tp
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
                slot.swap_contents(real(slot.tensor.detach()))
        if any(slot.tensor.is_meta for slot in self._slots):
            torch_private.convert_module_tensors(self._model, real)

    def _initialise(self, empty: Sequence[TensorSlot], units: Sequence[nn.Module]) -> None:
        own_seed = int(torch.randint(2**31, (), device="cpu")) if empty else 0
        seed = _of_first_rank(own_seed, self._groups_with_tp)
        with preserve_random_state():
            seed_this_device(seed)
            unset = self._initialise_unit_by_unit(empty, units)
        names = [slot.name for slot in unset] + _meta_attributes(self._model)
        if names and self._sources != WeightSources():
            raise _unset_error(names)
        if names:
            _refuse_to_run_unset(self._model, unset)
        if empty and not self._sources.init and self._sources.weights is None:
            logger.info(
                "Initialised the meta model with its modules' reset_parameters and _init_weights. "
                "If its constructor does more than that, pass init=."
            )

    def _initialise_unit_by_unit(
        self, empty: Sequence[TensorSlot], units: Sequence[nn.Module]
    ) -> list[TensorSlot]:
        """Return the slots that no initialiser set. `_is_unset` is true of their values."""
        model, init = self._model, self._sources.init
        unit_of = {module: unit for unit in reversed(units) for module in unit.modules()}
        targets_by_unit: dict[nn.Module | None, dict[TensorSlot, torch.Tensor]] = {}
        for slot in empty:
            targets_by_unit.setdefault(unit_of.get(slot.module), {})[slot] = slot.tensor
        all_meta = {slot: _empty_like(slot.tensor, "meta") for slot in find_tensor_slots(model)}
        unset = []
        with temporarily_replace_tensors(all_meta):
            for targets in targets_by_unit.values():
                with temporarily_replace_tensors({s: _unset_like(t) for s, t in targets.items()}):
                    with self._device:
                        _run_initialisers(model, [name for s in targets for name in s.names], init)
                    for slot, target in targets.items():
                        _copy_own_part(slot.tensor, target)
                        if _is_unset(slot.tensor):
                            unset.append(slot)
            if init and (attributes := _meta_attributes(model)):
                with self._device:
                    _run_initialisers(model, attributes, init)
        return unset


def _layout_of(slot: TensorSlot) -> _Layout:
    tensor = slot.tensor
    shape = tuple(tensor.shape)
    return _Layout(slot.name, shape, tensor.dtype, tensor.is_meta, tensor.requires_grad)


def _of_first_rank(value: T, groups: MeshGroups) -> T:
    box = [value]
    for group in groups:
        dist.broadcast_object_list(box, dist.get_global_rank(group, 0), group)
    return box[0]


def _copy_own_part(whole: torch.Tensor, target: torch.Tensor) -> None:
    local, slices = torch_private.local_shard_and_slices(target)
    if local.numel():
        local.copy_(whole[slices])


def _is_writable(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized
    if not is_dense or tensor.is_meta or tensor.is_inference():
        return False
    return bool(tensor.numel() and all(tensor.stride()) and tensor.untyped_storage().size())


def _attribute_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors and arrays that are neither parameters nor buffers, all as tensors."""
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


def _fingerprint(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor[(0,) * tensor.ndim].item()


def _meta_attributes(model: nn.Module) -> list[str]:
    """Name the meta tensors that are neither parameters nor buffers. torch ignores them in sums."""
    names = []
    for path, module in model.named_modules():
        for key, value in torch_private.plain_attributes(module):
            leaves = torch_private.pytree.tree_leaves(value)
            if any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in leaves):
                names.append(f"{path}.{key}".lstrip("."))
    return names


def _empty_like(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Unlike `torch.empty_like`, this gives a plain, whole tensor for a DTensor."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)


def _unset_like(tensor: torch.Tensor) -> torch.Tensor:
    blank = _empty_like(tensor, tensor.device)
    if blank.is_floating_point():
        return blank.fill_(torch.nan)
    blank.flatten().view(torch.uint8).fill_(_UNSET_BYTE)
    return blank


def _is_unset(tensor: torch.Tensor) -> bool:
    local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
    if local.is_meta or not local.numel():
        return local.is_meta
    if local.is_floating_point():
        return bool(local.max().isnan())
    return bool((local.flatten().view(torch.uint8) == _UNSET_BYTE).all())


def _run_initialisers(model: nn.Module, names: Sequence[str], init: InitFunction | None) -> None:
    """Initialise the modules above these tensors: by their own code, the library's, the user's."""
    paths = {""}
    for name in names:
        while name := name.rpartition(".")[0]:
            paths.add(name)
    modules = list(_children_first(model, "", paths, None))
    for module, _ in modules:
        for method in torch_private.RESET_METHODS:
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
    if init:
        for module, _ in modules:
            init(module)


def _children_first(
    module: Any, path: str, paths: set[str], pretrained: Any
) -> Iterator[tuple[Any, Any]]:
    """Yield the modules on these paths, each with the nearest Hugging Face model around it."""
    has_method = getattr(type(module), "_init_weights", None)
    if has_method and len(inspect.signature(module._init_weights).parameters) == 1:
        pretrained = module
    for name, child in module.named_children():
        child_path = f"{path}.{name}".lstrip(".")
        if child_path in paths:
            yield from _children_first(child, child_path, paths, pretrained)
    yield module, pretrained


def _unset_error(names: Sequence[str]) -> EzpzError:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return EzpzError(
        f"nothing has set {names[0]}{more} since the model left the meta device; set it in "
        "wrap_model's init=, or make it a parameter or buffer that is loaded or reset"
    )


def _refuse_to_run_unset(model: nn.Module, unset: Sequence[TensorSlot]) -> None:
    """The program may yet load or set these tensors itself, until the first forward pass."""

    @torch_private.disable_dynamo
    def check(*_: object) -> None:
        names = [slot.name for slot in unset if _is_unset(slot.tensor)] + _meta_attributes(model)
        if names:
            raise _unset_error(names)
        handle.remove()

    handle = model.register_forward_pre_hook(check, prepend=True)
