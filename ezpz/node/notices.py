"""Delivers a notice to a node's programs, each once it has a handler, so that none dies of it.

A notice is ezpz's own warning before the wall time, or a signal such as SIGUSR1 from outside.
"""

import signal
from collections.abc import Sequence
from typing import NamedTuple

from ezpz.control.messages import Notified
from ezpz.control.signals import NOTICES, WARNINGS
from ezpz.node.handlers import Program


class Delivery(NamedTuple):
    pid: int
    number: int
    is_handled: bool
    """False if only a library catches it. The program gets it again if it installs a handler."""


class Notice:
    """One notice on one node. It is pure: programs in, deliveries out."""

    def __init__(self, number: int, warn_signal: int) -> None:
        """`number` came from outside, and is 0 for the warning. `warn_signal` is the user's."""
        self._number, self._warn_signal = number, warn_signal
        self._made: set[Delivery] = set()
        self._warned: set[int] = set()
        self._is_first_look, self._has_seen_python = True, False
        self.is_released = False
        """Whether a program that installs its handler late need wait for no other rank."""

    def look(self, programs: Sequence[Program], ranks: int) -> tuple[list[Delivery], Notified]:
        """Return the signals to send now, and what to tell the CLI first."""
        if self._has_seen_python:  # What a script does next, such as an rsync, is left alone.
            programs = [one for one in programs if one.is_python or one.role == "shell"]
        self._has_seen_python |= any(one.is_python and one.role == "main" for one in programs)
        mains = {program.pid for program in programs if program.role == "main"}
        choices = [self._choose(program) for program in programs if program.pid not in self._warned]
        due = [one for one in choices if one and one not in self._made]
        if not (self._number or self._warn_signal or any(one.pid in mains for one in due)):
            due = []  # A shell's trap may pass it on to a program that would die of it.
        if self._is_first_look or self.is_released:
            now, held = due, []
        else:
            now = [one for one in due if not one.is_handled]
            held = [one for one in due if one.is_handled and one.pid in mains]
        self._is_first_look = False
        self._made.update(now)
        self._warned.update(one.pid for one in now if one.is_handled and one.pid in mains)
        self._made.update(one._replace(is_handled=False) for one in now)
        sent = sorted({int(one.number) for one in self._made})
        unready = max(0, ranks - len(self._warned) - len(held))
        return now, Notified(self._number, sent, len(held), unready)

    def _choose(self, program: Program) -> Delivery | None:
        pid, number = program.pid, self._number
        if number in program.caught:
            return Delivery(pid, number, number in program.handled)
        # A scheduler's SIGUSR1 is a warning too, and a program may know that by another signal.
        if number not in (0, signal.SIGUSR1) or program.role == "helper":
            return None
        if self._warn_signal:
            usable, wanted = program.caught, [self._warn_signal]
        else:
            usable, wanted = program.handled, list(WARNINGS)
        if program.role == "shell":  # Its trap for SIGTERM is there to end the program.
            wanted = [one for one in wanted if one in NOTICES and not number]
        chosen = next((one for one in wanted if one in usable), None)
        return Delivery(pid, chosen, chosen in program.handled) if chosen else None
