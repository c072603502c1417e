"""Prints what ezpz itself has to say: results on stdout, and everything else on stderr.

Messages often quote text from files, nodes and other people's records. Control characters in it are
escaped, so that it cannot steer the user's terminal.
"""

import codecs
import contextlib
import io
import json
import os
import re
import sys
import time
from collections.abc import Collection, Sequence
from typing import IO

from ezpz.common.text import LENIENT_ERRORS

_CONTROLS = (*range(9), *range(10, 32), *range(127, 160))
_DIRECTION_MARKS = (*range(0x202A, 0x202F), *range(0x2066, 0x206A))
_IN_A_LINE = {code: ascii(chr(code))[1:-1] for code in (*_CONTROLS, *_DIRECTION_MARKS)}
_IN_LINES = _IN_A_LINE | {ord("\n"): "\n"}


def say(text: str, speaker: str = "ezpz") -> None:
    """Tell the user what ezpz is doing, in one line on stderr."""
    print_to_stderr(f"{speaker}: {escape_one_line(text)}")


def warn(text: str) -> None:
    """Print a warning, in one line on stderr."""
    say(f"warning: {text}")


def print_to_stderr(text: str) -> None:
    """Print text on stderr with no prefix. It may have several lines."""
    print(escape_controls(text), file=sys.stderr, flush=True)


def print_result(text: object) -> None:
    """Print a command's result on stdout, unchanged, since scripts may read it."""
    print(text, flush=True)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return rows of text as lines, with their columns lined up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def print_json(value: object) -> None:
    """Print a command's result as JSON on stdout."""
    print_result(json.dumps(value, indent=2))


def escape_controls(text: str) -> str:
    """Return text with its control characters escaped, apart from tabs and line ends.

    Colour codes, as in an engine's error output, are dropped.
    """
    return (re.sub(r"\x1b\[[\d;]*m", "", text) if "\x1b" in text else text).translate(_IN_LINES)


def escape_one_line(text: object) -> str:
    """Return text as one line that is safe to print, with line ends and controls escaped."""
    return str(text).translate(_IN_A_LINE).encode(errors="replace").decode()


def list_briefly(names: Collection[str], most: int = 8) -> str:
    """Join the first `most` names with commas, and say how many more there are."""
    shown = ", ".join(map(escape_one_line, list(names)[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def write_line(stream: IO[str], text: str) -> None:
    """Write a line to a user's stream, in ASCII with escapes if the stream cannot encode it."""
    try:
        stream.write(text + "\n")
    except UnicodeEncodeError:
        stream.write(text.encode("ascii", "backslashreplace").decode() + "\n")


def tolerate_stdio_encoding_errors() -> None:
    """Set stdout and stderr to accept any text. A locale that knows only ASCII gets UTF-8."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            is_ascii = codecs.lookup(stream.encoding).name == "ascii"
            stream.reconfigure(encoding="utf-8" if is_ascii else None, errors=LENIENT_ERRORS)


def format_log_line(text: str, level: str = "I") -> str:
    """Return a message of `ezpz launch` as a log line with the time and a level: D, I, W or E."""
    return f"[{time.strftime('%Y-%m-%d %H:%M:%S')}][{level}][ezpz/launch] {escape_controls(text)}\n"


def is_log_level_shown(level: str) -> bool:
    """Whether a log level's messages reach the terminal. D (debug) needs `EZPZ_LOG_LEVEL=DEBUG`."""
    return level != "D" or os.environ.get("EZPZ_LOG_LEVEL", "").strip().upper() in ("DEBUG", "10")


def print_log_line(text: str, level: str = "I") -> None:
    """Print a message of `ezpz launch` on stderr, with the time and its log level."""
    if not is_log_level_shown(level):
        return
    with contextlib.suppress(OSError):  # Ctrl-C may have ended a `| tee`.
        os.write(2, format_log_line(text, level).encode(errors="replace"))
