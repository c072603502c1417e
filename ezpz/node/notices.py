"""Delivers a notice to a node's programs, each once it has a handler, so that none dies of it.

A notice is ezpz's own warning before the wall time, or a signal such as SIGUSR1 from outside.
"""

import signal
from collections.abc import Sequence
from typing import NamedTuple

from ezpz.common.processes import USER_SIGNALS, WARNING_SIGNALS
from ezpz.control.messages import Notified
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
        self._is_released = False
        self._held: list[Delivery] = []
        self._mains: set[int] = set()
        self._ranks = 0

    def look(self, programs: Sequence[Program], ranks: int) -> tuple[list[Delivery], Notified]:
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

    def release(self) -> tuple[list[Delivery], Notified]:
        """Return the signals that were held, as `look` does. No later one is held."""
        self._is_released = True
        held, self._held = self._held, []
        return self._make(held)

    def _make(self, deliveries: list[Delivery]) -> tuple[list[Delivery], Notified]:
        self._made.update(deliveries, (one._replace(is_handled=False) for one in deliveries))
        self._warned |= {one.pid for one in deliveries if one.is_handled} & self._mains
        sent = sorted({int(one.number) for one in self._made})
        held = sum(one.pid in self._mains for one in self._held)
        unready = max(0, self._ranks - len(self._warned) - held)
        return deliveries, Notified(self._number, sent, held, unready)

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
            usable, wanted = program.handled, list(WARNING_SIGNALS)
        if program.role == "shell":  # Its trap for SIGTERM is there to end the program.
            wanted = [one for one in wanted if one in USER_SIGNALS and not number]
        chosen = next((one for one in wanted if one in usable), None)
        return Delivery(pid, chosen, chosen in program.handled) if chosen else None
