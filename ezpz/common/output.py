"""Keeps other people's text from steering the terminal."""

import codecs
import io
import re
import sys
from collections.abc import Collection
from typing import IO

from ezpz.common.text import LENIENT_ERRORS

_CONTROLS = (
    *range(9),
    *range(10, 32),
    *range(127, 160),
    *range(0x202A, 0x202F),
    *range(0x2066, 0x206A),
)
_IN_A_LINE = {code: ascii(chr(code))[1:-1] for code in _CONTROLS}
_IN_LINES = _IN_A_LINE | {ord("\n"): "\n"}


def escape_controls(text: str) -> str:
    """Colours, as in an engine's complaint, are dropped."""
    return (re.sub(r"\x1b\[[\d;]*m", "", text) if "\x1b" in text else text).translate(_IN_LINES)


def escape_line(text: object) -> str:
    return str(text).translate(_IN_A_LINE).encode(errors="replace").decode()


def list_briefly(names: Collection[str], most: int = 8) -> str:
    shown = ", ".join(map(escape_line, list(names)[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


# MERGED from ezpz.text


def write_line(stream: IO[str], text: str) -> None:
    """Write to a program's own stream, in ASCII with escapes if its encoding fails."""
    try:
        stream.write(text + "\n")
    except UnicodeEncodeError:
        stream.write(text.encode("ascii", "backslashreplace").decode() + "\n")


def make_output_lenient() -> None:
    """Let `print` take any text. A locale that knows only ASCII gets UTF-8."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            is_ascii = codecs.lookup(stream.encoding).name == "ascii"
            stream.reconfigure(encoding="utf-8" if is_ascii else None, errors=LENIENT_ERRORS)
