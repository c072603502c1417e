"""The command `ezpz kill`."""

import os
import signal
from typing import Annotated

import typer
from typer import Argument, Option

from ezpz.cli import options
from ezpz.common.errors import EzpzError, UsageError
from ezpz.common.output import print_result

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
    from ezpz.launch.kill import kill_launches

    name = name.upper().removeprefix("SIG")
    if name not in _SIGNALS:
        raise UsageError(f"--signal {name} is not offered; choose {', '.join(_SIGNALS)}")
    if text == "":
        raise UsageError("STRING is an empty word, which matches every run; leave it out for that")
    number = signal.Signals[f"SIG{name}"].value
    lines, errors = kill_launches(text, number, grace, dry_run, all_nodes, hostfile, os.environ)
    for line in lines if dry_run else lines[:_MAX_LINES]:
        print_result(line)
    verb = "Would signal" if dry_run else "Signalled"
    print_result(f"{verb} {len(lines)} processes." if lines else "No ezpz run of yours matches.")
    if errors:
        raise EzpzError(errors)


def register_commands(app: typer.Typer) -> None:
    """Add `ezpz kill` to the Typer app."""
    app.command(epilog="Example: ezpz kill train.py --all-nodes")(kill)
