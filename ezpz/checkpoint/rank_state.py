"""Each rank's own state. Its pieces are named by their content, so equal ones are stored once."""

import hashlib
import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ezpz.checkpoint_io.tensors import Tensors, tensor_digest
from ezpz.distributed.devices import current_device

PICKLED = ""
"""The path of the piece that holds all but the large tensors."""
_LARGE_BYTES = 1 << 16


def pickle_to_tensor(value: Any) -> torch.Tensor:
    torch.save(value, buffer := io.BytesIO())
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


class _ThisRanksDevice(dict[str, str]):
    """A `map_location`. torch takes no function for one if there is a tensor subclass."""

    def get(self, saved_on: Any, _: Any = None) -> Any:
        return saved_on if str(saved_on) in ("cpu", "meta") else str(current_device())


def unpickle_from_tensor(data: torch.Tensor) -> Any:
    """What was on a GPU comes back on this rank's device, and the rest on the CPU."""
    return torch.load(io.BytesIO(data.numpy().tobytes()), _ThisRanksDevice(), weights_only=False)


class _ValuePickler(pickle.Pickler):
    """Pickles what is equal alike, whichever rank's GPU it is on. The result is not for loading."""

    def reducer_override(self, thing: Any) -> Any:
        if torch.is_tensor(thing):
            return bytes, (tensor_digest(thing),)
        return (str, (thing.type,)) if isinstance(thing, torch.device) else NotImplemented


def state_fingerprint(state: Any) -> bytes:
    """Return a hash by which ranks can compare all but the large tensors of their state."""
    state = pytree.tree_map(_in_order, _without_large(state))
    try:
        pickler = _ValuePickler(buffer := io.BytesIO())
        pickler.fast = True  # So that one object in two places is like two equal ones.
        pickler.dump(state)
    except (ValueError, RecursionError):  # It refers to itself.
        _ValuePickler(buffer := io.BytesIO()).dump(state)
    return hashlib.sha256(buffer.getbuffer()).digest()


def _in_order(leaf: Any) -> Any:
    """Each process has its own order for a set of strings."""
    return sorted(leaf, key=repr) if isinstance(leaf, set | frozenset) else leaf


def split_into_pieces(state: Any) -> Tensors:
    """Return its large tensors by their paths, and the rest as one pickled piece."""
    leaves, _ = pytree.tree_flatten_with_path(state)
    large = {pytree.keystr(path): leaf for path, leaf in leaves if path and _is_large(leaf)}
    return {**large, PICKLED: pickle_to_tensor(_without_large(state))}


def _without_large(state: Any) -> Any:
    """An empty tensor in the place of each large one tells where it was."""
    leaves, structure = pytree.tree_flatten(state)
    if structure.is_leaf() or not any(map(_is_large, leaves)):
        return state
    return structure.unflatten(x.new_empty(0) if _is_large(x) else x for x in leaves)


def _is_large(leaf: Any) -> bool:
    is_plain = type(leaf) is torch.Tensor and leaf.layout == torch.strided
    return is_plain and not leaf.requires_grad and leaf.nbytes >= _LARGE_BYTES


def name_pieces_by_content(
    parts: Mapping[str, Tensors],
) -> tuple[dict[str, dict[str, str]], Tensors]:
    """Return the names of each part's pieces, and the pieces by those names."""
    names: dict[str, dict[str, str]] = {}
    pieces = {}
    for label, tensors in parts.items():
        for path, tensor in tensors.items():
            tensor = tensor.cpu().contiguous()
            content = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
            content.update(tensor.flatten().view(torch.uint8).numpy().data)
            name = names.setdefault(label, {})[path] = f"piece-{content.hexdigest()[:32]}"
            pieces[name] = tensor
    return names, pieces


def join_pieces(names: Mapping[str, str], read: Callable[[Iterable[str]], Tensors]) -> Any:
    # One at a time, so that two equal tensors do not come back as one.
    pieces = {path: read([name])[name] for path, name in names.items()}
    state = unpickle_from_tensor(pieces.pop(PICKLED))
    if not pieces:
        return state

    def fill(path: pytree.KeyPath, leaf: Any) -> Any:
        if (piece := pieces.get(pytree.keystr(path))) is None:
            return leaf
        return piece if leaf is None else piece.to(leaf.device)  # Earlier releases left None.

    return pytree.tree_map_with_path(fill, state)
