"""Asks git, where there is one."""

import os
import subprocess
from pathlib import Path

from ezpz.cluster.programs import find_program

_SECONDS = 30


def git(folder: Path, *arguments: str, given: bytes = b"") -> bytes | None:
    """Return its output, or None if it failed."""
    if not (program := find_program("git")):
        return None
    argv = [program, "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        result = subprocess.run(argv, input=given, capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    return None if result.returncode else result.stdout


def names_in(listing: bytes | None) -> list[str]:
    """Read what git printed with -z."""
    return os.fsdecode(listing or b"").split("\0")[:-1]
