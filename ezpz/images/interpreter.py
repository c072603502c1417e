"""Fetches a Python for an image whose base has another version."""

import os
import shutil

import uv

from ezpz.common.commands import find_program
from ezpz.common.errors import EzpzError
from ezpz.images.builder import Builder
from ezpz.images.commands import StepFailed

_IN_IMAGE = "/python"


def provide_python(builder: Builder, version: str) -> None:
    """Put it into the context, where the recipe's step `python` looks."""
    try:
        _from_uv(builder, version)
    except StepFailed:
        if not (micromamba := find_program("micromamba")):
            raise EzpzError(
                f"the base has no suitable Python {version}, and `uv python install` fetched none; "
                f"use the base python:{version}-slim-bookworm, set UV_PYTHON_INSTALL_MIRROR, or "
                "install micromamba, with which ezpz takes conda-forge's"
            ) from None
        _from_conda_forge(builder, micromamba, version)


def _machine() -> str:
    return os.uname().machine.replace("arm64", "aarch64")


def _from_uv(builder: Builder, version: str) -> None:
    folder, name = builder.folder / "pythons", f"cpython-{version}-linux-{_machine()}-gnu"
    builder.run(
        [uv.find_uv_bin(), "python", "install", "--no-bin", f"--install-dir={folder}", name]
    )
    (found,) = (one for one in folder.glob("cpython-*") if not one.is_symlink())
    # uv has written this folder's name into the settings for compiling extensions.
    for file in found.glob("lib/python*/_sysconfigdata*.py"):
        file.write_text(file.read_text().replace(str(found), _IN_IMAGE))
    shutil.move(found, builder.context / "python")


def _from_conda_forge(builder: Builder, micromamba: str, version: str) -> None:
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
