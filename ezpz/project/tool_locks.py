"""The pins in a `pylock.toml`, which uv exports too, a `poetry.lock` or a `pdm.lock`."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from packaging.markers import Marker
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from ezpz.common.errors import EzpzError
from ezpz.common.text import get_nested, locate_in_file
from ezpz.project.dependencies import as_path_requirement, marker_applies


class ToolLockEntry(NamedTuple):
    version: str
    place: str = ""
    """A URL or a path, if it is from no index."""
    index_url: str = ""
    """If the lock tells."""
    hashes: frozenset[str] = frozenset()
    has_wheels: bool = True
    reference: str = ""
    """The branch or tag that a commit was taken from, if the lock tells."""


def read_tool_lock(
    data: Mapping[str, Any],
    file: Path,
    python: str,
    extras: Collection[str] = (),
    groups: Collection[str] | None = None,
) -> dict[str, ToolLockEntry]:
    """Return the packages in `file`, which holds `data`, that are for Linux and this Python.

    `groups` are in addition to the main one. By default they are those that the lock chooses.
    """
    if not {"package", "packages", "lock-version", "metadata"} & data.keys():
        raise EzpzError(
            f"{file.name} lists no packages; lock the project again, or remove the file"
        )
    pinned: dict[str, ToolLockEntry] = {}
    entries = data.get("package") or data.get("packages") or ()
    for entry in entries if isinstance(entries, list | tuple) else [entries]:
        try:
            chosen = {
                "main",
                "default",
                *(data.get("default-groups", ()) if groups is None else groups),
            }
            name, one = canonicalize_name(entry["name"]), _pinned(entry)
            if not _applies(entry, python, extras, chosen):
                continue
            version = Version(one.version or ("0" if one.place else entry["version"]))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            place = locate_in_file(file, f'name = "{get_nested(entry, "name")}"')
            raise EzpzError(f"{place}: cannot read this package ({error}); lock again") from None
        # Older locks do not say which of a package's versions is for Linux.
        if name not in pinned or version > Version(pinned[name].version or "0"):
            pinned[name] = one
    return pinned


def with_absolute_paths(
    pinned: Mapping[str, ToolLockEntry], folder: Path
) -> dict[str, ToolLockEntry]:
    """Return them with their paths, which start at `folder`, as URLs."""
    return {
        name: one._replace(place=Path(os.path.normpath(folder / one.place)).as_uri())
        if one.place.startswith((".", "/"))
        else one
        for name, one in pinned.items()
    }


def _applies(
    entry: Mapping[str, Any], python: str, extras: Collection[str], groups: Collection[str]
) -> bool:
    markers = entry.get("marker") or entry.get("markers") or ""
    if "groups" not in entry:
        conditions = [markers]
    else:  # Poetry's and PDM's. The latter counts extras among the groups.
        chosen = {canonicalize_name(name) for name in (*groups, *extras)}
        listed = [name for name in entry["groups"] if canonicalize_name(name) in chosen]
        conditions = [markers.get(one) if isinstance(markers, dict) else markers for one in listed]
    if not any(
        not text or marker_applies(Marker(text), python, extras, groups) for text in conditions
    ):
        return False
    if "groups" in entry:
        return True
    try:
        allowed = SpecifierSet(entry.get("python-versions") or entry.get("requires_python") or "")
    except InvalidSpecifier:  # Poetry's own syntax.
        return True
    return f"{python}.99" in allowed


def _pinned(entry: Mapping[str, Any]) -> ToolLockEntry:
    is_from_index = get_nested(entry, "source", "type") == "legacy"
    return ToolLockEntry(
        version=entry.get("version", ""),
        place="" if is_from_index else _place(entry),
        index_url=entry["source"]["url"] if is_from_index else _index(entry),
        hashes=frozenset(_hashes(entry)),
        has_wheels=_has_wheels(entry),
        reference=entry.get("ref")
        or get_nested(entry, "source", "reference")
        or get_nested(entry, "vcs", "requested-revision")
        or "",
    )


def _has_wheels(entry: Mapping[str, Any]) -> bool:
    if files := entry.get("files"):
        return any(".whl" in (file.get("file") or file["url"]) for file in files)
    return "sdist" not in entry or bool(entry.get("wheels"))


def _index(entry: Mapping[str, Any]) -> str:
    """A pylock.toml need not name the index, and then a file's address shows a private one."""
    file: Mapping[str, Any] = entry.get("sdist") or next(iter(entry.get("wheels", ())), {})
    folder = str(file.get("url") or file.get("path", "")).rpartition("/")[0]
    return str(entry.get("index") or ("" if ".pythonhosted.org/" in folder else folder))


def _hashes(entry: Mapping[str, Any]) -> Iterator[str]:
    for file in (entry.get("sdist"), *entry.get("wheels", ()), *entry.get("files", ())):
        if digest := get_nested(file, "hashes", "sha256"):
            yield f"sha256:{digest}"
        elif str(get_nested(file, "hash")).startswith("sha256:"):
            yield get_nested(file, "hash")


def _place(entry: Mapping[str, Any]) -> str:
    source = entry.get("source", {})
    if vcs := entry.get("vcs"):
        return _git(vcs["url"], vcs["commit-id"], vcs)
    if source.get("type") == "git":
        return _git(source["url"], source["resolved_reference"], source)
    if "git" in entry:
        return _git(entry["git"], entry["revision"], entry)
    paths = [
        get_nested(entry, "directory", "path"),
        get_nested(entry, "archive", "path"),
        entry.get("path"),
    ]
    if source.get("type") in ("directory", "file"):
        paths.append(source["url"])
    if path := next(filter(None, paths), None):
        return as_path_requirement(path)
    if "directory" in entry:
        return "."
    for holder in (entry.get("archive", {}), source, entry):
        if url := holder.get("url"):
            return str(url).replace("file:///${PROJECT_ROOT}", ".") + _subdirectory(holder)
    return ""


def _git(url: str, commit: str, holder: Mapping[str, Any]) -> str:
    if "://" not in url:  # As git@host:path
        url = "ssh://" + url.replace(":", "/", 1)
    return f"git+{url.removeprefix('git+')}@{commit}{_subdirectory(holder)}"


def _subdirectory(holder: Mapping[str, Any]) -> str:
    return f"#subdirectory={holder['subdirectory']}" if holder.get("subdirectory") else ""
