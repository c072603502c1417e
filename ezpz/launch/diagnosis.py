"""Decides why an attempt failed, and which nodes are bad. Nothing here does I/O.

`diagnose_failure` blames nodes for a failed or lost rank, `hangs.py` for a hang, and
`launcher_start_failure` for a start that did not happen. `FailoverPolicy` then replaces the blamed
nodes with spares, and clears them again if the failure turns out to be the program's own.
"""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ezpz.cluster.hosts import abbreviate_hosts, summarize_host_errors
from ezpz.common.errors import EzpzError
from ezpz.common.processes import USER_SIGNALS
from ezpz.common.secrets import redact_command
from ezpz.control.gathering import HostResults, ReplyGatherer
from ezpz.control.messages import RanksExited
from ezpz.node.rank_errors import is_collective_timeout, is_exception_line

HUNG_STATUS = 124

# Not two: a spare may be broken too, and giving up costs the job its place in the queue.
_MAX_ALIKE_ATTEMPTS = 3
_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS, _MAX_DOUBLINGS = 5, 60, 30


class RunningJob(NamedTuple):
    """The hosts and launcher of a job whose ranks have started, for naming them in messages."""

    hosts: Sequence[str]
    """The hosts in the launcher's order."""
    tasks_per_node: int
    ranks_per_node: int
    nested: str | None = None
    """The name of the launcher, such as torchrun, that is each node's only task."""
    launcher: str = "the launcher"
    user_env: Mapping[str, str] = {}
    kill_delay: float | None = None
    """How soon after its SIGTERM the scheduler may kill the job."""
    is_independent: bool = False
    """Whether the user has said that the ranks need not form one world."""
    relays_output: bool = True
    """False for a lone rank that keeps the terminal, whose output ezpz does not see."""


class RankError(NamedTuple):
    """How a rank failed, in a form that can be compared with the failures of other ranks."""

    status: int | None
    """The exit status. None if ezpz ended the rank, which says nothing about its own state."""
    message: str
    """The rank's last error, without its numbers."""

    def is_repeated_by(self, other: "RankError") -> bool:
        """Return whether another rank failed in the same way as this one."""
        # With stderr sent elsewhere, an error and those that it causes are all a silent status 1.
        if self == (1, "") or self.message != other.message:
            return False
        # A rank can take long to get from its traceback to its exit.
        has_raised = is_exception_line(self.message) and self.status in range(128)
        return has_raised or self.status == other.status


class FailureSymptom(NamedTuple):
    """A failure with no host's name in it, so that attempts on other nodes can be compared."""

    places: frozenset[int]
    """Where in the job it showed: the nodes' positions, or the odd ranks of a hang."""
    what: str


class LaunchOutcome(NamedTuple):
    """How a launch or one of its attempts ended: the exit status, the cause and the bad nodes."""

    status: int
    failure: str | None = None
    cause: Literal["", "start", "rank", "lost", "hung", "launcher", "output", "worlds"] = ""
    blamed: Sequence[str] = ()
    signal: int = 0
    """The signal that came from outside to end the job."""
    made_progress: bool = False
    rank_error: RankError | None = None
    symptom: FailureSymptom | None = None
    notice: int = 0
    """The signal that asked the program to save, if it got one or the warning prevented a start."""
    steps: int = 0
    """How many optimizer steps the ranks were seen to take."""
    total_steps: int | None = None
    """With those from before a resume, if the optimizer keeps count."""
    stalled_seconds: float = 0
    ended_idle: bool = False
    """Whether the ranks had shown no sign of life for some time when they were told to end."""

    @property
    def is_cut_short(self) -> bool:
        """Whether the job was told to end. Exit status 0 then only means that it saved in time."""
        return bool(self.signal or self.notice)

    @property
    def cut_short_by(self) -> str | None:
        """The name of the signal that told the job to end or to save, or None if none did."""
        return signal.Signals(self.signal or self.notice).name if self.is_cut_short else None

    @property
    def ended_after_warning(self) -> bool:
        """Whether the ranks exited by themselves after being asked to save, so none is retried."""
        return bool(self.notice) and self.cause in ("", "rank")

    @property
    def stop_reason_for_signal(self) -> str:
        """Why a signal stops `--auto-retry`: "interrupted" for SIGINT, and otherwise "walltime"."""
        return "interrupted" if self.signal == signal.SIGINT else "walltime"


# Failures before the ranks start.


class NodesFailed(EzpzError):
    """The error for nodes that could not start the job. Other nodes may be able to."""

    def __init__(self, message: str, hosts: Sequence[str], status: int = 1) -> None:
        super().__init__(message)
        self.hosts, self.exit_status = hosts, status


class LauncherAborted(NodesFailed):
    """srun or mpiexec gave up after it reached some nodes. `hosts` are those that it did not."""


class FabricLibrariesMissing(NodesFailed):
    """The error for nodes whose containers cannot load the host's fast-network libraries."""


def require_replies(
    name: str, agents: ReplyGatherer, results: HostResults, hosts: Sequence[str], prefix: str = ""
) -> None:
    """Raise `NodesFailed` unless ezpz's agent on each host has replied. `name` is the launcher."""
    if results.failures:
        errors = summarize_host_errors(agents.hosts, results.failed)
        status = next(iter(results.failures.values())).status
        raise NodesFailed(prefix + errors, list(results.failures), status)
    if waiting := results.pending_hosts(hosts):
        raise launcher_start_failure(name, agents, waiting)


def launcher_start_failure(name: str, agents: ReplyGatherer, waiting: Sequence[str]) -> NodesFailed:
    """Return the error for a launcher that ended while ezpz was still waiting for some hosts."""
    heard, status = agents.heard, agents.launcher_status
    absent = [host for node, host in enumerate(agents.hosts) if node not in heard]
    ended = "lost its agents" if status is None else f"exited with {status}"
    message = (
        f"{name} {ended} before ezpz was ready on {abbreviate_hosts(absent or waiting)}; see "
        "its message above, and check that those nodes are up and share the folder where ezpz is "
        "installed"
    )
    return LauncherAborted(message, absent) if heard else NodesFailed(message, absent)


# Failures of running ranks.


@dataclass
class FailureEvidence:
    """The rank errors, lost nodes and launcher's exit status seen in one attempt of a launch."""

    failure: LaunchOutcome | None = None
    """The first failure that was not merely the effect of another."""
    lost: list[str] = field(default_factory=list)
    errors_by_node: dict[int, set[RankError]] = field(default_factory=dict)
    launcher_status: int | None = None


def diagnose_failure(job: RunningJob, evidence: FailureEvidence) -> LaunchOutcome:
    """Return the outcome of a failed attempt, with the nodes that are to blame for it."""
    failure, lost, nodes = evidence.failure, evidence.lost, len(job.hosts)
    if not failure:
        return launcher_exit_outcome(job, evidence.launcher_status)
    if failure.cause == "lost":
        why = f"lost {abbreviate_hosts(lost)}: the node failed, or its ranks were killed at once"
        # After MPI_Abort srun kills every agent, and only it knows the status.
        if len(lost) == nodes > 1:
            return LaunchOutcome(evidence.launcher_status or 1, why, "launcher")
        status = evidence.launcher_status if nodes == 1 else None
        return failure._replace(status=status or 1, failure=why, blamed=lost)
    if failure.cause == "worlds":
        return failure
    if 0 < len(lost) < nodes - 1 or (lost and lost == list(failure.blamed)):
        return failure._replace(blamed=lost, symptom=None)
    if not failure.rank_error:
        return failure
    if "EADDRINUSE" in failure.rank_error.message and not job.nested:
        hint = "if the command starts its own ranks, as trl does, add --per-node"
        return failure._replace(failure=f"{failure.failure}; {hint}", blamed=())
    if is_collective_timeout(failure.rank_error.message):
        hint = "it was waiting for another rank, which a report of a stall above may name"
        return failure._replace(failure=f"{str(failure.failure).rstrip('.')}; {hint}", blamed=())
    error, by_node = failure.rank_error, evidence.errors_by_node
    alike = set(filter(error.is_repeated_by, set().union(*by_node.values())))
    others = (node for node, errors in by_node.items() if not errors.isdisjoint(alike))
    places = frozenset({job.hosts.index(failure.blamed[0]), *others})
    if len(places) > max(1, nodes / 2):  # An error on most nodes is the program's own.
        return failure._replace(blamed=())
    return failure._replace(symptom=FailureSymptom(places, f"{error.status} {error.message}"))


def depends_on_other_nodes(job: RunningJob, failure: LaunchOutcome) -> bool:
    """Return whether the blame for a failure could change if other nodes failed alike."""
    error = failure.rank_error
    if not error or len(job.hosts) == 1 or is_collective_timeout(error.message):
        return False
    return error.is_repeated_by(error)


def rank_error_outcome(
    job: RunningJob, node: int, exited: RanksExited, error: RankError
) -> LaunchOutcome:
    """Return a launch's outcome for a rank that exited with an error, blaming its node for now."""
    who = job.nested or f"rank {node * job.tasks_per_node + exited.local_ranks[0]}"
    number, how = exited.status - 128, f"exited with {exited.status}"
    if number in range(1, 32):
        hint = ", often a sign of no memory left" if number == signal.SIGKILL else ""
        how = f"ended with {exited.status} ({signal.Signals(number).name}{hint})"
    failure = f"{who} on {job.hosts[node]} {how}"
    if number in USER_SIGNALS:  # What it printed last has nothing to do with that.
        failure += ", for which it has no handler; see ezpz.should_stop()"
    elif exited.error:
        failure += f": {redact_command([exited.error], job.user_env)[0]}"
    return LaunchOutcome(exited.status, failure, "rank", [job.hosts[node]], rank_error=error)


def launcher_exit_outcome(job: RunningJob, status: int | None) -> LaunchOutcome:
    """Return a launch's outcome if srun or mpiexec fails while ranks run. No node is blamed."""
    return LaunchOutcome(status or 1, f"{job.launcher} exited with {status}", "launcher")


def output_error_outcome(error: OSError) -> LaunchOutcome:
    """Return a launch's outcome if its output cannot be written. A closed pipe gets no message."""
    if isinstance(error, BrokenPipeError):
        return LaunchOutcome(128 + signal.SIGPIPE, cause="output")
    why = f"the ranks' output could not be written ({error.strerror}); check its disk"
    return LaunchOutcome(1, why, "output")


# What is done about a failure.


class RetryBackoff:
    """Decides how long to wait before each retry. `delay` is the user's first wait, or 0."""

    def __init__(self, delay: float) -> None:
        self._delay, self._fruitless_attempts = delay, 0

    @property
    def is_failing_repeatedly(self) -> bool:
        """Whether the last two attempts both failed without progress."""
        return self._fruitless_attempts > 1

    def seconds_after(self, outcome: LaunchOutcome) -> float:
        """Count a failed attempt, and return the seconds to wait before the next."""
        self._fruitless_attempts = 0 if outcome.made_progress else self._fruitless_attempts + 1
        repeats = min(max(self._fruitless_attempts - 1, 0), _MAX_DOUBLINGS)
        if self._delay:
            return max(self._delay, min(self._delay * 2.0**repeats, _LONGEST_DELAY_SECONDS))
        return repeats and min(_FIRST_DELAY_SECONDS * 2.0 ** (repeats - 1), _LONGEST_DELAY_SECONDS)


class FailoverDecision(NamedTuple):
    """Why `--auto-retry` stops (None if it goes on), with a note and an error for the log."""

    stop_reason: str | None
    note: str = ""
    error: str = ""


class FailoverPolicy:
    """Replaces blamed nodes with spares for `--auto-retry`, and decides when to give up."""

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
        self.attempt = self._attempts_without_progress = 0
        self.bad_nodes: list[str] = []
        self._unblamed_cause: str | None = None
        self._symptom: FailureSymptom | None = None
        self._blamed_for_symptom: list[Sequence[str]] = []

    @property
    def active_hosts(self) -> list[str]:
        """The hosts on which the next attempt runs."""
        return self._healthy[: self._working]

    @property
    def spares(self) -> list[str]:
        """The healthy nodes that are not in use."""
        return self._healthy[self._working :]

    def after_attempt(self, outcome: LaunchOutcome) -> FailoverDecision:
        """Decide whether to try again after an attempt, and if so replace the blamed nodes."""
        if reason := self._reason_to_stop(outcome):
            return FailoverDecision(reason)
        if not outcome.symptom or outcome.symptom != self._symptom:
            self._symptom, self._blamed_for_symptom = outcome.symptom, []
        self._blamed_for_symptom.append(outcome.blamed)
        if len(self._blamed_for_symptom) == _MAX_ALIKE_ATTEMPTS:
            innocent = [host for hosts in self._blamed_for_symptom for host in hosts]
            self.bad_nodes = [host for host in self.bad_nodes if host not in innocent]
            where = abbreviate_hosts(innocent)
            line = f"the failure followed its rank through {where}, so they are not at fault"
            return FailoverDecision("no_node_to_blame", line)
        if self.attempt == self._max_retries:
            return FailoverDecision("max_failover_retries")
        self.attempt += 1
        failed = f"attempt {self.attempt} failed: {outcome.failure}"
        return self.replace_nodes(outcome.blamed)._replace(error=failed)

    def _reason_to_stop(self, outcome: LaunchOutcome) -> str | None:
        # A lost node explains a failure, however early it came.
        is_stuck = not outcome.made_progress and outcome.cause != "lost"
        self._attempts_without_progress = self._attempts_without_progress + 1 if is_stuck else 0
        earlier_cause = self._unblamed_cause
        self._unblamed_cause = None if outcome.blamed else outcome.cause
        if outcome.signal:
            return outcome.stop_reason_for_signal
        if outcome.ended_after_warning:
            return "walltime"
        if not outcome.status:
            return "success"
        if outcome.cause == "output":
            return "output_failed"
        if outcome.cause == "worlds":
            return "separate_worlds"
        if self._attempts_without_progress == 2:
            return "stuck_pre_training"
        if earlier_cause and earlier_cause == self._unblamed_cause:
            return "no_node_to_blame"
        return None

    def replace_nodes(self, blamed: Sequence[str]) -> FailoverDecision:
        """Swap spares in for bad nodes, without counting an attempt, as after a failed start."""
        if not blamed:
            return FailoverDecision(None, "no node is to blame, so the same ones try again")
        self.bad_nodes += blamed
        bad, names = set(blamed), abbreviate_hosts(blamed)
        places = [place for place, host in enumerate(self.active_hosts) if host in bad]
        if len(places) > len(self.spares):
            return FailoverDecision("exhausted", f"no spare is left for {names}")
        for place in places:  # The other nodes keep their ranks, whose state is in their memory.
            self._healthy[place] = self._healthy.pop(self._working)
        spares = abbreviate_hosts([self._healthy[place] for place in places])
        return FailoverDecision(None, f"replacing {names} with {spares}")
