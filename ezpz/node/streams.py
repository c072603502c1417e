"""Cuts a rank's output into whole lines, and keeps a traceback in one piece."""

import re

from ezpz.node.reasons import TAIL_BYTES, last_error

RANK_LABEL = re.compile(rb"^\[rank\d+\]: ?", re.MULTILINE)
"""What torch puts before each line of a rank's traceback."""
PATIENCE_SECONDS = 0.25
"""How long an unfinished line, such as a prompt or a progress bar, waits for its end."""

_MAX_HELD = 1 << 20
_BULK_BYTES = 4096
_MARK = b"Traceback (most recent call last):"
_HEAD = r"(?:\[rank\d+\]: )?Traceback \(most recent call last\):\n"
_FRAMES = r"(?:(?:\[rank\d+\]: )?  .*\n)*+"
_CHAIN = r"\n(?:During handling of the above|The above exception was).*\n\n"
# The frames and the exception, then whatever torch marked as the same rank's; and so on for causes.
_ONE = rf"{_HEAD}{_FRAMES}(?:.*\n)?(?:\[rank\d+\]:(?: .*)?\n)*+"
# Left to `re` to compile when they are first needed, which in most jobs is never.
_TRACEBACK = rf"(?m)^({_ONE}(?:{_CHAIN}{_ONE})*+)".encode()
_MAY_CONTINUE = rb"\n?|\n(?:During handling|The above exception).*\n\n?"


def split_tracebacks(text: bytes) -> list[tuple[bytes, bool]]:
    """Return the pieces of `text`, each with whether it is a traceback."""
    pieces = re.split(_TRACEBACK, text) if _MARK in text else [text]
    return [(piece, number % 2 == 1) for number, piece in enumerate(pieces) if piece]


class Stream:
    __slots__ = ("_is_stderr", "_tail", "deadline", "pending")

    def __init__(self, is_stderr: bool) -> None:
        self._is_stderr = is_stderr
        self.pending = self._tail = b""
        self.deadline = 0.0
        """When what is pending must go as it is."""

    def add(self, data: bytes, now: float) -> bytes:
        """Return what can go: whole lines, but no traceback that may go on."""
        if not self.pending or b"\n" in data or len(data) >= _BULK_BYTES:
            self.deadline = now + PATIENCE_SECONDS
        text = self.pending + data
        end = len(text) if len(text) > _MAX_HELD else self._settled(text)
        self.pending = text[end:]
        return self._passed(text[:end])

    def release(self) -> bytes:
        text, self.pending = self.pending, b""
        return self._passed(text)

    def last_error(self) -> str:
        return last_error(RANK_LABEL.sub(b"", self._tail[-TAIL_BYTES:]).decode(errors="replace"))

    def _passed(self, text: bytes) -> bytes:
        if self._is_stderr and text:
            kept = max(0, TAIL_BYTES - len(text))
            self._tail = self._tail[-kept:] + text if kept else text
        return text

    def _settled(self, text: bytes) -> int:
        end = text.rfind(b"\n") + 1
        if self._is_stderr and _MARK in text:
            tracebacks = list(re.finditer(_TRACEBACK, text[:end]))
            if tracebacks and re.fullmatch(_MAY_CONTINUE, text[tracebacks[-1].end() : end]):
                return tracebacks[-1].start()
        return end


def lines_of(text: bytes) -> list[bytes]:
    """Each with its newline, if it has one. A carriage return ends no line."""
    return re.findall(rb"[^\n]*\n|[^\n]+", text)


def labelled(who: str, text: bytes) -> bytes:
    """Return `text` as a log has it."""
    label = f"[{who}] ".encode(errors="replace")
    return label + text.removesuffix(b"\n").replace(b"\n", b"\n" + label) + b"\n"
