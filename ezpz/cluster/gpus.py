"""Finds this machine's GPUs from the kernel's files, without torch or a vendor's tool."""

import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

VENDOR_NAMES = {"cuda": "NVIDIA", "rocm": "AMD", "xpu": "Intel"}

# From NVIDIA's "CUDA Compatibility": a driver runs every release of its CUDA major version.
_OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}
_DEVICE_FILES = {"rocm": ("dev/kfd", "dev/dri/renderD*"), "xpu": ("dev/dri/renderD*",)}
_INTEL_PCI_VENDOR = "0x8086"
_INTEL_INTEGRATED_SLOT = "0000:00:02.0"


@dataclass(frozen=True)
class Gpus:
    vendor: str | None = None
    """cuda, rocm or xpu."""
    count: int = 0
    masked: bool = False
    driver: str | None = None


def _count_nvidia(root: Path, _: Mapping[str, str]) -> int:
    return sum(1 for _ in root.glob("dev/nvidia[0-9]*"))


def _count_amd(root: Path, _: Mapping[str, str]) -> int:
    nodes = root.glob("sys/class/kfd/kfd/topology/nodes/*/gpu_id")
    return sum(_read(node) not in ("", "0") for node in nodes)


def shows_whole_cards(env: Mapping[str, str]) -> bool:
    return env.get("ZE_FLAT_DEVICE_HIERARCHY", "").upper() == "COMPOSITE"


def _count_intel(root: Path, env: Mapping[str, str]) -> int:
    def tiles(card: Path) -> int:
        return max(1, len(list(card.glob("tile[0-9]*"))), len(list(card.glob("drm/card*/gt/gt*"))))

    return sum(
        1 if shows_whole_cards(env) else tiles(device)
        for device in root.glob("sys/class/drm/renderD*/device")
        if _read(device / "vendor") == _INTEL_PCI_VENDOR
        and device.resolve().name != _INTEL_INTEGRATED_SLOT
    )


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # A job's cgroup denies the GPUs of other jobs.
        return ""


_VENDORS: dict[str, tuple[Callable[[Path, Mapping[str, str]], int], tuple[str, ...]]] = {
    "cuda": (_count_nvidia, ("CUDA_VISIBLE_DEVICES",)),
    "rocm": (_count_amd, ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")),
    "xpu": (_count_intel, ("ZE_AFFINITY_MASK",)),
}


def detect_gpus(env: Mapping[str, str], root: Path = Path("/"), wanted: str | None = None) -> Gpus:
    for vendor, (count_devices, masks) in _VENDORS.items():
        if wanted in (None, vendor) and (count := count_devices(root, env)):
            driver = nvidia_driver(root) if vendor == "cuda" else None
            # HIP's mask picks among the devices that ROCR's leaves.
            sizes = [_count_mask(env[name]) for name in masks if name in env]
            return Gpus(vendor, min(sizes, default=count), bool(sizes), driver)
    return Gpus()


def device_files(vendor: str | None, root: Path = Path("/")) -> list[Path]:
    """Return the files that a process must be allowed to open. NVIDIA's are open to all."""
    return sorted(
        file for pattern in _DEVICE_FILES.get(vendor or "", ()) for file in root.glob(pattern)
    )


def misfit(vendor: str | None, cuda: str | None, gpus: Gpus) -> str | None:
    """Say why a torch built for `vendor`, with that CUDA version, cannot use these GPUs."""
    if not (gpus.count and gpus.vendor and vendor in VENDOR_NAMES):
        return None
    if vendor != gpus.vendor:
        return (
            f"is built for {VENDOR_NAMES[vendor]} GPUs and the nodes have "
            f"{VENDOR_NAMES[gpus.vendor]}'s; use ezpz:{gpus.vendor}, or --gpu none for the CPU"
        )
    needs = re.match(r"\d+", cuda or "")
    if needs and gpus.driver and (usable := newest_cuda(gpus.driver)) < int(needs[0]):
        oldest = [driver for major, driver in _OLDEST_DRIVERS.items() if major <= int(needs[0])]
        if usable < max(_OLDEST_DRIVERS):  # Of a later CUDA, nothing is known.
            return (
                f"has CUDA {cuda}, which needs driver {max(oldest)} or newer, and the nodes have "
                f"{gpus.driver}; use an image with a torch for CUDA {usable}"
            )
    return None


def newest_cuda(driver: str) -> int:
    """Return the major version."""
    number = int(driver.partition(".")[0])
    return max((major for major, least in _OLDEST_DRIVERS.items() if least <= number), default=10)


def nvidia_driver(root: Path = Path("/")) -> str | None:
    return _read(root / "sys/module/nvidia/version") or None


def _count_mask(mask: str) -> int:
    # Drivers stop at the first entry that names no device, such as -1.
    names_device = re.compile(r"\s*([0-9.]+|(GPU|MIG)-\S+)\s*").fullmatch
    return len(list(itertools.takewhile(names_device, mask.split(","))))
