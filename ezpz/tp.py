"""In the ranks: tensor, pipeline, context and data parallel groups, as one DeviceMesh."""

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from ezpz.common.errors import EzpzError
from ezpz.distributed.devices import get_torch_device_type
from ezpz.distributed.process_groups import creating_process_groups, init_device_mesh_safe

__all__ = [
    "destroy_tensor_parallel",
    "get_context_parallel_group",
    "get_context_parallel_rank",
    "get_context_parallel_ranks",
    "get_context_parallel_world_size",
    "get_data_parallel_group",
    "get_data_parallel_rank",
    "get_data_parallel_ranks",
    "get_data_parallel_world_size",
    "get_device_mesh",
    "get_pipeline_parallel_group",
    "get_pipeline_parallel_rank",
    "get_pipeline_parallel_ranks",
    "get_pipeline_parallel_world_size",
    "get_tensor_parallel_group",
    "get_tensor_parallel_rank",
    "get_tensor_parallel_ranks",
    "get_tensor_parallel_world_size",
    "initialize_tensor_parallel",
    "tensor_parallel_is_initialized",
]

# Neighbouring ranks, which share a node, form the tensor parallel groups.
_DIMENSIONS = ("dp", "pp", "cp", "tp")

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
    """Divide the ranks into groups. Data parallelism gets the factor that is left."""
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
    backends = (
        data_parallel_backend,
        pipeline_parallel_backend,
        context_parallel_backend,
        tensor_parallel_backend,
    )
    chosen = {name: backend for name, backend in zip(_DIMENSIONS, backends, strict=True) if backend}
    device_type = get_torch_device_type()
    _mesh = init_device_mesh_safe(
        device_type,
        (world // (pp * cp * tp), pp, cp, tp),
        mesh_dim_names=_DIMENSIONS,
        **({"backend_override": chosen} if chosen else {}),
    )
    if cp > 1:
        with creating_process_groups(device_type):
            _mesh["dp", "cp"]._flatten("dp_cp")


def tensor_parallel_is_initialized() -> bool:
    return _mesh is not None


def destroy_tensor_parallel() -> None:
    global _mesh
    _mesh = None


def get_device_mesh() -> DeviceMesh:
    """Return the mesh, with the dimensions "dp", "pp", "cp" and "tp"."""
    if _mesh is None:
        raise EzpzError(
            "there are no parallel groups; pass tensor_parallel_size to ezpz.setup_torch(), "
            "or call ezpz.tp.initialize_tensor_parallel()"
        )
    return _mesh


def replica_mesh() -> DeviceMesh:
    """Return the ranks that hold the same part of the model as this one."""
    mesh = get_device_mesh()
    return mesh["dp", "cp"]._flatten("dp_cp") if mesh["cp"].size() > 1 else mesh["dp"]


def get_tensor_parallel_group() -> ProcessGroup:
    return get_device_mesh().get_group("tp")


def get_tensor_parallel_rank() -> int:
    return get_tensor_parallel_group().rank() if tensor_parallel_is_initialized() else 0


def get_tensor_parallel_ranks() -> list[int]:
    return dist.get_process_group_ranks(get_tensor_parallel_group())


def get_tensor_parallel_world_size() -> int:
    return get_tensor_parallel_group().size() if tensor_parallel_is_initialized() else 1


def get_data_parallel_group() -> ProcessGroup:
    return get_device_mesh().get_group("dp")


def get_data_parallel_rank() -> int:
    return get_data_parallel_group().rank()


def get_data_parallel_ranks() -> list[int]:
    return dist.get_process_group_ranks(get_data_parallel_group())


def get_data_parallel_world_size() -> int:
    return get_data_parallel_group().size()


def get_pipeline_parallel_group() -> ProcessGroup:
    return get_device_mesh().get_group("pp")


def get_pipeline_parallel_rank() -> int:
    return get_pipeline_parallel_group().rank()


def get_pipeline_parallel_ranks() -> list[int]:
    return dist.get_process_group_ranks(get_pipeline_parallel_group())


def get_pipeline_parallel_world_size() -> int:
    return get_pipeline_parallel_group().size()


def get_context_parallel_group() -> ProcessGroup:
    return get_device_mesh().get_group("cp")


def get_context_parallel_rank() -> int:
    return get_context_parallel_group().rank()


def get_context_parallel_ranks() -> list[int]:
    return dist.get_process_group_ranks(get_context_parallel_group())


def get_context_parallel_world_size() -> int:
    return get_context_parallel_group().size()
