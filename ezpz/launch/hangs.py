"""Finds the ranks that a stalled job waits for, and groups the ranks' stacks. It does no I/O.

A rank *waits* if it has entered a collective that has not finished, or is in a call of
`torch.distributed`. Those that do not wait hold the others up.
"""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ezpz.cluster.hosts import abbreviate_hosts
from ezpz.control.messages import NodeProgress, RankGroup, RanksByStack
from ezpz.launch.diagnosis import HUNG_STATUS, FailureSymptom, LaunchOutcome, RunningJob
from ezpz.launch.stderr_dedup import format_rank_bitmask, ranks_to_bitmask

NO_ANSWER = "does not answer"
"""What a rank is said to do when its node has stopped reporting."""

_CANNOT_RUN = (NO_ANSWER, "is stopped")
_NO_STACK = "  (no stack: it is not Python, or is stopped, or its node did not answer)\n"
_MAX_STACKS_SHOWN = 8


class Holdup(NamedTuple):
    """Who keeps a job from going on, and for how long they have shown no sign of life."""

    culprits: Sequence[int] = ()
    """The ranks at fault. It is empty if the facts single out none."""
    finding: str = ""
    """A sentence about them, with `{}` where their names go."""
    is_nodes_fault: bool = True
    has_waiting_ranks: bool = False
    is_observed: bool = False
    """Whether any running rank has an observer."""
    since_working: float = math.inf
    since_computing: float = math.inf
    since_busy: float = math.inf
    since_any_working: float = math.inf
    """This counts the ranks that wait too, which may be saving in the background."""


def find_holdup(reports: Sequence[NodeProgress]) -> Holdup:
    """Work out from each running node's latest report whom the job is waiting for."""
    groups = [RankGroup._make(group) for report in reports for group in report.groups]
    if any(group.waits_in is None for group in groups):
        behind, ahead = _compare_counts(reports)
        if any(group.waits_in == "barrier" for group in groups):
            ahead = _ranks_in(groups) - behind  # A barrier is a collective that they have matched.
        groups = [part for group in groups for part in _split_unknown(group, ahead)]
    waiting = [group for group in groups if group.waits_in]
    others = [group for group in groups if not group.waits_in]
    holdup = Holdup(
        has_waiting_ranks=bool(waiting),
        is_observed=any(report.is_observed for report in reports),
        since_any_working=min((group.since_working for group in groups), default=math.inf),
        since_working=min((group.since_working for group in others or groups), default=math.inf),
        since_computing=min((one.since_computing for one in others or groups), default=math.inf),
        since_busy=min((group.since_busy for group in others or groups), default=math.inf),
    )
    if halted := [group for group in others if group.doing in _CANNOT_RUN]:
        if len(halted) < len(groups):
            return _blaming(holdup, _ranks_in(halted), halted)
    elif waiting:
        return _find_culprits(holdup, reports, waiting, others)
    doings = " or ".join(dict.fromkeys(group.doing for group in groups))
    return holdup._replace(finding=f"Each rank {doings}." if doings else "")


def _find_culprits(
    holdup: Holdup,
    reports: Sequence[NodeProgress],
    waiting: list[RankGroup],
    others: list[RankGroup],
) -> Holdup:
    in_barrier = _ranks_in(group for group in waiting if group.waits_in == "barrier")
    idle, everyone = _ranks_in(others), _ranks_in([*waiting, *others])
    is_outnumbered = len(idle) > len(everyone) / 2 or not idle
    is_few = 0 < 2 * len(in_barrier) <= len(everyone)
    if is_outnumbered and is_few and len(in_barrier) + len(idle) == len(everyone):
        # One rank that evaluates or saves is usual, but a barrier for a few is the program's fault.
        return _alone_in_barrier(holdup, in_barrier)
    behind, ahead = _compare_counts(reports) if len(idle) != 1 else (set(), set())
    if idle:
        return _blaming(holdup, idle & behind or idle, others)
    if is_few and in_barrier >= behind - ahead:
        return _alone_in_barrier(holdup, in_barrier)
    if last := behind - ahead:
        finding = "All ranks wait, and the fewest collectives were entered by {}."
        return holdup._replace(culprits=sorted(last), finding=finding)
    calls = " or ".join(dict.fromkeys(str(group.waits_in) for group in waiting))
    return holdup._replace(finding=f"All ranks wait in {calls}.")


def _alone_in_barrier(holdup: Holdup, ranks: set[int]) -> Holdup:
    finding = "Only {} entered a barrier."
    return holdup._replace(culprits=sorted(ranks), finding=finding, is_nodes_fault=False)


def _after_others_ended(holdup: Holdup, waiting: Sequence[int], ranks: int) -> Holdup:
    """Some ranks wait in a collective that those which ended never entered. The fewer erred."""
    culprits, finding = waiting, "The others have ended, with fewer collectives than {}."
    if 2 * len(waiting) > ranks:
        culprits = sorted(set(range(ranks)).difference(waiting))
        finding = "The others wait for {}, which ended too early."
    return holdup._replace(culprits=culprits, finding=finding, is_nodes_fault=False)


def _blaming(holdup: Holdup, ranks: set[int], groups: Iterable[RankGroup]) -> Holdup:
    own = (group.doing for group in groups if not ranks.isdisjoint(group.ranks))
    doing = f"{'which' if len(ranks) == 1 else 'each of which'} {' or '.join(dict.fromkeys(own))}"
    lead = "The others wait for" if holdup.has_waiting_ranks else "The job has"
    return holdup._replace(culprits=sorted(ranks), finding=f"{lead} {{}}, {doing}.")


def _ranks_in(groups: Iterable[RankGroup]) -> set[int]:
    return {rank for group in groups for rank in group.ranks}


def _compare_counts(reports: Sequence[NodeProgress]) -> tuple[set[int], set[int]]:
    """Return the ranks that have entered the fewest of a group's collectives, and the rest."""
    merged: dict[str, dict[int, list[int]]] = collections.defaultdict(dict)
    for report in reports:
        for name, ranks_by_count in report.entered.items():
            for count, ranks in ranks_by_count.items():
                merged[name].setdefault(count, []).extend(ranks)
    behind, ahead = set[int](), set[int]()
    for counts in merged.values():
        fewest = min(counts)
        for count, ranks in counts.items() if len(counts) > 1 else ():
            (behind if count == fewest else ahead).update(ranks)
    return behind, ahead


def _split_unknown(group: RankGroup, ahead: set[int]) -> list[RankGroup]:
    """Where torch keeps no record of finished collectives, a rank waits if it has entered more."""
    if group.waits_in is not None:
        return [group]
    # Its node did not know that it waits, and so took a GPU host's spinning for a sign of life.
    waiting = group._replace(waits_in="a collective", since_busy=group.since_computing)
    parts = [
        waiting._replace(ranks=[r for r in group.ranks if r in ahead]),
        group._replace(ranks=[r for r in group.ranks if r not in ahead], waits_in=""),
    ]
    return [part for part in parts if part.ranks]


class Stall(NamedTuple):
    """A reason to show the ranks' stacks, such as a time with no progress."""

    why: str
    holdup: Holdup | None = None
    """None if the stacks are wanted whatever the ranks do, as at `--time-limit`."""
    ends_job: bool = False


class HangInvestigation:
    """Collects the stacks of a stalled job's ranks, and names the ranks and nodes at fault."""

    def __init__(self, job: RunningJob, stall: Stall) -> None:
        self._job, self.stall = job, stall
        self.stacks_by_node: dict[int, dict[int, str]] = {}
        self._interned: dict[str, str] = {}
        self._nodes_by_rank: dict[int, int] = {}

    def add_stacks(self, node: int, answer: RanksByStack) -> None:
        """Store the Python stack traces that one node has sent, by rank."""
        by_rank = self.stacks_by_node[node] = {}
        for stack, ranks in answer.ranks_by_stack.items():
            by_rank.update(dict.fromkeys(ranks, self._interned.setdefault(stack, stack)))
        self._nodes_by_rank.update(dict.fromkeys(by_rank, node))

    def ranks_by_stack(self, running: Mapping[int, int]) -> list[tuple[str, list[int]]]:
        """Return each distinct stack and its ranks, commonest first. `running` has task bits."""
        job, tasks = self._job, range(self._job.tasks_per_node)
        stacks: dict[int, str] = {}
        for node, bits in running.items():
            answer = self.stacks_by_node.get(node, {})
            if not (job.nested and answer):
                ranks = (node * job.ranks_per_node + task for task in tasks if bits >> task & 1)
                stacks.update(dict.fromkeys(ranks, ""))
            stacks.update(answer)
        by_stack = collections.defaultdict(list)
        for rank in sorted(stacks):
            by_stack[stacks[rank] or _NO_STACK].append(rank)
        return sorted(by_stack.items(), key=lambda group: -len(group[1]))

    def conclude(self, running: Mapping[int, int]) -> "HangReport":
        """Return what to say of the stall, and the outcome if it ends the job."""
        groups, holdup = self.ranks_by_stack(running), self.stall.holdup or Holdup()
        tasks = len(self._job.hosts) * self._job.tasks_per_node
        ended = tasks - sum(bits.bit_count() for bits in running.values())
        if ended and holdup.has_waiting_ranks and not (holdup.culprits or self._job.nested):
            waiting = sorted(rank for _, ranks in groups for rank in ranks)
            holdup = _after_others_ended(holdup, waiting, tasks)
        # Where the facts single out nobody, the few whose stack differs are a guess.
        rare = (ranks for _, ranks in groups if len(ranks) < len(groups[0][1]))
        odd = holdup.culprits or sorted(rank for ranks in rare for rank in ranks)
        why, finding, symptom = self.stall.why, holdup.finding, None
        if odd:
            why += f"; the odd one out is {self.describe_ranks(odd)}"
            finding = finding.replace("{}", self.describe_ranks(odd))
            symptom = FailureSymptom(frozenset(odd), "hung")
        elif ended:
            why += f"; {ended} of the ranks had already ended, with 0"
        blamed = self._hosts_of(odd) if holdup.is_nodes_fault else []
        if len(blamed) > max(1, len(self._job.hosts) / 2):  # As when a file system hangs.
            blamed = []
        odd_set = set(odd)
        of_odd = [group for group in groups if not odd_set.isdisjoint(group[1])]
        return HangReport(
            LaunchOutcome(HUNG_STATUS, why, "hung", blamed, symptom=symptom),
            " ".join(filter(None, [f"There was {self.stall.why}.", finding])),
            self._format_stacks(groups, of_odd),
            place=(of_odd or groups)[0][0],
        )

    def _format_stacks(
        self, groups: list[tuple[str, list[int]]], wanted: Sequence[tuple[str, list[int]]] = ()
    ) -> str:
        """Return stacks as text, with their ranks. If some must be left out, `wanted` are kept."""
        shown, first_ranks = groups, {ranks[0] for _, ranks in wanted}
        if len(groups) > _MAX_STACKS_SHOWN:
            wanted_last = sorted(groups[1:], key=lambda group: group[1][0] in first_ranks)
            shown = [groups[0], *wanted_last[1 - _MAX_STACKS_SHOWN :]]
        text = "".join(f"{self.describe_ranks(ranks)}:\n{stack}" for stack, ranks in shown)
        return text + (f"and {len(groups) - len(shown)} other stacks\n" if shown != groups else "")

    def _hosts_of(self, ranks: Sequence[int]) -> list[str]:
        hosts, per_node = self._job.hosts, self._job.ranks_per_node
        nodes = (self._nodes_by_rank.get(rank, rank // per_node) for rank in ranks)
        return list(dict.fromkeys(hosts[min(node, len(hosts) - 1)] for node in nodes))

    def describe_ranks(self, ranks: Sequence[int]) -> str:
        """Name ranks and their nodes, as in `4 ranks (0-3) on n[1-2]`."""
        hosts = abbreviate_hosts(self._hosts_of(ranks))
        return f"{format_rank_bitmask(ranks_to_bitmask(ranks))} on {hosts}"


class HangReport(NamedTuple):
    """The result of a `HangInvestigation`: the outcome, and the text to print."""

    outcome: LaunchOutcome
    summary: str
    stacks: str
    place: str
    """The stack of the rank at fault, by which a pause that comes again is recognised."""
