"""MERGED"""

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

# MERGED from ezpz.distributed.slots


def local_shard_and_slices(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[slice, ...]]:
    """Return what this rank holds of the tensor, and where that lies in the whole."""
    if not isinstance(tensor, DTensor):
        return tensor.detach(), tuple(slice(0, size) for size in tensor.shape)
    sizes, starts = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    box = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
    return tensor._local_tensor.detach(), box
