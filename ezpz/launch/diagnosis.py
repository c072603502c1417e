"""`--auto-retry`'s decisions: which nodes work, and when to stop. A pure state machine."""

import collections
import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ezpz.cluster.hosts import abbreviate_hosts, summarize_host_errors
from ezpz.common.errors import EzpzError
from ezpz.common.processes import USER_SIGNALS
from ezpz.common.secrets import redact_command
from ezpz.control.gathering import HostResults
from ezpz.control.messages import RanksExited, RankStacks
from ezpz.control.server import AgentGroup
from ezpz.launch.plan import LaunchPlan
from ezpz.launch.stderr_dedup import format_rank_bitmask, ranks_to_bitmask
from ezpz.node import rank_errors
from ezpz.node.rank_errors import is_exception_line

# MERGED ezpz.launch.running.blame
# Tells the fault of a node from that of the program, which most nodes have or a spare repeats.


class RankError(NamedTuple):
    status: int | None
    """None if ezpz ended the rank, which says nothing about its own state."""
    said: str
    """Without its numbers."""

    def is_repeated_by(self, other: "RankError") -> bool:
        # With stderr sent elsewhere, a rank's error and those that it causes all look like this.
        if self == (1, ""):
            return False
        if self.said != other.said:
            return False
        # A rank can take long to get from its traceback to its exit.
        has_raised = is_exception_line(self.said) and self.status in range(128)
        return has_raised or self.status == other.status


class FailureSymptom(NamedTuple):
    """A failure with no host's name in it, so that attempts on other nodes can be compared."""

    places: frozenset[int]
    """Where in the job it showed: the nodes' positions, or the odd ranks of a hang."""
    what: str


def symptom_of(
    error: RankError, node: int, by_node: Mapping[int, set[RankError]]
) -> FailureSymptom:
    alike = set(filter(error.is_repeated_by, set().union(*by_node.values())))
    places = (at for at, errors in by_node.items() if not errors.isdisjoint(alike))
    return FailureSymptom(frozenset({node, *places}), f"{error.status} {error.said}")


def is_on_most_nodes(symptom: FailureSymptom, nodes: int) -> bool:
    return len(symptom.places) > max(1, nodes / 2)


# MERGED ezpz.launch.running.verdict
# Says why a job failed, and which nodes are to blame, from what the supervisor has seen.

HUNG_STATUS = 124


class RunningJob(NamedTuple):
    """Who runs the job."""

    hosts: Sequence[str]
    """In the launcher's order."""
    tasks_per_node: int
    ranks_per_node: int
    nested: str | None = None
    """What starts the ranks, if each node has only that as its task."""
    launcher: str = "the launcher"
    secrets: Mapping[str, str] = {}
    kill_delay: float | None = None
    """How soon after its SIGTERM the scheduler may kill the job."""


class LaunchOutcome(NamedTuple):
    status: int
    failure: str | None = None
    cause: Literal["", "start", "rank", "lost", "hung", "launcher", "output"] = ""
    blamed: Sequence[str] = ()
    signal: int = 0
    """What came from outside to end the job."""
    made_progress: bool = False
    rank_error: RankError | None = None
    symptom: FailureSymptom | None = None
    notice: int = 0
    """The signal with which a program was warned, by ezpz or shortly before the end from outside.

    It is also set if the warning kept the ranks from starting, and not if no program could take it.
    """

    @property
    def is_cut_short(self) -> bool:
        """Whether it was told to end. Then exit status 0 only means that it saved in time."""
        return bool(self.signal or self.notice)

    @property
    def ended_after_notice(self) -> bool:
        """Whether the ranks ended by themselves after one, so that no retry should undo that."""
        return bool(self.notice) and self.cause in ("", "rank")


@dataclass
class FailureEvidence:
    failure: LaunchOutcome | None = None
    """The first, unless that was only an effect of another."""
    lost: list[str] = field(default_factory=list)
    errors: dict[int, set[RankError]] = field(default_factory=dict)
    """By node."""
    launcher_status: int | None = None


def rank_failure(
    roster: RunningJob, node: int, exited: RanksExited, error: RankError
) -> LaunchOutcome:
    who = roster.nested or f"rank {node * roster.tasks_per_node + exited.local_ranks[0]}"
    failure = f"{who} on {roster.hosts[node]} {_how_it_ended(exited.status)}"
    if exited.status - 128 in USER_SIGNALS:  # What it printed last has nothing to do with that.
        failure += ", for which it has no handler; see ezpz.should_stop()"
    elif exited.error:
        failure += f": {redact_command([exited.error], roster.secrets)[0]}"
    return LaunchOutcome(exited.status, failure, "rank", [roster.hosts[node]], rank_error=error)


def launcher_failure(roster: RunningJob, status: int | None) -> LaunchOutcome:
    return LaunchOutcome(status or 1, f"{roster.launcher} exited with {status}", "launcher")


def output_failure(error: OSError) -> LaunchOutcome:
    if isinstance(error, BrokenPipeError):
        return LaunchOutcome(128 + signal.SIGPIPE, cause="output")
    why = f"the ranks' output could not be written ({error.strerror}); check its disk"
    return LaunchOutcome(1, why, "output")


def diagnose_failure(roster: RunningJob, evidence: FailureEvidence) -> LaunchOutcome:
    failure, lost, nodes = evidence.failure, evidence.lost, len(roster.hosts)
    if not failure:
        status = evidence.launcher_status
        return launcher_failure(roster, status) if status else LaunchOutcome(0)
    if failure.cause == "lost":
        why = f"lost {abbreviate_hosts(lost)}: the node failed, or its ranks were killed at once"
        # After MPI_Abort srun kills every agent, and only it knows the status.
        if len(lost) == nodes > 1:
            return LaunchOutcome(evidence.launcher_status or 1, why, "launcher")
        status = evidence.launcher_status if nodes == 1 else None
        return failure._replace(status=status or 1, failure=why, blamed=lost)
    if 0 < len(lost) < nodes - 1 or (lost and lost == list(failure.blamed)):
        return failure._replace(blamed=lost, symptom=None)
    if not failure.rank_error:
        return failure
    if rank_errors.is_collective_timeout(failure.rank_error.said):
        hint = "it was waiting for another rank, which a --timeout below that limit would name"
        return failure._replace(failure=f"{str(failure.failure).rstrip('.')}; {hint}", blamed=())
    node = roster.hosts.index(failure.blamed[0])
    symptom = symptom_of(failure.rank_error, node, evidence.errors)
    if is_on_most_nodes(symptom, nodes):
        return failure._replace(blamed=())
    return failure._replace(symptom=symptom)


def _how_it_ended(status: int) -> str:
    if status - 128 in range(1, 32):
        hint = ", often a sign of no memory left" if status - 128 == signal.SIGKILL else ""
        return f"ended with {status} ({signal.Signals(status - 128).name}{hint})"
    return f"exited with {status}"


# MERGED ezpz.launch.running.hangs
# Reads the stacks of a hung job: folds the identical ones, and finds the rank that is behind.

_NO_STACK = "  (no stack: it is not Python, or is stopped, or its node did not answer)\n"
_WAITS_FOR_OTHERS = re.compile(r"torch/distributed/|torch/nn/parallel/|ezpz/distributed/")
_MAX_SHOWN = 8


class HangReport(NamedTuple):
    report: str
    odd_ranks: Sequence[int]


class HangInvestigation:
    """Collects the nodes' answers to one call for stacks."""

    def __init__(self, roster: RunningJob, why: str) -> None:
        self._roster, self.why = roster, why
        self._stacks: dict[int, dict[int, str]] = {}
        """By node and rank."""
        self._texts: dict[str, str] = {}

    def add(self, node: int, answer: RankStacks) -> None:
        own = self._stacks[node] = {}
        for stack, ranks in answer.ranks_by_stack.items():
            own.update(dict.fromkeys(ranks, self._texts.setdefault(stack, stack)))

    def has_all(self, running: Mapping[int, int]) -> bool:
        return self._stacks.keys() >= running.keys()

    def conclude(self, running: Mapping[int, int]) -> tuple[LaunchOutcome, str]:
        """Return the failure and its report. `running` has a bit for each of a node's tasks."""
        hosts, nested = self._roster.hosts, self._roster.nested
        tasks, per_node = self._roster.tasks_per_node, self._roster.ranks_per_node
        stacks: dict[int, str | None] = {}
        for node, bits in running.items():
            answer = self._stacks.get(node, {})
            if nested and answer:
                stacks.update(answer)
            else:
                ranks = (node * per_node + task for task in range(tasks) if bits >> task & 1)
                stacks.update({rank: answer.get(rank) for rank in ranks})
        report, odd_ranks = analyze_hung_stacks(stacks, hosts, per_node)
        why, symptom = self.why, None
        if odd_ranks:
            why += f"; the odd one out is {where(odd_ranks, hosts, per_node)}"
            symptom = FailureSymptom(frozenset(odd_ranks), "hung")
        elif ended := len(hosts) * tasks - sum(bits.bit_count() for bits in running.values()):
            why += f"; {ended} of the ranks had already ended, with 0"
        blamed = hosts_of(odd_ranks, hosts, per_node)
        return LaunchOutcome(HUNG_STATUS, why, "hung", blamed, symptom=symptom), report


def analyze_hung_stacks(
    stacks: Mapping[int, str | None], hosts: Sequence[str], per_node: int
) -> HangReport:
    """`stacks` has every rank that is still running."""
    by_stack = collections.defaultdict(list)
    for rank in sorted(stacks):
        by_stack[stacks[rank] or _NO_STACK].append(rank)
    groups = sorted(by_stack.items(), key=lambda group: -len(group[1]))

    def waits(stack: str) -> bool:
        return bool(_WAITS_FOR_OTHERS.search("".join(stack.splitlines()[-3:])))

    # Those in a collective wait for the rest. Where that does not tell, the few are the odd ones.
    odd = [ranks for stack, ranks in groups if not waits(stack)]
    if len(odd) in (0, len(groups)):
        odd = [ranks for _, ranks in groups if len(ranks) < len(groups[0][1])]
    if len(groups) > _MAX_SHOWN:
        odd_firsts = {ranks[0] for ranks in odd}
        odd_last = sorted(groups[1:], key=lambda group: group[1][0] in odd_firsts)
        groups = [groups[0], *odd_last[1 - _MAX_SHOWN :]]
    report = "".join(f"{where(ranks, hosts, per_node)}:\n{stack}" for stack, ranks in groups)
    if hidden := len(by_stack) - len(groups):
        report += f"and {hidden} other stacks\n"
    return HangReport(report, sorted(rank for ranks in odd for rank in ranks))


def hosts_of(ranks: Sequence[int], hosts: Sequence[str], per_node: int) -> list[str]:
    return list(dict.fromkeys(hosts[min(rank // per_node, len(hosts) - 1)] for rank in ranks))


def where(ranks: Sequence[int], hosts: Sequence[str], per_node: int) -> str:
    return f"{format_rank_bitmask(ranks_to_bitmask(ranks))} on {abbreviate_hosts(hosts_of(ranks, hosts, per_node))}"


# MERGED ezpz.launch.recovery.failover
# `--auto-retry`'s decisions: which nodes work, and when to stop. A pure state machine.

# Not two: a spare may be broken too, and giving up costs the job its place in the queue.
_ALIKE_ATTEMPTS = 3


class FailoverDecision(NamedTuple):
    stop_reason: str | None
    lines: Sequence[tuple[str, str]] = ()
    """What to say, each with its level."""


class FailoverPolicy:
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
        self._symptom: FailureSymptom | None = None
        self._blamed_for_symptom: list[Sequence[str]] = []

    @property
    def active(self) -> list[str]:
        return self._healthy[: self._working]

    @property
    def spares_left(self) -> int:
        return len(self._healthy) - self._working

    def after_failed_start(self, hosts: Sequence[str]) -> FailoverDecision:
        """They are replaced at once, and cost no attempt."""
        return self._replace(hosts)

    def after_attempt(self, outcome: LaunchOutcome) -> FailoverDecision:
        if why := self._reason_to_stop(outcome):
            return FailoverDecision(why)
        if self._outlasts_its_nodes(outcome):
            return self._acquit([host for hosts in self._blamed_for_symptom for host in hosts])
        if self.attempt == self._max_retries:
            return FailoverDecision("max_failover_retries")
        self.attempt += 1
        why, lines = self._replace(outcome.blamed)
        return FailoverDecision(
            why, [(f"attempt {self.attempt} failed: {outcome.failure}", "E"), *lines]
        )

    def _reason_to_stop(self, outcome: LaunchOutcome) -> str | None:
        # A lost node explains a failure, however early it came.
        is_stuck = not outcome.made_progress and outcome.cause != "lost"
        self._without_progress = self._without_progress + 1 if is_stuck else 0
        earlier_cause = self._unblamed_cause
        self._unblamed_cause = None if outcome.blamed else outcome.cause
        if outcome.signal:
            return why_signalled(outcome.signal)
        if outcome.ended_after_notice:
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

    def _outlasts_its_nodes(self, outcome: LaunchOutcome) -> bool:
        if not outcome.symptom or outcome.symptom != self._symptom:
            self._symptom, self._blamed_for_symptom = outcome.symptom, []
        self._blamed_for_symptom.append(outcome.blamed)
        return len(self._blamed_for_symptom) == _ALIKE_ATTEMPTS

    def _acquit(self, hosts: Sequence[str]) -> FailoverDecision:
        innocent = set(hosts)
        self.bad_nodes = [host for host in self.bad_nodes if host not in innocent]
        line = f"the failure followed its rank through {abbreviate_hosts(hosts)}, so they are not at fault"
        return FailoverDecision("no_node_to_blame", [(line, "I")])

    def _replace(self, blamed: Sequence[str]) -> FailoverDecision:
        if not blamed:
            return FailoverDecision(
                None, [("no node is to blame, so the same ones try again", "I")]
            )
        self.bad_nodes += blamed
        before, bad = set(self.active), set(blamed)
        self._healthy = [host for host in self._healthy if host not in bad]
        if len(self._healthy) < self._working:
            return FailoverDecision(
                "exhausted", [(f"no spare is left for {abbreviate_hosts(blamed)}", "I")]
            )
        spares = [host for host in self.active if host not in before]
        return FailoverDecision(
            None, [(f"replacing {abbreviate_hosts(blamed)} with {abbreviate_hosts(spares)}", "I")]
        )


def why_signalled(number: int) -> str:
    return "interrupted" if number == signal.SIGINT else "walltime"


# MERGED from ezpz.launch.running.start


class NodesFailed(EzpzError):
    """Some nodes could not start the job. Others may be able to."""

    def __init__(self, message: str, hosts: Sequence[str], status: int = 1) -> None:
        super().__init__(message)
        self.hosts, self.exit_status = hosts, status


class LauncherAborted(NodesFailed):
    """It had started some agents, so it may work again. `hosts` are those that it had not."""


class FabricLibrariesMissing(NodesFailed):
    """The recipe's libraries do not resolve in these nodes' containers."""


def require_all(
    crew: AgentGroup, plan: LaunchPlan, tally: HostResults, hosts: Sequence[str], doing: str = ""
) -> None:
    """Raise unless each of `hosts` has done its order."""
    if tally.failures:
        status = next(iter(tally.failures.values())).status
        raise NodesFailed(
            doing + summarize_host_errors(crew.hosts, tally.failed), list(tally.failures), status
        )
    if unsettled := tally.unsettled(hosts):
        raise launcher_start_failure(crew, plan, unsettled)


def launcher_start_failure(
    crew: AgentGroup, plan: LaunchPlan, unsettled: Sequence[str]
) -> NodesFailed:
    gathering = crew.gathering
    absent = [host for node, host in enumerate(crew.hosts) if node not in gathering.heard]
    status = gathering.launcher_status
    ended = "lost its agents" if status is None else f"exited with {status}"
    kind = LauncherAborted if gathering.heard else NodesFailed
    return kind(
        f"{plan.launcher.name} {ended} before ezpz was ready on {abbreviate_hosts(absent or unsettled)}; see "
        "its message above, and check that those nodes are up and share the folder where ezpz is "
        "installed",
        absent,
    )
