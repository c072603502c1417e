"""What ezpz itself says: on stderr, which leaves stdout to the program, and in the logs."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ezpz.common.output import escape_controls
from ezpz.launch.output.log_file import LogFile


def log_line(text: str, level: str = "I") -> str:
    return f"[{time.strftime('%Y-%m-%d %H:%M:%S')}][{level}][ezpz/launch] {escape_controls(text)}\n"


def is_shown(level: str) -> bool:
    """Details, of level D, are shown only on request. The logs always get them."""
    return level != "D" or os.environ.get("EZPZ_LOG_LEVEL", "").strip().upper() in ("DEBUG", "10")


def say(text: str, level: str = "I") -> None:
    if not is_shown(level):
        return
    with contextlib.suppress(OSError):  # Ctrl-C may have ended a `| tee`.
        os.write(2, log_line(text, level).encode(errors="replace"))


class Voice(NamedTuple):
    logs: Sequence[LogFile] = ()
    capture: Callable[[int, str], None] | None = None
    """Takes the ranks' output in place of streams 1 and 2, and as stream 0 the job's warnings."""
    own: Callable[[str], None] | None = None
    """Takes what `say` would write."""

    def say(self, text: str, level: str = "I") -> None:
        """Between attempts. During one, the console does the writing."""
        if self.own:
            if is_shown(level):
                self.own(text)
            return
        say(text, level)
        self.log(text)

    def log(self, text: str) -> None:
        for log in self.logs:
            log.write(f"[ezpz] {text}\n".encode(errors="replace"))
