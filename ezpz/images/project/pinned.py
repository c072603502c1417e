"""The versions in a project's own lock file: `uv.lock`, `pylock.toml` or `poetry.lock`."""

import collections
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from packaging.markers import Marker
from packaging.utils import canonicalize_name
from packaging.version import Version

from ezpz.errors import EzpzError
from ezpz.images.project.needs import as_path, holds
from ezpz.text import dig, line_of, read_toml

LOCK_FILES = ("uv.lock", "pylock.toml", "poetry.lock")


class Pinned(NamedTuple):
    version: str
    place: str = ""
    """A URL or a path, if it is from no index."""
    registry: str = ""
    hashes: frozenset[str] = frozenset()


def read_pinned(file: Path, python: str) -> dict[str, Pinned]:
    """Return the packages for Linux and this Python, without the project itself."""
    data, pinned = read_toml(file), dict[str, Pinned]()
    if not {"package", "packages", "lock-version"} & data.keys():
        raise EzpzError(
            f"{file.name} lists no packages; lock the project again, or remove the file"
        )
    for entry in data.get("package") or data.get("packages") or ():
        try:
            name, one = canonicalize_name(entry["name"]), _pinned(entry)
            if one.place in (".", "./") or not _applies(entry, python):
                continue
            version = Version(one.version or ("0" if one.place else entry["version"]))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            place = line_of(file, f'name = "{dig(entry, "name")}"')
            raise EzpzError(f"{place}: cannot read this package ({error}); lock again") from None
        if name not in pinned or version > Version(pinned[name].version or "0"):
            pinned[name] = one
    return pinned


def from_other_indexes(pinned: Mapping[str, Pinned]) -> set[str]:
    """A package of that name in the usual index may be a stranger's."""
    usual = collections.Counter(one.registry for one in pinned.values() if not one.place)
    return {
        name
        for name, one in pinned.items()
        if not one.place and one.registry != usual.most_common(1)[0][0]
    }


def _applies(entry: Mapping[str, Any], python: str) -> bool:
    markers = entry.get("resolution-markers") or entry.get("marker") or entry.get("markers")
    if isinstance(markers, dict):  # Poetry's, by group.
        markers = markers.get("main")
    markers = [markers] if isinstance(markers, str) else markers
    return not markers or any(holds(Marker(text), python) for text in markers)


def _pinned(entry: Mapping[str, Any]) -> Pinned:
    index = dig(entry, "source", "registry") or entry.get("index") or dig(entry, "source", "url")
    return Pinned(entry.get("version", ""), _place(entry), index or "", frozenset(_hashes(entry)))


def _hashes(entry: Mapping[str, Any]) -> Iterator[str]:
    for file in (entry.get("sdist"), *entry.get("wheels", ()), *entry.get("files", ())):
        if digest := dig(file, "hashes", "sha256"):
            yield f"sha256:{digest}"
        elif str(dig(file, "hash")).startswith("sha256:"):
            yield dig(file, "hash")


def _place(entry: Mapping[str, Any]) -> str:
    source = entry.get("source", {})
    if vcs := entry.get("vcs"):
        return _git(vcs["url"], vcs["commit-id"], vcs.get("subdirectory"))
    if source.get("type") == "git":
        return _git(source["url"], source["resolved_reference"], source.get("subdirectory"))
    if "git" in source:
        parts = urllib.parse.urlsplit(source["git"])
        inside = dict(urllib.parse.parse_qsl(parts.query)).get("subdirectory")
        return _git(source["git"].partition("#")[0].partition("?")[0], parts.fragment, inside)
    paths = [source.get(key) for key in ("editable", "virtual", "directory", "path")]
    paths += [dig(entry, "directory", "path"), dig(entry, "archive", "path")]
    if source.get("type") in ("directory", "file"):
        paths.append(source["url"])
    if path := next(filter(None, paths), None):
        return as_path(path)
    is_index = source.get("type") == "legacy"
    return str(dig(entry, "archive", "url") or ("" if is_index else source.get("url", "")))


def _git(url: str, commit: str, inside: str | None) -> str:
    return f"git+{url}@{commit}" + (f"#subdirectory={inside}" if inside else "")
