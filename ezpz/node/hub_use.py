"""Sees which revisions in the Hugging Face cache a job opens.

The kernel tells, so it works with any library and image, and adds no code to the ranks.
"""

import collections
import contextlib
import os
import re
import struct
import threading
from collections.abc import Mapping
from pathlib import Path

from ezpz.cluster.hub_cache import datasets_folder, hub_folder

_IN_OPEN, _IN_ISDIR = 0x20, 0x40000000
_EVENT = struct.Struct("iIII")
_REVISION = re.compile(r"[0-9a-f]{40}")
_READ_SECONDS = 0.5

Used = dict[str, dict[str, str | None]]
"""By a repository's folder: each revision, with the branch or tag that led to it."""


class HubUse:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._hub, self._datasets = hub_folder(env), datasets_folder(env)
        self._watched: dict[int, Path] = {}
        self._opened: dict[Path, set[str]] = collections.defaultdict(set)
        self._before: set[Path] = set()
        self.is_watching, self._has_ended = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def _revisions(self) -> set[Path]:
        folders = (*self._hub.glob("*--*/snapshots/*"), *self._datasets.glob("*/*/*/*"))
        return {folder for folder in folders if _REVISION.fullmatch(folder.name)}

    def _watch(self) -> None:
        events = None
        with contextlib.suppress(OSError, AttributeError):  # Only Linux has inotify.
            self._before = self._revisions()
            events = self._subscribe() if self._before else None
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
        repositories = {one.parents[1] for one in self._before if one.parent.name == "snapshots"}
        parts = (folder / part for folder in repositories for part in ("refs", "blobs"))
        for folder in (*parts, *self._before):
            self._watched[libc.inotify_add_watch(events, os.fsencode(folder), _IN_OPEN)] = folder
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
                        self._opened[self._watched[watch]].add(name)

    def finish(self) -> Used:
        self._has_ended.set()
        self._watcher.join()
        used: Used = collections.defaultdict(dict)
        revisions = self._revisions()
        for folder in revisions:
            if folder not in self._before or self._opened[folder]:
                used[self._repository_of(folder)][folder.name] = None
        for repository in {one.parents[1] for one in revisions if one.parent.name == "snapshots"}:
            with contextlib.suppress(OSError):
                if own := self._in_repository(repository, used.get(repository.name, {})):
                    used[repository.name] = own
        return dict(used)

    def _repository_of(self, revision: Path) -> str:
        if revision.parent.name == "snapshots":
            return revision.parents[1].name
        return "datasets--" + revision.parents[2].name.replace("___", "--")

    def _in_repository(self, folder: Path, seen: dict[str, str | None]) -> dict[str, str | None]:
        refs, blobs = self._opened[folder / "refs"], self._opened[folder / "blobs"]
        if not (seen or refs or blobs):
            return {}
        used = dict(seen)
        for ref in filter(Path.is_file, folder.glob("refs/*")):
            if (revision := ref.read_text().strip()) in seen or ref.name in refs:
                used[revision] = ref.name
        # A revision that was asked for by its hash shows only in the files behind its links.
        by_age = sorted(folder.glob("snapshots/*"), key=lambda one: one.stat().st_mtime)
        held = {one.name: blobs & _blobs_of(one) for one in reversed(by_age)}
        unexplained = blobs.difference(*(held.get(revision, ()) for revision in used))
        for revision, own in sorted(held.items(), key=lambda item: -len(item[1])):
            if own & unexplained:
                used[revision], unexplained = None, unexplained - own
        return used


def _blobs_of(snapshot: Path) -> set[str]:
    return {link.readlink().name for link in snapshot.rglob("*") if link.is_symlink()}
