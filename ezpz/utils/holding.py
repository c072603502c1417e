"""Tells a file that a live job writes from one that a dead job left."""

import contextlib
import fcntl
import itertools
import os
import weakref
from pathlib import Path

_holds: "weakref.WeakSet[Hold]" = weakref.WeakSet()


class Hold:
    """A lock that lasts as long as this object, and ends with its process."""

    def __init__(self, descriptor: int) -> None:
        self.release = weakref.finalize(self, os.close, descriptor)
        self.release.atexit = False
        _holds.add(self)


def hold(path: Path) -> Hold | None:
    """Lock the file, creating it if need be. Return None if it is held already."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    with contextlib.suppress(OSError):  # Where a file system has no locks, nothing seems held.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
    return Hold(descriptor)


def hold_new(path: Path, separator: str) -> tuple[Path, Hold]:
    """Create and hold `path`, or else the first free name with a number."""
    for number in itertools.count(1):
        name = path if number == 1 else path.with_stem(f"{path.stem}{separator}{number}")
        with contextlib.suppress(FileExistsError):
            name.touch(exist_ok=False)
            if held := hold(name):
                return name, held
    raise AssertionError


def _release_copies() -> None:
    """A DataLoader's worker that outlives its rank must not keep the lock."""
    for each in list(_holds):
        each.release()


os.register_at_fork(after_in_child=_release_copies)
