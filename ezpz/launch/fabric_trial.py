"""Runs the fabric's trial for a launch, with each probe as a small launch attempt of its own."""

import time
from collections.abc import Callable, Sequence

from ezpz.common.output import print_log_line
from ezpz.common.processes import Interrupted
from ezpz.engines.base import CONTAINER_START_FAILED
from ezpz.fabric.choice import TCP, FabricCandidate, FabricChoice
from ezpz.fabric.logs import FabricProbeRun, ProbeVerdict, judge_probe_run
from ezpz.fabric.trial import MAX_TRIAL_NODES, FabricRecipeSelector, TrialNodes
from ezpz.launch.attempt import LaunchAttempt
from ezpz.launch.console import LaunchLog
from ezpz.launch.diagnosis import FabricLibrariesMissing, LaunchOutcome, NodesFailed
from ezpz.launch.plan import LaunchPlan, fabric_inputs
from ezpz.launch.prepare import PreparedLaunch
from ezpz.launch.request import RunOptions
from ezpz.launch.resources import RankLayout
from ezpz.node.hook import NO_GPU_STATUS


class FabricChooser:
    """Chooses the fast-network setup for each attempt of a launch. `say` logs a line at a level."""

    def __init__(self, prepared: PreparedLaunch, say: Callable[[str, str], None]) -> None:
        self._prepared, self._say = prepared, say
        self._selector = FabricRecipeSelector(fabric_inputs(*prepared), say)

    def choose(self, plan: LaunchPlan) -> FabricChoice:
        """Return the fast-network setup for a launch's hosts, from the cache or by testing them."""
        return self._selector.choose(FabricTestNodes(self._prepared, plan, self._say))

    def rule_out_recipe(self, name: str, cause: str) -> None:
        """Stop considering a fast-network setup, because the job's nodes lack its libraries."""
        self._prepared = self._prepared.without_fabric_recipe(name, cause)
        context = self._selector.context = fabric_inputs(*self._prepared)
        if context.mode == name:
            context.tcp_fallback_warning(cause)  # This raises.
        if context.offer.viable:
            self._say(f"Recipe {name} is passed over: {cause}", "W")


def plan_with_cached_fabric(prepared: PreparedLaunch) -> LaunchPlan:
    """Return a launch's plan with the network setup that an earlier test chose. Run no new test."""
    plan = prepared.plan()
    if prepared.has_fabric_to_choose:
        selector = FabricRecipeSelector(fabric_inputs(*prepared), print_log_line)
        if choice := selector.cached_choice(plan.layout.hosts):
            settled = prepared.with_fabric_choice(choice).plan(run_id=plan.run_id)
            return settled._replace(notes=plan.notes)
    return plan


class FabricTestNodes(TrialNodes):
    """The first few nodes of a launch, on which ezpz tests which fast-network setup works."""

    def __init__(self, prepared: PreparedLaunch, plan: LaunchPlan, say: Callable[[str, str], None]):
        self.hosts: Sequence[str] = plan.layout.hosts[:MAX_TRIAL_NODES]
        self._say = say
        per_node = min(plan.layout.per_node, prepared.context.allocation.gpus.count or 1)
        flags = () if plan.launcher_shows_output else prepared.request.launcher_flags
        self._prepared = prepared._replace(
            request=prepared.request._replace(launcher_flags=flags, once_per_node=None),
            layout=RankLayout(prepared.layout.hosts, per_node),
            context=prepared.context._replace(nested_in_script=None, is_trial=True),
        )

    def run_command_in_image(self, command: Sequence[str], timeout: float) -> str:
        # What fails here would fail the job under any recipe, so it is raised as the job's failure.
        outcome, output = self._run(None, command, RunOptions(timeout=timeout, observer=False))
        if outcome.status == NO_GPU_STATUS:
            raise NodesFailed(str(outcome.failure), outcome.blamed or self.hosts, outcome.status)
        return output

    def probe(
        self, candidate: FabricCandidate | None, command: Sequence[str], seconds: float
    ) -> ProbeVerdict:
        started = time.monotonic()
        try:
            outcome, output = self._run(
                candidate, command, RunOptions(kill_after=seconds, observer=False)
            )
        except FabricLibrariesMissing as error:
            return ProbeVerdict(reason=str(error))
        except NodesFailed as error:
            cause = str(error).rpartition("; ")[0] or str(error)
            is_chance = CONTAINER_START_FAILED not in cause
            return ProbeVerdict(reason=f"it did not start: {cause}", is_chance=is_chance)
        run = FabricProbeRun(
            output,
            failure=str(outcome.failure) if outcome.status else "",
            was_killed=outcome.cause == "hung",
            ranks=len(self.hosts) * self._prepared.layout.per_node,
            nodes=len(self.hosts),
            seconds=time.monotonic() - started,
            date=time.strftime("%Y-%m-%d"),
        )
        return judge_probe_run(run, candidate.recipe.provider if candidate else TCP)

    def _run(
        self, candidate: FabricCandidate | None, command: Sequence[str], options: RunOptions
    ) -> tuple[LaunchOutcome, str]:
        is_quiet = bool(options.kill_after)  # A timed probe's messages go to the judge.
        prepared = self._prepared.with_fabric_choice(FabricChoice(candidate))
        prepared = prepared._replace(request=prepared.request._replace(command=command))
        written: list[str] = []
        own = written.append if is_quiet else lambda text: self._say(text, "I")
        log = LaunchLog(capture=lambda _, text: written.append(text), on_message=own)
        try:
            outcome = LaunchAttempt(prepared.plan(self.hosts), options, log, None).run()
        except NodesFailed:
            if not is_quiet and (launcher_output := "".join(written).strip()):
                self._say(launcher_output, "I")
            raise
        if outcome.signal:
            raise Interrupted(outcome.signal)
        return outcome, "".join(written)
