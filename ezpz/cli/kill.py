"""`ezpz kill`."""

import os
import signal
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ezpz.cli import options
from ezpz.cluster.allocation import discover_allocation
from ezpz.cluster.hosts import summarize_host_errors
from ezpz.common.errors import EzpzError, UsageError

EXAMPLE = "Example: ezpz kill train.py --all-nodes"
_SIGNALS = ("TERM", "KILL", "INT", "HUP", "QUIT")
_MAX_LINES = 40


def kill(
    text: Annotated[
        str | None, Argument(metavar="[STRING]", help="Only runs whose command holds this text.")
    ] = None,
    all_nodes: Annotated[bool, Option("--all-nodes", help="On all of the job's nodes.")] = False,
    hostfile: options.Hostfile = None,
    name: Annotated[
        str, Option("--signal", metavar="NAME", help=f"{', '.join(_SIGNALS)}.")
    ] = "TERM",
    grace: Annotated[float, Option(min=0, max=86400, metavar="S", help="Seconds until KILL.")] = 3,
    dry_run: Annotated[bool, Option("--dry-run", help="List them, and send nothing.")] = False,
) -> None:
    """End your own ezpz runs on this machine. Other processes are never touched."""
    from ezpz.control.remote_calls import call_on_hosts, find_host_group
    from ezpz.node.kill import kill_runs

    if (name := name.upper().removeprefix("SIG")) not in _SIGNALS:
        raise UsageError(f"--signal {name} is not offered; choose {', '.join(_SIGNALS)}")
    if text == "":
        raise UsageError("STRING is an empty word, which matches every run; leave it out for that")
    if not Path("/proc/self").exists():
        raise EzpzError("finding runs needs Linux's /proc; end the `ezpz launch` process instead")
    arguments = (text, int(signal.Signals[f"SIG{name}"]), grace, dry_run)
    answers, failed = {}, {}
    allocation = discover_allocation(os.environ, hostfile) if all_nodes or hostfile else None
    if allocation:
        fleet = find_host_group(allocation, None, lambda line: print(line, file=sys.stderr))
        tally = call_on_hosts(fleet, kill_runs, *arguments)
        answers = tally.values_of(fleet.hosts)
        failed = tally.failed
    if not allocation or (all_nodes and not allocation.local_host):
        answers[socket.gethostname()] = kill_runs(*arguments)

    lines = [
        f"{host} {pid} {command}"
        for host, own in answers.items()
        for pid, command in own["matches"]
    ]
    for line in lines[: None if dry_run else _MAX_LINES]:
        print(line)
    verb = "Would signal" if dry_run else "Signalled"
    print(f"{verb} {len(lines)} processes." if lines else "No ezpz run of yours matches.")
    for host, own in answers.items():
        if own["survivors"]:
            failed[host] = "processes survived SIGKILL, as on a hung disk or GPU; tell the site"
    if failed:
        raise EzpzError(summarize_host_errors(list(answers), failed))


def add_to(app: typer.Typer) -> None:
    app.command(epilog=EXAMPLE)(kill)
