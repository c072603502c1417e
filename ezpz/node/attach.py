"""Enters the container of a running rank on this node, for `ezpz shell --run`.

Only the run's owner can, since the agent's folder and its environment are closed to all others.
"""

import os
import sys

from ezpz.common import processes
from ezpz.common.environment import ADDRESS_VARIABLE
from ezpz.common.files import usable_user_folder
from ezpz.node.container import ATTACH_FLAG


def main(arguments: list[str]) -> int:
    """Replace this process with a command in the container: `RUN RANK LOCAL_RANK COMMAND...`."""
    run, rank, local_rank, *command = arguments
    folder = usable_user_folder("/tmp") / "runs" / run
    try:
        entries = processes.read_procfs_list(int((folder / "agent").read_text()), "environ")
    except (OSError, ValueError):
        print(f"ezpz: error: the run has ended on {os.uname().nodename}", file=sys.stderr)
        return 1
    env = dict(entry.partition("=")[::2] for entry in entries if entry) or dict(os.environ)
    # With the launcher's variables, a program that uses MPI would speak for the rank.
    env = {k: v for k, v in env.items() if k != ADDRESS_VARIABLE and not k.startswith("PMI")}
    env |= {"RANK": rank, "LOCAL_RANK": local_rank, "TERM": os.environ.get("TERM", "dumb")}
    os.execve("/bin/sh", ["sh", str(folder / "attach"), ATTACH_FLAG, *command], env)
