"""The command `ezpz report`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ezpz.common.errors import EzpzError, UsageError, missing_extra_error
from ezpz.common.output import print_result, warn


def report(
    sources: Annotated[
        list[str], Argument(metavar="RUN...", help="A run's directory, its .jsonl file, or its id.")
    ],
    outdir: Annotated[
        Path | None,
        Option(metavar="DIR", help="Default: beside the metrics, or to compare, `comparison`."),
    ] = None,
    warmup: Annotated[
        float, Option(min=0, metavar="N", help="Leading rows to leave out: a count or a fraction.")
    ] = 0,
    plot: Annotated[bool, Option(help="Draw the plots.")] = True,
    labels: Annotated[
        list[str] | None, Option("--label", metavar="TEXT", help="Each run's name in the legend.")
    ] = None,
    metrics: Annotated[
        list[str] | None, Option("--metric", metavar="NAME", help="Draw only this. Repeatable.")
    ] = None,
    log_x: Annotated[bool, Option("--log-x", help="A logarithmic x axis.")] = False,
    log_y: Annotated[bool, Option("--log-y", help="A logarithmic y axis.")] = False,
    smooth: Annotated[
        float, Option(min=0, max=0.9999, metavar="W", help="A moving average's weight, as 0.9.")
    ] = 0,
) -> None:
    """Compare runs, or rebuild one's data set, plots and report, even after kill -9.

    Where this Python has no xarray: ezpz launch --image ezpz:cpu -np 1 -- ezpz report DIR
    """
    from ezpz.runs import listing, monitor
    from ezpz.runs.time_spent import add_time_to_report

    if labels and len(labels) != len(sources):
        raise UsageError(f"there are {len(labels)} labels for {len(sources)} runs; give one each")
    compares = len(sources) > 1 or labels or metrics or log_x or log_y or smooth
    runs_in_store = listing.all_runs(os.environ) if not compares else []
    run = None if os.path.lexists(sources[0]) else listing.run_by_id(runs_in_store, sources[0])
    if run and not any(map(os.path.isfile, run.metrics_files)):
        file = (outdir or Path(f"report-{run.id}")) / "report.md"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"# Report ({run.id})\n\nThe run left no metrics that ezpz knows of.\n")
        add_time_to_report(file, monitor.time_spent(run))
        print_result(f"Wrote {file}")
        return
    try:
        from ezpz.history.results import find_metrics_file, rebuild_report
        from ezpz.log import disable_json_log

        if compares:
            from ezpz.history.comparison import ComparedRun, compare_runs, default_run_labels
            from ezpz.history.figures import ComparisonStyle
    except ImportError as error:
        raise missing_extra_error(error, "runtime") from None
    disable_json_log()
    journals = [find_metrics_file(_metrics_path(source)) for source in sources]
    if not compares:
        written = rebuild_report(journals[0], outdir, warmup, plot)
        names = {str(journals[0].resolve()), str(journals[0].absolute())}
        writers = [one for one in runs_in_store if not names.isdisjoint(one.metrics_files)]
        if run or writers:
            add_time_to_report(written.files["report"], monitor.time_spent(run or writers[-1]))
        return
    launches = listing.provenance_of_metrics_files(journals)
    runs = list(map(ComparedRun, labels or default_run_labels(sources), journals, launches))
    style = ComparisonStyle(log_x, log_y, smooth) if plot else None
    folder = outdir or Path("comparison")
    print_result(f"Wrote {compare_runs(runs, folder, warmup, style, metrics or ())}")


def _metrics_path(source: str) -> Path:
    """Return the path that an argument names, or the metrics file of the run with that id."""
    from ezpz.runs import listing

    run = (
        None if os.path.lexists(source) else listing.run_by_id(listing.all_runs(os.environ), source)
    )
    if not run:
        return Path(source)
    files = [file for file in run.metrics_files if Path(file).is_file()]
    if not files:
        raise EzpzError(f"the run {run.id} left no metrics that ezpz knows of; name its directory")
    if len(files) > 1:
        warn(f"the run {run.id} has {len(files)} files of metrics; this is only {files[-1]}")
    return Path(files[-1])


def register_commands(app: typer.Typer) -> None:
    """Add the `report` command to the CLI."""
    app.command(epilog="Example: ezpz report outputs/a outputs/b --log-y --smooth 0.9")(report)
