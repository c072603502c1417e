"""Decides which ranks are steadily slower than the rest, from their time outside collectives.

Each rank judges itself against the mean that it is told, so no rank keeps a list of all.
"""

import collections
import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from ezpz.cluster.hosts import compress_hostlist

_SLOWER = 1.1
_FEWEST_SAMPLES, _MOST_SAMPLES = 12, 64
_SHORTEST_SAMPLE_SECONDS = 0.01
_SIGMAS = 3
# Slow ranks hardly count in the mean, or a slow half would hide itself.
_LEANING, _LEANING_WEIGHT = 1.05, 0.01
_MOST_NAMED = 32
_UPDATES_BEFORE_WARNING = 10


class SlowRank(NamedTuple):
    ratio: float
    rank: int
    host: str
    ranks_on_host: int


class BusyTimeReport(NamedTuple):
    """Of some ranks, in one interval."""

    weighted_seconds: float = 0
    weight: float = 0
    slow: tuple[SlowRank, ...] = ()

    def merged(self, other: "BusyTimeReport") -> "BusyTimeReport":
        return BusyTimeReport(
            self.weighted_seconds + other.weighted_seconds,
            self.weight + other.weight,
            tuple(sorted(self.slow + other.slow, reverse=True)[:_MOST_NAMED]),
        )


class SlowRankDetector:
    def __init__(self, rank: int, host: str, ranks_on_host: int) -> None:
        self._place = (rank, host, ranks_on_host)
        self._ratios: collections.deque[float] = collections.deque(maxlen=_MOST_SAMPLES)
        self._own_seconds = self._others_seconds = 0.0
        self._weight = 1.0
        self._slow: tuple[SlowRank, ...] = ()

    @property
    def has_judged(self) -> bool:
        return len(self._ratios) >= _FEWEST_SAMPLES

    def report(self, busy_seconds: float | None) -> BusyTimeReport:
        if busy_seconds is None:
            return BusyTimeReport(slow=self._slow)
        return BusyTimeReport(busy_seconds * self._weight, self._weight, self._slow)

    def compare(self, own: BusyTimeReport, everyone: BusyTimeReport) -> None:
        others_weight = everyone.weight - own.weight
        if not own.weight or others_weight < _LEANING_WEIGHT / 2:
            return
        self._own_seconds += own.weighted_seconds / own.weight
        self._others_seconds += (everyone.weighted_seconds - own.weighted_seconds) / others_weight
        if max(self._own_seconds, self._others_seconds) >= _SHORTEST_SAMPLE_SECONDS:
            self._ratios.append(self._own_seconds / max(self._others_seconds, 1e-6))
            self._own_seconds = self._others_seconds = 0.0
            self._judge()

    def _judge(self) -> None:
        count, typical = len(self._ratios), statistics.median(self._ratios)
        self._weight = _LEANING_WEIGHT if count > 3 and typical > _LEANING else 1.0
        # A sign test: by chance, a rank is the slower in half of the samples.
        slower = sum(ratio > 1 for ratio in self._ratios)
        is_steady = self.has_judged and 2 * slower - count >= _SIGMAS * math.sqrt(count)
        self._slow = (SlowRank(typical, *self._place),) if is_steady and typical >= _SLOWER else ()


class SlowRankTally:
    """On rank 0: who was slow, and for how long."""

    def __init__(self) -> None:
        self._updates = 0
        self._times: collections.Counter[int] = collections.Counter()
        self._latest: dict[int, SlowRank] = {}
        self._current: set[int] = set()

    def note(self, slow: Iterable[SlowRank]) -> dict[str, str]:
        """Return those that have just lasted long enough for a warning."""
        self._updates += 1
        named = {each.rank: each for each in slow}
        self._current = set(named)
        self._latest |= named
        self._times.update(self._current)
        is_due = any(self._times[rank] == _UPDATES_BEFORE_WARNING for rank in named)
        return _describe(named.values()) if is_due else {}

    def steady(self) -> dict[str, str]:
        """Return those that are slow now, or were for a quarter of the run."""
        return _describe(
            slow
            for rank, slow in self._latest.items()
            if rank in self._current or 4 * self._times[rank] >= self._updates
        )


def _describe(slow: Iterable[SlowRank]) -> dict[str, str]:
    by_host = collections.defaultdict(list)
    for each in sorted(slow, key=lambda each: each.rank):
        by_host[each.host].append(each)
    lines = {}
    for host, ranks in by_host.items():
        numbers = compress_hostlist(str(each.rank) for each in ranks).strip("[]")
        if len(ranks) == 1:
            who = f"rank {numbers} on {host}"
        elif len(ranks) == ranks[0].ranks_on_host:
            who = f"node {host} (ranks {numbers})"
        else:
            who = f"ranks {numbers} on {host}"
        ratio = statistics.median(each.ratio for each in ranks)
        lines[who] = f"{ratio - 1:.0%} more time outside collectives than the others"
    return lines
