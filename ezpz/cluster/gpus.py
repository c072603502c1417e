"""Finds this machine's GPUs from the kernel's files, and says whether a torch can use them."""

import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

VENDOR_NAMES = {"cuda": "NVIDIA", "rocm": "AMD", "xpu": "Intel"}
GPU_MASK_VARIABLES = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "rocm": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "xpu": ("ZE_AFFINITY_MASK",),
}
"""The variables that choose among each vendor's GPUs."""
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
"""A program for a torch of NVIDIA's or AMD's. In older ones, the public call needs a GPU."""

# From NVIDIA's "CUDA Compatibility": a driver runs every release of its CUDA major version.
_OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}
_DEVICE_FILES = {"rocm": ("dev/kfd", "dev/dri/renderD*"), "xpu": ("dev/dri/renderD*",)}
_AMD_NODES = "sys/class/kfd/kfd/topology/nodes/*"
_INTEL_PCI_VENDOR = "0x8086"
_INTEL_INTEGRATED_SLOT = "0000:00:02.0"


@dataclass(frozen=True)
class NodeGpus:
    """The GPUs of one node."""

    vendor: str | None = None
    """cuda, rocm or xpu."""
    count: int = 0
    masked: bool = False
    driver: str | None = None
    """The version of NVIDIA's kernel module."""
    cuda: str | None = None
    """The newest CUDA that the driver says it runs."""
    architectures: tuple[str, ...] = ()
    """Their generations, such as sm_90 or gfx90a. Empty if unknown."""
    error: str | None = None
    """Why the driver does not start."""

    @property
    def newest_cuda(self) -> int | None:
        """The major version. The kernel comes first, since a container may get another libcuda."""
        if self.driver:
            number = int(self.driver.partition(".")[0])
            return max((cuda for cuda, at in _OLDEST_DRIVERS.items() if at <= number), default=10)
        return int(self.cuda.partition(".")[0]) if self.cuda else None

    @property
    def driver_name(self) -> str:
        return f"driver {self.driver}" if self.driver else f"a driver for CUDA {self.cuda}"


def _count_nvidia(root: Path, _: Mapping[str, str]) -> int:
    # A job's cgroup denies the GPUs of other jobs.
    return sum(os.access(file, os.R_OK | os.W_OK) for file in root.glob("dev/nvidia[0-9]*"))


def _count_amd(root: Path, _: Mapping[str, str]) -> int:
    return sum(_read(node / "gpu_id") not in ("", "0") for node in root.glob(_AMD_NODES))


def _amd_architectures(root: Path) -> tuple[str, ...]:
    """The kernel writes gfx90a as 90010: two decimal digits for each of the last two parts."""
    text = "\n".join(_read(node / "properties") for node in root.glob(_AMD_NODES))
    versions = {int(number) for number in re.findall(r"gfx_target_version (\d+)", text)} - {0}
    return tuple(f"gfx{n // 10000}{n // 100 % 100:x}{n % 100:x}" for n in sorted(versions))


def intel_tiles_are_merged(env: Mapping[str, str]) -> bool:
    return env.get("ZE_FLAT_DEVICE_HIERARCHY", "").upper() == "COMPOSITE"


def _count_intel(root: Path, env: Mapping[str, str]) -> int:
    def tiles(card: Path) -> int:
        return max(1, len(list(card.glob("tile[0-9]*"))), len(list(card.glob("drm/card*/gt/gt*"))))

    return sum(
        1 if intel_tiles_are_merged(env) else tiles(device)
        for device in root.glob("sys/class/drm/renderD*/device")
        if _read(device / "vendor") == _INTEL_PCI_VENDOR
        and device.resolve().name != _INTEL_INTEGRATED_SLOT
    )


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # A job's cgroup denies the GPUs of other jobs.
        return ""


_COUNTERS: dict[str, Callable[[Path, Mapping[str, str]], int]] = {
    "cuda": _count_nvidia,
    "rocm": _count_amd,
    "xpu": _count_intel,
}


def detect_gpus(
    env: Mapping[str, str], root: Path = Path("/"), wanted: str | None = None
) -> NodeGpus:
    """Return the GPUs that a process with these variables gets. `wanted` is a vendor."""
    for vendor, count_devices in _COUNTERS.items():
        if wanted in (None, vendor) and (count := count_devices(root, env)):
            # HIP's mask picks among the devices that ROCR's leaves.
            sizes = [
                len(parse_gpu_mask(env[name])) for name in GPU_MASK_VARIABLES[vendor] if name in env
            ]
            driver = _read(root / "sys/module/nvidia/version") if vendor == "cuda" else None
            # With that variable, AMD's runtime passes its GPUs off as another generation.
            is_plain_amd = vendor == "rocm" and "HSA_OVERRIDE_GFX_VERSION" not in env
            return NodeGpus(
                vendor,
                min(sizes, default=count),
                masked=bool(sizes),
                driver=driver or None,
                architectures=_amd_architectures(root) if is_plain_amd else (),
            )
    return NodeGpus()


def parse_gpu_mask(mask: str) -> list[str]:
    """Return the devices that a mask names. Drivers stop at an entry that is none, such as -1."""
    names_device = re.compile(r"[0-9.]+|(GPU|MIG)-\S+").fullmatch
    return list(itertools.takewhile(names_device, map(str.strip, mask.split(","))))


def is_uuid_mask(mask: str) -> bool:
    """Whether a mask names the very cards, so that it means nothing on another machine."""
    return mask.lstrip().startswith(("GPU-", "MIG-"))


def gpu_device_files(vendor: str | None, root: Path = Path("/")) -> list[Path]:
    """Return the files that a process must be allowed to open. NVIDIA's are open to all."""
    return sorted(
        file for pattern in _DEVICE_FILES.get(vendor or "", ()) for file in root.glob(pattern)
    )


def explain_gpu_mismatch(vendor: str | None, cuda: str | None, gpus: NodeGpus) -> str | None:
    """Say why a torch built for `vendor`, with that CUDA version, cannot use these GPUs."""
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
            f"{gpus.driver_name}; use an image with a torch for CUDA {usable}"
        )
    return None


def parse_torch_architectures(output: str) -> list[str]:
    """Return the list that `PRINT_TORCH_ARCHITECTURES` has printed, among whatever torch warned of."""
    found = re.search(r"^architectures:(.*)", output, re.MULTILINE)
    return found[1].split() if found else []


def supports_gpu_architecture(built: Sequence[str], gpu: str) -> bool:
    """Whether a torch that was built for these architectures runs on a GPU of that one."""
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
