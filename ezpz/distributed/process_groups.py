"""New process groups and device meshes, which work on XPU and keep the world's timeout."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ezpz.common.environment import read_positive_number

_DEFAULT_TIMEOUT_SECONDS = 3600

_chosen_timeout: timedelta | None = None


def set_collective_timeout(timeout: float | str | timedelta | None) -> None:
    global _chosen_timeout
    if isinstance(timeout, timedelta):
        _chosen_timeout = timeout
    else:
        _chosen_timeout = timedelta(seconds=float(timeout)) if timeout else None


def get_collective_timeout() -> timedelta:
    """Return how long a rank waits for the others."""
    seconds = read_positive_number(os.environ, "TORCH_DDP_TIMEOUT", _DEFAULT_TIMEOUT_SECONDS)
    return _chosen_timeout or timedelta(seconds=seconds)


@contextlib.contextmanager
def unbound_default_group(device_type: str) -> Iterator[None]:
    """xccl cannot split a group that is bound to a device, so new groups must not try."""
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
    """Put this around all that may make a group. torch gives a mesh's groups its own timeout."""
    earlier = set(distributed_c10d._world.pg_map)
    with unbound_default_group(device_type):
        yield
    for group in set(distributed_c10d._world.pg_map) - earlier:
        backend = dist.get_backend(group)
        if "nccl" in backend or "gloo" in backend:  # torch can set no other's.
            distributed_c10d._set_pg_timeout(get_collective_timeout(), group)


def init_device_mesh_safe(
    device_type: str,
    mesh_shape: Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    **options: Any,
) -> DeviceMesh:
    """torch's `init_device_mesh`, for every device. MPS, with no collectives, gets the CPU's."""
    device_type = str(device_type).partition(":")[0].replace("mps", "cpu")
    names = tuple(mesh_dim_names) if mesh_dim_names else None
    with creating_process_groups(device_type):
        return init_device_mesh(device_type, tuple(mesh_shape), mesh_dim_names=names, **options)
