"""Works out from a DTensor's placements which shard a rank holds, and who holds the others."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ezpz.checkpoint_io.tiling import Box, Tiling
from ezpz.common.errors import EzpzError
from ezpz.torch_private import local_tensor, placement_cut

Cuts = tuple[tuple[int, int] | None, ...]
"""The `placement_cut` of each dimension of a mesh."""


class MeshPlace(NamedTuple):
    """A device mesh's shape, and a rank's coordinate in it."""

    shape: tuple[int, ...]
    coordinate: tuple[int, ...]


class RankList(NamedTuple):
    """The ranks that together hold one copy of a tensor, in the order of its shards."""

    lowest: int
    packed: bytes  # Thousands of ranks are far quicker to hash and compare in this form.

    @classmethod
    def of(cls, ranks: Any) -> "RankList":
        """Return the list of the ranks in an array, or of a single one."""
        array = np.asarray(ranks, dtype="<i4")
        return cls(int(array.min()), array.tobytes())

    def unpack(self) -> list[int]:
        """Return the ranks as numbers."""
        return np.frombuffer(self.packed, dtype="<i4").tolist()  # type: ignore[no-any-return]


class LocalShard(NamedTuple):
    """What one rank holds of a tensor, and how the whole is spread over the ranks."""

    dtype: torch.dtype
    tiling: Tiling
    ranks: RankList
    box: Box
    is_plain: bool  # Whether the tensor is no DTensor.

    @property
    def is_stored(self) -> bool:
        """Whether there is anything to write. An empty shard is left out, but no whole tensor."""
        return all(self.box) or not all(self.tiling.shape)


@functools.lru_cache(4096)
def locate_shard(
    shape: tuple[int, ...], place: MeshPlace, cuts: Cuts
) -> tuple[Tiling, Box, tuple[int, ...]]:
    """Return a tensor's tiling, a rank's box, and the mesh's dimensions that cut, in order.

    This raises a ValueError if the rank's shard is no box.
    """
    orders: list[list[int]] = [[] for _ in shape]
    for mesh_dim, cut in reversed(list(enumerate(cuts))):
        if cut and all(shape):
            # A strided shard, as of FSDP over TP, cuts after the later dimensions of the mesh.
            order = orders[cut[0]]
            earlier = [math.prod(place.shape[d] for d in order[:n]) for n in range(len(order) + 1)]
            order.insert(earlier.index(cut[1]), mesh_dim)
    tiling = Tiling(shape, tuple(tuple(place.shape[d] for d in order) for order in orders))
    cutting, number = tuple(d for order in orders for d in order), 0
    for mesh_dim in cutting:
        number = number * place.shape[mesh_dim] + place.coordinate[mesh_dim]
    return tiling, tiling.box(number), cutting


def replica_ranks(mesh: np.ndarray, place: MeshPlace, cutting: tuple[int, ...]) -> RankList:
    """Return the ranks of a mesh whose shards, with that of the rank at `place`, make one copy."""
    others = [d for d in range(mesh.ndim) if d not in cutting]
    ordered = mesh.transpose(*others, *cutting)
    return RankList.of(ordered[tuple(place.coordinate[d] for d in others)])


def _locate(name: str, tensor: DTensor) -> tuple[MeshPlace, Tiling, Box, tuple[int, ...]] | None:
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    place = MeshPlace(tuple(mesh.shape), tuple(coordinate))
    cuts = tuple(map(placement_cut, tensor.placements))
    try:
        tiling, box, cutting = locate_shard(tuple(tensor.shape), place, cuts)
    except ValueError:
        raise EzpzError(
            f"{name} has the placements {tensor.placements}, whose shards are not in one piece; "
            "redistribute it to Shard or Replicate"
        ) from None
    held, expected = tuple(local_tensor(tensor).shape), tuple(map(len, box))
    if held != expected and (all(held) or (all(box) and all(tiling.shape))):
        raise EzpzError(
            f"a shard of {name} is {held}, but its placements make it {expected}; "
            "split it as torch.chunk does, and give DTensor.from_local the whole shape"
        )
    return place, tiling, box, cutting


def local_box(name: str, tensor: torch.Tensor) -> Box | None:
    """Return the region of any tensor that this rank holds, or None if it is outside its mesh."""
    if not isinstance(tensor, DTensor):
        return tuple(map(range, tensor.shape))
    located = _locate(name, tensor)
    return located[2] if located else None


def describe_shards(tensors: Mapping[str, torch.Tensor], rank: int) -> dict[str, LocalShard]:
    """Describe what this rank holds of each tensor, except of those on other ranks' meshes."""
    alone, shards = RankList.of(rank), {}
    lists: dict[tuple[DeviceMesh, tuple[int, ...]], RankList] = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            tiling = Tiling.whole(tuple(tensor.shape))
            shards[name] = LocalShard(tensor.dtype, tiling, alone, tiling.box(0), True)
        elif located := _locate(name, tensor):
            place, tiling, box, cutting = located
            if (key := (tensor.device_mesh, cutting)) not in lists:
                mesh = np.array(tensor.device_mesh.mesh.tolist())
                lists[key] = replica_ranks(mesh, place, cutting)
            shards[name] = LocalShard(tensor.dtype, tiling, lists[key], box, False)
    return shards


def is_partial(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a DTensor whose ranks' values have yet to be summed."""
    if not isinstance(tensor, DTensor):
        return False
    mesh = tensor.device_mesh
    return any(p.is_partial() and mesh.size(dim) > 1 for dim, p in enumerate(tensor.placements))
