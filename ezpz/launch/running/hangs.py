"""Reads the stacks of a hung job: folds the identical ones, and finds the rank that is behind."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ezpz.cluster.hostlist import brief
from ezpz.launch.output.transcript import name_ranks

_NO_STACK = "  (no stack: it is not Python, or is stopped, or its node did not answer)\n"
_WAITS_FOR_OTHERS = re.compile(r"torch/distributed/|torch/nn/parallel/|ezpz/distributed/")
_MAX_SHOWN = 8


class Hang(NamedTuple):
    report: str
    odd_ranks: Sequence[int]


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
        groups = [
            groups[0],
            *sorted(groups[1:], key=lambda group: group[1] in odd)[1 - _MAX_SHOWN :],
        ]
    report = "".join(f"{where(ranks, hosts, per_node)}:\n{stack}" for stack, ranks in groups)
    if hidden := len(by_stack) - len(groups):
        report += f"and {hidden} other stacks\n"
    return Hang(report, sorted(rank for ranks in odd for rank in ranks))


def hosts_of(ranks: Sequence[int], hosts: Sequence[str], per_node: int) -> list[str]:
    return list(dict.fromkeys(hosts[min(rank // per_node, len(hosts) - 1)] for rank in ranks))


def where(ranks: Sequence[int], hosts: Sequence[str], per_node: int) -> str:
    return f"{name_ranks(ranks)} on {brief(hosts_of(ranks, hosts, per_node))}"
