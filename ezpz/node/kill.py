"""Ends what `ezpz shell` started once its input closes, as it does when ezpz is killed."""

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
from ezpz.common.files import unclaimed_user_folder
from ezpz.common.processes import RUN_MARKER_VARIABLE
from ezpz.common.secrets import redact_command

# MERGED ezpz.node.sweep
# `ezpz kill` on one node.

_RUN_VARIABLE = "EZPZ_RUN_COMMAND="
_LAUNCH = re.compile(r"(\S*/)?python[\w.]* (-\w )*(\S.*?/)?ezpz (launch|test)( |$)")


def kill_runs(text: str | None, number: int, grace: float, dry_run: bool) -> dict[str, Any]:
    """Signal this user's launches and ranks whose command holds `text`, then kill what is left."""
    matches = _find(text)
    if not dry_run and number != signal.SIGKILL:
        # Told that their ranks have the signal, they do not pass on the launch's copy of it.
        processes.send_signal(_agents(matches), number)
    if not dry_run:
        for signal_number, seconds in ((number, grace), (signal.SIGKILL, 1)):
            processes.send_signal(filter(processes.is_alive, matches), signal_number)
            deadline = time.monotonic() + seconds
            while any(map(processes.is_alive, matches)) and time.monotonic() < deadline:
                time.sleep(0.05)
    survivors = [] if dry_run else list(filter(processes.is_alive, matches))
    return {"matches": list(matches.items()), "survivors": survivors}


def _find(text: str | None) -> dict[int, str]:
    table, matches = processes.process_table(), {}
    pid = os.getpid()
    while pid in table:  # Not the shell that asked.
        pid = table.pop(pid).parent
    for pid in filter(_is_own, table):
        words, environment = (
            processes.read_proc_list(pid, file) for file in ("cmdline", "environ")
        )
        line = " ".join(words).strip()
        runs = [entry for entry in environment if entry.startswith(_RUN_VARIABLE)]
        commands = [line, *(run.removeprefix(_RUN_VARIABLE) for run in runs)]
        if (runs or _LAUNCH.match(line)) and any((text or "") in command for command in commands):
            variables = dict(entry.partition("=")[::2] for entry in environment)
            matches[pid] = " ".join(" ".join(redact_command(words, variables)).split())[:120]
    return matches


def _agents(pids: Iterable[int]) -> set[int]:
    entries = (entry for pid in pids for entry in processes.read_proc_list(pid, "environ"))
    runs = {
        entry.partition("=")[2] for entry in entries if entry.startswith(f"{RUN_MARKER_VARIABLE}=")
    }
    agents = set()
    for run in runs:
        with contextlib.suppress(OSError, ValueError):
            pid = int((unclaimed_user_folder("/tmp") / "runs" / run / "agent").read_text())
            if "ezpz.node.agent" in processes.read_proc_list(pid, "cmdline"):
                agents.add(pid)
    return agents


def _is_own(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}").stat().st_uid == os.getuid()
    except OSError:
        return False


# MERGED ezpz.node.guard
# Ends what `ezpz shell` started once its input closes, as it does when ezpz is killed.


def main(arguments: list[str]) -> int:
    (marker,) = arguments
    sys.stdin.read()
    processes.kill_family(marker)
    return 0
