"""Private folders on storage that other users can write to."""

import contextlib
import fcntl
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path

# A process that is ending can still create a file in a folder that has just been emptied.
_REMOVAL_PASSES = 5


def user_folder(parent: str | Path, stem: str = "ezpz") -> Path:
    """Return the usual name of this user's folder. `own_folder` may have to choose another."""
    return Path(parent, f"{stem}-{os.getuid()}")


def own_folder(parent: str | Path, stem: str = "ezpz") -> Path:
    """Return the first of NAME, NAME-1, NAME-2 and so on that nobody else has taken."""
    usual = folder = user_folder(parent, stem)
    for number in itertools.count(1):
        if not os.path.lexists(folder) or _is_own(folder):
            break
        folder = usual.with_name(f"{usual.name}-{number}")
    return folder


def private_folder(parent: str | Path, stem: str = "ezpz") -> Path:
    """Make `own_folder`, for this user alone."""
    while True:
        folder = own_folder(parent, stem)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.mkdir(mode=0o700)
        if _is_own(folder):  # Someone may have been quicker.
            folder.chmod(0o700)
            return folder


def _is_own(folder: Path) -> bool:
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()


@contextlib.contextmanager
def work_folder(kind: str, name: str | None = None, parent: str | Path = "/tmp") -> Iterator[Path]:
    """Yield a new private folder and remove it afterwards, with any that `kill -9` left."""
    siblings = private_folder(parent) / kind
    siblings.mkdir(exist_ok=True)
    folder = siblings / (name or os.urandom(6).hex())
    with contextlib.ExitStack() as stack:
        # The outer lock keeps a sweep from seeing a folder before its owner holds it.
        with _locked(siblings, fcntl.LOCK_EX):
            _remove_unheld(siblings)
            folder.mkdir()
            stack.enter_context(_locked(folder, fcntl.LOCK_EX))
        stack.callback(remove_tree, folder)
        yield folder


def clear_work_folders(kind: str, parent: str | Path) -> None:
    """Remove those that `kill -9` left."""
    if (siblings := own_folder(parent) / kind).is_dir():
        with _locked(siblings, fcntl.LOCK_EX):
            _remove_unheld(siblings)


def _remove_unheld(siblings: Path) -> None:
    for other in siblings.iterdir():
        with contextlib.suppress(OSError), _locked(other, fcntl.LOCK_EX | fcntl.LOCK_NB):
            remove_tree(other)


@contextlib.contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def free_bytes(folder: Path) -> int:
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize


def remove_tree(folder: Path) -> None:
    for _ in range(_REMOVAL_PASSES):
        if not folder.exists():
            return
        _remove_what_is_there(folder)


def _remove_what_is_there(folder: Path) -> None:
    import shutil  # Slow to import, on thousands of nodes that seldom need it.

    # Unpacked root file systems hold read-only folders.
    for parent, children, _ in os.walk(folder):
        for child in (Path(parent, name) for name in children):
            if not child.is_symlink():
                with contextlib.suppress(OSError):
                    child.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
