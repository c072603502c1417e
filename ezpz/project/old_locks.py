"""Reads from a pyproject.toml what locks of formats 1 and 2 hashed, to tell if one is current.

Nothing is resolved from this, and its result must never change.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.markers import Marker

from ezpz.common.text import get_nested
from ezpz.images.recipe import normalize_package_name
from ezpz.project import dependencies as deps
from ezpz.project.dependencies import requirement_name

# The requirements, the constraints, each package's own source, and the lock of the project's tool.
_Inputs = tuple[list[str], list[str], list[tuple[str, str]], Path | None]


def read_old_lock_inputs(root: Path, references: Sequence[Sequence[str]], python: str) -> _Inputs:
    """Return the inputs that an old ezpz.lock hashed. `references` are the extras of `-e .`."""
    try:
        return _read(root, references, python)
    except (AttributeError, KeyError, TypeError, ValueError):  # No lock was made from such a file.
        return ["unreadable"], [], [], None


def _read(root: Path, references: Sequence[Sequence[str]], python: str) -> _Inputs:
    data, found = deps.read_pyproject(root), deps.ListedDependencies(root)
    project, own_name = data.get("project"), deps.read_package_name(root)
    files = get_nested(data, "tool", "setuptools", "dynamic", "dependencies", "file") or []
    if project is None or ("dependencies" in project.get("dynamic", ()) and not files):
        return [], [], [], None
    for name in [files] if isinstance(files, str) else files:
        deps.read_requirements_file(root / name, found)
    uv = get_nested(data, "tool", "uv") or {}
    overrides = uv.get("override-dependencies", [])
    overridden = {requirement_name(line): line for line in overrides}
    optional = project.get("optional-dependencies", {})
    by_extra = {normalize_package_name(extra): lines for extra, lines in optional.items()}
    for extras in references:
        found.constraints += [*uv.get("constraint-dependencies", []), *overrides]
        waiting = [None, *map(normalize_package_name, extras)]
        for extra in waiting:
            for line in by_extra[extra] if extra else project.get("dependencies", []):
                requirement = deps.parse_requirement(line)
                if requirement and requirement_name(line) == own_name:
                    waiting += set(map(normalize_package_name, requirement.extras)) - set(waiting)
                else:
                    found.packages.append(overridden.get(requirement_name(line)) or line)
    urls = {}
    for name, sources in uv.get("sources", {}).items():
        for source in sources if isinstance(sources, list) else [sources]:
            if "marker" not in source or deps.marker_applies(Marker(source["marker"]), python):
                urls[normalize_package_name(name)] = _source_url(root, uv, name, source)
    locks = [root / name for name in ("uv.lock", "pylock.toml", "poetry.lock")]
    locks.append((deps.find_uv_workspace(root) or root) / "uv.lock")
    lock = next((file for file in locks if file.is_file()), None)
    return found.packages, found.constraints, [one for one in urls.items() if one[1]], lock


def _source_url(root: Path, uv: Mapping[str, Any], name: str, source: Mapping[str, Any]) -> str:
    inside = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
    if "git" in source:
        reference = source.get("rev") or source.get("tag") or source.get("branch")
        address = "git+" + source["git"].removeprefix("git+")
        return f"{address}@{reference}{inside}" if reference else address + inside
    if "url" in source:
        return f"{source['url']}{inside}"
    if "path" in source:
        return deps.as_path_requirement(source["path"])
    for pattern in get_nested(uv, "workspace", "members") or ():
        for member in root.glob(pattern) if source.get("workspace") else ():
            if deps.read_package_name(member) == normalize_package_name(name):
                return f"./{member.relative_to(root)}"
    return ""
