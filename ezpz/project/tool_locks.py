"""Reads other tools' lock files: poetry.lock, pdm.lock, and pylock.toml, which uv exports too."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from packaging.markers import Marker
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from ezpz.common.errors import EzpzError
from ezpz.common.text import get_nested, locate_in_file
from ezpz.images.recipe import normalize_package_name
from ezpz.project.dependencies import as_path_requirement, marker_applies


class ToolLockEntry(NamedTuple):
    """One package in the lock file of uv, Poetry or PDM."""

    version: str
    url: str = ""  # A URL or a path, if the package comes from no index.
    index_url: str = ""  # Empty unless the lock tells.
    hashes: frozenset[str] = frozenset()
    has_wheels: bool = True
    git_ref: str = ""  # The branch or tag that a commit was taken from, if the lock tells.


ToolLock = dict[str, ToolLockEntry]  # By the packages' normalized names.


def read_tool_lock(
    data: Mapping[str, Any],
    file: Path,
    python: str,
    extras: Collection[str] = (),
    groups: Collection[str] | None = None,
) -> ToolLock:
    """Return the packages for Linux and this Python in a parsed uv, Poetry, PDM or pylock file.

    `groups` are installed besides the main one. By default they are those that the lock chooses.
    """
    if not {"package", "packages", "lock-version", "metadata"} & data.keys():
        remedy = "lock the project again, or remove the file"
        raise EzpzError(f"{file.name} lists no packages; {remedy}")
    found: ToolLock = {}
    tables = data.get("package") or data.get("packages") or ()
    for table in tables if isinstance(tables, list | tuple) else [tables]:
        try:
            chosen = data.get("default-groups", ()) if groups is None else groups
            name, entry = normalize_package_name(table["name"]), _read_entry(table)
            if not _applies(table, python, extras, {"main", "default", *chosen}):
                continue
            version = Version(entry.version or ("0" if entry.url else table["version"]))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            location = locate_in_file(file, f'name = "{get_nested(table, "name")}"')
            raise EzpzError(f"{location}: cannot read this package ({error}); lock again") from None
        # Older locks do not say which of a package's versions is for Linux.
        if name not in found or version > Version(found[name].version or "0"):
            found[name] = entry
    return found


def absolute_lock_paths(lock: ToolLock, folder: Path) -> ToolLock:
    """Return lock file entries with their paths, relative to `folder`, turned into file: URLs."""
    return lock | {
        name: entry._replace(url=Path(os.path.normpath(folder / entry.url)).as_uri())
        for name, entry in lock.items()
        if entry.url.startswith((".", "/"))
    }


def _applies(
    table: Mapping[str, Any], python: str, extras: Collection[str], groups: Collection[str]
) -> bool:
    markers = table.get("marker") or table.get("markers") or ""

    def holds(marker: Any) -> bool:
        return not marker or marker_applies(Marker(marker), python, extras, groups)

    if "groups" in table:  # Poetry's and PDM's locks have these. PDM counts extras among them.
        chosen = {normalize_package_name(name) for name in (*groups, *extras)}
        listed = [name for name in table["groups"] if normalize_package_name(name) in chosen]
        return any(holds(markers.get(k) if isinstance(markers, dict) else markers) for k in listed)
    if not holds(markers):
        return False
    try:
        allowed = SpecifierSet(table.get("python-versions") or table.get("requires_python") or "")
    except InvalidSpecifier:  # Poetry has a syntax of its own.
        return True
    return f"{python}.99" in allowed


def _read_entry(table: Mapping[str, Any]) -> ToolLockEntry:
    is_from_index = get_nested(table, "source", "type") == "legacy"
    git_ref = table.get("ref") or get_nested(table, "source", "reference")
    return ToolLockEntry(
        version=table.get("version", ""),
        url="" if is_from_index else _url(table),
        index_url=table["source"]["url"] if is_from_index else _index_url(table),
        hashes=frozenset(_hashes(table)),
        has_wheels=_has_wheels(table),
        git_ref=git_ref or get_nested(table, "vcs", "requested-revision") or "",
    )


def _has_wheels(table: Mapping[str, Any]) -> bool:
    if files := table.get("files"):
        return any(".whl" in (file.get("file") or file["url"]) for file in files)
    return "sdist" not in table or bool(table.get("wheels"))


def _index_url(table: Mapping[str, Any]) -> str:
    # A pylock.toml need not name the index, but then a file's address gives a private one away.
    file: Mapping[str, Any] = table.get("sdist") or next(iter(table.get("wheels", ())), {})
    folder = str(file.get("url") or file.get("path", "")).rpartition("/")[0]
    return str(table.get("index") or ("" if ".pythonhosted.org/" in folder else folder))


def _hashes(table: Mapping[str, Any]) -> Iterator[str]:
    for file in (table.get("sdist"), *table.get("wheels", ()), *table.get("files", ())):
        if digest := get_nested(file, "hashes", "sha256"):
            yield f"sha256:{digest}"
        elif str(get_nested(file, "hash")).startswith("sha256:"):
            yield get_nested(file, "hash")


def _url(table: Mapping[str, Any]) -> str:
    source = table.get("source", {})
    if vcs := table.get("vcs"):
        return _git_url(vcs["url"], vcs["commit-id"]) + _subdirectory(vcs)
    if source.get("type") == "git":
        return _git_url(source["url"], source["resolved_reference"]) + _subdirectory(source)
    if "git" in table:
        return _git_url(table["git"], table["revision"]) + _subdirectory(table)
    path = get_nested(table, "directory", "path") or get_nested(table, "archive", "path")
    path = path or table.get("path")
    if not path and source.get("type") in ("directory", "file"):
        path = source["url"]
    if path or "directory" in table:
        return as_path_requirement(path or ".")
    for holder in (table.get("archive", {}), source, table):
        if url := holder.get("url"):
            return str(url).replace("file:///${PROJECT_ROOT}", ".") + _subdirectory(holder)
    return ""


def _git_url(url: str, commit: str) -> str:
    if "://" not in url:  # As in git@host:path.
        url = "ssh://" + url.replace(":", "/", 1)
    return f"git+{url.removeprefix('git+')}@{commit}"


def _subdirectory(holder: Mapping[str, Any]) -> str:
    return f"#subdirectory={holder['subdirectory']}" if holder.get("subdirectory") else ""
