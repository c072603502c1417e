"""Tells which files their owner keeps from other people."""

import contextlib
import fcntl
import itertools
import os
import re
import stat
import time
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

# MERGED ezpz.files
# Writing a file so that no reader sees part of it, and so that the right people can read it.

_PARTIAL = re.compile(r"\.partial-[0-9a-f]{12}(?:-(?P<mark>[0-9a-f]+-\d{1,9}))?")
# Whether a process on another machine lives cannot be told, and many shared disks have no locks.
_ABANDONED_SECONDS = 3600


@contextlib.contextmanager
def atomic_write(target: Path, is_durable: bool = True) -> Iterator[Path]:
    """Yield a path to write, which becomes `target` only if the block ends well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_durable:  # The others are small, and often in large folders.
        remove_abandoned_writes(target.parent)
    partial = target.with_name(f".partial-{os.urandom(6).hex()}-{process_tag()}")
    try:
        yield partial
        if is_durable:
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def private_write(target: Path) -> Iterator[Path]:
    with atomic_write(target, is_durable=False) as partial:
        partial.touch(mode=0o600)
        yield partial


@contextlib.contextmanager
def shared_write(target: Path, top: Path, is_durable: bool = True) -> Iterator[Path]:
    """Write a file below `top` that all can read who can read its folder, whatever the umask."""
    make_shared_folder(target.parent, top)
    with atomic_write(target, is_durable) as partial:
        yield partial
        folder = target.parent.stat()
        _give(partial, 0o600 | (folder.st_mode & 0o044), folder.st_gid)


def current_umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask


def make_shared_folder(folder: Path, top: Path) -> None:
    """Below `top`, each new folder gets its parent's permissions and group."""
    if folder.is_dir():
        return
    if top not in folder.parents:
        folder.mkdir(parents=True, exist_ok=True)
        return
    make_shared_folder(folder.parent, top)
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        parent = folder.parent.stat()
        _give(folder, parent.st_mode & 0o3777, parent.st_gid)


def _give(path: Path, mode: int, group: int) -> None:
    with contextlib.suppress(OSError):  # The writer need not be in that group.
        os.chown(path, -1, group)
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        path.chmod(mode)


def remove_abandoned_writes(folder: Path) -> None:
    """Remove what an `atomic_write` left there when its process was killed."""
    for file in folder.glob(".partial-*"):
        if name := _PARTIAL.fullmatch(file.name):
            with contextlib.suppress(OSError):
                if is_abandoned(file, name["mark"] or "", _ABANDONED_SECONDS):
                    file.unlink()


def process_tag() -> str:
    return f"{_place()}-{os.getpid()}"


def is_abandoned(file: Path, mark: str, seconds: float) -> bool:
    """`mark` is its writer's. One on another machine is given `seconds` to touch the file."""
    place, _, pid = mark.partition("-")
    if place == _place():
        return _is_gone(int(pid))
    return time.time() - file.stat().st_ctime > seconds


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
    except PermissionError:  # Another user's.
        pass
    return False


# MERGED ezpz.utils.appending
# Appending to a file on a disk that may be full.


def append_whole(descriptor: int, data: bytes) -> None:
    """Append all of `data` to a file that was opened for appending, or raise and append nothing."""
    written = 0
    try:
        while written < len(data):  # After a short write, the next one gives the reason.
            written += os.write(descriptor, data[written:])
    except OSError:
        if written:
            os.ftruncate(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR) - written)
        raise


# MERGED ezpz.utils.holding
# Tells a file that a live job writes from one that a dead job left.

_holds: "weakref.WeakSet[HeldLock]" = weakref.WeakSet()


class HeldLock:
    """A lock that lasts as long as this object, and ends with its process."""

    def __init__(self, descriptor: int) -> None:
        self.release = weakref.finalize(self, os.close, descriptor)
        self.release.atexit = False
        _holds.add(self)


def try_hold_lock(path: Path) -> HeldLock | None:
    """Lock the file, creating it if need be. Return None if it is held already."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    with contextlib.suppress(OSError):  # Where a file system has no locks, nothing seems held.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
    return HeldLock(descriptor)


def create_locked_file(path: Path, separator: str) -> tuple[Path, HeldLock]:
    """Create and hold `path`, or else the first free name with a number."""
    for number in itertools.count(1):
        name = path if number == 1 else path.with_stem(f"{path.stem}{separator}{number}")
        with contextlib.suppress(FileExistsError):
            name.touch(exist_ok=False)
            if held := try_hold_lock(name):
                return name, held
    raise AssertionError


def _release_copies() -> None:
    """A DataLoader's worker that outlives its rank must not keep the lock."""
    for each in list(_holds):
        each.release()


os.register_at_fork(after_in_child=_release_copies)


# MERGED ezpz.cluster.scratch
# Private folders on storage that other users can write to.

# A process that is ending can still create a file in a folder that has just been emptied.
_REMOVAL_PASSES = 5


def user_folder(parent: str | Path, stem: str = "ezpz") -> Path:
    """Return the usual name of this user's folder. `unclaimed_user_folder` may have to choose another."""
    return Path(parent, f"{stem}-{os.getuid()}")


def unclaimed_user_folder(parent: str | Path, stem: str = "ezpz") -> Path:
    """Return the first of NAME, NAME-1, NAME-2 and so on that nobody else has taken."""
    usual = folder = user_folder(parent, stem)
    for number in itertools.count(1):
        if not os.path.lexists(folder) or _is_own(folder):
            break
        folder = usual.with_name(f"{usual.name}-{number}")
    return folder


def make_private_folder(parent: str | Path, stem: str = "ezpz") -> Path:
    """Make `unclaimed_user_folder`, for this user alone."""
    while True:
        folder = unclaimed_user_folder(parent, stem)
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
    siblings = make_private_folder(parent) / kind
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
    if (siblings := unclaimed_user_folder(parent) / kind).is_dir():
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


# MERGED ezpz.cluster.private_files
# Tells which files their owner keeps from other people.

_OTHERS_READ, _OTHERS_ENTER = 0o044, 0o011
_MOST_LOOKED_AT = 50


def is_home_or_above(folder: Path) -> bool:
    return Path(os.path.expanduser("~")).resolve().is_relative_to(folder)  # noqa: PTH111 (never raises)


def owner_only_files(root: Path, names: Iterable[str]) -> set[str]:
    """Return those that nobody else can read. Under umask 077 that is all, and means nothing."""
    names = list(names)
    closed = {name for name in names if _is_closed(root, name)}
    return closed if closed and (len(closed) < len(names) or _has_open_file(root)) else set()


def _is_closed(root: Path, name: str) -> bool:
    with contextlib.suppress(OSError):
        folders = (root / folder for folder in Path(name).parents[:-1])
        is_shut_in = not name.startswith("/") and any(
            not folder.stat().st_mode & _OTHERS_ENTER for folder in folders
        )
        return is_shut_in or not (root / name).stat().st_mode & _OTHERS_READ
    return False


def _has_open_file(root: Path) -> bool:
    with contextlib.suppress(OSError), os.scandir(root) as listing:
        files = (entry for entry in itertools.islice(listing, _MOST_LOOKED_AT) if entry.is_file())
        return any(file.stat().st_mode & _OTHERS_READ for file in files)
    return False
