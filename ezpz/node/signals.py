"""Chooses which of a rank's processes get a signal, and when.

An ending signal, such as SIGTERM, goes to the rank's program at once. A *notice* is a warning:
ezpz's own before the wall time, or a signal such as SIGUSR1 from outside. It goes to a program only
once that has a handler, so that none dies of it. A Python reports its handlers through
`hook/signal_calls.py`. For any other process, the kernel tells which signals it catches.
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
from ezpz.common.processes import USER_SIGNALS, WARNING_SIGNALS
from ezpz.control.messages import WarningSignalStatus
from ezpz.node import hook
from ezpz.node.nested import find_nested_launcher

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "busybox", "time")
_FILTERS = "tee|cat|grep|sed|[gm]?awk|cut|tr|ts|pv|gzip|zstd"
_ALL_SIGNALS = frozenset(signal.valid_signals())
# No program wants this one, so whatever catches it catches all: Go, or bash with an EXIT trap.
_CATCH_ALL = signal.SIGVTALRM
_MAX_SCRIPT_BYTES = 1 << 20


def pids_to_signal_on_stop(pid: int) -> list[int]:
    """Return the processes that should get a signal which is to end the rank `pid`.

    Its helpers do not: a DataLoader worker that dies takes the training loop with it, before the
    checkpoint. But a shell passes no signal on, so its children get it directly.
    """
    targets = [pid]
    if _executable(pid) in _SHELLS:
        for child in processes.process_table().values():
            if child.parent != pid:
                continue
            # A pipeline's `tee` ends with its input. If it went first, the program could not print.
            is_piped = _proc_link(child.pid, "fd/0").startswith("pipe:")
            if not (is_piped and re.fullmatch(_FILTERS, child.name)):
                targets += pids_to_signal_on_stop(child.pid)
    return targets


class SignalHandlerReport(NamedTuple):
    """What a rank's Python process has reported: its parent, role and the signals it handles."""

    parent: int
    kind: str
    """launcher, such as torchrun; rank, if it is in a process group; or unknown."""
    handled: frozenset[int]


class RankProgram(NamedTuple):
    """A rank's process that may be signalled before the wall time, and the signals it catches."""

    pid: int
    handled: frozenset[int]
    """The signals for which the program itself has a handler."""
    caught: frozenset[int]
    """The handled signals, and those that a library or a runtime catches."""
    role: Literal["main", "shell", "helper"] = "main"
    """A shell runs the main program, and a helper runs beside it."""
    is_python: bool = False
    is_rank: bool = False


def read_signal_handlers(folder: Path) -> dict[int, SignalHandlerReport]:
    """Return which signals each of the ranks' Python processes handles, by pid in the container."""
    notes = {}
    for file in hook.py_hook_folder(folder).glob("handlers/*"):
        with contextlib.suppress(OSError, ValueError):
            parent, kind, *numbers = file.read_text().split()
            notes[int(file.name)] = SignalHandlerReport(
                int(parent), kind, frozenset(map(int, numbers))
            )
    return notes


def rank_programs_without_proc(
    roots: Iterable[int], notes: Mapping[int, SignalHandlerReport]
) -> list[RankProgram]:
    """Return the ranks' processes from their own reports, where /proc lacks them (macOS, a VM)."""
    if not notes:
        return [RankProgram(root, frozenset(), _ALL_SIGNALS) for root in roots]
    programs = []
    for pid, note in notes.items():
        parent = notes.get(note.parent)
        is_worker = parent and parent.kind != "launcher" and note.kind != "rank"
        if note.kind != "launcher" and not is_worker:
            handled = note.handled | _ALL_SIGNALS.difference(WARNING_SIGNALS)
            programs.append(RankProgram(pid, handled, handled, is_python=True))
    return programs


class ProcessTree:
    """A snapshot of this machine's processes, in which to find the ranks' training programs."""

    def __init__(self, notes: Mapping[int, SignalHandlerReport]) -> None:
        self._notes = notes
        self._children: dict[int, list[int]] = collections.defaultdict(list)
        for process in processes.process_table().values():
            self._children[process.parent].append(process.pid)

    def programs(self, pid: int) -> list[RankProgram]:
        """Return the user's programs at and below `pid`, without wrappers or DataLoader workers."""
        lines = "".join(processes.read_procfs_list(pid, "status")).splitlines()
        status = dict(line.partition(":")[::2] for line in lines)
        if not status:
            return []
        caught, blocked = _signals_in(status["SigCgt"]), _signals_in(status["SigBlk"])
        if _executable(pid) in _SHELLS:
            return self._programs_of_shell(pid, caught)
        command, children = _command(pid), self._children[pid]
        note = self._notes.get(int(status.get("NSpid", str(pid)).split()[-1]))
        if find_nested_launcher(command) or (note and note.kind == "launcher"):
            return [program for child in children for program in self.programs(child)]
        if _CATCH_ALL not in blocked:  # A program that waits with sigwait or signalfd blocks them.
            caught |= blocked
        # Forks, such as a DataLoader's workers, inherit the command and the handlers.
        started = [child for child in children if _command(child) != command]
        below = [program for child in started for program in self.programs(child)]
        if note:
            handled = caught - (frozenset(WARNING_SIGNALS) - note.handled)
            own = RankProgram(pid, handled, caught, is_python=True, is_rank=note.kind == "rank")
            if note.handled or own.is_rank:
                return [own]
            is_waiting = processes.read_procfs_list(pid, "wchan")[:1] == ["do_wait"]
            return [own, *(one for one in below if one.is_rank or (is_waiting and one.is_python))]
        is_python = _executable(pid).startswith("python")
        # Wrappers, such as `uv run`, `timeout` or `nsys`, catch signals only to pass them on.
        repeats_command = any(_last_word(_command(one)) == _last_word(command) for one in started)
        if not is_python and (repeats_command or any(one.is_python for one in below)):
            return below
        handled = frozenset() if _CATCH_ALL in caught else caught
        return [RankProgram(pid, handled, caught, is_python=is_python)]

    def _programs_of_shell(self, pid: int, caught: frozenset[int]) -> list[RankProgram]:
        traps = caught & _traps_in_script(pid) if _CATCH_ALL in caught else caught
        below = {child: self.programs(child) for child in self._children[pid]}
        pairs = [(child, one) for child, found in below.items() for one in found]
        pythons = [child for child, one in pairs if one.is_python]
        handling = [child for child, one in pairs if one.handled.intersection(WARNING_SIGNALS)]
        candidates = set(pythons or handling)
        main = {child for child in candidates if not _is_in_background(child)} or candidates
        programs = [RankProgram(pid, traps, traps, "shell" if main else "main")]
        for child, found in below.items():
            programs += found if child in main else [one._replace(role="helper") for one in found]
        return programs


def _signals_in(mask: str) -> frozenset[int]:
    bits = int(mask, 16)
    return frozenset(number for number in _ALL_SIGNALS if bits >> (number - 1) & 1)


def _command(pid: int) -> list[str]:
    return processes.read_procfs_list(pid, "cmdline")[:-1]


def _last_word(command: Sequence[str]) -> str:
    """A wrapper may have looked the program up, so its folder does not count."""
    return command[-1].rpartition("/")[2] if command else ""


def _proc_link(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return str(Path(f"/proc/{pid}/{name}").readlink())
    return ""


def _executable(pid: int) -> str:
    return _proc_link(pid, "exe").rpartition("/")[2]


def _is_in_background(pid: int) -> bool:
    """A script starts what is followed by `&` with SIGQUIT ignored."""
    return processes.has_signal_in_mask(pid, "SigIgn", signal.SIGQUIT)


def _traps_in_script(pid: int) -> frozenset[int]:
    """Return the signals that a bash script's `trap` lines name.

    With an EXIT trap, bash catches every signal and then dies of it, so the kernel cannot tell.
    """
    words = _command(pid)
    text, script = "\n".join(words), Path(f"/proc/{pid}/fd/255")
    with contextlib.suppress(OSError, ValueError):
        # These are the two ways in which a submitted run starts its script.
        if copy := re.search(r'^eval "\$\(cat (.+)\)"$', text, re.MULTILINE):
            script = Path(shlex.split(copy[1])[0])
        elif '. "$0"' in words:
            script = Path(f"/proc/{pid}/cwd", words[words.index('. "$0"') + 1])
        if script.is_file():
            with script.open("rb") as stream:
                text = os.fsdecode(stream.read(_MAX_SCRIPT_BYTES))
    text = re.sub(r"(?<!\S)#.*", "", text)
    traps = re.findall(r"""\btrap\s+(?:'[^']*'|"[^"]*"|\S+)([ \t\w]+)""", text)
    names = {f"SIG{word.removeprefix('SIG')}" for word in " ".join(traps).upper().split()}
    return frozenset(number for number in signal.Signals if number.name in names)


class SignalToSend(NamedTuple):
    """A signal that is to be sent to one process."""

    pid: int
    number: int
    is_handled: bool
    """False if only a library catches it. The program gets it again if it installs a handler."""


class WarningSignalPlanner:
    """Decides which of a node's processes get which signal, and when, to warn of the job's end.

    `number` is the signal that came from outside, or 0 for ezpz's warning before the wall time.
    `warn_signal` is the one that the user chose for warnings, or 0. The class does no I/O.
    """

    def __init__(self, number: int, warn_signal: int) -> None:
        self.number, self._warn_signal = number, warn_signal
        self._sent: set[SignalToSend] = set()
        self._held: list[SignalToSend] = []
        self._warned: set[int] = set()
        self._mains: set[int] = set()
        self._is_first_update, self._has_seen_python, self._is_released = True, False, False
        self._ranks = 0

    def signals_to_send(
        self, programs: Sequence[RankProgram], ranks: int
    ) -> tuple[list[SignalToSend], WarningSignalStatus]:
        """Return the warning signals to send to the ranks' processes now, and a status report.

        The rest are held, so that all nodes can send theirs at one moment. A signal from outside
        has come to all nodes at once, so it is held only for a handler that is installed later.
        """
        if self._has_seen_python:  # What a script does next, such as an rsync, is left alone.
            programs = [one for one in programs if one.is_python or one.role == "shell"]
        self._has_seen_python |= any(one.is_python and one.role == "main" for one in programs)
        self._mains, self._ranks = {one.pid for one in programs if one.role == "main"}, ranks
        choices = [self._choose(program) for program in programs if program.pid not in self._warned]
        due = [one for one in choices if one and one not in self._sent]
        is_for_a_main = any(one.pid in self._mains for one in due)
        if not (self.number or self._warn_signal or is_for_a_main):
            due = []  # A shell's trap may pass the signal on to a program that would die of it.
        goes_now = self._is_released or (self._is_first_update and self.number) or not is_for_a_main
        self._is_first_update = False
        self._held = [] if goes_now else [one for one in due if one.is_handled]
        return self._mark_sent([one for one in due if one not in self._held])

    def release_held(self) -> tuple[list[SignalToSend], WarningSignalStatus]:
        """Return the warning signals that awaited other nodes, and a report. Hold no more."""
        self._is_released = True
        held, self._held = self._held, []
        return self._mark_sent(held)

    def _mark_sent(self, due: list[SignalToSend]) -> tuple[list[SignalToSend], WarningSignalStatus]:
        self._sent.update(due, (one._replace(is_handled=False) for one in due))
        self._warned |= {one.pid for one in due if one.is_handled} & self._mains
        numbers = sorted({int(one.number) for one in self._sent})
        held = sum(one.pid in self._mains for one in self._held)
        unready = max(0, self._ranks - len(self._warned) - held)
        return due, WarningSignalStatus(self.number, numbers, held, unready)

    def _choose(self, program: RankProgram) -> SignalToSend | None:
        pid, number = program.pid, self.number
        if number in program.caught:
            return SignalToSend(pid, number, number in program.handled)
        # A scheduler's SIGUSR1 is a warning too, and a program may expect that as another signal.
        if number not in (0, signal.SIGUSR1) or program.role == "helper":
            return None
        if self._warn_signal:
            usable, wanted = program.caught, [self._warn_signal]
        else:
            usable, wanted = program.handled, list(WARNING_SIGNALS)
        if program.role == "shell":  # A shell's trap for SIGTERM is there to end the program.
            wanted = [one for one in wanted if one in USER_SIGNALS and not number]
        chosen = next((one for one in wanted if one in usable), None)
        return SignalToSend(pid, chosen, chosen in program.handled) if chosen else None
