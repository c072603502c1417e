"""The Python of a job that has no image: the environment that was meant at submission."""

import os
import sys
from pathlib import Path
from shlex import quote
from typing import Any

from ezpz.printable import some_of


def active_environment() -> Path | None:
    """Of a virtual environment and a conda one, it is the one that comes first on PATH."""
    prefixes = [Path(os.environ[k]) for k in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(k)]
    folders = list(map(Path, os.environ.get("PATH", "").split(":")))
    usable = [prefix for prefix in prefixes if (prefix / "bin/python3").exists()]
    on_path = sorted((folders.index(p / "bin"), p) for p in usable if p / "bin" in folders)
    return on_path[0][1] if on_path else next(iter(usable), None)


def default_environment() -> Path | None:
    """Return the one that `ezpz_setup_python` would activate here."""
    prefixes = (Path.cwd() / ".venv", Path.cwd() / "venv", Path(sys.prefix))
    return next((prefix for prefix in prefixes if (prefix / "bin/activate").is_file()), None)


def activation(prefix: Path) -> str:
    """Return the lines that put an active environment first again, after a login shell's profile.

    Its variables, and what conda's own scripts have set, come with the job.
    """
    python = quote(str(prefix / "bin/python3"))
    complaint = quote(f"ezpz: error: {prefix}, which the run was submitted in, has no Python")
    return (
        f"[ -x {python} ] || {{ echo {complaint} >&2; exit 1; }}\n"
        f'export PATH={quote(str(prefix / "bin"))}:"$PATH"'
    )


def describe(prefix: Path) -> dict[str, Any]:
    return {"prefix": str(prefix), "packages": _packages(prefix)}


def _packages(prefix: Path) -> list[str]:
    found = prefix.glob("lib/python*/site-packages/*.dist-info")
    return sorted({folder.stem for folder in found})


def changes(then: dict[str, Any] | None) -> str | None:
    """Return a warning if packages have gone from the environment, of which there is no copy."""
    if not (then and (gone := sorted({*then["packages"]} - {*_packages(Path(then["prefix"]))}))):
        return None
    return (
        f"{then['prefix']} no longer has {some_of(gone)}, as it had at the submission; only an "
        "image keeps packages as they were."
    )
