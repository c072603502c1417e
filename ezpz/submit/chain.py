"""A chain: a run that may take several jobs, each of which queues its successor as it starts."""

import contextlib
import os
import re
import signal
import threading
import zlib
from collections.abc import Callable
from typing import NamedTuple

from ezpz.cluster.schedulers.base import Scheduler, SchedulerUnavailable, retry_while_unavailable
from ezpz.common.errors import EzpzError
from ezpz.common.processes import start_daemon_thread
from ezpz.launch.diagnosis import LaunchOutcome
from ezpz.node import rank_errors
from ezpz.runs.submitted import SubmittedRun, exported_variables, submitted_variables

_OF_THE_MACHINE = ("lost", "hung", "launcher", "start")
# With no progress to go by, only these errors get a second job. A wrong guess costs one job.
_OF_NETWORK_OR_DISK = re.compile(r"\b(Dist\w*Error|nccl\w+Error|OSError)\b")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5, 300


class ChainHistory(NamedTuple):
    """What a run has done, up to the end of the present job."""

    has_progressed: bool = False
    """In any job."""
    has_just_progressed: bool = False
    last_failure: str = ""
    """How the job before this one failed, if it did."""


def failure_signature(outcome: LaunchOutcome) -> str:
    """Return what two failures share if they are alike, whatever their hosts and numbers."""
    if outcome.cause in _OF_THE_MACHINE:
        return outcome.cause
    error = outcome.rank_error
    text = error.said if error else rank_errors.mask_numbers(outcome.failure or "")
    # It is stored, and a program's message may hold a secret.
    return f"{outcome.status} {zlib.crc32(text.encode(errors='replace')):x}"


def chain_ending(outcome: LaunchOutcome, past: ChainHistory) -> tuple[str, str] | None:
    """Return the run's last state with its reason, or None if it should go on in another job."""
    failure = outcome.failure or ""
    if outcome.signal == signal.SIGINT:
        return "cancelled", ""
    if outcome.is_cut_short:
        return None
    if not outcome.status:
        return "finished", ""
    is_the_machines = outcome.cause in _OF_THE_MACHINE
    # On thousands of nodes, most jobs end with the loss of one.
    is_routine = is_the_machines and past.has_just_progressed
    if failure_signature(outcome) == past.last_failure and not is_routine:
        return "failed", f"two jobs in a row failed alike: {failure}"
    is_transient = rank_errors.is_lost_peer_error(failure) or rank_errors.is_collective_timeout(
        failure
    )
    if (
        is_the_machines
        or past.has_progressed
        or is_transient
        or _OF_NETWORK_OR_DISK.search(failure)
    ):
        return None
    return "failed", failure


class ChainJob:
    """A chain as its present job sees it."""

    def __init__(
        self, run: SubmittedRun, scheduler: Scheduler, job: str, say: Callable[[str, str], None]
    ) -> None:
        self._run, self._scheduler, self._job, self._say = run, scheduler, job, say
        self._env = dict(os.environ)  # A launch loads modules into its own.
        self._successor: str | None = None
        self._wants_successor = False
        self._is_unsure = False
        """Whether a submission got no answer, and so may have queued a job."""
        self._submitting = threading.Lock()
        self._is_ending = threading.Event()

    def begin(self) -> bool:
        """Queue the successor. Return whether this job has anything to do."""
        run, most = self._run, self._run.facts["max_jobs"]
        if not self._belongs_to_the_run():
            self._say(f"Another job has taken this one's place in the run {run.id}.", "I")
            return False
        for event in run.events("after"):
            if event["after"] == self._job:  # From before this job was requeued.
                self._drop(event["queued"])
        started = [event["started"] for event in run.recent("started")]
        if not run.end and started and started[-1] != self._job:
            self._end_if_cancelled(started[-1])  # It may have had no time to find that out.
        if not run.end and len(started) >= most:
            run.note(ended="cut short", why=f"it has had its {most} jobs")
        if end := run.end:
            more = "" if end["ended"] == "finished" else f"; {run.how_to_go_on}"
            self._say(f"The run {run.id} is over ({end.get('why') or end['ended']}){more}.", "I")
            return False
        run.note(started=self._job)
        place = f"Job {len(started) + 1} of at most {most} of the run {run.id}"
        if len(started) + 1 == most:
            self._say(f"{place}, so it is the last.", "I")
            return True
        self._wants_successor = True
        try:
            self._queue_successor()
            self._say(f"{place}; the next is queued as {self._successor}.", "I")
        except EzpzError as error:
            problem = f"The next job is not queued yet, and ezpz will keep trying: {error}"
            run.note(problem=problem)
            self._say(f"{place}. {problem}", "W")
            start_daemon_thread(self._keep_trying)
        return not run.end

    def _end_if_cancelled(self, job: str) -> None:
        with contextlib.suppress(SchedulerUnavailable):
            if self._scheduler.was_cancelled(self._env, job):
                self._run.note(ended="cancelled", why=f"its job {job} was cancelled")

    def _belongs_to_the_run(self) -> bool:
        """Return whether this job is the run's next, and note it if nobody has.

        A submission that got no answer can leave a job that nobody noted, or a second one.
        """
        run, started = self._run, self._run.recent("started")
        if not started or run.has_job(self._job):
            return self._job not in run.dropped or bool(run.end)
        last = started[-1]["started"]
        others = {event["queued"] for event in run.events("after") if event["after"] == last}
        if others - run.dropped or last not in (one["unsure"] for one in run.events("unsure")):
            return last == self._job
        run.note(queued=self._job, after=last)
        return True

    def _queue_successor(self) -> None:
        with self._submitting:
            if self._successor or self._run.end:
                return
            queued = self._unnoted_successors()
            self._successor = queued[0] if queued else self._submit()
            self._run.note(queued=self._successor, after=self._job)
        if self._run.end:  # It was cancelled meanwhile.
            self._drop(self._successor)

    def _unnoted_successors(self) -> list[str]:
        waiting = self._scheduler.successors(self._env, self._job) if self._is_unsure else []
        return [job for job in waiting if not self._run.has_job(job) and self._is_ours(job)]

    def _is_ours(self, job: str) -> bool:
        """Whether a job has this run's label.

        The user may have queued other work to follow this job.
        """
        return self._scheduler.job_label(self._env, job) == self._run.id

    def _submit(self) -> str:
        run, scheduler = self._run, self._scheduler
        options = scheduler.read_options(" ".join(run.facts.get("options", ())))
        options |= scheduler.dependency_options(self._job, "afterany")
        options |= scheduler.label(run.id, options)
        env = submitted_variables(run, self._env)
        try:
            variables = exported_variables(run, self._env)
            return scheduler.submit(run.script, options, env, variables, self._env).number
        except SchedulerUnavailable as error:
            if error.is_transient and not self._is_unsure:
                self._is_unsure = True
                run.note(unsure=self._job)
            raise

    def _keep_trying(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while not self._successor and not self._is_ending.wait(pause):
            with contextlib.suppress(EzpzError):
                self._queue_successor()
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        if self._successor:
            self._run.note(problem="")
            self._say(f"The next job is queued as {self._successor}.", "I")

    def _drop(self, job: str | None) -> None:
        if not job or job in self._run.dropped:
            return
        try:
            retry_while_unavailable(lambda: self._scheduler.cancel(self._env, [job]))
            with contextlib.suppress(OSError):
                self._run.note(dropped=job)
        except SchedulerUnavailable as error:  # If it starts, it finds the run over, and ends.
            self._say(f"The next job, {job}, could not be cancelled: {error.cause}.", "W")

    def stop(self, state: str, why: str) -> None:
        """End the run, and cancel the successor."""
        self._is_ending.set()
        with self._submitting, contextlib.suppress(OSError):  # A last try may be under way.
            if not self._run.end:
                self._run.note(ended=state, why=why)
        self._drop(self._successor)
        self._drop_twins()

    def go_on(self) -> None:
        """See that a job follows this one, or else end the run with the reason."""
        self._is_ending.set()
        with contextlib.suppress(SchedulerUnavailable):
            if self._scheduler.was_requeued(self._env):
                self._drop(self._successor)
                return
        if not self._wants_successor:
            self.stop("cut short", f"it has had its {self._run.facts['max_jobs']} jobs")
        elif self._is_successor_gone():
            self.stop("cancelled", f"its next job, {self._successor}, was cancelled")
        else:
            self._try_a_last_time()

    def _is_successor_gone(self) -> bool:
        with contextlib.suppress(SchedulerUnavailable):
            if self._successor:
                return not self._scheduler.active_jobs(self._env, [self._successor])
        return False

    def _try_a_last_time(self) -> None:
        try:
            retry_while_unavailable(self._queue_successor, lambda text: self._say(text, "W"))
        except EzpzError as error:
            why = f"the next job could not be queued: {error}"
            if isinstance(error, SchedulerUnavailable) and self._is_unsure:
                self._run.note(problem=why)
                self._say(
                    f"The next job may not be queued, since {error.cause}. If `ezpz runs` shows "
                    f"that the run has ended, {self._run.how_to_go_on}.",
                    "E",
                )
            else:
                self.stop("cut short", why)
        else:
            self._drop_twins()

    def _drop_twins(self) -> None:
        with contextlib.suppress(SchedulerUnavailable):
            for twin in self._unnoted_successors():
                self._drop(twin)
