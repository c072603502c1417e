"""Runs a launch from its first line to its last: the log, the record, and the attempts between."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ezpz.common.errors import EzpzError
from ezpz.common.output import print_log_line
from ezpz.common.processes import Interrupted, unwind_on_signals
from ezpz.launch.console import LaunchLog, LogFile
from ezpz.launch.diagnosis import LaunchOutcome
from ezpz.launch.plan import LaunchPlan
from ezpz.launch.prepare import PreparedLaunch
from ezpz.launch.recorder import RunRecorder
from ezpz.launch.request import RunOptions
from ezpz.launch.retry import Attempts
from ezpz.launch.walltime import WalltimeWarning
from ezpz.runs.metrics import metrics_note_path
from ezpz.store import SifImage, lease_image_file


def run_job(prepared: PreparedLaunch, plan: LaunchPlan, options: RunOptions) -> int:
    """Return the exit status."""
    return run_planned_launch(prepared, plan, options, {}).status


def run_planned_launch(
    prepared: PreparedLaunch, plan: LaunchPlan, options: RunOptions, as_submitted: Mapping[str, Any]
) -> LaunchOutcome:
    """`as_submitted` replaces parts of the record."""
    options = options._replace(metrics_note=str(metrics_note_path(plan.run_id)))
    started = time.monotonic()
    unwind_on_signals()
    with _open_voice(options.log_dir, plan.run_id) as voice, _keeping_image(prepared, options):
        warning = WalltimeWarning(options.warn_at)
        attempts = Attempts(
            prepared, options, voice, warning, lambda plan: recorder.note_fabric(plan)
        )
        known = {"output": os.path.realpath(voice.logs[0].name)} if voice.logs else {}
        recorder = RunRecorder(
            plan,
            prepared.request,
            options.record,
            lambda text: print_log_line(text, "W"),
            {**known, **as_submitted},
        )
        voice.say(_banner("started"))
        for note in plan.notes:
            voice.say(note, "W")
        if plan.auto_bind_message:
            voice.say(plan.auto_bind_message)
        try:
            with warning:
                outcome = attempts.run(plan)
        except Interrupted as interrupted:
            number = interrupted.number
            outcome = LaunchOutcome(
                128 + number, f"ended by {signal.Signals(number).name}", signal=number
            )
            if warning.is_due():
                outcome = outcome._replace(notice=attempts.notice)
        except EzpzError as error:
            voice.log(f"error: {error}")
            recorder.finish(error.exit_status, str(error), attempts.tried)
            raise
        if outcome.failure and outcome.rank_error and prepared.image:
            from ezpz.launch.binds import missing_bind_hint

            advice = missing_bind_hint(
                outcome.failure, prepared.request, prepared.image, prepared.here
            )
            outcome = outcome._replace(failure=outcome.failure + advice)
        number = outcome.signal or outcome.notice
        cut_short_by = signal.Signals(number).name if number else None
        recorder.finish(outcome.status, outcome.failure, attempts.tried, cut_short_by)
        if recorder.path:
            voice.say(f"Run record: {recorder.path}")
        voice.say(_banner("stop"))
        voice.say(f"Execution finished with {outcome.status}.")
        voice.say(f"Executing finished in {time.monotonic() - started:.2f} seconds.")
        if outcome.notice and not outcome.signal and warning.is_due():
            voice.say("The run ended after the warning, so it is recorded as cut short.")
        elif cut_short_by:
            voice.say(f"The run ended after {cut_short_by}, so it is recorded as cut short.")
        if outcome.failure:
            voice.say(outcome.failure, "E")
    return outcome


def _keeping_image(
    prepared: PreparedLaunch, options: RunOptions
) -> contextlib.AbstractContextManager[None]:
    image, may_retry = prepared.image, options.retries or options.auto_retry
    if may_retry and isinstance(image, SifImage) and image.is_stored:
        return lease_image_file(image.path)
    return contextlib.nullcontext()


def _banner(event: str) -> str:
    return f"----[🍋 ezpz.launch][{event}][{time.strftime('%Y-%m-%d-%H%M%S')}]----"


@contextlib.contextmanager
def _open_voice(log_dir: Path | None, run_id: str) -> Iterator[LaunchLog]:
    if log_dir is None:
        yield LaunchLog()
        return
    try:
        log_dir.mkdir(parents=True, exist_ok=True)
        path = log_dir / f"ezpz-{time.strftime('%Y-%m-%d-%H%M%S')}-{run_id}.log"
        log = LogFile(path.open("ab", buffering=0), lambda text: print_log_line(text, "W"))
    except OSError as error:
        raise EzpzError(
            f"cannot write to --log-dir {log_dir}: {error.strerror}; choose another"
        ) from None
    with log:
        yield LaunchLog([log])
