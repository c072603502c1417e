"""What locks of formats 1 and 2 hashed of a pyproject.toml, to tell if one is still current.

Nothing is resolved from this.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from ezpz.common.text import get_nested
from ezpz.project import dependencies
from ezpz.project.dependencies import (
    ListedDependencies,
    as_path_requirement,
    marker_applies,
    parse_requirement,
    read_requirements_file,
    requirement_name,
)


class Inputs(NamedTuple):
    packages: list[str]
    constraints: list[str]
    sources: list[tuple[str, str]]
    own_lock: Path | None


def read_as_then(root: Path, mentions: Sequence[Sequence[str]], python: str) -> Inputs:
    try:
        return _read(root, mentions, python)
    except (AttributeError, KeyError, TypeError, ValueError):  # No lock was made from such a file.
        return Inputs(["unreadable"], [], [], None)


def _read(root: Path, mentions: Sequence[Sequence[str]], python: str) -> Inputs:
    data, needs = dependencies.read_pyproject(root), ListedDependencies()
    files = get_nested(data, "tool", "setuptools", "dynamic", "dependencies", "file") or []
    if "project" not in data or (
        "dependencies" in data["project"].get("dynamic", ()) and not files
    ):
        return Inputs([], [], [], None)
    for name in [files] if isinstance(files, str) else files:
        read_requirements_file(root / name, root, needs)
    settings = get_nested(data, "tool", "uv") or {}
    overrides = settings.get("override-dependencies", [])
    overridden = {requirement_name(line): line for line in overrides}
    optional = data["project"].get("optional-dependencies", {})
    lists = {canonicalize_name(extra): lines for extra, lines in optional.items()}
    for extras in mentions:
        needs.constraints += [*settings.get("constraint-dependencies", []), *overrides]
        waiting = [None, *map(canonicalize_name, extras)]
        for extra in waiting:
            for line in lists[extra] if extra else data["project"].get("dependencies", []):
                if (requirement := parse_requirement(line)) and requirement_name(
                    line
                ) == dependencies.read_package_name(root):
                    waiting += set(map(canonicalize_name, requirement.extras)) - set(waiting)
                else:
                    needs.packages.append(overridden.get(requirement_name(line)) or line)
    places = {
        str(canonicalize_name(name)): _place(root, settings, name, source)
        for name, sources in settings.get("sources", {}).items()
        for source in (sources if isinstance(sources, list) else [sources])
        if marker_applies(Marker(source["marker"]) if "marker" in source else None, python)
    }
    locks = [root / name for name in ("uv.lock", "pylock.toml", "poetry.lock")]
    locks.append((dependencies.find_uv_workspace(root) or root) / "uv.lock")
    return Inputs(
        needs.packages,
        needs.constraints,
        [(name, place) for name, place in places.items() if place],
        next((file for file in locks if file.is_file()), None),
    )


def _place(root: Path, settings: Mapping[str, Any], name: str, source: Mapping[str, Any]) -> str:
    inside = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
    if "git" in source:
        reference = source.get("rev") or source.get("tag") or source.get("branch")
        address = "git+" + source["git"].removeprefix("git+")
        return f"{address}@{reference}{inside}" if reference else address + inside
    if "url" in source:
        return f"{source['url']}{inside}"
    if "path" in source:
        return as_path_requirement(source["path"])
    for pattern in get_nested(settings, "workspace", "members") or ():
        for member in root.glob(pattern) if source.get("workspace") else ():
            if dependencies.read_package_name(member) == canonicalize_name(name):
                return f"./{member.relative_to(root)}"
    return ""
