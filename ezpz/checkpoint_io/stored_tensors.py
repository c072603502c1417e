"""Finds and reads the tensors of a checkpoint of format 4."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import TensorProperties, TensorStorageMetadata
from torch.distributed.tensor import DTensor

from ezpz.checkpoint_io import checksums
from ezpz.checkpoint_io.data_files import StoredShard, read_overlap
from ezpz.checkpoint_io.folders import CheckpointFiles
from ezpz.checkpoint_io.index import DATA_FILE_NAME, RANK_KEY
from ezpz.checkpoint_io.shards import is_partial, local_box
from ezpz.checkpoint_io.tiling import Box, Tiling
from ezpz.common.errors import EzpzError

_OWN_KEY = re.compile(RANK_KEY.format("([0-9]+)") + r"(\..*|)", re.DOTALL)


class ShardRead(NamedTuple):
    """A shard to read: its place in a file, its tensor's key, and its region of that tensor."""

    shard: StoredShard
    key: str
    box: Box


class _OwnTensor(NamedTuple):
    rank: int
    layout: TensorStorageMetadata
    shard: StoredShard


@functools.lru_cache(4096)
def _layout(dtype: str, *shape: int) -> TensorStorageMetadata:
    return TensorStorageMetadata(TensorProperties(getattr(torch, dtype)), torch.Size(shape), [])


class StoredTensors:
    """The tensors of a checkpoint of format 4, by key. `layouts` has those that the ranks share."""

    def __init__(self, checkpoint: CheckpointFiles) -> None:
        self._checkpoint, self._index = checkpoint, checkpoint.index
        tensors = self._index.tensors
        self.layouts = {x.name: _layout(x.dtype, *x.tiling.shape) for x in tensors}
        self._numbers = {tensor.name: number for number, tensor in enumerate(tensors)}
        self._tables: dict[int, dict[int, StoredShard]] = {}
        self._own: dict[int, dict[str, _OwnTensor]] = {}

    def layout(self, key: str) -> TensorStorageMetadata | None:
        """Return the size and type of a shared tensor or of a rank's own, or None."""
        if key in self.layouts:
            return self.layouts[key]
        own = self._find_own(key)
        return own.layout if own else None

    def shard_position(self, name: str, tensor: torch.Tensor) -> Any:
        """Return where this rank's shard lies, as a rank's entry has it for state that differs."""
        if not isinstance(tensor, DTensor):
            return None
        return local_box(name, tensor), is_partial(tensor)

    def plan_reads(self, wanted: Mapping[str, Box]) -> Iterator[tuple[int, list[ShardRead]]]:
        """Yield each rank whose file has some of these regions, with the reads in the file's order.

        The reads are made for one file at a time, as a few ranks may load what thousands saved.
        """
        own: dict[int, list[ShardRead]] = collections.defaultdict(list)
        alike: dict[tuple[Tiling, int, Box], dict[str, int]] = collections.defaultdict(dict)
        for key, box in wanted.items():
            if key in self._numbers:
                tensor = self._index.tensors[self._numbers[key]]
                alike[tensor.tiling, tensor.writers, box][key] = self._numbers[key]
            elif found := self._find_own(key):
                whole = tuple(map(range, found.layout.size))
                own[found.rank].append(ShardRead(found.shard, key, whole))
        shared = collections.defaultdict(list)
        for (tiling, writers, region), numbers in alike.items():
            for number, box in tiling.overlapping(region):
                shared[self._index.rank_lists[writers][number]].append((numbers, box))
        for rank in sorted(shared.keys() | own.keys()):
            table = self._shared_shards(rank)
            reads = [
                ShardRead(table[number], key, box)
                for numbers, box in shared[rank]
                for key, number in numbers.items()
            ]
            yield rank, sorted(reads + own[rank], key=lambda read: read.shard.offset)

    @torch.no_grad()
    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        """Load each tensor in `targets`, or this rank's shard of it, verifying what is read."""
        boxes, destinations = {}, {}
        for key, tensor in targets.items():
            layout = self.layout(key)
            if not layout or layout.size != tensor.shape:
                raise EzpzError(
                    f"{self._checkpoint.folder} has no {key} of shape {tuple(tensor.shape)}; "
                    "build the model as the saving run did"
                )
            box = local_box(key, tensor)
            if box is not None and all(box):
                local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
                boxes[key], destinations[key] = box, (layout.properties.dtype, local.detach())
        for rank, reads in self.plan_reads(boxes):
            path = self._checkpoint.folder / DATA_FILE_NAME.format(rank)
            spans = (_span(read.shard) for read in reads)
            with checksums.open_verified(path, self._index.files[rank].checksums, spans) as file:
                for shard, key, box in reads:
                    dtype, local = destinations[key]
                    read_overlap(file, shard, dtype, box, local, boxes[key])

    def verify(self, is_wanted: Callable[[str], object], share: int, shares: int) -> None:
        """Verify one of `shares` parts of the tensors whose keys are wanted."""
        ranks = range(len(self._index.files))
        teams = min(len(ranks), shares)
        member, team = divmod(share, teams)
        members = len(range(team, shares, teams))
        ranges = {}
        for rank in ranks[team::teams]:
            shards = {self._index.tensors[n].name: x for n, x in self._shared_shards(rank).items()}
            shards |= {key: own.shard for key, own in self._list_own(rank).items()}
            spans = [_span(shard) for key, shard in shards.items() if is_wanted(key)]
            ranges[DATA_FILE_NAME.format(rank)] = spans[member::members]
        self._checkpoint.verify(ranges)

    def _shards(self, table_number: int, start: int) -> Iterator[tuple[Any, StoredShard]]:
        items, lengths, value_offsets = self._index.tables[table_number]
        offsets = itertools.accumulate(lengths, initial=start)
        return zip(items, map(StoredShard, offsets, lengths, value_offsets), strict=True)

    def _shared_shards(self, rank: int) -> dict[int, StoredShard]:
        number = self._index.files[rank].tables[0]
        if number not in self._tables:
            self._tables[number] = dict(self._shards(number, 0))
        return self._tables[number]

    def _list_own(self, rank: int) -> dict[str, _OwnTensor]:
        found, start = {}, 0
        for before, number in itertools.pairwise(self._index.files[rank].tables):
            start += sum(self._index.tables[before].lengths)
            for (name, dtype, shape), shard in self._shards(number, start):
                found[RANK_KEY.format(rank) + name] = _OwnTensor(
                    rank, _layout(dtype, *shape), shard
                )
        return found

    def _find_own(self, key: str) -> _OwnTensor | None:
        match = _OWN_KEY.fullmatch(key)
        if not match or (rank := int(match[1])) >= len(self._index.files):
            return None
        if rank not in self._own:
            self._own[rank] = self._list_own(rank)
        return self._own[rank].get(key)


def _span(shard: StoredShard) -> range:
    return range(shard.offset, shard.offset + shard.length)
