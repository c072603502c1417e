"""What a project's own tool would install. Asking it may run the project's code."""

import fnmatch
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from ezpz.common.errors import EzpzError
from ezpz.common.text import get_nested, parse_toml, read_toml
from ezpz.images.recipe import Pin
from ezpz.project import dependencies
from ezpz.project.code import PROJECT_FILE
from ezpz.project.config import Project
from ezpz.project.declared import DeclaredDependencies, read_declared_dependencies
from ezpz.project.dependencies import (
    PackageIndex,
    check_requirement_list,
    index_url_of,
    parse_requirement,
    requirement_name,
    toml_list,
    toml_table,
)
from ezpz.project.tool_locks import ToolLockEntry, read_tool_lock, with_absolute_paths
from ezpz.project.uv import UvFailed, UvResolver, UvRunner

# MERGED ezpz.images.project.uv_project
# Asks uv what `uv sync` would install in a project. None of its files is changed.

_NO_SOLUTION = 1
"""uv's exit status when it could try, and found none."""


class UvProject:
    def __init__(
        self, root: Path, python: str, extras: Sequence[str], groups: Sequence[str], uv: UvRunner
    ) -> None:
        self._root, self._python, self._uv = root, python, uv
        self._top = dependencies.find_uv_workspace(root) or root
        self._selection = [*(f"--extra={x}" for x in extras), *(f"--group={x}" for x in groups)]
        own, top = (
            toml_table(dependencies.read_pyproject(one), "tool", "uv") for one in (root, self._top)
        )
        config = read_toml(self._top / "uv.toml") if (self._top / "uv.toml").is_file() else {}
        self.settings: dict[str, Any] = top | config
        self.indexes = [*_indexes(own, root), *_indexes(self.settings, self._top)]
        self.members = dependencies.uv_workspace_members(self._top)
        self.has_source_for_torch = any("torch" in toml_table(one, "sources") for one in (own, top))

    def export(self) -> dict[str, ToolLockEntry]:
        """Return the packages that uv.lock has for the chosen extras and groups."""
        argv = ["export", "--frozen", "--format=pylock.toml", "--no-default-groups"]
        if self._top != self._root:
            argv.append(f"--package={dependencies.read_package_name(self._root)}")
        try:
            text = self._uv.run([*argv, *self._selection], self._top, {})
        except UvFailed as error:
            raise EzpzError(
                f"uv cannot export uv.lock ({error.cause}); run `uv lock`, or correct `extras` "
                "and `groups` in ezpz.toml"
            ) from None
        pinned = read_tool_lock(
            parse_toml(text, "uv's export"), self._top / "uv.lock", self._python
        )
        return with_absolute_paths(pinned, self._top)

    def is_lock_stale(self) -> bool:
        """Whether uv would lock again. With no Python that suits the project it cannot tell."""
        try:
            self._uv.run(["lock", "--check", "--offline"], self._root, {})
        except UvFailed as error:
            return error.status == _NO_SOLUTION and "Failed to build" not in error.cause
        return False

    def torch(self, resolver: UvResolver, preferred: Mapping[str, Pin]) -> ToolLockEntry | None:
        """Return the torch that its source in `[tool.uv.sources]` gives."""
        return self._compile(resolver, ["--no-deps"], preferred).get("torch")

    def resolve(
        self,
        resolver: UvResolver,
        preferred: Mapping[str, Pin],
        without: Collection[str],
        settings: Mapping[str, Any],
    ) -> dict[str, ToolLockEntry]:
        """Return what uv resolves for the project, but for `without` and what only they need."""
        (file := self._uv.folder / "excludes.txt").write_text("\n".join(without))
        return self._compile(resolver, [f"--excludes={file}"], preferred, settings)

    def _compile(
        self,
        resolver: UvResolver,
        options: Sequence[str],
        preferred: Mapping[str, Pin],
        settings: Mapping[str, Any] | None = None,
    ) -> dict[str, ToolLockEntry]:
        options = [dependencies.PYPROJECT_FILE, *self._selection, *options]
        attempts = self._uv.pips_indexes_last(any(one.is_default for one in self.indexes))
        found = resolver.compile(options, preferred, attempts, self._root, settings)
        return {
            name: ToolLockEntry(pin.version, pin.url, found.origins.get(name, ""))
            for name, pin in found.pins.items()
        }


def _indexes(settings: Mapping[str, Any], folder: Path) -> list[PackageIndex]:
    found = [
        PackageIndex(
            index_url_of(str(get_nested(one, "url")), folder),
            get_nested(one, "name") or "",
            is_flat=get_nested(one, "format") == "flat",
            is_explicit=bool(get_nested(one, "explicit")),
            is_default=bool(get_nested(one, "default")),
        )
        for one in toml_list(settings, "index")
    ]
    if url := settings.get("index-url"):
        found.append(PackageIndex(index_url_of(str(url), folder), is_default=True))
    found += [
        PackageIndex(index_url_of(str(url), folder))
        for url in toml_list(settings, "extra-index-url")
    ]
    links = toml_list(settings, "find-links")
    return [*found, *(PackageIndex(index_url_of(str(url), folder), is_flat=True) for url in links)]


# MERGED ezpz.images.project.installs
# What a project's own tool would install. Asking it may run the project's code.

# Those of uv's settings that a resolution from the project's pins still needs.
_UV_SETTINGS = (
    *("dependency-metadata", "extra-build-dependencies", "extra-build-variables"),
    *("build-constraint-dependencies", "prerelease", "keyring-provider", "allow-insecure-host"),
)


@dataclass
class ProjectRequirements:
    packages: list[str]
    """All requirements: those of ezpz.toml, its files, and the project itself."""
    constraints: list[str]
    indexes: list[PackageIndex]
    name: str = ""
    """The project's own."""
    version: str = ""
    declared: list[str] = field(default_factory=list)
    """Those of `packages` that the tool listed."""
    imported: list[str] = field(default_factory=list)
    """The names of those that the project's code needs, without its dependency groups."""
    overrides: list[Any] = field(default_factory=list)
    excludes: list[str] = field(default_factory=list)
    pinned: dict[str, ToolLockEntry] = field(default_factory=dict)
    """From the project's own lock."""
    ties: dict[str, PackageIndex] = field(default_factory=dict)
    """Packages that the project ties to one index."""
    settings: dict[str, Any] = field(default_factory=dict)
    """For uv."""
    uv_project: UvProject | None = None
    is_exported: bool = False
    """Whether `pinned` is all that the tool would install."""
    files_read: Sequence[Path] = ()
    notes: list[str] = field(default_factory=list)
    conflicts: dict[str, str] = field(default_factory=dict)
    """The pins that a resolution had to let go, and why, so that the next need not try them."""


def collect_requirements(project: Project, uv: UvRunner) -> ProjectRequirements:
    if project.refusals:
        more = len(project.refusals) - 1
        raise EzpzError(project.refusals[0] + (f"; {more} more lines are alike" if more else ""))
    root, python = project.root, project.python_to_lock
    found = ProjectRequirements([*project.packages], [*project.constraints], [*project.indexes])
    found.notes += project.notes
    if project.allows_prereleases:
        found.settings["prerelease"] = "allow"
    for file in project.pylocks:
        found.pinned |= with_absolute_paths(read_tool_lock(read_toml(file), file, python), root)
    if not project.tool:
        found.name = dependencies.read_package_name(root) or ""
        return found

    declared = read_declared_dependencies(root, python, project.extras, uv)
    found.name, found.version = declared.name, declared.version
    found.files_read = declared.files_read
    _check_python(project, declared, found)
    is_uvs_lock = project.own_lock is not None and project.own_lock.name == "uv.lock"
    lock = read_toml(project.own_lock) if project.own_lock and not is_uvs_lock else {}
    extras, groups = _selection(project, declared, lock)
    found.declared = declared.select(extras, groups)
    found.packages += found.declared
    found.imported = sorted({*map(requirement_name, declared.select(extras, ()))} - {""})
    if project.own_lock and not is_uvs_lock:
        pinned = read_tool_lock(lock, project.own_lock, python, extras, groups)
        found.pinned |= with_absolute_paths(pinned, project.own_lock.parent)
    if project.tool == "uv":
        _add_uvs(found, UvProject(root, python, extras, groups, uv), root, is_uvs_lock)
    elif project.tool == "poetry":
        _add_poetrys(found, declared, root)
    elif project.tool == "pdm":
        _add_pdms(found, root)
    if project.tool in ("poetry", "pdm") and lock:
        # Their older locks do not say which packages a group or an extra needs.
        tells = "packages" in lock or all("groups" in one for one in toml_list(lock, "package"))
        found.is_exported = tells and _has_all(found)
    return found


def _check_python(
    project: Project, declared: DeclaredDependencies, found: ProjectRequirements
) -> None:
    if (python := project.python_to_lock) in declared.pythons:
        return
    cause = f"the project is for Python {declared.python}"
    if declared.pythons:
        raise EzpzError(
            f'{cause}, not {python}; write python = "{declared.pythons[0]}" in {PROJECT_FILE}'
        )
    if project.own_lock:
        raise EzpzError(
            f"{cause}, and so is {project.own_lock.name}, but ezpz needs 3.11 or newer; "
            f"allow that in {dependencies.PYPROJECT_FILE}, and lock the project again"
        )
    found.notes.append(f"{cause}, and gets {python}, since ezpz needs 3.11 or newer")


def _selection(
    project: Project, declared: DeclaredDependencies, lock: Mapping[str, Any]
) -> tuple[list[str], list[str]]:
    """Return the extras and the dependency groups to install."""
    extras, groups = list(project.extras), list(declared.default_groups)
    if project.groups is not None:
        return extras, list(project.groups)
    if project.tool == "pdm" and lock:  # `pdm install` takes whatever was locked.
        names = get_nested(lock, "metadata", "groups") or [
            *toml_list(lock, "extras"),
            *toml_list(lock, "dependency-groups"),
        ]
        if locked := {canonicalize_name(str(name)) for name in names}:
            extras = extras or sorted(locked & declared.extras.keys())
            groups = sorted(locked & declared.groups.keys())
    return extras, groups


def _add_uvs(found: ProjectRequirements, project: UvProject, root: Path, is_locked: bool) -> None:
    settings, key = project.settings, "constraint-dependencies"
    found.uv_project = project
    found.settings |= {key: settings[key] for key in _UV_SETTINGS if key in settings}
    found.constraints += check_requirement_list(root, settings.get(key, []), key)
    for one in toml_list(settings, key := "override-dependencies"):
        found.overrides += (
            check_requirement_list(root, [one], key) if isinstance(one, str) else [one]
        )
    found.excludes = toml_list(settings, "exclude-dependencies")
    if is_locked:
        found.pinned |= project.export()
        found.is_exported = _has_all(found) and not project.is_lock_stale()


def _has_all(found: ProjectRequirements) -> bool:
    """Whether the project's lock has each package that the project names, from where it says."""
    excluded = {canonicalize_name(str(name)) for name in found.excludes}
    for line in found.declared:
        if (one := parse_requirement(line)) and (name := requirement_name(line)) not in excluded:
            pinned = found.pinned.get(name)
            if not pinned or (one.url and not pinned.place):
                return False
    return True


def _add_poetrys(found: ProjectRequirements, declared: DeclaredDependencies, root: Path) -> None:
    sources = {
        str(get_nested(one, "name")).lower(): PackageIndex(
            index_url_of(str(get_nested(one, "url")), root),
            str(get_nested(one, "name")),
            is_explicit=get_nested(one, "priority") == "explicit",
        )
        for one in toml_list(dependencies.read_pyproject(root), "tool", "poetry", "source")
        if get_nested(one, "url")
    }
    found.indexes += sources.values()
    for name in {*map(requirement_name, found.declared)} & declared.sources.keys():
        if (source := declared.sources[name].lower()) in sources:
            found.ties[name] = sources[source]
        elif source != "pypi":
            raise EzpzError(
                f"{name} is to come from the source {source}, which {dependencies.PYPROJECT_FILE} lacks; "
                "add it with `poetry source add`"
            )


def _add_pdms(found: ProjectRequirements, root: Path) -> None:
    pdm = toml_table(dependencies.read_pyproject(root), "tool", "pdm")
    names = {*map(requirement_name, found.declared)} - {""}
    for one in toml_list(pdm, "source"):
        if not (url := get_nested(one, "url")):
            raise EzpzError(
                f"PDM's source {get_nested(one, 'name')} has no url in {dependencies.PYPROJECT_FILE}; write it there"
            )
        index = PackageIndex(
            index_url_of(str(url).replace("file:///${PROJECT_ROOT}", root.as_uri()), root),
            str(get_nested(one, "name") or ""),
            is_flat=get_nested(one, "type") == "find_links",
            is_default=get_nested(one, "name") == "pypi",
        )
        found.indexes.append(index)
        for pattern in toml_list(one, "include_packages"):
            found.ties |= dict.fromkeys(fnmatch.filter(names, str(pattern).lower()), index)
    for name, versions in toml_table(pdm, "resolution", "overrides").items():
        text = str(versions).strip()
        sign = " @ " if "://" in text else "==" if text[:1].isdigit() else ""
        found.overrides += check_requirement_list(root, [name + sign + text], name)
    found.excludes = toml_list(pdm, "resolution", "excludes")
    if get_nested(pdm, "resolution", "allow-prereleases") or pdm.get("allow_prereleases"):
        found.settings["prerelease"] = "allow"
