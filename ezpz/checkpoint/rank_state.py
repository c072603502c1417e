"""Splits the pickled state of each rank into pieces, so that equal pieces are stored once."""

import hashlib
import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ezpz.checkpoint_io.tensors import (
    Tensors,
    pickle_to_tensor,
    tensor_digest,
    unpickle_from_tensor,
)
from ezpz.distributed.devices import current_device
from ezpz.torch_private import pytree

PICKLED_PIECE = ""  # The path of the piece that holds all but the large tensors.
LARGE_BYTES = 1 << 16
_Names = dict[str, str]  # Each piece's name, by its path in the state dict.


class _ComparablePickler(pickle.Pickler):
    """Pickles equal values alike, whichever GPU they are on. The result cannot be loaded."""

    def reducer_override(self, thing: Any) -> Any:
        if torch.is_tensor(thing):
            return bytes, (tensor_digest(thing),)
        return (str, (thing.type,)) if isinstance(thing, torch.device) else NotImplemented


def hash_without_large_tensors(state: Any) -> bytes:
    """Hash a state dict without its large tensors, to check if ranks hold the same state."""
    state = pytree.tree_map(_sort_sets, _without_large(state))
    buffer = io.BytesIO()
    pickler = _ComparablePickler(buffer)
    pickler.fast = True  # So that one object in two places is like two equal ones.
    try:
        pickler.dump(state)
    except (ValueError, RecursionError):  # The state refers to itself.
        buffer = io.BytesIO()
        _ComparablePickler(buffer).dump(state)
    return hashlib.sha256(buffer.getbuffer()).digest()


def _sort_sets(leaf: Any) -> Any:
    """Sort a set, since each process has its own order for a set of strings."""
    return sorted(leaf, key=repr) if isinstance(leaf, set | frozenset) else leaf


def split_off_large_tensors(state: Any) -> Tensors:
    """Split a state dict into its large tensors, by key path, and one pickle of the rest."""
    leaves, _ = pytree.tree_flatten_with_path(state)
    large = {pytree.keystr(path): leaf for path, leaf in leaves if path and _is_large(leaf)}
    return {**large, PICKLED_PIECE: pickle_to_tensor(_without_large(state))}


def _without_large(state: Any) -> Any:
    """Replace each large tensor with an empty one, which remembers its device."""
    leaves, structure = pytree.tree_flatten(state)
    if structure.is_leaf() or not any(map(_is_large, leaves)):
        return state
    return structure.unflatten(x.new_empty(0) if _is_large(x) else x for x in leaves)


def _is_large(leaf: Any) -> bool:
    is_plain = type(leaf) is torch.Tensor and leaf.layout == torch.strided
    return is_plain and not leaf.requires_grad and leaf.nbytes >= LARGE_BYTES


def name_tensors_by_hash(parts: Mapping[str, Tensors]) -> tuple[dict[str, _Names], Tensors]:
    """Name tensors by hash. Return each object's names by key path, and the tensors by name."""
    names: dict[str, _Names] = {}
    pieces = {}
    for label, tensors in parts.items():
        for path, tensor in tensors.items():
            tensor = tensor.cpu().contiguous()
            content = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
            content.update(tensor.flatten().view(torch.uint8).numpy().data)
            name = names.setdefault(label, {})[path] = f"piece-{content.hexdigest()[:32]}"
            pieces[name] = tensor
    return names, pieces


def join_state_dict(names: _Names, read: Callable[[Iterable[str]], Tensors]) -> Any:
    """Rebuild a saved state dict, fetching its pickle and its large tensors with `read(names)`."""
    # One at a time, so that two equal tensors do not come back as one.
    pieces = {path: read([name])[name] for path, name in names.items()}
    state = unpickle_from_tensor(pieces.pop(PICKLED_PIECE), current_device)
    if not pieces:
        return state

    def fill(path: pytree.KeyPath, leaf: Any) -> Any:
        if (piece := pieces.get(pytree.keystr(path))) is None:
            return leaf
        return piece if leaf is None else piece.to(leaf.device)  # Earlier releases left None.

    return pytree.tree_map_with_path(fill, state)
