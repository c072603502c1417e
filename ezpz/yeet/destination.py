"""Where a broadcast lands on one node: a path of the user's, or the node's cache of images.

The copy appears whole, by a rename, or not at all. A stamp beside it records what it holds, so that
the next broadcast can skip a node whose copy is current.
"""

import contextlib
import hashlib
import itertools
import json
import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common import files
from ezpz.common.errors import EzpzError, is_disk_full
from ezpz.yeet import chunks
from ezpz.yeet.chunks import DIGEST_BYTES, BroadcastAborted, ChunkReader, ChunkStore

# A job that has just staged an image has not opened it yet.
_RECENT_SECONDS = 600
STATE_STEM = ".ezpz-yeet"
FAILED_NODES_FILE = ".ezpz-yeet-failed-nodes.txt"


def staged_path(stage_dir: str, sha256: str) -> Path:
    """Return the default path of a container image's copy in a node's local `stage_dir`."""
    return files.usual_user_folder(stage_dir) / "images" / f"{sha256}.sif"


def owned_staged_path(staged: Path) -> Path:
    """Return a cached image's path on this node, which differs if another user owns the default."""
    return files.make_private_folder(staged.parents[2]) / "images" / staged.name


def broadcast_state_folder(target: Path) -> Path:
    """Return the folder beside `target` for its broadcast's lock, partial copy and file list."""
    return files.usable_user_folder(target.parent, STATE_STEM) / target.name


def lock_staged_image(image: Path) -> contextlib.AbstractContextManager[None]:
    """Keep a staged image from being evicted from the node's cache, for the length of a block."""
    return files.file_lock(image, shared=True, flags=os.O_RDONLY)


def list_or_clean_images(stage_dir: str, clean: bool) -> list[dict[str, Any]]:
    """List the images staged on this node. `clean` removes those that no job is using."""
    if clean:
        files.clear_work_folders("imports", stage_dir)
    return list_or_evict_images(files.usable_user_folder(stage_dir) / "images", clean)


def list_or_evict_images(
    folder: Path, clean: bool = False, until_free: int | None = None
) -> list[dict[str, Any]]:
    """List the container images cached in a folder on this node, least recently used first.

    `clean` removes those that no job is using or staging. `until_free` removes only as many as it
    takes to have that many bytes free, and none that was used in the last minutes.
    """
    # A site's cleaner may have taken the stamps, which are older than the last use of the image.
    found = (*folder.glob("*.sif"), *files.usable_user_folder(folder, STATE_STEM).glob("*.sif"))
    images = {folder / file.name for file in found}
    entries = []
    for used, image in sorted((_last_use(image), image) for image in images):
        state = broadcast_state_folder(image)
        copies = [file for file in (image, state / "partial") if file.exists()]
        if not copies:
            continue
        entry = {"sha256": image.stem, "bytes": sum(file.stat().st_size for file in copies)}
        is_spare = until_free is not None and time.time() - used > _RECENT_SECONDS
        is_wanted = clean or (is_spare and files.free_bytes(folder) < (until_free or 0))
        try:
            with _undisturbed(state / "lock", copies[0]):
                status = "ready" if copies[0] == image else "partial"
                if is_wanted:
                    status = "removed"
                    for file in (*copies, state / "digests", state / "stamp"):
                        file.unlink(missing_ok=True)
        except (BlockingIOError, FileNotFoundError):
            status = "in use"
        entries.append({**entry, "state": status})
    return entries


def _last_use(image: Path) -> float:
    state = broadcast_state_folder(image)
    return state.stat().st_mtime if state.exists() else 0


@contextlib.contextmanager
def _undisturbed(lock: Path, copy: Path) -> Iterator[None]:
    """Raise BlockingIOError if a job stages or uses the copy. It needs no free space."""
    with contextlib.ExitStack() as stack:
        if lock.exists():
            stack.enter_context(files.file_lock(lock, wait=False, flags=os.O_RDWR))
        stack.enter_context(files.file_lock(copy, wait=False, flags=os.O_RDONLY))
        yield


class CopyTask(NamedTuple):
    """What each node is told about a broadcast: its kind, size, identity and target path."""

    kind: str
    """image, file, or folder (which travels as a tar file)."""
    target: str
    size: int
    identity: str
    verify: bool = False
    mode: int = 0o600
    origin: str = ""
    origin_times: Sequence[int] = ()
    is_gzip: bool = False
    old_paths: tuple[str, ...] = ()
    file_system_offset: int = 0
    """For an image, where its file system begins."""
    outside_links: Sequence[Sequence[str]] = ()
    """The names and targets of the links that lead out of a folder, and that must not dangle."""


def _times(path: str | Path) -> list[int]:
    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode):  # Its times move whenever Python writes bytecode.
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _sha256(path: str | Path) -> str:
    if not stat.S_ISREG(os.lstat(path).st_mode):
        return ""
    with open(path, "rb") as file:  # noqa: PTH123
        return hashlib.file_digest(file, "sha256").hexdigest()


class CopyDestination:
    """The target of a broadcast on one node, locked from `open` until `finish` or `release`."""

    def __init__(self, task: CopyTask) -> None:
        self.task, self._target = task, Path(task.target)
        self._header = {"format": 1, "identity": task.identity}  # The first line of the stamp.
        self._state = Path()
        self._lock = contextlib.ExitStack()

    def open(self) -> ChunkStore | None:
        """Lock the target path, and return a ChunkStore to fill, or None if it is up to date."""
        if self._is_the_source():
            return None
        for name, target in self.task.outside_links:
            if not os.path.exists(target):  # noqa: PTH110 (never raises)
                raise EzpzError(
                    f"{name} is a link to {target}, which this node lacks; --follow-links copies "
                    "such a folder, and an image or a conda environment brings its own Python"
                )
        self._take_lock()
        if self._is_current():
            return None
        self._refuse_to_replace_others()

        partial, digests, note = (self._state / name for name in ("partial", "digests", "identity"))
        if not (partial.exists() and self._are_digests_ours()):
            partial.unlink(missing_ok=True)
            digests.unlink(missing_ok=True)
        for leftover in ("unpacked", "replaced"):
            files.remove_tree(self._state / leftover)
        self._check_space(partial.stat().st_blocks * 512 if partial.exists() else 0)
        note.write_text(f"{self.task.identity} {self.task.size}")
        store = ChunkStore(partial, digests, self.task.size)
        store.load_earlier_chunks()
        return store

    def is_up_to_date(self) -> bool:
        """Return whether the target needs no copy. If so, this counts as a use of it."""
        with contextlib.suppress(EzpzError, OSError), self._lock:  # `open` explains these.
            self._take_lock()
            return self._is_current()
        return False

    def _take_lock(self) -> None:
        if self.task.kind == "image":
            self._target = owned_staged_path(self._target)
        self._state = files.make_private_folder(self._target.parent, STATE_STEM) / self._target.name
        self._state.mkdir(exist_ok=True)
        self._lock.enter_context(files.file_lock(self._state / "lock"))
        os.utime(self._state)  # This records the copy's last use.

    def _are_digests_ours(self) -> bool:
        note = self._state / "identity"
        return note.exists() and note.read_text() == f"{self.task.identity} {self.task.size}"

    def open_up_to_date_copy(self) -> ChunkStore | None:
        """Open this node's up-to-date copy for serving chunks to other nodes, if possible."""
        digests = self._state / "digests"
        if self._state == Path() or not digests.exists() or not self._are_digests_ours():
            return None
        is_complete = digests.stat().st_size == chunks.chunk_count(self.task.size) * DIGEST_BYTES
        if self.task.kind == "folder" or not is_complete:
            return None
        store = ChunkStore(self._target, digests, self.task.size, is_whole=True)
        if store.bytes_held < store.size:
            store.close()
            return None
        return store

    def cached_images(self) -> list[Path]:
        """Return the images in the node's cache, whose chunks a new image may reuse."""
        return list(self._target.parent.glob("*.sif")) if self.task.kind == "image" else []

    def was_replaced(self) -> bool:
        """Whether another broadcast has put something else at the target."""
        self._state = broadcast_state_folder(self._target)
        return not self._is_the_source() and next(self._stamp(), {}) != self._header

    def release_lock(self) -> None:
        """Release the target's lock."""
        self._lock.close()

    def _is_the_source(self) -> bool:
        """Whether the target is the source itself, as on a shared file system."""
        real = self._target.resolve()
        if str(real) != self.task.origin or not real.exists():
            return False
        status = real.stat()
        return [status.st_ino, status.st_ctime_ns] == list(self.task.origin_times)

    def _stamp(self, name: str = "stamp") -> Iterator[Any]:
        """Yield the stamp's header, then each entry's name, size and times, and digest."""
        with contextlib.suppress(FileNotFoundError), (self._state / name).open() as lines:
            yield from (json.loads(line) for line in lines if line.endswith("\n"))

    def _is_current(self) -> bool:
        entries = self._stamp()
        try:
            if next(entries, {}) != self._header:
                return False
            for name, times, digest in entries:
                path = f"{self._target}{name}"
                should_hash = self.task.verify and digest
                if _times(path) != times or (should_hash and _sha256(path) != digest):
                    return False
        except (OSError, ValueError):
            return False
        return self.task.kind == "folder" or not self.task.verify or self._chunks_match()

    def _chunks_match(self) -> bool:
        with self._target.open("rb") as file:
            blocks = iter(lambda: file.read(chunks.chunk_size(self.task.size)), b"")
            found = b"".join(hashlib.sha256(block).digest() for block in blocks)
        digests = self._state / "digests"
        return digests.exists() and found == digests.read_bytes()

    def _refuse_to_replace_others(self) -> None:
        """A folder is replaced whole, so it must hold nothing but what ezpz put there."""
        target, is_folder = self._target, self.task.kind == "folder"
        if not os.path.lexists(target) or not (is_folder or target.is_dir()):
            return
        if not is_folder or target.is_symlink() or not target.is_dir() or target.is_mount():
            raise EzpzError(f"{target} is in the way; choose a new path with --dst")
        # The second is that of a run that was interrupted as it put its copy in place.
        stamps = (self._stamp(name) for name in ("stamp", "stamp.partial"))
        ours = {entry[0] for stamp in stamps for entry in stamp if isinstance(entry, list)}
        ours.add(f"/{FAILED_NODES_FILE}")
        if foreign := next((name for name in _entries(str(target)) if name not in ours), None):
            raise EzpzError(
                f"{target}{foreign} would be lost, and ezpz did not put it there; "
                "move it away, or choose a new path with --dst"
            )

    def _check_space(self, held: int) -> None:
        # A folder's archive is kept for relaying while it is unpacked.
        needed = self.task.size * (2 if self.task.kind == "folder" else 1) - held
        if self.task.kind == "image" and files.free_bytes(self._state) < needed:
            list_or_evict_images(self._target.parent, until_free=needed)
        free = files.free_bytes(self._state)
        if free < needed:
            raise EzpzError(
                f"{needed / 1e6:,.0f} MB are needed and {self._target.parent} has "
                f"{free / 1e6:,.0f} MB free; clear it, or use a larger disk"
            )

    def finish(self, store: ChunkStore) -> None:
        """Wait for all chunks, and move the copy to its target path. `store` can go on relaying."""
        if self.task.kind == "folder":
            self._unpack(store)
        else:
            store.wait_for_all_chunks()
            (self._state / "partial").chmod(self.task.mode)
            (self._state / "partial").replace(self._target)
            self._draft_stamp([("", _times(self._target), "")])
        (self._state / "stamp.partial").replace(self._state / "stamp")
        files.remove_tree(self._state / "replaced")
        self.release_lock()

    def _draft_stamp(self, entries: Iterable[tuple[str, list[int], str]]) -> None:
        with (self._state / "stamp.partial").open("w") as stamp:
            stamp.write(json.dumps(self._header) + "\n")
            stamp.writelines(json.dumps(entry) + "\n" for entry in entries)

    def _unpack(self, store: ChunkStore) -> None:
        from ezpz.yeet.archive import unpack_tar
        from ezpz.yeet.relocate import is_venv_or_conda_env, relocate_environment

        root, modes = self._state / "unpacked", {}
        try:
            with contextlib.suppress(BroadcastAborted):  # `wait` says why.
                modes = unpack_tar(ChunkReader(store), root, self.task.is_gzip)
            store.wait_for_all_chunks()
            # An archive of one folder is that folder.
            top = list(root.iterdir())
            is_wrapped = not self.task.old_paths and len(top) == 1 and not top[0].is_symlink()
            content = top[0] if is_wrapped and top[0].is_dir() else root
            if not (self.task.old_paths or is_venv_or_conda_env(content)):
                self._refuse_links_out_of_an_archive(content)
            relocate_environment(content, self._target, self.task.old_paths)
            for name, mode in reversed(modes.items()):
                # A folder must be writable to be renamed.
                (root / name).chmod(mode & 0o777 | (0o700 if root / name in (root, content) else 0))
            self._refuse_to_replace_others()
            paths = ((name, f"{content}{name}") for name in _entries(str(content)))
            described = ((name, _times(path), _sha256(path)) for name, path in paths)
            self._draft_stamp(itertools.chain([("", [], "")], described))
            if self._target.exists():
                self._target.rename(self._state / "replaced")
            content.rename(self._target)
        finally:
            files.remove_tree(root)
        for name in ("partial", "digests"):
            (self._state / name).unlink()

    def _refuse_links_out_of_an_archive(self, content: Path) -> None:
        """tar packs a model's folder in Hugging Face's cache as links, with none of its files."""
        for name in _entries(str(content)):
            link = Path(f"{content}{name}")
            if not link.is_symlink() or link.readlink().is_absolute():
                continue
            reached = Path(os.path.normpath(Path(f"{self._target}{name}").parent / link.readlink()))
            if not (reached.is_relative_to(self._target) or reached.exists()):
                raise EzpzError(
                    f"the archive's {name[1:]} is a link to {link.readlink()}, which it does not "
                    "hold; pack it with `tar --dereference`, or send the folder itself"
                )

    def delete_if_disk_full(self, error: OSError) -> None:
        """Delete the partial copy if the error is a full disk, to give the space back."""
        if not is_disk_full(error) or self._state == Path():
            return
        with contextlib.suppress(OSError):
            os.truncate(self._state / "partial", 0)
            (self._state / "partial").unlink()


def _entries(root: str) -> Iterator[str]:
    """Yield the paths below `root`, except bytecode, which Python adds and rewrites."""
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = (name for name in subfolders if name != "__pycache__")
        yield from (f"{folder.removeprefix(root)}/{name}" for name in subfolders + names)


def was_copy_replaced(task: dict[str, Any]) -> bool:
    """Whether another broadcast has overwritten this node's copy. It is called remotely."""
    return CopyDestination(CopyTask(**task)).was_replaced()


def explain_copy_error(error: Exception) -> str:
    """Return the message, with a remedy, for an error while copying files to a node's disk."""
    if isinstance(error, EzpzError):
        return str(error)
    is_full = is_disk_full(error)
    remedy = "free that disk" if is_full else "the target's parent must be a folder of yours"
    return f"{error}; {remedy}, or choose another with --dst or EZPZ_STAGE_DIR"
