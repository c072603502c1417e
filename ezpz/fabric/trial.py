"""Runs the probe under each recipe in turn, on a job's first few nodes, within one budget."""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ezpz.common.environment import read_positive_number
from ezpz.common.processes import Interrupted
from ezpz.common.secrets import redact_command
from ezpz.engines.base import CONTAINER_START_FAILED
from ezpz.fabric.choice import TCP, FabricCandidate, FabricChoice
from ezpz.fabric.logs import ProbeRun, ProbeVerdict, judge_probe_run
from ezpz.launch.attempt import run_attempt
from ezpz.launch.console import LaunchLog
from ezpz.launch.diagnosis import FabricLibrariesMissing, LaunchOutcome, NodesFailed
from ezpz.launch.plan import LaunchPlan
from ezpz.launch.prepare import PreparedLaunch
from ezpz.launch.request import RunOptions
from ezpz.launch.resources import RankLayout
from ezpz.node.hook import NO_GPU_STATUS

MOST_NODES = 4

_BUDGET_SECONDS = 180
_STEPS_IN_BUDGET = 6
# What killing an attempt can take, beyond its deadline.
_ENDING_SHARE = 1 / 20
_LEAST_SECONDS = 1
# A module of the user's in the working directory must not stand in for one of Python's.
_PRELUDE = "import sys; sys.path[:] = filter(None, sys.path)\n"
# A rank that sees no GPU ends in the import.
_FIND_TORCH = """import importlib.util
__import__("torch") if importlib.util.find_spec("torch") else print("no-torch")"""


def trial_budget() -> float:
    return read_positive_number(os.environ, "EZPZ_FABRIC_TIMEOUT", _BUDGET_SECONDS)


def interpreter(prepared: PreparedLaunch) -> str:
    """In someone else's image, the command may name the Python that has torch."""
    program, image = prepared.request.command[0], prepared.image
    is_python = re.fullmatch(r"python[\d.]*", Path(program).name)
    return program if is_python and not (image and image.vendor) else "python3"


class FabricTrial:
    def __init__(
        self, prepared: PreparedLaunch, plan: LaunchPlan, say: Callable[[str], None]
    ) -> None:
        """`plan` is the job's."""
        self.hosts = plan.layout.hosts[:MOST_NODES]
        request, gpus = prepared.request, prepared.here.allocation.gpus.count
        self._python = interpreter(prepared)
        self._say = say
        flags = () if plan.launcher_shows_output else request.launcher_flags
        self._prepared = prepared._replace(
            request=request._replace(launcher_flags=flags),
            layout=RankLayout(prepared.layout.hosts, min(plan.layout.per_node, gpus or 1)),
            here=prepared.here._replace(nested_in_script=None, is_trial=True),
        )

    def stage_and_find_torch(self) -> bool:
        """What fails here would fail the job under any recipe, so it is raised as the job's."""
        script = 'command -v "$0" >/dev/null || { echo no-torch; exit; }; exec "$0" -c "$1"'
        command = ["/bin/sh", "-c", script, self._python, _PRELUDE + _FIND_TORCH]
        outcome, output = self._run(None, command, RunOptions(timeout=trial_budget()), self._say)
        if outcome.status == NO_GPU_STATUS:
            raise NodesFailed(str(outcome.failure), outcome.blamed or self.hosts, outcome.status)
        return "no-torch" not in output.split()

    def run(self, candidates: Sequence[FabricCandidate | None]) -> Iterator[ProbeVerdict]:
        """Yield what becomes of each, for as long as the caller asks. None is TCP."""
        budget = trial_budget()
        ends_at, step = time.monotonic() + budget * (1 - _ENDING_SHARE), budget / _STEPS_IN_BUDGET
        for number, candidate in enumerate(candidates):
            left, later = ends_at - time.monotonic(), len(candidates) - number - 1
            # A large image may be slow to import, so each gets what the later ones can spare.
            seconds = max(left / (later + 1), min(left - step * later, budget / 2))
            if seconds < _LEAST_SECONDS:
                yield ProbeVerdict(
                    reason="no time was left to try it; see EZPZ_FABRIC_TIMEOUT", is_chance=True
                )
                continue
            deadline = time.monotonic() + seconds
            finding = self._try(candidate, seconds, step)
            # A launcher that gave up early may well work the next time.
            if finding.is_chance and (seconds := deadline - time.monotonic()) > step:
                finding = self._try(candidate, seconds, step)
            yield finding

    def _try(self, candidate: FabricCandidate | None, seconds: float, step: float) -> ProbeVerdict:
        probe = Path(__file__).with_name("probe.py").read_text()
        command = [self._python, "-c", _PRELUDE + probe, f"{step:g}"]
        started = time.monotonic()
        try:
            outcome, output = self._run(candidate, command, RunOptions(kill_after=seconds))
        except FabricLibrariesMissing as error:
            return ProbeVerdict(reason=str(error))
        except NodesFailed as error:
            cause = str(error).rpartition("; ")[0] or str(error)
            return ProbeVerdict(
                reason=f"it did not start: {cause}", is_chance=CONTAINER_START_FAILED not in cause
            )
        run = ProbeRun(
            outcome,
            output,
            ranks=len(self.hosts) * self._prepared.layout.per_node,
            nodes=len(self.hosts),
            seconds=time.monotonic() - started,
            date=time.strftime("%Y-%m-%d"),
        )
        finding = judge_probe_run(run, candidate.recipe.provider if candidate else TCP)
        secrets = {**self._prepared.here.env, **self._prepared.request.exports}
        return finding._replace(reason=redact_command([finding.reason], secrets)[0])

    def _run(
        self,
        candidate: FabricCandidate | None,
        command: Sequence[str],
        options: RunOptions,
        say: Callable[[str], None] | None = None,
    ) -> tuple[LaunchOutcome, str]:
        prepared = self._prepared.with_fabric_choice(FabricChoice(candidate))
        prepared = prepared._replace(request=prepared.request._replace(command=command))
        written: list[str] = []
        voice = LaunchLog(capture=lambda _, text: written.append(text), own=say or written.append)
        try:
            outcome = run_attempt(prepared.plan(self.hosts), options, voice)
        except NodesFailed:
            if say and (launchers := "".join(written).strip()):
                say(launchers)
            raise
        if outcome.signal:
            raise Interrupted(outcome.signal)
        return outcome, "".join(written)
