"""This machine's processes: finding them, their families, and signalling them."""

import collections
import contextlib
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    parent: int
    name: str


def _read(pid: int, name: str) -> str:
    # Without pathlib, which would be most of the time of a look at thousands of processes.
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
        return os.fsdecode(file.read())


def _look_up(pid: int) -> Process | None:
    with contextlib.suppress(OSError, ValueError):
        head, _, rest = _read(pid, "stat").rpartition(")")
        state, parent, _ = rest.split(maxsplit=2)
        return None if state == "Z" else Process(pid, int(parent), head.partition("(")[2])
    return None


def table() -> dict[int, Process]:
    """Return the live processes. Without /proc (macOS), none."""
    names = os.listdir("/proc") if Path("/proc").is_dir() else []  # noqa: PTH208
    found = (_look_up(int(name)) for name in names if name.isdecimal())
    return {process.pid: process for process in found if process}


def read_words(pid: int, file: str) -> list[str]:
    """Return a process's `cmdline` or `environ`, or nothing if it is gone or not ours."""
    try:
        return _read(pid, file).split("\0")
    except OSError:
        return []


def family(roots: Iterable[int], marker: str | None = None) -> set[int]:
    """Return `roots`, all processes with `marker` in their environment, and their descendants.

    The marker finds children that detached.
    """
    children = collections.defaultdict(list)
    found = list(roots)
    for pid, parent, _ in table().values():
        children[parent].append(pid)
        if marker and marker in read_words(pid, "environ"):
            found.append(pid)
    for pid in found:
        found.extend(children.pop(pid, ()))
    return set(found)


def eldest(marker: str) -> list[int]:
    """Return the processes with `marker` that were started from outside its family."""
    members, everyone = family((), marker), table()
    return [pid for pid in members if pid in everyone and everyone[pid].parent not in members]


def start_of_eldest_ancestor(value: str) -> float | None:
    """Return when the first of this process's line began to have a variable with this value."""
    eldest, pid = os.getpid(), os.getppid()
    while any(word.endswith(f"={value}") for word in read_words(pid, "environ")):
        eldest, pid = pid, parent.parent if (parent := _look_up(pid)) else 0
    with contextlib.suppress(OSError):
        ticks = int(_read(eldest, "stat").rpartition(")")[2].split()[19])
        return (
            time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
        )
    return None


def in_session(leader: int) -> list[int]:
    members = []
    for pid in table():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader:
                members.append(pid)
    return members


def nobody_has_open(file: Path) -> bool:
    """Among this user's processes. Without /proc (macOS), someone may."""
    for pid in (everyone := table()):
        with contextlib.suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    # By name first: a look at a file on a hung mount would hang too.
                    if descriptor.readlink().name == file.name and descriptor.samefile(file):
                        return False
    return bool(everyone)


def handles(pid: int, how: str, number: int) -> bool:
    """`how` is SigCgt (it catches the signal) or SigIgn (it ignores it)."""
    try:
        status = _read(pid, "status")
    except OSError:
        return False
    return bool(int(status.partition(f"{how}:")[2].split()[0], 16) >> (number - 1) & 1)


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return _look_up(pid) is not None or not Path("/proc/self").exists()


def kill_family(marker: str) -> None:
    """Again and again, since a process can fork between the look and the kill."""
    for _ in range(20):
        if not (left := family((), marker)):
            return
        send_signal(left, signal.SIGKILL)
        time.sleep(0.01)
