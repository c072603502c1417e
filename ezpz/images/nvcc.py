"""The CUDA compiler that matches an image's torch, from NVIDIA's wheels."""

import os
import re
from pathlib import Path

from ezpz.common.errors import EzpzError
from ezpz.images.builder import Builder
from ezpz.images.lock import GPUS_KEY, Lock
from ezpz.images.project.reading import Project
from ezpz.images.wheels import ONLY_WHEELS, Downloader

# A100 and H100, and code that newer GPUs compile as they load it.
_ARCHITECTURES = "8.0;9.0+PTX"
_WHEELS = ("nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-nvvm", "nvidia-cuda-cccl")


def architectures(project: Project, lock: Lock) -> str:
    """Return the GPUs to compile for. The shell has a say only until the lock records them."""
    chosen = ";".join(project.cuda_architectures) or lock.built.get(GPUS_KEY)
    return chosen or _shells_architectures() or _ARCHITECTURES


def _shells_architectures() -> str:
    return ";".join(os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split())


def about_shells_architectures(project: Project, lock: Lock) -> str | None:
    """Say what becomes of the shell's TORCH_CUDA_ARCH_LIST, unless that is plain."""
    shells, recorded = _shells_architectures(), lock.built.get(GPUS_KEY)
    if project.cuda_architectures or shells in ("", recorded):
        return None
    source = "ezpz.lock, and not your" if recorded else "your"
    return (
        f"compiling for the GPUs {recorded or shells}, from {source} shell's TORCH_CUDA_ARCH_LIST; "
        "cuda_architectures in ezpz.toml chooses others"
    )


def has_cuda_code(source: Path) -> bool:
    return any(source.rglob("*.cu"))


def provide_nvcc(builder: Builder, downloader: Downloader, cuda: str) -> None:
    """Make `cuda` in the context a CUDA_HOME, unless the base has the right compiler."""
    if (builder.context / "cuda").exists():
        return
    release = ".".join(cuda.split(".")[:2])
    bases = re.search(r"release (\d+)\.", " ".join(builder.run_recipe(["base-nvcc"])))
    if bases and bases[1] == cuda.partition(".")[0]:
        return
    if int(cuda.partition(".")[0]) < 13:
        raise EzpzError(
            f"this needs nvcc {release}, and NVIDIA's wheels have it only from CUDA 13 on; "
            f'set base = "nvidia/cuda:{release}.0-devel-ubuntu22.04" and python in ezpz.toml'
        )
    wanted = [f"{name}=={release}.*" for name in _WHEELS]
    downloader.fetch(builder.context / "nvcc-wheels", ONLY_WHEELS, "--no-deps", *wanted, "ninja")
    builder.run_recipe(["nvcc"])
