"""Follows one run of the listing to its end: finds its launch, logs and times, or cancels it."""

import contextlib
import glob
import os
import re
import signal
import time
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path

from ezpz.cluster.schedulers import base, scheduler_named
from ezpz.common.errors import EzpzError
from ezpz.common.output import warn
from ezpz.common.text import InputError, read_json
from ezpz.runs import live
from ezpz.runs.listing import ACTIVE_STATES, LaunchSummary, RunSummary, all_runs, run_by_id
from ezpz.runs.submitted import SubmittedRun
from ezpz.runs.time_spent import AttemptTimes, QueueTimes, add_up_time

_FOLLOW_SECONDS, _QUERY_SECONDS, _CANCEL_SECONDS = 0.5, 10, 120


def find_run(name: str | None, env: Mapping[str, str]) -> RunSummary:
    """Return the run with this run id or job id, or the latest if None. Raise if there is none."""
    runs = all_runs(env)
    if run := run_by_id(runs, name) if name else next(reversed(runs), None):
        return run
    task = re.match(r"(\d+)(_|\[)\d", name or "")
    if task and run_by_id(runs, task[1]):
        raise EzpzError(f"{name} is one task of a run; name the whole array, {task[1]}")
    raise EzpzError(f"there is no run {name or 'yet'}; `ezpz runs` lists them")


def find_running_launch(
    name: str | None, env: Mapping[str, str]
) -> tuple[RunSummary, LaunchSummary]:
    """Return a run of this user's and its running launch. With no name, that is the newest."""

    def running(run: RunSummary) -> list[LaunchSummary]:
        # A launch on another machine that has no job is `unknown`, and may well be running.
        unended = [one for one in run.launches if not one.state] if run.may_be_active else []
        return [one for one in unended if Path(one.file).stat().st_uid == os.getuid()]

    if name:
        run = find_run(name, env)
    elif candidates := list(filter(running, all_runs(env))):
        run = sorted(candidates, key=lambda run: run.state == "running")[-1]
    else:
        raise EzpzError("none of your runs is running; `ezpz runs` lists them")
    if launches := running(run):
        named = [one for one in launches if name and one.id.startswith(name)]
        return run, (named or launches)[-1]
    if run.may_be_active and any(not one.state for one in run.launches):
        raise EzpzError(f"the run {run.id} is another user's; only its owner can look into it")
    state = "has no launch running" if run.state == "running" else f"is not running ({run.state})"
    raise EzpzError(f"the run {run.id} {state}; see `ezpz runs show {run.id}`")


def time_spent(run: RunSummary) -> dict[str, float]:
    """Return the seconds that a run has spent in each of `time_spent.CATEGORIES`."""
    attempts = [attempt for launch in run.launches for attempt in _attempt_times(launch)]
    queue = QueueTimes()
    if submitted := run.submitted:
        resumes, starts, ends = (
            [float(event["at"]) for event in submitted.events(kind) if "at" in event]
            for kind in ("resumed", "started", "ended")
        )
        until = time.time() if run.state == "queued" else None
        if submitted.end_event and ends and not submitted.events("started", since_resume=True):
            until = ends[-1]
        queue = QueueTimes([submitted.facts["submitted"], *resumes], starts, until)
    return add_up_time(attempts, queue)


def _attempt_times(launch: LaunchSummary) -> list[AttemptTimes]:
    """A launch that runs or was killed has them in its status, and an earlier release's nowhere."""
    with contextlib.suppress(InputError, LookupError, TypeError, ValueError):
        record = read_json(Path(launch.file))
        stored = record.get("attempt_times") or live.read_status(launch.id).get("attempt_times")
        if stored:
            return [AttemptTimes(**fields) for fields in stored]
        moments = (record["started"], (record["outcome"] or {}).get("ended") or record["started"])
        began, ended = (datetime.fromisoformat(moment).timestamp() for moment in moments)
        return [AttemptTimes(began, ended)]
    return []


def scheduler_of_run(run: RunSummary) -> base.Scheduler:
    """Return the scheduler that a run was submitted to."""
    if scheduler := scheduler_named(run.scheduler):
        return scheduler
    raise EzpzError(f"the run {run.id} is for an unknown scheduler; upgrade ezpz")


def find_log_files(run: RunSummary) -> list[Path]:
    """Return the files that hold the output of a run's jobs and launches, in order."""
    paths = []
    if run.submitted and (scheduler := scheduler_named(run.scheduler)):
        options = scheduler.parse_options(" ".join(run.submitted.facts.get("outputs", ())))
        for job in run.jobs:
            paths += [Path(launch.output) for launch in run.launches if launch.submitted_as == job]
            for pattern in scheduler.log_patterns(job, options):
                names = sorted(glob.glob(pattern, root_dir=run.directory))  # noqa: PTH207 (may be absolute)
                paths += [Path(run.directory, name) for name in names]
    else:
        paths = [Path(launch.output) for launch in run.launches]
    return list(dict.fromkeys(path.resolve() for path in filter(os.path.isfile, paths)))


def read_logs(run: RunSummary, follow: bool, env: Mapping[str, str]) -> Iterator[bytes]:
    """Yield the output of all of a run's jobs. With `follow`, go on until the run ends."""
    offsets: dict[Path, int] = {}
    queried_at, has_warned = time.monotonic(), False
    while True:
        for file in find_log_files(run):
            with contextlib.suppress(FileNotFoundError), file.open("rb") as stream:
                stream.seek(offsets.get(file, 0))
                while block := stream.read(1 << 20):
                    yield block
                offsets[file] = stream.tell()
        error = run.scheduler_error if run.state == "unknown" else None
        if not (follow and (error or run.state in ACTIVE_STATES)):
            break
        if error and not error.is_transient:
            raise error
        if error and not has_warned:
            warn(f"{error.cause}; still following")
        has_warned = bool(error)
        time.sleep(_FOLLOW_SECONDS)
        if time.monotonic() - queried_at > _QUERY_SECONDS:  # Schedulers dislike being polled.
            run, queried_at = find_run(run.id, env), time.monotonic()
    if not offsets:
        reasons = {"queued": "it has not started", "unknown": run.why}
        if not run.launches:
            reasons["cancelled"] = "it was cancelled before it started"
        why = reasons.get(run.state) or "it had no --log-dir or output file"
        raise EzpzError(f"the run {run.id} has no log, as {why}; see `ezpz runs show {run.id}`")


def cancel_run(run: RunSummary, env: Mapping[str, str]) -> None:
    """Cancel all of a run's jobs, or end its launch on this machine, and wait until it is gone."""
    cancelled: set[str] = set()
    if run.submitted:
        _cancel_jobs(run, run.submitted, cancelled, env)
    elif process := run.launches[0].local_pid_and_start:
        os.kill(process["pid"], signal.SIGTERM)
    else:
        host = (run.launches[0].process or {}).get("host", "another node")
        raise EzpzError(f"the run {run.id} was launched on {host}; cancel it there, or end its job")
    began, pause = time.monotonic(), 0.4
    while (run := find_run(run.id, env)).may_be_active:
        if run.submitted:  # A job may have queued another meanwhile.
            _cancel_jobs(run, run.submitted, cancelled, env)
        waited, error = time.monotonic() - began, run.scheduler_error
        if error and (waited > base.scheduler_timeout(env) or not error.is_transient):
            raise EzpzError(
                f"the jobs of the run {run.id} were cancelled, but may not have ended: "
                f"{error.cause}; look again with `ezpz runs`"
            )
        if not error and waited > _CANCEL_SECONDS:
            raise EzpzError(f"the run {run.id} is still ending; look again with `ezpz runs`")
        time.sleep(pause)
        pause = min(2 * pause, 5)


def _cancel_jobs(
    run: RunSummary, submitted: SubmittedRun, cancelled: set[str], env: Mapping[str, str]
) -> None:
    def note_end() -> None:
        with contextlib.suppress(OSError):  # A full store must not keep the jobs alive.
            if not submitted.end_event:
                submitted.add_event(ended="cancelled")

    scheduler = scheduler_of_run(run)
    if submitted.is_chain:
        note_end()  # This comes first, so that no job queues another.
    # The last job goes first, or the end of one would start the next.
    jobs = [job for job in reversed(run.jobs) if job not in cancelled]
    try:
        base.retry_while_unavailable(lambda: scheduler.cancel(env, jobs, run.cluster), env, warn)
    except base.SchedulerUnavailable as error:
        elsewhere = "cancel it on a login node of its cluster"
        remedy = "try again later" if error.is_transient else elsewhere
        raise EzpzError(f"the run {run.id} is not cancelled: {error.cause}; {remedy}") from None
    cancelled.update(jobs)
    note_end()
