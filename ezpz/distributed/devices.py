"""The device and the collectives backend of this rank."""

import os
import random
from typing import Any, Literal, overload

import numpy as np
import torch
import torch.distributed as dist

from ezpz.common.errors import EzpzError
from ezpz.distributed.world import get_local_rank, get_world_size

TORCH_DTYPES_MAP: dict[str, torch.dtype] = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("fp32", "float32"), torch.float32),
}
GPU_DEVICE_TYPES = ("xpu", "cuda")
_DEVICE_TYPES = (*GPU_DEVICE_TYPES, "mps", "cpu")


def to_dtype(dtype: str | torch.dtype) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    try:
        return TORCH_DTYPES_MAP[dtype.lower().removeprefix("torch.")]
    except KeyError:
        raise ValueError(f"unknown dtype {dtype!r}; use {', '.join(TORCH_DTYPES_MAP)}") from None


@overload
def get_torch_device(
    *, device_type: str | None = None, as_torch_device: Literal[False] | None = None
) -> str: ...
@overload
def get_torch_device(
    *, device_type: str | None = None, as_torch_device: Literal[True]
) -> torch.device: ...
def get_torch_device(
    *, device_type: str | None = None, as_torch_device: bool | None = None
) -> str | torch.device:
    """Return `device_type`, else `TORCH_DEVICE`, else the first of xpu, cuda, mps and cpu here."""
    name = (device_type or os.environ.get("TORCH_DEVICE", "")).strip().lower()
    if not name:
        name = next(kind for kind in _DEVICE_TYPES if getattr(torch, kind).is_available())
        if name == "mps" and get_world_size() > 1:
            name = "cpu"  # No backend takes MPS tensors.
    kind, colon, index = name.partition(":")
    if kind not in _DEVICE_TYPES or (colon and not index.isdecimal()):
        source = "device_type" if device_type else "TORCH_DEVICE"
        raise ValueError(
            f"{source}={name!r} is not a device; use cpu, cuda (for AMD too), xpu or mps"
        )
    return torch.device(name) if as_torch_device else name


def get_torch_device_type(device_type: str | None = None) -> str:
    return get_torch_device(device_type=device_type).partition(":")[0]


def get_torch_backend() -> str:
    """Return `TORCH_BACKEND`, else the device's own: nccl (RCCL on AMD), xccl or ccl, or gloo."""
    if chosen := os.environ.get("TORCH_BACKEND", "").strip().lower():
        return "nccl" if chosen == "rccl" else chosen
    kind = get_torch_device_type()
    if kind == "xpu":
        return "xccl" if getattr(dist, "is_xccl_available", bool)() else "ccl"
    return "nccl" if kind == "cuda" else "gloo"


def choose_device_index(wanted: int | None, local_rank: int, visible: int, backend: str) -> int:
    if wanted is not None:
        if not 0 <= wanted < visible:
            raise EzpzError(f"device {wanted} was asked for, but this rank sees {visible} devices")
        return wanted
    # A launcher that gives each rank its own GPU makes that one device 0.
    if local_rank >= visible > 1 and backend == "nccl":
        raise EzpzError(
            f"local rank {local_rank} has no GPU of its own among this node's {visible}; "
            f"launch with -ppn {visible}"
        )
    return local_rank % visible


def select_device(device_id: int | torch.device | None) -> torch.device:
    """Make this rank's device the current one, and return it."""
    device = get_torch_device(as_torch_device=True)
    module = getattr(torch, device.type)
    if not module.is_available():
        raise EzpzError(
            f"TORCH_DEVICE={device}, but torch {torch.__version__} finds no such device; "
            "unset it, or use an image built for this GPU"
        )
    if device.type not in GPU_DEVICE_TYPES:
        return device
    wanted = device_id.index if isinstance(device_id, torch.device) else device_id
    wanted = device.index if wanted is None else wanted
    backend = get_torch_backend()
    index = choose_device_index(wanted, get_local_rank(), module.device_count(), backend)
    module.set_device(index)
    return torch.device(device.type, index)


def current_device() -> torch.device:
    kind = get_torch_device_type()
    index = getattr(torch, kind).current_device() if kind in GPU_DEVICE_TYPES else None
    return torch.device(kind) if index is None else torch.device(kind, index)


def as_device(device: torch.device | int | str | None) -> torch.device:
    if isinstance(device, int):
        kind = get_torch_device_type()
        return torch.device(kind, device) if kind in GPU_DEVICE_TYPES else torch.device(kind)
    return current_device() if device is None else torch.device(device)


def synchronize(device: torch.device | int | str | None = None) -> None:
    """Wait for the device's queued work. This is not a barrier between ranks."""
    device = as_device(device)
    if device.type in GPU_DEVICE_TYPES:
        getattr(torch, device.type).synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def get_device_properties(device: torch.device | int | str | None = None) -> dict[str, Any]:
    """Return the device's `name` and `total_memory` in bytes (-1 without a GPU)."""
    device = as_device(device)
    if device.type not in GPU_DEVICE_TYPES:
        return {"name": device.type, "total_memory": -1}
    properties = getattr(torch, device.type).get_device_properties(device)
    return {"name": properties.name, "total_memory": properties.total_memory}


def seed_everything(seed: int) -> None:
    """Seed Python, NumPy and torch on every device."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**64)
