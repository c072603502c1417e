"""Reads the stacks of a hung job: folds the identical ones, and finds the rank that is behind."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ezpz.cluster.hostlist import brief
from ezpz.control.messages import Stacks
from ezpz.launch.output.transcript import mask_of, name_ranks
from ezpz.launch.running.blame import Symptom
from ezpz.launch.running.verdict import HUNG_STATUS, Outcome, Roster

_NO_STACK = "  (no stack: it is not Python, or is stopped, or its node did not answer)\n"
_WAITS_FOR_OTHERS = re.compile(r"torch/distributed/|torch/nn/parallel/|ezpz/distributed/")
_MAX_SHOWN = 8


class Hang(NamedTuple):
    report: str
    odd_ranks: Sequence[int]


class Inquiry:
    """Collects the nodes' answers to one call for stacks."""

    def __init__(self, roster: Roster, why: str) -> None:
        self._roster, self.why = roster, why
        self._stacks: dict[int, dict[int, str]] = {}
        """By node and rank."""
        self._texts: dict[str, str] = {}

    def add(self, node: int, answer: Stacks) -> None:
        own = self._stacks[node] = {}
        for stack, ranks in answer.ranks_by_stack.items():
            own.update(dict.fromkeys(ranks, self._texts.setdefault(stack, stack)))

    def has_all(self, running: Mapping[int, int]) -> bool:
        return self._stacks.keys() >= running.keys()

    def conclude(self, running: Mapping[int, int]) -> tuple[Outcome, str]:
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
        report, odd_ranks = read_hang(stacks, hosts, per_node)
        why, symptom = self.why, None
        if odd_ranks:
            why += f"; the odd one out is {where(odd_ranks, hosts, per_node)}"
            symptom = Symptom(frozenset(odd_ranks), "hung")
        elif ended := len(hosts) * tasks - sum(bits.bit_count() for bits in running.values()):
            why += f"; {ended} of the ranks had already ended, with 0"
        blamed = hosts_of(odd_ranks, hosts, per_node)
        return Outcome(HUNG_STATUS, why, "hung", blamed, symptom=symptom), report


def read_hang(stacks: Mapping[int, str | None], hosts: Sequence[str], per_node: int) -> Hang:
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
    return Hang(report, sorted(rank for ranks in odd for rank in ranks))


def hosts_of(ranks: Sequence[int], hosts: Sequence[str], per_node: int) -> list[str]:
    return list(dict.fromkeys(hosts[min(rank // per_node, len(hosts) - 1)] for rank in ranks))


def where(ranks: Sequence[int], hosts: Sequence[str], per_node: int) -> str:
    return f"{name_ranks(mask_of(ranks))} on {brief(hosts_of(ranks, hosts, per_node))}"
