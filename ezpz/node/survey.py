"""Questions for a container, which it answers as it starts.

Entering it only to ask would cost a launch up to half a second, under Docker or a setuid Apptainer.
"""

import functools
import os
from pathlib import Path
from shlex import quote

from ezpz.engines.base import STARTUP_SCRIPT
from ezpz.node.scripts import write_script


class Survey:
    def __init__(self, folder: Path) -> None:
        self._script, self._file = folder / STARTUP_SCRIPT, folder / "answers"
        self._lines = [f"exec >{quote(str(self._file))}"]

    def run(self, command: str) -> None:
        self._lines.append(command)

    def ask(self, key: str, command: str) -> None:
        """The answer is what `command` prints."""
        self._lines += [f"printf %s= {quote(key)}", command, r"printf '\0'"]

    def write(self) -> None:
        write_script(self._script, self._lines)

    def answer(self, key: str) -> str:
        """It is empty if the container gave none."""
        return self._answers.get(key, "")

    @functools.cached_property
    def _answers(self) -> dict[str, str]:
        text = os.fsdecode(self._file.read_bytes()) if self._file.exists() else ""
        return dict(entry.rstrip("\n").partition("=")[::2] for entry in text.split("\0"))
