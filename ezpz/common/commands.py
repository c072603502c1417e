"""Finds programs on PATH, and runs commands to their end."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple


class CommandResult(NamedTuple):
    """The exit status and the output of a command that has ended."""

    returncode: int
    stdout_bytes: bytes
    stderr: str

    @property
    def stdout(self) -> str:
        """The standard output as text. Bytes that are not UTF-8 are replaced."""
        return self.stdout_bytes.decode(errors="replace")


def run_command(
    argv: Sequence[str | Path], input: bytes | None = None, **options: Any
) -> CommandResult:
    """Run a command to its end and capture its output, whatever its exit status.

    Its standard input is `input`, or else empty, so it never takes the user's. `options` go to
    `subprocess.run`, and `OSError` and `TimeoutExpired` are left to the caller.
    """
    stdin = subprocess.DEVNULL if input is None else None
    result = subprocess.run(argv, stdin=stdin, input=input, capture_output=True, **options)
    return CommandResult(result.returncode, result.stdout, result.stderr.decode(errors="replace"))


def find_program(*names: str) -> str | None:
    """Return the path of the first of these programs that is on PATH, or else in ezpz's venv."""
    for path in (os.environ.get("PATH"), str(Path(sys.executable).parent)):
        for name in names:
            if found := shutil.which(name, path=path):
                return str(Path(found).absolute())
    return None


def find_program_copies(*names: str) -> list[str]:
    """Return the paths of all copies of these programs, since a venv's may hide the site's."""
    folders = [*os.get_exec_path(), str(Path(sys.executable).parent)]
    found = (shutil.which(name, path=folder) for name in names for folder in folders)
    return list(dict.fromkeys(str(Path(path).absolute()) for path in found if path))


def node_module_argv(module: str, needs_packages: bool = False) -> list[str]:
    """Return the command that runs the `main()` of one of ezpz's modules on a compute node.

    Unless it `needs_packages`, Python sees only the standard library, and so reads few files from
    the shared file system.
    """
    flags = ["-I"] if needs_packages else ["-I", "-S"]
    return [sys.executable, *flags, str(Path(__file__).parents[1] / "node/entry.py"), module]


def run_git(folder: Path, *arguments: str, given: bytes = b"") -> bytes | None:
    """Run git in a folder, and return its output. Return None if git is missing or fails."""
    if not (program := find_program("git")):
        return None
    argv = [program, "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        result = run_command(argv, input=given, timeout=30)
    except subprocess.TimeoutExpired:
        return None
    return None if result.returncode else result.stdout_bytes


def split_git_names(listing: bytes | None) -> list[str]:
    """Split the output of a git command with `-z` into file names."""
    return os.fsdecode(listing or b"").split("\0")[:-1]
