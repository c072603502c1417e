"""Stages and runs a launch: once, or again after a failure."""

import os
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from ezpz.cluster.hostlist import brief
from ezpz.cluster.settings import read_positive
from ezpz.cluster.startup import fold_errors
from ezpz.images.store import Image
from ezpz.launch.planning.plan import Plan
from ezpz.launch.planning.prepare import Launch
from ezpz.launch.running.start import NodesFailed
from ezpz.launch.running.supervisor import Outcome, Watch, supervise

_FIRST_DELAY_SECONDS = 5
_LONGEST_DELAY_SECONDS = 60

Say = Callable[..., None]
Progress = Callable[[int, int], AbstractContextManager[Callable[[Any], None]]]
"""Given bytes and nodes, a context whose value shows a broadcast."""


def summary(plan: Plan) -> str:
    layout, site = plan.layout, plan.allocation.site
    facts = [site.name if site else None, plan.allocation.scheduler, plan.launcher.name]
    return (
        f"{layout.ranks} rank{'s' * (layout.ranks > 1)}, {layout.per_node} per node, "
        f"on {brief(layout.hosts)} ({', '.join(filter(None, facts))})"
    )


@dataclass(frozen=True)
class Runner:
    launch: Launch
    watch: Watch
    say: Say
    progress: Progress
    tried: list[Plan] = field(default_factory=list)
    input_position: int | None = field(default_factory=lambda: _input_position())

    def once(self, plan: Plan, watch: Watch | None = None) -> Outcome:
        self.say(f"{summary(plan)}: {shlex.join(plan.shown(plan.command))}")
        if self.tried and self.input_position is not None:
            os.lseek(0, self.input_position, os.SEEK_SET)
        self.tried.append(plan)
        self.stage(plan)
        return supervise(plan, watch or self.watch)

    def stage(self, plan: Plan) -> None:
        if not (container := plan.container):
            return
        from ezpz.launch.running.staging import stage
        from ezpz.yeet.broadcast import Fleet

        hosts, image = plan.layout.hosts, container.image
        with self.progress(image.size if isinstance(image, Image) else 0, len(hosts)) as show:
            fleet = Fleet(hosts, plan.launcher, self.say, show, launcher_flags=plan.launcher_flags)
            failed = stage(container, fleet, self.say)
        if failed:
            raise NodesFailed(
                f"cannot stage {image.name} on {fold_errors(hosts, failed)}", list(failed)
            )

    def with_retries(self, plan: Plan, retries: int) -> Outcome:
        for attempt, delay in enumerate(retry_delays(), start=1):
            try:
                outcome = self.once(plan)
            except NodesFailed as error:
                # Where no node can start, as with a misspelt command, trying again cannot help.
                if attempt > retries or len(error.hosts) == len(plan.layout.hosts):
                    raise
                outcome = Outcome(error.exit_status, str(error), "start")
            if not outcome.status or attempt > retries or _is_final(outcome):
                break
            self.say(f"Attempt {attempt} of {retries + 1} failed: {outcome.failure}", "E")
            if number := pause(delay, self.say):
                return replace(outcome, status=128 + number)
            plan = self.launch.plan(attempt=attempt)
        return outcome


def _is_final(outcome: Outcome) -> bool:
    return bool(outcome.signal) or outcome.cause == "output"


def retry_delays() -> Iterator[float]:
    delay = read_positive("EZPZ_RETRY_DELAY", _FIRST_DELAY_SECONDS)
    while True:
        yield delay
        delay = max(delay, min(2 * delay, _LONGEST_DELAY_SECONDS))


def pause(seconds: float, say: Say) -> int:
    """Return the signal that cut it short, or 0."""
    try:
        say(f"Trying again in {seconds:g} s.")
        time.sleep(seconds)
    except SystemExit as signalled:
        return int(str(signalled.code)) - 128
    return 0


def _input_position() -> int | None:
    try:
        return os.lseek(0, 0, os.SEEK_CUR)
    except OSError:  # A pipe or a terminal.
        return None
