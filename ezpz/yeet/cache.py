"""A node's cache of images."""

import contextlib
import fcntl
import os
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
_SQUASHFS, _ALIGNMENT, _LONGEST_HEADERS = b"hsqs", 4096, 1 << 20


def staged_path(stage_dir: str, sha256: str) -> Path:
    """Return where a plan expects an image. `on_this_node` has where it is."""
    return user_folder(stage_dir) / "images" / f"{sha256}.sif"


def on_this_node(staged: Path) -> Path:
    """Another user may have taken the usual folder's name on this node."""
    return private_folder(staged.parents[2]) / "images" / staged.name


def state_folder(target: Path) -> Path:
    """Return where the lock, stamp and partial copy of `target` are kept, on its own disk."""
    return own_folder(target.parent, STATE_STEM) / target.name


def file_system_offset(image: Path) -> int:
    """Return where the squashfs begins, or 0. A wrong answer only makes more bytes travel."""
    with image.open("rb", buffering=0) as file:
        for offset in range(0, _LONGEST_HEADERS, _ALIGNMENT):
            if os.pread(file.fileno(), len(_SQUASHFS), offset) == _SQUASHFS:
                return offset
    return 0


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
    if not folder.exists():
        return []
    # A site's cleaner may have taken the stamps, which are older than the last use of the image.
    states = private_folder(folder, STATE_STEM)
    for image in folder.glob("*.sif"):
        with contextlib.suppress(FileExistsError):
            (states / image.name).mkdir()
            os.utime(states / image.name, (0, 0))
    entries = []
    for used, state in sorted((state.stat().st_mtime, state) for state in states.glob("*.sif")):
        image = folder / state.name
        files = [file for file in (image, state / "partial") if file.exists()]
        if not files:
            continue
        entry = {"sha256": image.stem, "bytes": sum(file.stat().st_size for file in files)}
        is_spare = until_free is not None and time.time() - used > _RECENT_SECONDS
        is_wanted = clean or (is_spare and free_bytes(folder) < (until_free or 0))
        try:
            with contextlib.ExitStack() as stack:
                for file, mode in ((state / "lock", "ab"), (files[0], "rb")):
                    fcntl.flock(stack.enter_context(file.open(mode)), fcntl.LOCK_EX | fcntl.LOCK_NB)
                status = "removed" if is_wanted else "ready" if files[0] == image else "partial"
                for file in (*files, state / "digests", state / "stamp") if is_wanted else ():
                    file.unlink(missing_ok=True)
        except (BlockingIOError, FileNotFoundError):
            status = "in use"
        entries.append({**entry, "state": status})
    return entries
