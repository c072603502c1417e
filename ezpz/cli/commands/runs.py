"""`ezpz runs`."""

import contextlib
import json
import os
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

from ezpz.cli.options import Json
from ezpz.cli.root import Commands
from ezpz.errors import EzpzError
from ezpz.launch.submit import listing, queueing
from ezpz.launch.submit.listing import ACTIVE, Run

_FOLLOW_SECONDS, _ASK_SECONDS, _CANCEL_SECONDS = 0.5, 10, 120
_WIDEST_COMMAND = 60

Which = Annotated[
    str | None, Argument(metavar="[RUN]", help="Its id, or one of its jobs. Default: the latest.")
]

app = typer.Typer(
    help="List your runs, or look into or cancel one.",
    epilog="Example: ezpz runs --json",
    cls=Commands,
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
    rows = [("RUN", "STATE", "STARTED", "JOBS", "IMAGE", "STEP", "COMMAND"), *map(_row, runs)]
    form = "  ".join(f"{{:{max(map(len, column))}}}" for column in zip(*rows, strict=True))
    print("\n".join(form.format(*row).rstrip() for row in rows))


def _row(run: Run) -> tuple[str, ...]:
    jobs = [job.partition(".")[0] for job in run.jobs]
    step, command = run.last_step, _printable(" ".join(run.command))
    return (
        *(run.id, run.state, _local_time(run.started)),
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


def _find(word: str | None) -> Run:
    runs = listing.all_runs()
    if not (run := listing.match(runs, word) if word else next(reversed(runs), None)):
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
    facts["records"] = [f"{one.file} ({one.state or 'no outcome'})" for one in run.launches]
    for name, value in facts.items():
        for item in value if isinstance(value, list) else [value]:
            if item not in (None, ""):
                print(f"{name:<10} {_printable(str(item))}")


def _log_files(run: Run) -> Iterator[Path]:
    paths = []
    for job in run.jobs if run.submitted else ():
        own = [Path(one.output) for one in run.launches if one.submitted_as == job and one.output]
        number = job.partition(".")[0].removesuffix("[]")
        endings = (f"slurm-{number}.out", f"slurm-{number}_*.out", f"*.o{number}", f"*.o{number}.*")
        usual = [path for name in endings for path in sorted(Path(run.directory).glob(name))]
        paths += [path for path in own if path.is_file()] or usual
    if not run.submitted:
        paths = [Path(one.output) for one in run.launches if os.path.isfile(one.output)]  # noqa: PTH113
    return iter(dict.fromkeys(paths))


@app.command(epilog="Example: ezpz runs logs -f 3f9a01c2")
def logs(
    which: Which = None,
    follow: Annotated[bool, Option("-f", "--follow", help="Go on until the run ends.")] = False,
) -> None:
    """Print the output of all of a run's jobs, in order."""
    run, shown, asked_at = _find(which), dict[Path, int](), time.monotonic()
    while True:
        for file in _log_files(run):
            with contextlib.suppress(FileNotFoundError), file.open("rb") as stream:
                stream.seek(shown.get(file, 0))
                while block := stream.read(1 << 20):
                    sys.stdout.buffer.write(block)
                shown[file] = stream.tell()
        sys.stdout.buffer.flush()
        if not (follow and run.state in ACTIVE):
            break
        time.sleep(_FOLLOW_SECONDS)
        if time.monotonic() - asked_at > _ASK_SECONDS:  # Schedulers dislike being polled.
            run, asked_at = _find(run.id), time.monotonic()
    if not shown:
        why = (
            "it has not started" if run.state == "queued" else "it had no --log-dir or output file"
        )
        raise EzpzError(f"the run {run.id} has no log, as {why}; see `ezpz runs show {run.id}`")


@app.command(epilog="Example: ezpz runs cancel 3f9a01c2")
def cancel(
    which: Annotated[str, Argument(metavar="RUN", help="Its id, or one of its jobs.")],
) -> None:
    """End a run, with all its running and queued jobs, and wait until they are gone."""
    run = _find(which)
    if run.state == "unknown":
        raise EzpzError(
            f"the run {run.id} cannot be reached from here; use the machine that has it"
        )
    if run.state not in ACTIVE:
        print(f"The run {run.id} is over already ({run.state}).")
        return
    if run.submitted:
        run.submitted.note(ended="cancelled")  # First, so that no job queues another.
    elif listing.is_here(launch := run.launches[0]) and launch.process:
        os.kill(launch.process["pid"], signal.SIGTERM)
    else:
        host = launch.process["host"] if launch.process else "another node"
        raise EzpzError(f"the run {run.id} was launched on {host}; cancel it there, or end its job")
    deadline, told, pause = time.monotonic() + _CANCEL_SECONDS, set[str](), 0.2
    while (run := _find(run.id)).state in ACTIVE:
        for job in reversed(run.jobs):  # The last first, or the end of one starts the next.
            if run.submitted and job not in told:
                queueing.cancel(run.scheduler, job)
                told.add(job)
        if time.monotonic() > deadline:
            raise EzpzError(f"the run {run.id} is still ending; look again with `ezpz runs`")
        time.sleep(pause := min(2 * pause, 5))
    print(f"Cancelled the run {run.id}.")


def add_to(root: typer.Typer) -> None:
    root.add_typer(app, name="runs")
