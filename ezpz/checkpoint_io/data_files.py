"""Writes a rank's data file, and reads a part of one of its tensors.

Each tensor is stored as `torch.save` writes it, which is what torch's tools expect. The index also
says where its bare values are, so that ezpz reads only the rows that it needs.
"""

import ctypes
import io
import os
import struct
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from ezpz.checkpoint_io import checksums
from ezpz.checkpoint_io.checksums import CheckpointDamaged, ChecksumWriter, FileRange
from ezpz.checkpoint_io.index import FileTable, WrittenFiles
from ezpz.checkpoint_io.tiling import Box

# The header of a member of a zip archive ends with the lengths of its name and its padding.
_ZIP_HEADER = struct.Struct("<26xHH")


class StoredShard(NamedTuple):
    """Where a shard is in a data file."""

    offset: int
    length: int
    value_offset: int


def dtype_name(dtype: torch.dtype) -> str:
    """Return a type's name in the index, such as `float32`."""
    return str(dtype).removeprefix("torch.")


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return type(tensor) is torch.Tensor and is_dense


def write_data_file(
    path: Path, tables: Iterable[Sequence[tuple[Any, torch.Tensor]]]
) -> WrittenFiles:
    """Write and sync a rank's file. Each table has pairs of a `FileTable`'s item and its tensor."""
    written = []
    with ChecksumWriter(path) if checksums.xxh3_64 else path.open("wb") as file:
        finder = _ValueFinder(file, path)
        for table in tables:
            lengths, value_offsets = [], []
            for _, tensor in table:
                start, compact = file.tell(), _compact_on_cpu(tensor)
                torch.save(compact, file)
                lengths.append(file.tell() - start)
                value_offsets.append(finder.find(compact, start, lengths[-1]))
            written.append(FileTable([item for item, _ in table], lengths, value_offsets))
        if not isinstance(file, ChecksumWriter):
            file.flush()
            os.fsync(file.fileno())
    location = file.table if isinstance(file, ChecksumWriter) else None
    return WrittenFiles.of_one(path.stat().st_size, location, written)


def _compact_on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor whose storage has just its values in order, since all of that is saved."""
    tensor = tensor.detach()
    if not _is_plain(tensor):
        return tensor.cpu()
    tensor = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


class _ValueFinder:
    """Finds the values in what `torch.save` has just written. Like tensors have them alike."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        self._known: dict[tuple[Any, ...], int] = {}

    def find(self, tensor: torch.Tensor, start: int, length: int) -> int:
        if not _is_plain(tensor):
            return 0
        kind = tensor.dtype, tensor.shape, tensor.stride(), length
        if kind not in self._known:
            self._file.flush()
            with self._path.open("rb") as file:
                self._known[kind] = _value_offset(FileRange(file, start, start + length), tensor)
        return self._known[kind]


def _value_offset(saved: FileRange, tensor: torch.Tensor) -> int:
    with zipfile.ZipFile(saved) as archive:
        members = [each for each in archive.infolist() if each.filename.split("/")[-2] == "data"]
    if [member.compress_size for member in members] != [tensor.nbytes]:
        return 0
    saved.seek(members[0].header_offset)
    name, padding = _ZIP_HEADER.unpack(saved.read(_ZIP_HEADER.size))
    return int(members[0].header_offset + _ZIP_HEADER.size + name + padding)


def read_overlap(
    file: BinaryIO,
    shard: StoredShard,
    dtype: torch.dtype,
    box: Box,
    target: torch.Tensor,
    target_box: Box,
) -> None:
    """Copy the overlap of a stored shard at `box` into `target`, which lies at `target_box`."""
    overlap = tuple(
        range(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(box, target_box, strict=True)
    )
    target = _narrow(target, target_box, overlap)
    if not shard.value_offset:
        file.seek(shard.offset)
        values = torch.load(io.BytesIO(file.read(shard.length)), "cpu", weights_only=True)
        target.copy_(_narrow(values, box, overlap))
        return
    rows = (*overlap[:1], *box[1:])
    is_direct = rows == overlap and target.dtype == dtype and _is_bare_memory(target)
    values = target if is_direct else torch.empty(list(map(len, rows)), dtype=dtype, device="cpu")
    skipped = (rows[0].start - box[0].start) * (values.nbytes // len(rows[0])) if rows else 0
    file.seek(shard.offset + shard.value_offset + skipped)
    # Unlike `numpy()`, this does not forbid the tensor to be resized later.
    memory = (ctypes.c_char * values.nbytes).from_address(values.data_ptr())
    if file.readinto(memory) != values.nbytes:  # type: ignore[attr-defined]
        raise CheckpointDamaged("a data file was cut short while it was read")
    if is_direct:
        torch.autograd.graph.increment_version(target)
    else:
        target.copy_(_narrow(values, rows, overlap))


def _is_bare_memory(tensor: torch.Tensor) -> bool:
    if not (_is_plain(tensor) and tensor.is_cpu and tensor.is_contiguous()):
        return False
    end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    is_allocated = end <= tensor.untyped_storage().nbytes()  # FSDP frees a storage in place.
    return is_allocated and not (tensor.is_conj() or tensor.is_neg())


def _narrow(tensor: torch.Tensor, box: Box, part: Box) -> torch.Tensor:
    for dim, (rows, wanted) in enumerate(zip(box, part, strict=True)):
        if rows != wanted:
            tensor = tensor.narrow(dim, wanted.start - rows.start, len(wanted))
    return tensor
