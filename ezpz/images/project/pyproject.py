"""`pyproject.toml`: the dependencies, and uv's sources for those that are in no index."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from packaging.markers import InvalidMarker, Marker
from packaging.utils import canonicalize_name

from ezpz.errors import EzpzError, did_you_mean
from ezpz.images.project.needs import Needs, as_path, checked, holds, is_known_index, name_in, parse
from ezpz.text import dig, line_of, read_toml

FILE = "pyproject.toml"


def read_pyproject(root: Path) -> dict[str, Any]:
    return read_toml(root / FILE) if (root / FILE).is_file() else {}


def lists_dependencies(root: Path) -> bool:
    data = read_pyproject(root)
    is_dynamic = "dependencies" in (dig(data, "project", "dynamic") or ())
    return "project" in data and (not is_dynamic or bool(_dependency_files(data)))


def _dependency_files(data: Mapping[str, Any]) -> list[str]:
    files = dig(data, "tool", "setuptools", "dynamic", "dependencies", "file") or []
    return [files] if isinstance(files, str) else files


def add_dependencies(root: Path, extras: Iterable[str], needs: Needs) -> None:
    from ezpz.images.project.requirements import read_requirements

    data = read_toml(root / FILE)
    if not lists_dependencies(root):
        raise EzpzError(f"{FILE} lists no [project] dependencies; name them under packages")
    needs.uses_pyproject = True
    for name in _dependency_files(data):
        if (file := (root / name).resolve()) not in needs.files_read:
            needs.files_read.add(file)
            read_requirements(file, root, needs)
    optional = dig(data, "project", "optional-dependencies") or {}
    optional = {canonicalize_name(extra): lines for extra, lines in optional.items()}
    waiting: list[str | None] = [None, *map(canonicalize_name, extras)]
    overrides = _uv_lines(data, "override-dependencies", root)
    overridden = {name_in(line): line for line in overrides}
    needs.constraints += [*_uv_lines(data, "constraint-dependencies", root), *overrides]
    for extra in waiting:
        if extra is not None and extra not in optional:
            hint = did_you_mean(extra, list(optional)) if optional else "leave extras out"
            raise EzpzError(f"{FILE} has no extra {extra}; {hint}")
        lines = optional[extra] if extra else dig(data, "project", "dependencies") or []
        if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
            place = line_of(root / FILE, extra or "dependencies")
            raise EzpzError(f'{place}: that is no list of texts; write ["a", "b>=1"]')
        for line in lines:
            _check(line, root)
            if (requirement := parse(line)) and name_in(line) == own_name(root):
                waiting += set(map(canonicalize_name, requirement.extras)) - set(waiting)
            else:
                needs.packages.append(overridden.get(name_in(line)) or line)


def _uv_lines(data: Mapping[str, Any], key: str, root: Path) -> list[str]:
    lines = [str(line) for line in dig(data, "tool", "uv", key) or ()]
    for line in lines:
        _check(line, root)
    return lines


def own_name(root: Path) -> str | None:
    name = dig(read_pyproject(root), "project", "name")
    return canonicalize_name(str(name)) if name else None


def workspace_of(root: Path) -> Path | None:
    """Return the top of the uv workspace that `root` is a member of."""
    for folder in root.parents:
        if os.access(folder / FILE, os.R_OK):
            members = dig(read_pyproject(folder), "tool", "uv", "workspace", "members") or ()
            if any(root in folder.glob(pattern) for pattern in members):
                return folder
    return None


def refuse_what_needs_a_lock(root: Path) -> None:
    """Without the project's lock, nothing shows whether a stranger's package has such a name."""
    data = read_pyproject(root)
    urls = {dig(one, "name"): dig(one, "url") for one in dig(data, "tool", "uv", "index") or ()}
    for name, sources in (dig(data, "tool", "uv", "sources") or {}).items():
        for source in sources if isinstance(sources, list) else [sources]:
            if (url := urls.get(dig(source, "index"))) and not is_known_index(str(url)):
                raise EzpzError(
                    f"{line_of(root / FILE, f'{name} =')}: {name} comes from an index of its own; "
                    "run `uv lock`, and add that index to pip's configuration"
                )
    for name, source in (dig(data, "tool", "poetry", "dependencies") or {}).items():
        if isinstance(source, dict) and source.keys() & {"git", "path", "url", "source"}:
            raise EzpzError(
                f"{line_of(root / FILE, f'{name} =')}: only Poetry reads where {name} comes from; "
                "run `poetry lock` first"
            )


def _check(line: str, root: Path) -> None:
    try:
        checked(line, FILE)
    except EzpzError:
        checked(line, line_of(root / FILE, line))


def uv_sources(root: Path, python: str) -> dict[str, str]:
    """Return a URL or a path for each package in `[tool.uv.sources]` that is in no index."""
    data, places = read_pyproject(root), {}
    for name, sources in (dig(data, "tool", "uv", "sources") or {}).items():
        for source in sources if isinstance(sources, list) else [sources]:
            try:
                if holds(Marker(source["marker"]) if "marker" in source else None, python):
                    places[str(canonicalize_name(name))] = _place(root, data, name, source)
            except (InvalidMarker, TypeError, AttributeError):
                place = line_of(root / FILE, f"{name} =")
                raise EzpzError(f"{place}: uv cannot read this source; correct it") from None
    return {name: place for name, place in places.items() if place}


def _place(root: Path, data: Mapping[str, Any], name: str, source: Mapping[str, Any]) -> str:
    inside = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
    if "git" in source:
        reference = source.get("rev") or source.get("tag") or source.get("branch")
        address = "git+" + source["git"].removeprefix("git+")
        return f"{address}@{reference}{inside}" if reference else address + inside
    if "url" in source:
        return f"{source['url']}{inside}"
    if "path" in source:
        return as_path(source["path"])
    for pattern in dig(data, "tool", "uv", "workspace", "members") or ():
        for member in root.glob(pattern) if source.get("workspace") else ():
            if own_name(member) == canonicalize_name(name):
                return f"./{member.relative_to(root)}"
    return ""
