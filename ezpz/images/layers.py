"""Builds the dependency layer: a base, system packages, Python, torch and the runtime's packages.

The layer is a squashfs file in the store's cache, and most builds only append to a copy of it.
"""

import contextlib
import os
import re
import shutil
import sys
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import uv

from ezpz.common.commands import find_program
from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write_shared
from ezpz.common.text import read_text
from ezpz.images.bases import BaseImage
from ezpz.images.builder import ImageBuilder
from ezpz.images.contents import read_system_packages
from ezpz.images.download import WheelDownloader
from ezpz.images.recipe import IMAGE_MACHINE, ImageRecipe, Pins, parse_pins
from ezpz.images.steps import BuildStepFailed

# zstd at level 3 is as small as gzip, packs 13 times faster, and imports torch sooner.
COMPRESSIONS = {"zstd": ("-comp", "zstd", "-Xcompression-level", "3"), "gzip": ("-comp", "gzip")}
_UNUSED_SECONDS = 30 * 24 * 3600
_APT_REMEDY = "check the packages' names, and this machine's route to their mirrors (http_proxy)"
_PYTHON_IN_IMAGE = "/python"


class LayerInfo(NamedTuple):
    """The versions of the software installed in a cached image layer: base system and torch."""

    pins: Pins
    system_packages: dict[str, str]
    cuda: str | None
    base_digest: str  # Empty unless the base came from a registry.
    python: str


def build_layer(builder: ImageBuilder, recipe: ImageRecipe, base: BaseImage, locks: Path) -> None:
    """Install system packages, Python and torch on a base image, to be cached as an image layer.

    If ezpz ships no hashes for this torch, the first build records them in the folder `locks`.
    """
    with builder.step(f"Fetching the base {base.identity[:60]}"):
        digest = builder.open_base_image(base.fetch(builder, builder.engine_name))
        (builder.context / "base-digest").write_text(digest)
    *system_steps, python_step = recipe.base_setup_steps
    with builder.step("Installing the compiler and system packages"):
        for arguments in system_steps:
            builder.run_step_as_root(arguments, _APT_REMEDY)
    if recipe.insists_on_python and builder.run_recipe_step(["base-python"])[-1] != recipe.python:
        with builder.step(f"Fetching Python {recipe.python}"):
            _provide_python(builder, recipe.python.removesuffix(".*"))
    with builder.step("Downloading packages"):
        builder.run_step_as_root(python_step)
        downloader = builder.wheel_downloader()
        _provide_uv(builder, downloader)
        name = f"{recipe.vendor}-{recipe.torch}-{downloader.python}-{os.uname().machine}.lock"
        known = recipe.torch_lock or (read_text(locks / name) if (locks / name).exists() else "")
        lock, torch_lock = downloader.fetch_layer(recipe, known, builder.context / "wheels")
        (builder.context / "ezpz.lock").write_text(lock)
    with builder.step("Installing packages"):
        builder.run_step_as_root(["packages"])
        shutil.rmtree(builder.context / "wheels")
    if not known:
        with atomic_write_shared(locks / name, top=locks.parent) as partial:
            partial.write_text(torch_lock)


def add_system_packages(builder: ImageBuilder, original: Path, packages: Sequence[str]) -> None:
    """Install more Debian packages in a copy of a cached image layer, which is packed later."""
    with builder.step(f"Installing {', '.join(packages)[:60]}"):
        builder.open_layer_copy(original)
        builder.run_step_as_root(["system", *packages], _APT_REMEDY)


def read_layer_info(builder: ImageBuilder) -> LayerInfo:
    """Read the versions of the software in the image layer that a build is running in."""
    builder.run_recipe_step(["facts"])
    context = builder.context
    cuda = re.search(r"(?m)^cuda\b.*= ['\"](.+)['\"]", read_text(context / "torch-version"))
    return LayerInfo(
        pins=parse_pins(read_text(context / "layer.lock")),
        system_packages=read_system_packages(context / "root"),
        cuda=cuda[1] if cuda else None,
        base_digest=read_text(context / "base-digest"),
        python=read_text(context / "python-version").split()[-1],
    )


def remove_unused_layers(folder: Path) -> None:
    """Delete the cached image layers that no build has used for a month, to save disk quota."""
    for layer in folder.iterdir():
        with contextlib.suppress(OSError):  # Another build was quicker, or another user owns it.
            if time.time() - layer.stat().st_mtime > _UNUSED_SECONDS:
                layer.unlink()


def squashfs_flags(compression: str) -> list[str]:
    """Return the options of mksquashfs for packing an image with zstd or gzip."""
    flags = ["-all-root", "-no-xattrs", "-root-mode", "755", "-no-progress"]
    return [*COMPRESSIONS[compression], *flags]


def pack_layer(builder: ImageBuilder, compression: str, layer: Path) -> None:
    """Compress the file system of the image being built into the cached squashfs file `layer`."""
    with builder.step("Compressing"):
        squashfs = builder.pack_squashfs(squashfs_flags(compression), layer)
        with atomic_write_shared(layer, top=layer.parent) as partial:
            shutil.move(squashfs, partial)


def _provide_uv(builder: ImageBuilder, downloader: WheelDownloader) -> None:
    """Put a uv for Linux into the context, where the recipe looks for it."""
    if sys.platform == "linux":
        shutil.copy(uv.find_uv_bin(), builder.context / "uv")
    else:
        downloader.fetch(builder.folder / "uv", "uv")
        with zipfile.ZipFile(next((builder.folder / "uv").iterdir())) as wheel:
            (name,) = (name for name in wheel.namelist() if name.endswith("/scripts/uv"))
            (builder.context / "uv").write_bytes(wheel.read(name))
        (builder.context / "uv").chmod(0o755)


def _provide_python(builder: ImageBuilder, version: str) -> None:
    """Put a Python into the context, where the recipe looks for it: uv's, or else conda-forge's."""
    folder, name = builder.folder / "pythons", f"cpython-{version}-linux-{IMAGE_MACHINE}-gnu"
    argv = [uv.find_uv_bin(), "python", "install", "--no-bin", f"--install-dir={folder}", name]
    try:
        builder.run(argv)
    except BuildStepFailed:
        return _provide_conda_python(builder, version)
    (found,) = (one for one in folder.glob("cpython-*") if not one.is_symlink())
    # uv has written this folder's name into the settings for compiling extensions.
    for file in found.glob("lib/python*/_sysconfigdata*.py"):
        file.write_text(read_text(file).replace(str(found), _PYTHON_IN_IMAGE))
    shutil.move(found, builder.context / "python")


def _provide_conda_python(builder: ImageBuilder, version: str) -> None:
    if not (micromamba := find_program("micromamba")):
        raise EzpzError(
            f"the base has no suitable Python {version}, and `uv python install` fetched none; "
            f"use the base python:{version}-slim-bookworm, set UV_PYTHON_INSTALL_MIRROR, or "
            "install micromamba, with which ezpz takes conda-forge's"
        )
    target = builder.context / "python"
    platform = "linux-64" if IMAGE_MACHINE == "x86_64" else f"linux-{IMAGE_MACHINE}"
    argv = [micromamba, "create", "--yes", "--always-copy", "--no-pyc", f"--platform={platform}"]
    argv += [f"--root-prefix={builder.folder}/mamba", f"--prefix={target}"]
    argv += [f"--relocate-prefix={_PYTHON_IN_IMAGE}"]
    argv += ["--override-channels", "--channel=conda-forge"]
    remedy = f"check the route to conda-forge, or use the base python:{version}-slim"
    builder.run([*argv, f"python={version}"], remedy)
    shutil.rmtree(target / "conda-meta")  # It names this machine's folders and mirrors.
