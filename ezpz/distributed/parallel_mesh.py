"""The device mesh that divides the ranks for tensor, pipeline, context and data parallelism."""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ezpz.common.errors import EzpzError
from ezpz.distributed.devices import get_torch_device_type
from ezpz.distributed.process_groups import creating_process_groups, init_device_mesh_safe
from ezpz.torch_private import flatten_mesh

_mesh: DeviceMesh | None = None


def initialize_tensor_parallel(
    tensor_parallel_size: int = 1,
    pipeline_parallel_size: int = 1,
    context_parallel_size: int = 1,
    tensor_parallel_backend: str | None = None,
    pipeline_parallel_backend: str | None = None,
    context_parallel_backend: str | None = None,
    data_parallel_backend: str | None = None,
) -> None:
    """Make tensor, pipeline and context parallel groups. The remaining factor is data parallel."""
    global _mesh
    if not dist.is_initialized():
        raise EzpzError("there is no process group to divide; call ezpz.setup_torch() first")
    pp, cp, tp = pipeline_parallel_size, context_parallel_size, tensor_parallel_size
    world = dist.get_world_size()
    if min(pp, cp, tp) < 1 or world % (pp * cp * tp):
        raise EzpzError(
            f"tensor x pipeline x context = {tp} x {pp} x {cp} does not divide the world of "
            f"{world}; change these sizes or the number of ranks"
        )
    # "tp" comes last, so that its groups are of neighbouring ranks, which share a node.
    backends = {
        "dp": data_parallel_backend,
        "pp": pipeline_parallel_backend,
        "cp": context_parallel_backend,
        "tp": tensor_parallel_backend,
    }
    chosen = {name: backend for name, backend in backends.items() if backend}
    options = {"backend_override": chosen} if chosen else {}
    device_type, shape = get_torch_device_type(), (world // (pp * cp * tp), pp, cp, tp)
    _mesh = init_device_mesh_safe(device_type, shape, mesh_dim_names=list(backends), **options)
    with creating_process_groups(device_type):
        data_parallel_mesh()  # With context parallelism, the first call makes a group.


def tensor_parallel_is_initialized() -> bool:
    """Say whether the tensor, pipeline, context and data parallel groups have been set up."""
    return _mesh is not None


def destroy_tensor_parallel() -> None:
    """Drop the device mesh of the tensor, pipeline, context and data parallel groups."""
    global _mesh
    _mesh = None


def get_device_mesh() -> DeviceMesh:
    """Return the mesh of all ranks, by "dp", "pp", "cp" and "tp". Raise if none was set up."""
    if _mesh is None:
        raise EzpzError(
            "there are no parallel groups; pass tensor_parallel_size to ezpz.setup_torch(), "
            "or call ezpz.tp.initialize_tensor_parallel()"
        )
    return _mesh


def pipeline_rank_if_any() -> int | None:
    """Return this rank's pipeline stage, or None if there are no parallel groups."""
    return None if _mesh is None else _mesh.get_local_rank("pp")


def data_parallel_mesh() -> DeviceMesh:
    """Return the mesh of the ranks that hold the same part of the model as this one."""
    mesh = get_device_mesh()
    return flatten_mesh(mesh["dp", "cp"], "dp_cp") if mesh["cp"].size() > 1 else mesh["dp"]
