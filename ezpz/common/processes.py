"""The signals that concern a job, and how a command takes them while it has no ranks."""

import collections
import contextlib
import os
import resource
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# MERGED ezpz.cluster.processes
# This machine's processes: finding them, their families, and signalling them.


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


def process_table() -> dict[int, Process]:
    """Return the live processes. Without /proc (macOS), none."""
    names = os.listdir("/proc") if Path("/proc").is_dir() else []  # noqa: PTH208
    found = (_look_up(int(name)) for name in names if name.isdecimal())
    return {process.pid: process for process in found if process}


def read_proc_list(pid: int, file: str) -> list[str]:
    """Return a process's `cmdline` or `environ`, or nothing if it is gone or not ours."""
    try:
        return _read(pid, file).split("\0")
    except OSError:
        return []


def process_family(roots: Iterable[int], marker: str | None = None) -> set[int]:
    """Return `roots`, all processes with `marker` in their environment, and their descendants.

    The marker finds children that detached.
    """
    children = collections.defaultdict(list)
    found = list(roots)
    for pid, parent, _ in process_table().values():
        children[parent].append(pid)
        if marker and marker in read_proc_list(pid, "environ"):
            found.append(pid)
    for pid in found:
        found.extend(children.pop(pid, ()))
    return set(found)


def family_roots(marker: str) -> list[int]:
    """Return the processes with `marker` that were started from outside its family."""
    members, everyone = process_family((), marker), process_table()
    return [pid for pid in members if pid in everyone and everyone[pid].parent not in members]


def ancestor_start_time(value: str) -> float | None:
    """Return when the first of this process's line began to have a variable with this value."""
    eldest, pid = os.getpid(), os.getppid()
    while any(word.endswith(f"={value}") for word in read_proc_list(pid, "environ")):
        eldest, pid = pid, parent.parent if (parent := _look_up(pid)) else 0
    with contextlib.suppress(OSError):
        ticks = int(_read(eldest, "stat").rpartition(")")[2].split()[19])
        return (
            time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
        )
    return None


def session_members(leader: int) -> list[int]:
    members = []
    for pid in process_table():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader:
                members.append(pid)
    return members


def is_file_unused(file: Path) -> bool:
    """Among this user's processes. Without /proc (macOS), someone may."""
    for pid in (everyone := process_table()):
        with contextlib.suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    # By name first: a look at a file on a hung mount would hang too.
                    if descriptor.readlink().name == file.name and descriptor.samefile(file):
                        return False
    return bool(everyone)


def has_signal_in_mask(pid: int, how: str, number: int) -> bool:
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
        if not (left := process_family((), marker)):
            return
        send_signal(left, signal.SIGKILL)
        time.sleep(0.01)


# MERGED ezpz.cluster.limits
# The limit on open files, which is often 1,024 unless a process asks for more.

_FOR_EVERYTHING_ELSE = 1024


def open_files_needed(connections: int) -> int:
    return connections + _FOR_EVERYTHING_ELSE


def allow_open_files(count: int) -> int:
    """Raise the soft limit to `count`, or as far as it goes. Return how many are allowed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        except (OSError, ValueError):  # macOS allows less than its hard limit says.
            return soft
    return allowed


# MERGED ezpz.control.signals
# The signals that concern a job, and how a command takes them while it has no ranks.

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
JOB_SIGNALS = (*ENDING_SIGNALS, *USER_SIGNALS)
# sbatch's --signal and scancel can send any other too. These are the ones that programs use.
OTHER_FORWARDED_SIGNALS = (signal.SIGALRM, signal.SIGXCPU, signal.SIGURG, signal.SIGWINCH)
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGUSR2)
"""A program is warned with the first of these that it handles. Lightning saves only on SIGUSR1."""
# A node holds the CLI's copy of a signal this long, in case the scheduler sends it one too.
ECHO_WAIT_SECONDS = 1

deferred_signals: set[int] = set()
"""The notices that this process has had while there were no ranks. The next ranks get them."""


class Interrupted(SystemExit):
    """An ending signal came while there were no ranks to pass it to."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def shell_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


def defer_user_signals() -> None:
    for number in USER_SIGNALS:
        signal.signal(number, lambda number, _: deferred_signals.add(number))


def unwind_on_signals() -> None:
    """An ending signal exits through every `finally`, and a notice is held for the ranks."""

    def interrupt(number: int, _: object) -> None:
        raise Interrupted(number)

    defer_user_signals()
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
