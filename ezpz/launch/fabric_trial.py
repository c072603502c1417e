"""Settles which recipe a launch uses, from memory or by a trial, and says so."""

from collections.abc import Callable

from ezpz.cluster.hosts import abbreviate_hosts
from ezpz.cluster.sites.schema import ANY_PROVIDER, FABRIC_MODES
from ezpz.common.errors import EzpzError
from ezpz.common.output import print_log_line
from ezpz.fabric.cache import FabricCache, TrialResult
from ezpz.fabric.choice import TCP, FabricCandidate, FabricChoice, FabricProof
from ezpz.fabric.plan import falling_back, why_none_is_viable
from ezpz.fabric.trial import MOST_NODES, FabricTrial, trial_budget
from ezpz.launch.plan import LaunchPlan
from ezpz.launch.prepare import PreparedLaunch

Say = Callable[[str, str], None]
"""Takes a line and its level."""


class FabricChooser:
    """For a launch in an image whose surroundings offer recipes."""

    def __init__(self, prepared: PreparedLaunch, say: Say) -> None:
        trial_budget()  # A bad value is refused before anything starts.
        self.prepared, self._say = prepared, say
        self._mode, self._memory = prepared.request.fabric, FabricCache()
        self._has_warned = not prepared.here.fabric.viable  # The plan has a note.

    def recall(self, plan: LaunchPlan) -> FabricChoice | None:
        """Return what needs no trial, if anything."""
        result = self._recall(plan)
        if self._mode in FABRIC_MODES:
            return result and self.choice_of(result)
        proof = result.proof if result and result.recipe == self._mode else None
        return FabricChoice(self._named(self._mode), proof)

    def choose(self, plan: LaunchPlan) -> FabricChoice:
        if self._mode not in FABRIC_MODES:
            choice = self.recall(plan)
            assert choice
            return self._announced(choice, f"as --fabric {self._mode} asks, with no trial")
        result = self._recall(plan) or self.hold_trial(plan)
        choice = self.choice_of(result)
        offer = self.prepared.here.fabric
        if result.recipe == TCP or not choice.candidate:
            cause = "; ".join(result.reasons) or why_none_is_viable(offer)
            warning = falling_back(self._mode, offer.name, cause)
            if not self._has_warned:
                self._say(warning, "W")
        elif _takes_any(choice.candidate) and not _is_fast(choice.proof):
            falling_back(self._mode, "", "the nodes show none, and no site file describes one")
        why_no_proof = "unproved" if result.recipe else "untried: the image has no torch"
        return self._announced(choice, why_no_proof)

    def rule_out(self, name: str, cause: str) -> None:
        """The job's own nodes lack what this recipe needs."""
        self.prepared = self.prepared.without_recipe(name, cause)
        offer = self.prepared.here.fabric
        if self._mode == name:
            falling_back(self._mode, offer.name, cause)
        if offer.viable:
            self._say(f"Recipe {name} is passed over: {cause}", "W")

    def _named(self, name: str) -> FabricCandidate | None:
        viable = self.prepared.here.fabric.viable
        return next((one for one in viable if one.recipe.name == name), None)

    def choice_of(self, result: TrialResult) -> FabricChoice:
        if not result.recipe:
            # oneCCL may abort on this setting, so it takes a trial.
            viable = self.prepared.here.fabric.viable
            safe = [one for one in viable if one.recipe.variables.get("CCL_KVS_MODE") != "mpi"]
            return FabricChoice(next(iter(safe or viable), None))
        return FabricChoice(self._named(result.recipe), result.proof)

    def _recall(self, plan: LaunchPlan) -> TrialResult | None:
        memory, hosts = self._memory, plan.layout.hosts[:MOST_NODES]
        lasting = memory.recall(memory.lasting(self.prepared))
        # Some faults need a third node.
        if lasting and not (lasting.proof and lasting.proof.nodes < 3 <= len(hosts)):
            return lasting
        return memory.recall(memory.of_this_job(self.prepared, hosts))

    def hold_trial(self, plan: LaunchPlan, from_the_top: bool = False) -> TrialResult:
        memory, offer = self._memory, self.prepared.here.fabric
        trial = FabricTrial(self.prepared, plan, lambda text: self._say(text, "I"))
        lasting = memory.lasting(self.prepared)
        if trial.stage_and_find_torch():
            names = [candidate.recipe.name for candidate in offer.candidates]
            earlier = None if from_the_top else memory.recall(lasting)
            first = names.index(earlier.recipe) if earlier and earlier.recipe in names else 0
            result = self._try_in_turn(trial, list(offer.candidates[first:]))
        else:
            result = TrialResult("")
        if self._is_lasting(result):
            memory.keep(lasting, result)
        else:
            memory.keep(memory.of_this_job(self.prepared, trial.hosts), result)
            if from_the_top:
                memory.forget(lasting)
        return result

    def _try_in_turn(self, trial: FabricTrial, candidates: list[FabricCandidate]) -> TrialResult:
        viable: list[FabricCandidate | None] = [one for one in candidates if not one.obstacle]
        self._say(f"Trying the fabric on {abbreviate_hosts(trial.hosts)}.", "I")
        findings = trial.run([*viable, None] if self._mode == "auto" else viable)
        reasons: list[str] = []
        had_bad_luck = False
        for candidate in candidates:
            name, reason = candidate.recipe.name, candidate.obstacle
            if not reason:
                finding = next(findings)
                if finding.proof:
                    return TrialResult(name, finding.proof, reasons, had_bad_luck)
                reason, had_bad_luck = finding.reason, had_bad_luck or finding.is_chance
            self._say(f"Recipe {name} is passed over: {reason}", "W" if viable else "I")
            reasons.append(f"{name}: {reason}")
        if not (over_tcp := next(findings, None)):
            falling_back(self._mode, self.prepared.here.fabric.name, "no recipe passed its trial")
        elif over_tcp.gave_wrong_data:
            raise EzpzError(
                f"even over TCP {over_tcp.reason} on {abbreviate_hosts(trial.hosts)}; use other nodes or "
                "another image, or skip the trial with --fabric tcp"
            )
        elif not over_tcp.proof:
            self._say(f"TCP failed its trial too, so the job may fail: {over_tcp.reason}", "W")
        return TrialResult(TCP, over_tcp and over_tcp.proof, reasons)

    def _is_lasting(self, result: TrialResult) -> bool:
        image, here = self.prepared.image, self.prepared.here
        # A name in Docker or Podman may stand for another image tomorrow.
        if not (image and (image.sha256 or "@sha256:" in image.name)):
            return False
        if not result.recipe:
            return True
        if result.recipe == TCP or not result.proof or result.had_bad_luck:
            return False
        # From a login node, ezpz cannot know that the nodes have nothing faster.
        is_by_default = result.proof.provider == TCP and _takes_any(self._named(result.recipe))
        return not is_by_default or here.allocation.local_host is not None

    def _announced(self, choice: FabricChoice, without_proof: str) -> FabricChoice:
        name, proof = self.prepared.here.fabric.name, choice.proof
        if not choice.candidate:
            what = "TCP"
        elif not name:
            what = "none that ezpz knows"
        else:
            what = f"recipe {choice.candidate.recipe.name} for {name}"
        return choice._replace(announcement=f"Fabric: {what}; {proof or without_proof}.")


def _is_fast(proof: FabricProof | None) -> bool:
    return proof is not None and proof.provider not in (TCP, "unknown")


def _takes_any(candidate: FabricCandidate | None) -> bool:
    return candidate is not None and candidate.recipe.provider == ANY_PROVIDER


def plan_with_cached_fabric(prepared: PreparedLaunch) -> LaunchPlan:
    """Return the plan that a launch would end up with, as far as that needs no trial."""
    plan = prepared.plan()
    if prepared.has_fabric_to_choose and (
        choice := FabricChooser(prepared, print_log_line).recall(plan)
    ):
        return (
            prepared.with_fabric_choice(choice).plan(run_id=plan.run_id)._replace(notes=plan.notes)
        )
    return plan
