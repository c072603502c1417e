"""Finds and signals a node's ranks, with everything that they started."""

import collections
import contextlib
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ezpz.node.nested import find_nested

_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "busybox", "time"})
_FILTERS = frozenset(
    {"tee", "cat", "grep", "sed", "awk", "gawk", "mawk", "cut", "tr", "ts", "pv", "gzip", "zstd"}
)


class Process(NamedTuple):
    pid: int
    parent: int
    name: str


def _look_up(pid: int) -> Process | None:
    with contextlib.suppress(OSError, ValueError):
        head, _, rest = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")
        state, parent, *_ = rest.split()
        return None if state == "Z" else Process(pid, int(parent), head.partition("(")[2])
    return None


def table() -> dict[int, Process]:
    """Return the live processes. Without /proc (macOS), none."""
    found = (_look_up(int(folder.name)) for folder in Path("/proc").glob("[0-9]*"))
    return {process.pid: process for process in found if process}


def read_words(pid: int, file: str) -> list[str]:
    """Return a process's `cmdline` or `environ`, or nothing if it is gone or not ours."""
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{file}").read_bytes()).split("\0")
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


def handles(pid: int, how: str, number: int) -> bool:
    """`how` is SigCgt (it catches the signal) or SigIgn (it ignores it)."""
    try:
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    except OSError:
        return False
    return bool(int(status.partition(f"{how}:")[2].split()[0], 16) >> (number - 1) & 1)


def programs(pid: int, number: int) -> list[int]:
    """Return who should get a signal that is meant for the rank `pid`.

    Not its helpers: a DataLoader worker that dies takes the training loop with it, before the
    checkpoint. But a shell passes no signal on, so its children get it directly; nor does torchrun
    pass on a notice.
    """
    is_notice = number in (signal.SIGUSR1, signal.SIGUSR2)
    try:
        is_shell = Path(f"/proc/{pid}/exe").readlink().name in _SHELLS
    except OSError:
        return [pid]
    if not is_shell and not (is_notice and find_nested(read_words(pid, "cmdline"))):
        return [pid]
    children = [child for child in table().values() if child.parent == pid]
    own = [] if children and is_notice and not handles(pid, "SigCgt", number) else [pid]
    # A pipeline's `tee` ends with its input. If it went first, the program could not print.
    meant = [
        child.pid for child in children if not (child.name in _FILTERS and _is_piped(child.pid))
    ]
    return own + [found for child in meant for found in programs(child, number)]


def _is_piped(pid: int) -> bool:
    try:
        return str(Path(f"/proc/{pid}/fd/0").readlink()).startswith("pipe:")
    except OSError:
        return False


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
