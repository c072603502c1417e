"""Queues a submitted run that has ended again, as it was submitted."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from ezpz.cluster.schedulers.base import JobId, retry_while_unavailable
from ezpz.common.errors import EzpzError
from ezpz.common.output import list_briefly, warn
from ezpz.node.hook.snapshot import snapshot_copy_path
from ezpz.runs.listing import ACTIVE_STATES, RunSummary
from ezpz.runs.monitor import scheduler_of_run
from ezpz.runs.submitted import SubmittedRun
from ezpz.store import Store
from ezpz.submit.submission import SubmissionUnconfirmed, queue_job


def resume_run(summary: RunSummary, env: Mapping[str, str]) -> JobId:
    """Queue an ended run again as it was submitted, with a fresh allowance of `--max-jobs`."""
    run = _require_resumable(summary)
    script, scheduler = _find_job_script(run), scheduler_of_run(summary)
    typed = " ".join(run.facts.get("options", ()))
    here = retry_while_unavailable(lambda: scheduler.cluster_name(env), env, warn)
    if summary.cluster not in ("", here) and "--clusters" not in typed:
        remedy = "resume it from a login node there"
        raise EzpzError(f"the run {run.id} is on {summary.cluster}; {remedy}")
    _require_what_it_needs(run, env)
    os.chdir(summary.directory)  # The scheduler puts the log there.
    options, job_env = scheduler.parse_options(typed), run.job_environment(env)
    variables = None if run.is_own_script else run.exported_secrets(env)
    turn = run.folder / f"resumed-{len(run.events('resumed'))}"
    try:
        turn.mkdir()  # Of two who resume it at once, only one gets this.
    except FileExistsError:
        raise EzpzError(f"the run {run.id} is being resumed already; see `ezpz runs`") from None
    end = run.end_event or {"ended": summary.state, "why": summary.why}
    try:
        run.add_resumed_event(summary.state)
        job = queue_job(scheduler, script, options, variables, job_env, env)
    except SubmissionUnconfirmed:
        raise
    except BaseException:
        with contextlib.suppress(OSError):
            turn.rmdir()
            run.add_event(**end)
        raise
    run.add_event(queued=job.number)
    return job


def _require_resumable(summary: RunSummary) -> SubmittedRun:
    run, state = summary.submitted, summary.state
    if not run:
        why = "was not submitted; launch it again, or see `ezpz rerun`"
    elif state in ACTIVE_STATES:
        why = f"is {state}; there is nothing to resume until it ends"
    elif state == "unknown" or summary.scheduler_error:
        cause = summary.why or "its scheduler cannot be asked"
        why = f"may still be running ({cause}); try again later"
    elif state == "finished" and not run.is_own_script:  # A script may have had more to do.
        why = "has finished; submit the command again to train further"
    elif run.is_array:
        why = "is an array; submit the tasks that you want again, with --array"
    else:
        return run
    raise EzpzError(f"the run {summary.id} {why}")


def _find_job_script(run: SubmittedRun) -> Path:
    stored = run.facts.get("script") or str(run.script)
    # The snapshot has no copy of a user's script that is live, or that the run has rewritten.
    original = stored.removeprefix(snapshot_copy_path(str(run.snapshot), ""))
    for script in filter(Path.exists, (Path(stored), Path(original))):
        return script
    if run.is_own_script:
        raise EzpzError(f"the job script of the run {run.id}, {original}, is gone; put it back")
    raise EzpzError(
        f"the run {run.id} has no stored script (it held a secret, or is too old); submit it again"
    )


def _require_what_it_needs(run: SubmittedRun, env: Mapping[str, str]) -> None:
    """Refuse now what would fail after days in the queue."""
    facts, directory = run.facts, run.facts["directory"]
    if not Path(directory).is_dir():
        raise EzpzError(f"the run's folder, {directory}, is gone; put it back, or a link to it")
    has_format_1_copy = "snapshot" in facts and Path(facts["snapshot"]).is_dir()
    if "code" in facts and not (run.has_snapshot or has_format_1_copy):
        raise EzpzError(f"the snapshot of the run {run.id} is gone; submit the command again")
    for digest in run.image_digests:
        if not Store().find(digest):
            raise EzpzError(
                f"the run's image, sha256:{digest[:12]}, is not in the store; "
                "get it with `ezpz image import` or `ezpz image pull`"
            )
    if names := list_briefly([name for name in facts.get("variables", ()) if name not in env]):
        raise EzpzError(
            f"the run was given {names} with -x, and the value was not stored; export it"
        )
    stored = run.stored_variables() or {}
    if names := list_briefly([name for name in stored if stored[name] is None and name not in env]):
        warn(f"the run had the secret {names}, which this shell lacks")
