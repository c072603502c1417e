"""Finds Hugging Face's cache, and sees which revisions of its models and data sets a job uses.

The ranks' libraries tell what they were asked for, through `hook.hf_calls`. The kernel tells which
files of the cache were read in other ways. It cannot tell by whom, so it is asked only about what
was there when the job started.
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
from ezpz.node.hook import py_hook_folder
from ezpz.node.hook.hf_calls import NOTES_FILE

_IN_CLOSE_NOWRITE, _IN_ISDIR = 0x10, 0x40000000
_INOTIFY_EVENT = struct.Struct("iIII")
_REVISION, _NAME = r"[0-9a-f]{40}", r"\w[\w.-]{0,200}"

Revisions = dict[str, dict[str, str | None]]
"""For each repository's folder, its revisions, each with the branch or tag that led to it."""


def hf_hub_cache(env: Mapping[str, str]) -> Path:
    """Return Hugging Face's download cache, with its KIND--OWNER--NAME/{refs,snapshots,blobs}."""
    return _cache(env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE"), "hub", env)


def hf_datasets_cache(env: Mapping[str, str]) -> Path:
    """Return the cache of prepared data sets, which holds OWNER___NAME/SUBSET/VERSION/REVISION."""
    return _cache(env.get("HF_DATASETS_CACHE"), "datasets", env)


def _cache(chosen: str | None, name: str, env: Mapping[str, str]) -> Path:
    home = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    return Path(os.path.expanduser(chosen or f"{home}/{name}"))  # noqa: PTH111 (never raises)


def home_and_hf_cache_env(home: str) -> dict[str, str]:
    """Return the variables that give a program this home, with Hugging Face's caches inside it."""
    return {
        "HOME": home,
        "XDG_CACHE_HOME": f"{home}/.cache",
        "HF_HOME": f"{home}/.cache/huggingface",
        "HF_HUB_CACHE": f"{home}/.cache/huggingface/hub",
        "HF_DATASETS_CACHE": f"{home}/.cache/huggingface/datasets",
    }


class HfCacheWatcher:
    """Watches, from its creation until `finish`, which Hugging Face revisions this node reads."""

    def __init__(self, env: Mapping[str, str], run_folder: Path | None = None) -> None:
        self._hub, self._datasets = hf_hub_cache(env), hf_datasets_cache(env)
        self._notes = py_hook_folder(run_folder) / NOTES_FILE if run_folder else None
        self._watched: dict[int, Path] = {}
        self._read_in: dict[Path, set[str]] = collections.defaultdict(set)
        self._snapshots: list[Path] = []
        self._tables: list[Path] = []  # The folders in which `datasets` has prepared a revision.
        self._refs: dict[Path, str] = {}  # As at the start, since another's download may move them.
        self.is_watching, self._has_ended = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        inotify = -1
        with contextlib.suppress(OSError, AttributeError):  # Only Linux has inotify.
            self._snapshots = _revision_folders(self._hub, "*--*/snapshots/*")
            self._tables = _revision_folders(self._datasets, "*/*/*/*")
            if self._snapshots or self._tables:
                inotify = self._subscribe()
        self.is_watching.set()
        if inotify >= 0:
            while not self._has_ended.wait(0.5):
                self._read_events(inotify)
            self._read_events(inotify)
            os.close(inotify)

    def _subscribe(self) -> int:
        import ctypes

        libc = ctypes.CDLL(None)
        inotify = int(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        repositories = {snapshot.parents[1] for snapshot in self._snapshots}
        for repository in repositories:  # Before the watch begins, which would see these reads.
            self._refs |= _read_refs(repository)
        parts = [repository / part for part in ("blobs", "refs") for repository in repositories]
        for folder in (*parts, *self._snapshots, *self._tables) if inotify >= 0 else ():
            watch = libc.inotify_add_watch(inotify, os.fsencode(folder), _IN_CLOSE_NOWRITE)
            self._watched[watch] = folder
        return inotify

    def _read_events(self, inotify: int) -> None:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(inotify, 1 << 16):
                offset = 0
                while offset < len(data):
                    watch, kind, _, length = _INOTIFY_EVENT.unpack_from(data, offset)
                    offset += _INOTIFY_EVENT.size + length
                    if length and not kind & _IN_ISDIR:
                        name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
                        self._read_in[self._watched[watch]].add(name)

    def finish(self) -> Revisions:
        """Stop watching, and return the revisions that the ranks asked for or that were read."""
        self._has_ended.set()
        self._thread.join()
        used: Revisions = collections.defaultdict(dict)
        for name, revision, ref in self._asked_for():
            used[name][revision] = ref or used[name].get(revision)
        for folder in {snapshot.parents[1] for snapshot in self._snapshots}:
            known = used.get(folder.name, {})
            with contextlib.suppress(OSError):
                for revision, ref in self._revisions_read(folder, known).items():
                    used[folder.name][revision] = used[folder.name].get(revision) or ref
        for name, revisions in used.items():  # A download may have moved a ref to what it fetched.
            for file, revision in _read_refs(self._hub / name).items():
                if revision in revisions and self._refs.get(file) != revision:
                    revisions[revision] = revisions[revision] or file.name
        for table in filter(self._read_in.get, self._tables):
            used[self._repository_of(table, [*used])].setdefault(table.name, None)
        return dict(used)

    def _asked_for(self) -> Iterator[tuple[str, str, str | None]]:
        with contextlib.suppress(OSError, InputError):
            text = read_text(self._notes, errors="replace") if self._notes else ""
            for name, revision, ref in re.findall(rf"(?m)^({_NAME}) ({_REVISION}) (.*)$", text):
                is_ref = re.fullmatch(_NAME, ref) and not re.fullmatch(_REVISION, ref)
                yield name, revision, ref if is_ref else None

    def _revisions_read(self, folder: Path, known: Mapping[str, object]) -> dict[str, str | None]:
        """Return the fewest revisions that, with the `known` ones, hold all that was read."""
        snapshots = [one for one in self._snapshots if one.parents[1] == folder]
        read_refs = (folder / "refs" / name for name in self._read_in[folder / "refs"])
        refs = {self._refs[file]: file.name for file in read_refs if file in self._refs}
        seen = (one.name for one in snapshots if self._read_in[one] or one.name in known)
        found = {revision: refs.get(revision) for revision in seen}
        blobs = self._read_in[folder / "blobs"]
        if not blobs:
            return found
        snapshots.sort(key=lambda snapshot: -snapshot.stat().st_mtime)
        held = {snapshot.name: blobs & _blobs_of(snapshot) for snapshot in snapshots}
        explained = (_blobs_of(folder / "snapshots" / name) for name in (*known, *found))
        unexplained = blobs.difference(*explained)
        for revision in sorted(held, key=lambda name: (name not in refs, -len(held[name]))):
            if held[revision] & unexplained:
                found[revision] = refs.get(revision)
                unexplained -= held[revision]
        return found

    def _repository_of(self, table: Path, known: list[str]) -> str:
        """Find a data set's real name, since `datasets` writes TinyStories as tiny_stories."""
        name = "datasets--" + table.parents[2].name.replace("___", "--")
        names = [*known, *(folder.name for folder in self._hub.glob("datasets--*"))]
        letters = name.replace("_", "").lower()
        alike = [other for other in names if other.replace("_", "").lower() == letters]
        with contextlib.suppress(InputError):  # This helps where only the tables were copied.
            info = read_text(table / "dataset_info.json", errors="replace")
            if source := re.search(rf"hf://datasets/([\w./-]+)@{table.name}", info):
                alike.append("datasets--" + source[1].replace("/", "--"))
        cached = (one for one in alike if (self._hub / one / "snapshots" / table.name).is_dir())
        return next(cached, alike[0] if alike else name)


def _revision_folders(cache: Path, pattern: str) -> list[Path]:
    return [folder for folder in cache.glob(pattern) if re.fullmatch(_REVISION, folder.name)]


def _read_refs(repository: Path) -> dict[Path, str]:
    refs = {}
    for file in repository.glob("refs/*"):
        with contextlib.suppress(InputError):
            if re.fullmatch(_NAME, file.name):
                refs[file] = read_text(file, errors="replace").strip()
    return refs


def _blobs_of(snapshot: Path) -> set[str]:
    return {link.readlink().name for link in snapshot.rglob("*") if link.is_symlink()}
