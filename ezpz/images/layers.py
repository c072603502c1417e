"""Fetches a Python for an image whose base has another version."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import uv

from ezpz.cluster.gpus import PRINT_TORCH_ARCHITECTURES, parse_torch_architectures
from ezpz.common.commands import find_program
from ezpz.common.errors import EzpzError
from ezpz.common.files import shared_write
from ezpz.images.bases import BaseImage
from ezpz.images.builder import ImageBuilder
from ezpz.images.contents import read_system_packages
from ezpz.images.recipe import Pin, Recipe, parse_pins
from ezpz.images.steps import BuildStepFailed

# MERGED ezpz.images.layer
# The dependency layer: a base, the system's packages, torch and the runtime's packages.

# zstd at level 3 is as small as gzip, packs 13 times faster, and imports torch sooner.
COMPRESSIONS = {"zstd": ("-comp", "zstd", "-Xcompression-level", "3"), "gzip": ("-comp", "gzip")}
_UNUSED_SECONDS = 30 * 24 * 3600
_APT_REMEDY = "check the packages' names, and this machine's route to their mirrors (http_proxy)"


class LayerInfo(NamedTuple):
    pins: dict[str, Pin]
    system_packages: dict[str, str]
    cuda: str | None
    base_digest: str
    """Of a base that came from a registry."""
    python: str


def build_dependency_layer(
    builder: ImageBuilder,
    recipe: Recipe,
    base: BaseImage,
    compression: str,
    locks: Path,
    layer: Path,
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


def add_system_packages(
    builder: ImageBuilder, original: Path, packages: Sequence[str], compression: str, layer: Path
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


def _compress(builder: ImageBuilder, compression: str, layer: Path) -> None:
    with builder.step("Compressing"):
        squashfs = builder.compress(squashfs_flags(compression), layer)
        with shared_write(layer, top=layer.parent) as partial:
            shutil.move(squashfs, partial)


def remove_unused_layers(layers: Path) -> None:
    """Free the home quota of the layers that no build has used for a month."""
    for other in layers.iterdir():
        with contextlib.suppress(OSError):  # Another build got there first, or another user.
            if time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                other.unlink()


def read_torch_gpu_architectures(builder: ImageBuilder) -> list[str]:
    """Return the generations of NVIDIA's or AMD's GPUs for which the layer's torch has code."""
    return parse_torch_architectures(
        "\n".join(builder.run_recipe(["run", "-c", PRINT_TORCH_ARCHITECTURES]))
    )


def read_layer_info(builder: ImageBuilder) -> LayerInfo:
    builder.run_recipe(["facts"])
    cuda = re.search(
        r"^cuda\b.*= ['\"](.+)['\"]", (builder.context / "torch-version").read_text(), re.MULTILINE
    )
    pins = parse_pins((builder.context / "layer.lock").read_text())
    base = (builder.context / "base-digest").read_text()
    python = (builder.context / "python-version").read_text().split()[-1]
    system = read_system_packages(builder.context / "root")
    return LayerInfo(pins, system, cuda and cuda[1], base, python)


# MERGED ezpz.images.interpreter
# Fetches a Python for an image whose base has another version.

_IN_IMAGE = "/python"


def provide_python(builder: ImageBuilder, version: str) -> None:
    """Put it into the context, where the recipe's step `python` looks."""
    try:
        _from_uv(builder, version)
    except BuildStepFailed:
        if not (micromamba := find_program("micromamba")):
            raise EzpzError(
                f"the base has no suitable Python {version}, and `uv python install` fetched none; "
                f"use the base python:{version}-slim-bookworm, set UV_PYTHON_INSTALL_MIRROR, or "
                "install micromamba, with which ezpz takes conda-forge's"
            ) from None
        _from_conda_forge(builder, micromamba, version)


def _machine() -> str:
    return os.uname().machine.replace("arm64", "aarch64")


def _from_uv(builder: ImageBuilder, version: str) -> None:
    folder, name = builder.folder / "pythons", f"cpython-{version}-linux-{_machine()}-gnu"
    builder.run(
        [uv.find_uv_bin(), "python", "install", "--no-bin", f"--install-dir={folder}", name]
    )
    (found,) = (one for one in folder.glob("cpython-*") if not one.is_symlink())
    # uv has written this folder's name into the settings for compiling extensions.
    for file in found.glob("lib/python*/_sysconfigdata*.py"):
        file.write_text(file.read_text().replace(str(found), _IN_IMAGE))
    shutil.move(found, builder.context / "python")


def _from_conda_forge(builder: ImageBuilder, micromamba: str, version: str) -> None:
    target = builder.context / "python"
    platform = "linux-64" if _machine() == "x86_64" else f"linux-{_machine()}"
    argv = [
        *(micromamba, "create", "--yes", "--always-copy", "--no-pyc", f"--platform={platform}"),
        *(f"--root-prefix={builder.folder}/mamba", f"--prefix={target}"),
        *(f"--relocate-prefix={_IN_IMAGE}", "--override-channels", "--channel=conda-forge"),
        f"python={version}",
    ]
    builder.run(argv, f"check the route to conda-forge, or use the base python:{version}-slim")
    shutil.rmtree(target / "conda-meta")  # It names this machine's folders and mirrors.
