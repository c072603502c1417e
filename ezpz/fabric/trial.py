"""Chooses a launch's fabric recipe: from the cache, or by trying each on the job's first nodes."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from ezpz.cluster.hosts import abbreviate_hosts
from ezpz.cluster.sites.schema import ANY_PROVIDER, FABRIC_MODES
from ezpz.common.environment import read_positive_number
from ezpz.common.errors import EzpzError
from ezpz.common.secrets import redact_command
from ezpz.fabric.cache import FabricCache, FabricTrialResult, probe_python
from ezpz.fabric.choice import TCP, FabricCandidate, FabricChoice, FabricContext
from ezpz.fabric.logs import ProbeVerdict

MAX_TRIAL_NODES = 4

# A module of the user's in the working directory must not stand in for one of Python's.
_PRELUDE = "import sys; sys.path[:] = filter(None, sys.path)\n"
_IF_INSTALLED = 'command -v "$0" >/dev/null || { echo no-torch; exit; }; exec "$0" -c "$1"'
# torch is really imported, because a rank that sees no GPU ends in the import.
_FIND_TORCH = """import importlib.util
__import__("torch") if importlib.util.find_spec("torch") else print("no-torch")"""


class TrialNodes(Protocol):
    """The few nodes of a job on which ezpz tests network settings, inside the job's container."""

    hosts: Sequence[str]

    def run_command_in_image(self, command: Sequence[str], timeout: float) -> str:
        """Copy the container image to the nodes, run a command over TCP, and return its output."""

    def probe(
        self, candidate: FabricCandidate | None, command: Sequence[str], seconds: float
    ) -> ProbeVerdict:
        """Test collectives under one network configuration (None is TCP) for at most `seconds`."""


class FabricRecipeSelector:
    """Chooses a containerized launch's network configuration. `say` logs a line at a level."""

    def __init__(self, context: FabricContext, say: Callable[[str, str], None]) -> None:
        self.context, self._say, self._cache = context, say, FabricCache()
        self._budget = read_positive_number(context.env, "EZPZ_FABRIC_TIMEOUT", 180)
        self._plan_has_warned = not context.offer.viable

    def cached_choice(self, hosts: Sequence[str]) -> FabricChoice | None:
        """Return the cached or `--fabric` network configuration, or None if a test must decide."""
        result, mode = self._cached_result(hosts), self.context.mode
        if mode in FABRIC_MODES:
            return self.choice_from_trial(result) if result else None
        proof = result.proof if result and result.recipe == mode else None
        return FabricChoice(self._named(mode), proof)

    def choose(self, nodes: TrialNodes) -> FabricChoice:
        """Return the network configuration to use, testing if need be. Warn or raise on TCP."""
        context = self.context
        if context.mode not in FABRIC_MODES and (named := self.cached_choice(nodes.hosts)):
            return self._announced(named, f"as --fabric {context.mode} asks, with no trial")
        result = self._cached_result(nodes.hosts) or self.run_trial(nodes)
        choice = self.choice_from_trial(result)
        if result.recipe == TCP or not choice.candidate:
            cause = "; ".join(result.reasons) or context.offer.obstacles
            warning = context.tcp_fallback_warning(cause)
            if not self._plan_has_warned:
                self._say(warning, "W")
        elif _accepts_tcp(choice.candidate) and not (choice.proof and choice.proof.is_fast):
            unnamed = context._replace(offer=context.offer._replace(name=""))
            unnamed.tcp_fallback_warning("the nodes show none, and no site file describes one")
        why_no_proof = "unproved" if result.recipe else "untried: the image has no torch"
        return self._announced(choice, why_no_proof)

    def choice_from_trial(self, result: FabricTrialResult) -> FabricChoice:
        """Return the network configuration that passed its test, or a safe guess if none ran."""
        if result.recipe:
            return FabricChoice(self._named(result.recipe), result.proof)
        viable = self.context.offer.viable
        # oneCCL may abort on this setting, so only a trial may choose it.
        safe = [one for one in viable if one.recipe.variables.get("CCL_KVS_MODE") != "mpi"]
        return FabricChoice(next(iter(safe or viable), None))

    def run_trial(self, nodes: TrialNodes, afresh: bool = False) -> FabricTrialResult:
        """Test network configurations and cache the winner. `afresh` retries earlier losers."""
        cache, context = self._cache, self.context
        lasting, result = cache.cross_job_cache_file(context), FabricTrialResult("")
        find_torch = ["/bin/sh", "-c", _IF_INSTALLED, probe_python(context), _PRELUDE + _FIND_TORCH]
        if "no-torch" not in nodes.run_command_in_image(find_torch, self._budget).split():
            names = [candidate.recipe.name for candidate in context.offer.candidates]
            earlier = None if afresh else cache.load(lasting)
            first = names.index(earlier.recipe) if earlier and earlier.recipe in names else 0
            result = self._find_winner(nodes, context.offer.candidates[first:])
        if self._is_lasting(result):
            cache.save(lasting, result)
        else:
            cache.save(cache.job_cache_file(context, nodes.hosts), result)
            if afresh:
                cache.delete(lasting)
        return result

    def _named(self, name: str) -> FabricCandidate | None:
        return next((one for one in self.context.offer.viable if one.recipe.name == name), None)

    def _cached_result(self, hosts: Sequence[str]) -> FabricTrialResult | None:
        lasting = self._cache.load(self._cache.cross_job_cache_file(self.context))
        # Some faults need a third node.
        if lasting and not (lasting.proof and lasting.proof.nodes < 3 <= len(hosts)):
            return lasting
        return self._cache.load(self._cache.job_cache_file(self.context, hosts[:MAX_TRIAL_NODES]))

    def _find_winner(
        self, nodes: TrialNodes, candidates: Sequence[FabricCandidate]
    ) -> FabricTrialResult:
        viable: list[FabricCandidate | None] = [one for one in candidates if not one.obstacle]
        hosts = abbreviate_hosts(nodes.hosts)
        self._say(f"Trying the fabric on {hosts}.", "I")
        verdicts = self._probe(nodes, [*viable, None] if self.context.mode == "auto" else viable)
        reasons: list[str] = []
        had_bad_luck = False
        for candidate in candidates:
            name, reason = candidate.recipe.name, candidate.obstacle
            if not reason:
                verdict = next(verdicts)
                if verdict.proof:
                    return FabricTrialResult(name, verdict.proof, reasons, had_bad_luck)
                reason = redact_command([verdict.reason], self.context.rank_env)[0]
                had_bad_luck = had_bad_luck or verdict.is_chance
            self._say(f"Recipe {name} is passed over: {reason}", "W" if viable else "I")
            reasons.append(f"{name}: {reason}")
        if self.context.mode != "auto":
            self.context.tcp_fallback_warning("no recipe passed its trial")  # This raises.
        over_tcp = next(verdicts)
        reason = redact_command([over_tcp.reason], self.context.rank_env)[0]
        if over_tcp.gave_wrong_data:
            raise EzpzError(
                f"even over TCP {reason} on {hosts}; use other nodes or another image, "
                "or skip the trial with --fabric tcp"
            )
        if not over_tcp.proof:
            self._say(f"TCP failed its trial too, so the job may fail: {reason}", "W")
        return FabricTrialResult(TCP, over_tcp.proof, reasons)

    def _probe(
        self, nodes: TrialNodes, candidates: Sequence[FabricCandidate | None]
    ) -> Iterator[ProbeVerdict]:
        """Probe each recipe when its verdict is asked for, sharing one time budget among them."""
        step = self._budget / 6  # The limit for one collective.
        ends_at = time.monotonic() + self._budget * 0.95  # Killing the last probe takes time too.
        probe = _PRELUDE + Path(__file__).with_name("probe.py").read_text()
        command = [probe_python(self.context), "-c", probe, f"{step:g}"]
        for number, candidate in enumerate(candidates):
            left, later = ends_at - time.monotonic(), len(candidates) - number - 1
            # A large image may be slow to import, so each gets what the later ones can spare.
            seconds = max(left / (later + 1), min(left - step * later, self._budget / 2))
            deadline = time.monotonic() + seconds
            if seconds < 1:
                reason = "no time was left to try it; see EZPZ_FABRIC_TIMEOUT"
                yield ProbeVerdict(reason=reason, is_chance=True)
                continue
            verdict = nodes.probe(candidate, command, seconds)
            seconds = deadline - time.monotonic()
            if verdict.is_chance and seconds > step:  # A launcher may work the second time.
                verdict = nodes.probe(candidate, command, seconds)
            yield verdict

    def _is_lasting(self, result: FabricTrialResult) -> bool:
        context = self.context
        # A name in Docker or Podman may stand for another image tomorrow.
        if not (context.image_sha256 or "@sha256:" in context.image_name):
            return False
        if not result.recipe:
            return True
        if result.recipe == TCP or not result.proof or result.had_bad_luck:
            return False
        # From a login node, ezpz cannot know that the nodes have nothing faster.
        is_by_default = result.proof.provider == TCP and _accepts_tcp(self._named(result.recipe))
        return not is_by_default or context.allocation.local_host is not None

    def _announced(self, choice: FabricChoice, without_proof: str) -> FabricChoice:
        what = "TCP"
        if choice.candidate:
            recipe, network = choice.candidate.recipe.name, self.context.offer.name
            what = f"recipe {recipe} for {network}" if network else "none that ezpz knows"
        return choice._replace(announcement=f"Fabric: {what}; {choice.proof or without_proof}.")


def _accepts_tcp(candidate: FabricCandidate | None) -> bool:
    return candidate is not None and candidate.recipe.provider == ANY_PROVIDER
