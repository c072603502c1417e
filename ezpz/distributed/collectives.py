"""Barrier, broadcast and all-reduce on Python objects, over torch's process group or MPI."""

import functools
import io
import math
import operator
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ezpz.distributed import mpi
from ezpz.distributed.busy_time import waiting_for_ranks
from ezpz.distributed.collective_schedule import join_collectives_first, join_pending_collectives
from ezpz.distributed.devices import GPU_DEVICE_TYPES, current_device
from ezpz.distributed.setup import setup_torch
from ezpz.distributed.world import get_world_size

T = TypeVar("T")


def _elementwise(plain: Callable[[Any, Any], Any], on_arrays: Any) -> Callable[[Any, Any], Any]:
    return lambda a, b: on_arrays(a, b) if isinstance(a, np.ndarray) else plain(a, b)


_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "SUM": operator.add,
    "AVG": operator.add,
    "PRODUCT": operator.mul,
    "MAX": _elementwise(max, np.maximum),
    "MIN": _elementwise(min, np.minimum),
    "LAND": _elementwise(lambda a, b: a and b, np.logical_and),
    "LOR": _elementwise(lambda a, b: a or b, np.logical_or),
    "BAND": operator.and_,
    "BOR": operator.or_,
}
_ALIASES = {"PROD": "PRODUCT", "MEAN": "AVG"}


def collective_device() -> torch.device:
    """Return the device on which the default process group takes its tensors."""
    return torch.device("cpu") if "gloo" in dist.get_backend() else current_device()


@waiting_for_ranks
def barrier(group: Any = None, implementation: str | None = None) -> None:
    """Wait for all ranks, or for those of a torch group or an MPI communicator."""
    if group is None or group is dist.group.WORLD:
        join_pending_collectives("ezpz.barrier()")
    if hasattr(group, "Barrier"):
        group.Barrier()
        return
    mpi_world = _choose_transport(implementation)
    if mpi_world is not None and group is None:
        mpi_world.Barrier()
    elif dist.is_initialized():
        dist.barrier(group)


@join_collectives_first
def broadcast(obj: T, root: int = 0) -> T:
    """Return `root`'s object on every rank, with its GPU tensors on that rank's own GPU."""
    if not 0 <= root < get_world_size():
        raise ValueError(f"root={root} is not a rank in a world of {get_world_size()}")
    mpi_world = _choose_transport(None)
    if get_world_size() == 1:
        return obj
    is_root = (dist.get_rank() if mpi_world is None else mpi_world.Get_rank()) == root
    box = [_pickle(obj) if is_root else b""]
    if mpi_world is not None:
        box = mpi_world.bcast(box, root)
    else:
        dist.broadcast_object_list(box, root)
    return obj if is_root else pickle.loads(box[0])


@join_collectives_first
def all_reduce(obj: Any, op: Any = None, implementation: str | None = None) -> Any:
    """Return the sum over all ranks. `op` is another MPI or torch operation, or its name."""
    name = _operation_name(op)
    mpi_world, size = _choose_transport(implementation), get_world_size()
    if size == 1:
        return obj
    result = None
    if mpi_world is None:
        is_tensor = isinstance(obj, torch.Tensor)
        result = _reduce_tensor(obj, name) if is_tensor else _reduce_number(obj, name, size)
    if result is None:
        result = _reduce_objects(obj, name, size, mpi_world)
    return result / size if name == "AVG" else result


def _choose_transport(implementation: str | None) -> Any | None:
    """Return the MPI communicator to use; or None, with torch's group ready if one is needed."""
    name = implementation and implementation.lower()
    if name not in (None, "mpi", "mpi4py", "torch", "pt", "pytorch"):
        raise ValueError(f"unknown implementation {implementation!r}; use 'mpi' or 'torch'")
    wants_mpi = name.startswith("mpi") if name else not dist.is_initialized()
    mpi_world = mpi.mpi_world_communicator() if wants_mpi else None
    if mpi_world is None and not dist.is_initialized() and get_world_size() > 1:
        setup_torch()
    return mpi_world


def _reduce_tensor(tensor: torch.Tensor, name: str) -> torch.Tensor:
    result = tensor.detach().to(collective_device(), copy=True)
    if name in ("LAND", "LOR"):  # The minimum and the maximum do that only for 0 and 1.
        result = result.ne(0).to(result.dtype)
    torch_name = {"AVG": "SUM", "LAND": "MIN", "LOR": "MAX"}.get(name, name)
    dist.all_reduce(result, getattr(dist.ReduceOp, torch_name))
    return result.to(tensor.device)


def _reduce_number(obj: Any, name: str, size: int) -> Any | None:
    """Reduce with one tensor. Return None on all ranks if it cannot hold some rank's value."""
    if name not in ("SUM", "AVG", "MAX", "MIN", "LAND", "LOR"):
        return None
    number = obj.item() if isinstance(obj, np.generic) else obj
    is_float, is_bool = isinstance(number, float), isinstance(number, bool)
    is_exact = is_float or (isinstance(number, int) and abs(number) * size <= 2**53)
    fits = is_bool if name in ("LAND", "LOR") else is_exact
    is_nan = is_float and math.isnan(number)  # Backends differ on the maximum of a NaN.
    # The maximum of negatives is the minimum, and it also tells whether any rank set a flag.
    sign = -1 if name in ("MIN", "LAND") else 1
    own = [sign * number if fits and not is_nan else 0, not fits, is_nan, is_float, not is_bool]
    tensor = torch.tensor(own, dtype=torch.float64, device=collective_device())
    is_sum = name in ("SUM", "AVG")
    dist.all_reduce(tensor, dist.ReduceOp.SUM if is_sum else dist.ReduceOp.MAX)
    value, any_unfit, any_nan, any_float, any_but_bool = tensor.tolist()
    if any_unfit:
        return None
    value = math.nan if any_nan else sign * value
    if isinstance(obj, np.floating):
        return type(obj)(value)
    if any_float:
        return value
    if isinstance(obj, np.integer):
        return np.int64(value)
    return int(value) if any_but_bool or is_sum else bool(value)


def _reduce_objects(obj: Any, name: str, size: int, mpi_world: Any | None) -> Any:
    pickles = [b""] * size
    if mpi_world is not None:
        pickles = mpi_world.allgather(_pickle(obj))
    else:
        dist.all_gather_object(pickles, _pickle(obj))
    values = [pickle.loads(data) for data in pickles]
    if name in ("MAX", "MIN") and isinstance(obj, torch.Tensor):
        return functools.reduce(torch.maximum if name == "MAX" else torch.minimum, values)
    if any(isinstance(value, float) and math.isnan(value) for value in values):
        return math.nan  # max() would keep or drop it by position.
    return functools.reduce(_OPERATIONS[name], values)


def _operation_name(op: Any) -> str:
    if op is None:
        return "SUM"
    if hasattr(op, "py2f"):  # Only mpi4py's objects have this method.
        from mpi4py import MPI

        names = (n for n in (*_OPERATIONS, *_ALIASES) if getattr(MPI, n, None) == op)
        name = next(names, repr(op))
    else:
        name = str(getattr(op, "name", op)).upper()
    name = _ALIASES.get(name, name)
    if name not in _OPERATIONS:
        raise ValueError(f"unknown operation {op!r}; use one of {', '.join(_OPERATIONS).lower()}")
    return name


def _pickle(obj: Any) -> bytes:
    """A plain pickle names the sender's GPU, so every rank of a node would allocate on that one."""
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(obj)
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # A parameter or a DTensor pickles the plain tensor in it, which then comes here.
        if type(obj) is torch.Tensor and obj.device.type in GPU_DEVICE_TYPES:
            return _on_own_device, (obj.detach().cpu(), obj.requires_grad)
        return NotImplemented


def _on_own_device(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return tensor.to(current_device()).requires_grad_(requires_grad)
