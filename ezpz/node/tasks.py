"""The agent's side of task.sh: a node's other launcher tasks check in, and wait at a gate."""

import os
import queue
import threading
import time
from pathlib import Path
from typing import NamedTuple, Self

from ezpz.common.processes import ENDING_SIGNALS
from ezpz.control.link import Link, in_background
from ezpz.control.messages import Heard

# Longer than task.sh sleeps between two looks for the gate.
_LINGER_SECONDS = 0.3


class Report(NamedTuple):
    kind: str
    """task or rank, with a pid; exit, with a status; or signal, with its number."""
    local_rank: int
    value: int


class Tasks:
    def __init__(self, folder: Path) -> None:
        self.reports: queue.SimpleQueue[object] = queue.SimpleQueue()
        """The scripts' reports. The agent adds its own events, to wait for all in one place."""
        self._checked_in: set[int] = set()
        self._arrival = threading.Condition()
        self._is_open = False
        in_background(self._read, _open_pipe(folder / "events"))
        self._gate = _open_pipe(folder / "gate")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_open:
            time.sleep(_LINGER_SECONDS)  # A task gives up once it has seen the gate come and go.
        os.close(self._gate)

    def wait_for(self, count: int, hung_up: threading.Event) -> None:
        with self._arrival:
            while len(self._checked_in) < count and not hung_up.is_set():
                self._arrival.wait(_LINGER_SECONDS)

    def open_gate(self) -> None:
        self._is_open = True
        os.write(self._gate, b"\n" * len(self._checked_in))

    def report_signals(self, pipe: int, link: Link) -> None:
        """Take the signals that the first task got. Before there are ranks, the CLI must act."""
        while data := os.read(pipe, 1):
            is_open = self._is_open
            # A notice waits here too, since the CLI may already have let the ranks go.
            if is_open or data[0] not in ENDING_SIGNALS:
                self.reports.put(Report("signal", 0, data[0]))
            if not is_open:
                link.send(Heard(data[0], is_schedulers=True))

    def _read(self, descriptor: int) -> None:
        for line in os.fdopen(descriptor, "rb"):
            kind, rank, value = line.split()
            self.reports.put(Report(kind.decode(), int(rank), int(value)))
            if not self._is_open:
                with self._arrival:
                    self._checked_in.add(int(rank))
                    self._arrival.notify()


def _open_pipe(path: Path) -> int:
    """It appears only when it is open, since a task would take a closed one for our end."""
    os.mkfifo(draft := path.with_suffix(".new"))
    descriptor = os.open(draft, os.O_RDWR)
    draft.rename(path)
    return descriptor
