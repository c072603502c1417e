"""Asks git, where there is one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

# MERGED ezpz.cluster.programs
# Finds the programs that ezpz runs, and names the variables by which its own find each other.


def find_program(*names: str) -> str | None:
    """Return the first of `names` on PATH, else in ezpz's own venv, activated or not."""
    for path in (os.environ.get("PATH"), str(Path(sys.executable).parent)):
        for name in names:
            if found := shutil.which(name, path=path):
                return str(Path(found).absolute())
    return None


def find_programs(*names: str) -> list[str]:
    """Return every copy: an active venv's mpiexec may hide the site's."""
    folders = [*os.get_exec_path(), str(Path(sys.executable).parent)]
    found = (shutil.which(name, path=folder) for name in names for folder in folders)
    return list(dict.fromkeys(str(Path(path).absolute()) for path in found if path))


def node_module_argv(module: str, needs_packages: bool = False) -> list[str]:
    """Return the command that runs `module.main()`, as a rule with only the standard library."""
    flags = ["-I"] if needs_packages else ["-I", "-S"]
    return [sys.executable, *flags, str(Path(__file__).parents[1] / "node/entry.py"), module]


# MERGED ezpz.cluster.git
# Asks git, where there is one.

_SECONDS = 30


def run_git(folder: Path, *arguments: str, given: bytes = b"") -> bytes | None:
    """Return its output, or None if it failed."""
    if not (program := find_program("git")):
        return None
    argv = [program, "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        result = subprocess.run(argv, input=given, capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    return None if result.returncode else result.stdout


def split_git_names(listing: bytes | None) -> list[str]:
    """Read what git printed with -z."""
    return os.fsdecode(listing or b"").split("\0")[:-1]
