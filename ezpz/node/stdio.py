"""Carries the ranks' standard output, error and input between a node and the CLI."""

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
from ezpz.control import messages
from ezpz.control.channel import ControlClient
from ezpz.control.messages import RankOutput, RelayOutput
from ezpz.node.output_folding import STDERR, STDOUT, OutputBatcher, output_batch_size

_BLOCK = 1 << 16
_SMALLEST_READ = 1 << 12
# A pipe holds no more than this, and a rank's child may go on writing for ever.
_MAX_LAST_BLOCKS = 16


class OutputRelay:
    """Reads the stdout and stderr of a node's ranks, and sends them to the ezpz CLI in batches.

    Only a window of bytes is on its way at a time. So ranks wait for a slow reader, and the CLI's
    memory stays small. `ranks` are the global ranks, but the methods count from 0 on the node.
    """

    def __init__(
        self, folder: Path, rules: RelayOutput, host: str, ranks: range, client: ControlClient
    ) -> None:
        self._client = client
        self._batcher = OutputBatcher(rules, host, ranks.start, len(ranks), _print)
        self._credit, self._batch_size = float(rules.window), output_batch_size(rules)
        self._condition = threading.Condition()
        self._selector = selectors.DefaultSelector()
        self._last_read: dict[tuple[int, int], float] = {}
        self.printed = [0] * len(ranks)
        """How many bytes each rank has written."""
        self._pipes: dict[tuple[int, int], int] = {}
        for rank in range(len(ranks)):
            for stream, ending in ((STDOUT, "out"), (STDERR, "err")):
                path = folder / f"{rank}.{ending}"
                path.unlink(missing_ok=True)  # It is that of the last attempt.
                os.mkfifo(path)
                # Open for writing too, so that it does not read as ended before the rank opens it.
                pipe = self._pipes[rank, stream] = os.open(path, os.O_RDWR | os.O_NONBLOCK)
                self._selector.register(pipe, selectors.EVENT_READ, (rank, stream))
        self._is_finished = False
        self._wakings, self._waker = os.pipe()
        self._selector.register(self._wakings, selectors.EVENT_READ)
        start_daemon_thread(self._run)

    def grow_send_window(self, size: float) -> None:
        """Let this node send this many more bytes of its ranks' output, as flow control."""
        with self._condition:
            self._credit += size
            self._condition.notify()

    def end_rank(self, rank: int, status: int, error: str = "") -> None:
        """Send ezpz's CLI an ended rank's last output, despite flow control, and its status."""
        with self._condition:
            self._drain(rank, STDOUT)
            self._drain(rank, STDERR)
            self._batcher.end_rank(rank, status, time.monotonic(), error)
            self._send(time.monotonic())
            self._condition.notify()
        os.write(self._waker, b"!")

    def finish(self) -> None:
        """Send the ezpz CLI what the ranks' child processes wrote after the ranks had ended."""
        with self._condition:
            for rank, stream in self._pipes:
                self._drain(rank, stream)
            self._send(math.inf)
            self._is_finished = True
            self._condition.notify()
            os.write(self._waker, b"!")

    def _run(self) -> None:
        while True:
            with self._condition:
                self._send(time.monotonic())
                while self._credit <= self._batcher.size and not self._is_finished:
                    self._condition.wait(self._seconds_until(self._batcher.exits_due))
                    self._send(time.monotonic())
                wait = self._seconds_until(self._batcher.next_send_time)
            ready = [key.data for key, _ in self._selector.select(wait)]
            if None in ready:
                os.read(self._wakings, _BLOCK)
            with self._condition:
                if self._is_finished:
                    break
                self._read_in_turn([pipe for pipe in ready if pipe])
        self._selector.close()
        for descriptor in (*self._pipes.values(), self._wakings, self._waker):
            os.close(descriptor)

    def _read_in_turn(self, ready: list[tuple[int, int]]) -> None:
        """Read pipes while the window has room, beginning with those that have waited longest."""
        for pipe in sorted(ready, key=lambda pipe: self._last_read.get(pipe, 0)):
            room = self._credit - self._batcher.size
            if room <= 0:
                return
            self._last_read[pipe] = time.monotonic()
            self._read(*pipe, size=int(min(max(room, _SMALLEST_READ), _BLOCK)))
            if self._batcher.size >= self._batch_size:
                self._send(time.monotonic())

    @staticmethod
    def _seconds_until(moment: float) -> float | None:
        return None if moment == math.inf else max(0, moment - time.monotonic())

    def _read(self, rank: int, stream: int, size: int) -> int:
        try:
            data = os.read(self._pipes[rank, stream], size)
        except BlockingIOError:
            return 0
        self.printed[rank] += len(data)
        self._batcher.write(rank, stream, data, time.monotonic())
        return len(data)

    def _drain(self, rank: int, stream: int) -> None:
        for _ in range(_MAX_LAST_BLOCKS):
            if self._read(rank, stream, _BLOCK) < _BLOCK:
                return

    def _send(self, now: float) -> None:
        if messages := self._batcher.messages_due(now, room=self._credit):
            self._credit -= sum(one.size for one in messages if isinstance(one, RankOutput))
            self._client.send(*messages)


def _print(stream: int, text: bytes) -> None:
    with contextlib.suppress(OSError):
        while text:
            text = text[os.write(stream, text) :]


class InputRelay:
    """Gives the job's standard input to rank 0, and single lines of it to any rank's debugger.

    The CLI sends all input to the first node, which feeds it into the pipe that rank 0 reads. A
    debugger connects to its own node's socket once for each line, which is taken from that pipe.
    """

    def __init__(self, folder: Path, client: ControlClient, is_first_node: bool) -> None:
        self._client, path = client, str(folder / "debugger")
        self.variables = {DEBUGGER_VARIABLE: path}
        self.released = threading.Event()
        """Set on the first node once no rank of the job can want more input."""
        self._blocks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._taking = threading.Lock()
        self.pipe: int | None = None
        if is_first_node:
            self.pipe, write_end = os.pipe()
            start_daemon_thread(self._feed, write_end)
        Path(path).unlink(missing_ok=True)  # It is that of the last attempt.
        self._listener = socket.create_server(path, family=socket.AF_UNIX)
        start_daemon_thread(self._serve)

    def close(self) -> None:
        """Drop the input that the ranks have left unread, and end this relay's threads."""
        self._blocks.put(b"")
        self._lines.put(b"")
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # This ends the wait in `accept`.
        if self.pipe is not None:
            os.close(self.pipe)
            self.pipe = None

    def handle(self, message: messages.Message) -> None:
        """Act on a message from the ezpz CLI if it is about standard input."""
        match message:
            case messages.StdinData(data):
                self._blocks.put(data)
            case messages.RequestDebuggerLine() if self.pipe is not None:
                start_daemon_thread(self._take_line, os.dup(self.pipe))
            case messages.DebuggerLine(data):
                self._lines.put(data)
            case messages.StdinNoLongerNeeded():
                self.released.set()

    def _feed(self, write_end: int) -> None:
        with contextlib.suppress(BrokenPipeError), open(write_end, "wb") as pipe:
            while data := self._blocks.get():
                pipe.write(data)
                pipe.flush()
                self._client.send(messages.StdinAcknowledged())

    def _take_line(self, read_end: int) -> None:
        # Unbuffered, so that what follows the line stays in the pipe.
        with self._taking, open(read_end, "rb", buffering=0) as pipe:
            self._client.send(messages.DebuggerLine(pipe.readline()))

    def _serve(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            while True:
                with self._listener.accept()[0] as connection, contextlib.suppress(OSError):
                    self._client.send(messages.RequestDebuggerLine())
                    connection.sendall(self._lines.get())
