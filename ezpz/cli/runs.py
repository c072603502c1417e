"""The `ezpz runs` commands, which list, show, follow, cancel and resume runs."""

import contextlib
import json
import os
import shlex
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ezpz.cli.options import CommandGroup, Json
from ezpz.cluster.schedulers import short_job_id
from ezpz.common.errors import EzpzError
from ezpz.common.output import format_table, print_json, print_result
from ezpz.runs import monitor
from ezpz.runs.listing import RunSummary, all_runs
from ezpz.runs.time_spent import describe_time

_WIDEST_COMMAND = 60

_Run = Annotated[str, Argument(metavar="RUN", help="Its id, or one of its jobs.")]
_RunOrLatest = Annotated[
    str | None, Argument(metavar="[RUN]", help="Its id, or one of its jobs. Default: the latest.")
]

app = typer.Typer(epilog="Example: ezpz runs --json", cls=CommandGroup)


@app.callback(invoke_without_command=True)
def list_runs(
    ctx: typer.Context,
    last: Annotated[int | None, Option("-n", min=1, metavar="N", help="Only the last N.")] = None,
    as_json: Json = False,
) -> None:
    """List your runs, or look into, cancel or resume one."""
    if ctx.invoked_subcommand:
        return
    runs = all_runs(os.environ)[-last if last else 0 :]
    if as_json:
        print_result("[" + ",\n ".join(json.dumps(run.json_fields()) for run in runs) + "]")
    elif not runs:
        print_result("No runs yet; `ezpz launch` and `ezpz submit` start one.")
    else:
        titles = ("RUN", "STATE", "STARTED", "JOB IDS", "IMAGE", "STEP", "COMMAND")
        print_result(format_table([titles, *map(_table_row, runs)]))


def _table_row(run: RunSummary) -> tuple[str, ...]:
    state, started, command = run.state, run.started, _printable(" ".join(run.command))
    if run.diverged_metrics:
        since = run.diverged_metrics[0].since
        state += f", diverged at {since}" if since else ", diverged"
    with contextlib.suppress(ValueError):
        started = datetime.fromisoformat(started).astimezone().strftime("%Y-%m-%d %H:%M")
    if len(command) > _WIDEST_COMMAND:
        command = f"{command[: _WIDEST_COMMAND - 1]}…"
    ids = list(map(short_job_id, run.jobs))
    jobs = ",".join(ids) if len(ids) <= 3 else f"{ids[0]},…,{ids[-1]} ({len(ids)})"
    step = "-" if run.last_step is None else str(run.last_step)
    return run.id, state, started, jobs, run.image or "-", step, command


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


@app.command(epilog="Example: ezpz runs show 3f9a01c2")
def show(which: _RunOrLatest = None, as_json: Json = False) -> None:
    """Show a run's state, jobs, launches and files, and where its time went."""
    run = monitor.find_run(which, os.environ)
    facts = run.json_fields() | {"logs": list(map(str, monitor.find_log_files(run)))}
    spent = monitor.time_spent(run)
    if as_json:
        wall_time = round(sum(spent.values()), 2)
        share = round(spent["training"] / wall_time, 4) if wall_time else None
        print_json(facts | {"time_spent": spent, "wall_time": wall_time, "share_trained": share})
        return
    facts["time"] = describe_time(spent)
    facts |= {"command": shlex.join(run.command), "jobs": " ".join(run.jobs)}
    facts["diverged"] = list(map(str, run.diverged_metrics))
    facts["records"] = [f"{one.file} ({one.state or 'no outcome'})" for one in run.launches]
    for name, value in facts.items():
        for item in value if isinstance(value, list) else [value]:
            if item not in (None, ""):
                print_result(f"{name:<10} {_printable(str(item))}")


@app.command(epilog="Example: ezpz runs logs -f 3f9a01c2")
def logs(
    which: _RunOrLatest = None,
    follow: Annotated[bool, Option("-f", "--follow", help="Go on until the run ends.")] = False,
) -> None:
    """Print the output of all of a run's jobs, in order."""
    for block in monitor.read_logs(monitor.find_run(which, os.environ), follow, os.environ):
        sys.stdout.buffer.write(block)
        sys.stdout.buffer.flush()


@app.command(epilog="Example: ezpz runs cancel 3f9a01c2")
def cancel(which: _Run) -> None:
    """End a run, with all its running and queued jobs, and wait until they are gone."""
    run = monitor.find_run(which, os.environ)
    if not run.may_be_active:
        print_result(f"The run {run.id} is over already ({run.state}).")
        return
    monitor.cancel_run(run, os.environ)
    hint = f"; {run.submitted.resume_hint}" if run.submitted and not run.submitted.is_array else ""
    print_result(f"Cancelled the run {run.id}{hint}.")


@app.command(epilog="Example: ezpz runs resume 3f9a01c2")
def resume(which: _Run) -> None:
    """Queue a run that has ended again, with its code, image and settings as submitted."""
    from ezpz.submit.resume import resume_run

    run = monitor.find_run(which, os.environ)
    job = resume_run(run, os.environ)
    print_result(f"Submitted job {job.number}, which continues the run {run.id}")
    if why := monitor.scheduler_of_run(run).why_job_cannot_start(os.environ, job):
        raise EzpzError(why)


# Queued job scripts of earlier releases call this, so its name and options must stay.
@app.command("in-job", hidden=True)
def exec_or_report_failed_setup(
    part_of: Annotated[Path, Option()],
    command: Annotated[list[str] | None, Argument()] = None,
    set_up_failed: Annotated[int | None, Option()] = None,
) -> None:
    """For the scripts of `ezpz submit`: run a command with no launch, or report a failed set-up."""
    from ezpz.submit.job import SubmittedJob

    job = SubmittedJob.find(part_of, os.environ)
    assert job
    if command:
        job.exec_command(command)
    job.end_after_failed_setup(set_up_failed or 0)


def register_commands(root: typer.Typer) -> None:
    """Add `ezpz runs` and its commands to the command line."""
    root.add_typer(app, name="runs")
