"""Lets a model run on fake tensors, which take no memory and need no other rank."""

import contextlib
import copy
from collections.abc import Iterator

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from ezpz.distributed.slots import find_slots

_FSDPS_HOOKS = ("torch.distributed.fsdp", "ezpz.distributed")


@contextlib.contextmanager
def faked(model: nn.Module, device: torch.device) -> Iterator[FakeTensorMode]:
    """Inside, the model has fake tensors and no FSDP. Afterwards it is as it was.

    The mode is not entered, so what the model makes from shapes alone, and may cache, is real.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    sharded = {
        m for unit in model.modules() if isinstance(unit, FSDPModule) for m in unit.modules()
    }
    try:
        for own, _ in attributes:
            for name, value in own.items():
                if isinstance(value, dict | list | set):
                    own[name] = copy.copy(value)
            for hooks in (own["_forward_pre_hooks"], own["_forward_hooks"]):
                for key, hook in list(hooks.items()):
                    if getattr(hook, "__module__", "").startswith(_FSDPS_HOOKS):
                        del hooks[key]
        for slot in find_slots(model):
            is_sharded = slot.places[0][0] in sharded
            if slot.is_parameter or slot.tensor.is_meta or slot.tensor.is_floating_point():
                slot.put(_fake(mode, slot.tensor, device, is_sharded, slot.is_parameter))
            else:  # Counts and indices may steer the code.
                slot.put(slot.tensor.clone())
        yield mode
    finally:
        for own, original in attributes:
            own.clear()
            own.update(original)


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
