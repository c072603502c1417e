"""Says why a job failed, and which nodes are to blame, from what the supervisor has seen."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ezpz.cluster.hostlist import brief
from ezpz.cluster.secrecy import hide_words
from ezpz.common.processes import USER_SIGNALS
from ezpz.control.messages import Exited
from ezpz.launch.running.blame import RankError, Symptom, is_on_most_nodes, symptom_of
from ezpz.node import reasons

HUNG_STATUS = 124


class Roster(NamedTuple):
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


class Outcome(NamedTuple):
    status: int
    failure: str | None = None
    cause: Literal["", "start", "rank", "lost", "hung", "launcher", "output"] = ""
    blamed: Sequence[str] = ()
    signal: int = 0
    """What came from outside to end the job."""
    made_progress: bool = False
    rank_error: RankError | None = None
    symptom: Symptom | None = None
    notice: int = 0
    """The signal with which a program was warned, by ezpz or shortly before the end from outside.

    It is also set if the warning kept the ranks from starting, and not if no program could take it.
    """

    @property
    def is_cut_short(self) -> bool:
        """Whether it was told to end. Then exit status 0 only means that it saved in time."""
        return bool(self.signal or self.notice)

    @property
    def heeded_a_notice(self) -> bool:
        """Whether the ranks ended by themselves after one, so that no retry should undo that."""
        return bool(self.notice) and self.cause in ("", "rank")


@dataclass
class Evidence:
    failure: Outcome | None = None
    """The first, unless that was only an effect of another."""
    lost: list[str] = field(default_factory=list)
    errors: dict[int, set[RankError]] = field(default_factory=dict)
    """By node."""
    launcher_status: int | None = None


def rank_failure(roster: Roster, node: int, exited: Exited, error: RankError) -> Outcome:
    who = roster.nested or f"rank {node * roster.tasks_per_node + exited.local_ranks[0]}"
    failure = f"{who} on {roster.hosts[node]} {_how_it_ended(exited.status)}"
    if exited.status - 128 in USER_SIGNALS:  # What it printed last has nothing to do with that.
        failure += ", for which it has no handler; see ezpz.should_stop()"
    elif exited.error:
        failure += f": {hide_words([exited.error], roster.secrets)[0]}"
    return Outcome(exited.status, failure, "rank", [roster.hosts[node]], rank_error=error)


def launcher_failure(roster: Roster, status: int | None) -> Outcome:
    return Outcome(status or 1, f"{roster.launcher} exited with {status}", "launcher")


def output_failure(error: OSError) -> Outcome:
    if isinstance(error, BrokenPipeError):
        return Outcome(128 + signal.SIGPIPE, cause="output")
    why = f"the ranks' output could not be written ({error.strerror}); check its disk"
    return Outcome(1, why, "output")


def judge(roster: Roster, evidence: Evidence) -> Outcome:
    failure, lost, nodes = evidence.failure, evidence.lost, len(roster.hosts)
    if not failure:
        status = evidence.launcher_status
        return launcher_failure(roster, status) if status else Outcome(0)
    if failure.cause == "lost":
        why = f"lost {brief(lost)}: the node failed, or its ranks were killed at once"
        # After MPI_Abort srun kills every agent, and only it knows the status.
        if len(lost) == nodes > 1:
            return Outcome(evidence.launcher_status or 1, why, "launcher")
        status = evidence.launcher_status if nodes == 1 else None
        return failure._replace(status=status or 1, failure=why, blamed=lost)
    if 0 < len(lost) < nodes - 1 or (lost and lost == list(failure.blamed)):
        return failure._replace(blamed=lost, symptom=None)
    if not failure.rank_error:
        return failure
    if reasons.is_a_timeout(failure.rank_error.said):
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
