"""Makes `ezpz.lock`: a project's packages at exact versions, resolved around the vendor's torch.

To learn the dependencies of a package under `compile`, uv would run its setup.py, which often
imports torch. So uv is told them instead, from the metadata in the source archive.
"""

import contextlib
import dataclasses
import difflib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from ezpz.common.errors import EzpzError
from ezpz.common.files import work_folder
from ezpz.common.text import read_text
from ezpz.images import recipe
from ezpz.images.package_sources import PackageMetadata, read_source_metadata, unpack_source_archive
from ezpz.images.recipe import PinnedPackage, Pins, normalize_package_name, without_credentials
from ezpz.images.source_archives import download_source_archives
from ezpz.images.steps import StepRunner, hide_build_progress
from ezpz.project import dependencies as deps, lock as locks
from ezpz.project.config import BuildTable, Project
from ezpz.project.dependencies import is_path_requirement, requirement_name
from ezpz.project.lock import CUDA_ARCHITECTURES_KEY, LOCK_FORMAT, ProjectLock
from ezpz.project.resolve import ProjectResolver
from ezpz.project.tools import ProjectRequirements, collect_requirements
from ezpz.project.torch_version import TORCH_COMPANIONS, choose_torch_version, match_pins_to_torch
from ezpz.project.uv import UvResolver, UvRunner
from ezpz.store import sha256_of

_Say = Callable[[str], None]


def write_lock(
    project: Project,
    env: Mapping[str, str],
    upgrade: bool = False,
    preferred: Pins | None = None,
    site_torch: Callable[[str], str | None] = lambda _: None,
    say: _Say = lambda _: None,
) -> bool:
    """Resolve a project's packages into its ezpz.lock, and return whether that file changed.

    Versions stay as in `preferred` or the old lock, unless they must move. `site_torch` gives the
    torch that this cluster needs for a GPU vendor. `say` is told of departures from the project.
    """
    old = ProjectLock("", {})
    with contextlib.suppress(EzpzError):  # A lock that is missing or is no text is made anew.
        old = ProjectLock.parse(read_text(project.lock))
    with work_folder("locks") as folder:
        uv = UvRunner(folder, env)
        required = collect_requirements(project, uv)
        for note in required.notes:
            say(note)
        torch, torch_line = choose_torch_version(required, old, site_torch, say)
        resolver = UvResolver(recipe.load_recipe(project.vendor, torch), project.python_to_lock, uv)
        kept = {} if upgrade else preferred or old.pins
        pins, index_lines = _resolve(required, resolver, kept, bool(preferred), say)
    _check_build_tables(project, pins)
    if old.header_value("torch") not in ("", torch):
        say(f"ezpz.lock moves torch {old.header_value('torch')} to {torch}")
    _report_changes(old.pins, pins, say)
    exact = {*required.locked, *(requirement_name(one) for one in required.packages if "==" in one)}
    for name in sorted(pins.keys() & {*TORCH_COMPANIONS} - exact - old.pins.keys()):
        say(f"{name} is {pins[name].version}, the one for torch {torch}")

    backend_files = list(map(str, required.files_read))
    text = f"# Made by `ezpz lock`; commit it.\n# format: {LOCK_FORMAT}\n"
    text += f"# inputs: {locks.hash_lock_inputs(project, LOCK_FORMAT, backend_files)}\n"
    text += "".join(f"# also reads: {name}\n" for name in backend_files)
    text += f"# requires: {' '.join(required.imported)}\n" if required.imported else ""
    text += f"# torch: {torch}\n{torch_line}# python: {project.python_to_lock}\n{index_lines}"
    text += "".join(f"{line}\n" for line in project.build.lock_lines()) + recipe.format_pins(pins)
    if text == old.text:
        return False
    gpus = old.built.get(CUDA_ARCHITECTURES_KEY) if project.vendor == "cuda" else None
    ProjectLock(text, {CUDA_ARCHITECTURES_KEY: gpus} if gpus else {}).write(project.lock)
    return True


def lock_project_for_cpu(project: Project, folder: Path, env: Mapping[str, str]) -> Project:
    """Return a GPU project's CPU variant, with the same versions in a new ezpz.lock in `folder`."""
    lock = locks.read_lock(project)
    if project.vendor == "cpu":
        return project
    variant = dataclasses.replace(
        project,
        vendor="cpu",
        torch=locks.recipe_for_locked_torch(project, lock).torch.partition("+")[0],
        compile=(),
        build=BuildTable(),
        nvcc=False,
        lock_override=folder / f"{lock.sha256}.lock",
    )
    if not variant.lock.exists():
        write_lock(variant, env, preferred=lock.pins)
    return variant


def _resolve(
    required: ProjectRequirements, resolver: UvResolver, kept: Pins, keeps_commits: bool, say: _Say
) -> tuple[Pins, str]:
    """Return the pins, and the lock's lines for the project's own indexes."""
    project, env = required.project, resolver.uv.env
    wanted, own_sources = _pin_own_sources(required)
    sdists = sorted(locks.packages_to_compile(project) - own_sources.keys())
    # An entry with no version stands for every version that has no entry of its own.
    metadata: list[dict[str, Any]] = [{"name": name} for name in sorted({*sdists, *own_sources})]
    settings = {"dependency-metadata": metadata, "pip": {"no-binary": sdists}} if metadata else {}
    hashes: dict[str, str] = {}
    while True:  # Until uv has been told the dependencies of every sdist that it chooses.
        attempt = ProjectResolver(required, resolver, own_sources)
        pins = attempt.resolve(wanted, kept, settings, keeps_commits)
        index_lines = deps.format_index_lines(attempt.indexes, project.root)
        chosen = {name: pins[name] for name in sdists if name in pins and not pins[name].url}
        unread = {name: pin for name, pin in chosen.items() if pin.requirement not in hashes}
        if not unread:
            break
        indexes = deps.pip_index_options(index_lines, project.root)
        for name, pin in unread.items():
            found, hashes[pin.requirement] = _read_sdist(name, pin, env, indexes)
            entry = {"name": name, "version": pin.version, "requires-dist": found.requires}
            entry["provides-extras"] = found.extras
            metadata.append(entry | ({"requires-python": found.python} if found.python else {}))
    for name, pin in chosen.items():  # uv never opened the file, and the index may give no hash.
        pins[name] = pin._replace(hashes=pin.hashes or (hashes[pin.requirement],))
    for note in attempt.notes:
        say(note)
    for name, pin in pins.items():  # A lock holds no paths of this machine, and no credentials.
        pins[name] = pin._replace(requirement=without_credentials(pin.requirement))
        if pin.url.startswith("file://"):
            pins[name] = _pin_local(project, name, Path(unquote(pin.url.removeprefix("file://"))))
    pins |= own_sources
    match_pins_to_torch(pins, {*sdists, *own_sources}, resolver, say)
    return pins, index_lines


def _pin_own_sources(required: ProjectRequirements) -> tuple[list[str], Pins]:
    """Return what is left for uv to resolve, and pins for the paths and URLs under `compile`."""
    project, env = required.project, required.uv.env
    wanted, pins = list(required.packages), {}
    for line in project.compile:
        name, url = requirement_name(line), line.partition("@")[2].strip()
        requirement = deps.parse_requirement(line)
        archive = (requirement.url or "") if requirement else ""
        if is_path_requirement(line):
            path = Path(os.path.normpath(project.root / line))
            name = normalize_package_name(re.sub(r"[^\w.-]", "_", path.name))
            pins[recipe.pinned_package_name(name)] = _pin_local(project, name, path)
        elif "git+" in line:
            if not (name and re.fullmatch(r"git\+.+@[0-9a-f]{40}(#.*)?", url)):
                cause = f"{name or 'a git package'} under compile has no whole commit"
                raise EzpzError(f"{cause}; write NAME @ git+URL@COMMIT")
            pins[name] = PinnedPackage(f"{name} @ {without_credentials(url)}")
        elif archive.startswith(("https:", "http:")) and not _is_wheel(archive):
            stated = tuple(f"sha256:{one}" for one in re.findall(r"[#&]sha256=(\w+)", archive))
            found, digest = _read_sdist(name, PinnedPackage(f"{name} @ {archive}", stated), env)
            pins[name] = PinnedPackage(f"{name} @ {without_credentials(archive)}", (digest,))
            wanted += found.requires
        else:
            wanted.append(line)
    # A requirements file may list them too.
    paths = set(filter(is_path_requirement, project.compile))
    return [one for one in wanted if one not in paths and requirement_name(one) not in pins], pins


def _read_sdist(
    name: str, pin: PinnedPackage, env: Mapping[str, str], indexes: Sequence[str] = ()
) -> tuple[PackageMetadata, str]:
    """Download a source archive, and return its metadata and its hash."""
    with work_folder("locks") as folder:
        runner = StepRunner(folder, hide_build_progress, env)
        with runner.step(f"Downloading the source of {name}"):
            archive = download_source_archives(runner, {name: pin}, [name], indexes)[name]
            source = unpack_source_archive(runner, archive, folder / "source", pin.url)
        return read_source_metadata(source), f"sha256:{sha256_of(archive)}"


def _is_wheel(url: str) -> bool:
    return urlsplit(url).path.endswith(".whl")


def _pin_local(project: Project, name: str, path: Path) -> PinnedPackage:
    url = quote(os.path.relpath(path, project.root))
    return PinnedPackage(f"{name} @ file:{url}", (locks.hash_local_package(path, project.root),))


def _check_build_tables(project: Project, pins: Pins) -> None:
    """Refuse build settings for a package that would never be built."""
    for name in sorted(project.build.packages.keys() - set(map(requirement_name, project.compile))):
        cause = f"ezpz.toml has [build.{name}]"
        if name not in pins:
            near = difflib.get_close_matches(name, pins, 1)
            remedy = f"did you mean {near[0]}?" if near else "add it to packages"
            raise EzpzError(f"{cause}, and no such package is locked; {remedy}")
        if _is_wheel(pins[name].url):
            raise EzpzError(f"{cause}, and that package is a finished wheel; name its source")


def _report_changes(old: Pins, new: Pins, say: _Say) -> None:
    moved = [
        f"{name} {pin.version or pin.url} to {new[name].version or new[name].url}"
        for name, pin in sorted(old.items())
        if name in new and pin.requirement != new[name].requirement
    ]
    if moved:
        say(f"ezpz.lock moves {', '.join(moved)}")
    if dropped := sorted(old.keys() - new.keys() - {""}):
        say(f"ezpz.lock no longer has {', '.join(dropped)}")
