"""Ends a submitted run's jobs, and queues a run that has ended again, as it was submitted."""

import contextlib
import os
from pathlib import Path

from ezpz.cluster.schedulers import scheduler_named
from ezpz.cluster.schedulers.base import (
    JobId,
    Scheduler,
    SchedulerUnavailable,
    retry_while_unavailable,
)
from ezpz.common.errors import EzpzError
from ezpz.common.output import list_briefly
from ezpz.runs.listing import ACTIVE, RunSummary
from ezpz.runs.submitted import SubmittedRun, exported_variables, secret_names, submitted_variables
from ezpz.store import Store
from ezpz.submit.submission import SubmissionUnconfirmed, Warn, submit_once


def scheduler_of(run: RunSummary) -> Scheduler:
    if not (scheduler := scheduler_named(run.scheduler)):
        raise EzpzError(f"the run {run.id} is for an unknown scheduler; upgrade ezpz")
    return scheduler


def cancel_jobs(run: RunSummary, told: set[str], warn: Warn) -> None:
    """Cancel those of a submitted run's jobs that are not in `told`, and add them to it."""
    assert run.submitted
    scheduler, submitted = scheduler_of(run), run.submitted

    def note() -> None:
        with contextlib.suppress(OSError):  # A full store must not keep the jobs alive.
            if not submitted.end:
                submitted.note(ended="cancelled")

    if submitted.is_chain:
        note()  # First, so that no job queues another.
    # The last first, or the end of one starts the next.
    jobs = [job for job in reversed(run.jobs) if job not in told]
    try:
        retry_while_unavailable(lambda: scheduler.cancel(os.environ, jobs, run.cluster), warn)
    except SchedulerUnavailable as error:
        remedy = (
            "try again later" if error.is_transient else "cancel it on a login node of its cluster"
        )
        raise EzpzError(f"the run {run.id} is not cancelled: {error.cause}; {remedy}") from None
    told.update(jobs)
    note()


def resume(run: RunSummary, warn: Warn) -> JobId:
    """Queue a new first job. A chain may again take as many jobs as it was allowed."""
    submitted, scheduler = _resumable(run), scheduler_of(run)
    here = retry_while_unavailable(lambda: scheduler.cluster_name(os.environ), warn)
    if run.cluster not in ("", here) and "--clusters" not in str(submitted.facts.get("options")):
        raise EzpzError(f"the run {run.id} is on {run.cluster}; resume it from a login node there")
    _require_what_it_needs(submitted, warn)
    os.chdir(run.directory)  # Where the scheduler puts the log.
    options = scheduler.read_options(" ".join(submitted.facts.get("options", ())))
    script = Path(submitted.facts.get("script") or submitted.script)
    variables = None if "script" in submitted.facts else exported_variables(submitted, os.environ)
    env = submitted_variables(submitted, os.environ)
    turn = submitted.folder / f"resumed-{len(submitted.events('resumed'))}"
    try:
        turn.mkdir()  # Of two who resume it at once, one gets this.
    except FileExistsError:
        raise EzpzError(f"the run {run.id} is being resumed already; see `ezpz runs`") from None
    end = submitted.end or {"ended": run.state, "why": run.why}
    try:
        submitted.note(resumed=run.state)
        job = submit_once(scheduler, script, options, variables, env)
    except SubmissionUnconfirmed:
        raise
    except BaseException:
        with contextlib.suppress(OSError):
            turn.rmdir()
            submitted.note(**end)
        raise
    submitted.note(queued=job.number)
    return job


def _resumable(run: RunSummary) -> SubmittedRun:
    submitted, why = run.submitted, None
    if not submitted:
        why = "was not submitted; launch it again, or see `ezpz rerun`"
    elif run.state in ACTIVE:
        why = f"is {run.state}; there is nothing to resume until it ends"
    elif run.state == "unknown" or run.no_answer:
        why = (
            f"may still be running ({run.why or 'its scheduler cannot be asked'}); try again later"
        )
    elif run.state == "finished" and "script" not in submitted.facts:  # It may have had more to do.
        why = "has finished; submit the command again to train further"
    elif submitted.facts.get("array"):
        why = "is an array; submit the tasks that you want again, with --array"
    elif not Path(submitted.facts.get("script") or submitted.script).exists():
        why = "has no stored script (it held a secret, or is too old); submit it again"
    if why or not submitted:
        raise EzpzError(f"the run {run.id} {why}")
    return submitted


def _require_what_it_needs(run: SubmittedRun, warn: Warn) -> None:
    """Refuse now what would fail after days in the queue."""
    facts = run.facts
    if not Path(facts["directory"]).is_dir():
        raise EzpzError(
            f"the run's folder, {facts['directory']}, is gone; put it back, or a link to it"
        )
    has_old_copy = "snapshot" in facts and Path(facts["snapshot"]).is_dir()  # Format 1.
    if "code" in facts and not (run.has_snapshot or has_old_copy):
        raise EzpzError(f"the snapshot of the run {run.id} is gone; submit the command again")
    for digest in run.images:
        if not Store().find(digest):
            raise EzpzError(
                f"the run's image, sha256:{digest[:12]}, is not in the store; "
                "get it with `ezpz image import` or `ezpz image pull`"
            )
    if missing := [name for name in facts.get("variables", ()) if name not in os.environ]:
        raise EzpzError(
            f"the run was given {list_briefly(missing)} with -x, and the value was not stored; export it"
        )
    if missing := [name for name in secret_names(run) if name not in os.environ]:
        warn(f"the run had the secret {list_briefly(missing)}, which this shell lacks")
