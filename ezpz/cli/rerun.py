"""The `ezpz rerun` command, which runs a recorded launch again."""

import math
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ezpz.cli import options
from ezpz.cli.launch import print_launch_plan
from ezpz.common.errors import EzpzError, UsageError
from ezpz.common.output import list_briefly, print_log_line
from ezpz.launch.prepare import make_binds_absolute
from ezpz.launch.request import LaunchRequest, RankCounts

_SOURCE_HELP = "A run's id or job, its record, or a folder from `ezpz image import`."


def rerun(
    source: Annotated[Path, Argument(metavar="RECORD", help=_SOURCE_HELP)],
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
    check: Annotated[
        bool, Option("--check", help="Fail unless the metrics are those of the record.")
    ] = False,
    rtol: Annotated[
        float, Option(metavar="X", help="Let values differ by this share of the recorded one.")
    ] = 0,
    ignore: Annotated[
        list[str] | None,
        Option(metavar="METRIC", help="Do not compare it. It may hold *. Repeatable."),
    ] = None,
    compare: Annotated[
        list[str] | None,
        Option(metavar="METRIC", help="Compare it, even if it seems a timing. As --ignore."),
    ] = None,
    trust: Annotated[
        bool,
        Option("--trust", help="Run someone else's record like your own, with all it asks for."),
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the differences and the plan; run nothing.")
    ] = False,
) -> None:
    """Run a recorded launch again, list whatever differs, and compare the metrics.

    The number of ranks is the record's unless you give one.
    """
    from ezpz.launch.rerun import Rerun
    from ezpz.runs.compare import CompareOptions
    from ezpz.runs.rerun import find_record_to_rerun

    if not 0 <= rtol < math.inf:
        raise UsageError(f"--rtol {rtol} is no tolerance; write it as 1e-5")
    if check and dry_run:
        raise UsageError("--dry-run runs nothing that --check could compare; drop one of them")
    # The rerun changes its directory, so paths are made absolute first.
    record = record.absolute() if record else None
    typed = LaunchRequest(
        command or (),
        options.parse_exported_variables(exports),
        make_binds_absolute(bind or (), Path.cwd()),
        gpu=gpu,
        counts=RankCounts(ranks, per_node, nodes),
        hostfile=hostfile.absolute() if hostfile else None,
        launcher=launcher,
        engine=engine,
        site=os.path.abspath(site) if site and site.endswith(".toml") else site,  # noqa: PTH100
    )
    again = Rerun(find_record_to_rerun(source, os.environ), typed, os.environ)
    reasons = list_briefly(again.reasons_to_confirm())
    if reasons and not trust:
        if dry_run:
            print_log_line(f"A rerun needs your consent, since {reasons}; --trust gives it.", "W")
            return
        cause = f"this is no record of your own launches, and {reasons}"
        can_ask = sys.stdin.isatty() and sys.stderr.isatty()
        trust = can_ask and typer.confirm(f"ezpz: {cause}. Run it like your own?", err=True)
        if not trust:
            raise EzpzError(f"{cause}; if you trust who made it, add --trust")
    prepared, plan = again.prepare(trust, dry_run)
    if dry_run:
        print_launch_plan(plan)
        return
    comparison = CompareOptions(rtol, ignore or (), compare or ())
    status, is_same = again.run_and_compare(prepared, plan, record, comparison)
    raise typer.Exit(status or int(check and not is_same))


def register_commands(app: typer.Typer) -> None:
    """Add `ezpz rerun` to the command line."""
    app.command(epilog="Example: ezpz rerun run.json --check")(rerun)
