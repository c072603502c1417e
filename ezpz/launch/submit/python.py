"""The Python of a job that has no image: the environment that was meant at submission."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from shlex import quote
from typing import Any
from urllib.parse import unquote

from ezpz.common.errors import EzpzError
from ezpz.common.output import list_briefly
from ezpz.common.text import get_nested, read_json
from ezpz.images.checkout import import_roots

_EZPZS_ROOT = Path(__file__).resolve().parents[3]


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


def import_folders(prefix: Path | None, words: Sequence[str], has_image: bool) -> list[Path]:
    """Return the user's own folders on PYTHONPATH, and those of editable installs in `prefix`.

    `words` may set PYTHONPATH too, as `-x` does.
    """
    inherits = not has_image or "PYTHONPATH" in words
    paths = [os.environ.get("PYTHONPATH", "")] if inherits else []
    paths += [word.partition("=")[2] for word in words if word.startswith("PYTHONPATH=")]
    folders = [Path(entry) for path in paths for entry in path.split(":") if entry]
    for file in prefix.glob("lib/python*/site-packages/*/direct_url.json") if prefix else ():
        with contextlib.suppress(EzpzError, KeyError):
            if get_nested(origin := read_json(file), "dir_info", "editable"):
                folders += import_roots(Path(unquote(origin["url"].removeprefix("file://"))))
    # A site's software does not change, and ezpz's own code is no part of the run.
    own = (folder.resolve() for folder in folders if os.access(folder, os.W_OK))
    return [one for one in own if "site-packages" not in one.parts and one != _EZPZS_ROOT]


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
        f"{then['prefix']} no longer has {list_briefly(gone)}, as it had at the submission; only an "
        "image keeps packages as they were."
    )
