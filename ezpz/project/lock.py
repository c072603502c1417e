"""`ezpz.lock`: a project's packages at exact versions, resolved by uv around the vendor's torch."""

import contextlib
import hashlib
import os
import re
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write
from ezpz.common.text import read_text
from ezpz.images.recipe import Pin, Recipe, combined_sha256, load_recipe, parse_pins
from ezpz.project.code import PROJECT_FILE, is_excluded_from_inputs, package_source_files
from ezpz.project.config import Project, find_project
from ezpz.project.dependencies import requirement_name
from ezpz.store import sha256_of

LOCK_FORMAT = 3
CUDA_ARCHITECTURES_KEY = "cuda:architectures"
"""Among what the first build found: the GPUs that it compiled for."""
_BUILT = "\n# What the first build found:\n"


class StaleLockError(EzpzError):
    """Locking again mends it."""


class ProjectLock(NamedTuple):
    text: str
    """Without what the first build added, so that it is the same before and after."""
    built: dict[str, str]

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    @property
    def pins(self) -> dict[str, Pin]:
        return parse_pins(self.text)

    @property
    def required(self) -> list[str]:
        """The names of what the project itself requires, as its tool listed them."""
        return " ".join(re.findall(r"^# requires: (.*)", self.text, re.MULTILINE)).split()


def read_lock(project: Project) -> ProjectLock:
    if not project.lock.exists():
        raise StaleLockError(f"{project.root} has no ezpz.lock; run `ezpz lock`")
    text = (lock := _split(read_text(project.lock))).text
    header = dict(re.findall(r"^# (format|inputs): (\w+)", text, re.MULTILINE))
    if not header.get("format", "").isdecimal() or re.search(r"^(<{7}|-)", text, re.MULTILINE):
        raise EzpzError(f"{project.lock} is damaged; restore it, or run `ezpz lock`")
    if int(header["format"]) > LOCK_FORMAT:
        raise EzpzError(f"{project.lock} was written by a newer ezpz; upgrade this one")
    is_built_alike = re.findall(r"^# \[build.*", text, re.MULTILINE) == project.build.lock_lines()
    also = re.findall(r"^# also reads: (.+)", text, re.MULTILINE)
    if not is_built_alike or header.get("inputs") != project.identity(int(header["format"]), also):
        raise StaleLockError(f"{project.lock} is out of date with {PROJECT_FILE}; run `ezpz lock`")
    return lock


def _split(whole: str) -> ProjectLock:
    text, _, built = whole.partition(_BUILT)
    return ProjectLock(text, dict(re.findall(r"^# (\S+) (\S+)$", built, re.MULTILINE)))


def packages_to_compile(project: Project) -> set[str]:
    """Return the names of the packages whose wheels the project does not want."""
    return {*map(requirement_name, project.compile), *project.build.packages} - {""}


def explain_stale_image(name: str, metadata: Mapping[str, Any]) -> str | None:
    """Say why one of ezpz's images lacks the packages of the project here, if it does."""
    try:
        project = find_project()
    except EzpzError:
        return None  # `ezpz lock` says what is wrong with it.
    if not (built_for := metadata.get("project")):
        return f"{name} lacks the packages of {project.root / PROJECT_FILE}; `--image .` has them"
    if (built_for["name"], metadata["vendor"]) != (project.name, project.vendor):
        return None
    with contextlib.suppress(EzpzError):
        if read_lock(project).sha256 == metadata["lock_sha256"]:
            return None
    return f"{name} is older than {PROJECT_FILE} or its lock; `--image .` brings it up to date"


def locked_recipe(project: Project, lock: ProjectLock) -> Recipe:
    """The lock's torch stays, even when a later ezpz has another default."""
    return load_recipe(project.vendor, _torch_in(lock.text) or project.torch)


def _torch_in(text: str) -> str | None:
    match = re.search(r"^# torch: (\S+)", text, re.MULTILINE)
    return match[1] if match else None


def record_build_in_lock(project: Project, lock: ProjectLock, found: Mapping[str, str]) -> None:
    lines = "".join(f"# {name} {value}\n" for name, value in sorted(found.items()))
    with atomic_write(project.lock) as partial:
        partial.write_text(lock.text + _BUILT + lines, encoding="utf-8")


def hash_local_package(path: Path, root: Path) -> str:
    """Return the hash of a local package of the project at `root`."""
    if not path.exists():
        raise EzpzError(f"{path} does not exist; check its path in {PROJECT_FILE}")
    if path.is_file():
        return f"sha256:{sha256_of(path)}"
    names = package_source_files(path := Path(os.path.normpath(path)))
    if path in root.parents:  # The top of a workspace holds the project, and this very lock.
        skipped = {root, *filter(is_excluded_from_inputs, path.iterdir())}
        names = [
            name for name in names if skipped.isdisjoint((path / name, *(path / name).parents))
        ]
    parts = (os.fsencode(name) + b"\0" + (path / name).read_bytes() for name in names)
    return f"sha256:{combined_sha256(parts)}"


def local_package_path(project: Project, pin: Pin) -> Path | None:
    is_local = pin.url.startswith("file:")
    return project.root / urllib.parse.unquote(pin.url.removeprefix("file:")) if is_local else None
