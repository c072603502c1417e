"""Finds the state that several ranks hold under one name, but with different values.

A checkpoint stores only one copy under that name. So pipeline stages that reuse names get the
prefix `stageN.`, and any other rank whose copy differs also stores its own, as `rank-N.NAME`.
"""

import hashlib
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ezpz import tp
from ezpz.checkpoint_io.shards import LocalShard, RankList
from ezpz.checkpoint_io.tiling import Tiling
from ezpz.common.errors import EzpzError
from ezpz.distributed.collective_step import AllRanksRunner


def pipeline_stage_count() -> int:
    """Return the number of pipeline stages, which is 1 without pipeline parallelism."""
    return tp.get_pipeline_parallel_world_size() if tp.tensor_parallel_is_initialized() else 1


def pipeline_stage() -> int:
    """Return this rank's pipeline stage, which is 0 without pipeline parallelism."""
    return tp.get_pipeline_parallel_rank() if pipeline_stage_count() > 1 else 0


def ranks_in_own_pipeline() -> list[int]:
    """Return the global rank of each stage in this rank's pipeline."""
    return tp.get_pipeline_parallel_ranks() if pipeline_stage_count() > 1 else [0]


def stage_count_if_keys_collide(collective: AllRanksRunner, names: Iterable[str]) -> int | None:
    """Return the number of pipeline stages if two of them use the same tensor name, else None."""
    stages = pipeline_stage_count()
    if stages == 1:
        return None
    own = {(name, pipeline_stage()) for name in names}
    collide = collective.run_and_reduce(
        lambda: own, operator.or_, lambda all_: len(dict(all_)) < len(all_)
    )
    return stages if collide else None


def has_replicas(tensor: torch.Tensor, ranks: int) -> bool:
    """Return whether another rank may hold the same elements of this tensor."""
    if not isinstance(tensor, DTensor):
        return ranks > 1
    mesh = tensor.device_mesh
    return mesh.get_coordinate() is not None and (
        not has_replica_placement(tensor, ranks)
        or any(p.is_replicate() and mesh.size(dim) > 1 for dim, p in enumerate(tensor.placements))
    )


def has_replica_placement(tensor: torch.Tensor, ranks: int) -> bool:
    """Return whether a tensor is a DTensor whose placements say which ranks hold equal values.

    Such replicas can still drift apart, through kernels that round differently from run to run.
    """
    return (
        isinstance(tensor, DTensor)
        and tensor.device_mesh.size() >= ranks // pipeline_stage_count()
        and not any(placement.is_partial() for placement in tensor.placements)
    )


def shard_hash(name: str, shard: LocalShard, digest: bytes) -> int:
    """Return a number that stands for a shard's tensor, its place in that, and its values."""
    where = f"{name} {shard.tiling.shape} {shard.box}".encode()
    return int.from_bytes(hashlib.blake2b(where + digest, digest_size=16).digest())


class TensorCopies(NamedTuple):
    """What some ranks hold of one tensor, in a size that does not depend on their number.

    A copy is a set of shards that make the whole, and the first is the one with the lowest rank.
    The shards' hashes are added up. If all N copies are equal, the sum over all shards is N times
    that over the first copy's.
    """

    dtype: torch.dtype
    tiling: Tiling
    ranks: RankList  # Of the first copy, like the two above.
    are_interchangeable: bool
    first_sum: int
    first_elements: int
    total_sum: int
    total_elements: int
    plain_holders: int
    last_plain_holder: int

    @classmethod
    def of_one(cls, shard: LocalShard, hashed: int, is_interchangeable: bool) -> "TensorCopies":
        """Describe one rank's shard, given its `shard_hash`."""
        elements = max(math.prod(map(len, shard.box)), 1) if shard.is_stored else 0
        plain = (1, shard.ranks.lowest) if shard.is_plain else (0, 0)
        sums = hashed, elements, hashed, elements
        return cls(shard.dtype, shard.tiling, shard.ranks, is_interchangeable, *sums, *plain)

    def merge(self, other: "TensorCopies", name: str) -> "TensorCopies":
        """Return what these ranks and some others hold together."""
        first = other if other.ranks.lowest < self.ranks.lowest else self
        first_sum, first_elements = first.first_sum, first.first_elements
        if self.ranks.lowest == other.ranks.lowest:
            if self[:3] != other[:3]:
                raise EzpzError(
                    f"the ranks that share {name} disagree on its shape, type or placements; give "
                    "DTensor.from_local the same whole shape on all of them"
                )
            first_sum += other.first_sum
            first_elements += other.first_elements
        return TensorCopies(
            *first[:4],
            first_sum,
            first_elements,
            self.total_sum + other.total_sum,
            self.total_elements + other.total_elements,
            self.plain_holders + other.plain_holders,
            max(self.last_plain_holder, other.last_plain_holder),
        )

    @property
    def is_first_complete(self) -> bool:
        """Whether every shard of the first copy has been counted."""
        return self.first_elements == max(math.prod(self.tiling.shape), 1)

    @property
    def differ(self) -> bool:
        """Whether any shard differs from the first copy's, once all ranks have been counted."""
        return self.total_sum * self.first_elements != self.first_sum * self.total_elements
