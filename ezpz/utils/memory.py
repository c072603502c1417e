"""Reports how much of the GPU's memory this rank uses."""

import functools
import os

import torch

from ezpz.distributed.devices import GPU_DEVICE_TYPES, as_device, get_device_properties
from ezpz.utils.measured_values import mark_as_perf_metric

_GIB = 1 << 30


def get_memory_metrics(
    device: torch.device | int | str | None = None, *, reset_peak: bool = True, prefix: str = ""
) -> dict[str, float]:
    """Return the GPU memory allocated and reserved, now and at peak, in GiB; {} on a CPU."""
    device = as_device(device)
    if device.type not in GPU_DEVICE_TYPES or os.environ.get("EZPZ_TRACK_MEMORY") == "0":
        return {}
    gpu = getattr(torch, device.type)
    metrics = {
        f"{prefix}mem_alloc": gpu.memory_allocated(device) / _GIB,
        f"{prefix}mem_peak_alloc": gpu.max_memory_allocated(device) / _GIB,
        f"{prefix}mem_reserved": gpu.memory_reserved(device) / _GIB,
        f"{prefix}mem_peak_reserved": gpu.max_memory_reserved(device) / _GIB,
    }
    if reset_peak:
        gpu.reset_peak_memory_stats(device)
    return {name: mark_as_perf_metric(size) for name, size in metrics.items()}


def get_max_memory_allocated(device: torch.device | int | str | None = None) -> float:
    """Return the most bytes that tensors have taken on a GPU; 0.0 on other devices."""
    return _peak("max_memory_allocated", as_device(device))


def get_max_memory_reserved(device: torch.device | int | str | None = None) -> float:
    """Return the most bytes that torch has reserved on a GPU; 0.0 on other devices."""
    return _peak("max_memory_reserved", as_device(device))


def _peak(function: str, device: torch.device) -> float:
    if device.type not in GPU_DEVICE_TYPES:
        return 0.0
    return mark_as_perf_metric(getattr(getattr(torch, device.type), function)(device))


@functools.cache
def total_memory_gib() -> float:
    """Return the size of this rank's GPU memory in GiB, or 0.0 without a GPU."""
    return max(0.0, float(get_device_properties()["total_memory"]) / _GIB)
