"""Lets a model run on fake tensors, which take no memory and need no other rank."""

import contextlib
import copy
import functools
import gc
from collections.abc import Iterator
from typing import Any

import torch
import torch._functorch.config
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from ezpz.distributed.slots import find_slots

_FSDPS_HOOKS = ("torch.distributed.fsdp", "ezpz.distributed")
_CACHE = type(functools.cache(int))


@contextlib.contextmanager
def faked(model: nn.Module, device: torch.device) -> Iterator[FakeTensorMode]:
    """Inside, the model has fake tensors and no FSDP. Afterwards it is as it was.

    The mode is not entered, so what the model makes from shapes alone, and may cache, is real.
    """
    # A kernel that is launched from Python must fail, and not get a null pointer.
    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = FakeTensorMode(allow_non_fake_inputs=True)
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    sharded = {
        m for unit in model.modules() if isinstance(unit, FSDPModule) for m in unit.modules()
    }
    try:
        for own, _ in attributes:
            own.update(_copy_containers(own, depth=4))
            if type(own.get("forward")).__module__.startswith(_FSDPS_HOOKS):
                del own["forward"]
            for hooks in (own["_forward_pre_hooks"], own["_forward_hooks"]):
                for key, hook in list(hooks.items()):
                    if getattr(hook, "__module__", "").startswith(_FSDPS_HOOKS):
                        del hooks[key]
        for slot in find_slots(model):
            is_sharded = slot.places[0][0] in sharded
            tensor = slot.tensor
            if slot.is_parameter or tensor.is_meta or isinstance(tensor, DTensor):
                slot.put(_fake(mode, tensor, device, is_sharded, slot.is_parameter))
            else:  # A buffer may steer the code, or be what a cached table is made from.
                widens = is_sharded and tensor.is_floating_point()
                slot.put(tensor.to(torch.float32 if widens else tensor.dtype, copy=True))
        yield mode
    finally:
        for own, original in attributes:
            own.clear()
            own.update(original)
        _clear_caches()
        # Should a fake tensor be kept elsewhere, its next use is an error and not a fake result.
        mode.allow_non_fake_inputs = False


def _copy_containers(value: Any, depth: int) -> Any:
    if not depth or not isinstance(value, dict | list | set):
        return value
    twin = copy.copy(value)
    if not isinstance(twin, set):
        for key, item in list(twin.items() if isinstance(twin, dict) else enumerate(twin)):
            if isinstance(item, dict | list | set):
                twin[key] = _copy_containers(item, depth - 1)
    return twin


def _clear_caches() -> None:
    """Empty the `functools` caches that hold a fake tensor."""
    for cache in (thing for thing in gc.get_objects() if type(thing) is _CACHE):
        held = gc.get_referents(cache)
        for _ in range(2):  # Its table, and a tuple of results in that.
            held += gc.get_referents(*(one for one in held if type(one) in (dict, tuple, list)))
        if any(type(one) is FakeTensor for one in held):
            cache.cache_clear()


def _fake(
    mode: FakeTensorMode,
    tensor: torch.Tensor,
    device: torch.device,
    is_sharded: bool,
    is_parameter: bool,
) -> torch.Tensor:
    # FSDP would give all weights one type.
    dtype = torch.float32 if is_sharded and tensor.is_floating_point() else tensor.dtype
    placements = tensor.placements if isinstance(tensor, DTensor) else ()
    if is_sharded and is_parameter:
        # FSDP's dimensions come first and end with the one that shards. The rest split layers.
        sharding = (n for n, placement in enumerate(placements) if not placement.is_replicate())
        placements = placements[next(sharding, -1) + 1 :]
    if not isinstance(tensor, DTensor) or not placements:
        with mode:
            return torch.empty(tensor.shape, dtype=dtype, device=device)
    mesh = tensor.device_mesh
    if len(placements) < mesh.ndim:
        mesh = mesh[tuple(mesh.mesh_dim_names or ())[-len(placements) :]]
    shape, _ = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    with mode:
        local = torch.empty(shape, dtype=dtype, device=device)
    return DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())
