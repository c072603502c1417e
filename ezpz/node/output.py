"""Sends the ranks' output to the CLI in whole lines, and a traceback in one piece."""

import contextlib
import math
import os
import re
import select
import selectors
import threading
import time
from pathlib import Path

from ezpz.control.link import Link, in_background
from ezpz.node.reasons import TAIL_BYTES, last_error

RANK_LABEL = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
"""What torch puts before each line of a rank's traceback."""

# An unfinished line, such as a prompt or a progress bar, waits this long for its end.
_PATIENCE_SECONDS = 0.25
_BLOCK = 1 << 16
_MAX_HELD = 16 * _BLOCK
_HEAD = r"(?:\[rank\d+\]: )?Traceback \(most recent call last\):\n"
_FRAMES = r"(?:(?:\[rank\d+\]: )?  .*\n)*+"
_CHAIN = r"\n(?:During handling of the above|The above exception was).*\n\n"
# The frames and the exception, then whatever torch marked as the same rank's; and so on for causes.
_ONE = rf"{_HEAD}{_FRAMES}(?:.*\n)?(?:\[rank\d+\]:(?: .*)?\n)*+"
_TRACEBACK = re.compile(rf"^({_ONE}(?:{_CHAIN}{_ONE})*+)", re.MULTILINE)
_MAY_CONTINUE = re.compile(r"\n?|\n(?:During handling|The above exception).*\n\n?")


class _Stream:
    def __init__(self, source: int, rank: int, sink: int) -> None:
        self.source, self.rank, self.sink = source, rank, sink
        self.pending = self.tail = ""
        self.pending_since = 0.0


def split_tracebacks(text: str) -> list[tuple[str, bool]]:
    """Return the pieces of `text`, each with whether it is a traceback."""
    pieces = _TRACEBACK.split(text) if "Traceback (" in text else [text]
    return [(piece, bool(number % 2)) for number, piece in enumerate(pieces) if piece]


class Relay:
    """Text is bytes as Latin-1. At most `window` of them are on their way, so ranks wait for a
    slow reader and the CLI's memory stays small."""

    def __init__(self, folder: Path, ranks: int, link: Link, window: int, prints_too: bool) -> None:
        self._prints_too = prints_too
        self._link, self._credit = link, float(window)
        self._has_credit = threading.Condition()
        self._selector = selectors.DefaultSelector()
        self._outbox: list[tuple[int, int, str, bool]] = []
        self._streams = [
            [
                self._open(folder / f"{rank}.out", rank, 1),
                self._open(folder / f"{rank}.err", rank, 2),
            ]
            for rank in range(ranks)
        ]
        in_background(self._run)

    def _open(self, path: Path, rank: int, sink: int) -> _Stream:
        os.mkfifo(path)
        # Open for writing too, so that it does not read as ended before the rank opens it.
        stream = _Stream(os.open(path, os.O_RDWR | os.O_NONBLOCK), rank, sink)
        self._selector.register(stream.source, selectors.EVENT_READ, stream)
        return stream

    def add_credit(self, size: float = math.inf) -> None:
        with self._has_credit:
            self._credit += size
            self._has_credit.notify()

    def _run(self) -> None:
        unfinished: list[_Stream] = []
        while True:
            ready = self._selector.select(_PATIENCE_SECONDS / 2 if unfinished else None)
            with self._has_credit:
                for key, _ in ready:
                    self._pump(key.data)
                unfinished = [stream for pair in self._streams for stream in pair if stream.pending]
                for stream in unfinished:
                    if time.monotonic() - stream.pending_since > _PATIENCE_SECONDS:
                        self._emit(stream, len(stream.pending))
                self._send()
                self._has_credit.wait_for(lambda: self._credit > 0)

    def _pump(self, stream: _Stream) -> bool:
        try:
            data = os.read(stream.source, _BLOCK).decode("latin-1")
        except BlockingIOError:
            return False
        if not stream.pending or "\n" in data or len(data) >= select.PIPE_BUF:
            stream.pending_since = time.monotonic()
        stream.pending += data
        if stream.sink == 2:
            stream.tail = (stream.tail + data)[-TAIL_BYTES:]
        self._emit(
            stream, len(stream.pending) if len(stream.pending) > _MAX_HELD else _settled(stream)
        )
        return len(data) == _BLOCK

    def _emit(self, stream: _Stream, size: int) -> None:
        text, stream.pending = stream.pending[:size], stream.pending[size:]
        for piece in split_tracebacks(text) if stream.sink == 2 else [(text, False)] * bool(text):
            self._outbox.append((stream.rank, stream.sink, *piece))
        self._credit -= size
        rest = text.encode("latin-1") if self._prints_too else b""
        with contextlib.suppress(OSError):
            while rest:
                rest = rest[os.write(stream.sink, rest) :]
        if size > _BLOCK // 16:
            self._send()

    def _send(self) -> None:
        if self._outbox:
            self._link.send(output=self._outbox)
            self._outbox = []

    def finish(self, rank: int) -> str:
        """Pass on what is left of a rank's output, and return its last error."""
        with self._has_credit:
            for stream in self._streams[rank]:
                for _ in range(16):  # A pipe holds no more; a child may write on for ever.
                    if not self._pump(stream):
                        break
                self._emit(stream, len(stream.pending))
            self._send()
            tail = self._streams[rank][1].tail.encode("latin-1").decode(errors="replace")
        return last_error(RANK_LABEL.sub("", tail))


def _settled(stream: _Stream) -> int:
    """Return how much of what is pending can go: whole lines, but no traceback that may go on."""
    end = stream.pending.rfind("\n") + 1
    if stream.sink == 2 and "Traceback (" in stream.pending:
        *_, last = None, *_TRACEBACK.finditer(stream.pending, 0, end)
        if last and _MAY_CONTINUE.fullmatch(stream.pending, last.end(), end):
            return last.start()
    return end
