"""The job's standard input on the nodes: all of it for rank 0, or a line for a debugger.

The CLI sends input to the first node as it comes. So a debugger's line is taken back from there.
"""

import contextlib
import math
import os
import queue
import selectors
import socket
import threading
import time
from pathlib import Path

from ezpz.common.environment import DEBUGGER_VARIABLE
from ezpz.common.processes import start_daemon_thread
from ezpz.control.channel import ControlClient
from ezpz.control.messages import (
    DebuggerLine,
    RankOutput,
    RelayOutput,
    ReleaseStdin,
    RequestDebuggerLine,
    StdinAcknowledged,
    StdinData,
)
from ezpz.node.output_folding import STDERR, STDOUT, OutputBatcher

# MERGED ezpz.node.output
# Reads the ranks' pipes into a `OutputBatcher`, and sends the CLI what comes out.

_BLOCK = 1 << 16
_SMALLEST_READ = 1 << 12
# A pipe holds no more. A rank's child may write on for ever.
_MOST_LAST_BLOCKS = 16


class OutputRelay:
    """Only a window of bytes is on its way, so ranks wait for a slow reader, and the CLI's memory
    stays small."""

    def __init__(
        self,
        folder: Path,
        rules: RelayOutput,
        host: str,
        first_rank: int,
        ranks: int,
        link: ControlClient,
    ) -> None:
        self._link, self._folding = link, OutputBatcher(rules, host, first_rank, ranks, _print)
        self._credit, self._portion = float(rules.window), rules.portion
        self._turn = threading.Condition()
        self._selector = selectors.DefaultSelector()
        self._last_read: dict[tuple[int, int], float] = {}
        self._pipes: dict[tuple[int, int], int] = {}
        for rank in range(ranks):
            for sink, ending in ((STDOUT, "out"), (STDERR, "err")):
                os.mkfifo(path := folder / f"{rank}.{ending}")
                # Open for writing too, so that it does not read as ended before the rank opens it.
                self._pipes[rank, sink] = os.open(path, os.O_RDWR | os.O_NONBLOCK)
                self._selector.register(self._pipes[rank, sink], selectors.EVENT_READ, (rank, sink))
        self._wakings, self._waker = os.pipe()
        self._selector.register(self._wakings, selectors.EVENT_READ)
        start_daemon_thread(self._run)

    def add_credit(self, size: float) -> None:
        with self._turn:
            self._credit += size
            self._turn.notify()

    def end(self, rank: int, status: int) -> None:
        """Pass on what is left of a rank's output, whatever the credit, and its exit."""
        with self._turn:
            self._drain(rank, STDOUT)
            self._drain(rank, STDERR)
            self._folding.end(rank, status, time.monotonic())
            self._send(time.monotonic())
            self._turn.notify()
        os.write(self._waker, b"!")

    def finish(self) -> None:
        """Pass on what the ranks' helpers wrote after them."""
        with self._turn:
            for rank, sink in self._pipes:
                self._drain(rank, sink)
            self._send(math.inf)

    def _run(self) -> None:
        while True:
            with self._turn:
                self._send(time.monotonic())
                while self._credit <= self._folding.size:
                    self._turn.wait(self._seconds_until(self._folding.exits_due))
                    self._send(time.monotonic())
                wait = self._seconds_until(self._folding.next_due)
            ready = [key.data for key, _ in self._selector.select(wait)]
            if None in ready:
                os.read(self._wakings, _BLOCK)
            with self._turn:
                self._read_in_turn([pipe for pipe in ready if pipe])

    def _read_in_turn(self, ready: list[tuple[int, int]]) -> None:
        """While there is room, beginning with those that have waited longest."""
        for pipe in sorted(ready, key=lambda pipe: self._last_read.get(pipe, 0)):
            if (room := self._credit - self._folding.size) <= 0:
                return
            self._last_read[pipe] = time.monotonic()
            self._read(*pipe, size=int(min(max(room, _SMALLEST_READ), _BLOCK)))
            if self._folding.size >= self._portion:
                self._send(time.monotonic())

    @staticmethod
    def _seconds_until(moment: float) -> float | None:
        return None if moment == math.inf else max(0, moment - time.monotonic())

    def _read(self, rank: int, sink: int, size: int) -> int:
        try:
            data = os.read(self._pipes[rank, sink], size)
        except BlockingIOError:
            return 0
        self._folding.write(rank, sink, data, time.monotonic())
        return len(data)

    def _drain(self, rank: int, sink: int) -> None:
        for _ in range(_MOST_LAST_BLOCKS):
            if self._read(rank, sink, _BLOCK) < _BLOCK:
                return

    def _send(self, now: float) -> None:
        if messages := self._folding.due(now, room=self._credit):
            self._credit -= sum(one.size for one in messages if isinstance(one, RankOutput))
            self._link.send(*messages)


def _print(sink: int, text: bytes) -> None:
    with contextlib.suppress(OSError):
        while text:
            text = text[os.write(sink, text) :]


# MERGED ezpz.node.keyboard
# The job's standard input on the nodes: all of it for rank 0, or a line for a debugger.
#
# The CLI sends input to the first node as it comes. So a debugger's line is taken back from there.


class Keyboard:
    """On the first node."""

    def __init__(self, link: ControlClient) -> None:
        self._link = link
        self.stdin, sink = os.pipe()
        self.dismissed = threading.Event()
        self._blocks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._taking = threading.Lock()
        start_daemon_thread(self._feed, sink)

    def obey(self, order: StdinData | RequestDebuggerLine | ReleaseStdin) -> None:
        match order:
            case StdinData(data):
                self._blocks.put(data)
            case RequestDebuggerLine():
                start_daemon_thread(self._take_line)
            case ReleaseStdin():
                self.dismissed.set()

    def _feed(self, sink: int) -> None:
        with open(sink, "wb") as pipe:
            while data := self._blocks.get():
                pipe.write(data)
                pipe.flush()
                self._link.send(StdinAcknowledged())

    def _take_line(self) -> None:
        # Unbuffered, so that what follows the line stays in the pipe.
        with self._taking, open(self.stdin, "rb", buffering=0, closefd=False) as pipe:
            self._link.send(DebuggerLine(pipe.readline()))


class Debuggers:
    """On every node: a socket that gives each connection one line."""

    def __init__(self, folder: Path, link: ControlClient) -> None:
        self._link, path = link, str(folder / "debugger")
        self.variables = {DEBUGGER_VARIABLE: path}
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        start_daemon_thread(self._serve, socket.create_server(path, family=socket.AF_UNIX))

    def give(self, line: bytes) -> None:
        self._lines.put(line)

    def _serve(self, listener: socket.socket) -> None:
        while True:
            with listener.accept()[0] as connection, contextlib.suppress(OSError):
                self._link.send(RequestDebuggerLine())
                connection.sendall(self._lines.get())
