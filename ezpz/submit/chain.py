"""A chain: a run that may take several jobs, each of which queues its successor as it starts.

A job that ends then either lets its successor run, or cancels it and so ends the run.
"""

import contextlib
import re
import signal
import threading
import time
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from ezpz.cluster.schedulers.base import Scheduler, SchedulerUnavailable, retry_while_unavailable
from ezpz.common.errors import EzpzError
from ezpz.common.output import print_log_line
from ezpz.common.processes import ancestor_start_time, start_daemon_thread
from ezpz.launch.diagnosis import LaunchOutcome
from ezpz.node import rank_errors
from ezpz.runs.submitted import SubmittedRun

_MACHINE_CAUSES = ("lost", "hung", "launcher", "start")
# With no progress to go by, only these errors get a second job. A wrong guess costs one job.
_NETWORK_OR_DISK_ERROR = r"\b(Dist\w*Error|nccl\w+Error|OSError)\b"
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5, 300


class EarlierJobs(NamedTuple):
    """Whether a run's successive jobs have made progress, and how the previous job failed."""

    has_progressed: bool = False  # In any job.
    has_just_progressed: bool = False  # In this job.
    last_failure: str = ""  # A `failure_signature`, or empty.


def hung_until_the_end(outcome: LaunchOutcome) -> bool:
    """Return whether a job's ranks were idle when its time ran out, and did not stop when asked."""
    return outcome.is_cut_short and outcome.ended_idle and bool(outcome.status)


def failure_signature(outcome: LaunchOutcome) -> str:
    """Return a short text that two failures share if they differ only in hosts and numbers."""
    if hung_until_the_end(outcome):
        return "hung"
    if outcome.cause in _MACHINE_CAUSES:
        return outcome.cause
    error = outcome.rank_error
    text = error.message if error else rank_errors.zero_out_numbers(outcome.failure or "")
    # It is stored, and a program's message may hold a secret.
    return f"{outcome.status} {zlib.crc32(text.encode(errors='replace')):x}"


def chain_end_state(outcome: LaunchOutcome, history: EarlierJobs) -> tuple[str, str] | None:
    """Return the final state and reason if a job's outcome ends its multi-job run, else None."""
    failure = outcome.failure or ""
    if outcome.signal == signal.SIGINT:
        return "cancelled", ""
    if outcome.is_cut_short:
        is_stuck = hung_until_the_end(outcome) and not history.has_just_progressed
        if is_stuck and history.last_failure == "hung":
            return "failed", "two jobs in a row made no progress, and were idle at their end"
        return None
    if not outcome.status:
        return "finished", ""
    is_machines_fault = outcome.cause in _MACHINE_CAUSES
    if outcome.cause == "worlds":
        return "failed", failure
    if is_machines_fault and history.has_just_progressed:
        return None  # On thousands of nodes, most jobs end with the loss of one.
    if failure_signature(outcome) == history.last_failure:
        return "failed", f"two jobs in a row failed alike: {failure}"
    if is_machines_fault or history.has_progressed or re.search(_NETWORK_OR_DISK_ERROR, failure):
        return None
    if rank_errors.is_lost_peer_error(failure) or rank_errors.is_collective_timeout(failure):
        return None
    return "failed", failure


def job_start_time(job: str) -> str:
    """Return the Unix time at which this job's script began, as the run's events keep it."""
    return f"{ancestor_start_time(job) or time.time():.2f}"


class ChainedJob:
    """The current job of a multi-job run. It queues the next job, and later keeps or cancels it."""

    def __init__(
        self, run: SubmittedRun, scheduler: Scheduler, job: str, env: Mapping[str, str]
    ) -> None:
        self._run, self._scheduler, self._job, self._env = run, scheduler, job, env
        self._successor: str | None = None
        self._wants_successor = False
        self._is_unsure = False  # A submission got no answer, and so may have queued a job.
        self._submit_lock = threading.Lock()
        self._is_ending = threading.Event()

    def begin(self) -> bool:
        """Log this job's start and queue the next one. Return False if it has nothing to do."""
        run, most = self._run, self._run.facts["max_jobs"]
        if not self._is_next_job():
            print_log_line(f"Another job has taken this one's place in the run {run.id}.")
            return False
        for job in self._noted_successors(self._job):  # From before this job was requeued.
            self._drop(job)
        started = run.event_values("started", since_resume=True)
        if not run.end_event and started and started[-1] != self._job:
            # The job before may have been killed with no time to find out why.
            with contextlib.suppress(SchedulerUnavailable):
                if self._scheduler.was_cancelled(self._env, started[-1]):
                    run.add_event(ended="cancelled", why=f"its job {started[-1]} was cancelled")
        if not run.end_event and len(started) >= most:
            run.add_event(ended="cut short", why=f"it has had its {most} jobs")
        if end := run.end_event:
            hint = "" if end["ended"] == "finished" else f"; {run.resume_hint}"
            print_log_line(f"The run {run.id} is over ({end.get('why') or end['ended']}){hint}.")
            return False
        run.add_event(started=self._job, at=job_start_time(self._job))
        position = f"Job {len(started) + 1} of at most {most} of the run {run.id}"
        if len(started) + 1 == most:
            print_log_line(f"{position}, so it is the last.")
            return True
        self._wants_successor = True
        try:
            self._queue_successor()
            print_log_line(f"{position}; the next is queued as {self._successor}.")
        except EzpzError as error:
            problem = f"The next job is not queued yet, and ezpz will keep trying: {error}"
            run.add_event(problem=problem)
            print_log_line(f"{position}. {problem}", "W")
            start_daemon_thread(self._keep_trying)
        return not run.end_event

    def _is_next_job(self) -> bool:
        """A submission that got no answer can leave a job that nobody noted, or a second one."""
        run = self._run
        started = run.event_values("started", since_resume=True)
        dropped = set(run.event_values("dropped"))
        if not started or run.has_job(self._job):
            return self._job not in dropped or bool(run.end_event)
        last = started[-1]
        if self._noted_successors(last) - dropped or last not in run.event_values("unsure"):
            return last == self._job
        run.add_event(queued=self._job, after=last)
        return True

    def _noted_successors(self, job: str) -> set[str]:
        return {event["queued"] for event in self._run.events("after") if event["after"] == job}

    def _unnoted_successors(self) -> list[str]:
        waiting = self._scheduler.dependent_jobs(self._env, self._job) if self._is_unsure else []
        unnoted = [job for job in waiting if not self._run.has_job(job)]
        # The user may have queued other work to follow this job, which lacks the run's label.
        return [job for job in unnoted if self._scheduler.job_label(self._env, job) == self._run.id]

    def _queue_successor(self) -> None:
        with self._submit_lock:
            if self._successor or self._run.end_event:
                return
            queued = self._unnoted_successors()
            self._successor = queued[0] if queued else self._submit()
            self._run.add_event(queued=self._successor, after=self._job)
        if self._run.end_event:  # It was cancelled meanwhile.
            self._drop(self._successor)

    def _submit(self) -> str:
        run, scheduler, env = self._run, self._scheduler, self._env
        options = scheduler.parse_options(" ".join(run.facts.get("options", ())))
        options |= scheduler.dependency_options(self._job, "afterany")
        options |= scheduler.job_label_option(run.id, options)
        job_env, variables = run.job_environment(env), run.exported_secrets(env)
        try:
            return scheduler.submit(run.script, options, job_env, variables, env).number
        except SchedulerUnavailable as error:
            if error.is_transient and not self._is_unsure:
                self._is_unsure = True
                run.add_event(unsure=self._job)
            raise

    def _keep_trying(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while not self._successor and not self._is_ending.wait(pause):
            with contextlib.suppress(EzpzError):
                self._queue_successor()
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        if self._successor:
            self._run.add_event(problem="")
            print_log_line(f"The next job is queued as {self._successor}.")

    def _drop(self, job: str | None) -> None:
        if not job or job in self._run.event_values("dropped"):
            return
        try:
            retry_while_unavailable(lambda: self._scheduler.cancel(self._env, [job]), self._env)
            with contextlib.suppress(OSError):
                self._run.add_event(dropped=job)
        except SchedulerUnavailable as error:  # If it starts, it finds the run over, and ends.
            print_log_line(f"The next job, {job}, could not be cancelled: {error.cause}.", "W")

    def _drop_duplicates(self) -> None:
        with contextlib.suppress(SchedulerUnavailable):
            for job in self._unnoted_successors():
                self._drop(job)

    def end_run(self, state: str, why: str) -> None:
        """End the whole multi-job run in this state, and cancel its queued next job."""
        self._is_ending.set()
        with self._submit_lock, contextlib.suppress(OSError):  # A last try may be under way.
            if not self._run.end_event:
                self._run.add_event(ended=state, why=why)
        self._drop(self._successor)
        self._drop_duplicates()

    def ensure_next_job(self) -> None:
        """Make sure that a job follows this one, or else end the run with the reason."""
        self._is_ending.set()
        with contextlib.suppress(SchedulerUnavailable):
            if self._scheduler.is_being_requeued(self._env):
                self._drop(self._successor)
                return
        if not self._wants_successor:
            self.end_run("cut short", f"it has had its {self._run.facts['max_jobs']} jobs")
        elif self._is_successor_gone():
            self.end_run("cancelled", f"its next job, {self._successor}, was cancelled")
        else:
            self._try_a_last_time()

    def _is_successor_gone(self) -> bool:
        with contextlib.suppress(SchedulerUnavailable):
            if self._successor:
                return not self._scheduler.active_job_states(self._env, [self._successor])
        return False

    def _try_a_last_time(self) -> None:
        try:
            retry_while_unavailable(
                self._queue_successor, self._env, lambda text: print_log_line(text, "W")
            )
        except EzpzError as error:
            why = f"the next job could not be queued: {error}"
            if isinstance(error, SchedulerUnavailable) and self._is_unsure:
                self._run.add_event(problem=why)
                hint = f"If `ezpz runs` shows that the run has ended, {self._run.resume_hint}."
                print_log_line(f"The next job may not be queued, since {error.cause}. {hint}", "E")
            else:
                self.end_run("cut short", why)
        else:
            self._drop_duplicates()
