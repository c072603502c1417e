"""The peak speed of each kind of device, and the share of it that a step reached."""

import functools
import os
import re
import tomllib
from pathlib import Path
from typing import Any

import torch

from ezpz.common.environment import read_positive_number
from ezpz.distributed.devices import get_device_properties, get_torch_device_type
from ezpz.log import get_logger
from ezpz.utils.measured_values import mark_as_perf_metric

logger = get_logger(__name__)

# NVIDIA's "MIG User Guide" gives a profile's share of the multiprocessors: 3g.40gb has 3/7 of them,
# and the compute instance 1c.3g.40gb has 1/7. Each GPU with MIG in peaks.toml has seven slices.
_MIG_SLICES = re.compile(r"\bMIG (\d)[cg]\.", re.IGNORECASE)
_SLICES_OF_A_GPU = 7


@functools.cache
def _known_devices() -> list[dict[str, Any]]:
    text = Path(__file__).with_name("peaks.toml").read_text(encoding="utf-8")
    return list(tomllib.loads(text)["device"])


def get_peak_flops(device_name: str | None = None) -> float:
    """Return a device's peak dense BF16 FLOPS: from `EZPZ_PEAK_TFLOPS` or a table, else 0.0."""
    given = read_positive_number(os.environ, "EZPZ_PEAK_TFLOPS", 0) * 1e12
    return given or _peak_of(device_name or get_device_properties()["name"])


@functools.cache
def _peak_of(name: str) -> float:
    for device in _known_devices():
        if re.search(rf"(?<![a-z0-9])({device['name']})(?![a-z0-9])", name, re.IGNORECASE):
            if "tflops" in device:
                mig = _MIG_SLICES.search(name)
                share = int(mig[1]) / _SLICES_OF_A_GPU if mig else 1
                return float(device["tflops"]) * share * 1e12
            units = device["compute_units"]
            if get_torch_device_type() == "xpu":
                units = torch.xpu.get_device_properties().max_compute_units
            return float(device["tflops_per_compute_unit"] * units) * 1e12
    if name.lower() != "cpu":
        logger.warning("The peak FLOPS of %r is unknown, so MFU is 0; set EZPZ_PEAK_TFLOPS.", name)
    return 0.0


def compute_mfu(
    model_flops: float,
    step_duration: float,
    *,
    device_name: str | None = None,
    peak_flops: float | None = None,
) -> float:
    """Return a step's model FLOPs utilisation, in percent of one device's peak; 0.0 if unknown."""
    if model_flops <= 0 or step_duration <= 0:
        return 0.0
    peak = get_peak_flops(device_name) if peak_flops is None else peak_flops
    return mark_as_perf_metric(100 * model_flops / step_duration / peak if peak > 0 else 0.0)
