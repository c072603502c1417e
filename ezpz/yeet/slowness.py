"""Finds the node at fault for a slow connection, from the paces that nodes report.

A connection drags if it has chunks to carry and carries them at a fraction of what nodes here can
take. Those below it only wait, so they are never blamed. Of its two ends the receiver is suspected
first, since that can be tested with other parents. The sender is blamed only if the receiver has
shown that it can do better, or if all that the sender's children have in common is the sender.
"""

import collections
from typing import NamedTuple

from ezpz.control.messages import Pace
from ezpz.yeet.topology import STRIPES
from ezpz.yeet.trees import SOURCE, Edge, Trees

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


class Blame(NamedTuple):
    node: int
    rate: float
    """In bytes a second."""
    is_sending: bool = False


class Slowness:
    def __init__(self, trees: Trees, root: int | None) -> None:
        self._trees, self._root = trees, root
        self.paces: dict[int, Pace] = {}
        """For each node's present parents."""
        self._heard_at: dict[int, float] = {}
        self._busy: set[int] = set()
        self._peaks: dict[int, float] = {}
        self._acquitted: set[int] = set()
        self._other_ends: dict[int, list[Blame]] = collections.defaultdict(list)
        """Who is at fault if a suspected receiver is not."""
        self._has_new_peaks = False
        self._common = self._from_top = self._from_source = 0.0
        self._from_source_at = -float("inf")

    @property
    def usual(self) -> float:
        """A node's speed, in bytes a second."""
        return max(self._common, self._from_top, self._from_source)

    def hear(self, node: int, pace: Pace, now: float) -> None:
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

    def find(self, now: float) -> list[Blame]:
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

    def _blame(self, edge: Edge, now: float) -> Blame | None:
        node, stripe = edge
        rates = self.paces[node].rates
        if (parent := self._trees.members[node].parents[stripe]) is None:
            return None
        receiver, above = Blame(node, sum(rates)), self._trees.members[parent]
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
            sender = Blame(parent, sent, is_sending=True)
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
