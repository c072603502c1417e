"""Asks NVIDIA's driver for its GPUs' architectures, and whether it works.

The query runs in its own process, since a started driver holds the GPUs open, reads
CUDA_VISIBLE_DEVICES only once, and may hang.
"""

import dataclasses
import json
import os
import subprocess
from collections.abc import Mapping
from typing import Any

from ezpz.cluster.gpus import NodeGpus, detect_gpus
from ezpz.common.commands import node_module_argv, run_command

# Without persistence mode, eight GPUs can take half a minute to start.
_TIMEOUT_SECONDS = 120
# cuda.h's CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
_CAPABILITY = (75, 76)
# A stub, or a libcuda that is not the kernel module's. A container may well get the right one.
_ERRORS_OF_THE_LIBRARY = (34, 803, 804)


def detect_gpus_with_driver(env: Mapping[str, str], wanted: str | None = None) -> NodeGpus:
    """Return this node's GPUs from /dev and /sys, with details from libcuda, which is slow."""
    found = detect_gpus(env, wanted=wanted)
    if (found.vendor or wanted) not in ("cuda", None):
        return found
    try:
        result = run_command(node_module_argv(__name__), env=env, timeout=_TIMEOUT_SECONDS)
        answer = dict(json.loads(result.stdout.splitlines()[-1]))
    except subprocess.TimeoutExpired:
        answer = {"error": f"no answer in {_TIMEOUT_SECONDS} s"}
    except (IndexError, ValueError):  # There is no libcuda, or this Python has no ctypes.
        return found
    if devices := answer.get("architectures"):
        masked, kinds = "CUDA_VISIBLE_DEVICES" in env, tuple(sorted(set(devices)))
        return NodeGpus("cuda", len(devices), masked, found.driver, answer["cuda"], kinds)
    return dataclasses.replace(found, error=answer.get("error")) if found.count else found


def detect_gpus_as_tuple(wanted: str | None, exports: Mapping[str, str]) -> tuple[Any, ...]:
    """Detect this node's GPUs for a caller on another node, and return `NodeGpus` as a tuple."""
    return dataclasses.astuple(detect_gpus_with_driver({**os.environ, **exports}, wanted))


def main(_: list[str]) -> int:
    """Print what NVIDIA's driver says of its GPUs, as JSON."""
    print(json.dumps(_query_libcuda()))
    return 0


def _query_libcuda() -> dict[str, Any]:
    import ctypes

    driver = ctypes.CDLL("libcuda.so.1")

    def get(function: Any, *arguments: int) -> int:
        value = ctypes.c_int()
        if status := function(ctypes.byref(value), *arguments):
            raise OSError(f"{function.__name__} gives error {status}")
        return value.value

    if status := driver.cuInit(0):
        return {} if status in _ERRORS_OF_THE_LIBRARY else {"error": f"cuInit gives error {status}"}
    architectures = []
    for number in range(get(driver.cuDeviceGetCount)):
        device = get(driver.cuDeviceGet, number)
        major, minor = (get(driver.cuDeviceGetAttribute, part, device) for part in _CAPABILITY)
        architectures.append(f"sm_{major}{minor}")
    version = get(driver.cuDriverGetVersion)
    return {"cuda": f"{version // 1000}.{version % 1000 // 10}", "architectures": architectures}
