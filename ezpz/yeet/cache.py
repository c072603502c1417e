"""A node's cache of images."""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ezpz.cluster.scratch import (
    clear_work_folders,
    free_bytes,
    own_folder,
    private_folder,
    user_folder,
)

# A job that has just staged an image has not opened it yet.
_RECENT_SECONDS = 600
STATE_STEM = ".ezpz-yeet"


def staged_path(stage_dir: str, sha256: str) -> Path:
    """Return where a plan expects an image. `on_this_node` has where it is."""
    return user_folder(stage_dir) / "images" / f"{sha256}.sif"


def on_this_node(staged: Path) -> Path:
    """Another user may have taken the usual folder's name on this node."""
    return private_folder(staged.parents[2]) / "images" / staged.name


def state_folder(target: Path) -> Path:
    """Return where the lock, stamp and partial copy of `target` are kept, on its own disk."""
    return own_folder(target.parent, STATE_STEM) / target.name


@contextlib.contextmanager
def in_use(image: Path) -> Iterator[None]:
    """Keep the image from being evicted."""
    with image.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


def look_at(stage_dir: str, clean: bool) -> list[dict[str, Any]]:
    if clean:
        clear_work_folders("imports", stage_dir)
    return survey(own_folder(stage_dir) / "images", clean)


def survey(
    folder: Path, clean: bool = False, until_free: int | None = None
) -> list[dict[str, Any]]:
    """List the images, least recently used first.

    `clean` removes those that no job is using or staging. `until_free` removes only as many as it
    takes to have that many bytes free, and none that was used in the last minutes.
    """
    # A site's cleaner may have taken the stamps, which are older than the last use of the image.
    files = (*folder.glob("*.sif"), *own_folder(folder, STATE_STEM).glob("*.sif"))
    images = {folder / file.name for file in files}
    entries = []
    for used, image in sorted((_last_use(image), image) for image in images):
        state = state_folder(image)
        copies = [file for file in (image, state / "partial") if file.exists()]
        if not copies:
            continue
        entry = {"sha256": image.stem, "bytes": sum(file.stat().st_size for file in copies)}
        is_spare = until_free is not None and time.time() - used > _RECENT_SECONDS
        is_wanted = clean or (is_spare and free_bytes(folder) < (until_free or 0))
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
    state = state_folder(image)
    return state.stat().st_mtime if state.exists() else 0


@contextlib.contextmanager
def _undisturbed(lock: Path, copy: Path) -> Iterator[None]:
    """Raise BlockingIOError if a job stages or uses the copy. It needs no free space."""
    with contextlib.ExitStack() as stack:
        if lock.exists():
            fcntl.flock(stack.enter_context(lock.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(stack.enter_context(copy.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
