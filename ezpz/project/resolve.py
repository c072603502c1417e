"""Resolves a project's packages beside those of the image, and says which of its pins had to move.

The project's pins start as constraints. Those that conflict with the image's torch or with ezpz's
own packages are let go one conflict at a time, torch's companions and libraries first.
"""

import os
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ezpz.common.errors import EzpzError
from ezpz.common.output import list_briefly
from ezpz.images.recipe import PinnedPackage, Pins, normalize_package_name, without_credentials
from ezpz.project import dependencies as deps, torch_version, uv
from ezpz.project.dependencies import PackageIndex, parse_requirement, requirement_name
from ezpz.project.tool_locks import ToolLock, ToolLockEntry
from ezpz.project.tools import ProjectRequirements
from ezpz.project.torch_version import BUNDLED_WITH_TORCH, TORCH_COMPANIONS, strip_local_version
from ezpz.project.uv import ResolutionFailed, ResolutionRules, ResolvedPackages, UvResolver

_TORCH_NEEDS = {one.name: one.specifier for one in map(Requirement, uv.TORCH_NEEDS)}
# Their first releases name no torch, so a resolver would fall back to those.
_COMPANION_MINIMUMS = ("torchvision>=0.15", "torchaudio>=2")
_EZPZ_FROM_GIT = re.compile(r"git\+\S+/ezpz(\.git)?/?([@#]\S*)?")


class ProjectResolver:
    """One resolution of a project's requirements into pinned packages for its image."""

    def __init__(self, required: ProjectRequirements, resolver: UvResolver, compiled: Pins) -> None:
        """`compiled` are the packages for which ezpz.toml gives a source of their own."""
        self._project, self._required, self._resolver = required.project, required, resolver
        self._compiled = set(compiled)
        self._python, self._torch = resolver.python, resolver.recipe.torch
        self._in_image = {"torch", "ezpz", required.name} - {""}
        self._fixed = self._in_image | {*TORCH_COMPANIONS}  # The project cannot pick their source.
        self._torch_bound: dict[str, SpecifierSet] = {}  # Pins that depend on torch's version.
        self._other_pins: dict[str, SpecifierSet] = {}
        self._left_to_torch: set[str] = set()  # Pinned libraries that torch itself chooses.
        self.notes: list[str] = []  # Where the result differs from what the project asks for.
        self.indexes: list[PackageIndex] = []  # The project's indexes that the result comes from.

    def resolve(
        self, lines: list[str], preferred: Pins, settings: Mapping[str, Any], keeps_commits: bool
    ) -> Pins:
        """Resolve requirement lines with extra uv `settings`, keeping `preferred` where possible.

        With `keeps_commits`, git packages also stay at their commits in `preferred`.
        """
        required = self._required
        self._refuse_list_for_other_python(lines)
        self._classify_locked_pins()
        rules = self._make_rules(settings)
        chosen, preferred = required.locked, preferred | _as_pins(required.locked)
        if required.uv_project and not required.is_fully_locked:
            excludes = self._resolver.uv.folder / "excludes.txt"
            excludes.write_text("\n".join(sorted(self._fixed | self._compiled)))
            option = f"--excludes={excludes}"
            chosen = required.uv_project.resolve(self._resolver, preferred, option, settings)
            for name, pin in _as_pins(chosen).items():
                if name not in preferred or pin.requirement != preferred[name].requirement:
                    preferred[name] = pin
        if required.uv_project or required.is_fully_locked:
            lines = self._as_the_tool_installs(lines, chosen)
        urls = self._direct_urls(lines, chosen)
        if keeps_commits:
            urls |= {name: pin.url for name, pin in preferred.items() if pin.url.startswith("git+")}
        wanted = list(filter(None, (self._adapt(line, urls) for line in lines)))
        self._add_direct_urls(rules, urls)
        self._tie_to_indexes(rules, wanted, chosen, preferred)
        self._exclude_what_pylock_lacks(rules, wanted)

        # What only ezpz.toml or the runtime asks for keeps the plain image's version.
        only_in_toml = {*map(requirement_name, self._project.toml_packages)} - {""}
        own = [line for line in wanted if requirement_name(line) not in only_in_toml]
        has_unpinned = any(requirement_name(line) not in preferred for line in own)
        newest = self._resolver.pins_like_pip(own, rules, preferred) if has_unpinned else {}
        found = self._resolve_relaxing_pins(wanted, rules, newest | preferred)
        pinned = {*preferred, *self._torch_bound, *self._other_pins}
        for name in sorted((newest.keys() & found.pins.keys()) - pinned):
            if found.pins[name].version != newest[name].version:
                self.notes.append(
                    f"{name} is {found.pins[name].version}, not the newest {newest[name].version}: "
                    "ezpz's own packages, or other pins, need that"
                )
        found.pins.pop(required.name, None)
        self._check_origins(found, rules)
        self._check_toml_packages(found.pins)
        self._note_moved_pins(found.pins)
        for index in (*rules.indexes, *rules.ties.values()):
            if any(deps.is_same_index(index.url, origin) for origin in found.origins.values()):
                self.indexes.append(index)
        return found.pins

    def _applies(self, requirement: Requirement) -> bool:
        return deps.marker_applies(requirement.marker, self._python)

    def _refuse_list_for_other_python(self, lines: Sequence[str]) -> None:
        """Refuse a list that was exported for another Python, whose markers exclude most of it."""
        requirements = list(filter(None, map(parse_requirement, lines)))
        kept = {one.name for one in requirements if self._applies(one)}
        others = {one.name for one in requirements if "python_" in str(one.marker)} - kept
        if len(others) > max(len(kept), 3):
            raise EzpzError(
                f"{len(others)} of the {len(others | kept)} packages are not for Python "
                f"{self._python}; set python in ezpz.toml, or make the list again for this one"
            )

    def _classify_locked_pins(self) -> None:
        for name, entry in self._required.locked.items():
            if entry.url or name in self._in_image or name in self._resolver.torch_libraries:
                continue
            versions = SpecifierSet(f"=={torch_version.public_version(entry.version)}")
            if _must_suit_torch(name, versions) or BUNDLED_WITH_TORCH.fullmatch(name):
                self._torch_bound[name] = versions
            else:
                self._other_pins[name] = SpecifierSet(f"=={entry.version}")

    def _make_rules(self, more: Mapping[str, Any]) -> ResolutionRules:
        required, resolver = self._required, self._resolver
        constraints = [*_COMPANION_MINIMUMS, *filter(None, map(self._adapt, required.constraints))]
        overrides, public_torch = [], torch_version.public_version(self._torch)
        for line in required.overrides:
            name = requirement_name(line) if isinstance(line, str) else ""
            if name == "torch":
                torch = Requirement(line)
                is_met = strip_local_version(torch.specifier).contains(public_torch, True)
                if torch.specifier and is_met and self._applies(torch):
                    overrides.append(resolver.torch_stub)
            elif name in (*TORCH_COMPANIONS, "ezpz") or BUNDLED_WITH_TORCH.fullmatch(name):
                constraints += filter(None, [self._adapt(line)])
            else:
                overrides.append(line)
        if required.name not in ("", "torch", "ezpz"):
            # The project's code is bound at launch, so a public namesake must not be installed.
            constraints.append(
                resolver.stub_wheel(required.name, _valid_version(required.version), ())
            )
        metadata = [*more.get("dependency-metadata", ())]
        described = {str(one.get("name")) for one in metadata}
        # uv would build whatever has no wheel to learn requirements that the lock has already.
        for name, entry in required.locked.items() if required.is_fully_locked else ():
            if not (entry.has_wheels or entry.url or name in described):
                metadata.append({"name": name, "version": entry.version})
        needed = {"torch", "ezpz", *map(requirement_name, self._project.toml_packages)}
        excludes = [k for k in required.excludes if normalize_package_name(str(k)) not in needed]
        own_metadata = required.uv_settings.get("dependency-metadata", ())
        settings = {
            **required.uv_settings,
            **more,
            "dependency-metadata": [*own_metadata, *metadata],
            "override-dependencies": overrides,
            "exclude-dependencies": excludes,
        }
        return ResolutionRules(constraints, settings, without_sources=sorted(self._fixed))

    def _as_the_tool_installs(self, lines: Sequence[str], chosen: ToolLock) -> list[str]:
        """Drop what the tool skips, such as a workspace member with no code, and add the rest."""
        listed = {*self._project.packages, *self._project.compile}
        installed = {"", *chosen, *TORCH_COMPANIONS}
        skipped = {one for one in self._required.declared if requirement_name(one) not in installed}
        kept = [line for line in lines if line in listed or line not in skipped]
        for name, entry in chosen.items():
            is_left_out = name in self._compiled or BUNDLED_WITH_TORCH.fullmatch(name)
            if (self._required.is_fully_locked or entry.url) and not is_left_out:
                kept.append(name)
        return kept

    def _direct_urls(self, lines: Sequence[str], chosen: ToolLock) -> dict[str, str]:
        """Return the URL of each package that the project's tool takes from no index."""
        urls = {
            name: entry.url
            for name, entry in chosen.items()
            if entry.url not in ("", self._project.root.as_uri())
            and name not in self._in_image | self._compiled
        }
        for line in lines:
            one, name = parse_requirement(line), requirement_name(line)
            if one and one.url and name in urls and self._applies(one):
                is_from_uv = self._required.uv_project and line in self._required.declared
                if not is_from_uv and not _was_locked_from(one.url, chosen[name]):
                    shown = without_credentials(one.url)
                    self.notes.append(f"{name} comes from {shown}, not as it was locked")
                    del urls[name]
        return urls

    def _add_direct_urls(self, rules: ResolutionRules, urls: Mapping[str, str]) -> None:
        project, lines = self._project, [f"{name} @ {url}" for name, url in urls.items()]
        rules.without_sources += urls
        if self._required.uv_project:  # Its other members have no code, or are not asked for.
            unused = self._required.uv_project.members - urls.keys() - self._in_image
            if named := (unused & {*map(requirement_name, project.packages)}) - self._compiled:
                raise EzpzError(
                    f"{min(named)} is a member of this workspace, and PyPI's may be a stranger's; "
                    "list it by its path, or add it with `uv add`"
                )
            rules.without_sources += sorted(unused)
            paths = filter(deps.is_path_requirement, (*project.packages, *project.compile))
            by_path = {deps.read_package_name(project.root / k.partition("[")[0]) for k in paths}
            rules.settings["exclude-dependencies"] += sorted(unused - by_path)
        if self._required.is_fully_locked:  # Another package may name a locked commit's branch.
            rules.settings["override-dependencies"] += lines
        else:
            rules.constraints += lines

    def _adapt(self, line: str, urls: Mapping[str, str] | None = None) -> str | None:
        """Return what uv gets in place of a requirement, or of a constraint if `urls` is None.

        Pins that may have to give way are taken out of the line and remembered.
        """
        requirement, name = parse_requirement(line), requirement_name(line)
        if not requirement:
            return self._adapt_unnamed(line, urls or {})
        if not self._applies(requirement):
            return None
        is_in_toml = line in self._project.toml_packages
        # What ezpz.toml lists was meant for this image, unless it names a torch as well.
        may_move = self._project.torch is not None or not is_in_toml
        if name == "torch" and not may_move:
            versions = strip_local_version(requirement.specifier)
            return line if requirement.url else f"torch{versions}"
        if name in self._in_image:
            if name == self._required.name and urls is not None and line in self._project.packages:
                self.notes.append(f"{name} is this project, whose own code is used and no other")
            return None
        if urls and name in urls:
            requirement.url, requirement.specifier = urls[name], SpecifierSet()
            return str(requirement)
        is_from_freeze = _is_exact(requirement.specifier) and not is_in_toml
        if BUNDLED_WITH_TORCH.fullmatch(name) and is_from_freeze:
            self._left_to_torch.add(name)
            if name not in self._resolver.torch_libraries:
                self._torch_bound[name] = requirement.specifier
            return None
        if _must_suit_torch(name, requirement.specifier) and not requirement.url:
            versions = strip_local_version(requirement.specifier)
            earlier = self._torch_bound.get(name, SpecifierSet())
            if may_move and versions and not _is_exact(earlier):
                self._torch_bound[name] = earlier & versions
            requirement.specifier = SpecifierSet() if may_move else versions
            return str(requirement)
        if name in _TORCH_NEEDS and is_from_freeze:
            # The runtime's libraries use these too, and may need a later version.
            self._other_pins[name] = requirement.specifier
            return name
        return line

    def _adapt_unnamed(self, line: str, urls: Mapping[str, str]) -> str | None:
        """Return what uv gets in place of a path or a bare URL."""
        if _EZPZ_FROM_GIT.fullmatch(line):
            return None
        if egg := re.search(r"[#&]egg=([\w.-]+)", line):
            name = normalize_package_name(egg[1])
            if name in urls:
                return f"{name} @ {urls[name]}"
            if line.startswith(("file:", ".", "/")):  # PDM writes an editable folder like this.
                line = line[: egg.start()] + line[egg.end() :]
        if not deps.is_path_requirement(line):
            return line
        text, bracket, extras = line.partition("[") if line.endswith("]") else (line, "", "")
        path = Path(os.path.normpath(self._project.root / text))
        if not path.exists():
            raise EzpzError(f"{path} does not exist; check its path in ezpz.toml")
        return path.as_uri() + bracket + extras

    def _tie_to_indexes(
        self, rules: ResolutionRules, wanted: Sequence[str], chosen: ToolLock, preferred: Pins
    ) -> None:
        """Tie each package to the project's index that has it, so no public one can replace it."""
        required = self._required
        # PyTorch's indexes copy some of PyPI. Only their own builds, as 0.1+cu126, are special.
        special = {name for name, entry in chosen.items() if "+" in entry.version}
        special |= {requirement_name(line) for line in wanted if re.search(r"==[\w.]+\+", line)}
        special -= {"torch", *TORCH_COMPANIONS}

        def needs_tie(name: str, url: str) -> bool:
            is_fixed = name in self._fixed or BUNDLED_WITH_TORCH.fullmatch(name)
            is_copy_of_pypi = deps.is_pytorch_index(url) and name not in special
            return not (is_fixed or is_copy_of_pypi or deps.is_pypi_url(url))

        def tie(origins: Mapping[str, str], indexes: Sequence[PackageIndex]) -> None:
            for name, origin in origins.items():
                for index in indexes:
                    if deps.is_same_index(index.url, origin) and needs_tie(name, index.url):
                        rules.ties.setdefault(name, index)

        rules.ties |= {k: index for k, index in required.ties.items() if needs_tie(k, index.url)}
        if required.uv_project:
            tie({k: entry.index_url for k, entry in chosen.items()}, required.uv_project.indexes)
        searched = [k for k in required.indexes if not (k.is_explicit or deps.is_pypi_url(k.url))]
        if not special:
            searched = [index for index in searched if not deps.is_pytorch_index(index.url)]
        pins = _as_pins(chosen)
        if any(not index.is_find_links_page for index in searched):
            found, origins = self._resolver.resolve_in_indexes(wanted, rules, searched, preferred)
            pins = found | pins
            if self._project.tool == "poetry":  # Its lock names the index, which may be PyPI.
                origins = {k: chosen[k].index_url if k in chosen else v for k, v in origins.items()}
            tie(origins, required.indexes)
        rules.indexes = [index for index in searched if index.is_find_links_page]
        # An override would undo a tie, so that version is looked for in its index first.
        overrides = rules.settings["override-dependencies"]
        for number, line in enumerate(overrides):
            name = requirement_name(line) if isinstance(line, str) else ""
            if name and name in rules.ties and name in pins and not Requirement(line).url:
                override = Requirement(line)
                override.specifier = SpecifierSet(f"=={pins[name].version}")
                overrides[number] = str(override)
                rules.indexes.append(rules.ties[name]._replace(is_explicit=False, is_default=False))

    def _exclude_what_pylock_lacks(self, rules: ResolutionRules, wanted: Sequence[str]) -> None:
        """Exclude the dependencies that a pylock.toml lacks, since an installer adds none."""
        if not self._project.listed.pylocks or self._project.tool:
            return
        locked, resolver = self._required.locked, self._resolver
        listed = [line for line in wanted if requirement_name(line) in locked]
        strict = rules.constrained(f"{k}{versions}" for k, versions in self._torch_bound.items())
        found = resolver.all_dependencies([*listed, resolver.torch_stub], strict)
        if added := found.keys() - locked.keys() - self._in_image:
            needed = resolver.resolve([one for one in wanted if one not in listed], rules, {}).pins
            rules.settings["exclude-dependencies"] += sorted(added - needed.keys() - {""})

    def _resolve_relaxing_pins(
        self, wanted: Sequence[str], rules: ResolutionRules, preferred: Pins
    ) -> ResolvedPackages:
        pins, conflicts = self._torch_bound | self._other_pins, self._required.conflicts
        exact = {k: PinnedPackage(f"{k}{v}") for k, v in pins.items() if _is_exact(v)}
        while True:
            kept = [name for name in pins if name not in conflicts]
            strict = rules.constrained(f"{name}{pins[name]}" for name in kept)
            try:
                return self._resolver.resolve(wanted, strict, preferred | exact)
            except ResolutionFailed as error:
                if not kept or not error.is_conflict:
                    raise
                named = {*kept} & {*re.findall(r"([\w.-]++)(?:\[[^\] ]*+\])?[=<>!~]", error.text)}
                for name in (named & self._torch_bound.keys()) or named or kept:
                    conflicts[name] = error.cause

    def _check_origins(self, found: ResolvedPackages, rules: ResolutionRules) -> None:
        """Refuse a package that may be a stranger's, under the name of one of the project's."""
        for name, index in rules.ties.items():
            if name in found.origins and not deps.is_same_index(found.origins[name], index.url):
                raise EzpzError(
                    f"{name} is to come from {without_credentials(index.url)}, and an override "
                    "takes it from another index; pin it among the dependencies instead"
                )
        for name in sorted(found.pins.keys() & self._required.locked.keys() - {*TORCH_COMPANIONS}):
            locked, pin = self._required.locked[name], found.pins[name]
            if locked.url or pin.url or deps.is_pytorch_index(locked.index_url):
                continue
            is_public = not locked.index_url or deps.is_pypi_url(locked.index_url)
            has_same_origin = deps.is_same_index(found.origins.get(name, ""), locked.index_url)
            is_right = is_public or has_same_origin or name in rules.ties
            same_version: PinnedPackage | None = pin
            if Version(locked.version) != Version(pin.version):
                if is_right:
                    continue
                same_version = self._resolver.pin_package(f"{name}=={locked.version}")
            if same_version and same_version.hashes and locked.hashes:
                is_right = not locked.hashes.isdisjoint(same_version.hashes)
            if not is_right:
                source = f" ({without_credentials(locked.index_url)})" if locked.index_url else ""
                raise EzpzError(
                    f"pip's sources have another {name} than the {locked.version} of the project's "
                    f"lock; add the index that it came from{source} to pip's configuration"
                )

    def _check_toml_packages(self, pins: Pins) -> None:
        overrides = (line for line in self._required.overrides if isinstance(line, str))
        overridden = {*map(requirement_name, overrides)} - self._in_image
        for line in self._project.toml_packages:
            one, name = parse_requirement(line), requirement_name(line)
            if not (one and name in overridden and self._applies(one)):
                continue
            pin = pins.get(name)
            if not pin or (pin.version and not one.specifier.contains(pin.version, True)):
                cause = f"ezpz.toml asks for {line}, and pyproject.toml overrides that"
                raise EzpzError(f"{cause}; change one of the two")

    def _note_moved_pins(self, pins: Pins) -> None:
        conflicts, note = self._required.conflicts, self.notes.append
        if names := sorted(self._left_to_torch - pins.keys(), reverse=True):
            shown = list_briefly(names, 3)
            note(f"torch chooses its own libraries, so these pins are left out: {shown}")
        # Each release of torchcodec is built for one torch, and its metadata does not say which.
        torch, codec = self._required.locked.get("torch"), pins.get("torchcodec")
        is_kept = "torchcodec" in self._other_pins and "torchcodec" not in conflicts
        has_moved = torch and torch.version.split(".")[:2] != self._torch.split(".")[:2]
        if torch and codec and is_kept and has_moved:
            note(
                f"{codec.requirement} was locked beside torch {torch.version}, and may not load "
                f"with {self._torch}; `ezpz add torchcodec==VERSION` takes another"
            )
        for name, versions in sorted((self._torch_bound | self._other_pins).items()):
            version = pins[name].version if name in pins else ""
            if version and not versions.contains(version, True):
                why = conflicts.get(name, "pyproject.toml overrides it")
                why = f"it must suit torch {self._torch}" if name in self._torch_bound else why
                note(f"{name}{versions} becomes {version}: {why}")


def _as_pins(lock: ToolLock) -> Pins:
    return {k: PinnedPackage(f"{k}=={entry.version}") for k, entry in lock.items() if entry.version}


def _is_exact(versions: SpecifierSet) -> bool:
    return len(versions) == 1 and re.fullmatch(r"==[^=*]+", str(versions)) is not None


def _must_suit_torch(name: str, versions: SpecifierSet) -> bool:
    """Whether this is a companion of torch, or a limit that is too low for torch's own needs."""
    if name not in _TORCH_NEEDS:
        return name in TORCH_COMPANIONS
    limits = (one.version.rstrip(".*") for one in versions if one.operator[0] not in ">!")
    return any(not _TORCH_NEEDS[name].contains(limit, True) for limit in limits)


def _valid_version(version: str) -> str:
    try:
        return str(Version(version))
    except ValueError:
        return "9999"  # Only a build would tell the version, and this one meets any lower limit.


def _was_locked_from(url: str, entry: ToolLockEntry) -> bool:
    """Whether a lock's entry was made from this URL, and not from one that it has replaced."""

    def split(address: str) -> tuple[str, str]:
        parts = urllib.parse.urlsplit(address)
        path, _, reference = parts.path.partition("@")
        where = os.path.normpath(urllib.parse.unquote(path)).removesuffix(".git")
        return f"{parts.hostname}{where}", reference

    (where, reference), (locked, commit) = split(url), split(entry.url)
    return where == locked and (commit.startswith(reference) or entry.git_ref in ("", reference))
