"""Finds the state that several ranks hold under one name, but with different values.

torch.distributed.checkpoint stores one rank's copy of such a tensor. So a rank whose copy differs
from that one stores its own too, as `rank-N.NAME`, and gets it back at the same world size.
"""

import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ezpz import tp
from ezpz.checkpoint.collective_step import CollectiveStep
from ezpz.torch_private import local_shard_and_slices

# MERGED ezpz.checkpoint.stages
# Pipeline stages whose parameters have the same names, which a checkpoint keeps apart.


def pipeline_stage_count() -> int:
    return tp.get_pipeline_parallel_world_size() if tp.tensor_parallel_is_initialized() else 1


def pipeline_stage() -> int:
    return tp.get_pipeline_parallel_rank() if pipeline_stage_count() > 1 else 0


def rank_of_each_stage() -> list[int]:
    return tp.get_pipeline_parallel_ranks() if pipeline_stage_count() > 1 else [0]


def stage_count_if_names_collide(together: CollectiveStep, names: Iterable[str]) -> int | None:
    """Return the number of stages if one name means several tensors."""
    if (stages := pipeline_stage_count()) == 1:
        return None
    own = {(name, tp.get_pipeline_parallel_rank()) for name in names}
    return together.reduce(
        lambda: own, operator.or_, lambda pairs: stages if len(dict(pairs)) < len(pairs) else None
    )


def stage_prefix(stages: int | None) -> str:
    return f"stage{tp.get_pipeline_parallel_rank()}." if stages else ""


# MERGED ezpz.checkpoint.replicas
# Finds the state that several ranks hold under one name, but with different values.
#
# torch.distributed.checkpoint stores one rank's copy of such a tensor. So a rank whose copy differs
# from that one stores its own too, as `rank-N.NAME`, and gets it back at the same world size.

ShardOffsets = tuple[int, ...] | None
"""Where a rank's shard begins in the whole tensor. None for a tensor that is not a DTensor."""

ShardKey = tuple[str, ShardOffsets]


class _Copies(NamedTuple):
    first: bytes
    """The digest of the lowest rank's copy, which is the one that torch stores."""
    are_interchangeable: bool
    differ: bool = False
    holders: int = 1


class ReplicaDifferences(NamedTuple):
    first: dict[ShardKey, bytes]
    """Of all that differs between ranks, the digest of the lowest rank's copy."""
    per_rank: list[str]
    """Those of them for which no one rank's copy will do at another world size."""
    uneven: set[str]
    """The plain tensors that some ranks lack."""


def per_rank_key(rank: int, name: str) -> str:
    return f"rank-{rank}.{name}"


def shard_offsets(tensor: torch.Tensor) -> ShardOffsets:
    if not isinstance(tensor, DTensor):
        return None
    return tuple(rows.start for rows in local_shard_and_slices(tensor)[1])


def has_replicas(tensor: torch.Tensor, ranks: int) -> bool:
    """Return whether another of so many ranks may hold the same elements of this tensor."""
    if not isinstance(tensor, DTensor):
        return ranks > 1
    mesh = tensor.device_mesh
    return mesh.get_coordinate() is not None and (
        not has_declared_replicas(tensor, ranks)
        or any(p.is_replicate() and mesh.size(dim) > 1 for dim, p in enumerate(tensor.placements))
    )


def has_declared_replicas(tensor: torch.Tensor, ranks: int) -> bool:
    """Return whether the tensor itself says which of so many ranks are meant to hold the same.

    Such replicas can still drift apart, by kernels that round differently from run to run.
    """
    return (
        isinstance(tensor, DTensor)
        and tensor.device_mesh.size() >= ranks // pipeline_stage_count()
        and not any(placement.is_partial() for placement in tensor.placements)
    )


def compare_replicas(
    together: CollectiveStep,
    make_digests: Callable[[], dict[ShardKey, bytes]],
    interchangeable: set[str],
) -> tuple[dict[ShardKey, bytes], ReplicaDifferences]:
    """Return this rank's digests, and how those of all ranks differ."""
    digests: dict[ShardKey, bytes] = {}

    def own() -> dict[ShardKey, _Copies]:
        digests.update(make_digests())
        return {key: _Copies(digest, key[0] in interchangeable) for key, digest in digests.items()}

    def merge(
        lower: dict[ShardKey, _Copies], higher: dict[ShardKey, _Copies]
    ) -> dict[ShardKey, _Copies]:
        for key, theirs in higher.items():
            if ours := lower.get(key):
                differ = ours.differ or theirs.differ or ours.first != theirs.first
                lower[key] = ours._replace(differ=differ, holders=ours.holders + theirs.holders)
            else:
                lower[key] = theirs
        return lower

    def decide(everything: dict[ShardKey, _Copies]) -> ReplicaDifferences:
        differing = {key: copies for key, copies in everything.items() if copies.differ}
        return ReplicaDifferences(
            {key: copies.first for key, copies in differing.items()},
            sorted({key[0] for key, copies in differing.items() if not copies.are_interchangeable}),
            {
                name
                for (name, offsets), copies in everything.items()
                if offsets is None and copies.holders < together.size
            },
        )

    return digests, together.reduce(own, merge, decide)
