"""Resolves a project's packages so that its pins move only where they must, and says which did."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from ezpz.errors import EzpzError
from ezpz.images import torch_family
from ezpz.images.checkout import FILE
from ezpz.images.pins import Pin
from ezpz.images.project.needs import holds, is_path, name_in, parse
from ezpz.images.project.pinned import from_other_indexes, read_pinned
from ezpz.images.project.reading import Project
from ezpz.images.recipe import Recipe
from ezpz.images.resolver import TORCH_NEEDS, Resolver, Unresolvable
from ezpz.images.torch_family import COMES_WITH_TORCH, COMPANIONS, public, without_build

_TORCH_NEEDS = {name_in(line): Requirement(line).specifier for line in TORCH_NEEDS}
_THE_ORIGINAL = re.compile(r"git\+\S+/ezpz(\.git)?/?([@#]\S*)?")


class Wishes:
    def __init__(self, project: Project, recipe: Recipe, say: Callable[[str], None]) -> None:
        self._project, self._recipe, self._say = project, recipe, say
        self._python = project.python_to_lock
        self._pinned = read_pinned(project.own_lock, self._python) if project.own_lock else {}
        self._near_torch: dict[str, SpecifierSet] = {}
        """What gives way first: torch's companions, and what is too old for it."""
        self._locked: dict[str, SpecifierSet] = {}
        self._left_to_torch: list[str] = []
        self._fixed = list(torch_family.FLOORS)
        self._fixed += [line for line in map(self._sort, project.constraints) if line]
        self._sort_own_lock()

    def _sort_own_lock(self) -> None:
        places = dict(self._project.sources)
        for name, one in self._pinned.items():
            if self._project.own_lock and is_path(one.place):
                places[name] = str(self._project.own_lock.parent / one.place)
            elif one.place:
                places[name] = one.place
        private = from_other_indexes(self._pinned)
        for name in sorted(places.keys() | self._pinned.keys()):
            if name in ("torch", "ezpz") or COMES_WITH_TORCH.fullmatch(name):
                continue
            if name in places:
                self._fixed.append(f"{name} @ {self._as_url(places[name])}")
                continue
            version = self._pinned[name].version
            if _gives_way(name, versions := SpecifierSet(f"=={public(version)}")):
                self._near_torch[name] = versions
            elif name in private:
                self._fixed.append(f"{name}=={version}")
            else:
                self._locked[name] = SpecifierSet(f"=={version}")

    def _sort(self, line: str) -> str | None:
        """Return what the resolver gets for the line. A torch that ezpz.toml names overrules."""
        if _THE_ORIGINAL.fullmatch(line):
            return None
        if not (requirement := parse(line)):
            return self._as_url(line)
        name, is_overruled = name_in(line), self._project.torch is not None
        if name == "ezpz" or not holds(requirement.marker, self._python):
            return None
        if name == "torch" and (is_overruled or not requirement.url):
            return self._sort_torch(requirement)
        is_frozen = _exact(requirement.specifier) and line not in self._project.own_packages
        if COMES_WITH_TORCH.fullmatch(name) and is_overruled and is_frozen:
            self._left_to_torch.append(name)
            return None
        if _gives_way(name, requirement.specifier) and not requirement.url:
            versions, requirement.specifier = without_build(requirement.specifier), SpecifierSet()
            if not is_overruled:
                requirement.specifier = versions
            elif versions:
                self._near_torch[name] = self._near_torch.get(name, SpecifierSet()) & versions
            return str(requirement)
        if name in _TORCH_NEEDS and is_overruled and is_frozen:
            # The runtime's libraries use these too, and may need a later one.
            self._locked[name] = requirement.specifier
            return name
        return line

    def _sort_torch(self, requirement: Requirement) -> str | None:
        versions = without_build(requirement.specifier)
        if self._project.torch is None:
            return f"torch{versions}"
        if public(self._recipe.torch) not in versions:
            self._moved("torch", versions, self._recipe.torch, f"{FILE} says so")
        return None

    def _as_url(self, line: str) -> str:
        if not is_path(line):
            return line
        text, bracket, extras = line.partition("[") if line.endswith("]") else (line, "", "")
        path = Path(os.path.normpath(self._project.root / text))
        if not path.exists():
            raise EzpzError(f"{path} does not exist; check its path in {FILE}")
        return path.as_uri() + bracket + extras

    def resolve(
        self, lines: Sequence[str], resolver: Resolver, preferred: Mapping[str, Pin]
    ) -> dict[str, Pin]:
        wanted = [line for line in map(self._sort, lines) if line]
        self._say_what_is_left_out(lines)
        everything = self._near_torch | self._locked
        exact = {k: Pin(f"{k}{versions}") for k, versions in everything.items() if _exact(versions)}
        why = f"it must suit torch {self._recipe.torch}"
        tiers = [everything, *([self._locked] if self._near_torch else [])]
        tiers += [{}] if self._locked else []
        for kept in tiers:
            constraints = [*self._fixed, *(f"{name}{versions}" for name, versions in kept.items())]
            try:
                pins = resolver.resolve(wanted, constraints, {**preferred, **exact})
                break
            except Unresolvable as error:
                if kept is tiers[-1]:
                    raise
                conflict = error.cause
        for name, versions in everything.items():
            if (
                name in pins
                and not pins[name].url
                and not versions.contains(pins[name].version, True)
            ):
                self._moved(
                    name,
                    versions,
                    pins[name].version,
                    why if name in self._near_torch else conflict,
                )
        self._compare_with_own_lock(pins)
        return pins

    def _say_what_is_left_out(self, lines: Sequence[str]) -> None:
        if names := sorted(set(self._left_to_torch), reverse=True):
            shown = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            self._say(f"torch chooses its own libraries, so these pins are left out: {shown}")
        markers = [one.marker for one in map(parse, lines) if one and "python_" in str(one.marker)]
        if (count := sum(not holds(marker, self._python) for marker in markers)) > len(lines) / 2:
            self._say(
                f"{count} of the {len(lines)} packages are not for Python {self._python}, and are "
                f"left out; set python in {FILE}"
            )

    def _moved(self, name: str, versions: SpecifierSet, version: str, why: str) -> None:
        self._say(f"{name}{versions} becomes {version}: {why}")

    def _compare_with_own_lock(self, pins: Mapping[str, Pin]) -> None:
        torch = self._pinned.get("torch")
        if torch and public(torch.version) != public(self._recipe.torch):
            versions = SpecifierSet(f"=={public(torch.version)}")
            self._moved("torch", versions, self._recipe.torch, f"`torch` in {FILE} chooses that")
        for name in sorted(pins.keys() & self._pinned.keys() - {*COMPANIONS}):
            own, found = self._pinned[name], pins[name]
            is_same = own.version == found.version and own.hashes and found.hashes
            if is_same and own.hashes.isdisjoint(found.hashes):
                raise EzpzError(
                    f"pip's sources have another {name} {own.version} than the project's lock; "
                    "add the index that it came from to pip's configuration"
                )


def _exact(versions: SpecifierSet) -> bool:
    return len(versions) == 1 and re.fullmatch(r"==[^=*]+", str(versions)) is not None


def _gives_way(name: str, versions: SpecifierSet) -> bool:
    if name not in _TORCH_NEEDS:
        return name in COMPANIONS
    limits = (one.version.rstrip(".*") for one in versions if one.operator[0] not in ">!")
    return any(not _TORCH_NEEDS[name].contains(limit, True) for limit in limits)
