"""What a node's container needs, in no engine's terms."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Bind(NamedTuple):
    source: str
    inside: str = ""
    options: str = ""

    @classmethod
    def parse_all(cls, texts: Sequence[str]) -> list["Bind"]:
        """Read the values of `--bind`, each of which may list several with commas."""
        return [cls(*one.split(":", 2)) for text in texts for one in text.split(",") if one]

    def __str__(self) -> str:
        if self.options:
            return f"{self.source}:{self.inside or self.source}:{self.options}"
        return f"{self.source}:{self.inside}" if self.inside else self.source

    def seen_at(self, cwd: str) -> str:
        return os.path.normpath(self.inside or Path(cwd, self.source))

    def mount_flag(self) -> str:
        """Every engine reads this as a row of CSV, so it can hold any path."""
        cells = ["type=bind", f"src={self.source}", f"dst={self.inside or self.source}"]
        if self.options == "ro":
            cells.append("ro=true")
        quoted = (
            '"' + cell.replace('"', '""') + '"' if {'"', ",", "\n"} & {*cell} else cell
            for cell in cells
        )
        return "--mount=" + ",".join(quoted)


def without_bind(argv: Sequence[str], path: str) -> list[str]:
    """Remove `Bind(path)` from any engine's command line."""
    kept: list[str] = []
    for word in argv:
        if word == path and kept[-1:] == ["--bind"]:
            kept.pop()
        elif word != Bind(path).mount_flag():
            kept.append(word)
    return kept


class Spec(NamedTuple):
    binds: Sequence[Bind] = ()
    usual_folders: Sequence[str] = ()
    """The working directory, home and /tmp, which Apptainer shows by itself."""
    gpu_vendor: str | None = None
    devices: Sequence[str] = ()
    """Patterns. Each node passes what it has of them."""
    flags: Sequence[str] = ()
    home: str | None = None
    hides_home: bool = False
