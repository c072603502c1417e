"""`ezpz runs`."""

import contextlib
import glob
import json
import os
import re
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ezpz.cli.building import warn
from ezpz.cli.options import CommandGroup, Json
from ezpz.cluster.schedulers import scheduler_named
from ezpz.cluster.schedulers.base import scheduler_timeout
from ezpz.common.errors import EzpzError
from ezpz.runs import listing
from ezpz.runs.listing import ACTIVE, RunSummary

_FOLLOW_SECONDS, _ASK_SECONDS, _CANCEL_SECONDS = 0.5, 10, 120
_WIDEST_COMMAND = 60

Which = Annotated[
    str | None, Argument(metavar="[RUN]", help="Its id, or one of its jobs. Default: the latest.")
]

app = typer.Typer(
    help="List your runs, or look into, cancel or resume one.",
    epilog="Example: ezpz runs --json",
    cls=CommandGroup,
)


@app.callback(invoke_without_command=True)
def list_runs(
    ctx: typer.Context,
    last: Annotated[int | None, Option("-n", min=1, metavar="N", help="Only the last N.")] = None,
    as_json: Json = False,
) -> None:
    if ctx.invoked_subcommand:
        return
    runs = listing.all_runs()[-last if last else 0 :]
    if as_json:
        print("[" + ",\n ".join(json.dumps(run.describe()) for run in runs) + "]")
        return
    if not runs:
        print("No runs yet; `ezpz launch` and `ezpz submit` start one.")
        return
    rows = [("RUN", "STATE", "STARTED", "JOB IDS", "IMAGE", "STEP", "COMMAND"), *map(_row, runs)]
    form = "  ".join(f"{{:{max(map(len, column))}}}" for column in zip(*rows, strict=True))
    print("\n".join(form.format(*row).rstrip() for row in rows))


def _row(run: RunSummary) -> tuple[str, ...]:
    jobs = [job.partition(".")[0] for job in run.jobs]
    step, command = run.last_step, _printable(" ".join(run.command))
    state = run.state
    if run.diverged:
        since = run.diverged[0].since
        state += f", diverged at {since}" if since else ", diverged"
    return (
        *(run.id, state, _local_time(run.started)),
        ",".join(jobs) if len(jobs) <= 3 else f"{jobs[0]},…,{jobs[-1]} ({len(jobs)})",
        *(run.image or "-", "-" if step is None else str(step)),
        command if len(command) <= _WIDEST_COMMAND else f"{command[: _WIDEST_COMMAND - 1]}…",
    )


def _local_time(stamp: str) -> str:
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(stamp).astimezone().isoformat(" ", "minutes")[:16]
    return stamp


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def _find(word: str | None) -> RunSummary:
    runs = listing.all_runs()
    if not (run := listing.match_run(runs, word) if word else next(reversed(runs), None)):
        if (array := re.match(r"(\d+)(_|\[)\d", word or "")) and listing.match_run(runs, array[1]):
            raise EzpzError(f"{word} is one task of a run; name the whole array, {array[1]}")
        raise EzpzError(f"there is no run {word or 'yet'}; `ezpz runs` lists them")
    return run


@app.command(epilog="Example: ezpz runs show 3f9a01c2")
def show(which: Which = None, as_json: Json = False) -> None:
    """Show a run's state, jobs, launches and files."""
    run = _find(which)
    facts = run.describe() | {"logs": list(map(str, _log_files(run)))}
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    facts |= {"command": shlex.join(run.command), "jobs": " ".join(run.jobs)}
    facts["diverged"] = list(map(str, run.diverged))
    facts["records"] = [f"{one.file} ({one.state or 'no outcome'})" for one in run.launches]
    for name, value in facts.items():
        for item in value if isinstance(value, list) else [value]:
            if item not in (None, ""):
                print(f"{name:<10} {_printable(str(item))}")


def _log_files(run: RunSummary) -> Iterator[Path]:
    paths = []
    if run.submitted and (scheduler := scheduler_named(run.scheduler)):
        options = scheduler.read_options(" ".join(run.submitted.facts.get("outputs", ())))
        for job in run.jobs:
            paths += [Path(one.output) for one in run.launches if one.submitted_as == job]
            for pattern in scheduler.log_patterns(job, options):
                names = sorted(glob.glob(pattern, root_dir=run.directory))  # noqa: PTH207 (may be absolute)
                paths += [Path(run.directory, name) for name in names]
    else:
        paths = [Path(one.output) for one in run.launches]
    return iter(dict.fromkeys(path.resolve() for path in paths if os.path.isfile(path)))  # noqa: PTH113


@app.command(epilog="Example: ezpz runs logs -f 3f9a01c2")
def logs(
    which: Which = None,
    follow: Annotated[bool, Option("-f", "--follow", help="Go on until the run ends.")] = False,
) -> None:
    """Print the output of all of a run's jobs, in order."""
    run, shown, asked_at = _find(which), dict[Path, int](), time.monotonic()
    is_waiting = False
    while True:
        for file in _log_files(run):
            with contextlib.suppress(FileNotFoundError), file.open("rb") as stream:
                stream.seek(shown.get(file, 0))
                while block := stream.read(1 << 20):
                    sys.stdout.buffer.write(block)
                shown[file] = stream.tell()
        sys.stdout.buffer.flush()
        if follow and run.state == "unknown" and run.no_answer:
            if not run.no_answer.is_transient:
                raise run.no_answer
            if not is_waiting:
                warn(f"{run.no_answer.cause}; still following")
        elif not (follow and run.state in ACTIVE):
            break
        is_waiting = run.state == "unknown"
        time.sleep(_FOLLOW_SECONDS)
        if time.monotonic() - asked_at > _ASK_SECONDS:  # Schedulers dislike being polled.
            run, asked_at = _find(run.id), time.monotonic()
    if not shown:
        reasons = {"queued": "it has not started", "unknown": run.why}
        if not run.launches:
            reasons["cancelled"] = "it was cancelled before it started"
        why = reasons.get(run.state) or "it had no --log-dir or output file"
        raise EzpzError(f"the run {run.id} has no log, as {why}; see `ezpz runs show {run.id}`")


@app.command(epilog="Example: ezpz runs cancel 3f9a01c2")
def cancel(
    which: Annotated[str, Argument(metavar="RUN", help="Its id, or one of its jobs.")],
) -> None:
    """End a run, with all its running and queued jobs, and wait until they are gone."""
    from ezpz.submit import resume

    run = _find(which)
    if run.state not in (*ACTIVE, "unknown"):
        print(f"The run {run.id} is over already ({run.state}).")
        return
    told: set[str] = set()
    if run.submitted:
        resume.cancel_jobs(run, told, warn)
    elif listing.is_here(launch := run.launches[0]) and launch.process:
        os.kill(launch.process["pid"], signal.SIGTERM)
    else:
        host = launch.process["host"] if launch.process else "another node"
        raise EzpzError(f"the run {run.id} was launched on {host}; cancel it there, or end its job")
    began, pause = time.monotonic(), 0.2
    while (run := _find(run.id)).state in (*ACTIVE, "unknown"):
        if run.submitted:
            resume.cancel_jobs(run, told, warn)  # A job may have queued another meanwhile.
        waited = time.monotonic() - began
        if run.no_answer and (waited > scheduler_timeout() or not run.no_answer.is_transient):
            raise EzpzError(
                f"the jobs of the run {run.id} were cancelled, but may not have ended: "
                f"{run.no_answer.cause}; look again with `ezpz runs`"
            )
        if not run.no_answer and waited > _CANCEL_SECONDS:
            raise EzpzError(f"the run {run.id} is still ending; look again with `ezpz runs`")
        time.sleep(pause := min(2 * pause, 5))
    can_resume = run.submitted and not run.submitted.facts.get("array")
    more = f"; {run.submitted.how_to_go_on}" if run.submitted and can_resume else ""
    print(f"Cancelled the run {run.id}{more}.")


@app.command("resume", epilog="Example: ezpz runs resume 3f9a01c2")
def resume_run(
    which: Annotated[str, Argument(metavar="RUN", help="Its id, or one of its jobs.")],
) -> None:
    """Queue a run that has ended again, with its code, image and settings as submitted."""
    from ezpz.submit import resume

    job = resume.resume(run := _find(which), warn)
    print(f"Submitted job {job.number}, which continues the run {run.id}", flush=True)
    if why := resume.scheduler_of(run).explain_stuck_job(os.environ, job):
        raise EzpzError(why)


@app.command("in-job", hidden=True)
def in_job(
    part_of: Annotated[Path, Option()],
    command: Annotated[list[str] | None, Argument()] = None,
    set_up_failed: Annotated[int | None, Option()] = None,
) -> None:
    """For the scripts of `ezpz submit`: run a command with no launch, or report a failed set-up."""
    from ezpz.common.output import print_log_line
    from ezpz.submit.job import SubmittedJob

    job = SubmittedJob.find(part_of, print_log_line)
    assert job
    if command:
        job.become(command)
    job.end_after_set_up(set_up_failed or 0)


def add_to(root: typer.Typer) -> None:
    root.add_typer(app, name="runs")
