"""The launcher for a machine without MPI: `spawn COUNT COMMAND...`."""

import os
import subprocess


def main(arguments: list[str]) -> int:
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
