"""Finds out whether the top of the trees holds everyone back.

If the source's children are slow, all nodes are equally slow, and no pace stands out. So for a
moment one more node takes a stripe straight from the source. If the source's link was full, that
node gets less than they did, and it never makes up for the half second that it lost.
"""

from ezpz.control.messages import Pace
from ezpz.yeet.slowness import Slowness
from ezpz.yeet.topology import STRIPES
from ezpz.yeet.trees import SOURCE, Edge, Trees

# The node that checks may be slow itself.
_MOST_AT_THE_START = 3
_FULL_LINKS_SHARE = 0.9
_FAR_FASTER = 5
_LONGEST_SECONDS = 2
_AGAIN_SECONDS = 3
_FEW_NODES = 4
# Two nodes are seldom slow alike, so that is checked only if the check is a sliver of the time.
_LONG_SECONDS = 20


class SpotCheck:
    def __init__(self, trees: Trees, slowness: Slowness, root: int | None, size: int) -> None:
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

    def takes(self, node: int, pace: Pace, now: float) -> bool:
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
            if now - self._began > _LONGEST_SECONDS:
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
