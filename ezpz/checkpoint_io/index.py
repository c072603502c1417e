"""The index of a checkpoint of format 4, which says where each shard is without listing them.

A tensor is described once: its tiling, and the list of ranks that wrote its shards. Each rank's
file is described by tables of what it holds. Ranks with equally large shards have the same tables,
which are stored once. So the index grows with the tensors plus the ranks, and not with their
product. Nothing here needs torch.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ezpz.checkpoint_io.checksums import ChecksumLocation
from ezpz.checkpoint_io.tiling import Tiling

DATA_FILE_NAME = "__{}_0.distcp"
"""The name of a rank's data file, as a format string."""

RANK_KEY = "rank-{}"
"""How the keys of a rank's own tensors begin, as a format string."""


class IndexedTensor(NamedTuple):
    """A tensor that the ranks share."""

    name: str
    dtype: str
    tiling: Tiling
    writers: int  # Which of the index's `rank_lists` has the rank that wrote each shard.


class FileTable(NamedTuple):
    """A series of tensors in a data file, each as `torch.save` writes it.

    In a file's first table, an item is the number of a shared tensor. In the others it is one of
    the rank's own tensors: the rest of its key after `rank-N`, its type and its shape.
    """

    items: Sequence[Any]
    lengths: Sequence[int]
    value_offsets: Sequence[
        int
    ]  # Where the bare values are in each, or 0 if it is no plain tensor.


class IndexedFile(NamedTuple):
    """One rank's data file."""

    size: int
    checksums: ChecksumLocation | None
    tables: Sequence[Any]  # Their numbers in the index, or their hashes on the way there.


class WrittenFiles(NamedTuple):
    """The data files of consecutive ranks, with one copy of each distinct table, by its hash."""

    files: list[IndexedFile]
    tables: dict[bytes, str]

    @classmethod
    def of_one(
        cls, size: int, checksums: ChecksumLocation | None, tables: Iterable[FileTable]
    ) -> "WrittenFiles":
        """Describe a single rank's file."""
        texts = [json.dumps(table, separators=(",", ":")) for table in tables]
        keys = [hashlib.sha256(text.encode()).digest()[:16] for text in texts]
        return cls([IndexedFile(size, checksums, keys)], dict(zip(keys, texts, strict=True)))

    def merge(self, higher: "WrittenFiles") -> "WrittenFiles":
        """Return these files followed by those of the next ranks."""
        return WrittenFiles(self.files + higher.files, self.tables | higher.tables)


class CheckpointIndex(NamedTuple):
    """A checkpoint's shared tensors, and the data file of each rank."""

    tensors: list[IndexedTensor]
    rank_lists: list[list[int]]
    tables: list[FileTable]
    files: list[IndexedFile]

    @classmethod
    def build(
        cls, tensors: list[IndexedTensor], rank_lists: list[list[int]], written: WrittenFiles
    ) -> "CheckpointIndex":
        """Return the index of a save, given the files of all ranks."""
        numbers = {key: number for number, key in enumerate(written.tables)}
        tables = [FileTable(*json.loads(text)) for text in written.tables.values()]
        files = [
            IndexedFile(size, checksums, [numbers[key] for key in keys])
            for size, checksums, keys in written.files
        ]
        return cls(tensors, rank_lists, tables, files)

    def encode(self) -> bytes:
        """Return the index as it is stored, which is compressed JSON."""
        return zlib.compress(json.dumps(self, separators=(",", ":")).encode(), 1)

    @classmethod
    def decode(cls, data: bytes) -> "CheckpointIndex":
        """Return the index that `encode` stored."""
        described, rank_lists, tables, files = json.loads(zlib.decompress(data))
        tensors = [
            IndexedTensor(name, dtype, Tiling(tuple(shape), tuple(map(tuple, splits))), writers)
            for name, dtype, (shape, splits), writers in described
        ]
        return cls(
            tensors,
            rank_lists,
            list(map(FileTable._make, tables)),
            list(map(IndexedFile._make, files)),
        )
