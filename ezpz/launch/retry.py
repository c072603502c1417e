"""Runs a launch's attempts: one, again on the same nodes, or again with spares."""

import os
import re
import shlex
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from ezpz.cluster.schedulers import active_scheduler
from ezpz.common.environment import read_positive_number
from ezpz.common.errors import EzpzError
from ezpz.common.files import atomic_write
from ezpz.common.output import print_log_line
from ezpz.common.processes import Interrupted
from ezpz.common.text import read_text
from ezpz.launch.attempt import run_attempt
from ezpz.launch.console import LaunchLog, LogFile
from ezpz.launch.diagnosis import (
    FabricLibrariesMissing,
    FailoverDecision,
    FailoverPolicy,
    LauncherAborted,
    LaunchOutcome,
    NodesFailed,
    why_signalled,
)
from ezpz.launch.plan import LaunchPlan
from ezpz.launch.prepare import PreparedLaunch
from ezpz.launch.request import RunOptions
from ezpz.launch.walltime import WalltimeNearlyOver, WalltimeWarning
from ezpz.store import Store

# MERGED ezpz.launch.recovery.files
# What `--auto-retry` leaves on disk: its hosts, its bad nodes and each attempt's log.


class FailoverFiles:
    """An earlier launch of the same job keeps its logs and its bad nodes."""

    def __init__(self, log_dir: Path | None, warn: Callable[[str], None]) -> None:
        self._folder = _make_folder(log_dir, warn)
        self._earlier_logs = len(list(self._folder.glob("attempt-*.log")))
        self._earlier_bad = read_text(self._folder / "bad_nodes.txt").split()

    def open_log(self, attempt: int) -> BinaryIO:
        name = f"attempt-{self._earlier_logs + attempt + 1}.log"
        return open(self._folder / name, "ab", buffering=0, opener=_not_through_a_link)

    def write_active(self, hosts: Sequence[str]) -> None:
        self._write("active.hostfile", hosts)

    def write_bad(self, hosts: Sequence[str]) -> None:
        self._write("bad_nodes.txt", [*self._earlier_bad, *hosts])

    def _write(self, name: str, hosts: Sequence[str]) -> None:
        with atomic_write(self._folder / name, is_durable=False) as partial:
            partial.write_text("".join(f"{host}\n" for host in hosts))


def _not_through_a_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)


def _make_folder(log_dir: Path | None, warn: Callable[[str], None]) -> Path:
    scheduler = active_scheduler(os.environ)
    job_id = (scheduler and scheduler.job_id(os.environ)) or str(os.getpid())
    name = "failover-" + re.sub(r"[^\w\[\]-]", "_", job_id.partition(".")[0])
    refusal = None
    for parent in (Path("logs"), log_dir or Store().home / f"logs-{os.getuid()}"):
        try:
            (parent / name).mkdir(parents=True, exist_ok=True)
            open(parent / name / "bad_nodes.txt", "ab", opener=_not_through_a_link).close()
        except OSError as error:
            refusal = f"cannot write to {parent}: {error.strerror}"
        else:
            if refusal:
                warn(f"{refusal}, so its files go to {parent / name}")
            return parent / name
    raise EzpzError(f"--auto-retry {refusal}; give --log-dir a folder for its files")


# MERGED ezpz.launch.recovery.retries
# Runs a launch's attempts: one, again on the same nodes, or again with spares.

_FIRST_DELAY_SECONDS = 5
_LONGEST_DELAY_SECONDS = 60
_STARTS_OF_A_LAUNCHER = 3
_NO_SUCH_PROGRAM = 127


class Attempts:
    def __init__(
        self,
        prepared: PreparedLaunch,
        options: RunOptions,
        voice: LaunchLog,
        warning: WalltimeWarning,
        on_fabric: Callable[[LaunchPlan], None] = lambda _: None,
    ) -> None:
        """`on_fabric` hears of each plan whose fabric has been settled."""
        self._prepared, self._options, self._voice = prepared, options, voice
        self._warning, self._on_fabric = warning, on_fabric
        self.notice = options.warn_signal or signal.SIGUSR1
        """What stands for the warning in an outcome, if it has kept ranks from starting."""
        self._chooser = None
        if prepared.has_fabric_to_choose:
            from ezpz.launch.fabric_trial import FabricChooser

            self._chooser = FabricChooser(prepared, voice.say)
        self.tried: list[LaunchPlan] = []
        self._input_position = _input_position()
        self._delays = _delays(
            read_positive_number(os.environ, "EZPZ_RETRY_DELAY", _FIRST_DELAY_SECONDS)
        )
        self._failover = None
        allocation = prepared.here.allocation
        if options.auto_retry and allocation.is_standalone_machine:
            voice.say("--auto-retry needs a job or a hostfile with spare nodes; running once", "W")
        elif options.auto_retry:
            working = len(prepared.layout.hosts)
            self._failover = FailoverPolicy(
                allocation.hosts, working, options.spare_nodes, options.max_failover_retries
            )

    def run(self, plan: LaunchPlan) -> LaunchOutcome:
        return self._with_spares(self._failover) if self._failover else self._on_same_nodes(plan)

    def _once(self, plan: LaunchPlan, attempt: int, voice: LaunchLog) -> LaunchOutcome:
        self._voice.say(f"{plan.summary}: {shlex.join(plan.shown(plan.command))}")
        self._voice.say(f"Launcher: {shlex.join(plan.shown(plan.argv))}", "D")
        if container := plan.container:
            self._voice.say(f"Container: {shlex.join([*container.argv, container.name])}", "D")
        if self.tried and self._input_position is not None:
            os.lseek(0, self._input_position, os.SEEK_SET)
        self.tried.append(plan)
        hosts, starts = plan.layout.hosts, 0
        never_came = set(hosts)
        is_settled = not self._chooser
        while True:
            try:
                self._warning.require_time()
                if self._chooser and not is_settled:
                    self._prepared = self._prepared.with_fabric_choice(self._chooser.choose(plan))
                    plan, is_settled = self._prepared.plan(hosts, attempt, plan.run_id), True
                    self._on_fabric(plan)
                spares = self._failover.spares_left if self._failover else 0
                options = self._options._replace(spares_left=spares)
                return run_attempt(plan, options, voice, self._warning)
            except WalltimeNearlyOver:
                self._voice.say("The warning has come, so the ranks are not started.", "W")
                return LaunchOutcome(128 + self.notice, notice=self.notice)
            except FabricLibrariesMissing as error:
                if not self._chooser or (self._failover and len(error.hosts) < len(hosts)):
                    raise
                self._chooser.rule_out(plan.fabric.recipe, str(error))
                is_settled = False
            except LauncherAborted as error:
                # An abort cuts off whoever is late. Only one that never comes can be its cause.
                never_came &= set(error.hosts)
                starts += 1
                if starts == _STARTS_OF_A_LAUNCHER:
                    suspects = [host for host in hosts if host in never_came]
                    raise NodesFailed(str(error), suspects or hosts) from None
                self._voice.say(f"{plan.launcher.name} gave up early. Starting it again.", "W")
            plan = self._prepared.plan(hosts, attempt)

    def _on_same_nodes(self, plan: LaunchPlan) -> LaunchOutcome:
        retries, attempt = self._options.retries, 0
        while True:
            try:
                outcome = self._once(plan, attempt, self._voice)
            except NodesFailed as error:
                # Where no node can start, as with a misspelt command, trying again cannot help.
                if attempt == retries or len(error.hosts) == len(plan.layout.hosts):
                    raise
                outcome = LaunchOutcome(error.exit_status, str(error), "start")
            is_final = not outcome.status or outcome.signal or outcome.cause == "output"
            if is_final or outcome.ended_after_notice or attempt == retries:
                return outcome
            if self._warning.is_due():
                return self._put_off(outcome)
            attempt += 1
            self._voice.say(f"Attempt {attempt} of {retries + 1} failed: {outcome.failure}", "E")
            if number := self._pause(""):
                return outcome._replace(status=128 + number, signal=number)
            plan = self._prepared.plan(attempt=attempt)

    def _with_spares(self, failover: FailoverPolicy) -> LaunchOutcome:
        files = FailoverFiles(self._options.log_dir, lambda text: self._announce(text, "W"))
        while True:
            outcome, decision = self._once_with_spares(failover, files)
            files.write_bad(failover.bad_nodes)
            for text, level in decision.lines:
                self._announce(text, level)
            why = decision.stop_reason
            if not why and self._warning.is_due():
                why, outcome = "walltime", self._put_off(outcome)
            if not why and outcome.cause != "start" and (number := self._pause("[auto-retry] ")):
                why, outcome = why_signalled(number), outcome._replace(signal=number)
            if why:
                self._announce(f"FAILOVER STOP: {why}")
                is_interrupted = why == "interrupted" and outcome.status
                return outcome._replace(status=130) if is_interrupted else outcome

    def _once_with_spares(
        self, failover: FailoverPolicy, files: FailoverFiles
    ) -> tuple[LaunchOutcome, FailoverDecision]:
        active, attempt = failover.active, failover.attempt
        files.write_active(active)
        with LogFile(files.open_log(attempt), lambda text: print_log_line(text, "W")) as log:
            voice = LaunchLog([*self._voice.logs, log])
            try:
                outcome = self._once(self._prepared.plan(active, attempt), attempt, voice)
            except NodesFailed as error:
                if len(error.hosts) == len(active) > 1 or error.exit_status == _NO_SUCH_PROGRAM:
                    raise
                self._announce(str(error), "E")
                outcome = LaunchOutcome(error.exit_status, str(error), "start")
                return outcome, failover.after_failed_start(error.hosts)
        return outcome, failover.after_attempt(outcome)

    def _put_off(self, outcome: LaunchOutcome) -> LaunchOutcome:
        """Return a failure whose retry the warning has prevented. A later job may make it."""
        return outcome._replace(notice=outcome.notice or self.notice)

    def _announce(self, text: str, level: str = "I") -> None:
        self._voice.say(f"[auto-retry] {text}", level)

    def _pause(self, prefix: str) -> int:
        """Return the signal that cut it short, or 0."""
        seconds = next(self._delays)
        try:
            self._voice.say(f"{prefix}Trying again in {seconds:g} s.")
            time.sleep(seconds)
        except Interrupted as interrupted:
            return interrupted.number
        return 0


def _delays(delay: float) -> Iterator[float]:
    while True:
        yield delay
        delay = max(delay, min(2 * delay, _LONGEST_DELAY_SECONDS))


def _input_position() -> int | None:
    try:
        return os.lseek(0, 0, os.SEEK_CUR)
    except OSError:  # A pipe or a terminal.
        return None
