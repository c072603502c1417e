"""Reads `ezpz.lock`, and tells whether it, and the image built from it, are up to date.

The lock is a pip requirements file whose comments record, among other things, a hash of its inputs.
`ezpz.project.locking` makes a new one.
"""

import contextlib
import hashlib
import json
import os
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write
from ezpz.common.text import read_text
from ezpz.images import recipe
from ezpz.project import dependencies as deps
from ezpz.project.code import PROJECT_FILE, is_not_a_run_input, package_source_files
from ezpz.project.config import Project, find_project, read_uv_build_settings
from ezpz.project.old_locks import read_old_lock_inputs
from ezpz.store import sha256_of

LOCK_FORMAT = 3
CUDA_ARCHITECTURES_KEY = "cuda:architectures"  # In `ProjectLock.built`.
_BUILT_HEADING = "\n# What the first build found:\n"
_DEFAULT_ARCHITECTURES = "8.0;9.0+PTX"  # A100, H100, and code that newer GPUs compile as they load.


class StaleLockError(EzpzError):
    """ezpz.lock is missing or out of date, which `ezpz lock` would mend."""


class ProjectLock(NamedTuple):
    """The content of a project's ezpz.lock."""

    text: str  # Without `built`, so that it is the same before and after the first build.
    built: dict[str, str]  # What the first build recorded, such as system packages' versions.

    @classmethod
    def parse(cls, whole: str) -> "ProjectLock":
        """Parse an ezpz.lock into its pinned packages' text and the first image build's notes."""
        text, _, built = whole.partition(_BUILT_HEADING)
        return cls(text, dict(re.findall(r"^# (\S+) (\S+)$", built, re.MULTILINE)))

    def write(self, file: Path) -> None:
        """Write this ezpz.lock to a file, atomically."""
        built = "".join(f"# {name} {value}\n" for name, value in sorted(self.built.items()))
        whole = self.text + _BUILT_HEADING + built if built else self.text
        with atomic_write(file) as partial:
            partial.write_text(whole, encoding="utf-8")

    def header_value(self, key: str) -> str:
        """Return the value of ezpz.lock's comment `# KEY: VALUE`, or "" if there is none."""
        match = re.search(rf"^# {key}: (.*)", self.text, re.MULTILINE)
        return match[1].strip() if match else ""

    @property
    def sha256(self) -> str:
        """The SHA-256 of this ezpz.lock, which an image built from it keeps in its metadata."""
        return hashlib.sha256(self.text.encode()).hexdigest()

    @property
    def pins(self) -> recipe.Pins:
        """The packages that ezpz.lock pins, by name."""
        return recipe.parse_pins(self.text)


def read_lock(project: Project) -> ProjectLock:
    """Read a project's ezpz.lock. Raise `StaleLockError` if it is missing or out of date."""
    if not project.lock.exists():
        raise StaleLockError(f"{project.root} has no ezpz.lock; run `ezpz lock`")
    lock = ProjectLock.parse(read_text(project.lock))
    if not lock.header_value("format").isdecimal() or re.search(r"(?m)^(<{7}|-)", lock.text):
        raise EzpzError(f"{project.lock} is damaged; restore it, or run `ezpz lock`")
    lock_format = int(lock.header_value("format"))
    if lock_format > LOCK_FORMAT:
        raise EzpzError(f"{project.lock} was written by a newer ezpz; upgrade this one")
    has_same_builds = re.findall(r"(?m)^# \[build.*", lock.text) == project.build.lock_lines()
    backend_files = re.findall(r"(?m)^# also reads: (.+)", lock.text)
    inputs = hash_lock_inputs(project, lock_format, backend_files)
    if not has_same_builds or lock.header_value("inputs") != inputs:
        raise StaleLockError(f"{project.lock} is out of date with {PROJECT_FILE}; run `ezpz lock`")
    return lock


def hash_lock_inputs(project: Project, lock_format: int, backend_files: Sequence[str]) -> str:
    """Return a hash of all that ezpz.lock is resolved from, regardless of comments and order.

    `backend_files` are those that the build backend read requirements from. Users' locks hold this
    hash, so any change to it for an existing format would make them all stale.
    """
    listed, python, tool = project.listed, project.python_to_lock, project.tool
    packages, constraints, tool_lock = project.packages, listed.constraints, project.tool_lock
    sources: list[tuple[str, str]] = []
    if lock_format < 3 and tool:
        old = read_old_lock_inputs(project.root, listed.self_references, python)
        declared, more_constraints, sources, tool_lock = old
        packages, constraints = packages + declared, constraints + more_constraints
    inputs: list[Any] = [project.vendor, project.torch, sorted(packages), sorted(project.compile)]
    if lock_format > 1 or project.python:
        tool_lock_text = read_text(tool_lock) if tool_lock else None
        inputs += [python, sorted(constraints), sorted(sources), tool_lock_text]
    if lock_format > 2:
        inputs += [deps.format_index_lines(listed.indexes, project.root), listed.allows_prereleases]
        if tool:
            inputs.append([tool, deps.dependency_settings_json(project.root), project.extras])
            inputs.append(False if project.groups is None else sorted(project.groups))
        else:
            inputs += [None, None]
        files = [*listed.pylocks, *(project.root / name for name in backend_files)]
        inputs.append([read_text(file) if file.is_file() else None for file in files])
    return recipe.combined_sha256([json.dumps(inputs).encode()])


def recipe_for_locked_torch(project: Project, lock: ProjectLock) -> recipe.ImageRecipe:
    """Return a project's image recipe with the torch version in ezpz.lock, not ezpz's default."""
    return recipe.load_recipe(project.vendor, lock.header_value("torch") or project.torch)


def packages_to_compile(project: Project) -> set[str]:
    """Return the names of the packages that ezpz.toml wants built from source."""
    return {*map(deps.requirement_name, project.compile), *project.build.packages} - {""}


def choose_cuda_architectures(project: Project, lock: ProjectLock, env: Mapping[str, str]) -> str:
    """Return the CUDA architectures in ezpz.toml, ezpz.lock, TORCH_CUDA_ARCH_LIST or a default."""
    chosen = ";".join(project.cuda_architectures) or lock.built.get(CUDA_ARCHITECTURES_KEY)
    return chosen or _shell_architectures(env) or _DEFAULT_ARCHITECTURES


def cuda_arch_list_warning(project: Project, lock: ProjectLock, env: Mapping[str, str]) -> str:
    """Return a warning if the shell's TORCH_CUDA_ARCH_LIST is used or overruled, or else ""."""
    in_shell, in_lock = _shell_architectures(env), lock.built.get(CUDA_ARCHITECTURES_KEY)
    if project.cuda_architectures or in_shell in ("", in_lock):
        return ""
    source = "ezpz.lock, and not your" if in_lock else "your"
    return (
        f"compiling for the GPUs {in_lock or in_shell}, from {source} shell's "
        "TORCH_CUDA_ARCH_LIST; cuda_architectures in ezpz.toml chooses others"
    )


def _shell_architectures(env: Mapping[str, str]) -> str:
    return ";".join(env.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split())


def local_package_path(project: Project, pin: recipe.PinnedPackage) -> Path | None:
    """Return the file or folder that a locked package comes from, or None if it is not local."""
    is_local = pin.url.startswith("file:")
    return project.root / urllib.parse.unquote(pin.url.removeprefix("file:")) if is_local else None


def hash_local_package(path: Path, root: Path) -> str:
    """Return the hash of a wheel, archive or source folder that the project at `root` installs."""
    if not path.exists():
        raise EzpzError(f"{path} does not exist; check its path in {PROJECT_FILE}")
    if path.is_file():
        return f"sha256:{sha256_of(path)}"
    path = Path(os.path.normpath(path))
    files = {name: path / name for name in package_source_files(path)}
    if path in root.parents:  # The top of a workspace holds the project, and this very lock.
        skipped = {root, *filter(is_not_a_run_input, path.iterdir())}
        files = {k: file for k, file in files.items() if skipped.isdisjoint((file, *file.parents))}
    return f"sha256:{recipe.hash_texts_and_files((), files)}"


def verify_local_hashes(project: Project, lock: ProjectLock) -> None:
    """Raise `StaleLockError` if a local package has changed since it was locked."""
    for pin in lock.pins.values():
        if path := local_package_path(project, pin):
            digest = hash_local_package(path, project.root)
            if digest not in pin.hashes:
                raise StaleLockError(
                    f"{path} has the hash {digest[:19]}, not the lock's; "
                    "put the locked one back, or run `ezpz lock`"
                )


def hash_image_inputs(
    project: Project, lock: ProjectLock, env: Mapping[str, str], frozen: Mapping[Path, Path] | None
) -> str:
    """Return a hash of all that decides a project's image, except its base and container engine.

    `frozen` is the code that `ezpz image build --freeze` copies, by its paths in the image.
    """
    gpus = list(project.cuda_architectures)
    if project.vendor == "cuda" and (project.compile or project.build.packages):
        gpus = choose_cuda_architectures(project, lock, env).split(";")
    base = Path(project.base).name if project.base else None
    settings = [
        lock.text,
        json.dumps({"name": project.name, "is_frozen": frozen is not None}),
        json.dumps([project.python, project.nvcc, gpus, base, project.system]),
        deps.package_metadata_json(project.root),
        json.dumps(read_uv_build_settings(project.root, env)),
    ]
    return recipe.hash_texts_and_files(settings, {**(frozen or {}), **recipe.ezpz_package_files()})


def stale_image_warning(
    name: str, metadata: Mapping[str, Any], env: Mapping[str, str] = os.environ
) -> str | None:
    """Return a warning if one of ezpz's images lacks the packages of the current project."""
    try:
        project = find_project(env)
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
