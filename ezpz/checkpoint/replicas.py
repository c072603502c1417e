"""Finds the state that several ranks hold under one name, but with different values.

torch.distributed.checkpoint stores one rank's copy of such a tensor. So a rank whose copy differs
from that one stores its own too, as `rank-N.NAME`, and gets it back at the same world size.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ezpz.checkpoint.stages import pipeline_stages
from ezpz.checkpoint.together import Together
from ezpz.distributed.slots import own_part

Offsets = tuple[int, ...] | None
"""Where a rank's shard begins in the whole tensor. None for a tensor that is not a DTensor."""

Key = tuple[str, Offsets]


class _Copies(NamedTuple):
    first: bytes
    """The digest of the lowest rank's copy, which is the one that torch stores."""
    are_interchangeable: bool
    differ: bool = False
    holders: int = 1


class Differences(NamedTuple):
    first: dict[Key, bytes]
    """Of all that differs between ranks, the digest of the lowest rank's copy."""
    per_rank: list[str]
    """Those of them for which no one rank's copy will do at another world size."""
    uneven: set[str]
    """The plain tensors that some ranks lack."""


def own_name(rank: int, name: str) -> str:
    return f"rank-{rank}.{name}"


def offsets_of(tensor: torch.Tensor) -> Offsets:
    if not isinstance(tensor, DTensor):
        return None
    return tuple(rows.start for rows in own_part(tensor)[1])


def has_replicas(tensor: torch.Tensor, ranks: int) -> bool:
    """Return whether another of so many ranks may hold the same elements of this tensor."""
    if not isinstance(tensor, DTensor):
        return ranks > 1
    mesh = tensor.device_mesh
    return mesh.get_coordinate() is not None and (
        not is_described_whole(tensor, ranks)
        or any(p.is_replicate() and mesh.size(dim) > 1 for dim, p in enumerate(tensor.placements))
    )


def is_described_whole(tensor: torch.Tensor, ranks: int) -> bool:
    """Return whether the tensor itself says which of so many ranks are meant to hold the same.

    Such replicas can still drift apart, by kernels that round differently from run to run.
    """
    return (
        isinstance(tensor, DTensor)
        and tensor.device_mesh.size() >= ranks // pipeline_stages()
        and not any(placement.is_partial() for placement in tensor.placements)
    )


def compare(
    together: Together, make_digests: Callable[[], dict[Key, bytes]], interchangeable: set[str]
) -> tuple[dict[Key, bytes], Differences]:
    """Return this rank's digests, and how those of all ranks differ."""
    digests: dict[Key, bytes] = {}

    def own() -> dict[Key, _Copies]:
        digests.update(make_digests())
        return {key: _Copies(digest, key[0] in interchangeable) for key, digest in digests.items()}

    def merge(lower: dict[Key, _Copies], higher: dict[Key, _Copies]) -> dict[Key, _Copies]:
        for key, theirs in higher.items():
            if ours := lower.get(key):
                differ = ours.differ or theirs.differ or ours.first != theirs.first
                lower[key] = ours._replace(differ=differ, holders=ours.holders + theirs.holders)
            else:
                lower[key] = theirs
        return lower

    def decide(everything: dict[Key, _Copies]) -> Differences:
        differing = {key: copies for key, copies in everything.items() if copies.differ}
        return Differences(
            {key: copies.first for key, copies in differing.items()},
            sorted({key[0] for key, copies in differing.items() if not copies.are_interchangeable}),
            {
                name
                for (name, offsets), copies in everything.items()
                if offsets is None and copies.holders < together.size
            },
        )

    return digests, together.reduce(own, merge, decide)
