"""Ends the processes of runs on one node, for `ezpz kill` and for a killed `ezpz shell`."""

import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ezpz.common import processes
from ezpz.common.files import usable_user_folder
from ezpz.common.secrets import redact_command

_LAUNCH = re.compile(r"(\S*/)?python[\w.]* (-\w )*(\S.*?/)?ezpz (launch|test)( |$)")


def kill_runs(text: str | None, number: int, grace: float, dry_run: bool) -> dict[str, Any]:
    """Signal this user's launches and ranks whose command holds `text`, then kill what is left."""
    matches = _find_processes(text)
    if dry_run:
        return {"matches": list(matches.items()), "survivors": []}
    if number != signal.SIGKILL:
        # An agent that gets the signal knows that its ranks have it, and drops the CLI's copy.
        processes.send_signal(_find_agents(matches), number)
    for signal_number, seconds in ((number, grace), (signal.SIGKILL, 1)):
        processes.send_signal(filter(processes.is_alive, matches), signal_number)
        deadline = time.monotonic() + seconds
        while any(map(processes.is_alive, matches)) and time.monotonic() < deadline:
            time.sleep(0.05)
    survivors = list(filter(processes.is_alive, matches))
    return {"matches": list(matches.items()), "survivors": survivors}


def _find_processes(text: str | None) -> dict[int, str]:
    table, matches = processes.process_table(), {}
    pid = os.getpid()
    while pid in table:  # Spare this process and its ancestors, such as the user's shell.
        pid = table.pop(pid).parent
    for pid in filter(_is_own, table):
        words, env = processes.read_procfs_list(pid, "cmdline"), _environment(pid)
        line, run = " ".join(words).strip(), env.get("EZPZ_RUN_COMMAND")
        is_ours = run is not None or _LAUNCH.match(line)
        if is_ours and (not text or text in line or text in (run or "")):
            matches[pid] = " ".join(" ".join(redact_command(words, env)).split())[:120]
    return matches


def _environment(pid: int) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in processes.read_procfs_list(pid, "environ"))


def _find_agents(pids: Iterable[int]) -> set[int]:
    agents = set()
    for run in filter(None, {_environment(pid).get(processes.RUN_MARKER_VARIABLE) for pid in pids}):
        with contextlib.suppress(OSError, ValueError):
            pid = int((usable_user_folder("/tmp") / "runs" / run / "agent").read_text())
            if "ezpz.node.agent" in processes.read_procfs_list(pid, "cmdline"):
                agents.add(pid)
    return agents


def _is_own(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}").stat().st_uid == os.getuid()
    except OSError:
        return False


def main(arguments: list[str]) -> int:
    """Wait until standard input closes, as it does when ezpz dies, and kill a run's processes."""
    (marker,) = arguments
    sys.stdin.read()
    processes.kill_marked_processes(marker)
    return 0
