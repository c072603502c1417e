"""`ezpz.lock`: a project's packages at exact versions, resolved by uv around the vendor's torch."""

import contextlib
import dataclasses
import difflib
import hashlib
import os
import re
import urllib.parse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write, work_folder
from ezpz.common.text import read_text
from ezpz.images.build_settings import BuildTable
from ezpz.images.checkout import FILE
from ezpz.images.indexes import pip_options, write_indexes
from ezpz.images.pins import URL_USER, Pin, canonical, name_of, read_pins, write_pins
from ezpz.images.project.code import is_no_input, source_files
from ezpz.images.project.needs import is_path, name_in, parse
from ezpz.images.project.reading import Project, find_project
from ezpz.images.recipe import Recipe, digest_of, load_recipe
from ezpz.images.store import sha256_of

if TYPE_CHECKING:
    from ezpz.images.project.installs import Installs
    from ezpz.images.resolver import Resolver

LOCK_FORMAT = 3
GPUS_KEY = "cuda:architectures"
"""Among what the first build found: the GPUs that it compiled for."""

_HEADER = "# Made by `ezpz lock`; commit it.\n# format: {format}\n# inputs: {inputs}\n"
_BUILT = "\n# What the first build found:\n"
_PINNED_GIT = re.compile(r"git\+.+@[0-9a-f]{40}(#.*)?")


class StaleLock(EzpzError):
    """Locking again mends it."""


class Lock(NamedTuple):
    text: str
    """Without what the first build added, so that it is the same before and after."""
    built: dict[str, str]

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    @property
    def pins(self) -> dict[str, Pin]:
        return read_pins(self.text)

    @property
    def required(self) -> list[str]:
        """The names of what the project itself requires, as its tool listed them."""
        return " ".join(re.findall(r"^# requires: (.*)", self.text, re.MULTILINE)).split()


def read_lock(project: Project) -> Lock:
    if not project.lock.exists():
        raise StaleLock(f"{project.root} has no ezpz.lock; run `ezpz lock`")
    text = (lock := _split(read_text(project.lock))).text
    header = dict(re.findall(r"^# (format|inputs): (\w+)", text, re.MULTILINE))
    if not header.get("format", "").isdecimal() or re.search(r"^(<{7}|-)", text, re.MULTILINE):
        raise EzpzError(f"{project.lock} is damaged; restore it, or run `ezpz lock`")
    if int(header["format"]) > LOCK_FORMAT:
        raise EzpzError(f"{project.lock} was written by a newer ezpz; upgrade this one")
    is_built_alike = re.findall(r"^# \[build.*", text, re.MULTILINE) == project.build.lock_lines()
    also = re.findall(r"^# also reads: (.+)", text, re.MULTILINE)
    if not is_built_alike or header.get("inputs") != project.identity(int(header["format"]), also):
        raise StaleLock(f"{project.lock} is out of date with {FILE}; run `ezpz lock`")
    return lock


def _split(whole: str) -> Lock:
    text, _, built = whole.partition(_BUILT)
    return Lock(text, dict(re.findall(r"^# (\S+) (\S+)$", built, re.MULTILINE)))


def built_from_source(project: Project) -> set[str]:
    """Return the names of the packages whose wheels the project does not want."""
    return {*map(name_in, project.compile), *project.build.packages} - {""}


def why_stale(name: str, metadata: Mapping[str, Any]) -> str | None:
    """Say why one of ezpz's images lacks the packages of the project here, if it does."""
    try:
        project = find_project()
    except EzpzError:
        return None  # `ezpz lock` says what is wrong with it.
    if not (built_for := metadata.get("project")):
        return f"{name} lacks the packages of {project.root / FILE}; `--image .` has them"
    if (built_for["name"], metadata["vendor"]) != (project.name, project.vendor):
        return None
    with contextlib.suppress(EzpzError):
        if read_lock(project).sha256 == metadata["lock_sha256"]:
            return None
    return f"{name} is older than {FILE} or its lock; `--image .` brings it up to date"


def locked_recipe(project: Project, lock: Lock) -> Recipe:
    """The lock's torch stays, even when a later ezpz has another default."""
    return load_recipe(project.vendor, _torch_in(lock.text) or project.torch)


def _torch_in(text: str) -> str | None:
    match = re.search(r"^# torch: (\S+)", text, re.MULTILINE)
    return match[1] if match else None


def record_build(project: Project, lock: Lock, found: Mapping[str, str]) -> None:
    lines = "".join(f"# {name} {value}\n" for name, value in sorted(found.items()))
    with atomic_write(project.lock) as partial:
        partial.write_text(lock.text + _BUILT + lines, encoding="utf-8")


def hash_of(path: Path, root: Path) -> str:
    """Return the hash of a local package of the project at `root`."""
    if not path.exists():
        raise EzpzError(f"{path} does not exist; check its path in {FILE}")
    if path.is_file():
        return f"sha256:{sha256_of(path)}"
    names = source_files(path := Path(os.path.normpath(path)))
    if path in root.parents:  # The top of a workspace holds the project, and this very lock.
        skipped = {root, *filter(is_no_input, path.iterdir())}
        names = [
            name for name in names if skipped.isdisjoint((path / name, *(path / name).parents))
        ]
    parts = (os.fsencode(name) + b"\0" + (path / name).read_bytes() for name in names)
    return f"sha256:{digest_of(parts)}"


def local_path(project: Project, pin: Pin) -> Path | None:
    is_local = pin.url.startswith("file:")
    return project.root / urllib.parse.unquote(pin.url.removeprefix("file:")) if is_local else None


def cpu_twin(project: Project, folder: Path) -> Project:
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
        make_lock(twin, preferred=lock.pins)
    return twin


def make_lock(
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
    from ezpz.images.project.installs import ask_tool
    from ezpz.images.resolver import Resolver
    from ezpz.images.torch_choice import choose_torch
    from ezpz.images.torch_family import COMPANIONS
    from ezpz.images.uv_process import Uv
    from ezpz.images.wishes import say_changes

    old = ""
    with contextlib.suppress(EzpzError):  # A lock that is missing or is no text is made anew.
        old = read_text(project.lock)
    with work_folder("locks") as folder:
        installs = ask_tool(project, uv := Uv(folder))
        for note in installs.notes:
            say(note)
        torch, about_torch = choose_torch(project, installs, old, uv, first_torch, say)
        resolver = Resolver(load_recipe(project.vendor, torch), project.python_to_lock, uv)
        kept = {} if upgrade else preferred or read_pins(old)
        pins, indexes = _resolve(project, installs, resolver, kept, bool(preferred), say)
    _check_build_tables(project, pins)
    if _torch_in(old) not in (None, torch):
        say(f"ezpz.lock moves torch {_torch_in(old)} to {torch}")
    say_changes(read_pins(old), pins, say)
    exact = {*installs.pinned, *(name_in(line) for line in installs.packages if "==" in line)}
    for name in sorted(pins.keys() & {*COMPANIONS} - exact - read_pins(old).keys()):
        say(f"{name} is {pins[name].version}, the one for torch {torch}")
    also = list(map(str, installs.files_read))
    text = _HEADER.format(format=LOCK_FORMAT, inputs=project.identity(LOCK_FORMAT, also))
    text += "".join(f"# also reads: {name}\n" for name in also)
    text += f"# requires: {' '.join(installs.imported)}\n" if installs.imported else ""
    text += f"# torch: {torch}\n{about_torch}# python: {project.python_to_lock}\n{indexes}"
    text += "".join(f"{line}\n" for line in project.build.lock_lines()) + write_pins(pins)
    if text == old.partition(_BUILT)[0]:
        return False
    with atomic_write(project.lock) as partial:
        partial.write_text(text, encoding="utf-8")
    if project.vendor == "cuda" and (gpus := _split(old).built.get(GPUS_KEY)):
        record_build(project, Lock(text, {}), {GPUS_KEY: gpus})
    return True


def _resolve(
    project: Project,
    installs: "Installs",
    resolver: "Resolver",
    kept: Mapping[str, Pin],
    keeps_commits: bool,
    say: Callable[[str], None],
) -> tuple[dict[str, Pin], str]:
    """Return the pins, and the lock's lines for the project's own indexes."""
    from ezpz.images.source_locking import read_archive, resolve_without_building
    from ezpz.images.torch_family import take_vendors_builds
    from ezpz.images.wishes import Wishes

    unresolved = {}
    wanted = list(installs.packages)
    for line in project.compile:
        # Asking these for their dependencies would run their setup.py, which needs torch.
        if is_path(line) or "git+" in line:
            pin = _pin_source(project, line)
            unresolved[name_of(pin.requirement)] = pin
        elif archive := _remote_archive(line):
            metadata, digest = read_archive(name_in(line), archive)
            pin = _portable(project, name_in(line), archive._replace(hashes=(digest,)))
            unresolved[name_in(line)] = pin
            wanted += metadata.requires
        else:
            wanted.append(line)
    # A requirements file may list them too.
    wanted = [line for line in wanted if line not in project.compile or not is_path(line)]
    wanted = [line for line in wanted if name_in(line) not in unresolved]
    notes: list[str] = []
    indexes = ""

    def resolve(settings: dict[str, Any]) -> dict[str, Pin]:
        nonlocal indexes
        notes.clear()  # Only the last round counts.
        wishes = Wishes(project, installs, resolver, notes.append, unresolved.keys())
        found = wishes.resolve(wanted, kept, settings, keeps_commits)
        indexes = write_indexes(wishes.indexes, project.root)
        return found

    from_source = built_from_source(project) | unresolved.keys()
    found = resolve_without_building(
        resolve,
        from_source - unresolved.keys(),
        unresolved,
        lambda: pip_options(indexes, project.root),
    )
    for note in notes:
        say(note)
    pins = {name: _portable(project, name, pin) for name, pin in found.items()} | unresolved
    take_vendors_builds(pins, from_source, resolver.recipe, resolver, say)
    return pins, indexes


def _check_build_tables(project: Project, pins: Mapping[str, Pin]) -> None:
    """Refuse the settings of a package that would never be built."""
    for name in sorted(project.build.packages.keys() - set(map(name_in, project.compile))):
        if name not in pins:
            near = difflib.get_close_matches(name, pins, 1)
            remedy = f"did you mean {near[0]}?" if near else "add it to packages"
            raise EzpzError(f"{FILE} has [build.{name}], and no such package is locked; {remedy}")
        if _is_wheel(pins[name].url):
            raise EzpzError(
                f"{FILE} has [build.{name}], and that package is a finished wheel; name its source"
            )


def _is_wheel(url: str) -> bool:
    return urllib.parse.urlsplit(url).path.endswith(".whl")


def _remote_archive(line: str) -> Pin | None:
    """Return the pin for a line of `compile` such as NAME @ https://host/source.tar.gz."""
    requirement = parse(line)
    url = requirement and requirement.url
    if url and url.startswith(("https:", "http:")) and not _is_wheel(url):
        stated = re.findall(r"[#&]sha256=(\w+)", url)
        return Pin(f"{name_in(line)} @ {url}", tuple(f"sha256:{one}" for one in stated))
    return None


def _portable(project: Project, name: str, pin: Pin) -> Pin:
    """Return it without this machine's paths and the user's credentials."""
    if pin.url.startswith("file://"):
        return _relative(project, name, Path(urllib.parse.unquote(pin.url.removeprefix("file://"))))
    return pin._replace(requirement=URL_USER.sub("", pin.requirement))


def _relative(project: Project, name: str, path: Path) -> Pin:
    url = urllib.parse.quote(os.path.relpath(path, project.root))
    return Pin(f"{name} @ file:{url}", (hash_of(path, project.root),))


def _pin_source(project: Project, line: str) -> Pin:
    if is_path(line):
        path = Path(os.path.normpath(project.root / line))
        return _relative(project, canonical(re.sub(r"[^\w.-]", "_", path.name)), path)
    name, _, url = (part.strip() for part in line.partition("@"))
    if not (name_in(line) and _PINNED_GIT.fullmatch(url)):
        raise EzpzError(
            f"{name_in(line) or 'a git package'} under compile has no whole commit; "
            "write NAME @ git+URL@COMMIT"
        )
    return Pin(f"{canonical(name)} @ {URL_USER.sub('', url)}")
