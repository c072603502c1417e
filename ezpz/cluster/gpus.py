"""Finds this machine's GPUs from the kernel's files, and checks that a torch can use them."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ezpz.cluster.network import read_sysfs

VENDOR_NAMES = {"cuda": "NVIDIA", "rocm": "AMD", "xpu": "Intel"}
GPU_MASK_VARIABLES = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "rocm": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "xpu": ("ZE_AFFINITY_MASK",),
}
"""Each vendor's masks: the variables that choose which of its GPUs a process sees."""
HIDE_ALL_GPUS = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "-1",
    # Intel's driver ignores an empty mask, but torch then asks SYCL, which obeys the selector.
    "ZE_AFFINITY_MASK": "",
    "ONEAPI_DEVICE_SELECTOR": "!*:gpu",
}
PRINT_TORCH_ARCHITECTURES = (
    "import torch; print('architectures:', torch._C._cuda_getArchFlags() or '')"
)
"""Python code that prints what a torch is compiled for. The public call may need a GPU."""

# From NVIDIA's "CUDA Compatibility": a driver runs every release of its CUDA major version.
_OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}
_DEVICE_FILES = {"rocm": ("dev/kfd", "dev/dri/renderD*"), "xpu": ("dev/dri/renderD*",)}
_AMD_NODES = "sys/class/kfd/kfd/topology/nodes/*"
_INTEL_INTEGRATED_SLOT = "0000:00:02.0"


@dataclass(frozen=True)
class NodeGpus:
    """The GPUs of one node: their vendor, number, driver and architectures, as far as known."""

    vendor: str | None = None
    count: int = 0
    masked: bool = False
    """Whether a variable such as CUDA_VISIBLE_DEVICES is set."""
    driver: str | None = None
    """The version of NVIDIA's kernel module."""
    cuda: str | None = None
    """The newest CUDA that the driver says it runs."""
    architectures: tuple[str, ...] = ()
    """Such as sm_90 or gfx90a. Empty if unknown."""
    error: str | None = None
    """Why the driver does not start."""

    @property
    def newest_cuda(self) -> int | None:
        """The newest major version of CUDA that NVIDIA's driver runs, or None if unknown.

        The kernel module's version comes first, since a container may get another libcuda.
        """
        if self.driver:
            number = int(self.driver.partition(".")[0])
            return max((cuda for cuda, at in _OLDEST_DRIVERS.items() if at <= number), default=10)
        return int(self.cuda.partition(".")[0]) if self.cuda else None

    @property
    def driver_version_text(self) -> str:
        """The NVIDIA driver's version as text for messages, such as `driver 580.65.06`."""
        return f"driver {self.driver}" if self.driver else f"a driver for CUDA {self.cuda}"


def _amd_architectures(root: Path) -> tuple[str, ...]:
    """Return the AMD GPUs' architectures. The kernel writes gfx90a as 90010."""
    text = "\n".join(read_sysfs(node / "properties") for node in root.glob(_AMD_NODES))
    versions = {int(number) for number in re.findall(r"gfx_target_version (\d+)", text)} - {0}
    return tuple(f"gfx{n // 10000}{n // 100 % 100:x}{n % 100:x}" for n in sorted(versions))


def is_intel_composite_mode(env: Mapping[str, str]) -> bool:
    """Return whether each Intel card appears as one device, and not as one for each tile."""
    return env.get("ZE_FLAT_DEVICE_HIERARCHY", "").upper() == "COMPOSITE"


def _count_devices(vendor: str, root: Path, env: Mapping[str, str]) -> int:
    if vendor == "cuda":  # A job's cgroup denies the GPUs of other jobs.
        return sum(os.access(file, os.R_OK | os.W_OK) for file in root.glob("dev/nvidia[0-9]*"))
    if vendor == "rocm":
        return sum(read_sysfs(node / "gpu_id") not in ("", "0") for node in root.glob(_AMD_NODES))
    count = 0
    for card in root.glob("sys/class/drm/renderD*/device"):
        is_intel = read_sysfs(card / "vendor") == "0x8086"
        if is_intel and card.resolve().name != _INTEL_INTEGRATED_SLOT:
            tiles = [len(list(card.glob(name))) for name in ("tile[0-9]*", "drm/card*/gt/gt*")]
            count += 1 if is_intel_composite_mode(env) else max(1, *tiles)
    return count


def detect_gpus(
    env: Mapping[str, str], root: Path = Path("/"), wanted: str | None = None
) -> NodeGpus:
    """Return the GPUs visible to a process with environment `env`, of vendor `wanted` if given."""
    for vendor in VENDOR_NAMES:
        if wanted in (None, vendor) and (count := _count_devices(vendor, root, env)):
            # HIP's mask picks among the devices that ROCR's leaves.
            masks = [env[name] for name in GPU_MASK_VARIABLES[vendor] if name in env]
            count = min((len(parse_gpu_mask(mask)) for mask in masks), default=count)
            driver = read_sysfs(root / "sys/module/nvidia/version") if vendor == "cuda" else None
            # With that variable, AMD's runtime passes its GPUs off as another generation.
            is_plain_amd = vendor == "rocm" and "HSA_OVERRIDE_GFX_VERSION" not in env
            kinds = _amd_architectures(root) if is_plain_amd else ()
            return NodeGpus(vendor, count, bool(masks), driver or None, architectures=kinds)
    return NodeGpus()


def parse_gpu_mask(mask: str) -> list[str]:
    """Return the devices in a value of CUDA_VISIBLE_DEVICES or the like, up to any invalid one."""
    names_device = re.compile(r"[0-9.]+|(GPU|MIG)-\S+").fullmatch
    return list(itertools.takewhile(names_device, map(str.strip, mask.split(","))))


def is_uuid_mask(mask: str) -> bool:
    """Return whether a GPU mask names cards by UUID, so that it is valid on one machine only."""
    return mask.lstrip().startswith(("GPU-", "MIG-"))


def gpu_device_files(vendor: str | None, root: Path = Path("/")) -> list[Path]:
    """Return the device files that a process needs for AMD's or Intel's GPUs."""
    patterns = _DEVICE_FILES.get(vendor or "", ())
    return sorted(file for pattern in patterns for file in root.glob(pattern))


def explain_gpu_mismatch(vendor: str | None, cuda: str | None, gpus: NodeGpus) -> str | None:
    """Return why a torch built for this vendor and CUDA version cannot use these GPUs, or None."""
    if not (gpus.count and gpus.vendor and vendor in VENDOR_NAMES):
        return None
    if vendor != gpus.vendor:
        return (
            f"is built for {VENDOR_NAMES[vendor]} GPUs and the nodes have "
            f"{VENDOR_NAMES[gpus.vendor]}'s; use ezpz:{gpus.vendor}, or --gpu none for the CPU"
        )
    needs, usable = re.match(r"\d+", cuda or ""), gpus.newest_cuda
    # Of a later CUDA than the table's last, nothing is known.
    if needs and usable and usable < min(int(needs[0]), max(_OLDEST_DRIVERS)):
        oldest = max(driver for major, driver in _OLDEST_DRIVERS.items() if major <= int(needs[0]))
        return (
            f"has CUDA {cuda}, which needs driver {oldest} or newer, and the nodes have "
            f"{gpus.driver_version_text}; use an image with a torch for CUDA {usable}"
        )
    return None


def parse_torch_architectures(output: str) -> list[str]:
    """Return the GPU architectures, such as sm_90, that a probe of a torch build has printed."""
    found = re.search(r"^architectures:(.*)", output, re.MULTILINE)
    return found[1].split() if found else []


def supports_gpu_architecture(built: Sequence[str], gpu: str) -> bool:
    """Return whether a torch compiled for the architectures `built` runs on a GPU such as sm_90."""
    return any(_runs_on(code, gpu) for code in built)


def _runs_on(code: str, gpu: str) -> bool:
    if gpu.startswith("gfx"):  # As gfx90a, gfx90a:xnack- or gfx11-generic.
        family = code.removesuffix("-generic").replace("-", "")
        return gpu.startswith(family) if code.endswith("-generic") else code.split(":")[0] == gpu
    if not (parts := re.fullmatch(r"(sm|compute)_(\d+)([af]?)", code)):
        return False
    kind, lowest, own = parts[1], int(parts[2]), int(gpu.removeprefix("sm_"))
    if parts[3] == "a":  # It uses what only that very chip has.
        return own == lowest
    # The driver compiles PTX for any later GPU. Machine code runs within its major version.
    is_ptx = kind == "compute" and not parts[3]
    return own >= lowest and (is_ptx or own // 10 == lowest // 10)
