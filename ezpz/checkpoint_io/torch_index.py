"""Writes the `.metadata` through which torch's own tools read a checkpoint of format 4.

torch's index has an object for each shard of each tensor, which no rank may take the time to make.
So this pickle holds the compact index, and calls to `map`, `zip` and the like that expand it when
it is unpickled. It names only Python's library and torch, so its reader needs no ezpz.
"""

import collections
import functools
import itertools
import operator
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from ezpz import torch_private
from ezpz.checkpoint_io.index import DATA_FILE_NAME, RANK_KEY, CheckpointIndex, FileTable
from ezpz.checkpoint_io.tiling import Tiling


class _Call:
    """A call that is made on unpickling. One that is used twice is made only once."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


_map, _zip, _list, _dict, _chain, _product, _repeat = (
    functools.partial(_Call, function)
    for function in (map, zip, list, dict, itertools.chain, itertools.product, itertools.repeat)
)


def _pick(container: Any, keys: Any) -> _Call:
    return _map(operator.getitem, _repeat(container), keys)


def _format(pattern: str, values: Any) -> _Call:
    return _list(_map(str.format, _repeat(pattern), values))


def _offsets(table: FileTable) -> _Call:
    return _Call(itertools.accumulate, _chain([0], table.lengths))


class _Entries(NamedTuple):
    layouts: Any  # Pairs of a key and its `TensorStorageMetadata`.
    places: Any  # Pairs of a shard's `MetadataIndex` and its place in a file.


def pickle_torch_index(index: CheckpointIndex) -> bytes:
    """Return a pickle that loads as torch's `Metadata` of a checkpoint."""
    entries = [*_shared_entries(index), *_own_entries(index)]
    layouts = _dict(_chain(*(entry.layouts for entry in entries)))
    places = _dict(_chain(*(entry.places for entry in entries)))
    paths = _dict(_zip(layouts, _zip(layouts)))
    return pickle.dumps(_Call(Metadata, layouts, paths, places), protocol=4)


@functools.cache
def _properties(dtype: str) -> _Call:
    return _Call(TensorProperties, getattr(torch, dtype))


def _shared_entries(index: CheckpointIndex) -> Iterator[_Entries]:
    first_tables = [file.tables[0] for file in index.files]
    used = {number: index.tables[number] for number in set(first_tables)}
    offsets = {n: _dict(_zip(table.items, _offsets(table))) for n, table in used.items()}
    lengths = {n: _dict(_zip(table.items, table.lengths)) for n, table in used.items()}

    @functools.cache
    def shards(tiling: Tiling, writers: int) -> tuple[_Call, ...]:
        """Return lists of each shard's corner, chunk and file, and its file's two tables."""
        numbers, starts, sizes = [], [], []
        for dim, size in enumerate(tiling.shape):
            number_runs, start_runs = zip(*tiling.runs(dim), strict=True)
            numbers.append(_chain(*number_runs))
            starts.append(_list(_chain(*start_runs)))
            stops = _chain(_Call(itertools.islice, starts[-1], 1, None), [size])
            sizes.append(_map(operator.sub, stops, starts[-1]))
        corners = _list(_map(torch.Size, _product(*starts)))
        chunks = _list(_map(ChunkStorageMetadata, corners, _map(torch.Size, _product(*sizes))))
        ranks = _list(_pick(index.rank_lists[writers], _map(sum, _product(*numbers))))
        tables = _list(_pick(first_tables, ranks))
        files = _format(DATA_FILE_NAME, ranks)
        return corners, chunks, files, _list(_pick(offsets, tables)), _list(_pick(lengths, tables))

    for number, (name, dtype, tiling, writers) in enumerate(index.tensors):
        corners, chunks, files, *tables = shards(tiling, writers)
        layout = _Call(TensorStorageMetadata, _properties(dtype), torch.Size(tiling.shape), chunks)
        item = operator.itemgetter(number)
        places = _map(torch_private.StorageInfo, files, *(_map(item, each) for each in tables))
        yield _Entries([(name, layout)], _zip(_map(MetadataIndex, _repeat(name), corners), places))


def _own_entries(index: CheckpointIndex) -> Iterator[_Entries]:
    sizes = [sum(table.lengths) for table in index.tables]
    users: dict[int, dict[int, int]] = collections.defaultdict(dict)  # Each rank's table's offset.
    for rank, file in enumerate(index.files):
        offset = sizes[file.tables[0]]
        for number in file.tables[1:]:
            users[number][rank] = offset
            offset += sizes[number]

    @functools.cache
    def whole(dtype: str, *shape: int) -> tuple[_Call, torch.Size]:
        size, corner = torch.Size(shape), torch.Size([0] * len(shape))
        chunks = [_Call(ChunkStorageMetadata, corner, size)]
        return _Call(TensorStorageMetadata, _properties(dtype), size, chunks), corner

    for number, offsets in users.items():
        table, ranks = index.tables[number], list(offsets)
        if not table.items:
            continue
        names = [name for name, _, _ in table.items]
        described = [whole(dtype, *shape) for _, dtype, shape in table.items]
        layouts, corners, lengths = (
            _Call(itertools.cycle, each) for each in (*zip(*described, strict=True), table.lengths)
        )
        keys = _list(_map("".join, _product(_format(RANK_KEY, ranks), names)))
        files = _map(operator.itemgetter(0), _product(_format(DATA_FILE_NAME, ranks), names))
        starts = _Call(itertools.islice, _offsets(table), len(names))
        places = _map(
            torch_private.StorageInfo,
            files,
            _map(sum, _product(list(offsets.values()), starts)),
            lengths,
        )
        yield _Entries(_zip(keys, layouts), _zip(_map(MetadataIndex, keys, corners), places))
