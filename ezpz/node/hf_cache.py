"""Sees which revisions of Hugging Face's repositories a job uses.

Its ranks' libraries tell what they were asked for, through `hook/hub_calls.py`. The kernel tells
which files of the cache were read in other ways. It cannot tell by whom, so it is asked only about
what was there when the job started.
"""

import collections
import contextlib
import os
import re
import struct
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from ezpz.common.text import InputError, read_text
from ezpz.node import hook
from ezpz.node.hook.hub_calls import NOTES

# MERGED ezpz.cluster.hub_cache
# Where Hugging Face's libraries keep what they download.


def _home(env: Mapping[str, str]) -> str:
    return env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (never raises)


def hf_hub_cache(env: Mapping[str, str]) -> Path:
    """It holds KIND--OWNER--NAME/{refs,snapshots,blobs}."""
    chosen = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE")
    return _expanded(chosen or f"{_home(env)}/hub")


def hf_datasets_cache(env: Mapping[str, str]) -> Path:
    """It holds OWNER___NAME/SUBSET/VERSION/REVISION, with prepared tables."""
    return _expanded(env.get("HF_DATASETS_CACHE") or f"{_home(env)}/datasets")


def cache_variables_for_home(home: str) -> dict[str, str]:
    cache = f"{home}/.cache"
    return {
        "HOME": home,
        "XDG_CACHE_HOME": cache,
        "HF_HOME": f"{cache}/huggingface",
        "HF_HUB_CACHE": f"{cache}/huggingface/hub",
        "HF_DATASETS_CACHE": f"{cache}/huggingface/datasets",
    }


# MERGED ezpz.node.hub_use
# Sees which revisions of Hugging Face's repositories a job uses.
#
# Its ranks' libraries tell what they were asked for, through `hook/hub_calls.py`. The kernel tells
# which files of the cache were read in other ways. It cannot tell by whom, so it is asked only about
# what was there when the job started.

_IN_CLOSE_NOWRITE, _IN_ISDIR = 0x10, 0x40000000
_EVENT = struct.Struct("iIII")
_REVISION = r"[0-9a-f]{40}"
_NAME = r"\w[\w.-]{0,200}"
_READ_SECONDS = 0.5

Used = dict[str, dict[str, str | None]]
"""By a repository's folder: each revision, with the branch or tag that led to it."""


class HfCacheWatcher:
    def __init__(self, env: Mapping[str, str], run_folder: Path | None = None) -> None:
        self._hub, self._datasets = hf_hub_cache(env), hf_datasets_cache(env)
        self._notes = run_folder and hook.hook_folder(run_folder) / NOTES
        self._watched: dict[int, Path] = {}
        self._read_in: dict[Path, set[str]] = collections.defaultdict(set)
        self._snapshots: list[Path] = []
        self._tables: list[Path] = []
        """The folders in which `datasets` has prepared a revision."""
        self._refs: dict[Path, str] = {}
        """As they were at the start, since someone else's download may move them."""
        self.is_watching, self._has_ended = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def _watch(self) -> None:
        events = None
        with contextlib.suppress(OSError, AttributeError):  # Only Linux has inotify.
            self._snapshots = _revisions(self._hub, "*--*/snapshots/*")
            self._tables = _revisions(self._datasets, "*/*/*/*")
            events = self._subscribe() if self._snapshots or self._tables else None
        self.is_watching.set()
        if events is not None:
            while not self._has_ended.wait(_READ_SECONDS):
                self._read(events)
            self._read(events)
            os.close(events)

    def _subscribe(self) -> int | None:
        import ctypes

        libc = ctypes.CDLL(None)
        if (events := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
            return None

        def watch(folder: Path) -> None:
            number = libc.inotify_add_watch(events, os.fsencode(folder), _IN_CLOSE_NOWRITE)
            self._watched[number] = folder

        repositories = {snapshot.parents[1] for snapshot in self._snapshots}
        for folder in (*(one / "blobs" for one in repositories), *self._snapshots, *self._tables):
            watch(folder)
        for repository in repositories:
            self._refs |= _refs_of(repository)
            watch(repository / "refs")
        return int(events)

    def _read(self, events: int) -> None:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(events, 1 << 16):
                offset = 0
                while offset < len(data):
                    watch, kind, _, length = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + length
                    if length and not kind & _IN_ISDIR:
                        name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
                        self._read_in[self._watched[watch]].add(name)

    def finish(self) -> Used:
        self._has_ended.set()
        self._watcher.join()
        used: Used = collections.defaultdict(dict)
        for repository, revision, ref in self._asked_for():
            used[repository][revision] = ref or used[repository].get(revision)
        for folder in {snapshot.parents[1] for snapshot in self._snapshots}:
            with contextlib.suppress(OSError):
                for revision, ref in self._read_of(folder, used.get(folder.name, {})).items():
                    used[folder.name][revision] = used[folder.name].get(revision) or ref
        for name, revisions in used.items():  # A download may have moved a ref to what it fetched.
            for file, revision in _refs_of(self._hub / name).items():
                if revision in revisions and self._refs.get(file) != revision:
                    revisions[revision] = revisions[revision] or file.name
        for table in (table for table in self._tables if self._read_in[table]):
            used[self._repository_of(table, [*used])].setdefault(table.name, None)
        return dict(used)

    def _asked_for(self) -> Iterator[tuple[str, str, str | None]]:
        text = ""
        with contextlib.suppress(OSError):
            text = self._notes.read_text(errors="replace") if self._notes else ""
        for name, revision, ref in re.findall(rf"(?m)^({_NAME}) ({_REVISION}) (.*)$", text):
            is_a_ref = re.fullmatch(_NAME, ref) and not re.fullmatch(_REVISION, ref)
            yield name, revision, ref if is_a_ref else None

    def _read_of(self, repository: Path, known: Mapping[str, object]) -> dict[str, str | None]:
        """Return the fewest revisions that, with the `known` ones, hold all that was read."""
        own = [one for one in self._snapshots if one.parents[1] == repository]
        refs = {
            self._refs[repository / "refs" / name]: name
            for name in self._read_in[repository / "refs"]
            if repository / "refs" / name in self._refs
        }
        seen = (one.name for one in own if self._read_in[one] or one.name in known)
        found = {revision: refs.get(revision) for revision in seen}
        if not (blobs := self._read_in[repository / "blobs"]):
            return found
        newest_first = sorted(own, key=lambda one: -one.stat().st_mtime)
        held = {one.name: blobs & _blobs_of(one) for one in newest_first}
        explained = (_blobs_of(repository / "snapshots" / name) for name in (*known, *found))
        unexplained = blobs.difference(*explained)
        for revision in sorted(held, key=lambda name: (name not in refs, -len(held[name]))):
            if held[revision] & unexplained:
                found[revision], unexplained = refs.get(revision), unexplained - held[revision]
        return found

    def _repository_of(self, table: Path, known: list[str]) -> str:
        """`datasets` writes TinyStories as tiny_stories, so look for the real name."""

        def letters(name: str) -> str:
            return name.replace("_", "").lower()

        name = "datasets--" + table.parents[2].name.replace("___", "--")
        real = (one.name for one in self._hub.glob("datasets--*"))
        alike = [one for one in (*known, *real) if letters(one) == letters(name)]
        with contextlib.suppress(InputError):  # Where only the tables were copied.
            info = read_text(table / "dataset_info.json", errors="replace")
            sources = re.findall(rf"hf://datasets/([\w./-]+)@{table.name}", info)
            alike += ["datasets--" + source.replace("/", "--") for source in sources[:1]]
        has_it = (one for one in alike if (self._hub / one / "snapshots" / table.name).is_dir())
        return next(has_it, alike[0] if alike else name)


def _revisions(cache: Path, pattern: str) -> list[Path]:
    return [folder for folder in cache.glob(pattern) if re.fullmatch(_REVISION, folder.name)]


def _refs_of(repository: Path) -> dict[Path, str]:
    refs = {}
    for file in repository.glob("refs/*"):
        with contextlib.suppress(InputError):
            if re.fullmatch(_NAME, file.name):
                refs[file] = read_text(file, errors="replace").strip()
    return refs


def _blobs_of(snapshot: Path) -> set[str]:
    return {link.readlink().name for link in snapshot.rglob("*") if link.is_symlink()}
