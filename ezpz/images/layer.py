"""The dependency layer: a base, the system's packages, torch and the runtime's packages."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ezpz.cluster.gpus import PRINT_ARCHITECTURES, read_architectures
from ezpz.common.files import shared_write
from ezpz.images.bases import Base
from ezpz.images.builder import Builder
from ezpz.images.contents import read_system_packages
from ezpz.images.interpreter import provide_python
from ezpz.images.pins import Pin, read_pins
from ezpz.images.recipe import Recipe

# zstd at level 3 is as small as gzip, packs 13 times faster, and imports torch sooner.
COMPRESSIONS = {"zstd": ("-comp", "zstd", "-Xcompression-level", "3"), "gzip": ("-comp", "gzip")}
_UNUSED_SECONDS = 30 * 24 * 3600
_APT_REMEDY = "check the packages' names, and this machine's route to their mirrors (http_proxy)"


class Facts(NamedTuple):
    pins: dict[str, Pin]
    system_packages: dict[str, str]
    cuda: str | None
    base_digest: str
    """Of a base that came from a registry."""
    python: str


def build_layer(
    builder: Builder, recipe: Recipe, base: Base, compression: str, locks: Path, layer: Path
) -> None:
    """`locks` keeps the torch locks that first builds completed."""
    with builder.step(f"Fetching the base {base.identity[:60]}"):
        digest = builder.open_base(base.fetch(builder, builder.engine_name))
        (builder.context / "base-digest").write_text(digest)
    with builder.step("Installing the compiler and system packages"):
        *for_system, for_python = recipe.first_steps
        for arguments in for_system:
            builder.change(arguments, _APT_REMEDY)
    if recipe.insists_on_python and builder.run_recipe(["base-python"])[-1] != recipe.python:
        with builder.step(f"Fetching Python {recipe.python}"):
            provide_python(builder, recipe.python.removesuffix(".*"))
    with builder.step("Downloading packages"):
        builder.change(for_python)
        builder.provide_uv(downloader := builder.downloader())
        name = f"{recipe.vendor}-{recipe.torch}-{downloader.python}-{os.uname().machine}.lock"
        completed = locks / name
        known = recipe.torch_lock or (completed.read_text() if completed.exists() else "")
        whole, torchs = downloader.fetch_layer(recipe, known, builder.context / "wheels")
        (builder.context / "ezpz.lock").write_text(whole)
    with builder.step("Installing packages"):
        builder.change(["packages"])
        shutil.rmtree(builder.context / "wheels")
    _compress(builder, compression, layer)
    if not known:
        with shared_write(completed, top=locks.parent) as partial:
            partial.write_text(torchs)


def extend_layer(
    builder: Builder, original: Path, packages: Sequence[str], compression: str, layer: Path
) -> None:
    """Add system packages to a copy, which spares installing torch again."""
    with builder.step(f"Installing {', '.join(packages)[:60]}"):
        builder.open_copy(original)
        builder.change(["system", *packages], _APT_REMEDY)
    _compress(builder, compression, layer)


def squashfs_flags(compression: str) -> list[str]:
    return [
        *COMPRESSIONS[compression],
        "-all-root",
        "-no-xattrs",
        "-root-mode",
        "755",
        "-no-progress",
    ]


def _compress(builder: Builder, compression: str, layer: Path) -> None:
    with builder.step("Compressing"):
        squashfs = builder.compress(squashfs_flags(compression), layer)
        with shared_write(layer, top=layer.parent) as partial:
            shutil.move(squashfs, partial)


def forget_unused(layers: Path) -> None:
    """Free the home quota of the layers that no build has used for a month."""
    for other in layers.iterdir():
        with contextlib.suppress(OSError):  # Another build got there first, or another user.
            if time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                other.unlink()


def read_torchs_architectures(builder: Builder) -> list[str]:
    """Return the generations of NVIDIA's or AMD's GPUs for which the layer's torch has code."""
    return read_architectures("\n".join(builder.run_recipe(["run", "-c", PRINT_ARCHITECTURES])))


def read_facts(builder: Builder) -> Facts:
    builder.run_recipe(["facts"])
    cuda = re.search(
        r"^cuda\b.*= ['\"](.+)['\"]", (builder.context / "torch-version").read_text(), re.MULTILINE
    )
    pins = read_pins((builder.context / "layer.lock").read_text())
    base = (builder.context / "base-digest").read_text()
    python = (builder.context / "python-version").read_text().split()[-1]
    system = read_system_packages(builder.context / "root")
    return Facts(pins, system, cuda and cuda[1], base, python)
