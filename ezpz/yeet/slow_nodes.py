"""Finds out whether the top of the trees holds everyone back.

If the source's children are slow, all nodes are equally slow, and no pace stands out. So for a
moment one more node takes a stripe straight from the source. If the source's link was full, that
node gets less than they did, and it never makes up for the half second that it lost.
"""

import collections
from typing import NamedTuple

from ezpz.control.messages import BroadcastRates
from ezpz.yeet.chunks import STRIPES
from ezpz.yeet.trees import SOURCE, BroadcastTrees, Edge

# As shares of a node's usual speed. A healthy connection has a half.
_DRAGGING = 1 / 5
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
    node: int
    rate: float
    """In bytes a second."""
    is_sending: bool = False


class SlowNodeDetector:
    def __init__(self, trees: BroadcastTrees, root: int | None) -> None:
        self._trees, self._root = trees, root
        self.paces: dict[int, BroadcastRates] = {}
        """For each node's present parents."""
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
    def usual(self) -> float:
        """A node's speed, in bytes a second."""
        return max(self._common, self._from_top, self._from_source)

    def hear(self, node: int, pace: BroadcastRates, now: float) -> None:
        self.paces[node], self._heard_at[node] = pace, now
        if any(pace.is_busy):
            self._busy.add(node)
        else:
            self._busy.discard(node)
        if node != self._root and sum(pace.rates) > self._peaks.get(node, 0):
            self._peaks[node], self._has_new_peaks = sum(pace.rates), True

    def hear_of_source(self, rate: float, now: float) -> None:
        """A node has got so much straight from the source, beside the source's own children."""
        self._from_source, self._from_source_at = rate, now

    def forget(self, node: int) -> None:
        self.paces.pop(node, None)
        self._busy.discard(node)

    def drags(self, edge: Edge) -> bool:
        node, stripe = edge
        pace = self.paces.get(node)
        return bool(pace and pace.is_busy[stripe] and pace.rates[stripe] < _DRAGGING * self.usual)

    def is_healthy(self, node: int) -> bool:
        return node in self.paces and sum(self.paces[node].rates) >= _HEALTHY * self.usual

    def acquits(self, node: int) -> bool:
        """A guest shares its host with others, so less will do."""
        if node in self.paces and sum(self.paces[node].rates) >= _DRAGGING * self.usual:
            self._acquitted.add(node)
            return True
        return False

    def find(self, now: float) -> list[SlowNode]:
        if self._has_new_peaks:
            peaks = sorted(self._peaks.values(), reverse=True)
            self._common, self._has_new_peaks = peaks[len(peaks) // _ONE_IN], False
        top = [edge for edge in self._trees.fed_by([SOURCE, self._root]) if edge[0] in self.paces]
        if len(top) == STRIPES:  # Those few may be all that have had a chance.
            self._from_top = sum(self.paces[node].rates[stripe] for node, stripe in top)
        settled = (
            node for node in self._busy if now - self._heard_at[node] >= self._patience(node)
        )
        edges = (
            (node, stripe)
            for node in settled
            if node not in self._trees.guests
            for stripe in range(STRIPES)
        )
        blames = [self._blame(edge, now) for edge in edges if self.drags(edge)]
        for node in self._acquitted & self._other_ends.keys():
            blames += self._other_ends.pop(node)
        present = (blame for blame in blames if blame and blame.node in self._trees.members)
        return list({blame.node: blame for blame in present}.values())

    def _patience(self, node: int) -> float:
        was_healthy = self._peaks.get(node, 0) >= _HEALTHY * self.usual
        return _DIP_SECONDS if was_healthy else _SETTLE_SECONDS

    def _has_more_to_give(self, parent: int, edge: Edge) -> bool | None:
        """Whether the stripe reaches it much faster than it goes on. None: it has not said yet."""
        node, stripe = edge
        if self._trees.members[parent].is_whole:
            return True
        if parent not in self.paces:
            return None
        pace = self.paces[parent]
        is_complete = (
            not pace.rates[stripe] and not pace.is_busy[stripe] and self.is_healthy(parent)
        )
        return is_complete or pace.rates[stripe] > _CLEARLY * self.paces[node].rates[stripe]

    def _blame(self, edge: Edge, now: float) -> SlowNode | None:
        node, stripe = edge
        rates = self.paces[node].rates
        if (parent := self._trees.members[node].parents[stripe]) is None:
            return None
        receiver, above = SlowNode(node, sum(rates)), self._trees.members[parent]
        siblings = above.children - {edge}
        if parent == SOURCE:  # It cannot be replaced, and its file system may be slow.
            is_at_fault = not self.is_healthy(node) and self._is_source_fast(siblings, now)
            return receiver if is_at_fault else None
        is_clear = self._has_more_to_give(parent, edge) and all(
            n in self.paces for n, _ in siblings
        )
        if not is_clear and now - self._heard_at[node] < _EVIDENCE_SECONDS:
            return None

        served = (*above.children, *above.guests)
        sent = sum(self.paces[one].rates[own] for one, own in served if one in self.paces)
        if sent < _HEALTHY * self.usual and all(map(self.drags, siblings)):
            sender = SlowNode(parent, sent, is_sending=True)
            is_only_this = not self.drags((node, 1 - stripe)) and (siblings or not rates[stripe])
            if self.is_healthy(node) or node in self._acquitted or is_only_this:
                return sender
            self._other_ends[node].append(sender)
        return None if self.is_healthy(node) else receiver

    def _is_source_fast(self, others: set[Edge], now: float) -> bool:
        rates = [self.paces[node].rates[stripe] for node, stripe in others if node in self.paces]
        if now - self._from_source_at < _EVIDENCE_SECONDS:
            rates.append(self._from_source)
        return max(rates, default=0) >= _HEALTHY * self.usual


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
    def __init__(
        self, trees: BroadcastTrees, slowness: SlowNodeDetector, root: int | None, size: int
    ) -> None:
        self._trees, self._slowness, self._root, self._size = trees, slowness, root, size
        self._edge: Edge | None = None
        self._used: set[int] = set()
        self._checks_left = _MOST_AT_THE_START
        self._began = -float("inf")
        self._rate_before = 0.0

    def parents_of(self, node: int) -> list[int | None]:
        parents = list(self._trees.members[node].parents)
        if self._edge and self._edge[0] == node:
            parents[self._edge[1]] = SOURCE
        return parents

    def takes(self, node: int, pace: BroadcastRates, now: float) -> bool:
        """Return whether this pace is the check's result."""
        if not self._edge or self._edge[0] != node:
            return False
        rate = pace.rates[self._edge[1]]
        self._slowness.hear_of_source(rate, now)
        if not _FULL_LINKS_SHARE < rate / self._rate_before < _FAR_FASTER:
            self._checks_left = 0
        self._end()
        return True

    def advance(self, now: float) -> None:
        if self._edge:
            if now - self._began > _LONGEST_CHECK_SECONDS:
                self._end()
            return
        slowness, paces = self._slowness, self._slowness.paces
        top = self._trees.fed_by([SOURCE, self._root])
        if self._root in self._trees.unfinished and self._root is not None:
            top += [(self._root, stripe) for stripe in range(STRIPES)]
        busy = [
            (node, stripe) for node, stripe in top if node in paces and paces[node].is_busy[stripe]
        ]
        rates = [paces[node].rates[stripe] for node, stripe in busy]
        is_in_doubt = now - self._began > _AGAIN_SECONDS and any(map(slowness.drags, top))
        if any(rates) and (is_in_doubt or (self._checks_left > 0 and self._is_worth_it(busy))):
            self._edge = self._choose(top)
        if self._edge:
            self._began, self._rate_before = now, min(filter(None, rates))
            self._checks_left -= 1
            self._used.add(self._edge[0])
            self._trees.changed.add(self._edge[0])

    def _is_worth_it(self, busy: list[Edge]) -> bool:
        slowest = min(self._slowness.paces[node].rates[stripe] for node, stripe in busy)
        hangs_on_one = len(busy) == STRIPES and len({node for node, _ in busy}) == 1
        return hangs_on_one or self._size / STRIPES > _LONG_SECONDS * slowest

    def _choose(self, top: list[Edge]) -> Edge | None:
        """Return a connection that waits for its parent. If none does, nothing holds them back."""
        unfit = {node for node, _ in top} | self._used | self._trees.guests
        is_small = len(self._trees.unfinished) <= _FEW_NODES
        for node, pace in self._slowness.paces.items():
            for stripe in range(STRIPES):
                if node not in unfit and (is_small or not pace.is_busy[stripe]):
                    return node, stripe
        return None

    def _end(self) -> None:
        assert self._edge
        self._trees.changed.add(self._edge[0])
        self._edge = None
