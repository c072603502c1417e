"""Collects all that a project requires, as its own tool would install it: uv, Poetry, PDM or pip.

This may run the project's build backend, so it is done only for a new lock.
"""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ezpz.common.errors import EzpzError
from ezpz.common.text import get_nested, parse_toml, read_toml
from ezpz.images.recipe import Pins, normalize_package_name
from ezpz.project import dependencies as deps
from ezpz.project.config import Project
from ezpz.project.declared import DeclaredDependencies, read_declared_dependencies
from ezpz.project.dependencies import PackageIndex, as_index_url, toml_list, toml_table
from ezpz.project.tool_locks import ToolLock, ToolLockEntry, absolute_lock_paths, read_tool_lock
from ezpz.project.uv import UvFailed, UvResolver, UvRunner

# Those of uv's settings that a resolution from the project's pins still needs.
_UV_SETTINGS = (
    *("dependency-metadata", "extra-build-dependencies", "extra-build-variables"),
    *("build-constraint-dependencies", "prerelease", "keyring-provider", "allow-insecure-host"),
)
_UV_NO_SOLUTION = 1  # uv's exit status when it could try, and found no solution.


class UvProject:
    """Asks uv what `uv sync` would install in a project, without changing any of its files."""

    def __init__(
        self, root: Path, python: str, extras: Sequence[str], groups: Sequence[str], uv: UvRunner
    ) -> None:
        self._root, self._python, self._uv = root, python, uv
        self._top = top = deps.find_uv_workspace(root) or root
        self._selection = [*(f"--extra={x}" for x in extras), *(f"--group={x}" for x in groups)]
        own, shared = (toml_table(deps.read_pyproject(one), "tool", "uv") for one in (root, top))
        config = read_toml(top / "uv.toml") if (top / "uv.toml").is_file() else {}
        self.settings: dict[str, Any] = shared | config
        self.indexes = [*_uv_indexes(own, root), *_uv_indexes(self.settings, top)]
        self.members = deps.uv_workspace_members(top)
        self.has_torch_source = any("torch" in toml_table(one, "sources") for one in (own, shared))

    def export(self) -> ToolLock:
        """Return the packages that uv.lock has for the chosen extras and groups."""
        argv = ["export", "--frozen", "--format=pylock.toml", "--no-default-groups"]
        if self._top != self._root:
            argv.append(f"--package={deps.read_package_name(self._root)}")
        try:
            data = parse_toml(self._uv.run([*argv, *self._selection], self._top, {}), "uv's export")
        except UvFailed as error:
            raise EzpzError(
                f"uv cannot export uv.lock ({error.cause}); run `uv lock`, or correct `extras` "
                "and `groups` in ezpz.toml"
            ) from None
        entries = read_tool_lock(data, self._top / "uv.lock", self._python)
        return absolute_lock_paths(entries, self._top)

    def is_lock_stale(self) -> bool:
        """Whether uv says that uv.lock is out of date. With no suitable Python it cannot tell."""
        try:
            self._uv.run(["lock", "--check", "--offline"], self._root, {})
        except UvFailed as error:
            return error.status == _UV_NO_SOLUTION and "Failed to build" not in error.cause
        return False

    def resolve(
        self, resolver: UvResolver, preferred: Pins, option: str, settings: Mapping[str, Any]
    ) -> ToolLock:
        """Resolve a project's pyproject.toml with `uv pip compile` and one more `option`."""
        options = [deps.PYPROJECT_FILE, *self._selection, option]
        attempts = self._uv.index_variables_to_try(self.indexes)
        pins, origins = resolver.compile(options, preferred, attempts, self._root, settings)
        return {k: ToolLockEntry(v.version, v.url, origins.get(k, "")) for k, v in pins.items()}


def _uv_indexes(settings: Mapping[str, Any], folder: Path) -> list[PackageIndex]:
    found = [
        PackageIndex(
            as_index_url(str(get_nested(table, "url")), folder),
            get_nested(table, "name") or "",
            is_flat=get_nested(table, "format") == "flat",
            is_explicit=bool(get_nested(table, "explicit")),
            is_default=bool(get_nested(table, "default")),
        )
        for table in toml_list(settings, "index")
    ]
    if url := settings.get("index-url"):
        found.append(PackageIndex(as_index_url(str(url), folder), is_default=True))
    for key in ("extra-index-url", "find-links"):
        for url in toml_list(settings, key):
            found.append(PackageIndex(as_index_url(str(url), folder), is_flat=key == "find-links"))
    return found


@dataclass
class ProjectRequirements:
    """All that goes into resolving a project: its requirements, pins, indexes and overrides."""

    project: Project
    uv: UvRunner
    packages: list[str]  # From ezpz.toml, its files, and `declared`.
    constraints: list[str]
    indexes: list[PackageIndex]
    notes: list[str]
    name: str = ""  # Of the project's own package.
    version: str = ""
    declared: list[str] = field(default_factory=list)  # What the project's own package requires.
    imported: list[str] = field(default_factory=list)  # Their names, without dependency groups.
    overrides: list[Any] = field(default_factory=list)
    excludes: list[str] = field(default_factory=list)
    locked: ToolLock = field(default_factory=dict)  # From the lock of the project's own tool.
    is_fully_locked: bool = False  # Whether `locked` is all that the tool would install.
    ties: dict[str, PackageIndex] = field(default_factory=dict)  # Each package's only index.
    uv_settings: dict[str, Any] = field(default_factory=dict)
    uv_project: UvProject | None = None
    files_read: Sequence[Path] = ()  # Lists of requirements that the build backend opened.
    conflicts: dict[str, str] = field(default_factory=dict)
    """The pins that a resolution had to drop, and why. Later resolutions do not try them again."""


def collect_requirements(project: Project, uv: UvRunner) -> ProjectRequirements:
    """Gather a project's requirements from ezpz.toml, the files it names, and uv, Poetry or PDM."""
    root, python, listed = project.root, project.python_to_lock, project.listed
    if listed.refusals:
        more = len(listed.refusals) - 1
        raise EzpzError(listed.refusals[0] + (f"; {more} more lines are alike" if more else ""))
    found = ProjectRequirements(
        project, uv, project.packages, [*listed.constraints], [*listed.indexes], [*listed.notes]
    )
    if listed.allows_prereleases:
        found.uv_settings["prerelease"] = "allow"
    for pylock in listed.pylocks:
        found.locked |= absolute_lock_paths(read_tool_lock(read_toml(pylock), pylock, python), root)
    if not project.tool:
        found.name = deps.read_package_name(root) or ""
        return found

    declared = read_declared_dependencies(root, python, project.extras, uv)
    found.name, found.version = declared.name, declared.version
    found.files_read = declared.files_read
    _check_python(found, declared)
    file = project.tool_lock
    has_uv_lock = file is not None and file.name == "uv.lock"
    lock = read_toml(file) if file and not has_uv_lock else {}
    extras, groups = _choose_extras_and_groups(project, declared, lock)
    found.declared = declared.select(extras, groups)
    found.packages += found.declared
    found.imported = sorted({*map(deps.requirement_name, declared.select(extras, ()))} - {""})
    if file and not has_uv_lock:
        entries = read_tool_lock(lock, file, python, extras, groups)
        found.locked |= absolute_lock_paths(entries, file.parent)
    if project.tool == "uv":
        _add_uv_settings(found, UvProject(root, python, extras, groups, uv), root, has_uv_lock)
    elif project.tool == "poetry":
        _add_poetry_sources(found, declared.sources, root)
    elif project.tool == "pdm":
        _add_pdm_settings(found, root)
    if project.tool in ("poetry", "pdm") and lock:
        # Their older locks do not say which packages a group or an extra needs.
        has_groups = all("groups" in one for one in toml_list(lock, "package"))
        found.is_fully_locked = ("packages" in lock or has_groups) and _is_all_locked(found)
    return found


def _check_python(found: ProjectRequirements, declared: DeclaredDependencies) -> None:
    python, tool_lock = found.project.python_to_lock, found.project.tool_lock
    cause = f"the project is for Python {declared.python}"
    if python in declared.pythons:
        return
    if declared.pythons:
        remedy = f'write python = "{declared.pythons[0]}" in ezpz.toml'
        raise EzpzError(f"{cause}, not {python}; {remedy}")
    if tool_lock:
        raise EzpzError(
            f"{cause}, and so is {tool_lock.name}, but ezpz needs 3.11 or newer; "
            "allow that in pyproject.toml, and lock the project again"
        )
    found.notes.append(f"{cause}, and gets {python}, since ezpz needs 3.11 or newer")


def _choose_extras_and_groups(
    project: Project, declared: DeclaredDependencies, lock: Mapping[str, Any]
) -> tuple[list[str], list[str]]:
    if project.groups is not None:
        return project.extras, list(project.groups)
    if project.tool == "pdm":  # `pdm install` takes whatever was locked.
        names = get_nested(lock, "metadata", "groups")
        names = names or [*toml_list(lock, "extras"), *toml_list(lock, "dependency-groups")]
        if locked := {normalize_package_name(str(name)) for name in names}:
            extras = project.extras or sorted(locked & declared.extras.keys())
            return extras, sorted(locked & declared.groups.keys())
    return project.extras, list(declared.default_groups)


def _is_all_locked(found: ProjectRequirements) -> bool:
    """Whether the tool's lock has each package that the project declares, from where it says."""
    excluded = {normalize_package_name(str(name)) for name in found.excludes}
    for line in found.declared:
        requirement, name = deps.parse_requirement(line), deps.requirement_name(line)
        if requirement and name not in excluded:
            entry = found.locked.get(name)
            if not entry or (requirement.url and not entry.url):
                return False
    return True


def _add_uv_settings(found: ProjectRequirements, uv: UvProject, root: Path, has_lock: bool) -> None:
    found.uv_project = uv
    found.uv_settings |= {key: uv.settings[key] for key in _UV_SETTINGS if key in uv.settings}
    key = "constraint-dependencies"
    found.constraints += deps.check_requirement_list(root, uv.settings.get(key, []), key)
    key = "override-dependencies"
    for one in toml_list(uv.settings, key):
        is_line = isinstance(one, str)
        found.overrides += deps.check_requirement_list(root, [one], key) if is_line else [one]
    found.excludes = toml_list(uv.settings, "exclude-dependencies")
    if has_lock:
        found.locked |= uv.export()
        found.is_fully_locked = _is_all_locked(found) and not uv.is_lock_stale()


def _add_poetry_sources(found: ProjectRequirements, sources: Mapping[str, str], root: Path) -> None:
    indexes = {}
    for table in toml_list(deps.read_pyproject(root), "tool", "poetry", "source"):
        if get_nested(table, "url"):
            url, name = as_index_url(str(table["url"]), root), str(table.get("name"))
            is_explicit = table.get("priority") == "explicit"
            indexes[name.lower()] = PackageIndex(url, name, is_explicit=is_explicit)
    found.indexes += indexes.values()
    for name in {*map(deps.requirement_name, found.declared)} & sources.keys():
        source = sources[name].lower()
        if source in indexes:
            found.ties[name] = indexes[source]
        elif source != "pypi":
            raise EzpzError(
                f"{name} is to come from the source {source}, which pyproject.toml lacks; "
                "add it with `poetry source add`"
            )


def _add_pdm_settings(found: ProjectRequirements, root: Path) -> None:
    pdm = toml_table(deps.read_pyproject(root), "tool", "pdm")
    names = {*map(deps.requirement_name, found.declared)} - {""}
    for table in toml_list(pdm, "source"):
        url, name = get_nested(table, "url"), get_nested(table, "name")
        if not url:
            raise EzpzError(f"PDM's source {name} has no url in pyproject.toml; write it there")
        url = as_index_url(str(url).replace("file:///${PROJECT_ROOT}", root.as_uri()), root)
        is_flat = table.get("type") == "find_links"
        index = PackageIndex(url, str(name or ""), is_flat=is_flat, is_default=name == "pypi")
        found.indexes.append(index)
        for pattern in toml_list(table, "include_packages"):
            found.ties |= dict.fromkeys(fnmatch.filter(names, str(pattern).lower()), index)
    for name, versions in toml_table(pdm, "resolution", "overrides").items():
        text = str(versions).strip()
        if "://" in text:
            text = f" @ {text}"
        elif text[:1].isdigit():
            text = f"=={text}"
        found.overrides += deps.check_requirement_list(root, [name + text], name)
    found.excludes = toml_list(pdm, "resolution", "excludes")
    if get_nested(pdm, "resolution", "allow-prereleases") or pdm.get("allow_prereleases"):
        found.uv_settings["prerelease"] = "allow"
