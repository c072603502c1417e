"""Writing a file so that no reader sees part of it."""

import contextlib
import os
import re
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

_PARTIAL = re.compile(r"\.partial-[0-9a-f]{12}(?:-(?P<place>[0-9a-f]+)-(?P<pid>\d{1,9}))?")
# Whether a process on another machine lives cannot be told, and many shared disks have no locks.
_ABANDONED_SECONDS = 3600


@contextlib.contextmanager
def atomic_write(target: Path, is_durable: bool = True) -> Iterator[Path]:
    """Yield a path to write, which becomes `target` only if the block ends well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_durable:  # The others are small, and often in large folders.
        remove_abandoned(target.parent)
    partial = target.with_name(f".partial-{os.urandom(6).hex()}-{_place()}-{os.getpid()}")
    try:
        yield partial
        if is_durable:
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> None:
    """Remove what an `atomic_write` left there when its process was killed."""
    for file in folder.glob(".partial-*"):
        if name := _PARTIAL.fullmatch(file.name):
            with contextlib.suppress(OSError):
                if name["place"] == _place():
                    is_abandoned = _is_gone(int(name["pid"]))
                else:
                    is_abandoned = time.time() - file.stat().st_ctime > _ABANDONED_SECONDS
                if is_abandoned:
                    file.unlink()


def _place() -> str:
    """Name the processes among which this one's number means something."""
    namespace = Path("/proc/self/ns/pid")
    place = (os.uname().nodename, namespace.stat().st_ino if namespace.exists() else 0)
    return f"{zlib.crc32(repr(place).encode()):x}"


def _is_gone(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False
