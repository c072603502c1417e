"""Saves an optimizer's state under its parameters' names, and restores it exactly.

torch's own helpers step an optimizer to create its state, which changes Adam's step count, and
they fail on parameters that never had a gradient.

Most state is a few tensors, `PARAMETER/KEY`, that lie where their parameter does. Any other has a
pickled `PARAMETER/__layout__` too: the state without its tensors, and a *spec* for each tensor.
A spec is a dict of the ways in which the tensor is unusual:

- `placements`: it is a DTensor, and is not split as its parameter is.
- `plain`: it is no DTensor, though its parameter is one.
- `shard`: it is a DTensor of this shape, stride and offsets, and each rank stored its own shard.
- `subclass`, `inner`: it is a wrapper subclass, and the tensors inside it were stored.
- `on_cpu`: it is not on the device where torch would put it.
"""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, empty
from torch.optim import Optimizer

from ezpz.checkpoint.saved_tensors import SavedTensors
from ezpz.checkpoint_io.tensors import (
    Tensors,
    pickle_to_tensor,
    shard_offsets,
    subclass_inner_tensors,
    unpickle_from_tensor,
)
from ezpz.common.errors import EzpzError
from ezpz.distributed.devices import current_device
from ezpz.distributed.wrap.replaced_parameters import point_optimizer_at_sharded_parameters
from ezpz.distributed.wrap.sharded_tensor import as_sharded_optimizer_state, is_sharded_tensor
from ezpz.torch_private import accepts_load_state_dict_hooks, local_tensor, pytree

_Spec = dict[str, Any]

_LAYOUT = "__layout__"
_VALUE = "__value__"  # The key of a parameter itself, if it is in none of the saved models.
_NO_PARAMETER = "#rest"  # In place of a parameter's name, for state that belongs to none.


class OptimizerCheckpointer:
    """Saves and restores an optimizer's state, under the names of its parameters."""

    def __init__(self, optimizer: Optimizer, names: Mapping[torch.Tensor, str]) -> None:
        self._optimizer = optimizer
        point_optimizer_at_sharded_parameters(optimizer)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._names = [names.get(p, f"#{index}") for index, p in enumerate(parameters)]
        self._parameters: Tensors = dict(zip(self._names, parameters, strict=True))
        self._outside_models = {
            f"{name}/{_VALUE}": p.detach() for name, p in self._parameters.items() if p not in names
        }
        self._fused: set[str] = set()
        self._layouts: dict[str, Any] = {}
        self.keeps_shards_local = False
        """Whether each rank's shards are saved as its own. All ranks must agree on this."""

    def has_tensor_subclass_shards(self) -> bool:
        """Return whether the optimizer has shards of a tensor subclass; those cannot reshard."""
        return any(map(_has_opaque_shard, pytree.tree_leaves(self._optimizer.state_dict())))

    def state_to_save(self) -> tuple[Tensors, Any]:
        """Return the optimizer's tensors by name, and its parameter groups to pickle."""
        rest = dict(self._optimizer.state_dict())
        groups, states = rest.pop("param_groups", None), {}
        self._note_fused(groups)
        if "state" in rest:
            rest["state"] = dict(rest["state"])
            for index, name in enumerate(self._names):
                if index in rest["state"]:
                    states[name] = rest["state"].pop(index)
        if rest.keys() != {"state"} or rest["state"]:
            states[_NO_PARAMETER] = rest

        tensors = dict(self._outside_models)
        for owner, state in states.items():
            leaves, structure = pytree.tree_flatten_with_path(state)
            specs = {
                _path_to_key(path): self._add_tensors(leaf, owner, _path_to_key(path), tensors)
                for path, leaf in leaves
                if _is_stored_apart(leaf)
            }
            is_flat = type(state) is dict and state and state.keys() == specs.keys()
            if not is_flat or any(specs.values()) or any("/" in key for key in specs):
                bare = structure.unflatten(None if _is_stored_apart(x) else x for _, x in leaves)
                tensors[f"{owner}/{_LAYOUT}"] = pickle_to_tensor((bare, specs))
        return tensors, {"groups": groups}

    def _add_tensors(self, tensor: Any, owner: str, key: str, tensors: Tensors) -> _Spec:
        """Add a tensor, or the tensors inside it, to `tensors`, and return its spec."""
        parameter = self._parameters.get(owner)
        spec: _Spec = {}
        if isinstance(tensor, DTensor):
            if not _is_sharded_like(tensor, parameter):
                spec["placements"] = list(map(_encode_placement, tensor.placements))
            if self.keeps_shards_local:
                spec["shard"] = tuple(tensor.shape), tensor.stride(), shard_offsets(tensor)
                tensor = local_tensor(tensor)
        elif isinstance(parameter, DTensor) and _is_dtensor_by_default(tensor.shape, parameter):
            spec["plain"] = True

        if not isinstance(tensor, DTensor) and (inner := subclass_inner_tensors(tensor)):
            context = tensor.__tensor_flatten__()[1]
            spec["subclass"] = type(tensor), context, tuple(tensor.shape), tensor.stride()
            spec["inner"] = {
                name: self._add_tensors(each, owner, f"{key}.{name}", tensors)
                for name, each in inner.items()
            }
            return spec
        if tensor.device != self._default_device(owner, key):
            spec["on_cpu"] = tensor.device.type == "cpu"
        tensors[f"{owner}/{key}"] = tensor.detach()
        return spec

    def _note_fused(self, groups: Any) -> None:
        fused = [group for group in groups or () if group.get("fused") or group.get("capturable")]
        numbers = {number for group in fused for number in group["params"]}
        self._fused = {name for number, name in enumerate(self._names) if number in numbers}

    def _default_device(self, owner: str, key: str) -> torch.device:
        """Return where torch keeps this entry: with its parameter, except for most step counts."""
        if owner not in self._parameters or (key == "step" and owner not in self._fused):
            return torch.device("cpu")
        return self._parameters[owner].device

    def tensors_to_load_into(self, current: Tensors, saved: SavedTensors, own: Any) -> Tensors:
        """Return the tensors to load the optimizer's saved state into, allocating missing ones."""
        keys = collections.defaultdict(list)
        for name in saved.layouts:
            owner, _, key = name.rpartition("/")
            keys[owner].append(key)
        owners = [*self._names, _NO_PARAMETER]
        pickles = saved.read(f"{owner}/{_LAYOUT}" for owner in owners if _LAYOUT in keys[owner])
        self._note_fused(own["groups"])
        targets = {name: x for name, x in self._outside_models.items() if name in saved.layouts}

        def allocate(owner: str, key: str, spec: _Spec, is_inner: bool = False) -> None:
            for attribute, inner in spec.get("inner", {}).items():
                allocate(owner, f"{key}.{attribute}", inner, is_inner=True)
            if "inner" not in spec:
                name = f"{owner}/{key}"
                fresh = self._allocate_tensor(saved, owner, key, spec, is_inner)
                # Load into the existing state if it fits, so that memory is not needed twice.
                targets[name] = current[name] if _are_alike(fresh, current.get(name)) else fresh

        self._layouts = {}
        for owner in owners:
            if (name := f"{owner}/{_LAYOUT}") in pickles:
                targets[name] = pickles[name]
                self._layouts[owner] = unpickle_from_tensor(pickles[name], current_device)
            elif entries := [key for key in keys[owner] if key != _VALUE]:
                self._layouts[owner] = dict.fromkeys(entries), {key: {} for key in entries}
        for owner, (_, specs) in self._layouts.items():
            for key, spec in specs.items():
                self._check_sharding(owner, spec)
                allocate(owner, key, spec)
        return targets

    def _check_sharding(self, owner: str, spec: _Spec) -> None:
        """Raise unless the parameter is sharded as when its tensor subclass state was saved."""
        parameter = self._parameters.get(owner)
        if "shard" in spec and "placements" in spec:
            fits = self._mesh(owner, spec) is not None
        elif "shard" in spec:
            fits = parameter is not None and shard_offsets(parameter) == spec["shard"][2]
        else:
            fits = "subclass" not in spec or "plain" in spec or not isinstance(parameter, DTensor)
        if not fits:
            raise EzpzError(
                f"the optimizer's state of {owner} is a tensor subclass, which cannot be split "
                "anew; run on as many ranks and wrap as the saving run did, or leave it out"
            )

    def _allocate_tensor(
        self, saved: SavedTensors, owner: str, key: str, spec: _Spec, is_inner: bool
    ) -> torch.Tensor:
        layout, parameter = saved.layouts[f"{owner}/{key}"], self._parameters.get(owner)
        size, dtype, device = layout.size, layout.properties.dtype, self._default_device(owner, key)
        if "on_cpu" in spec:
            device = torch.device("cpu") if spec["on_cpu"] else current_device()
        # State of its parameter's type follows it, if the model is now in another precision.
        if parameter is not None and key != "step" and not is_inner:
            dtype = parameter.dtype if dtype == saved.dtype_of(owner) else dtype

        placements = None
        if not (is_inner or "plain" in spec or "shard" in spec):
            mesh = self._mesh(owner, spec)
            if mesh is not None and "placements" in spec:
                placements = _decode_placements(spec, mesh.ndim)
            elif isinstance(parameter, DTensor) and _is_dtensor_by_default(size, parameter):
                is_like = size == parameter.shape
                placements = list(parameter.placements) if is_like else [Replicate()] * mesh.ndim
        if placements:
            return empty(size, dtype=dtype, device_mesh=mesh, placements=placements).to(device)
        if type(parameter) in (torch.Tensor, nn.Parameter) and size == parameter.shape:  # type: ignore[union-attr]
            return torch.empty_like(parameter, dtype=dtype, device=device)  # type: ignore[arg-type]
        return torch.empty(size, dtype=dtype, device=device)

    def _mesh(self, owner: str, spec: _Spec) -> Any:
        if owner in self._parameters:
            return getattr(self._parameters[owner], "device_mesh", None)
        meshes = (p.device_mesh for p in self._parameters.values() if isinstance(p, DTensor))
        return next(meshes, None) if "placements" in spec else None

    def restore(self, tensors: Tensors, own: Any) -> None:
        """Rebuild the optimizer's state from the loaded tensors, and give it to the optimizer."""
        states = {}
        for owner, (bare, specs) in self._layouts.items():
            found = {key: self._assemble(tensors, owner, key, spec) for key, spec in specs.items()}
            leaves, structure = pytree.tree_flatten_with_path(bare)
            filled = [found.get(_path_to_key(path), leaf) for path, leaf in leaves]
            states[owner] = structure.unflatten(filled)
        for name, value in own.get("others", {}).items():  # Formats 1 and 2.
            owner, _, key = name.rpartition("/")
            states.setdefault(owner, {})[key] = value

        packed = states.get(_NO_PARAMETER, {"state": {}})
        for index, name in enumerate(self._names):
            if name in states:
                packed["state"][index] = states[name]
        if own["groups"] is not None:
            packed["param_groups"] = own["groups"]
        with contextlib.ExitStack() as stack:
            # A wrapper passes the state on to an optimizer that it holds.
            held = [x for x in vars(self._optimizer).values() if isinstance(x, Optimizer)]
            for each in {self._optimizer, *held}:
                if accepts_load_state_dict_hooks(each):
                    stack.enter_context(_without_casts(each))
            self._optimizer.load_state_dict(packed)

    def _assemble(self, tensors: Tensors, owner: str, key: str, spec: _Spec) -> torch.Tensor:
        if "subclass" in spec:
            kind, context, shape, stride = spec["subclass"]
            inner = {
                name: self._assemble(tensors, owner, f"{key}.{name}", each)
                for name, each in spec["inner"].items()
            }
            tensor: torch.Tensor = kind.__tensor_unflatten__(inner, context, shape, stride)
        else:
            tensor = tensors[f"{owner}/{key}"]
        parameter: Any = self._parameters.get(owner)
        if "shard" in spec:
            (shape, stride, _), mesh = spec["shard"], self._mesh(owner, spec)
            is_unusual = "placements" in spec
            split = _decode_placements(spec, mesh.ndim) if is_unusual else parameter.placements
            whole = DTensor.from_local(tensor, mesh, split, shape=torch.Size(shape), stride=stride)
            tensor = whole.to(tensor.device)
        owners = self._parameters.values() if parameter is None else [parameter]
        return _like_fresh_state(tensor, owners)


def _like_fresh_state(tensor: torch.Tensor, parameters: Iterable[Any]) -> torch.Tensor:
    """Make state that is sharded like a parameter of `wrap_model` act as a whole tensor.

    `zeros_like(parameter)` does, while a plain DTensor answers `.norm().item()` for its own shard.
    """
    if isinstance(tensor, DTensor) and not _has_opaque_shard(tensor):
        for parameter in filter(is_sharded_tensor, parameters):
            if _is_sharded_like(tensor, parameter):
                return as_sharded_optimizer_state(tensor, parameter)
    return tensor


@contextlib.contextmanager
def _without_casts(optimizer: Optimizer) -> Iterator[None]:
    """Keep `load_state_dict` from converting every tensor to its parameter's type.

    That conversion also turns a string into "<generator object ...>", and fails on an array.
    """
    held: dict[Any, Any] = {}

    def take(_: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
        numbers = (number for group in packed["param_groups"] for number in group["params"])
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        owners = dict(zip(numbers, parameters, strict=False))  # torch compares their lengths.
        held.clear()
        held.update({owners.get(key, key): value for key, value in packed["state"].items()})
        return {**packed, "state": {}}

    def put(_: Optimizer) -> None:
        state = collections.defaultdict(dict, held)
        optimizer.__setstate__({"state": state, "param_groups": optimizer.param_groups})

    with (
        optimizer.register_load_state_dict_pre_hook(take),
        optimizer.register_load_state_dict_post_hook(put, prepend=True),
    ):
        yield


def _path_to_key(path: pytree.KeyPath) -> str:
    """Return `exp_avg` for `state["exp_avg"]`, and `factors[0]` for `state["factors"][0]`."""
    first = getattr(path[0], "key", None) if path else None
    key: str = first + pytree.keystr(path[1:]) if isinstance(first, str) else pytree.keystr(path)
    return key


def _is_stored_apart(leaf: Any) -> bool:
    """Return whether a leaf is stored as a tensor. Others, such as sparse ones, are pickled."""
    if type(leaf) is torch.Tensor:
        return leaf.layout == torch.strided and not leaf.is_quantized
    return hasattr(leaf, "__tensor_flatten__")


def _has_opaque_shard(leaf: Any) -> bool:
    return isinstance(leaf, DTensor) and bool(subclass_inner_tensors(local_tensor(leaf)))


def _is_sharded_like(tensor: DTensor, parameter: Any) -> bool:
    placements = getattr(parameter, "placements", None)
    return tensor.placements == placements and tensor.shape == parameter.shape


def _is_dtensor_by_default(shape: torch.Size, parameter: DTensor) -> bool:
    """Return whether state of this shape is a DTensor, unless its spec says otherwise."""
    is_like = len(shape) > 0 and shape == parameter.shape
    # Reducing a parameter of wrap_model, which is a DTensor subclass, gives a plain tensor.
    return is_like or (shape.numel() > 1 and type(parameter) is DTensor)


def _are_alike(fresh: torch.Tensor, old: torch.Tensor | None) -> bool:
    def kind(x: torch.Tensor) -> tuple[Any, ...]:
        return x.shape, x.stride(), x.dtype, x.device, getattr(x, "placements", None)

    return old is not None and kind(fresh) == kind(old) and not _has_opaque_shard(old)


def _encode_placement(placement: Any) -> int | str | None:
    """Return a placement as a plain value, since each torch release pickles its class anew."""
    if placement.is_replicate():
        return None
    return str(placement.reduce_op) if placement.is_partial() else int(placement.dim)


def _decode_placements(spec: _Spec, dimensions: int) -> list[Placement]:
    described = spec.get("placements", ())
    if len(described) != dimensions:
        return [Replicate()] * dimensions
    return [
        Replicate() if each is None else Partial(each) if isinstance(each, str) else Shard(each)
        for each in described
    ]
