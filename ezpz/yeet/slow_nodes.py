"""Finds the nodes that slow a broadcast down, from the rates that the nodes report. It does no I/O.

A connection lags if it has chunks to carry and carries them at a fraction of the usual rate. Nodes
below it only wait, so they are never blamed. Of its two ends the receiver is suspected first, since
that can be tested with other parents. The sender is blamed only if the receiver has shown that it
can do better, or if all that the sender's children have in common is the sender.
"""

import collections
from typing import NamedTuple

from ezpz.control.messages import BroadcastRates
from ezpz.yeet.chunks import STRIPES
from ezpz.yeet.trees import SOURCE, BroadcastTrees, Edge

# As shares of a node's usual speed. A healthy connection has a half.
_LAGGING = 1 / 5
_HEALTHY = 1 / 3
# For the reports of the other nodes concerned.
_SETTLE_SECONDS = 0.15
# A healthy connection dips for a window or two, as when its node starts to send.
_DIP_SECONDS = 1
_EVIDENCE_SECONDS = 2
_CLEARLY = 2
# The usual speed is what one node in so many has reached.
_ONE_IN = 8


class SlowNode(NamedTuple):
    """A node that slows a broadcast down, with its rate, and whether it is slow to send."""

    node: int
    rate: float
    """In bytes a second."""
    is_sending: bool = False


class SlowNodeDetector:
    """Keeps each node's latest transfer rates, and tells which nodes are slow."""

    def __init__(self, trees: BroadcastTrees, root: int | None) -> None:
        self._trees, self._root = trees, root
        self.reports: dict[int, BroadcastRates] = {}
        """Each node's latest rates, from its present parents."""
        self._heard_at: dict[int, float] = {}
        self._busy: set[int] = set()
        self._peaks: dict[int, float] = {}
        self._acquitted: set[int] = set()
        self._other_ends: dict[int, list[SlowNode]] = collections.defaultdict(list)
        """Who is at fault if a suspected receiver is not."""
        self._has_new_peaks = False
        self._common = self._from_top = self._from_source = 0.0
        self._from_source_at = -float("inf")

    @property
    def usual_rate(self) -> float:
        """The transfer rate that a healthy node reaches in this broadcast, in bytes a second."""
        return max(self._common, self._from_top, self._from_source)

    def record_rates(self, node: int, report: BroadcastRates, now: float) -> None:
        """Record the download rates that a node has reported."""
        self.reports[node], self._heard_at[node] = report, now
        if any(report.is_busy):
            self._busy.add(node)
        else:
            self._busy.discard(node)
        if node != self._root and sum(report.rates) > self._peaks.get(node, 0):
            self._peaks[node], self._has_new_peaks = sum(report.rates), True

    def record_source_rate(self, rate: float, now: float) -> None:
        """Record the measured rate of a download straight from the broadcast's head node."""
        self._from_source, self._from_source_at = rate, now

    def discard_rates(self, node: int) -> None:
        """Drop a node's reported rates, which are outdated once it receives from other nodes."""
        self.reports.pop(node, None)
        self._busy.discard(node)

    def link_rate(self, edge: Edge) -> float:
        """Return a connection's latest rate in bytes a second, or 0 if it has no report."""
        node, stripe = edge
        return self.reports[node].rates[stripe] if node in self.reports else 0

    def is_link_busy(self, edge: Edge) -> bool:
        """Whether a connection has had chunks to carry for most of the time."""
        node, stripe = edge
        return node in self.reports and self.reports[node].is_busy[stripe]

    def is_link_lagging(self, edge: Edge) -> bool:
        """Whether a connection has chunks to carry, and carries them far below the usual rate."""
        return self.is_link_busy(edge) and self.link_rate(edge) < _LAGGING * self.usual_rate

    def is_healthy(self, node: int) -> bool:
        """Whether a node receives at a good share of the usual rate."""
        return node in self.reports and sum(self.reports[node].rates) >= _HEALTHY * self.usual_rate

    def has_recovered(self, node: int) -> bool:
        """Whether a node once found slow now receives well, allowing for its shared senders."""
        if node in self.reports and sum(self.reports[node].rates) >= _LAGGING * self.usual_rate:
            self._acquitted.add(node)
            return True
        return False

    def find_slow_nodes(self, now: float) -> list[SlowNode]:
        """Return the nodes whose reported transfer rates show that they slow the broadcast down."""
        if self._has_new_peaks:
            peaks = sorted(self._peaks.values(), reverse=True)
            self._common, self._has_new_peaks = peaks[len(peaks) // _ONE_IN], False
        first = self._trees.children_of([SOURCE, self._root])
        top = [edge for edge in first if edge[0] in self.reports]
        if len(top) == STRIPES:  # Those few may be all that have had a chance.
            self._from_top = sum(map(self.link_rate, top))
        blames = []
        for node in self._busy:
            was_healthy = self._peaks.get(node, 0) >= _HEALTHY * self.usual_rate
            patience = _DIP_SECONDS if was_healthy else _SETTLE_SECONDS
            if now - self._heard_at[node] >= patience and node not in self._trees.demoted:
                edges = ((node, stripe) for stripe in range(STRIPES))
                blames += [self._blame(edge, now) for edge in edges if self.is_link_lagging(edge)]
        for node in self._acquitted & self._other_ends.keys():
            blames += self._other_ends.pop(node)
        present = (blame for blame in blames if blame and blame.node in self._trees.members)
        return list({blame.node: blame for blame in present}.values())

    def _has_more_to_give(self, parent: int, edge: Edge) -> bool:
        """Whether a parent is known to have a stripe, or to get it much faster than `edge` does."""
        if self._trees.members[parent].is_whole:
            return True
        inflow = (parent, edge[1])
        is_idle = not self.link_rate(inflow) and not self.is_link_busy(inflow)
        is_complete = is_idle and self.is_healthy(parent)
        return is_complete or self.link_rate(inflow) > _CLEARLY * self.link_rate(edge)

    def _blame(self, edge: Edge, now: float) -> SlowNode | None:
        node, stripe = edge
        rates = self.reports[node].rates
        if (parent := self._trees.members[node].parents[stripe]) is None:
            return None
        receiver, above = SlowNode(node, sum(rates)), self._trees.members[parent]
        siblings = above.children - {edge}
        if parent == SOURCE:  # It cannot be replaced, and its file system may be slow.
            is_at_fault = not self.is_healthy(node) and self._is_source_fast(siblings, now)
            return receiver if is_at_fault else None
        have_reported = all(sibling in self.reports for sibling, _ in siblings)
        is_clear = have_reported and self._has_more_to_give(parent, edge)
        if not is_clear and now - self._heard_at[node] < _EVIDENCE_SECONDS:
            return None

        sent = sum(map(self.link_rate, (*above.children, *above.demoted)))
        if sent < _HEALTHY * self.usual_rate and all(map(self.is_link_lagging, siblings)):
            sender = SlowNode(parent, sent, is_sending=True)
            is_other_fine = not self.is_link_lagging((node, 1 - stripe))
            is_only_this = is_other_fine and (siblings or not rates[stripe])
            if self.is_healthy(node) or node in self._acquitted or is_only_this:
                return sender
            self._other_ends[node].append(sender)
        return None if self.is_healthy(node) else receiver

    def _is_source_fast(self, others: set[Edge], now: float) -> bool:
        rates = list(map(self.link_rate, others))
        if now - self._from_source_at < _EVIDENCE_SECONDS:
            rates.append(self._from_source)
        return max(rates, default=0) >= _HEALTHY * self.usual_rate


# The node that checks may be slow itself.
_MOST_AT_THE_START = 3
_FULL_LINKS_SHARE = 0.9
_FAR_FASTER = 5
_LONGEST_CHECK_SECONDS = 2
_AGAIN_SECONDS = 3
_FEW_NODES = 4
# Two nodes are seldom slow alike, so that is checked only if the check is a sliver of the time.
_LONG_SECONDS = 20


class SourceSpeedCheck:
    """Tests whether the nodes fed directly by a broadcast's source are slowing all the others.

    If the source's children are slow, all nodes are equally slow, and none stands out. So for a
    moment one more node takes half its chunks from the source. If the source's link was full,
    that node gets less than they did, and it never makes up for the half second that it lost.
    """

    def __init__(
        self, trees: BroadcastTrees, detector: SlowNodeDetector, root: int | None, size: int
    ) -> None:
        self._trees, self._detector, self._root, self._size = trees, detector, root, size
        self._edge: Edge | None = None
        self._used: set[int] = set()
        self._checks_left = _MOST_AT_THE_START
        self._began = -float("inf")
        self._rate_before = 0.0

    def parents_of(self, node: int) -> list[int | None]:
        """Return the nodes that send to a node, one being the source during its speed test."""
        parents = list(self._trees.members[node].parents)
        if self._edge and self._edge[0] == node:
            parents[self._edge[1]] = SOURCE
        return parents

    def record_if_test_result(self, node: int, report: BroadcastRates, now: float) -> bool:
        """Record a node's rates if they are the speed test's result, and say whether they are."""
        if not self._edge or self._edge[0] != node:
            return False
        rate = report.rates[self._edge[1]]
        self._detector.record_source_rate(rate, now)
        if not _FULL_LINKS_SHARE < rate / self._rate_before < _FAR_FASTER:
            self._checks_left = 0
        self._end()
        return True

    def start_or_end_test(self, now: float) -> None:
        """Start a speed test of the broadcast's source if one is due, or end an overdue one."""
        if self._edge:
            if now - self._began > _LONGEST_CHECK_SECONDS:
                self._end()
            return
        detector = self._detector
        top = self._trees.children_of([SOURCE, self._root])
        if self._root in self._trees.unfinished and self._root is not None:
            top += [(self._root, stripe) for stripe in range(STRIPES)]
        busy = list(filter(detector.is_link_busy, top))
        rates = list(map(detector.link_rate, busy))
        is_in_doubt = now - self._began > _AGAIN_SECONDS and any(map(detector.is_link_lagging, top))
        if any(rates) and (is_in_doubt or (self._checks_left > 0 and self._is_worth_it(busy))):
            self._edge = self._choose(top)
        if self._edge:
            self._began, self._rate_before = now, min(filter(None, rates))
            self._checks_left -= 1
            self._used.add(self._edge[0])
            self._trees.changed.add(self._edge[0])

    def _is_worth_it(self, busy: list[Edge]) -> bool:
        slowest = min(map(self._detector.link_rate, busy))
        hangs_on_one = len(busy) == STRIPES and len({node for node, _ in busy}) == 1
        return hangs_on_one or self._size / STRIPES > _LONG_SECONDS * slowest

    def _choose(self, top: list[Edge]) -> Edge | None:
        """Return a connection that waits for its parent. If none does, nothing holds them back."""
        unfit = {node for node, _ in top} | self._used | self._trees.demoted
        is_small = len(self._trees.unfinished) <= _FEW_NODES
        for node, report in self._detector.reports.items():
            for stripe in range(STRIPES):
                if node not in unfit and (is_small or not report.is_busy[stripe]):
                    return node, stripe
        return None

    def _end(self) -> None:
        assert self._edge
        self._trees.changed.add(self._edge[0])
        self._edge = None
