"""The launcher for one machine without MPI or a scheduler."""

import os
import subprocess


def main(arguments: list[str]) -> int:
    """Run several copies of a command, numbered in EZPZ_TASK: `COUNT COMMAND...`."""
    count, *command = arguments
    tasks = []
    for index in range(int(count)):
        env, stdin = {**os.environ, "EZPZ_TASK": str(index)}, subprocess.DEVNULL if index else None
        tasks.append(subprocess.Popen(command, env=env, stdin=stdin))
    return max(abs(task.wait()) for task in tasks)
