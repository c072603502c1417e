"""Tells what a rank does while the job takes no step, from its CPU time, I/O and memory.

The kernel knows these for any process, also for one that is stopped or holds the GIL. They are
joined with what the rank's observer says, if it has one, into signs of life of three strengths.
"""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

IDLE, BUSY, COMPUTING, WORKING = range(4)
"""The strengths. A hang can look BUSY, by spinning, and an endless loop can look COMPUTING."""

_BUSY_SHARE, _POLLING_SHARE = 0.05, 0.8
_OWN_BULK_BYTES = 1 << 16
# A tracker's helper reads and writes a little all the time, which is no sign of the rank's work.
_BULK_BYTES, _BULK_SECONDS = 1 << 20, 5
_GROWTH_BYTES = 4 << 20
_TICKS, _PAGE_BYTES = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")


class Usage(NamedTuple):
    """What a rank's processes have used so far. "Own" is its training thread. CPU is in seconds."""

    state: str = "S"
    """The own thread's state in the kernel, such as T for stopped or D for waiting on a disk."""
    own_cpu: float = 0
    threads_cpu: float = 0
    children_cpu: float = 0
    own_read: int = 0
    own_written: int = 0
    read: int = 0
    written: int = 0
    memory: int = 0
    just_sent: int = 0
    """The bytes sent and received over TCP since the last look."""


def _stat(path: str) -> list[str]:
    """The fields of a `stat` file, from the state on."""
    return Path(path, "stat").read_text(errors="replace").rpartition(")")[2].split()


def _io(path: str) -> tuple[int, int]:
    with contextlib.suppress(OSError):  # Some kernels keep no count.
        words = Path(path, "io").read_text().split()
        return int(words[1]), int(words[3])
    return 0, 0


def resident_bytes(pid: int) -> int:
    """Return the memory that a process holds, or 0 if it is gone."""
    try:
        return int(_stat(f"/proc/{pid}")[21]) * _PAGE_BYTES
    except OSError:
        return 0


def read_usage(pid: int, thread: int, children: Iterable[int], quiet: float) -> Usage | None:
    """Return a rank's usage, or None if it cannot be seen. It has been `quiet` for some seconds."""
    try:
        uptime = float(Path("/proc/uptime").read_text().split()[0])
        threads = list(map(int, os.listdir(f"/proc/{pid}/task")))  # noqa: PTH208
        own = f"/proc/{pid}/task/{thread if thread in threads else pid}"
        fields = _stat(own)
    except OSError:
        return None
    threads_cpu = children_cpu = 0.0
    for other in (path for one in threads if (path := f"/proc/{pid}/task/{one}") != own):
        with contextlib.suppress(OSError):
            theirs = _stat(other)
            cpu, age = (
                (int(theirs[11]) + int(theirs[12])) / _TICKS,
                uptime - int(theirs[19]) / _TICKS,
            )
            # A library's thread that has polled all its life, as oneCCL's do, shows nothing.
            if not (age > quiet and cpu > _POLLING_SHARE * age):
                threads_cpu += cpu
    read = written = memory = 0
    for one in (pid, *children):
        with contextlib.suppress(OSError):
            theirs, (more_read, more_written) = _stat(f"/proc/{one}"), _io(f"/proc/{one}")
            # The last two are those of the children that it has waited for.
            children_cpu += sum(map(int, theirs[13 if one == pid else 11 : 15])) / _TICKS
            read, written = read + more_read, written + more_written
            memory += int(theirs[21]) * _PAGE_BYTES
    own_cpu = (int(fields[11]) + int(fields[12])) / _TICKS
    return Usage(fields[0], own_cpu, threads_cpu, children_cpu, *_io(own), read, written, memory)


class ActivityMeter:
    """Compares one rank's usage from look to look, and keeps the time of each sign of life."""

    def __init__(self, quiet_since: float) -> None:
        self.description = "is running"
        """What the rank did at the last look, as the end of a sentence."""
        self._signs = [quiet_since] * (WORKING + 1)
        self._last: tuple[float, Usage, int, int] | None = None
        self._bulk_start = (0.0, 0)
        self._most_memory = 0

    def seconds_since(self, now: float) -> tuple[float, float, float]:
        """Return how long ago the rank was last at least WORKING, COMPUTING and BUSY."""
        working, computing, busy = (now - self._signs[one] for one in (WORKING, COMPUTING, BUSY))
        return working, computing, busy

    def look(
        self, now: float, usage: Usage | None, printed: int, facts: Mapping[str, Any], is_mute: bool
    ) -> None:
        """Take the rank's usage, the bytes that it has printed, and its observer's facts or none.

        `is_mute` says that the observer's thread no longer gets to run.
        """
        if usage is None:
            strength, self.description = COMPUTING, "cannot be seen from its node"
        else:
            strength, self.description = self._judge(now, usage, printed, facts, is_mute)
            self._last = (now, usage, printed, facts.get("moves", 0))
        for weaker in range(strength + 1):
            self._signs[weaker] = now

    def _judge(
        self, now: float, usage: Usage, printed: int, facts: Mapping[str, Any], is_mute: bool
    ) -> tuple[int, str]:
        phase = facts.get("phase")
        if usage.state in "Tt":
            return IDLE, "is stopped"
        if phase == "debugging":
            return WORKING, "is in a debugger"
        if not self._last:
            self._bulk_start = (now, usage.read + usage.written - printed)
            self._most_memory = usage.memory
            return IDLE, "is running"
        then, last, last_printed, last_moves = self._last
        least_cpu, has_moved = _BUSY_SHARE * (now - then), facts.get("moves", 0) != last_moves
        # With no observer, the program may be any process below the first.
        written = usage.own_written - last.own_written if facts else usage.written - last.written
        own_io = max(0, written - (printed - last_printed)) + usage.own_read - last.own_read
        has_own_cpu = usage.own_cpu - last.own_cpu >= least_cpu
        has_threads_cpu = usage.threads_cpu - last.threads_cpu >= least_cpu
        has_children_cpu = usage.children_cpu - last.children_cpu >= 4 * least_cpu
        advances = own_io > 0 or (bool(facts) and (has_children_cpu or (has_own_cpu and has_moved)))
        # A GPU's host spins while it waits.
        is_waiting = facts.get("waits_in") or facts.get("is_pending")

        if self._has_moved_data(now, usage, printed) or own_io >= _OWN_BULK_BYTES:
            return WORKING, f"is {phase or 'moving data'}"
        if phase and (advances or (phase == "compiling" and has_threads_cpu)):
            return (COMPUTING if phase == "exiting" else WORKING), f"is {phase}"
        if facts.get("is_in_model") and has_own_cpu and has_moved:
            return WORKING, "runs the model"
        if advances:
            return COMPUTING, "reads or writes a little" if own_io else "is computing"
        if facts.get("has_raised"):
            return IDLE, "has raised an exception, but does not exit"
        if phase:
            return BUSY, f"is {phase}, but seems blocked"
        if usage.state == "D":
            return BUSY, "waits for a disk or a driver"
        if is_mute and not has_threads_cpu:
            return IDLE, "holds the GIL"
        if not is_waiting and (has_own_cpu or has_threads_cpu or has_children_cpu):
            return BUSY, "is busy in one place" if facts else "is computing"
        return IDLE, "is idle"

    def _has_moved_data(self, now: float, usage: Usage, printed: int) -> bool:
        """Whether the rank has lately read or written much, or grown, as it does while it loads."""
        moved, (began, moved_before) = usage.read + usage.written - printed, self._bulk_start
        moved_before -= usage.just_sent
        self._bulk_start = (began, moved_before)
        is_bulk = moved - moved_before >= _BULK_BYTES
        if is_bulk or now - began >= _BULK_SECONDS:
            self._bulk_start = (now, moved)
        has_grown = usage.memory - self._most_memory >= _GROWTH_BYTES
        if has_grown:
            self._most_memory = usage.memory
        return is_bulk or has_grown
