"""A keeper's ranks, from the moment they may go until nothing of theirs is left."""

import contextlib
import os
import queue
import signal
import subprocess
import threading
import time
from pathlib import Path
from typing import IO

from ezpz.cluster import processes
from ezpz.control import ECHO_WAIT_SECONDS, JOB_SIGNALS, NOTICES, shell_status
from ezpz.control.link import Link, in_background
from ezpz.engines.entrance import Entrance
from ezpz.node import cores, scripts, stacks
from ezpz.node.addressees import programs
from ezpz.node.output import Relay

MARKER = "EZPZ_NODE_RUN"

_GRACE_SECONDS = 5
_TASK_START_SECONDS = 60
_ECHO_SECONDS = 3


def marker_of(folder: Path) -> str:
    return f"{MARKER}={folder.name}"


class Ranks:
    def __init__(
        self, folder: Path, count: int, entrance: Entrance, link: Link, relay: Relay | None
    ) -> None:
        self._folder, self._count, self._link, self._relay = folder, count, link, relay
        self._entrance, self._marker = entrance, marker_of(folder)
        self._events: queue.SimpleQueue[tuple[str, int, int]] = queue.SimpleQueue()
        self._input: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._running = set(range(count))
        self._tasks: dict[int, int] = {}
        self._pids: dict[int, int] = {}
        self._ending_signal = 0
        self._signalled: set[int] = set()
        self._heard: dict[int, float] = {}

    def run(self, feeds_input: bool) -> None:
        for number in JOB_SIGNALS:
            signal.signal(number, self._hear)
        os.mkfifo(self._folder / "events")
        events = os.open(self._folder / "events", os.O_RDWR)
        scripts.write_start(self._folder)
        # The launcher's MPI descriptor must reach the rank.
        argv = ["/bin/sh", str(self._folder / "rank")]
        first = subprocess.Popen(
            argv, stdin=subprocess.PIPE if feeds_input else None, close_fds=False
        )
        if pipe := first.stdin:
            in_background(lambda: self._feed(pipe))
        with cores.on_all_cores():
            in_background(lambda: self._events.put(("exit", 0, first.wait())))
            in_background(lambda: self._read_tasks(events))
            in_background(self._read_link)
            self._watch()
            self._end_stragglers()
        for rank in range(self._count):
            self._last_error(rank)

    def _hear(self, number: int, _: object) -> None:
        # At once: an echo may be ahead of this event in the queue.
        self._heard[number] = time.monotonic()
        self._events.put(("heard", 0, number))

    def _feed(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            while data := self._input.get():
                pipe.write(data)
                pipe.flush()
                self._link.send(took_input=True)

    def _read_tasks(self, descriptor: int) -> None:
        for line in os.fdopen(descriptor, "rb"):
            kind, rank, value = line.split()
            self._events.put((kind.decode(), int(rank), int(value)))

    def _read_link(self) -> None:
        while message := self._link.receive():
            if "input" in message:
                self._input.put(bytes.fromhex(message["input"]))
            elif "credit" in message and self._relay:
                self._relay.add_credit(message["credit"])
            elif "stacks" in message:
                self._link.send(stacks=stacks.collect(self._folder, self._signal_everyone))
            elif "echo" in message:
                event = ("echo", 0, message["echo"])
                timer = threading.Timer(ECHO_WAIT_SECONDS, self._events.put, [event])
                timer.daemon = True
                timer.start()
            else:
                self._events.put(("signal", 0, message["signal"]))
        if self._relay:
            self._relay.add_credit()
        # The signal that ended the CLI may have set the ranks to saving their work.
        if not self._ending_signal:
            self._events.put(("signal", 0, signal.SIGTERM))
        time.sleep(_GRACE_SECONDS)
        self._events.put(("signal", 0, signal.SIGKILL))

    def _handle_next(self, timeout: float) -> bool:
        try:
            self._handle(*self._events.get(timeout=timeout))
        except queue.Empty:
            return False
        return True

    def _watch(self) -> None:
        started = time.monotonic()
        vanished: set[int] = set()
        while self._running:
            if self._handle_next(0.5):
                continue
            # Seen twice, so that a task's last words have had time to arrive.
            for rank in vanished & self._running:
                self._handle("exit", rank, -signal.SIGKILL)
            is_overdue = time.monotonic() - started > _TASK_START_SECONDS
            is_overdue |= self._ending_signal == signal.SIGKILL
            vanished = {
                rank
                for rank in self._running - {0}
                if (not processes.is_alive(pid) if (pid := self._tasks.get(rank)) else is_overdue)
            }

    def _end_stragglers(self) -> None:
        """A program that outlives its wrapper shell keeps its grace; the rest get a few seconds."""
        left = processes.family((), self._marker)
        while left & self._signalled and self._ending_signal != signal.SIGKILL:
            self._handle_next(0.1)
            left = processes.family((), self._marker)
        processes.send_signal(left, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while left and time.monotonic() < deadline and self._ending_signal != signal.SIGKILL:
            self._handle_next(0.05)
            left = processes.family((), self._marker)
        if left:
            processes.kill_family(self._marker)

    def _handle(self, kind: str, rank: int, value: int) -> None:
        if kind == "task":
            self._tasks[rank] = value
        elif kind == "rank":
            self._pids[rank] = value
            if self._ending_signal:
                processes.send_signal([value], self._ending_signal)
        elif kind == "signal":
            self._signal(value)
        elif kind == "heard":
            self._link.send(heard=value)
            # The ranks have it too, unless they are the engine's children and not the job's.
            self._signal(value, is_delivered=not self._entrance.is_remote)
        elif kind == "echo":
            # A second signal would interrupt the handler of the first.
            if time.monotonic() - self._heard.get(value, -_ECHO_SECONDS) >= _ECHO_SECONDS:
                self._signal(value)
        elif kind == "exit" and rank in self._running:
            self._running.remove(rank)
            status = shell_status(value)
            self._link.send(exit=status, local_rank=rank, said=self._last_error(rank))

    def _signal(self, number: int, is_delivered: bool = False) -> None:
        roots = [self._pids[rank] for rank in self._running if rank in self._pids]
        if number == signal.SIGKILL:
            pids = processes.family(roots, self._marker)
        else:
            roots = processes.eldest(self._marker) if self._entrance.is_remote else roots
            pids = {pid for root in roots for pid in programs(root, number)}
        if not is_delivered:
            self._send(pids, number)
        if number not in NOTICES and self._ending_signal != signal.SIGKILL:
            self._ending_signal = number
            self._signalled |= pids

    def _signal_everyone(self, number: int) -> None:
        self._send(processes.family((), self._marker), number)

    def _send(self, pids: set[int], number: int) -> None:
        if pids or not self._entrance.is_remote:
            processes.send_signal(pids, number)
            return
        # The engine is in a virtual machine, whose processes do not show here.
        script = f'for file in "$0"/*.pid; do kill -{int(number)} "$(cat "$file")"; done'
        argv = [*self._entrance.argv, "/bin/sh", "-c", script, str(self._folder)]
        subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True)

    def _last_error(self, rank: int) -> str:
        return self._relay.finish(rank) if self._relay else ""
