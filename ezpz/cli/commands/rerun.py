"""`ezpz rerun`."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ezpz.cli import options
from ezpz.cli.launch_actions import Keeping, Retrying, print_plan, run, say
from ezpz.cluster.allocation import find_hosts
from ezpz.launch.planning.layout import Counts
from ezpz.launch.planning.prepare import Choices, anchor_binds, prepare
from ezpz.launch.running.supervisor import Watch

EXAMPLE = "Example: ezpz rerun run.json"


def rerun(
    source: Annotated[
        Path, Argument(metavar="RECORD", help="A run record, or a folder from `ezpz image import`.")
    ],
    command: Annotated[
        list[str] | None, Argument(metavar="[-- COMMAND...]", help="In place of the recorded one.")
    ] = None,
    ranks: options.Ranks = None,
    per_node: options.PerNode = None,
    nodes: options.Nodes = None,
    hostfile: options.Hostfile = None,
    exports: options.Exports = None,
    bind: options.Binds = None,
    site: options.Site = None,
    launcher: options.Launcher = None,
    engine: options.Engine = None,
    gpu: options.Gpu = None,
    record: options.RecordFile = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the differences and the plan; run nothing.")
    ] = False,
) -> None:
    """Run a recorded launch again, in the same image, and list whatever differs.

    The number of ranks is the record's unless you give one.
    """
    from ezpz.provenance.rerun import Rerun

    again = Rerun.open(source)
    image = again.image()
    # These are relative to where the command was typed.
    hostfile, record = (path and path.absolute() for path in (hostfile, record))
    typed_in = Path.cwd()
    site = os.path.abspath(site) if site and site.endswith(".toml") else site  # noqa: PTH100
    for name in ("HOSTFILE", "EZPZ_HOME"):
        if os.environ.get(name) and not os.environ[name].startswith("~"):
            os.environ[name] = os.path.abspath(os.environ[name])  # noqa: PTH100
    again.enter_directory()

    binds = anchor_binds(bind or (), typed_in)
    request = again.request(command or (), options.parse_exports(exports), binds)
    request = dataclasses.replace(request, gpu=gpu or request.gpu)
    counts = again.counts(
        Counts(ranks, per_node, nodes), len(find_hosts(os.environ, hostfile).hosts)
    )
    prepared = prepare(request, counts, Choices(image, hostfile, launcher, engine, site))
    plan = prepared.plan()
    differences = again.differences(plan, prepared.request)
    for line in differences:
        say(f"Differs from the record: {line}", "W")
    if not differences:
        say("Nothing differs from the record.")
    if dry_run:
        print_plan(plan)
    else:
        raise typer.Exit(run(prepared, plan, Watch(), Retrying(), Keeping(record=record)))


def add_to(app: typer.Typer) -> None:
    app.command(epilog=EXAMPLE)(rerun)
