"""Delivers a notice to a node's programs, each once it has a handler, so that none dies of it.

A notice is ezpz's own warning before the wall time, or a signal such as SIGUSR1 from outside.
"""

import collections
import contextlib
import os
import re
import shlex
import signal
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ezpz.common import processes
from ezpz.common.processes import USER_SIGNALS, WARNING_SIGNALS, process_table
from ezpz.control.messages import NoticeReport
from ezpz.node import hook
from ezpz.node.nested import find_nested_launcher

# MERGED ezpz.node.addressees
# Which of a rank's processes an ending signal is meant for.

SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "busybox", "time"})
_FILTERS = frozenset(
    {"tee", "cat", "grep", "sed", "awk", "gawk", "mawk", "cut", "tr", "ts", "pv", "gzip", "zstd"}
)


def ending_signal_targets(pid: int) -> list[int]:
    """Return who should get a signal that is meant for the rank `pid`.

    Not its helpers: a DataLoader worker that dies takes the training loop with it, before the
    checkpoint. But a shell passes no signal on, so its children get it directly.
    """
    if not is_shell(pid):
        return [pid]
    children = [child for child in process_table().values() if child.parent == pid]
    # A pipeline's `tee` ends with its input. If it went first, the program could not print.
    meant = [
        child.pid for child in children if not (child.name in _FILTERS and _is_piped(child.pid))
    ]
    return [pid, *(found for child in meant for found in ending_signal_targets(child))]


def is_shell(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/exe").readlink().name in SHELLS
    except OSError:
        return False


def _is_piped(pid: int) -> bool:
    try:
        return str(Path(f"/proc/{pid}/fd/0").readlink()).startswith("pipe:")
    except OSError:
        return False


# MERGED ezpz.node.handlers
# Finds the programs among a node's rank processes, and the signals that each has a handler for.
#
# A Python says so itself, through `hook/signal_calls.py`. For any other process the kernel says
# which signals it catches.

_ALL_SIGNALS = frozenset(signal.valid_signals())
# No program wants it, so one that catches it catches everything: Go, or bash with an EXIT trap.
_CATCH_ALL = signal.SIGVTALRM
_MOST_SCRIPT_BYTES = 1 << 20


class Note(NamedTuple):
    """What a Python has said of itself."""

    parent: int
    kind: str
    """launcher, such as torchrun; rank, if it is in a process group; or unknown."""
    handled: frozenset[int]


class RankProgram(NamedTuple):
    """A process that a notice may be meant for."""

    pid: int
    handled: frozenset[int]
    """The signals for which the program itself has a handler."""
    caught: frozenset[int]
    """Those, and the ones that a library or a runtime catches."""
    role: Literal["main", "shell", "helper"] = "main"
    """A shell is one that runs the main program. A helper runs beside it."""
    is_python: bool = False
    is_rank: bool = False


def read_notes(folder: Path) -> dict[int, Note]:
    """Return the notes by pid, as the container numbers them."""
    notes = {}
    for file in hook.hook_folder(folder).glob("handlers/*"):
        with contextlib.suppress(OSError, ValueError):
            parent, kind, *numbers = file.read_text().split()
            notes[int(file.name)] = Note(int(parent), kind, frozenset(map(int, numbers)))
    return notes


def programs_by_notes(roots: Iterable[int], notes: Mapping[int, Note]) -> list[RankProgram]:
    """Return the programs where there is no /proc to look at: on macOS, or in an engine's VM."""
    if not notes:
        return [RankProgram(root, frozenset(), _ALL_SIGNALS) for root in roots]
    unnoted = _ALL_SIGNALS.difference(WARNING_SIGNALS)
    started_by = {pid: notes.get(note.parent) for pid, note in notes.items()}
    return [
        RankProgram(pid, notes[pid].handled | unnoted, notes[pid].handled | unnoted, is_python=True)
        for pid, parent in started_by.items()
        if notes[pid].kind != "launcher"
        and (not parent or parent.kind == "launcher" or notes[pid].kind == "rank")
    ]


class ProcessTree:
    """One look at this machine's processes."""

    def __init__(self, notes: Mapping[int, Note]) -> None:
        self._notes = notes
        self._children: dict[int, list[int]] = collections.defaultdict(list)
        for process in processes.process_table().values():
            self._children[process.parent].append(process.pid)

    def programs(self, pid: int) -> list[RankProgram]:
        """Return the programs at and below `pid`, without their wrappers and their workers."""
        if not (status := _status(pid)):
            return []
        caught, blocked = _signals(status["SigCgt"]), _signals(status["SigBlk"])
        if is_shell(pid):
            return self._of_shell(pid, caught)
        words = _command(pid)
        note = self._notes.get(int(status.get("NSpid", str(pid)).split()[-1]))
        if find_nested_launcher(words) or (note and note.kind == "launcher"):
            return self._below(pid)
        # A program that waits with sigwait or signalfd blocks its signals instead.
        caught |= frozenset() if _CATCH_ALL in blocked else blocked
        # Forks, such as a DataLoader's workers, inherit the command and the handlers.
        started = [child for child in self._children[pid] if _command(child) != words]
        below = [program for child in started for program in self.programs(child)]
        if note:
            handled = caught - (frozenset(WARNING_SIGNALS) - note.handled)
            own = RankProgram(pid, handled, caught, is_python=True, is_rank=note.kind == "rank")
            if note.handled or own.is_rank:
                return [own]
            is_waiting = _is_waiting_for_child(pid)
            return [own, *(one for one in below if one.is_rank or (is_waiting and one.is_python))]
        is_python = _executable(pid).startswith("python")
        # Such as `uv run`, `timeout` or `nsys`. They catch signals only to pass them on.
        is_wrapper = any(one.is_python for one in below) or any(
            _last_word(_command(child)) == _last_word(words) for child in started
        )
        if is_wrapper and not is_python:
            return below
        handled = frozenset() if _CATCH_ALL in caught else caught
        return [RankProgram(pid, handled, caught, is_python=is_python)]

    def _below(self, pid: int) -> list[RankProgram]:
        return [program for child in self._children[pid] for program in self.programs(child)]

    def _of_shell(self, pid: int, caught: frozenset[int]) -> list[RankProgram]:
        traps = caught & _traps_in_script(pid) if _CATCH_ALL in caught else caught
        below = {child: self.programs(child) for child in self._children[pid]}
        pythons = [child for child, found in below.items() if any(one.is_python for one in found)]
        handling = [child for child, found in below.items() if any(map(_takes_warnings, found))]
        candidates = pythons or handling
        main = [child for child in candidates if not _is_in_background(child)] or candidates
        programs = [RankProgram(pid, traps, traps, "shell" if main else "main")]
        for child, found in below.items():
            programs += found if child in main else [one._replace(role="helper") for one in found]
        return programs


def _takes_warnings(program: RankProgram) -> bool:
    return not program.handled.isdisjoint(WARNING_SIGNALS)


def _status(pid: int) -> dict[str, str]:
    lines = "".join(processes.read_proc_list(pid, "status")).splitlines()
    return dict(line.partition(":")[::2] for line in lines)


def _signals(mask: str) -> frozenset[int]:
    bits = int(mask, 16)
    return frozenset(number for number in _ALL_SIGNALS if bits >> (number - 1) & 1)


def _command(pid: int) -> list[str]:
    return processes.read_proc_list(pid, "cmdline")[:-1]


def _last_word(words: Sequence[str]) -> str:
    """A wrapper may have looked the program up, so its folder does not count."""
    return words[-1].rpartition("/")[2] if words else ""


def _executable(pid: int) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/exe").readlink().name
    return ""


def _is_waiting_for_child(pid: int) -> bool:
    return processes.read_proc_list(pid, "wchan")[:1] == ["do_wait"]


def _is_in_background(pid: int) -> bool:
    """A script starts what is followed by `&` with SIGQUIT ignored."""
    return signal.SIGQUIT in _signals(_status(pid).get("SigIgn", "0"))


def _traps_in_script(pid: int) -> frozenset[int]:
    """Return the signals that a bash script's `trap` lines name.

    With an EXIT trap, bash catches every signal and then dies of it, so the kernel cannot tell.
    """
    words = _command(pid)
    text, script = "\n".join(words), Path(f"/proc/{pid}/fd/255")
    with contextlib.suppress(OSError, ValueError):
        # The two ways in which a submitted run starts its script.
        if copy := re.search(r'^eval "\$\(cat (.+)\)"$', text, re.MULTILINE):
            script = Path(shlex.split(copy[1])[0])
        elif '. "$0"' in words:
            script = Path(f"/proc/{pid}/cwd", words[words.index('. "$0"') + 1])
        if script.is_file():
            with script.open("rb") as stream:
                text = os.fsdecode(stream.read(_MOST_SCRIPT_BYTES))
    text = re.sub(r"(?<!\S)#.*", "", text)
    traps = re.findall(r"""\btrap\s+(?:'[^']*'|"[^"]*"|\S+)([ \t\w]+)""", text)
    names = {f"SIG{word.upper().removeprefix('SIG')}" for line in traps for word in line.split()}
    return frozenset(number for number in signal.Signals if number.name in names)


# MERGED ezpz.node.notices
# Delivers a notice to a node's programs, each once it has a handler, so that none dies of it.
#
# A notice is ezpz's own warning before the wall time, or a signal such as SIGUSR1 from outside.


class Delivery(NamedTuple):
    pid: int
    number: int
    is_handled: bool
    """False if only a library catches it. The program gets it again if it installs a handler."""


class NoticeDelivery:
    """One notice on one node. It is pure: programs in, deliveries out."""

    def __init__(self, number: int, warn_signal: int) -> None:
        """`number` came from outside, and is 0 for the warning. `warn_signal` is the user's."""
        self._number, self._warn_signal = number, warn_signal
        self._made: set[Delivery] = set()
        self._warned: set[int] = set()
        self._is_first_look, self._has_seen_python = True, False
        self._is_released = False
        self._held: list[Delivery] = []
        self._mains: set[int] = set()
        self._ranks = 0

    def look(
        self, programs: Sequence[RankProgram], ranks: int
    ) -> tuple[list[Delivery], NoticeReport]:
        """Return the signals to send now, and what to tell the CLI first.

        The rest are held, so that all nodes can send theirs at one moment. A signal from outside
        has come to all nodes at once, so it is held only for a handler that is installed later.
        """
        if self._has_seen_python:  # What a script does next, such as an rsync, is left alone.
            programs = [one for one in programs if one.is_python or one.role == "shell"]
        self._has_seen_python |= any(one.is_python and one.role == "main" for one in programs)
        self._mains, self._ranks = {one.pid for one in programs if one.role == "main"}, ranks
        choices = [self._choose(program) for program in programs if program.pid not in self._warned]
        due = [one for one in choices if one and one not in self._made]
        is_for_a_main = any(one.pid in self._mains for one in due)
        if not (self._number or self._warn_signal or is_for_a_main):
            due = []  # A shell's trap may pass it on to a program that would die of it.
        is_prompt = self._is_released or (self._is_first_look and self._number) or not is_for_a_main
        self._is_first_look = False
        self._held = [] if is_prompt else [one for one in due if one.is_handled]
        return self._make([one for one in due if one not in self._held])

    def release(self) -> tuple[list[Delivery], NoticeReport]:
        """Return the signals that were held, as `look` does. No later one is held."""
        self._is_released = True
        held, self._held = self._held, []
        return self._make(held)

    def _make(self, deliveries: list[Delivery]) -> tuple[list[Delivery], NoticeReport]:
        self._made.update(deliveries, (one._replace(is_handled=False) for one in deliveries))
        self._warned |= {one.pid for one in deliveries if one.is_handled} & self._mains
        sent = sorted({int(one.number) for one in self._made})
        held = sum(one.pid in self._mains for one in self._held)
        unready = max(0, self._ranks - len(self._warned) - held)
        return deliveries, NoticeReport(self._number, sent, held, unready)

    def _choose(self, program: RankProgram) -> Delivery | None:
        pid, number = program.pid, self._number
        if number in program.caught:
            return Delivery(pid, number, number in program.handled)
        # A scheduler's SIGUSR1 is a warning too, and a program may know that by another signal.
        if number not in (0, signal.SIGUSR1) or program.role == "helper":
            return None
        if self._warn_signal:
            usable, wanted = program.caught, [self._warn_signal]
        else:
            usable, wanted = program.handled, list(WARNING_SIGNALS)
        if program.role == "shell":  # Its trap for SIGTERM is there to end the program.
            wanted = [one for one in wanted if one in USER_SIGNALS and not number]
        chosen = next((one for one in wanted if one in usable), None)
        return Delivery(pid, chosen, chosen in program.handled) if chosen else None
