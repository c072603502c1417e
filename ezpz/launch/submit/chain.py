"""One job of a run that may take several: it queues its successor, and cancels it if need be."""

import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ezpz.cluster.schedulers import active_scheduler
from ezpz.errors import EzpzError
from ezpz.launch import wall_time
from ezpz.launch.planning.request import Request
from ezpz.launch.running.verdict import Outcome
from ezpz.launch.submit import batch, queueing, snapshot
from ezpz.launch.submit.submitted import Submitted

# What another job may well get past.
_NOT_THE_PROGRAMS_FAULT = ("lost", "hung", "launcher", "start")


def why_it_ends(outcome: Outcome) -> str | None:
    """Return the run's last state, or None if it should go on in another job."""
    if outcome.signal == signal.SIGINT:
        return "cancelled"
    if outcome.is_cut_short or outcome.cause in _NOT_THE_PROGRAMS_FAULT:
        return None
    return "failed" if outcome.status else "finished"


class Link:
    def __init__(self, folder: Path, say: Callable[[str, str], None]) -> None:
        self._run, self._say = Submitted.open(folder), say
        self._facts, self._scheduler = self._run.facts, self._run.facts["scheduler"]
        scheduler = active_scheduler(os.environ)
        if not (job := scheduler and scheduler.job_id(os.environ)):
            raise EzpzError("this line is for the jobs of a submitted run; use `ezpz submit`")
        self._job = job
        self._successor: str | None = None
        # PBS gives a job a bare PATH, and a login shell may too.
        os.environ["PATH"] = f"{os.environ.get('PATH', '')}:{self._facts['scheduler_programs']}"

    def begin(self) -> bool:
        """Return whether this job has anything to do."""
        run, most = self._run, self._facts["max_jobs"]
        for event in run.events("after"):
            if event["after"] == self._job:  # From before this job was requeued.
                self._drop(event["queued"])
        number = len(run.events("started")) + 1
        if not run.end and number > most:
            run.note(ended="cut short", why=f"it has had its {most} jobs")
        if end := run.end:
            self._say(f"The run {self._facts['id']} is over ({end['ended']}).", "I")
            return False
        run.note(started=self._job)
        place = f"Job {number} of at most {most} of the run {self._facts['id']}"
        if number == most:
            self._say(f"{place}, so it is the last.", "I")
        elif self._queue_successor():
            self._say(f"{place}; the next is queued as {self._successor}.", "I")
        if run.end:  # It was cancelled meanwhile.
            self._drop(self._successor)
        return not run.end

    def _queue_successor(self) -> bool:
        names, encoded = self._facts["variables"], self._facts["encoded"]
        variables = {name: os.environ.get(name, "") for name in names}
        variables |= queueing.in_base64({name: variables[name] for name in encoded})
        options = batch.waiting_for(self._scheduler, self._job, "afterany")
        try:
            self._successor = queueing.submit(self._scheduler, self._run.script, options, variables)
        except EzpzError as error:
            problem = f"This node cannot submit, so the run ends with this job: {error}"
            self._run.note(problem=problem)
            self._say(problem, "E")
            return False
        self._run.note(queued=self._successor, after=self._job)
        return True

    def _drop(self, job: str | None) -> None:
        if job and job not in (event["dropped"] for event in self._run.events("dropped")):
            queueing.cancel(self._scheduler, job)
            self._run.note(dropped=job)

    def as_submitted(self, request: Request) -> tuple[Request, dict[str, Any]]:
        """Return the launch, and what its record says in place of the live code."""
        root, copy = Path(self._facts["root"]), Path(self._facts["snapshot"])
        request, warning = snapshot.as_submitted(request, root, copy)
        if warning:
            self._say(warning, "W")
        return request, {name: self._facts[name] for name in ("command", "code")}

    def end(self, outcome: Outcome) -> None:
        state = why_it_ends(outcome)
        if not state and self._was_requeued():
            self._drop(self._successor)
            return
        if not state and self._successor:
            return
        self._run.note(ended=state or "cut short", why=outcome.failure or "")
        self._drop(self._successor)

    def _was_requeued(self) -> bool:
        if self._scheduler != "slurm":
            return False
        restarts = os.environ.get("SLURM_RESTART_COUNT", "0")
        answer = wall_time.ask("scontrol", "show", "job", self._job)
        return " Restarts=" in answer and f" Restarts={restarts} " not in answer
