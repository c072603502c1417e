"""Writes one rank's state into a file in memory, and puts it back into the program's objects.

The file has a header, each tensor's bytes, and a pickled index. It lives only as long as a launch,
so its layout may change in any release.
"""

import contextlib
import hashlib
import itertools
import mmap
import os
import pickle
import struct
import time
from collections.abc import Iterable
from pathlib import Path

import torch
from torch.distributed.checkpoint.metadata import TensorProperties, TensorStorageMetadata
from torch.distributed.tensor import DTensor

from ezpz.checkpoint import rank_state
from ezpz.checkpoint.host_buffers import aligned_size, pin_while_alive, tensor_at
from ezpz.checkpoint.optimizer_state import OptimizerCheckpointer
from ezpz.checkpoint.parts import Parts
from ezpz.checkpoint_io.checksums import CheckpointDamaged, xxh3_64
from ezpz.checkpoint_io.tensors import (
    Tensors,
    pickle_to_tensor,
    subclass_inner_tensors,
    unpickle_from_tensor,
)
from ezpz.common.errors import EzpzError
from ezpz.distributed.devices import current_device, synchronize
from ezpz.distributed.seeds import get_random_state, restore_random_state
from ezpz.torch_private import local_tensor
from ezpz.utils.run_identity import ensure_run_id, remember_loaded_run_id

# Where the index starts and ends, and a hash of all from the first tensor to there.
_HEADER = struct.Struct("<QQ32p")
_FIRST_TENSOR = 64
_UNUSUAL = ""  # The name of a pickle of the sparse and quantised tensors.
_SLACK_BYTES = 1 << 16  # So that a pickle which grows a little does not need a new file.


class RankState:
    """What one rank has to keep: the live tensors of a checkpoint's parts, and the rest pickled."""

    def __init__(self, parts: Parts) -> None:
        self.tensors: Tensors = {}
        """The tensors that a checkpoint would have, under the same names."""
        pieces: Tensors = {}
        piece_names: dict[str, dict[str, str]] = {}
        for label, part in parts.items():
            if isinstance(part, OptimizerCheckpointer):
                part.keeps_shards_local = part.has_tensor_subclass_shards()
            tensors, own = part.state_to_save()
            self.tensors |= {f"{label}.{name}": tensor for name, tensor in tensors.items()}
            for path, piece in rank_state.split_off_large_tensors(own).items():
                piece_names.setdefault(label, {})[path] = f"{label}:{path}"
                pieces[f"{label}:{path}"] = piece
        local = {name: _own_shard(tensor) for name, tensor in (self.tensors | pieces).items()}
        unusual = {name: tensor for name, tensor in local.items() if not _is_plain(tensor)}
        self.plain = {name: tensor for name, tensor in local.items() if name not in unusual}
        if unusual:
            self.plain[_UNUSUAL] = pickle_to_tensor(unusual)
        sizes = (aligned_size(tensor.nbytes) for tensor in self.plain.values())
        *self.offsets, self.index_offset = itertools.accumulate(sizes, initial=_FIRST_TENSOR)
        places = zip(self.plain.items(), self.offsets, strict=True)
        index = {
            "places": {name: (at, tuple(x.shape), x.dtype) for (name, x), at in places},
            "layouts": {name: (tuple(x.shape), x.dtype) for name, x in self.tensors.items()},
            "pieces": piece_names,
            "random": get_random_state(),
            "run": ensure_run_id(),
            "time": time.time(),
        }
        self.index = pickle.dumps(index)
        self.size = self.index_offset + len(self.index)


def file_size_for(state_size: int) -> int:
    """Return the size of the file that is made for a state of so many bytes."""
    return state_size + _SLACK_BYTES


class StateFile:
    """A file in memory into which one rank writes its state again and again."""

    def __init__(self, path: Path, state: RankState) -> None:
        self.path, size = path, file_size_for(state.size)
        with open(path, "x+b", opener=open_private) as file:
            os.posix_fallocate(file.fileno(), 0, size)  # A full file system would give SIGBUS.
            self._block = mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._unpin = None
        if any(tensor.is_cuda for tensor in state.plain.values()):
            self._unpin = pin_while_alive(self, self._block)
        self._index_offset = self._size = 0

    def has_room_for(self, state: RankState) -> bool:
        """Return whether the state fits into this file."""
        return state.size <= len(self._block)

    def rename(self, name: str) -> None:
        """Give the file another name in its folder."""
        self.path = self.path.rename(self.path.with_name(name))

    @torch.no_grad()
    def write(self, state: RankState) -> None:
        """Copy the state into the file, after which training may change the tensors."""
        for tensor, offset in zip(state.plain.values(), state.offsets, strict=True):
            target = tensor_at(self._block, offset, tensor.shape, tensor.dtype)
            target.copy_(tensor, non_blocking=tensor.is_cuda)
        self._index_offset, self._size = state.index_offset, state.size
        self._block[self._index_offset : self._size] = state.index
        for device in {tensor.device for tensor in state.plain.values()}:
            synchronize(device)

    def seal(self) -> memoryview:
        """Add the checksum of what was last written, and return the bytes that are in use."""
        content = memoryview(self._block)[: self._size]
        _HEADER.pack_into(content, 0, self._index_offset, self._size, _hash(content))
        return content

    def remove(self) -> None:
        """Give the memory back, though a forked DataLoader worker may still have it mapped."""
        if self._unpin:
            self._unpin()
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self.path, 0)
            self.path.unlink()


class SavedState:
    """One rank's state in a file, verified and found to fit the program's objects.

    `current` has each part's tensors. Nothing is changed until `restore`.
    """

    def __init__(self, path: Path, parts: Parts, current: dict[str, Tensors]) -> None:
        with path.open("rb") as file:
            self._block = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        start, end, checksum = _HEADER.unpack_from(self._block)
        if _hash(memoryview(self._block)[:end]) != checksum:
            raise CheckpointDamaged(f"{path.name} does not match its checksum")
        self._index = index = pickle.loads(self._block[start:end])
        self._unusual: Tensors = {}
        if _UNUSUAL in index["places"]:
            self._unusual = unpickle_from_tensor(self._view(_UNUSUAL), current_device)
        if parts.keys() != index["pieces"].keys():
            raise EzpzError("the program now saves other objects")
        self._parts, self._own, self._targets = parts, {}, {}
        for label, part in parts.items():
            own = self._own[label] = rank_state.join_state_dict(index["pieces"][label], self.read)
            saved = _SavedPart(self, label)
            targets = self._targets[label] = part.tensors_to_load_into(current[label], saved, own)
            shapes = {name: _own_shard(tensor).shape for name, tensor in targets.items()}
            if shapes != {name: self._view(f"{label}.{name}").shape for name in saved.layouts}:
                raise EzpzError(f"the {label} has changed")

    @property
    def layouts(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The whole shape and the type of each tensor, of which the file may have only a shard."""
        return self._index["layouts"]  # type: ignore[no-any-return]

    def _view(self, name: str) -> torch.Tensor:
        if name in self._unusual:
            return self._unusual[name]
        return tensor_at(self._block, *self._index["places"][name])

    def read(self, names: Iterable[str]) -> Tensors:
        """Return copies of the named tensors."""
        return {name: self._view(name).clone() for name in names}

    def restore(self) -> None:
        """Put the state into the program's objects and random number generators."""
        for label, targets in self._targets.items():
            with torch.no_grad():
                for name, tensor in targets.items():
                    _own_shard(tensor).copy_(self._view(f"{label}.{name}"))
            self._parts[label].restore(targets, self._own[label])
        restore_random_state(self._index["random"])
        remember_loaded_run_id(self._index["run"], True, self._index["time"])


class _SavedPart:
    """The tensors of one object in a `SavedState`, as the object's checkpointer asks for them."""

    def __init__(self, state: SavedState, label: str) -> None:
        self._state, self._prefix = state, f"{label}."
        self.layouts = {
            name.removeprefix(self._prefix): TensorStorageMetadata(
                TensorProperties(dtype), torch.Size(shape), []
            )
            for name, (shape, dtype) in state.layouts.items()
            if name.startswith(self._prefix)
        }

    def read(self, names: Iterable[str]) -> Tensors:
        found = self._state.read(self._prefix + name for name in names)
        return {name.removeprefix(self._prefix): tensor for name, tensor in found.items()}

    def dtype_of(self, parameter: str) -> torch.dtype | None:
        return self._state.layouts.get(parameter, (None, None))[1]


def open_private(path: str, flags: int) -> int:
    """Open a file that, if it is new, only its owner may read. This is an `opener` for `open`."""
    return os.open(path, flags, 0o600)


def _own_shard(tensor: torch.Tensor) -> torch.Tensor:
    return local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and not subclass_inner_tensors(tensor)


def _hash(content: memoryview) -> bytes:
    return bytes((xxh3_64 or hashlib.sha1)(content[_FIRST_TENSOR:]).digest())
