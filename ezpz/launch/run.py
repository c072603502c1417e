"""Drives a launch from its request to its exit status: the log, the record, and the attempts."""

import contextlib
import os
import shlex
import signal
import time
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from ezpz.common.errors import EzpzError
from ezpz.common.output import print_log_line
from ezpz.common.processes import Interrupted, raise_on_termination_signals
from ezpz.launch import diagnosis
from ezpz.launch.attempt import LaunchAttempt
from ezpz.launch.console import LaunchLog, LogFile
from ezpz.launch.diagnosis import LaunchOutcome, NodesFailed
from ezpz.launch.live import LiveStatus
from ezpz.launch.plan import LaunchPlan
from ezpz.launch.prepare import PreparedLaunch, prepare_launch
from ezpz.launch.recorder import RunRecorder
from ezpz.launch.request import LaunchRequest, RunOptions
from ezpz.launch.walltime import WalltimeNearlyOver, WalltimeWarning, find_job_end_time
from ezpz.runs.metrics import metrics_file_list_path
from ezpz.store import SifImage, lease_image_file

_MAX_LAUNCHER_STARTS = 3


class SubmittedJobHooks(Protocol):
    """What a launch needs from the `ezpz submit` job that it runs in."""

    @property
    def git_state(self) -> Mapping[str, Any]:
        """The parts of the run record that describe the submitted code."""

    def apply_code_snapshot(self, prepared: PreparedLaunch) -> PreparedLaunch:
        """Return the launch, changed so that its ranks read the submitted files."""


def run_launch(
    request: LaunchRequest,
    options: RunOptions,
    env: MutableMapping[str, str],
    job: SubmittedJobHooks | None = None,
) -> LaunchOutcome:
    """Prepare, plan and run a launch. `env` is the process's own, which the launcher inherits."""
    began = time.time()
    prepared = prepare_launch(request, env)
    if options.warn_before:
        warn_at = find_job_end_time(env, print_log_line) - options.warn_before
        if warn_at <= time.time():
            left = f"{options.warn_before:g} s"
            print_log_line(f"The job has less than {left} left, so nothing is started.", "W")
            return LaunchOutcome(128 + signal.SIGUSR1, notice=signal.SIGUSR1)
        options = options._replace(warn_at=warn_at)
    with contextlib.ExitStack() as stack:
        if options.claim or len(prepared.layout.hosts) < len(prepared.context.allocation.hosts):
            from ezpz.launch.claims import claim_resources, warn_if_launches_share_node

            if options.claim:
                prepared = claim_resources(prepared, stack, env)
            else:
                warn_if_launches_share_node(prepared, stack)
        if job:
            prepared = job.apply_code_snapshot(prepared)
        overrides = job.git_state if job else {}
        return run_planned_launch(prepared, prepared.plan(), options, overrides, began)


def run_planned_launch(
    prepared: PreparedLaunch,
    plan: LaunchPlan,
    options: RunOptions,
    overrides: Mapping[str, Any],
    began: float = 0,
) -> LaunchOutcome:
    """Run a planned launch with retries, and save the run's record, with `overrides` in it."""
    metrics_note = str(metrics_file_list_path(plan.run_id))
    options = options._replace(launch_id=plan.run_id, metrics_note=metrics_note)
    started, image, log = time.monotonic(), prepared.image, LaunchLog()
    raise_on_termination_signals()
    with contextlib.ExitStack() as stack:
        if options.log_dir:
            log = LaunchLog([stack.enter_context(_open_log(options.log_dir, plan.run_id))])
        if options.may_retry and isinstance(image, SifImage) and image.is_stored:
            stack.enter_context(lease_image_file(image.path))  # A retry may copy it again.
        status = LiveStatus(plan.run_id, began or time.time())
        attempts = _Attempts(prepared, plan, options, log, status)
        known = {"output": os.path.realpath(log.files[0].name)} if log.files else {}
        recorder = RunRecorder(prepared, plan, options.record, {**known, **overrides})
        log.say(_banner("started"))
        log.print_plan_warnings(plan)
        try:
            outcome = attempts.run(recorder)
        except EzpzError as error:
            log.write_to_files(f"error: {error}")
            recorder.finish(
                LaunchOutcome(error.exit_status, str(error)), attempts.tried, status.attempts
            )
            raise
        if outcome.failure and outcome.rank_error and image:
            from ezpz.launch.binds import missing_bind_hint

            hint = missing_bind_hint(outcome.failure, prepared.request, image, prepared.context)
            outcome = outcome._replace(failure=outcome.failure + hint)
        recorder.finish(outcome, attempts.tried, status.attempts)
        if recorder.path:
            log.say(f"Run record: {recorder.path}")
        log.say(_banner("stop"))
        log.say(f"Execution finished with {outcome.status}.")
        log.say(f"Executing finished in {time.monotonic() - started:.2f} seconds.")
        if outcome.is_cut_short:
            is_warned = not outcome.signal and attempts.due_notice()
            after = "the warning" if is_warned else outcome.cut_short_by
            log.say(f"The run ended after {after}, so it is recorded as cut short.")
        if outcome.failure:
            log.say(outcome.failure, "E")
    return outcome


class _Attempts:
    """Runs the attempts of one launch, and chooses the fabric before the first."""

    def __init__(
        self,
        prepared: PreparedLaunch,
        plan: LaunchPlan,
        options: RunOptions,
        log: LaunchLog,
        status: LiveStatus,
    ) -> None:
        self._prepared, self._first_plan, self._options, self._log = prepared, plan, options, log
        self.tried: list[LaunchPlan] = []
        self._status, self._outcomes = status, list[LaunchOutcome]()
        self._warning = self._chooser = self._retrier = self._kept = None
        if options.warn_at:
            self._warning = WalltimeWarning(options.warn_at, prepared.context.env)
        if prepared.has_fabric_to_choose:
            from ezpz.launch.fabric_trial import FabricChooser

            self._chooser = FabricChooser(prepared, log.say)
        if options.may_retry:
            from ezpz.launch.kept_nodes import KeptNodes
            from ezpz.launch.retry import LaunchRetrier

            kept = self._kept = KeptNodes(options.launch_id, log)
            once, notice = self._run_once, self.due_notice
            self._retrier = LaunchRetrier(once, notice, kept, prepared, options, log)

    def due_notice(self) -> int:
        """Return the walltime warning's signal if its time has come, and otherwise 0."""
        is_due = self._warning and self._warning.is_due()
        return (self._options.warn_signal or signal.SIGUSR1) if is_due else 0

    def run(self, recorder: RunRecorder) -> LaunchOutcome:
        """Return the last attempt's outcome. `recorder` is told of each choice of a fabric."""
        self._recorder = recorder
        try:
            with self._warning or contextlib.nullcontext(), self._kept or contextlib.nullcontext():
                last = (
                    self._retrier.run() if self._retrier else self._run_once(0, self._log, (), ())
                )
            if self._kept:
                last = last._replace(signal=last.signal or self._kept.late_signal)
        except Interrupted as interrupted:
            number = interrupted.number
            failure = f"ended by {signal.Signals(number).name}"
            last = LaunchOutcome(128 + number, failure, signal=number, notice=self.due_notice())
        finally:
            self._status.close()
        totals = [one.total_steps for one in self._outcomes if one.total_steps is not None]
        return last._replace(
            steps=sum(one.steps for one in self._outcomes),
            total_steps=max(totals, default=None),
            stalled_seconds=sum(one.stalled_seconds for one in self._outcomes),
        )

    def _run_once(
        self, attempt: int, log: LaunchLog, hosts: Sequence[str], spares: Sequence[str]
    ) -> LaunchOutcome:
        """Run and time one attempt. Only `--auto-retry` gives `hosts`."""
        self._status.begin_attempt()
        has_failed = True
        try:
            outcome = self._start_and_run(attempt, log, hosts, spares)
            has_failed = bool(outcome.status) and not outcome.is_cut_short
        finally:
            self._status.end_attempt(has_failed)
        self._outcomes.append(outcome)
        if outcome.cause == "hung":
            options, steps = self._options, outcome.steps
            earlier = options.hangs_in_a_row if steps <= options.steps_to_last_hang else 0
            self._options = options._replace(hangs_in_a_row=earlier + 1, steps_to_last_hang=steps)
        return outcome

    def _start_and_run(
        self, attempt: int, log: LaunchLog, hosts: Sequence[str], spares: Sequence[str]
    ) -> LaunchOutcome:
        """A failed start may be repeated within one attempt."""
        plan = self._prepared.plan(hosts, attempt) if hosts or attempt else self._first_plan
        self._log.say(f"{plan.summary}: {shlex.join(plan.redact_words(plan.command))}")
        self._log.say(f"Launcher: {shlex.join(plan.redact_words(plan.argv))}", "D")
        if container := plan.container:
            self._log.say(f"Container: {shlex.join([*container.argv, container.name])}", "D")
        self.tried.append(plan)
        options = self._options._replace(spares=spares)
        may_replace_nodes, hosts = bool(hosts), plan.layout.hosts
        starts, never_came, needs_fabric = 0, set(hosts), not self._prepared.context.choice
        while True:
            try:
                if self._warning:
                    self._warning.raise_if_too_late()
                if self._chooser and needs_fabric:
                    self._prepared = self._prepared.with_fabric_choice(self._chooser.choose(plan))
                    plan, needs_fabric = self._prepared.plan(hosts, attempt, plan.run_id), False
                    self._recorder.record_chosen_fabric(plan)
                return LaunchAttempt(
                    plan, options, log, self._warning, self._status, self._kept
                ).run()
            except WalltimeNearlyOver:
                self._log.say("The warning has come, so the ranks are not started.", "W")
                notice = options.warn_signal or signal.SIGUSR1
                return LaunchOutcome(128 + notice, notice=notice)
            except diagnosis.FabricLibrariesMissing as error:
                if not self._chooser or (may_replace_nodes and len(error.hosts) < len(hosts)):
                    raise
                self._chooser.rule_out_recipe(plan.fabric.recipe, str(error))
                needs_fabric = True
            except diagnosis.LauncherAborted as error:
                # An abort cuts off whoever is late. Only a node that never comes can be its cause.
                never_came &= set(error.hosts)
                starts += 1
                if starts == _MAX_LAUNCHER_STARTS:
                    suspects = [host for host in hosts if host in never_came]
                    raise NodesFailed(str(error), suspects or hosts) from None
                self._log.say(f"{plan.launcher.name} gave up early. Starting it again.", "W")
            plan = self._prepared.plan(hosts, attempt)


def _banner(event: str) -> str:
    return f"----[🍋 ezpz.launch][{event}][{time.strftime('%Y-%m-%d-%H%M%S')}]----"


def _open_log(log_dir: Path, run_id: str) -> LogFile:
    try:
        log_dir.mkdir(parents=True, exist_ok=True)
        path = log_dir / f"ezpz-{time.strftime('%Y-%m-%d-%H%M%S')}-{run_id}.log"
        return LogFile(path.open("ab", buffering=0))
    except OSError as error:
        cause = f"cannot write to --log-dir {log_dir}: {error.strerror}"
        raise EzpzError(f"{cause}; choose another") from None
