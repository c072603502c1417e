"""Finds the programs that ezpz runs, and names the variables by which its own find each other."""

import os
import shutil
import sys
from pathlib import Path

ADDRESS_VARIABLE = "EZPZ_CONTROL"
"""Tells a `node_program` how to reach the CLI. Every launcher must carry it to the nodes."""
DEBUGGER_VARIABLE = "EZPZ_DEBUGGER"
"""Tells a rank of its agent's socket, which gives each connection a line of the job's input."""
NOTES_VARIABLE = "EZPZ_NOTES"
"""A folder of the agent's. Rank 0 leaves `metrics` there, with a line for each file of them."""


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


def node_program(module: str, needs_packages: bool = False) -> list[str]:
    """Return the command that runs `module.main()`, as a rule with only the standard library."""
    flags = ["-I"] if needs_packages else ["-I", "-S"]
    return [sys.executable, *flags, str(Path(__file__).parents[1] / "node/entry.py"), module]
