"""Runs a failed launch again: on the same nodes (`--retries`), or with spares (`--auto-retry`).

`diagnosis.py` decides which nodes are bad, and when `--auto-retry` gives up.
"""

import contextlib
import os
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from ezpz.cluster.schedulers import active_scheduler, short_job_id
from ezpz.common.environment import read_positive_number
from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write
from ezpz.common.processes import Interrupted
from ezpz.common.text import read_text
from ezpz.launch.console import LaunchLog, LogFile
from ezpz.launch.diagnosis import (
    FailoverDecision,
    FailoverPolicy,
    LaunchOutcome,
    NodesFailed,
    RetryBackoff,
)
from ezpz.launch.kept_nodes import KeptNodes
from ezpz.launch.prepare import PreparedLaunch
from ezpz.launch.request import RunOptions
from ezpz.store import Store

_NO_SUCH_PROGRAM = 127


class LaunchRetrier:
    """Repeats the attempts of a launch until one succeeds, or trying again cannot help.

    `run_once` takes the attempt's number, its log, its hosts if they may change, and the
    spares. `due_notice` returns the walltime warning's signal once that is due, and otherwise 0.
    """

    def __init__(
        self,
        run_once: Callable[[int, LaunchLog, Sequence[str], Sequence[str]], LaunchOutcome],
        due_notice: Callable[[], int],
        kept: KeptNodes,
        prepared: PreparedLaunch,
        options: RunOptions,
        log: LaunchLog,
    ) -> None:
        self._run_once, self._due_notice, self._kept = run_once, due_notice, kept
        self._options, self._log, self._env = options, log, prepared.context.env
        self._nodes, allocation = len(prepared.layout.hosts), prepared.context.allocation
        self._backoff = RetryBackoff(read_positive_number(self._env, "EZPZ_RETRY_DELAY", 0))
        self._stdin_position = self._policy = None
        with contextlib.suppress(OSError):  # A pipe or a terminal cannot be read again.
            self._stdin_position = os.lseek(0, 0, os.SEEK_CUR)
        if options.auto_retry and allocation.is_standalone_machine:
            log.say("--auto-retry needs a job or a hostfile with spare nodes; running once", "W")
        elif options.auto_retry:
            limits = (options.spare_nodes, options.max_failover_retries)
            self._policy = FailoverPolicy(allocation.hosts, self._nodes, *limits)

    def run(self) -> LaunchOutcome:
        """Run the attempts, and return the outcome of the last."""
        return self._run_with_spares(self._policy) if self._policy else self._run_on_same_nodes()

    def _run_on_same_nodes(self) -> LaunchOutcome:
        retries, attempt = self._options.retries, 0
        while True:
            try:
                self._rewind_stdin()
                outcome = self._run_once(attempt, self._log, (), ())
            except NodesFailed as error:
                # Where no node can start, as with a misspelt command, trying again cannot help.
                if attempt == retries or len(error.hosts) == self._nodes:
                    raise
                outcome = LaunchOutcome(error.exit_status, str(error), "start")
            is_final = not outcome.status or outcome.signal or outcome.cause in ("output", "worlds")
            if is_final or outcome.ended_after_warning or attempt == retries:
                return outcome
            if notice := self._due_notice():  # The retry is left to the next job.
                return outcome._replace(notice=outcome.notice or notice)
            attempt += 1
            self._log.say(f"Attempt {attempt} of {retries + 1} failed: {outcome.failure}", "E")
            if number := self._pause(outcome, self._log.say):
                return outcome._replace(status=128 + number, signal=number)

    def _run_with_spares(self, policy: FailoverPolicy) -> LaunchOutcome:
        files = FailoverLogDir(self._options.log_dir, lambda text: self._say(text, "W"), self._env)
        while True:
            outcome, decision = self._try_active_hosts(policy, files)
            files.write_bad_nodes(policy.bad_nodes)
            if decision.error:
                self._say(decision.error, "E")
            if decision.note:
                self._say(decision.note)
            reason, notice = decision.stop_reason, self._due_notice()
            if not reason and notice:
                reason, outcome = "walltime", outcome._replace(notice=outcome.notice or notice)
            number = 0 if reason or outcome.cause == "start" else self._pause(outcome, self._say)
            if number:
                outcome = outcome._replace(signal=number)
                reason = outcome.stop_reason_for_signal
            if reason:
                self._say(f"FAILOVER STOP: {reason}")
                is_interrupted = reason == "interrupted" and outcome.status
                return outcome._replace(status=128 + signal.SIGINT) if is_interrupted else outcome

    def _try_active_hosts(
        self, policy: FailoverPolicy, files: "FailoverLogDir"
    ) -> tuple[LaunchOutcome, FailoverDecision]:
        hosts = policy.active_hosts
        files.write_active_hostfile(hosts)
        self._rewind_stdin()
        with LogFile(files.open_log(policy.attempt)) as file:
            log = LaunchLog([*self._log.files, file])
            try:
                outcome = self._run_once(policy.attempt, log, hosts, policy.spares)
            except NodesFailed as error:
                if len(error.hosts) == len(hosts) > 1 or error.exit_status == _NO_SUCH_PROGRAM:
                    raise
                outcome = LaunchOutcome(error.exit_status, str(error), "start")
                return outcome, policy.replace_nodes(error.hosts)._replace(error=str(error))
        return outcome, policy.after_attempt(outcome)

    def _rewind_stdin(self) -> None:
        if self._stdin_position is not None:
            os.lseek(0, self._stdin_position, os.SEEK_SET)

    def _say(self, text: str, level: str = "I") -> None:
        self._log.say(f"[auto-retry] {text}", level)

    def _pause(self, outcome: LaunchOutcome, say: Callable[[str], None]) -> int:
        """Wait before the next attempt. Return the signal that cut the wait short, or 0."""
        seconds = self._backoff.seconds_after(outcome)
        if self._backoff.is_failing_repeatedly:
            self._kept.distrust_agents()
        try:
            say(f"Trying again in {seconds:g} s." if seconds else "Trying again.")
            self._kept.wait(seconds)
        except Interrupted as interrupted:
            return interrupted.number
        return 0


class FailoverLogDir:
    """The folder `logs/failover-JOB`, where a job's `--auto-retry` launches keep logs and hosts."""

    def __init__(
        self, log_dir: Path | None, warn: Callable[[str], None], env: Mapping[str, str]
    ) -> None:
        scheduler, refusal = active_scheduler(env), None
        job_id = (scheduler and scheduler.job_id(env)) or str(os.getpid())
        name = "failover-" + re.sub(r"[^\w\[\]-]", "_", short_job_id(job_id))
        for parent in (Path("logs"), log_dir or Store().home / f"logs-{os.getuid()}"):
            self._folder = parent / name
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                open(self._folder / "bad_nodes.txt", "ab", opener=_open_without_symlink).close()
                break
            except OSError as error:
                refusal = f"cannot write to {parent}: {error.strerror}"
        else:
            raise EzpzError(f"--auto-retry {refusal}; give --log-dir a folder for its files")
        if refusal:
            warn(f"{refusal}, so its files go to {self._folder}")
        self._earlier_logs = len(list(self._folder.glob("attempt-*.log")))
        self._earlier_bad = read_text(self._folder / "bad_nodes.txt").split()

    def open_log(self, attempt: int) -> BinaryIO:
        """Open `attempt-N.log`, for the output of the attempt with this index."""
        name = f"attempt-{self._earlier_logs + attempt + 1}.log"
        return open(self._folder / name, "ab", buffering=0, opener=_open_without_symlink)

    def write_active_hostfile(self, hosts: Sequence[str]) -> None:
        """Write the hosts of the current attempt to `active.hostfile`."""
        self._write("active.hostfile", hosts)

    def write_bad_nodes(self, hosts: Sequence[str]) -> None:
        """Write this launch's bad nodes to `bad_nodes.txt`, after those of earlier launches."""
        self._write("bad_nodes.txt", [*self._earlier_bad, *hosts])

    def _write(self, name: str, hosts: Sequence[str]) -> None:
        with atomic_write(self._folder / name, is_durable=False) as partial:
            partial.write_text("".join(f"{host}\n" for host in hosts))


def _open_without_symlink(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)
