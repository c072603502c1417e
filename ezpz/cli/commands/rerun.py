"""`ezpz rerun`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ezpz.cli import options
from ezpz.cli.render.plan import print_plan
from ezpz.cluster.allocation import find_hosts
from ezpz.launch.job import run_job
from ezpz.launch.options import RunOptions
from ezpz.launch.output.voice import say
from ezpz.launch.planning.layout import Counts
from ezpz.launch.planning.prepare import anchor_binds, prepare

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
    from ezpz.launch.proving.chooser import plan_as_remembered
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
    available = len(find_hosts(os.environ, hostfile).hosts)
    request = request._replace(
        gpu=gpu or request.gpu,
        counts=again.counts(Counts(ranks, per_node, nodes), available),
        image=image,
        hostfile=hostfile,
        launcher=launcher,
        engine=engine,
        site=site,
    )
    prepared = prepare(request)
    plan = plan_as_remembered(prepared)
    differences = again.differences(plan, prepared.request)
    for line in differences:
        say(f"Differs from the record: {line}", "W")
    if not differences:
        say("Nothing differs from the record.")
    if dry_run:
        print_plan(plan)
    else:
        raise typer.Exit(run_job(prepared, plan, RunOptions(record=record)))


def add_to(app: typer.Typer) -> None:
    app.command(epilog=EXAMPLE)(rerun)
