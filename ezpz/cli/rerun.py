"""`ezpz rerun`."""

import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ezpz.cli import options
from ezpz.cli.launch import print_plan
from ezpz.cluster.allocation import find_hosts
from ezpz.common.errors import EzpzError, UsageError
from ezpz.common.output import escape_line, list_briefly, print_log_line
from ezpz.launch.prepare import make_binds_absolute, prepare_launch
from ezpz.launch.request import RankCounts, RunOptions
from ezpz.launch.run import run_planned_launch
from ezpz.store import Store

if TYPE_CHECKING:
    from ezpz.runs.compare import CompareOptions
    from ezpz.runs.rerun import RecordedRun

EXAMPLE = "Example: ezpz rerun run.json --check"

_CLOCKS_DIFFER_SECONDS = 2


def rerun(
    source: Annotated[
        Path,
        Argument(
            metavar="RECORD",
            help="A run's id or job, its record, or a folder from `ezpz image import`.",
        ),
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
    from ezpz.launch import rerun as guest
    from ezpz.launch.fabric_trial import plan_with_cached_fabric
    from ezpz.runs.compare import CompareOptions
    from ezpz.runs.inputs import describe_code
    from ezpz.runs.record import is_own_record
    from ezpz.runs.rerun import RecordedRun

    if not 0 <= rtol < math.inf:
        raise UsageError(f"--rtol {rtol} is no tolerance; write it as 1e-5")
    if check and dry_run:
        raise UsageError("--dry-run runs nothing that --check could compare; drop one of them")
    again = RecordedRun.open(source := _record_of(source))
    again.directory()
    # These are relative to where the command was typed.
    hostfile, record = (path and path.absolute() for path in (hostfile, record))
    site = os.path.abspath(site) if site and site.endswith(".toml") else site  # noqa: PTH100
    _anchor_variables()
    given, binds = options.parse_exports(exports), make_binds_absolute(bind or (), Path.cwd())

    is_foreign = bool(again.imported) or not is_own_record(again.record, Store())
    if is_foreign:
        for line in guest.asks(again):
            print_log_line(f"The record's {escape_line(line)}")
        reaches = [] if trust else list(guest.reaches(again, source, bool(command), given, binds))
        if reaches and dry_run:
            print_log_line(
                f"A rerun needs your consent, since {list_briefly(reaches)}; --trust gives it.", "W"
            )
            return
        trust = trust or _consent(reaches)
    image, request = again.image(), again.request(command or (), given, binds)
    if is_foreign and not trust:
        print_log_line(
            "It sees its own folder, but not your home or secrets, unless you add --trust."
        )
        request = guest.confine(again, request, dry_run)
    again.enter_directory()
    for name, value in again.arithmetic(is_own=not is_foreign).items():
        os.environ.setdefault(name, value)

    available = len(find_hosts(os.environ, hostfile).hosts)
    request = request._replace(
        gpu=gpu or request.gpu,
        counts=again.counts(RankCounts(ranks, per_node, nodes), available),
        image=image,
        hostfile=hostfile,
        launcher=launcher,
        engine=engine,
        site=site,
        may_query_nodes=not dry_run,
    )
    prepared = prepare_launch(request)
    plan = plan_with_cached_fabric(prepared)
    _say_differences(again, again.differences(plan, prepared.request))
    if dry_run:
        print_plan(plan)
        return
    known = {}
    if again.imported:
        known["code"] = describe_code(Path(plan.cwd), plan.command, request.exports, again.root)

    def run() -> int:
        return run_planned_launch(prepared, plan, RunOptions(record=record), known).status

    criteria = CompareOptions(rtol, ignore or (), compare or ())
    status, is_same = _run_and_compare(again, run, plan.run_id, criteria)
    raise typer.Exit(status or int(check and not is_same))


def _record_of(source: Path) -> Path:
    """Return the path itself, or the record of the run that `ezpz runs show` finds by this name."""
    if os.path.lexists(source) or source.parent != Path():
        return source
    from ezpz.runs import listing

    if not (run := listing.match_run(listing.all_runs(), word := source.name)):
        raise EzpzError(f"there is no file or run {word}; `ezpz runs` lists the runs")
    of_job = [one for one in run.launches if word in (one.job, one.job.partition(".")[0])]
    by_id = [one for one in run.launches if one.id.startswith(word)]
    launches = of_job or by_id or run.launches
    if not launches:
        raise EzpzError(f"the run {run.id} has launched nothing; see `ezpz runs show {run.id}`")
    if len(launches) > 1:
        is_array = run.submitted and run.submitted.facts.get("array")
        if is_array or any(one.command != launches[0].command for one in launches):
            names = list_briefly([one.id for one in launches])
            raise EzpzError(f"{word} has {len(launches)} different launches; name one of {names}")
        print_log_line(f"{word} launched its command {len(launches)} times; this reruns the last.")
    return Path(launches[-1].file)


def _anchor_variables() -> None:
    for name in ("HOSTFILE", "EZPZ_HOME", "EZPZ_SITE"):
        value = os.environ.get(name, "")
        if value and not value.startswith("~") and (name != "EZPZ_SITE" or value.endswith(".toml")):
            os.environ[name] = os.path.abspath(value)  # noqa: PTH100


def _consent(reaches: Sequence[str]) -> bool:
    """Return whether it was needed. Raise if it is not given."""
    if not reaches:
        return False
    cause = f"this is no record of your own launches, and {list_briefly(reaches)}"
    if sys.stdin.isatty() and sys.stderr.isatty():  # noqa: SIM102
        if typer.confirm(f"ezpz: {cause}. Run it like your own?", err=True):
            return True
    raise EzpzError(f"{cause}; if you trust who made it, add --trust")


def _say_differences(again: "RecordedRun", differences: Sequence[str]) -> None:
    for line in differences:
        print_log_line(f"Differs from the record: {escape_line(line)}", "W")
    if not differences:
        print_log_line("Nothing differs from the record.")
    for blind_spot in again.blind_spots():
        print_log_line(blind_spot)


def _run_and_compare(
    again: "RecordedRun", run: Callable[[], int], launch: str, criteria: "CompareOptions"
) -> tuple[int, bool]:
    """Return the job's status, and whether its metrics are the record's."""
    from ezpz.runs import hf_revisions
    from ezpz.runs.compare import RunMetrics, compare_metrics, nothing_compared
    from ezpz.runs.metrics import RecordedMetrics
    from ezpz.runs.record import stored_record

    folder = again.imported or again.root
    old = RecordedMetrics(again.record, folder)
    old.copy_aside()
    started = time.time()
    stale = old.hashes_now()  # The rerun may continue those files, whose lines prove nothing.
    try:
        status = run()
    finally:
        old.keep_the_overwritten()
    new = stored_record(Store(), launch)
    if old.lost:
        verdict = nothing_compared(
            f"the run's metrics in {list_briefly(old.lost)} are gone or overwritten"
        )
    elif not old.files:
        verdict = nothing_compared("the record has no metrics; ezpz.History logs them")
    elif not new:
        verdict = nothing_compared("the store could not take the rerun's record; see EZPZ_HOME")
    elif not (logged := RecordedMetrics(new, folder)).files:
        verdict = nothing_compared("the rerun logged no metrics")
    else:
        outcome = again.record.get("outcome")
        then = outcome.get("status") if isinstance(outcome, dict) else None
        then = then if isinstance(then, int) else None
        recorded = RunMetrics(old.lines(), again.record.get("metrics_since", 0), then)
        fresh = (line for line in logged.lines() if hash(line) not in stale)
        verdict = compare_metrics(
            recorded, RunMetrics(fresh, started - _CLOCKS_DIFFER_SECONDS, status), criteria
        )
    for line in hf_revisions.changes(
        again.hub_use, ((new or {}).get("inputs") or {}).get("hub", {})
    ):
        print_log_line(f"Differs from the record: {escape_line(line)}", "W")
    for line in verdict.lines:
        print_log_line(line, "I" if verdict.is_same else "W")
    return status, verdict.is_same


def add_to(app: typer.Typer) -> None:
    app.command(epilog=EXAMPLE)(rerun)
