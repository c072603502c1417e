"""Locks the packages that are to be built from source, without running their code on the host.

To learn an sdist's dependencies, uv would run its setup.py, which often imports torch. So uv is
told them, from the metadata in the sdist.
"""

import contextlib
import dataclasses
import difflib
import os
import re
import urllib.parse
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write, work_folder
from ezpz.common.text import read_text
from ezpz.images import package_sources
from ezpz.images.download import download_source_archives
from ezpz.images.package_sources import PackageMetadata
from ezpz.images.recipe import (
    URL_CREDENTIALS,
    Pin,
    format_pins,
    load_recipe,
    normalize_package_name,
    parse_pins,
    pinned_package_name,
)
from ezpz.images.steps import StepRunner, no_progress
from ezpz.project.code import PROJECT_FILE
from ezpz.project.config import BuildTable, Project
from ezpz.project.dependencies import (
    format_index_lines,
    is_path_requirement,
    parse_requirement,
    pip_index_options,
    requirement_name,
)
from ezpz.project.lock import (
    _BUILT,
    CUDA_ARCHITECTURES_KEY,
    LOCK_FORMAT,
    ProjectLock,
    _split,
    _torch_in,
    hash_local_package,
    locked_recipe,
    packages_to_compile,
    read_lock,
    record_build_in_lock,
)
from ezpz.store import sha256_of

if TYPE_CHECKING:
    from ezpz.project.tools import ProjectRequirements
    from ezpz.project.uv import UvResolver


def read_remote_sdist(
    name: str, pin: Pin, indexes: Sequence[str] = ()
) -> tuple[PackageMetadata, str]:
    """Download a pin's source archive, and return its metadata and its hash."""
    with work_folder("locks") as folder:
        commands = StepRunner(folder, no_progress)
        with commands.step(f"Downloading the source of {name}"):
            archive = download_source_archives(commands, {name: pin}, [name], indexes)[name]
            source = package_sources.unpack_source_archive(
                commands, archive, folder / "source", pin.url
            )
        return package_sources.read_source_metadata(source), f"sha256:{sha256_of(archive)}"


def resolve_without_building(
    resolve: Callable[[dict[str, Any]], dict[str, Pin]],
    from_index: Collection[str],
    pinned: Collection[str],
    indexes: Callable[[], Sequence[str]] = tuple,
) -> dict[str, Pin]:
    """Call `resolve` with settings for uv, until they describe every version that it chooses.

    `from_index` are the packages to take as sdists. `pinned` have a source of their own, and are
    only resolved because something else requires them. `indexes` gives pip's options for those
    of the project's own that the last resolution used.
    """
    # An entry with no version stands for all that have none of their own.
    entries: list[dict[str, Any]] = [{"name": name} for name in sorted({*from_index, *pinned})]
    hashes: dict[str, str] = {}
    while True:
        settings = {"dependency-metadata": entries, "pip": {"no-binary": sorted(from_index)}}
        pins = resolve(settings if entries else {})
        chosen = {name: pins[name] for name in from_index if name in pins and not pins[name].url}
        new = {name: pin for name, pin in chosen.items() if pin.requirement not in hashes}
        if not new:
            # uv has no hash for a file that it never opened, unless the index gave one.
            return pins | {
                name: pin._replace(hashes=pin.hashes or (hashes[pin.requirement],))
                for name, pin in chosen.items()
            }
        for name, pin in new.items():
            metadata, hashes[pin.requirement] = read_remote_sdist(name, pin, indexes())
            entry = {"name": name, "version": pin.version, "requires-dist": metadata.requires}
            entry |= {"provides-extras": metadata.extras}
            entries.append(
                entry | ({"requires-python": metadata.python} if metadata.python else {})
            )


# MERGED from ezpz.images.lock

_HEADER = "# Made by `ezpz lock`; commit it.\n# format: {format}\n# inputs: {inputs}\n"
_PINNED_GIT = re.compile(r"git\+.+@[0-9a-f]{40}(#.*)?")


def lock_project_for_cpu(project: Project, folder: Path) -> Project:
    """Return the project as for the CPU, locked to the same versions. That lock is in `folder`."""
    lock = read_lock(project)
    if project.vendor == "cpu":
        return project
    twin = dataclasses.replace(
        project,
        vendor="cpu",
        torch=locked_recipe(project, lock).torch.partition("+")[0],
        compile=(),
        build=BuildTable(),
        nvcc=False,
        lock_elsewhere=folder / f"{lock.sha256}.lock",
    )
    if not twin.lock.exists():
        write_lock(twin, preferred=lock.pins)
    return twin


def write_lock(
    project: Project,
    upgrade: bool = False,
    preferred: Mapping[str, Pin] | None = None,
    first_torch: Callable[[str], str | None] = lambda _: None,
    say: Callable[[str], None] = lambda _: None,
) -> bool:
    """Return whether the lock changed. Versions stay as they were, unless they must move.

    `first_torch` chooses a vendor's torch, if neither the project nor its lock names one.
    `say` is told where the lock differs from what the project's files ask for.
    """
    # A launch reads locks, and needs none of these.
    from ezpz.project.resolve import report_lock_changes
    from ezpz.project.tools import collect_requirements
    from ezpz.project.torch_version import TORCH_COMPANIONS, choose_torch_version
    from ezpz.project.uv import UvResolver, UvRunner

    old = ""
    with contextlib.suppress(EzpzError):  # A lock that is missing or is no text is made anew.
        old = read_text(project.lock)
    with work_folder("locks") as folder:
        installs = collect_requirements(project, uv := UvRunner(folder))
        for note in installs.notes:
            say(note)
        torch, about_torch = choose_torch_version(project, installs, old, uv, first_torch, say)
        resolver = UvResolver(load_recipe(project.vendor, torch), project.python_to_lock, uv)
        kept = {} if upgrade else preferred or parse_pins(old)
        pins, indexes = _resolve(project, installs, resolver, kept, bool(preferred), say)
    _check_build_tables(project, pins)
    if _torch_in(old) not in (None, torch):
        say(f"ezpz.lock moves torch {_torch_in(old)} to {torch}")
    report_lock_changes(parse_pins(old), pins, say)
    exact = {
        *installs.pinned,
        *(requirement_name(line) for line in installs.packages if "==" in line),
    }
    for name in sorted(pins.keys() & {*TORCH_COMPANIONS} - exact - parse_pins(old).keys()):
        say(f"{name} is {pins[name].version}, the one for torch {torch}")
    also = list(map(str, installs.files_read))
    text = _HEADER.format(format=LOCK_FORMAT, inputs=project.identity(LOCK_FORMAT, also))
    text += "".join(f"# also reads: {name}\n" for name in also)
    text += f"# requires: {' '.join(installs.imported)}\n" if installs.imported else ""
    text += f"# torch: {torch}\n{about_torch}# python: {project.python_to_lock}\n{indexes}"
    text += "".join(f"{line}\n" for line in project.build.lock_lines()) + format_pins(pins)
    if text == old.partition(_BUILT)[0]:
        return False
    with atomic_write(project.lock) as partial:
        partial.write_text(text, encoding="utf-8")
    if project.vendor == "cuda" and (gpus := _split(old).built.get(CUDA_ARCHITECTURES_KEY)):
        record_build_in_lock(project, ProjectLock(text, {}), {CUDA_ARCHITECTURES_KEY: gpus})
    return True


def _resolve(
    project: Project,
    installs: "ProjectRequirements",
    resolver: "UvResolver",
    kept: Mapping[str, Pin],
    keeps_commits: bool,
    say: Callable[[str], None],
) -> tuple[dict[str, Pin], str]:
    """Return the pins, and the lock's lines for the project's own indexes."""

    from ezpz.project.resolve import ProjectResolver
    from ezpz.project.torch_version import use_vendor_builds

    unresolved = {}
    wanted = list(installs.packages)
    for line in project.compile:
        # Asking these for their dependencies would run their setup.py, which needs torch.
        if is_path_requirement(line) or "git+" in line:
            pin = _pin_source(project, line)
            unresolved[pinned_package_name(pin.requirement)] = pin
        elif archive := _remote_archive(line):
            metadata, digest = read_remote_sdist(requirement_name(line), archive)
            pin = _portable(project, requirement_name(line), archive._replace(hashes=(digest,)))
            unresolved[requirement_name(line)] = pin
            wanted += metadata.requires
        else:
            wanted.append(line)
    # A requirements file may list them too.
    wanted = [
        line for line in wanted if line not in project.compile or not is_path_requirement(line)
    ]
    wanted = [line for line in wanted if requirement_name(line) not in unresolved]
    notes: list[str] = []
    indexes = ""

    def resolve(settings: dict[str, Any]) -> dict[str, Pin]:
        nonlocal indexes
        notes.clear()  # Only the last round counts.
        wishes = ProjectResolver(project, installs, resolver, notes.append, unresolved.keys())
        found = wishes.resolve(wanted, kept, settings, keeps_commits)
        indexes = format_index_lines(wishes.indexes, project.root)
        return found

    from_source = packages_to_compile(project) | unresolved.keys()
    found = resolve_without_building(
        resolve,
        from_source - unresolved.keys(),
        unresolved,
        lambda: pip_index_options(indexes, project.root),
    )
    for note in notes:
        say(note)
    pins = {name: _portable(project, name, pin) for name, pin in found.items()} | unresolved
    use_vendor_builds(pins, from_source, resolver.recipe, resolver, say)
    return pins, indexes


def _check_build_tables(project: Project, pins: Mapping[str, Pin]) -> None:
    """Refuse the settings of a package that would never be built."""
    for name in sorted(project.build.packages.keys() - set(map(requirement_name, project.compile))):
        if name not in pins:
            near = difflib.get_close_matches(name, pins, 1)
            remedy = f"did you mean {near[0]}?" if near else "add it to packages"
            raise EzpzError(
                f"{PROJECT_FILE} has [build.{name}], and no such package is locked; {remedy}"
            )
        if _is_wheel(pins[name].url):
            raise EzpzError(
                f"{PROJECT_FILE} has [build.{name}], and that package is a finished wheel; name its source"
            )


def _is_wheel(url: str) -> bool:
    return urllib.parse.urlsplit(url).path.endswith(".whl")


def _remote_archive(line: str) -> Pin | None:
    """Return the pin for a line of `compile` such as NAME @ https://host/source.tar.gz."""
    requirement = parse_requirement(line)
    url = requirement and requirement.url
    if url and url.startswith(("https:", "http:")) and not _is_wheel(url):
        stated = re.findall(r"[#&]sha256=(\w+)", url)
        return Pin(f"{requirement_name(line)} @ {url}", tuple(f"sha256:{one}" for one in stated))
    return None


def _portable(project: Project, name: str, pin: Pin) -> Pin:
    """Return it without this machine's paths and the user's credentials."""
    if pin.url.startswith("file://"):
        return _relative(project, name, Path(urllib.parse.unquote(pin.url.removeprefix("file://"))))
    return pin._replace(requirement=URL_CREDENTIALS.sub("", pin.requirement))


def _relative(project: Project, name: str, path: Path) -> Pin:
    url = urllib.parse.quote(os.path.relpath(path, project.root))
    return Pin(f"{name} @ file:{url}", (hash_local_package(path, project.root),))


def _pin_source(project: Project, line: str) -> Pin:
    if is_path_requirement(line):
        path = Path(os.path.normpath(project.root / line))
        return _relative(project, normalize_package_name(re.sub(r"[^\w.-]", "_", path.name)), path)
    name, _, url = (part.strip() for part in line.partition("@"))
    if not (requirement_name(line) and _PINNED_GIT.fullmatch(url)):
        raise EzpzError(
            f"{requirement_name(line) or 'a git package'} under compile has no whole commit; "
            "write NAME @ git+URL@COMMIT"
        )
    return Pin(f"{normalize_package_name(name)} @ {URL_CREDENTIALS.sub('', url)}")
