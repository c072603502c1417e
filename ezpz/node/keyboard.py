"""The job's standard input on the nodes: all of it for rank 0, or a line for a debugger.

The CLI sends input to the first node as it comes. So a debugger's line is taken back from there.
"""

import contextlib
import os
import queue
import socket
import threading
from pathlib import Path

from ezpz.common.environment import DEBUGGER_VARIABLE
from ezpz.control.link import Link, in_background
from ezpz.control.messages import Dismiss, Input, Line, TookInput, WantLine


class Keyboard:
    """On the first node."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.stdin, sink = os.pipe()
        self.dismissed = threading.Event()
        self._blocks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._taking = threading.Lock()
        in_background(self._feed, sink)

    def obey(self, order: Input | WantLine | Dismiss) -> None:
        match order:
            case Input(data):
                self._blocks.put(data)
            case WantLine():
                in_background(self._take_line)
            case Dismiss():
                self.dismissed.set()

    def _feed(self, sink: int) -> None:
        with open(sink, "wb") as pipe:
            while data := self._blocks.get():
                pipe.write(data)
                pipe.flush()
                self._link.send(TookInput())

    def _take_line(self) -> None:
        # Unbuffered, so that what follows the line stays in the pipe.
        with self._taking, open(self.stdin, "rb", buffering=0, closefd=False) as pipe:
            self._link.send(Line(pipe.readline()))


class Debuggers:
    """On every node: a socket that gives each connection one line."""

    def __init__(self, folder: Path, link: Link) -> None:
        self._link, path = link, str(folder / "debugger")
        self.variables = {DEBUGGER_VARIABLE: path}
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        in_background(self._serve, socket.create_server(path, family=socket.AF_UNIX))

    def give(self, line: bytes) -> None:
        self._lines.put(line)

    def _serve(self, listener: socket.socket) -> None:
        while True:
            with listener.accept()[0] as connection, contextlib.suppress(OSError):
                self._link.send(WantLine())
                connection.sendall(self._lines.get())
