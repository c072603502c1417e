"""Helpers for torch's process groups: their timeout, new meshes, and collectives over several."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ezpz.common.environment import read_positive_number
from ezpz.torch_private import all_process_groups, set_group_timeout

MeshGroups = Sequence[dist.ProcessGroup]
"""One group for each dimension of a mesh. A collective over each in turn covers all its ranks."""

_DEFAULT_TIMEOUT_SECONDS = 3600

_chosen_timeout: timedelta | None = None


def set_collective_timeout(timeout: float | str | timedelta | None) -> None:
    """Set how long a rank waits for the others. With None, `TORCH_DDP_TIMEOUT` decides."""
    global _chosen_timeout
    if isinstance(timeout, timedelta):
        _chosen_timeout = timeout
    else:
        _chosen_timeout = timedelta(seconds=float(timeout)) if timeout else None


def get_collective_timeout() -> timedelta:
    """Return how long a rank waits for the others in a collective."""
    seconds = read_positive_number(os.environ, "TORCH_DDP_TIMEOUT", _DEFAULT_TIMEOUT_SECONDS)
    return _chosen_timeout or timedelta(seconds=seconds)


@contextlib.contextmanager
def unbind_default_group_device(device_type: str) -> Iterator[None]:
    """On XPU, clear the default group's `bound_device_id` in a block, so that xccl can split it."""
    group = dist.group.WORLD if device_type == "xpu" and dist.is_initialized() else None
    if group is None:
        yield
        return
    bound, group.bound_device_id = group.bound_device_id, None
    try:
        yield
    finally:
        group.bound_device_id = bound


@contextlib.contextmanager
def creating_process_groups(device_type: str) -> Iterator[None]:
    """Let XPU make process groups in this block, and at its end give them ezpz's timeout."""
    earlier = all_process_groups()
    with unbind_default_group_device(device_type):
        yield
    for group in all_process_groups() - earlier:
        backend = dist.get_backend(group)
        if "nccl" in backend or "gloo" in backend:
            set_group_timeout(group, get_collective_timeout())


def init_device_mesh_safe(
    device_type: str,
    mesh_shape: Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    **options: Any,
) -> DeviceMesh:
    """Make a device mesh as torch's `init_device_mesh` does, on XPU too. MPS gets a CPU mesh."""
    device_type = str(device_type).partition(":")[0].replace("mps", "cpu")
    names = tuple(mesh_dim_names) if mesh_dim_names else None
    with creating_process_groups(device_type):
        return init_device_mesh(device_type, tuple(mesh_shape), mesh_dim_names=names, **options)


def count_ranks(groups: MeshGroups) -> int:
    """Return the size of a device mesh, given one process group for each of its dimensions."""
    return math.prod(group.size() for group in groups)


def all_reduce_over_groups(
    tensor: torch.Tensor, groups: MeshGroups, op: Any = dist.ReduceOp.SUM
) -> torch.Tensor:
    """All-reduce a tensor in place over each group in turn, and return it."""
    for group in groups:
        dist.all_reduce(tensor, op, group)
    return tensor


def broadcast_over_groups(tensor: torch.Tensor, groups: MeshGroups) -> torch.Tensor:
    """Overwrite a tensor with the first rank's, over each group in turn, and return it."""
    for group in groups:
        dist.broadcast(tensor, dist.get_global_rank(group, 0), group)
    return tensor
