"""The tensor, pipeline, context and data parallel groups that this rank belongs to.

They are the dimensions of the one device mesh in `ezpz.distributed.parallel_mesh`.
"""

import torch.distributed as dist
from torch.distributed import ProcessGroup

from ezpz.distributed.parallel_mesh import (
    destroy_tensor_parallel as destroy_tensor_parallel,
    get_device_mesh as get_device_mesh,
    initialize_tensor_parallel as initialize_tensor_parallel,
    tensor_parallel_is_initialized as tensor_parallel_is_initialized,
)
from ezpz.distributed.process_groups import init_device_mesh_safe as init_device_mesh_safe


def get_tensor_parallel_group() -> ProcessGroup:
    """Return this rank's tensor parallel process group. Raise if none was set up."""
    return get_device_mesh().get_group("tp")


def get_tensor_parallel_rank() -> int:
    """Return this rank's number in its tensor parallel group, or 0 if there are no groups."""
    return get_tensor_parallel_group().rank() if tensor_parallel_is_initialized() else 0


def get_tensor_parallel_ranks() -> list[int]:
    """Return the global ranks in this rank's tensor parallel group. Raise if none was set up."""
    return dist.get_process_group_ranks(get_tensor_parallel_group())


def get_tensor_parallel_world_size() -> int:
    """Return the number of ranks in a tensor parallel group, or 1 if there are no groups."""
    return get_tensor_parallel_group().size() if tensor_parallel_is_initialized() else 1


def get_data_parallel_group() -> ProcessGroup:
    """Return this rank's data parallel process group. Raise if none was set up."""
    return get_device_mesh().get_group("dp")


def get_data_parallel_rank() -> int:
    """Return this rank's number in its data parallel group. Raise if none was set up."""
    return get_data_parallel_group().rank()


def get_data_parallel_ranks() -> list[int]:
    """Return the global ranks in this rank's data parallel group. Raise if none was set up."""
    return dist.get_process_group_ranks(get_data_parallel_group())


def get_data_parallel_world_size() -> int:
    """Return the number of ranks in a data parallel group. Raise if none was set up."""
    return get_data_parallel_group().size()


def get_pipeline_parallel_group() -> ProcessGroup:
    """Return this rank's pipeline parallel process group. Raise if none was set up."""
    return get_device_mesh().get_group("pp")


def get_pipeline_parallel_rank() -> int:
    """Return this rank's number in its pipeline parallel group. Raise if none was set up."""
    return get_pipeline_parallel_group().rank()


def get_pipeline_parallel_ranks() -> list[int]:
    """Return the global ranks in this rank's pipeline parallel group. Raise if none was set up."""
    return dist.get_process_group_ranks(get_pipeline_parallel_group())


def get_pipeline_parallel_world_size() -> int:
    """Return the number of ranks in a pipeline parallel group. Raise if none was set up."""
    return get_pipeline_parallel_group().size()


def get_context_parallel_group() -> ProcessGroup:
    """Return this rank's context parallel process group. Raise if none was set up."""
    return get_device_mesh().get_group("cp")


def get_context_parallel_rank() -> int:
    """Return this rank's number in its context parallel group. Raise if none was set up."""
    return get_context_parallel_group().rank()


def get_context_parallel_ranks() -> list[int]:
    """Return the global ranks in this rank's context parallel group. Raise if none was set up."""
    return dist.get_process_group_ranks(get_context_parallel_group())


def get_context_parallel_world_size() -> int:
    """Return the number of ranks in a context parallel group. Raise if none was set up."""
    return get_context_parallel_group().size()
