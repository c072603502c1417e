"""Finds the data that a job is likely to read or write, so that its container sees that too."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ezpz.node import path_variables
from ezpz.node.sight import Sight

_SEPARATORS = re.compile(r"[=,:\[\]'\"]")
_MARKS_OF_ENVIRONMENTS = frozenset({"pyvenv.cfg", "conda-meta"})
_PARTS_OF_SOFTWARE = frozenset({"bin", "lib", "lib64", "libexec", "include", "modulefiles"})
_SKIPPED = frozenset({".git", "__pycache__", "node_modules"})
_EVERYONES = ("/", "/tmp", "/var/tmp")
# On Lustre each folder and each link costs a round trip.
_MOST_FOLDERS, _MOST_ENTRIES, _MOST_IN_FOLDER = 200, 20_000, 2000
_MOST_LINKS, _MOST_WORDS = 200, 200


def show_data(
    sight: Sight,
    cwd: Path,
    project: Path | None,
    arguments: Sequence[str],
    env: Mapping[str, str],
    chosen_variables: Sequence[str],
) -> None:
    """`chosen_variables` are those that the user set for this job."""
    sight.show(cwd)
    named = [path for word in arguments[:_MOST_WORDS] for path in paths_in(word, cwd)]
    for name, value in env.items():
        if (name in chosen_variables or path_variables.DATA.fullmatch(name)) and value.startswith(
            "/"
        ):
            named += paths_in(value, cwd)
    for path in dict.fromkeys(named):
        sight.show(path, may_be_new=True)
        # A model's folder in Hugging Face's cache holds only links.
        for link in _links_in(path, levels=2 if "snapshots" in path.parts else 1):
            sight.show(link)
    cache = Path(env.get("XDG_CACHE_HOME") or Path(env.get("HOME", "/"), ".cache"))
    for folder in dict.fromkeys(filter(None, [project, cwd, cache])):
        sight.show(folder)
        for link in _links_in(folder, levels=2):
            sight.show(link)
    # Unseen, such a variable would be dropped, and the program would take its default instead.
    for path in _paths_in_other_variables(env):
        if sight.leaves_at(path) and not _is_sites_software(path):
            sight.show(path)


def _paths_in_other_variables(env: Mapping[str, str]) -> Iterator[Path]:
    """Yield the paths outside the system's folders in variables that ezpz has no rule for."""
    known = (path_variables.SOFTWARE, path_variables.CA_BUNDLES)
    for name, value in sorted(env.items()):
        if path_variables.is_users_place(name) or any(kind.fullmatch(name) for kind in known):
            continue
        if value.startswith("/"):
            paths = paths_in(value, Path("/"))
            yield from (path for path in paths if not path_variables.SYSTEM_PATH.match(str(path)))


def _is_sites_software(path: Path) -> bool:
    """Whether it is an installation or a part of one, which the user cannot change."""
    if os.access(path, os.W_OK):
        return False
    is_whole = any(os.path.isdir(path / part) for part in _PARTS_OF_SOFTWARE)  # noqa: PTH112 (never raises)
    return is_whole or not _PARTS_OF_SOFTWARE.isdisjoint(path.parts)


def paths_in(word: str, cwd: Path) -> Iterator[Path]:
    """Yield what may be a path: the word, or a value in `--data=A`, `data.files=[A,B]` or `A,B`."""
    if "\n" in word or "\0" in word or "://" in word.replace("file://", "") or len(word) > 4096:
        return
    whole = [
        text for text in (word, word.partition("=")[2]) if text and os.path.lexists(cwd / text)
    ]
    for text in whole or _SEPARATORS.split(word.replace("file://", "")):
        if text.startswith(("/", "../")) or (
            text and os.path.lexists(cwd / text.partition("/")[0])
        ):
            yield cwd / text


def _links_in(top: Path, levels: int) -> Iterator[Path]:
    if str(top) in _EVERYONES:
        return
    waiting, entries_left, links_left = [(str(top), 1)], _MOST_ENTRIES, _MOST_LINKS
    for folder, level in itertools.islice(waiting, _MOST_FOLDERS):
        most = entries_left if level == 1 else min(_MOST_IN_FOLDER, entries_left)
        try:
            with os.scandir(folder) as listing:
                entries = list(itertools.islice(listing, most))
        except OSError:
            continue
        entries_left -= len(entries)
        if any(entry.name in _MARKS_OF_ENVIRONMENTS for entry in entries):
            continue
        links = sorted(entry.path for entry in entries if entry.is_symlink())[:links_left]
        links_left -= len(links)
        yield from (Path(link) for link in links if not os.path.lexists(f"{link}/pyvenv.cfg"))
        if level < levels:
            below = (
                e for e in entries if e.is_dir(follow_symlinks=False) and e.name not in _SKIPPED
            )
            waiting += sorted((entry.path, level + 1) for entry in below)


def unseen_in(failure: str, sight: Sight, cwd: Path) -> str | None:
    """Return what to bind, if the error names a path that only the host has."""
    quoted = re.findall(r"'([^']+)'|\"([^\"]+)\"|(?<![\w.:/])([\w.~-]*/[^\s'\":,;()]+)", failure)
    for text in (text for groups in quoted for text in groups if text):
        if text.startswith("/") or os.path.lexists(cwd / text.partition("/")[0]):
            sight.show(cwd / text.rstrip("."), may_be_new="Read-only" in failure)
    return next(iter(sight.added), None)
