"""What a project's own tool would install. Asking it may run the project's code."""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from ezpz.common.errors import EzpzError
from ezpz.common.text import get_nested, read_toml
from ezpz.images.checkout import FILE
from ezpz.images.indexes import Index, as_url
from ezpz.images.project import pyproject
from ezpz.images.project.declared import Declared, read_declared
from ezpz.images.project.needs import name_in, parse
from ezpz.images.project.pinned import Pinned, anchored, read_pinned
from ezpz.images.project.pyproject import items, requirement_lines, table
from ezpz.images.project.reading import Project
from ezpz.images.project.uv_project import UvProject
from ezpz.images.uv_process import Uv

# Those of uv's settings that a resolution from the project's pins still needs.
_UV_SETTINGS = (
    *("dependency-metadata", "extra-build-dependencies", "extra-build-variables"),
    *("build-constraint-dependencies", "prerelease", "keyring-provider", "allow-insecure-host"),
)


@dataclass
class Installs:
    packages: list[str]
    """All requirements: those of ezpz.toml, its files, and the project itself."""
    constraints: list[str]
    indexes: list[Index]
    name: str = ""
    """The project's own."""
    version: str = ""
    declared: list[str] = field(default_factory=list)
    """Those of `packages` that the tool listed."""
    imported: list[str] = field(default_factory=list)
    """The names of those that the project's code needs, without its dependency groups."""
    overrides: list[Any] = field(default_factory=list)
    excludes: list[str] = field(default_factory=list)
    pinned: dict[str, Pinned] = field(default_factory=dict)
    """From the project's own lock."""
    ties: dict[str, Index] = field(default_factory=dict)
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


def ask_tool(project: Project, uv: Uv) -> Installs:
    if project.refusals:
        more = len(project.refusals) - 1
        raise EzpzError(project.refusals[0] + (f"; {more} more lines are alike" if more else ""))
    root, python = project.root, project.python_to_lock
    found = Installs([*project.packages], [*project.constraints], [*project.indexes])
    found.notes += project.notes
    if project.allows_prereleases:
        found.settings["prerelease"] = "allow"
    for file in project.pylocks:
        found.pinned |= anchored(read_pinned(read_toml(file), file, python), root)
    if not project.tool:
        found.name = pyproject.own_name(root) or ""
        return found

    declared = read_declared(root, python, project.extras, uv)
    found.name, found.version = declared.name, declared.version
    found.files_read = declared.files_read
    _check_python(project, declared, found)
    is_uvs_lock = project.own_lock is not None and project.own_lock.name == "uv.lock"
    lock = read_toml(project.own_lock) if project.own_lock and not is_uvs_lock else {}
    extras, groups = _selection(project, declared, lock)
    found.declared = declared.select(extras, groups)
    found.packages += found.declared
    found.imported = sorted({*map(name_in, declared.select(extras, ()))} - {""})
    if project.own_lock and not is_uvs_lock:
        pinned = read_pinned(lock, project.own_lock, python, extras, groups)
        found.pinned |= anchored(pinned, project.own_lock.parent)
    if project.tool == "uv":
        _add_uvs(found, UvProject(root, python, extras, groups, uv), root, is_uvs_lock)
    elif project.tool == "poetry":
        _add_poetrys(found, declared, root)
    elif project.tool == "pdm":
        _add_pdms(found, root)
    if project.tool in ("poetry", "pdm") and lock:
        # Their older locks do not say which packages a group or an extra needs.
        tells = "packages" in lock or all("groups" in one for one in items(lock, "package"))
        found.is_exported = tells and _has_all(found)
    return found


def _check_python(project: Project, declared: Declared, found: Installs) -> None:
    if (python := project.python_to_lock) in declared.pythons:
        return
    cause = f"the project is for Python {declared.python}"
    if declared.pythons:
        raise EzpzError(f'{cause}, not {python}; write python = "{declared.pythons[0]}" in {FILE}')
    if project.own_lock:
        raise EzpzError(
            f"{cause}, and so is {project.own_lock.name}, but ezpz needs 3.11 or newer; "
            f"allow that in {pyproject.FILE}, and lock the project again"
        )
    found.notes.append(f"{cause}, and gets {python}, since ezpz needs 3.11 or newer")


def _selection(
    project: Project, declared: Declared, lock: Mapping[str, Any]
) -> tuple[list[str], list[str]]:
    """Return the extras and the dependency groups to install."""
    extras, groups = list(project.extras), list(declared.default_groups)
    if project.groups is not None:
        return extras, list(project.groups)
    if project.tool == "pdm" and lock:  # `pdm install` takes whatever was locked.
        names = get_nested(lock, "metadata", "groups") or [
            *items(lock, "extras"),
            *items(lock, "dependency-groups"),
        ]
        if locked := {canonicalize_name(str(name)) for name in names}:
            extras = extras or sorted(locked & declared.extras.keys())
            groups = sorted(locked & declared.groups.keys())
    return extras, groups


def _add_uvs(found: Installs, project: UvProject, root: Path, is_locked: bool) -> None:
    settings, key = project.settings, "constraint-dependencies"
    found.uv_project = project
    found.settings |= {key: settings[key] for key in _UV_SETTINGS if key in settings}
    found.constraints += requirement_lines(root, settings.get(key, []), key)
    for one in items(settings, key := "override-dependencies"):
        found.overrides += requirement_lines(root, [one], key) if isinstance(one, str) else [one]
    found.excludes = items(settings, "exclude-dependencies")
    if is_locked:
        found.pinned |= project.export()
        found.is_exported = _has_all(found) and not project.is_lock_stale()


def _has_all(found: Installs) -> bool:
    """Whether the project's lock has each package that the project names, from where it says."""
    excluded = {canonicalize_name(str(name)) for name in found.excludes}
    for line in found.declared:
        if (one := parse(line)) and (name := name_in(line)) not in excluded:
            pinned = found.pinned.get(name)
            if not pinned or (one.url and not pinned.place):
                return False
    return True


def _add_poetrys(found: Installs, declared: Declared, root: Path) -> None:
    sources = {
        str(get_nested(one, "name")).lower(): Index(
            as_url(str(get_nested(one, "url")), root),
            str(get_nested(one, "name")),
            is_explicit=get_nested(one, "priority") == "explicit",
        )
        for one in items(pyproject.read_pyproject(root), "tool", "poetry", "source")
        if get_nested(one, "url")
    }
    found.indexes += sources.values()
    for name in {*map(name_in, found.declared)} & declared.sources.keys():
        if (source := declared.sources[name].lower()) in sources:
            found.ties[name] = sources[source]
        elif source != "pypi":
            raise EzpzError(
                f"{name} is to come from the source {source}, which {pyproject.FILE} lacks; "
                "add it with `poetry source add`"
            )


def _add_pdms(found: Installs, root: Path) -> None:
    pdm = table(pyproject.read_pyproject(root), "tool", "pdm")
    names = {*map(name_in, found.declared)} - {""}
    for one in items(pdm, "source"):
        if not (url := get_nested(one, "url")):
            raise EzpzError(
                f"PDM's source {get_nested(one, 'name')} has no url in {pyproject.FILE}; write it there"
            )
        index = Index(
            as_url(str(url).replace("file:///${PROJECT_ROOT}", root.as_uri()), root),
            str(get_nested(one, "name") or ""),
            is_flat=get_nested(one, "type") == "find_links",
            is_default=get_nested(one, "name") == "pypi",
        )
        found.indexes.append(index)
        for pattern in items(one, "include_packages"):
            found.ties |= dict.fromkeys(fnmatch.filter(names, str(pattern).lower()), index)
    for name, versions in table(pdm, "resolution", "overrides").items():
        text = str(versions).strip()
        sign = " @ " if "://" in text else "==" if text[:1].isdigit() else ""
        found.overrides += requirement_lines(root, [name + sign + text], name)
    found.excludes = items(pdm, "resolution", "excludes")
    if get_nested(pdm, "resolution", "allow-prereleases") or pdm.get("allow_prereleases"):
        found.settings["prerelease"] = "allow"
