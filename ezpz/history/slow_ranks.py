"""Decides which ranks are steadily slower than the rest, from their time outside collectives.

Each rank compares itself with the mean of all, so no rank keeps a list of the others' times.
"""

import collections
import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from ezpz.cluster.hosts import compress_hostlist

_SLOW_RATIO = 1.1
_FEWEST_SAMPLES, _MOST_SAMPLES = 12, 64
_SHORTEST_SAMPLE_SECONDS = 0.01
_SIGMAS = 3
# Slow ranks hardly count in the mean, or a slow half would hide itself.
_SUSPECT_RATIO, _SUSPECT_WEIGHT = 1.05, 0.01
_MOST_NAMED = 32
_UPDATES_BEFORE_WARNING = 10


class SlowRank(NamedTuple):
    """A rank that takes `ratio` times as long as the others outside collectives."""

    ratio: float
    rank: int
    host: str
    ranks_on_host: int


class RankComputeTimes(NamedTuple):
    """Some ranks' weighted time outside collectives in one step, and the slow ones among them."""

    weighted_seconds: float = 0
    weight: float = 0
    slow: tuple[SlowRank, ...] = ()

    def merged(self, other: "RankComputeTimes") -> "RankComputeTimes":
        """Combine the compute times and slow ranks of two sets of ranks, as in a reduction."""
        return RankComputeTimes(
            self.weighted_seconds + other.weighted_seconds,
            self.weight + other.weight,
            tuple(sorted(self.slow + other.slow, reverse=True)[:_MOST_NAMED]),
        )


class SlowRankDetector:
    """Decides on one rank whether that rank is steadily slower than the others."""

    def __init__(self, rank: int, host: str, ranks_on_host: int) -> None:
        self._identity = (rank, host, ranks_on_host)
        self._ratios: collections.deque[float] = collections.deque(maxlen=_MOST_SAMPLES)
        self._own_seconds = self._others_seconds = 0.0
        self._weight = 1.0
        self._slow: tuple[SlowRank, ...] = ()

    @property
    def has_enough_samples(self) -> bool:
        """Whether enough steps were timed to call the rank slow or not."""
        return len(self._ratios) >= _FEWEST_SAMPLES

    def own_compute_time(self, busy_seconds: float | None) -> RankComputeTimes:
        """Return this rank's weighted compute time in a step; `busy_seconds` is None if untimed."""
        if busy_seconds is None:
            return RankComputeTimes(slow=self._slow)
        return RankComputeTimes(busy_seconds * self._weight, self._weight, self._slow)

    def compare_with_other_ranks(self, own: RankComputeTimes, everyone: RankComputeTimes) -> None:
        """Compare this rank's compute time in a step with all ranks', and judge if it is slow."""
        others_weight = everyone.weight - own.weight
        if not own.weight or others_weight < _SUSPECT_WEIGHT / 2:
            return
        self._own_seconds += own.weighted_seconds / own.weight
        self._others_seconds += (everyone.weighted_seconds - own.weighted_seconds) / others_weight
        if max(self._own_seconds, self._others_seconds) >= _SHORTEST_SAMPLE_SECONDS:
            self._ratios.append(self._own_seconds / max(self._others_seconds, 1e-6))
            self._own_seconds = self._others_seconds = 0.0
            self._judge()

    def _judge(self) -> None:
        count, typical = len(self._ratios), statistics.median(self._ratios)
        self._weight = _SUSPECT_WEIGHT if count > 3 and typical > _SUSPECT_RATIO else 1.0
        # A sign test: by chance, a rank is the slower in half of the samples.
        slower = sum(ratio > 1 for ratio in self._ratios)
        is_steady = self.has_enough_samples and 2 * slower - count >= _SIGMAS * math.sqrt(count)
        is_slow = is_steady and typical >= _SLOW_RATIO
        self._slow = (SlowRank(typical, *self._identity),) if is_slow else ()


class SlowRankTally:
    """Counts on rank 0 in how many `History.update` calls each rank was a straggler."""

    def __init__(self) -> None:
        self._updates = 0
        self._times: collections.Counter[int] = collections.Counter()
        self._latest: dict[int, SlowRank] = {}
        self._current: set[int] = set()

    def add(self, slow: Iterable[SlowRank]) -> dict[str, str]:
        """Count the ranks that were slow in one step. Describe them if a warning is now due."""
        self._updates += 1
        named = {each.rank: each for each in slow}
        self._current = set(named)
        self._latest |= named
        self._times.update(self._current)
        is_due = any(self._times[rank] == _UPDATES_BEFORE_WARNING for rank in named)
        return _describe(named.values()) if is_due else {}

    def describe_slow_ranks(self) -> dict[str, str]:
        """Describe the ranks that are slow now, or were for a quarter of the run."""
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
