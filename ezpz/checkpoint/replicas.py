"""Finds the state that several ranks hold under one name, but with different values.

torch.distributed.checkpoint stores only one rank's copy of such a tensor. So pipeline stages that
reuse names get the prefix `stageN.`, and any other rank whose copy differs also stores its own, as
`rank-N.NAME`.
"""

import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ezpz import tp
from ezpz.checkpoint_io.tensors import ShardOffsets
from ezpz.distributed.collective_step import AllRanksRunner

ShardKey = tuple[str, ShardOffsets]
_AllCopies = dict[ShardKey, "_Copies"]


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


class _Copies(NamedTuple):
    first_digest: bytes  # Of the lowest rank's copy, which is the one that torch stores.
    are_interchangeable: bool
    differ: bool = False
    holders: int = 1


class ReplicaDifferences(NamedTuple):
    """Which tensors and objects are not the same on all ranks that hold them."""

    first_digests: dict[ShardKey, bytes]  # Of the lowest rank's copy of each that differs.
    per_rank: list[str]  # Those for which no single copy will do at another world size.
    not_on_all_ranks: set[str]  # The plain tensors that some ranks lack.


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


def compare_replicas(
    collective: AllRanksRunner,
    make_digests: Callable[[], dict[ShardKey, bytes]],
    interchangeable: set[str],
) -> tuple[dict[ShardKey, bytes], ReplicaDifferences]:
    """Compare hashes of replicated state across ranks; return this rank's, and what differs."""
    digests: dict[ShardKey, bytes] = {}

    def own() -> _AllCopies:
        digests.update(make_digests())
        return {key: _Copies(digest, key[0] in interchangeable) for key, digest in digests.items()}

    def merge(lower: _AllCopies, higher: _AllCopies) -> _AllCopies:
        for key, theirs in higher.items():
            if ours := lower.get(key):
                differ = ours.differ or theirs.differ or ours.first_digest != theirs.first_digest
                lower[key] = ours._replace(differ=differ, holders=ours.holders + theirs.holders)
            else:
                lower[key] = theirs
        return lower

    def decide(everything: _AllCopies) -> ReplicaDifferences:
        first_digests, per_rank, not_on_all_ranks = {}, set(), set()
        for (name, offsets), copies in everything.items():
            if copies.differ:
                first_digests[name, offsets] = copies.first_digest
            if copies.differ and not copies.are_interchangeable:
                per_rank.add(name)
            if offsets is None and copies.holders < collective.size:
                not_on_all_ranks.add(name)
        return ReplicaDifferences(first_digests, sorted(per_rank), not_on_all_ranks)

    return digests, collective.run_and_reduce(own, merge, decide)
