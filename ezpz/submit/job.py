"""One job of a submitted run, from inside: it runs what was submitted, and notes how it ended."""

import contextlib
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ezpz.cluster.schedulers import active_scheduler
from ezpz.cluster.schedulers.base import Scheduler, SchedulerUnavailable
from ezpz.common import processes
from ezpz.common.environment import NOTES_VARIABLE
from ezpz.common.errors import EzpzError
from ezpz.common.processes import (
    RUN_MARKER_VARIABLE,
    Interrupted,
    start_daemon_thread,
    unwind_on_signals,
)
from ezpz.common.secrets import redact_command
from ezpz.launch.diagnosis import LaunchOutcome, NodesFailed
from ezpz.launch.prepare import PreparedLaunch
from ezpz.node import hook
from ezpz.node.container import CommandNotFound
from ezpz.runs import listing
from ezpz.runs.submitted import SubmittedRun
from ezpz.store import RUN_FOLDER_VARIABLE, encode_run_folder, submitted_run_folder
from ezpz.submit import job_setup, snapshot
from ezpz.submit.chain import ChainHistory, ChainJob, chain_ending, failure_signature
from ezpz.submit.job_snapshot import JobSnapshot

Say = Callable[[str, str], None]

_NO_SUCH_PROGRAM = 127
# For a program that logs no steps with History, this much time counts as progress.
_PROGRESS_SECONDS = 600


class SubmittedJob:
    """The present job. `is_main` is for the line that ezpz wrote, not one in a user's script."""

    def __init__(self, run: SubmittedRun, scheduler: Scheduler, is_main: bool, say: Say) -> None:
        self._run, self._scheduler, self._is_main, self._say = run, scheduler, is_main, say
        self._job = scheduler.job_id(os.environ) or ""
        if programs := run.facts.get("scheduler_programs"):
            # PBS gives a job a bare PATH, and a login shell may too.
            os.environ["PATH"] = f"{os.environ.get('PATH', '')}:{programs}"
        self._env = dict(os.environ)
        self._chain = ChainJob(run, scheduler, self._job, say) if is_main and run.is_chain else None
        self._snapshot: JobSnapshot | None = None
        self._has_said_so = threading.Lock()
        self._ranks_started: float | None = None

    @classmethod
    def find(cls, part_of: Path | None, say: Say) -> "SubmittedJob | None":
        """Return the submitted run's job that this process is in, if it is in one."""
        scheduler = active_scheduler(os.environ)
        job = scheduler and (scheduler.array_id(os.environ) or scheduler.job_id(os.environ))
        if part_of and not (scheduler and job):
            raise EzpzError("this line is for the jobs of a submitted run; use `ezpz submit`")
        folder = part_of or submitted_run_folder()
        if not (folder and scheduler and job) or (
            RUN_MARKER_VARIABLE in os.environ and not part_of
        ):
            return None
        run = SubmittedRun.open(folder)
        # A job that a script queues itself inherits the variable.
        if not (part_of or run.has_job(job) or not run.recent("queued")):
            del os.environ[RUN_FOLDER_VARIABLE]
            return None
        os.environ[RUN_FOLDER_VARIABLE] = encode_run_folder(folder)
        with contextlib.suppress(OSError):
            if not run.recent("queued"):  # Its submission has had no answer yet, or never will.
                run.note(queued=job)
        return cls(run, scheduler, bool(part_of), say)

    def run(self, launch: Callable[[], LaunchOutcome], quiet_seconds: float = 0) -> int:
        """Call `launch` on the submitted files, and return the job's exit status.

        `quiet_seconds` is how long a hang lasts before it is ended.
        """
        unwind_on_signals()
        try:
            if not self._begin():
                return 0
            with self._submitted_files():
                outcome = launch()
        except Interrupted as interrupted:
            self._end(LaunchOutcome(128 + interrupted.number, signal=interrupted.number), 0)
            raise
        except (EzpzError, OSError) as error:
            status = error.exit_status if isinstance(error, EzpzError) else 1
            is_a_nodes_fault = isinstance(error, NodesFailed) and status != _NO_SUCH_PROGRAM
            (why,) = redact_command([str(error)], os.environ)
            is_transient = is_a_nodes_fault or isinstance(error, SchedulerUnavailable)
            self._end(LaunchOutcome(status, why, "start" if is_transient else ""), 0)
            raise
        self._end(outcome, quiet_seconds)
        return outcome.status

    def _begin(self) -> bool:
        run = self._run
        try:
            if self._chain and not self._chain.begin():
                return False
        except OSError as error:
            why = f"its store cannot be written ({error.strerror}); free some space in {run.folder}"
            if self._chain:
                self._chain.stop("failed", why)
            raise EzpzError(f"the run {run.id} cannot go on, since {why}") from None
        if not self._chain:
            with contextlib.suppress(OSError):
                if self._is_whole_run and run.end and run.end["ended"] != "cancelled":
                    run.note(resumed="by the scheduler", queued=self._job)
                run.note(started=self._job)
        if self._is_main and (
            changes := job_setup.missing_packages_warning(run.facts.get("python"))
        ):
            self._say(changes, "W")
        return True

    @contextlib.contextmanager
    def _submitted_files(self) -> Iterator[None]:
        run, facts = self._run, self._run.facts
        if "snapshot" in facts and not run.has_snapshot:  # Format 1.
            if not Path(facts["snapshot"]).is_dir():
                raise EzpzError(f"the run's code, {facts['snapshot']}, is gone; submit it again")
            snapshot.migrate(run.snapshot, facts, has_run=len(run.events("started")) > 1)
        if "code" not in facts:  # It asked for live code.
            yield
            return
        if not run.has_snapshot:
            raise EzpzError(f"the run's snapshot, {run.snapshot}, is gone; submit the run again")
        self._snapshot = JobSnapshot(run.snapshot, self._job, self._say)
        has_own_script = not self._is_main or facts.get("has_setup")
        since = processes.ancestor_start_time(self._job) if has_own_script else None
        with self._snapshot.in_use(since, is_alone=self._is_whole_run):
            yield

    @property
    def _is_whole_run(self) -> bool:
        return self._is_main and not self._run.facts.get("array")

    # For the launch.

    def adapt(self, prepared: PreparedLaunch) -> PreparedLaunch:
        """Return the launch, with what its ranks need to read the submitted files."""
        if not self._snapshot:
            return prepared
        files = self._snapshot.for_command(prepared.request.command, bool(prepared.image))
        return prepared._replace(here=prepared.here._replace(as_submitted=files))

    @property
    def record(self) -> dict[str, Any]:
        """What the launch's record says in place of the live code."""
        code = self._run.facts.get("code")
        if not (code and self._snapshot) or self._snapshot.has_run_changed_code:
            return {}
        # With no commit, the code depends on the command, which a script has only now given.
        return {"code": code} if self._is_main or code["commit"] else {}

    def on_start(self) -> None:
        """Hear that the ranks are starting."""
        self._ranks_started = self._ranks_started or time.time()
        if self._snapshot:
            self._snapshot.note_start()

    def on_end_signal(self) -> None:
        """Hear of a signal that ends the job. The job may be killed before the ranks have saved."""

        def look() -> None:
            if self._stop_if_cancelled():
                self._say_how_to_go_on(None)

        start_daemon_thread(look)

    def become(self, command: Sequence[str]) -> NoReturn:
        """Replace this process with a command that needs no launch, on the submitted files."""
        self._begin()
        with self._submitted_files():
            env = dict(os.environ)
            if self._snapshot:
                files = self._snapshot.for_command(command, in_image=False)
                entry = hook.install_hook(
                    Path(tempfile.mkdtemp(dir=self._run.snapshot / "said")), False
                )
                path = ":".join(filter(None, [entry, env.get("PYTHONPATH")]))
                command, env = files.command, {**env, **files.variables, "PYTHONPATH": path}
                env[NOTES_VARIABLE] = str(Path(entry).parent)
                self._snapshot.note_start()
                self._snapshot.outlast_exec()
            # Python ignores these, and the command would inherit that.
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            try:
                os.execvpe(command[0], list(command), env)
            except OSError as error:
                raise CommandNotFound(
                    f"cannot run {command[0]}: {error.strerror}; check its name"
                ) from None

    def end_after_set_up(self, status: int) -> None:
        """End a job whose script has exited before it came to its command."""
        if not Path(directory := self._run.facts["directory"]).is_dir():
            self._stop("failed", f"its folder, {directory}, is gone")
        elif self._begin():
            self._end(
                LaunchOutcome(status or 1, f"the job's set-up ended with {status}; see its log"), 0
            )

    # The end.

    def _stop_if_cancelled(self) -> bool:
        with contextlib.suppress(SchedulerUnavailable, OSError):
            is_task = self._run.facts.get("array")
            if not is_task and self._scheduler.was_cancelled(self._env, self._job):
                self._stop("cancelled", f"its job {self._job} was cancelled")
                return True
        return False

    def _say_how_to_go_on(self, said_already: str | None) -> None:
        if not self._has_said_so.acquire(blocking=False):
            return
        why = (self._run.end or {}).get("why")
        because = f" ({why})" if why and why != said_already else ""
        self._say(
            f"The run {self._run.id} ends with this job{because}; {self._run.how_to_go_on}.", "I"
        )

    def _stop(self, state: str, why: str) -> None:
        if self._chain:
            self._chain.stop(state, why)
        elif not self._run.end:
            self._run.note(ended=state, why=why)

    def _end(self, outcome: LaunchOutcome, quiet_seconds: float) -> None:
        run = self._run
        if outcome.status or outcome.is_cut_short:
            self._stop_if_cancelled()
        if not self._is_whole_run:
            return
        with contextlib.suppress(OSError):  # `ezpz runs` tells of a full store.
            if not self._chain:
                self._end_lone_job(outcome)
            elif run.end:
                self._chain.stop(run.end["ended"], "")
            elif ending := chain_ending(outcome, self._note_past(outcome, quiet_seconds)):
                self._chain.stop(*ending)
            else:
                self._chain.go_on()
                if outcome.status and not outcome.is_cut_short and not run.end:
                    self._say("This may be the machine's fault, so the run gets another job.", "W")
        if run.end and run.end["ended"] == "finished":
            run.discard_snapshot()
        elif run.end:
            self._say_how_to_go_on(outcome.failure)

    def _end_lone_job(self, outcome: LaunchOutcome) -> None:
        with contextlib.suppress(SchedulerUnavailable):
            if self._scheduler.was_requeued(self._env):
                return
        state = "cut short" if outcome.is_cut_short else "failed" if outcome.status else "finished"
        self._stop(state, outcome.failure or "")

    def _note_past(self, outcome: LaunchOutcome, quiet_seconds: float) -> ChainHistory:
        """Note this job's progress and failure, and return what the run has done."""
        run, earlier = self._run, self._run.events("progress")
        best = max((int(event["step"]) for event in earlier), default=-1)
        step = listing.last_step_in_job(self._scheduler.name, self._job)
        seconds = time.time() - (self._ranks_started or time.time())
        seconds -= quiet_seconds if outcome.cause == "hung" else 0
        has_run = seconds >= _PROGRESS_SECONDS or bool(outcome.is_cut_short and seconds)
        has_progressed = has_run if step is None else step > best
        if has_progressed:
            run.note(progress=self._job, step=str(-1 if step is None else step))
        before = [event["started"] for event in run.recent("started")][-2:-1]
        last = [event["how"] for event in run.recent("failed") if [event["failed"]] == before]
        if outcome.status and not outcome.is_cut_short:
            run.note(failed=self._job, how=failure_signature(outcome))
        return ChainHistory(has_progressed or bool(earlier), has_progressed, "".join(last[-1:]))
