"""Decides which rank writes what. It does no I/O, so any number of ranks can be simulated.

Each rank makes a `SaveSummary`, and these are merged on their way to rank 0, which makes the
`SavePlan` for all. Both have one entry for each tensor, however many ranks hold its shards.
"""

import collections
import math
from collections.abc import Container, Mapping
from typing import NamedTuple

from ezpz.checkpoint.replicas import TensorCopies, shard_hash
from ezpz.checkpoint_io.data_files import dtype_name
from ezpz.checkpoint_io.index import IndexedTensor
from ezpz.checkpoint_io.shards import LocalShard, RankList
from ezpz.common.errors import EzpzError

# Every rank opens every writer's file to load a replicated tensor, so there are only a few.
_MOST_WRITERS, _SPREAD_BYTES = 32, 1 << 20
_SMALL_BYTES = 1 << 16
_MOST_PIECES = 10_000


class PieceOwner(NamedTuple):
    """The rank that stores a large piece of pickled state, and the piece's number on that rank."""

    rank: int
    number: int
    has_other_holders: bool = False


class SaveSummary(NamedTuple):
    """What consecutive ranks have to save."""

    tensors: dict[str, TensorCopies]
    objects: dict[tuple[str, int], bytes | None]  # By label and stage: a hash, or None if several.
    pieces: dict[str, PieceOwner]  # By the hash of their content.

    def merge(self, higher: "SaveSummary") -> "SaveSummary":
        """Add the summary of the next ranks to this one, and return it."""
        tensors, objects, pieces = self
        for name, copies in higher.tensors.items():
            tensors[name] = tensors[name].merge(copies, name) if name in tensors else copies
        for key, found in higher.objects.items():
            objects[key] = found if objects.get(key, found) == found else None
        most = max(_MOST_PIECES, len(pieces), len(higher.pieces))
        for name, owner in higher.pieces.items():
            pieces[name] = PieceOwner(*pieces[name][:2], True) if name in pieces else owner
        if len(pieces) > most:
            # A piece that is forgotten here is stored by each rank that has it.
            shared_first = sorted(pieces, key=lambda name: not pieces[name].has_other_holders)
            for name in shared_first[most:]:
                del pieces[name]
        return self


class SavePlan(NamedTuple):
    """What all ranks need to know in order to write their files."""

    writers: dict[str, int]  # The lowest rank of the stored copy of each tensor, in index order.
    differing: dict[str, int]  # The first copy's sum of hashes, for each whose copies differ.
    per_rank: list[str]  # The state for which no single copy will do at another world size.
    not_on_all_ranks: set[str]  # The plain tensors that some ranks lack.
    shared_pieces: dict[str, PieceOwner]


class RankPlanner:
    """One rank's part in planning a save. `digests` has the shards that may have replicas."""

    def __init__(
        self, rank: int, size: int, shards: Mapping[str, LocalShard], digests: Mapping[str, bytes]
    ) -> None:
        self._rank, self._size, self._shards = rank, size, shards
        self._hashes = {
            name: shard_hash(name, shard, digests[name]) if name in digests else 0
            for name, shard in shards.items()
            if shard.is_stored
        }
        # The start of the checkpoint's index, which `decide` makes.
        self.indexed_tensors: list[IndexedTensor] = []
        self.rank_lists: list[list[int]] = []

    def summarise(
        self,
        interchangeable: Container[str],
        objects: Mapping[tuple[str, int], bytes],
        pieces: list[str],
    ) -> SaveSummary:
        """Return this rank's summary, given the hashes of its objects and of their large pieces."""
        tensors = {
            name: TensorCopies.of_one(shard, self._hashes.get(name, 0), name in interchangeable)
            for name, shard in self._shards.items()
        }
        owners = {name: PieceOwner(self._rank, number) for number, name in enumerate(pieces)}
        return SaveSummary(tensors, dict(objects), owners)

    def decide(self, summary: SaveSummary) -> SavePlan:
        """Make the plan from the summary of all ranks. Rank 0 calls this."""
        shared = {name: x for name, x in summary.pieces.items() if x.has_other_holders}
        plan = SavePlan({}, {}, [], set(), shared)
        per_rank = {label for (label, _), found in summary.objects.items() if found is None}
        lists: dict[RankList, int] = {}
        loads: collections.Counter[int] = collections.Counter()
        for name, copies in summary.tensors.items():
            if not copies.is_first_complete:
                raise EzpzError(
                    f"only some ranks of its mesh have {name}; create it on all of them, or on none"
                )
            if copies.differ:
                plan.differing[name] = copies.first_sum
                if not copies.are_interchangeable:
                    per_rank.add(name)
            if 0 < copies.plain_holders < self._size:
                plan.not_on_all_ranks.add(name)
            ranks = _choose_writers(copies, loads)
            plan.writers[name] = ranks.lowest
            number = lists.setdefault(ranks, len(lists))
            self.indexed_tensors.append(
                IndexedTensor(name, dtype_name(copies.dtype), copies.tiling, number)
            )
        self.rank_lists = [ranks.unpack() for ranks in lists]
        return plan._replace(per_rank=sorted(per_rank))

    def shared_to_write(self, plan: SavePlan) -> dict[str, int]:
        """Return the tensors of which this rank writes a shard, with their numbers in the index."""
        return {
            name: number
            for number, (name, writer) in enumerate(plan.writers.items())
            if name in self._hashes and writer == self._shards[name].ranks.lowest
        }

    def written_sums(self, plan: SavePlan) -> set[int]:
        """Return a sum of hashes for each group of the differing shards that this rank writes.

        These let a replica see that its shards are the stored ones, and that another's differ.
        """
        return {total for total, _ in self._differing_groups(plan, are_written=True)}

    def own_to_write(self, plan: SavePlan, written_sums: Container[int]) -> list[str]:
        """Return the tensors of which this rank stores its own copy, given all `written_sums`."""
        own: set[str] = set()
        for total, names in self._differing_groups(plan, are_written=False):
            if total not in written_sums:
                # Small ones may be equal by chance, which would give each rank another table.
                own.update(
                    name
                    for name in names
                    if self._hashes[name] != plan.differing[name]
                    or _size_of(self._shards[name]) < _SMALL_BYTES
                )
        return [name for name in self._shards if name in own]

    def _differing_groups(self, plan: SavePlan, are_written: bool) -> list[tuple[int, list[str]]]:
        groups = collections.defaultdict(list)
        for name in plan.differing.keys() & self._hashes.keys():
            ranks = self._shards[name].ranks
            if (plan.writers[name] == ranks.lowest) == are_written:
                groups[ranks].append(name)
        return [(sum(self._hashes[name] for name in names), names) for names in groups.values()]


def _size_of(tensor: LocalShard | TensorCopies) -> int:
    return math.prod(tensor.tiling.shape) * tensor.dtype.itemsize


def _choose_writers(copies: TensorCopies, loads: collections.Counter[int]) -> RankList:
    """Return the first copy's ranks, or for a large replicated tensor the least busy rank."""
    holders = range(copies.ranks.lowest, copies.last_plain_holder + 1)
    is_replicated = len(holders) == copies.plain_holders > 1 and not copies.differ
    if not is_replicated or any(copies.tiling.splits) or _size_of(copies) < _SPREAD_BYTES:
        return copies.ranks
    # Ranks that are far apart are on different nodes.
    writer = min(holders[:: math.ceil(len(holders) / _MOST_WRITERS)], key=loads.__getitem__)
    loads[writer] += _size_of(copies)
    return RankList.of(writer)
