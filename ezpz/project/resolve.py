"""Resolves a project's packages beside the image's own, and says which of its pins had to move."""

import dataclasses
import os
import re
import urllib.parse
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ezpz.common.errors import EzpzError
from ezpz.common.output import list_briefly
from ezpz.images.recipe import URL_CREDENTIALS, Pin, normalize_package_name
from ezpz.project import torch_version
from ezpz.project.code import PROJECT_FILE
from ezpz.project.config import Project
from ezpz.project.dependencies import (
    PackageIndex,
    is_path_requirement,
    is_pypi_url,
    is_pytorch_index,
    is_same_index,
    marker_applies,
    parse_requirement,
    read_package_name,
    requirement_name,
)
from ezpz.project.tool_locks import ToolLockEntry
from ezpz.project.tools import ProjectRequirements
from ezpz.project.torch_version import (
    BUNDLED_WITH_TORCH,
    TORCH_COMPANIONS,
    public_version,
    without_build_suffix,
)
from ezpz.project.uv import (
    TORCH_REQUIREMENTS,
    ResolutionFailed,
    ResolutionRules,
    ResolvedPackages,
    UvResolver,
)

_TORCH_NEEDS = {requirement_name(line): Requirement(line).specifier for line in TORCH_REQUIREMENTS}
_THE_ORIGINAL = re.compile(r"git\+\S+/ezpz(\.git)?/?([@#]\S*)?")
_ANY_VERSION = "9999"
"""Stands for the project's own, where only a build would tell it."""


class ProjectResolver:
    """One resolution. The project's pins are constraints, and preferences where they conflict."""

    def __init__(
        self,
        project: Project,
        installs: ProjectRequirements,
        resolver: UvResolver,
        say: Callable[[str], None],
        compiled: Collection[str] = (),
    ) -> None:
        """`compiled` are the packages for which ezpz.toml gives a source of their own."""
        self._project, self._installs, self._resolver, self._say = project, installs, resolver, say
        self._compiled = compiled
        self._python, self._torch = project.python_to_lock, resolver.recipe.torch
        self._in_image = {"torch", "ezpz", installs.name} - {""}
        self._near_torch: dict[str, SpecifierSet] = {}
        """What gives way first: torch's companions and libraries, and what is too old for it."""
        self._locked: dict[str, SpecifierSet] = {}
        self._left_to_torch: set[str] = set()
        self.indexes: list[PackageIndex] = []
        """After `resolve`: the project's own that its packages come from."""

    def resolve(
        self,
        lines: Sequence[str],
        preferred: Mapping[str, Pin],
        settings: Mapping[str, Any] | None = None,
        keeps_commits: bool = False,
    ) -> dict[str, Pin]:
        """`settings` are further ones for uv. `keeps_commits` holds git packages at `preferred`."""
        installs = self._installs
        self._refuse_another_pythons(lines)
        for name, one in installs.pinned.items():
            self._sort_pin(name, one)
        rules = self._rules(settings or {})
        chosen = installs.pinned
        preferred = {**preferred, **_as_pins(chosen)}
        if installs.uv_project and not installs.is_exported:
            without = sorted({*self._in_image, *TORCH_COMPANIONS, *self._compiled})
            chosen = installs.uv_project.resolve(self._resolver, preferred, without, settings or {})
            for name, pin in _as_pins(chosen).items():
                if pin.requirement != preferred.get(name, Pin("")).requirement:
                    preferred[name] = pin
        if installs.uv_project or installs.is_exported:
            lines = self._as_the_tool_has_them(lines, chosen)
        places = self._places(lines, chosen)
        if keeps_commits:
            places |= {k: pin.url for k, pin in preferred.items() if pin.url.startswith("git+")}
        wanted = [line for line in (self._sort(one, places) for one in lines) if line]
        self._add_places(rules, places)
        self._add_indexes(rules, wanted, chosen, preferred)
        self._keep_lists_closed(rules, wanted)

        # What only ezpz.toml or the runtime asks for keeps the plain image's version.
        added = {*map(requirement_name, self._project.own_packages)}
        own = [
            line
            for line in wanted
            if not requirement_name(line) or requirement_name(line) not in added
        ]
        is_open = any(requirement_name(line) not in preferred for line in own)
        newest = self._resolver.newest(own, rules, preferred) if is_open else {}
        found, conflicts = self._resolve_with_pins(wanted, rules, newest | preferred)
        for name in sorted(newest.keys() & found.pins.keys() - preferred.keys()):
            is_pinned = name in self._near_torch or name in self._locked
            if not is_pinned and (version := found.pins[name].version) != newest[name].version:
                self._say(
                    f"{name} is {version}, not the newest {newest[name].version}: "
                    "ezpz's own packages, or other pins, need that"
                )
        found.pins.pop(installs.name, None)
        self._check_origins(found, rules)
        self._check_own_packages(found.pins)
        self._say_what_moved(found.pins, conflicts)
        origins = found.origins.values()
        self.indexes = [
            index
            for index in (*rules.indexes, *rules.ties.values())
            if any(is_same_index(index.url, origin) for origin in origins)
        ]
        return found.pins

    def _refuse_another_pythons(self, lines: Sequence[str]) -> None:
        """As in a list that was exported for one Python, with a condition on each line."""
        found = [one for one in map(parse_requirement, lines) if one]
        kept = {one.name for one in found if marker_applies(one.marker, self._python)}
        others = {one.name for one in found if "python_" in str(one.marker)} - kept
        if len(others) > max(len(kept), 3):
            raise EzpzError(
                f"{len(others)} of the {len(others | kept)} packages are not for Python "
                f"{self._python}; set python in {PROJECT_FILE}, or make the list again for this one"
            )

    def _sort_pin(self, name: str, one: ToolLockEntry) -> None:
        if one.place or name in self._in_image or name in self._resolver.vendors:
            return
        versions = SpecifierSet(f"=={public_version(one.version)}")
        if _gives_way(name, versions) or BUNDLED_WITH_TORCH.fullmatch(name):
            self._near_torch[name] = versions
        else:
            self._locked[name] = SpecifierSet(f"=={one.version}")

    def _rules(self, more: Mapping[str, Any]) -> ResolutionRules:
        installs, resolver = self._installs, self._resolver
        constraints = [
            *torch_version.COMPANION_MINIMUMS,
            *filter(None, map(self._sort, installs.constraints)),
        ]
        overrides = []
        for line in installs.overrides:
            name = requirement_name(line) if isinstance(line, str) else ""
            one = parse_requirement(line) if name else None
            if one and name == "torch":
                is_met = without_build_suffix(one.specifier).contains(
                    public_version(self._torch), True
                )
                if one.specifier and is_met and marker_applies(one.marker, self._python):
                    overrides.append(resolver.torch_stub)
            elif name in (*TORCH_COMPANIONS, "ezpz") or BUNDLED_WITH_TORCH.fullmatch(name):
                constraints += filter(None, [self._sort(line)])
            else:
                overrides.append(line)
        if installs.name not in ("", "torch", "ezpz"):
            # Its code is imported live, so whatever requires it must not get a public namesake.
            stub = resolver.stub(installs.name, _valid(installs.version), ())
            constraints.append(stub)
        needed = {"torch", "ezpz", *map(requirement_name, self._project.own_packages)}
        # Whatever has no wheel would be built to learn what it requires, which the lock tells.
        described = {str(one.get("name")) for one in more.get("dependency-metadata", ())}
        unbuilt = [
            {"name": name, "version": one.version}
            for name, one in installs.pinned.items()
            if installs.is_exported and not (one.has_wheels or one.place or name in described)
        ]
        own = installs.settings.get("dependency-metadata", ())
        settings = {
            **installs.settings,
            **more,
            "dependency-metadata": [*own, *more.get("dependency-metadata", ()), *unbuilt],
            "override-dependencies": overrides,
            "exclude-dependencies": [
                one for one in installs.excludes if normalize_package_name(str(one)) not in needed
            ],
        }
        return ResolutionRules(
            constraints, settings, without_sources=sorted({*self._in_image, *TORCH_COMPANIONS})
        )

    def _as_the_tool_has_them(
        self, lines: Sequence[str], chosen: Mapping[str, ToolLockEntry]
    ) -> list[str]:
        """Drop what it does not install, as a workspace's member with no code, and add the rest."""
        installs = self._installs
        only_declared = {*installs.declared} - {*self._project.packages, *self._project.compile}
        known = {"", *chosen, *TORCH_COMPANIONS}
        kept = [one for one in lines if one not in only_declared or requirement_name(one) in known]
        names = [name for name, one in chosen.items() if installs.is_exported or one.place]
        return kept + [
            name
            for name in names
            if name not in self._compiled and not BUNDLED_WITH_TORCH.fullmatch(name)
        ]

    def _places(self, lines: Sequence[str], chosen: Mapping[str, ToolLockEntry]) -> dict[str, str]:
        """Return the URL of each package that the project's tool takes from no index."""
        own = self._project.root.as_uri()
        places = {
            name: one.place
            for name, one in chosen.items()
            if one.place and one.place != own and name not in (*self._in_image, *self._compiled)
        }
        for line in lines:
            one, name = parse_requirement(line), requirement_name(line)
            if one and one.url and name in places and marker_applies(one.marker, self._python):
                is_uvs = self._installs.uv_project and line in self._installs.declared
                if not is_uvs and not _is_locked_from(one.url, chosen[name]):
                    self._say(
                        f"{name} comes from {URL_CREDENTIALS.sub('', one.url)}, not as it was locked"
                    )
                    del places[name]
        return places

    def _add_places(self, rules: ResolutionRules, places: Mapping[str, str]) -> None:
        lines = [f"{name} @ {place}" for name, place in places.items()]
        rules.without_sources += places
        if self._installs.uv_project:  # Its other members have no code, or are not asked for.
            unused = sorted(self._installs.uv_project.members - places.keys() - self._in_image)
            if named := {*unused} & {*map(requirement_name, self._project.packages)} - {
                *self._compiled
            }:
                raise EzpzError(
                    f"{min(named)} is a member of this workspace, and PyPI's may be a stranger's; "
                    "list it by its path, or add it with `uv add`"
                )
            rules.without_sources += unused
            unused = [name for name in unused if not self._is_listed_by_path(name)]
            rules.settings["exclude-dependencies"] += unused
        if self._installs.is_exported:
            # Another package may name the branch of a locked commit.
            rules.settings["override-dependencies"] += lines
        else:
            rules.constraints += lines

    def _is_listed_by_path(self, member: str) -> bool:
        paths = filter(is_path_requirement, (*self._project.packages, *self._project.compile))
        return any(
            read_package_name(self._project.root / path.partition("[")[0]) == member
            for path in paths
        )

    def _sort(self, line: str, places: Mapping[str, str] | None = None) -> str | None:
        """Return what the resolver gets for a requirement, and note the pins that may give way."""
        if _THE_ORIGINAL.fullmatch(line):
            return None
        egg = re.search(r"[#&]egg=([\w.-]+)", line)
        if not (requirement := parse_requirement(line)):
            name = normalize_package_name(egg[1]) if egg else ""
            if egg and line.startswith(("file:", ".", "/")):  # As PDM writes an editable folder.
                line = line[: egg.start()] + line[egg.end() :]
            return f"{name} @ {places[name]}" if places and name in places else self._as_url(line)
        name = requirement_name(line)
        # What ezpz.toml lists was meant for this image, unless it names a torch as well.
        may_move = self._project.torch is not None or line not in self._project.own_packages
        if not marker_applies(requirement.marker, self._python):
            return None
        if name == "torch" and not may_move:
            return (
                line if requirement.url else f"torch{without_build_suffix(requirement.specifier)}"
            )
        if name in self._in_image:
            if (
                name == self._installs.name
                and places is not None
                and line in self._project.packages
            ):
                self._say(f"{name} is this project, whose own code is used and no other")
            return None
        if places and name in places:
            requirement.url, requirement.specifier = places[name], SpecifierSet()
            return str(requirement)
        is_frozen = _exact(requirement.specifier) and line not in self._project.own_packages
        if BUNDLED_WITH_TORCH.fullmatch(name) and is_frozen:
            self._left_to_torch.add(name)
            if name not in self._resolver.vendors:
                self._near_torch[name] = requirement.specifier
            return None
        if _gives_way(name, requirement.specifier) and not requirement.url:
            versions, requirement.specifier = (
                without_build_suffix(requirement.specifier),
                SpecifierSet(),
            )
            if not may_move:
                requirement.specifier = versions
            elif versions and not _exact(self._near_torch.get(name, SpecifierSet())):
                self._near_torch[name] = self._near_torch.get(name, SpecifierSet()) & versions
            return str(requirement)
        if name in _TORCH_NEEDS and is_frozen:
            # The runtime's libraries use these too, and may need a later one.
            self._locked[name] = requirement.specifier
            return name
        return line

    def _as_url(self, line: str) -> str:
        if not is_path_requirement(line):
            return line
        text, bracket, extras = line.partition("[") if line.endswith("]") else (line, "", "")
        path = Path(os.path.normpath(self._project.root / text))
        if not path.exists():
            raise EzpzError(f"{path} does not exist; check its path in {PROJECT_FILE}")
        return path.as_uri() + bracket + extras

    def _add_indexes(
        self,
        rules: ResolutionRules,
        wanted: Sequence[str],
        chosen: Mapping[str, ToolLockEntry],
        preferred: Mapping[str, Pin],
    ) -> None:
        """Tie each package to the project's index that has it, so no public one can replace it."""
        installs = self._installs
        # PyTorch's indexes copy some of PyPI. Only their own builds, as 0.1+cu126, are special.
        special = {name for name, one in chosen.items() if "+" in one.version}
        special |= {requirement_name(line) for line in wanted if re.search(r"==[\w.]+\+", line)}
        special -= {"torch", *TORCH_COMPANIONS}

        def counts(name: str, index: PackageIndex) -> bool:
            is_vendors = name in ("torch", *TORCH_COMPANIONS) or BUNDLED_WITH_TORCH.fullmatch(name)
            is_usual = is_pypi_url(index.url) or (
                is_pytorch_index(index.url) and name not in special
            )
            return not (is_vendors or is_usual or name in self._in_image)

        def tie(origins: Mapping[str, str], indexes: Sequence[PackageIndex]) -> None:
            for name, origin in origins.items():
                for index in indexes:
                    if is_same_index(index.url, origin) and counts(name, index):
                        rules.ties.setdefault(name, index)

        rules.ties |= {name: index for name, index in installs.ties.items() if counts(name, index)}
        if installs.uv_project:
            tie({name: one.index_url for name, one in chosen.items()}, installs.uv_project.indexes)
        searched = [
            index
            for index in installs.indexes
            if not (index.is_explicit or is_pypi_url(index.url))
            if special or not is_pytorch_index(index.url)
        ]
        versions = _as_pins(chosen)
        if any(not index.is_page for index in searched):
            alone = dataclasses.replace(rules, indexes=searched)
            found, origins = self._resolver.search(wanted, alone, preferred)
            versions = found | versions
            if self._project.tool == "poetry":  # Its lock tells, and may say PyPI.
                origins = {k: chosen[k].index_url if k in chosen else v for k, v in origins.items()}
            tie(origins, installs.indexes)
        rules.indexes = [index for index in searched if index.is_page]
        # An override would undo a tie. That version is then looked for in its index first.
        overrides = rules.settings["override-dependencies"]
        for number, line in enumerate(overrides):
            one = parse_requirement(line) if isinstance(line, str) else None
            if (
                one
                and (name := requirement_name(line)) in rules.ties
                and name in versions
                and not one.url
            ):
                one.specifier = SpecifierSet(f"=={versions[name].version}")
                overrides[number] = str(one)
                rules.indexes.append(rules.ties[name]._replace(is_explicit=False, is_default=False))

    def _keep_lists_closed(self, rules: ResolutionRules, wanted: Sequence[str]) -> None:
        """An installer adds nothing to a pylock.toml, whose tool may have excluded a package."""
        if not self._project.pylocks or self._project.tool:
            return
        pinned, resolver = self._installs.pinned, self._resolver
        listed = [line for line in wanted if requirement_name(line) in pinned]
        exact = [f"{name}{versions}" for name, versions in self._near_torch.items()]
        strict = dataclasses.replace(rules, constraints=[*rules.constraints, *exact])
        found = resolver.closure([*listed, resolver.torch_stub], strict) or {}
        if added := found.keys() - pinned.keys() - self._in_image:
            others = [line for line in wanted if line not in listed]
            needed = resolver.resolve(others, rules, {}).pins
            rules.settings["exclude-dependencies"] += sorted(added - needed.keys() - {""})

    def _resolve_with_pins(
        self, wanted: Sequence[str], rules: ResolutionRules, preferred: Mapping[str, Pin]
    ) -> tuple[ResolvedPackages, dict[str, str]]:
        """Return the result, and for each pin that was let go the conflict that it was in."""
        kept = self._near_torch | self._locked
        exact = {k: Pin(f"{k}{versions}") for k, versions in kept.items() if _exact(versions)}
        conflicts = self._installs.conflicts
        kept = {name: versions for name, versions in kept.items() if name not in conflicts}
        while True:
            lines = [f"{name}{versions}" for name, versions in kept.items()]
            strict = dataclasses.replace(rules, constraints=[*rules.constraints, *lines])
            try:
                return self._resolver.resolve(wanted, strict, {**preferred, **exact}), conflicts
            except ResolutionFailed as error:
                if not kept or error.is_unreachable or "No solution found" not in error.text:
                    raise
                named = kept.keys() & re.findall(r"([\w.-]++)(?:\[[^\] ]*+\])?[=<>!~]", error.text)
                for name in named & self._near_torch.keys() or named or [*kept]:
                    conflicts[name] = error.cause
                    del kept[name]

    def _check_origins(self, found: ResolvedPackages, rules: ResolutionRules) -> None:
        """Refuse a package that may be a stranger's, under the name of one of the project's."""
        for name, index in rules.ties.items():
            if name in found.origins and not is_same_index(found.origins[name], index.url):
                raise EzpzError(
                    f"{name} is to come from {URL_CREDENTIALS.sub('', index.url)}, and an override "
                    "takes it from another index; pin it among the dependencies instead"
                )
        for name in sorted(found.pins.keys() & self._installs.pinned.keys() - {*TORCH_COMPANIONS}):
            own, pin = self._installs.pinned[name], found.pins[name]
            if own.place or pin.url or is_pytorch_index(own.index_url):
                continue
            is_private = own.index_url and not is_pypi_url(own.index_url)
            is_from_there = name in rules.ties or is_same_index(
                found.origins.get(name, ""), own.index_url
            )
            witness: Pin | None = pin
            if Version(own.version) != Version(pin.version):
                if not is_private or is_from_there:
                    continue
                witness = self._resolver.find(f"{name}=={own.version}")
            if witness and witness.hashes and own.hashes:
                is_right = not own.hashes.isdisjoint(witness.hashes)
            else:
                is_right = not is_private or is_from_there
            if not is_right:
                source = f" ({URL_CREDENTIALS.sub('', own.index_url)})" if own.index_url else ""
                raise EzpzError(
                    f"pip's sources have another {name} than the {own.version} of the project's "
                    f"lock; add the index that it came from{source} to pip's configuration"
                )

    def _check_own_packages(self, pins: Mapping[str, Pin]) -> None:
        overridden = {
            requirement_name(one) for one in self._installs.overrides if isinstance(one, str)
        }
        for line in self._project.own_packages:
            one, name = parse_requirement(line), requirement_name(line)
            if (
                one
                and name in overridden - self._in_image
                and marker_applies(one.marker, self._python)
            ):
                version = pins[name].version if name in pins else None
                if version is None or (version and not one.specifier.contains(version, True)):
                    raise EzpzError(
                        f"{PROJECT_FILE} asks for {line}, and pyproject.toml overrides that; "
                        "change one of the two"
                    )

    def _say_what_moved(self, pins: Mapping[str, Pin], conflicts: Mapping[str, str]) -> None:
        if names := sorted(self._left_to_torch - pins.keys(), reverse=True):
            shown = list_briefly(names, 3)
            self._say(f"torch chooses its own libraries, so these pins are left out: {shown}")
        # Each of its releases is built for one torch, and its metadata does not say which.
        torch, codec = self._installs.pinned.get("torch"), pins.get("torchcodec")
        is_kept = "torchcodec" in self._locked and "torchcodec" not in conflicts
        if (
            torch
            and codec
            and is_kept
            and torch.version.split(".")[:2] != self._torch.split(".")[:2]
        ):
            self._say(
                f"{codec.requirement} was locked beside torch {torch.version}, and may not load "
                f"with {self._torch}; `ezpz add torchcodec==VERSION` takes another"
            )
        for name, versions in sorted((self._near_torch | self._locked).items()):
            if (
                name in pins
                and (version := pins[name].version)
                and not versions.contains(version, True)
            ):
                why = conflicts.get(name, "pyproject.toml overrides it")
                why = f"it must suit torch {self._torch}" if name in self._near_torch else why
                self._say(f"{name}{versions} becomes {version}: {why}")


def report_lock_changes(
    old: Mapping[str, Pin], new: Mapping[str, Pin], say: Callable[[str], None]
) -> None:
    """Name the packages of an earlier ezpz.lock that the new one has otherwise, or lacks."""

    def shown(pin: Pin) -> str:
        return pin.version or pin.url

    changed = [
        f"{name} {shown(pin)} to {shown(new[name])}"
        for name, pin in sorted(old.items())
        if name in new and pin.requirement != new[name].requirement
    ]
    if changed:
        say(f"ezpz.lock moves {', '.join(changed)}")
    if dropped := sorted(old.keys() - new.keys() - {""}):
        say(f"ezpz.lock no longer has {', '.join(dropped)}")


def _as_pins(pinned: Mapping[str, ToolLockEntry]) -> dict[str, Pin]:
    return {name: Pin(f"{name}=={one.version}") for name, one in pinned.items() if one.version}


def _exact(versions: SpecifierSet) -> bool:
    return len(versions) == 1 and re.fullmatch(r"==[^=*]+", str(versions)) is not None


def _gives_way(name: str, versions: SpecifierSet) -> bool:
    if name not in _TORCH_NEEDS:
        return name in TORCH_COMPANIONS
    limits = (one.version.rstrip(".*") for one in versions if one.operator[0] not in ">!")
    return any(not _TORCH_NEEDS[name].contains(limit, True) for limit in limits)


def _valid(version: str) -> str:
    try:
        return str(Version(version))
    except ValueError:
        return _ANY_VERSION


def _is_locked_from(url: str, pinned: ToolLockEntry) -> bool:
    """Whether a lock's entry was made from this requirement, or from an earlier one."""

    def split(address: str) -> tuple[str, str]:
        parts = urllib.parse.urlsplit(address)
        path, _, reference = parts.path.partition("@")
        where = os.path.normpath(urllib.parse.unquote(path)).removesuffix(".git")
        return f"{parts.hostname}{where}", reference

    (where, reference), (locked, commit) = split(url), split(pinned.place)
    return where == locked and (commit.startswith(reference) or pinned.reference in ("", reference))
