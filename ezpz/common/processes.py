"""This machine's processes: finding them and their descendants, their signals, cores and limits."""

import collections
import contextlib
import os
import resource
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    """A live process, as /proc describes it."""

    pid: int
    parent: int
    name: str


def _read(pid: int, name: str) -> str:
    # Without pathlib, which would take most of the time when there are thousands of processes.
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
        return os.fsdecode(file.read())


def _look_up(pid: int) -> Process | None:
    with contextlib.suppress(OSError, ValueError):
        head, _, rest = _read(pid, "stat").rpartition(")")
        state, parent, _ = rest.split(maxsplit=2)
        return None if state == "Z" else Process(pid, int(parent), head.partition("(")[2])
    return None


def process_table() -> dict[int, Process]:
    """Return the live processes by their ids. Without /proc, as on macOS, it is empty."""
    names = os.listdir("/proc") if Path("/proc").is_dir() else []  # noqa: PTH208
    found = (_look_up(int(name)) for name in names if name.isdecimal())
    return {process.pid: process for process in found if process}


def read_procfs_list(pid: int, file: str) -> list[str]:
    """Return the entries of a process's `cmdline` or `environ`, or none if it cannot be read."""
    try:
        return _read(pid, file).split("\0")
    except OSError:
        return []


def process_tree(roots: Iterable[int], marker: str | None = None) -> set[int]:
    """Return the ids of the processes `roots`, and of all their descendants.

    Processes with the entry `marker` in their environment count as roots, which finds children that
    detached.
    """
    children = collections.defaultdict(list)
    found = list(roots)
    for pid, parent, _ in process_table().values():
        children[parent].append(pid)
        if marker and marker in read_procfs_list(pid, "environ"):
            found.append(pid)
    for pid in found:
        found.extend(children.pop(pid, ()))
    return set(found)


def topmost_marked_pids(marker: str) -> list[int]:
    """Return the topmost of the processes that have the entry `marker` in their environment."""
    members, everyone = process_tree((), marker), process_table()
    return [pid for pid in members if pid in everyone and everyone[pid].parent not in members]


def ancestor_start_time(value: str) -> float | None:
    """Return when the oldest ancestor process with `value` in an environment variable started."""
    eldest, pid = os.getpid(), os.getppid()
    while any(word.endswith(f"={value}") for word in read_procfs_list(pid, "environ")):
        eldest, process = pid, _look_up(pid)
        pid = process.parent if process else 0
    ticks = process_start_time(eldest)
    if ticks is None:
        return None
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted + int(ticks) / os.sysconf("SC_CLK_TCK")


def pids_in_session(leader: int) -> list[int]:
    """Return the ids of the processes in the session that `leader` leads."""
    members = []
    for pid in process_table():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader:
                members.append(pid)
    return members


def is_file_unused(file: Path) -> bool:
    """Whether none of this user's processes has a file open. Without /proc, it is False."""
    everyone = process_table()
    for pid in everyone:
        with contextlib.suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    # By name first: a look at a file on a hung mount would hang too.
                    if descriptor.readlink().name == file.name and descriptor.samefile(file):
                        return False
    return bool(everyone)


def has_signal_in_mask(pid: int, how: str, number: int) -> bool:
    """Whether a process catches a signal (`how` is "SigCgt") or ignores it ("SigIgn")."""
    try:
        status = _read(pid, "status")
    except OSError:
        return False
    return bool(int(status.partition(f"{how}:")[2].split()[0], 16) >> (number - 1) & 1)


def send_signal(pids: Iterable[int], number: int) -> None:
    """Send a signal to processes, skipping those that are gone or not ours."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def is_alive(pid: int) -> bool:
    """Whether a process of this user's still runs. A zombie does not."""
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return _look_up(pid) is not None or not Path("/proc/self").exists()


def kill_marked_processes(marker: str) -> None:
    """Kill all processes with the entry `marker` in their environment, and their descendants."""
    for _ in range(20):  # A process can fork between the look and the kill.
        left = process_tree((), marker)
        if not left:
            return
        send_signal(left, signal.SIGKILL)
        time.sleep(0.01)


def open_file_limit_needed(connections: int) -> int:
    """Return the limit on open files that a process needs for so many connections."""
    return connections + 1024  # The usual limit stays for everything else.


def raise_open_file_limit(count: int) -> int:
    """Raise the soft limit on open files to `count` if possible, and return the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        except (OSError, ValueError):  # macOS allows less than its hard limit says.
            return soft
    return allowed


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
"""The user signals that came while there were no ranks. The next ranks get them."""


class Interrupted(SystemExit):
    """The exception that ends ezpz when it gets SIGINT, SIGTERM or the like outside a training."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def shell_exit_status(returncode: int) -> int:
    """Turn subprocess's return code into a shell's exit status, where signal N is 128 + N."""
    return 128 - returncode if returncode < 0 else returncode


def defer_sigusr_signals() -> None:
    """Keep SIGUSR1 and SIGUSR2 in `deferred_signals`, instead of dying of them."""
    for number in USER_SIGNALS:
        signal.signal(number, lambda number, _: deferred_signals.add(number))


def raise_on_termination_signals() -> None:
    """Make signals such as SIGTERM raise `Interrupted`, so that every `finally` runs.

    SIGUSR1 and SIGUSR2 are saved instead, to be forwarded to the ranks that start next.
    """

    def interrupt(number: int, _: object) -> None:
        raise Interrupted(number)

    defer_sigusr_signals()
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)


def start_daemon_thread(work: Callable[..., object], *arguments: object) -> None:
    """Call a function on a thread that does not keep the process from exiting."""
    threading.Thread(target=work, args=arguments, daemon=True).start()


RUN_MARKER_VARIABLE = "EZPZ_NODE_RUN"
"""In the environment of all that a node's ranks start, with the name of the agent's folder."""


def run_env_marker(folder: Path) -> str:
    """Return the environment entry `NAME=value` that marks a run's processes, given its folder."""
    return f"{RUN_MARKER_VARIABLE}={folder.name}"


def own_cpus() -> list[int]:
    """Return the numbers of the CPUs that this process may run on."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    return sorted(os.sched_getaffinity(0))


@contextlib.contextmanager
def without_cpu_binding() -> Iterator[None]:
    """Lift the CPU binding for a block, so that processes started in it may use the whole node."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def process_start_time(pid: int) -> str | None:
    """Return a live process's start time, which tells it from a later one with the same pid."""
    with contextlib.suppress(OSError):
        state, *fields = _read(pid, "stat").rpartition(")")[2].split()
        return None if state == "Z" else fields[18]
    return None
