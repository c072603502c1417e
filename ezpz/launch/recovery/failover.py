"""`--auto-retry`'s decisions: which nodes work, and when to stop. A pure state machine."""

import signal
from collections.abc import Sequence
from typing import NamedTuple

from ezpz.cluster.hostlist import brief
from ezpz.common.errors import EzpzError
from ezpz.launch.running.blame import Symptom
from ezpz.launch.running.verdict import Outcome

# Not two: a spare may be broken too, and giving up costs the job its place in the queue.
_ALIKE_ATTEMPTS = 3


class Decision(NamedTuple):
    why_stop: str | None
    lines: Sequence[tuple[str, str]] = ()
    """What to say, each with its level."""


class Failover:
    """The leading hosts work and the rest are spares, which replace the hosts that get blamed."""

    def __init__(
        self, hosts: Sequence[str], working: int, spares: int | None, max_retries: int | None
    ) -> None:
        if spares is not None and working + spares > len(hosts):
            raise EzpzError(
                f"{working} working nodes and {spares} spares are more than the job's "
                f"{len(hosts)}; lower --spare-nodes, or use `auto`"
            )
        self._healthy = list(hosts if spares is None else hosts[: working + spares])
        self._working, self._max_retries = working, max_retries
        self.attempt = 0
        self.bad_nodes: list[str] = []
        self._without_progress = 0
        self._unblamed_cause: str | None = None
        self._symptom: Symptom | None = None
        self._blamed_for_symptom: list[Sequence[str]] = []

    @property
    def active(self) -> list[str]:
        return self._healthy[: self._working]

    @property
    def spares_left(self) -> int:
        return len(self._healthy) - self._working

    def after_failed_start(self, hosts: Sequence[str]) -> Decision:
        """They are replaced at once, and cost no attempt."""
        return self._replace(hosts)

    def after_attempt(self, outcome: Outcome) -> Decision:
        if why := self._reason_to_stop(outcome):
            return Decision(why)
        if self._outlasts_its_nodes(outcome):
            return self._acquit([host for hosts in self._blamed_for_symptom for host in hosts])
        if self.attempt == self._max_retries:
            return Decision("max_failover_retries")
        self.attempt += 1
        why, lines = self._replace(outcome.blamed)
        return Decision(why, [(f"attempt {self.attempt} failed: {outcome.failure}", "E"), *lines])

    def _reason_to_stop(self, outcome: Outcome) -> str | None:
        # A lost node explains a failure, however early it came.
        is_stuck = not outcome.made_progress and outcome.cause != "lost"
        self._without_progress = self._without_progress + 1 if is_stuck else 0
        earlier_cause = self._unblamed_cause
        self._unblamed_cause = None if outcome.blamed else outcome.cause
        if outcome.signal:
            return why_signalled(outcome.signal)
        if outcome.heeded_a_notice:
            return "walltime"
        if not outcome.status:
            return "success"
        if outcome.cause == "output":
            return "output_failed"
        if self._without_progress == 2:
            return "stuck_pre_training"
        if earlier_cause and earlier_cause == self._unblamed_cause:
            return "no_node_to_blame"
        return None

    def _outlasts_its_nodes(self, outcome: Outcome) -> bool:
        if not outcome.symptom or outcome.symptom != self._symptom:
            self._symptom, self._blamed_for_symptom = outcome.symptom, []
        self._blamed_for_symptom.append(outcome.blamed)
        return len(self._blamed_for_symptom) == _ALIKE_ATTEMPTS

    def _acquit(self, hosts: Sequence[str]) -> Decision:
        innocent = set(hosts)
        self.bad_nodes = [host for host in self.bad_nodes if host not in innocent]
        line = f"the failure followed its rank through {brief(hosts)}, so they are not at fault"
        return Decision("no_node_to_blame", [(line, "I")])

    def _replace(self, blamed: Sequence[str]) -> Decision:
        if not blamed:
            return Decision(None, [("no node is to blame, so the same ones try again", "I")])
        self.bad_nodes += blamed
        before, bad = set(self.active), set(blamed)
        self._healthy = [host for host in self._healthy if host not in bad]
        if len(self._healthy) < self._working:
            return Decision("exhausted", [(f"no spare is left for {brief(blamed)}", "I")])
        spares = [host for host in self.active if host not in before]
        return Decision(None, [(f"replacing {brief(blamed)} with {brief(spares)}", "I")])


def why_signalled(number: int) -> str:
    return "interrupted" if number == signal.SIGINT else "walltime"
