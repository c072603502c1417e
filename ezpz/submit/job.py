"""A submitted run's job, from inside: it runs what was submitted, and notes how that ended."""

import contextlib
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ezpz.cluster.schedulers import active_scheduler
from ezpz.cluster.schedulers.base import Scheduler, SchedulerUnavailable
from ezpz.common import processes
from ezpz.common.environment import NOTES_VARIABLE
from ezpz.common.errors import EzpzError
from ezpz.common.output import print_log_line
from ezpz.common.secrets import redact_command
from ezpz.launch.diagnosis import LaunchOutcome, NodesFailed
from ezpz.launch.prepare import PreparedLaunch
from ezpz.node.container import CommandNotFound
from ezpz.node.hook import install_sitecustomize_hook
from ezpz.runs.listing import last_step_in_job
from ezpz.runs.submitted import SubmittedRun
from ezpz.store import RUN_FOLDER_VARIABLE, encode_run_folder, submitted_run_folder
from ezpz.submit.chain import (
    ChainedJob,
    EarlierJobs,
    chain_end_state,
    failure_signature,
    hung_until_the_end,
    job_start_time,
)
from ezpz.submit.job_setup import missing_packages_warning
from ezpz.submit.job_snapshot import JobSnapshot
from ezpz.submit.snapshot import upgrade_legacy_snapshot

_NO_SUCH_PROGRAM = 127
# For a program whose steps are not known, this much time counts as progress.
_PROGRESS_SECONDS = 600


class SubmittedJob:
    """The job of a submitted run in which this process is running.

    `is_main` is true for the last line of a job script that ezpz wrote, and false for a launch in
    the user's own script. `env` must be this process's environment, which is added to.
    """

    def __init__(
        self, run: SubmittedRun, scheduler: Scheduler, is_main: bool, env: MutableMapping[str, str]
    ) -> None:
        self._run, self._scheduler, self._is_main = run, scheduler, is_main
        self._job = scheduler.job_id(env) or ""
        if programs := run.facts.get("scheduler_programs"):
            # PBS gives a job a bare PATH, and a login shell may too.
            env["PATH"] = f"{env.get('PATH', '')}:{programs}"
        self._env = dict(env)  # A launch goes on to load modules into the process's own.
        is_chain = is_main and run.is_chain
        self._chain = ChainedJob(run, scheduler, self._job, self._env) if is_chain else None
        self._is_whole_run = is_main and not run.is_array
        self._snapshot: JobSnapshot | None = None
        self._hint_lock = threading.Lock()
        self._ranks_started: float | None = None

    @classmethod
    def find(cls, part_of: Path | None, env: MutableMapping[str, str]) -> "SubmittedJob | None":
        """Return the `ezpz submit` job that this process is in, if any. `part_of` is its folder."""
        scheduler = active_scheduler(env)
        job = (scheduler.array_id(env) or scheduler.job_id(env)) if scheduler else None
        if part_of and not job:
            raise EzpzError("this line is for the jobs of a submitted run; use `ezpz submit`")
        folder = part_of or submitted_run_folder(env)
        is_inside_a_rank = processes.RUN_MARKER_VARIABLE in env and not part_of
        if is_inside_a_rank or not (folder and scheduler and job):
            return None
        run = SubmittedRun(folder)
        is_unconfirmed = not run.events("queued", since_resume=True)
        if not (part_of or is_unconfirmed or run.has_job(job)):
            del env[RUN_FOLDER_VARIABLE]  # A job that a script queues itself inherits it.
            return None
        env[RUN_FOLDER_VARIABLE] = encode_run_folder(folder)
        if is_unconfirmed:  # The submission has had no answer yet, or never will.
            with contextlib.suppress(OSError):
                run.add_event(queued=job)
        return cls(run, scheduler, bool(part_of), env)

    def run(self, launch: Callable[[], LaunchOutcome]) -> int:
        """Call `launch` on the code as it was at submission, and return the job's exit status."""
        processes.raise_on_termination_signals()
        try:
            if not self._begin():
                return 0
            with self._submitted_files():
                outcome = launch()
        except processes.Interrupted as interrupted:
            self._end(LaunchOutcome(128 + interrupted.number, signal=interrupted.number))
            raise
        except (EzpzError, OSError) as error:
            status = error.exit_status if isinstance(error, EzpzError) else 1
            is_nodes_fault = isinstance(error, NodesFailed) and status != _NO_SUCH_PROGRAM
            is_transient = is_nodes_fault or isinstance(error, SchedulerUnavailable)
            (why,) = redact_command([str(error)], self._env)
            self._end(LaunchOutcome(status, why, "start" if is_transient else ""))
            raise
        self._end(outcome)
        return outcome.status

    def exec_command(self, command: Sequence[str]) -> NoReturn:
        """Exec the command of `ezpz submit --no-launch`, on the code as it was at submission."""
        self._begin()
        with self._submitted_files():
            env = dict(self._env)
            if self._snapshot:
                overrides = self._snapshot.launch_overrides(command, in_image=False)
                notes = tempfile.mkdtemp(dir=self._run.snapshot / "said")
                paths = [install_sitecustomize_hook(Path(notes), False), env.get("PYTHONPATH")]
                env |= {NOTES_VARIABLE: notes, "PYTHONPATH": ":".join(filter(None, paths))}
                command, env = overrides.command, {**env, **overrides.variables}
                self._snapshot.record_ranks_start()
                self._snapshot.fork_cleanup_process()
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # The command would inherit SIG_IGN.
                signal.signal(number, signal.SIG_DFL)
            try:
                os.execvpe(command[0], list(command), env)
            except OSError as error:
                cause = f"cannot run {command[0]}: {error.strerror}"
                raise CommandNotFound(f"{cause}; check its name") from None

    def end_after_failed_setup(self, status: int) -> None:
        """Record the failure of a job whose script exited during set-up, before its command."""
        directory = self._run.facts["directory"]
        if not Path(directory).is_dir():
            self._end_run("failed", f"its folder, {directory}, is gone")
        elif self._begin():
            why = f"the job's set-up ended with {status}; see its log"
            self._end(LaunchOutcome(status or 1, why))

    def apply_code_snapshot(self, prepared: PreparedLaunch) -> PreparedLaunch:
        """Return the launch, changed so that its ranks read the files copied at submission."""
        if not self._snapshot:
            return prepared
        overrides = self._snapshot.launch_overrides(prepared.request.command, bool(prepared.image))
        return prepared._replace(context=prepared.context._replace(as_submitted=overrides))

    @property
    def git_state(self) -> dict[str, Any]:
        """The git state at submission, for the run's record. Empty if other code is what runs."""
        code = self._run.facts.get("code")
        if not (code and self._snapshot) or self._snapshot.has_run_changed_code:
            return {}
        # With no commit, the code depends on the command, which a script has only now given.
        return {"code": code} if self._is_main or code["commit"] else {}

    def on_start(self) -> None:
        """Record the time at which the job's ranks start. `ezpz launch` calls this."""
        self._ranks_started = self._ranks_started or time.time()
        if self._snapshot:
            self._snapshot.record_ranks_start()

    def on_end_signal(self) -> None:
        """Find out at once whether a signal is a cancellation, since a SIGKILL may follow it."""

        def check() -> None:
            if self._end_run_if_cancelled():
                self._print_resume_hint(None)

        processes.start_daemon_thread(check)

    def _begin(self) -> bool:
        """Note the job's start, and return whether it has anything to do."""
        run = self._run
        if self._chain:
            try:
                if not self._chain.begin():
                    return False
            except OSError as error:
                remedy = f"free some space in {run.folder}"
                why = f"its store cannot be written ({error.strerror}); {remedy}"
                self._chain.end_run("failed", why)
                raise EzpzError(f"the run {run.id} cannot go on, since {why}") from None
        else:
            with contextlib.suppress(OSError):
                if self._is_whole_run and run.end_event and run.end_event["ended"] != "cancelled":
                    run.add_resumed_event("by the scheduler", queued=self._job)
                run.add_event(started=self._job, at=job_start_time(self._job))
        python = run.facts.get("python")
        if self._is_main and python and (warning := missing_packages_warning(python)):
            print_log_line(warning, "W")
        return True

    @contextlib.contextmanager
    def _submitted_files(self) -> Iterator[None]:
        run, facts = self._run, self._run.facts
        if "snapshot" in facts and not run.has_snapshot:
            upgrade_legacy_snapshot(run.snapshot, facts, has_run=len(run.events("started")) > 1)
        if "code" not in facts:  # It was submitted with --live.
            yield
            return
        if not run.has_snapshot:
            raise EzpzError(f"the run's snapshot, {run.snapshot}, is gone; submit the run again")
        self._snapshot = JobSnapshot(run.snapshot, self._job)
        has_users_script = not self._is_main or facts.get("has_setup")
        script_started = processes.ancestor_start_time(self._job) if has_users_script else None
        with self._snapshot.activate(script_started, is_alone=self._is_whole_run):
            yield

    def _end(self, outcome: LaunchOutcome) -> None:
        run, chain = self._run, self._chain
        if outcome.status or outcome.is_cut_short:
            self._end_run_if_cancelled()
        if not self._is_whole_run:
            return
        with contextlib.suppress(OSError):  # `ezpz runs` tells of a full store.
            if not chain:
                self._end_lone_job(outcome)
            elif run.end_event:
                chain.end_run(run.end_event["ended"], "")
            elif ending := chain_end_state(outcome, self._note_history(outcome)):
                chain.end_run(*ending)
            else:
                chain.ensure_next_job()
                if outcome.status and not outcome.is_cut_short and not run.end_event:
                    text = "This may be the machine's fault, so the run gets another job."
                    print_log_line(text, "W")
        if run.end_event and run.end_event["ended"] == "finished":
            run.discard_snapshot()
        elif run.end_event:
            self._print_resume_hint(outcome.failure)

    def _end_lone_job(self, outcome: LaunchOutcome) -> None:
        with contextlib.suppress(SchedulerUnavailable):
            if self._scheduler.is_being_requeued(self._env):
                return
        state = "failed" if outcome.status else "finished"
        self._end_run("cut short" if outcome.is_cut_short else state, outcome.failure or "")

    def _end_run(self, state: str, why: str) -> None:
        if self._chain:
            self._chain.end_run(state, why)
        elif not self._run.end_event:
            self._run.add_event(ended=state, why=why)

    def _end_run_if_cancelled(self) -> bool:
        with contextlib.suppress(SchedulerUnavailable, OSError):
            if not self._run.is_array and self._scheduler.was_cancelled(self._env, self._job):
                self._end_run("cancelled", f"its job {self._job} was cancelled")
                return True
        return False

    def _print_resume_hint(self, said_already: str | None) -> None:
        if self._hint_lock.acquire(blocking=False):  # It is never released, so this prints once.
            run, why = self._run, (self._run.end_event or {}).get("why")
            because = f" ({why})" if why and why != said_already else ""
            print_log_line(f"The run {run.id} ends with this job{because}; {run.resume_hint}.")

    def _note_history(self, outcome: LaunchOutcome) -> EarlierJobs:
        """Add this job's progress and failure to the run's events, and return what they show."""
        run, earlier = self._run, self._run.events("progress")
        step = last_step_in_job(self._scheduler.name, self._job)
        step = outcome.total_steps if step is None else step
        is_hung = hung_until_the_end(outcome)
        if step is None:
            seconds = time.time() - self._ranks_started if self._ranks_started else 0
            is_working = bool(outcome.is_cut_short and seconds)
            has_run = is_working or seconds - outcome.stalled_seconds >= _PROGRESS_SECONDS
            has_progressed = outcome.steps > 0 or (has_run and not is_hung)
        else:
            has_progressed = step > max((int(event["step"]) for event in earlier), default=-1)
        if has_progressed:
            run.add_event(progress=self._job, step=str(-1 if step is None else step))
        failures = {one["failed"]: one["how"] for one in run.events("failed", since_resume=True)}
        started = run.event_values("started", since_resume=True)
        last_failure = failures.get(started[-2], "") if len(started) > 1 else ""
        if (outcome.status and not outcome.is_cut_short) or (is_hung and not has_progressed):
            run.add_event(failed=self._job, how=failure_signature(outcome))
        return EarlierJobs(has_progressed or bool(earlier), has_progressed, last_failure)
