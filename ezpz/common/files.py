"""Writes files and makes folders safely, on storage that other processes and users share.

A file appears whole or not at all, and with the right permissions. Locks keep writers apart, and
show which files a killed process has left. Scratch folders are private even in /tmp.
"""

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

_PARTIAL = re.compile(r"\.partial-[0-9a-f]{12}(?:-(?P<mark>[0-9a-f]+-\d{1,9}))?")
# Whether a process on another machine lives cannot be told, and many shared disks have no locks.
_ABANDONED_SECONDS = 3600


@contextlib.contextmanager
def atomic_write(target: Path, is_durable: bool = True) -> Iterator[Path]:
    """Write a file so that no reader sees part of it.

    It yields a temporary path, which becomes `target` if the block ends well. A durable file is
    flushed to the disk first.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_durable:  # Files that are not durable are small, and often lie in large folders.
        remove_abandoned_writes(target.parent)
    partial = target.with_name(f".partial-{os.urandom(6).hex()}-{host_pid_tag()}")
    try:
        yield partial
        if is_durable:
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_write_private(target: Path) -> Iterator[Path]:
    """Write a file atomically that only this user can read."""
    with atomic_write(target, is_durable=False) as partial:
        partial.touch(mode=0o600)
        yield partial


@contextlib.contextmanager
def atomic_write_shared(target: Path, top: Path, is_durable: bool = True) -> Iterator[Path]:
    """Write a file atomically that all who can read its folder can read, whatever the umask.

    Missing folders below `top` are made in the same way.
    """
    make_shared_folder(target.parent, top)
    with atomic_write(target, is_durable) as partial:
        yield partial
        folder = target.parent.stat()
        _set_permissions(partial, 0o600 | (folder.st_mode & 0o044), folder.st_gid)


def current_umask() -> int:
    """Return this process's umask."""
    os.umask(mask := os.umask(0o077))
    return mask


def make_shared_folder(folder: Path, top: Path) -> None:
    """Make a folder and its parents. Below `top`, each gets its parent's permissions and group."""
    if folder.is_dir():
        return
    if top not in folder.parents:
        folder.mkdir(parents=True, exist_ok=True)
        return
    make_shared_folder(folder.parent, top)
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        parent = folder.parent.stat()
        _set_permissions(folder, parent.st_mode & 0o3777, parent.st_gid)


def _set_permissions(path: Path, mode: int, group: int) -> None:
    with contextlib.suppress(OSError):  # The writer need not be in that group.
        os.chown(path, -1, group)
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        path.chmod(mode)


def remove_abandoned_writes(folder: Path) -> None:
    """Remove the temporary files that killed calls of `atomic_write` left in a folder."""
    for file in folder.glob(".partial-*"):
        if name := _PARTIAL.fullmatch(file.name):
            with contextlib.suppress(OSError):
                if is_writer_dead(file, name["mark"] or "", _ABANDONED_SECONDS):
                    file.unlink()


def host_pid_tag() -> str:
    """Return a tag for file names that identifies this process and its machine."""
    return f"{_pid_namespace()}-{os.getpid()}"


def is_writer_dead(file: Path, mark: str, seconds: float) -> bool:
    """Whether the process that wrote a file is gone. `mark` is the writer's `host_pid_tag`.

    A writer on another machine counts as gone once it has not touched the file for `seconds`.
    """
    place, _, pid = mark.partition("-")
    if place != _pid_namespace():
        return time.time() - file.stat().st_ctime > seconds
    try:
        os.kill(int(pid), 0)
    except OSError as error:  # Another user's process gives a PermissionError.
        return isinstance(error, ProcessLookupError)
    return False


def _pid_namespace() -> str:
    """Return a short name for this machine and its namespace of process ids."""
    namespace = Path("/proc/self/ns/pid")
    place = (os.uname().nodename, namespace.stat().st_ino if namespace.exists() else 0)
    return f"{zlib.crc32(repr(place).encode()):x}"


def append_all_or_nothing(descriptor: int, data: bytes) -> None:
    """Append all of `data` to an open file, or raise and append nothing, as on a full disk."""
    written = 0
    try:
        while written < len(data):  # After a short write, the next one gives the reason.
            written += os.write(descriptor, data[written:])
    except OSError:
        if written:
            os.ftruncate(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR) - written)
        raise


_held_locks: "weakref.WeakSet[HeldLock]" = weakref.WeakSet()


@contextlib.contextmanager
def file_lock(
    path: Path, shared: bool = False, wait: bool = True, flags: int = os.O_WRONLY | os.O_CREAT
) -> Iterator[None]:
    """Lock a file for the length of a block, creating it if need be.

    Unless it may `wait`, it raises `BlockingIOError` if another process has the lock. `flags` go
    to `os.open`: a folder, or a file that must not be created, takes `os.O_RDONLY`.
    """
    descriptor = os.open(path, flags, 0o666)
    try:
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


class HeldLock:
    """A file lock that lasts as long as this object. It shows that the file's writer is alive."""

    def __init__(self, lock: contextlib.ExitStack) -> None:
        self.release = weakref.finalize(self, lock.close)
        self.release.atexit = False
        _held_locks.add(self)


def try_hold_lock(path: Path) -> HeldLock | None:
    """Lock a file until the result is released or dropped. Return None if it is locked already."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))  # This error must not be ignored.
    lock = contextlib.ExitStack()
    try:
        lock.enter_context(file_lock(path, wait=False))
    except BlockingIOError:
        return None
    except OSError:  # Where a file system has no locks, nothing seems held.
        pass
    return HeldLock(lock)


def create_locked_file(path: Path, separator: str) -> tuple[Path, HeldLock]:
    """Create and lock a new file. If `path` is taken, a number is added to its name."""
    for number in itertools.count(1):
        name = path if number == 1 else path.with_stem(f"{path.stem}{separator}{number}")
        with contextlib.suppress(FileExistsError):
            name.touch(exist_ok=False)
            if held := try_hold_lock(name):
                return name, held
    raise AssertionError


def _release_copies() -> None:
    """Close the locks in a forked child, since a DataLoader's worker may outlive its rank."""
    for each in list(_held_locks):
        each.release()


os.register_at_fork(after_in_child=_release_copies)


def usual_user_folder(parent: str | Path, stem: str = "ezpz") -> Path:
    """Return the usual path of this user's folder in a shared place, such as /tmp/ezpz-1000."""
    return Path(parent, f"{stem}-{os.getuid()}")


def usable_user_folder(parent: str | Path, stem: str = "ezpz") -> Path:
    """Return the path of this user's folder, with a number added if another user took its name."""
    usual = folder = usual_user_folder(parent, stem)
    for number in itertools.count(1):
        if not os.path.lexists(folder) or _is_own(folder):
            break
        folder = usual.with_name(f"{usual.name}-{number}")
    return folder


def make_private_folder(parent: str | Path, stem: str = "ezpz") -> Path:
    """Make this user's folder in a shared place such as /tmp, closed to others, and return it."""
    while True:
        folder = usable_user_folder(parent, stem)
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
    """Yield a new private scratch folder, and remove it afterwards.

    Folders of the same kind that killed processes left are removed too.
    """
    siblings = make_private_folder(parent) / kind
    siblings.mkdir(exist_ok=True)
    folder = siblings / (name or os.urandom(6).hex())
    with contextlib.ExitStack() as stack:
        # The outer lock keeps a sweep from seeing a folder before its owner holds it.
        with file_lock(siblings, flags=os.O_RDONLY):
            _remove_unheld(siblings)
            folder.mkdir()
            stack.enter_context(file_lock(folder, flags=os.O_RDONLY))
        stack.callback(remove_tree, folder)
        yield folder


def clear_work_folders(kind: str, parent: str | Path) -> None:
    """Remove the scratch folders of one kind that killed processes left."""
    siblings = usable_user_folder(parent) / kind
    if siblings.is_dir():
        with file_lock(siblings, flags=os.O_RDONLY):
            _remove_unheld(siblings)


def _remove_unheld(siblings: Path) -> None:
    for other in siblings.iterdir():
        with contextlib.suppress(OSError), file_lock(other, wait=False, flags=os.O_RDONLY):
            remove_tree(other)


def nearest_existing_path(path: Path) -> Path:
    """Return the path if it exists, or else the closest of its parents that does."""
    return next(folder for folder in (path, *path.parents) if folder.exists())


def free_bytes(folder: Path) -> int:
    """Return how many bytes this user can still write on a folder's file system."""
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize


def remove_tree(folder: Path) -> None:
    """Remove a folder with all that is in it, even read-only folders. Errors are ignored."""
    # A process that is ending can still create a file in a folder that has just been emptied.
    for _attempt in range(5):
        if not folder.exists():
            return
        import shutil  # Slow to import, on thousands of nodes that seldom need it.

        for parent, children, _ in os.walk(folder):
            for child in (Path(parent, name) for name in children):
                if not child.is_symlink():
                    with contextlib.suppress(OSError):
                        child.chmod(0o700)  # Unpacked root file systems hold read-only folders.
        shutil.rmtree(folder, ignore_errors=True)


_OTHERS_READ, _OTHERS_ENTER = 0o044, 0o011
_MOST_LOOKED_AT = 50


def is_home_or_above(folder: Path) -> bool:
    """Whether a folder is the user's home directory, or one of its parents."""
    return Path(os.path.expanduser("~")).resolve().is_relative_to(folder)  # noqa: PTH111 (never raises)


def owner_only_files(root: Path, names: Iterable[str]) -> set[str]:
    """Return the files among `names` that their owner has closed to everyone else.

    Under umask 077 all files are closed, which shows no intent, so then none is returned.
    """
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


_NETWORK_FILE_SYSTEMS = ("lustre", "nfs", "gpfs", "dvs", "beegfs", "ceph", "cifs", "panfs", "weka")


def is_on_network_filesystem(path: str, mounts: Path = Path("/proc/self/mounts")) -> bool:
    """Whether a path lies on a shared file system, such as Lustre or NFS."""
    if not mounts.exists():
        return False
    real = Path(path).resolve()
    rows = [line.split() for line in mounts.read_text(errors="replace").splitlines()]
    above = [(len(row[1]), n, row[2]) for n, row in enumerate(rows) if real.is_relative_to(row[1])]
    return bool(above) and max(above)[2].removeprefix("fuse.").startswith(_NETWORK_FILE_SYSTEMS)
