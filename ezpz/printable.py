"""Keeps other people's text from steering the terminal."""

import re
from collections.abc import Collection

_CONTROLS = (
    *range(9),
    *range(10, 32),
    *range(127, 160),
    *range(0x202A, 0x202F),
    *range(0x2066, 0x206A),
)
_IN_A_LINE = {code: ascii(chr(code))[1:-1] for code in _CONTROLS}
_IN_LINES = _IN_A_LINE | {ord("\n"): "\n"}


def printable(text: str) -> str:
    """Colours, as in an engine's complaint, are dropped."""
    return (re.sub(r"\x1b\[[\d;]*m", "", text) if "\x1b" in text else text).translate(_IN_LINES)


def one_line(text: object) -> str:
    return str(text).translate(_IN_A_LINE).encode(errors="replace").decode()


def some_of(names: Collection[str], most: int = 8) -> str:
    shown = ", ".join(map(one_line, list(names)[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
