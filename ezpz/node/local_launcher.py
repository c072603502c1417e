"""The launcher for one machine without MPI or a scheduler."""

import os
import subprocess


def main(arguments: list[str]) -> int:
    """Run several copies of a command, numbered in EZPZ_TASK: `COUNT COMMAND...`."""
    count, *command = arguments
    tasks = [
        subprocess.Popen(
            command,
            env={**os.environ, "EZPZ_TASK": str(index)},
            stdin=subprocess.DEVNULL if index else None,
        )
        for index in range(int(count))
    ]
    return max(abs(task.wait()) for task in tasks)
