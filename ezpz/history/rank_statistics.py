"""What the ranks tell each other in an update: one message up the tree, and one down."""

import functools
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ezpz.distributed import world
from ezpz.distributed.busy_time import BusyInterval, time_waits_in_models, waiting_for_ranks
from ezpz.distributed.collective_schedule import StepPhase, join_pending_collectives
from ezpz.distributed.tcp_tree import RankMissing, TcpTree, get_tcp_tree
from ezpz.history.slow_ranks import BusyTimeReport, SlowRankDetector, SlowRankTally
from ezpz.log import get_logger
from ezpz.utils.formatting import STATISTICS

# MERGED ezpz.history.moments
# Mean, max, min and standard deviation, in a form that merges.

Keys = tuple[str, ...]

# The values of a key that no rank gave, by row.
_ABSENT = (0, 0, 0, -np.inf, np.inf)


class Moments(NamedTuple):
    keys: Keys
    rows: NDArray[np.float64]
    """For each key: the count, sum, sum of squared deviations, maximum and minimum."""

    @classmethod
    def of(cls, scalars: Mapping[str, float]) -> "Moments":
        rows = np.empty((len(_ABSENT), len(scalars)))
        rows[:] = list(scalars.values())
        rows[0], rows[2] = 1, 0
        return cls(tuple(scalars), rows)

    def merged(self, other: "Moments") -> "Moments":
        """Each key's moments are over the ranks that gave it."""
        keys = tuple(dict.fromkeys(self.keys + other.keys))
        first, second = self._spread_over(keys), other._spread_over(keys)
        with np.errstate(all="ignore"):
            rows = first + second
            # Chan's formula. The mean of squares would lose a spread of 1 around 1e9.
            gap = first[1] / first[0] - second[1] / second[0]
            pairs = first[0] * second[0]
            rows[2] += np.where(pairs, gap * gap * pairs / rows[0], 0)
        np.maximum(first[3], second[3], out=rows[3])
        np.minimum(first[4], second[4], out=rows[4])
        return Moments(keys, rows)

    def _spread_over(self, keys: Keys) -> NDArray[np.float64]:
        if keys == self.keys:
            return self.rows
        columns = {key: index for index, key in enumerate(keys)}
        rows = np.repeat(np.array(_ABSENT)[:, None], len(keys), axis=1)
        rows[:, [columns[key] for key in self.keys]] = self.rows
        return rows

    def statistics(self) -> dict[str, float]:
        count, total, squares, highest, lowest = self.rows
        # Rounding must not give equal values a spread.
        are_equal = lowest == highest
        mean = np.where(are_equal, lowest, total / count)
        std = np.where(are_equal, 0, np.sqrt(squares / count))
        values = np.array([mean, highest, lowest, std]).T.ravel().tolist()
        return dict(zip(_statistic_names(self.keys), values, strict=True))


@functools.lru_cache(maxsize=256)
def _statistic_names(keys: Keys) -> list[str]:
    return [f"{key}/{statistic}" for key in keys for statistic in STATISTICS]


# MERGED ezpz.history.statistics
# What the ranks tell each other in an update: one message up the tree, and one down.

logger = get_logger(__name__)

_PURPOSE = "History.update"
# Looking for a model takes a tenth of a second.
_UPDATES_THAT_LOOK = (1, 4, 32, 256)
# No step and two that differ are all that a verdict needs.
_MOST_STEPS = 3


class _Message(NamedTuple):
    """From a subtree. `calls` and `steps` have a few distinct values, each with a rank."""

    calls: dict[int, int]
    steps: dict[int | None, int]
    moments: Moments
    pace: BusyTimeReport

    def merged(self, other: "_Message") -> "_Message":
        calls, steps = dict(self.calls), dict(self.steps)
        for call, rank in other.calls.items():
            if len(calls) < 2:
                calls.setdefault(call, rank)
        for step, rank in other.steps.items():
            if len(steps) < _MOST_STEPS:
                steps.setdefault(step, rank)
        moments, pace = self.moments.merged(other.moments), self.pace.merged(other.pace)
        return _Message(calls, steps, moments, pace)


class StatisticsExchange:
    """All the updates of a process, of whichever History."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._calls: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._callers = self._updates = 0
        self._steps_have_agreed = self._sees_model = False
        self._pace = SlowRankDetector(rank, world.get_hostname(), world.ranks_per_node())
        self._findings = SlowRankTally()
        self._interval: BusyInterval | None = None
        self._busy_seconds: float | None = None
        self._statistics: dict[str, float] = {}

    def __enter__(self) -> "StatisticsExchange":
        """An update is no part of a rank's work, since rank 0 alone writes it down."""
        # The interval before the last, which the device has surely passed on all ranks.
        self._busy_seconds = self._interval.busy_seconds() if self._interval else None
        self._interval = waiting_for_ranks.end_interval()
        return self

    def __exit__(self, *_: object) -> None:
        self._updates += 1
        if not self._sees_model and self._updates in _UPDATES_THAT_LOOK:
            self._sees_model = time_waits_in_models()
        waiting_for_ranks.begin_interval()

    def statistics(
        self, caller: object, scalars: Mapping[str, float], step: int | None, timeout: float
    ) -> dict[str, float]:
        """Return `key/mean` and the like on rank 0, and nothing elsewhere."""
        if caller not in self._calls:
            self._calls[caller] = self._callers << 32
            self._callers += 1
        call = self._calls[caller] = self._calls[caller] + 1
        pace = self._pace.report(self._busy_seconds)
        own = _Message({call: self._rank}, {step: self._rank}, Moments.of(scalars), pace)
        join_pending_collectives(_PURPOSE, StepPhase.PASSING_BY)
        answer = get_tcp_tree(_PURPOSE).exchange(own, _Message.merged, self._decide, timeout)
        if isinstance(answer, str):
            raise RankMissing(f"every rank must call {_PURPOSE}, but {answer} skipped a call")
        self._pace.compare(pace, answer)
        return self._statistics

    def _decide(self, everyone: _Message) -> BusyTimeReport | str:
        if len(everyone.calls) > 1:
            first, second = everyone.calls.values()
            return f"ranks {first} and {second} are in calls on different History objects: one"
        steps = [(rank, step) for step, rank in everyone.steps.items() if step is not None]
        # Steps that never agreed are each rank's own count, of tokens perhaps.
        if self._steps_have_agreed and len(steps) > 1:
            return "rank {} is at step {} and rank {} at step {}: one".format(*steps[0], *steps[1])
        self._steps_have_agreed |= len(steps) == len(everyone.steps) == 1
        self._statistics = everyone.moments.statistics()
        for who, how in self._findings.note(everyone.pace.slow).items():
            logger.warning("The others wait for %s: it takes %s.", who, how)
        return everyone.pace._replace(slow=())

    def slow_ranks(self) -> dict[str, str]:
        """Return a section of the report."""
        if slow := self._findings.steady():
            return slow
        if not self._sees_model:
            return {"not measured": "no DDP or FSDP2 model was seen"}
        if not self._pace.has_judged:
            return {"not measured": "too few steps were timed"}
        return {"none": "no rank is steadily slower than the others"}


_exchanges: weakref.WeakKeyDictionary[TcpTree, StatisticsExchange] = weakref.WeakKeyDictionary()


def current_statistics_exchange() -> StatisticsExchange:
    tree = get_tcp_tree(_PURPOSE)
    if tree not in _exchanges:
        _exchanges[tree] = StatisticsExchange(tree.rank)
    return _exchanges[tree]
