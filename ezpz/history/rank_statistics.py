"""Computes each metric's mean, max, min and standard deviation across the ranks.

An update sends one message up the ranks' TCP tree and one down. These also carry the times from
which slow ranks are found, and what is needed to notice a rank that skipped a call.
"""

import functools
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ezpz.distributed import world
from ezpz.distributed.busy_time import ComputeTimer, time_model_collectives, waiting_for_ranks
from ezpz.distributed.collective_schedule import StepPhase, join_pending_collectives
from ezpz.distributed.tcp_tree import RankSkippedCall, TcpTree, get_tcp_tree
from ezpz.history.slow_ranks import RankComputeTimes, SlowRankDetector, SlowRankTally
from ezpz.log import get_logger
from ezpz.utils.formatting import STATISTICS

logger = get_logger(__name__)

_Keys = tuple[str, ...]

_PURPOSE = "History.update"
_UPDATES_THAT_SEARCH_FOR_MODELS = (1, 4, 32, 256)  # A search takes a tenth of a second.
_MOST_STEPS = 3  # None and two different steps are enough to tell whether the ranks agree.
_ABSENT = (0, 0, 0, -np.inf, np.inf)  # The moments of a key that no rank gave.


class _Moments(NamedTuple):
    """The sums from which the statistics follow, in a form that merges across ranks."""

    keys: _Keys
    rows: NDArray[np.float64]
    """For each key: the count, sum, sum of squared deviations, maximum and minimum."""

    @classmethod
    def of(cls, scalars: Mapping[str, float]) -> "_Moments":
        rows = np.empty((len(_ABSENT), len(scalars)))
        rows[:] = list(scalars.values())
        rows[0], rows[2] = 1, 0
        return cls(tuple(scalars), rows)

    def merged(self, other: "_Moments") -> "_Moments":
        """Return the moments of both sets of ranks. A key counts only the ranks that gave it."""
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
        return _Moments(keys, rows)

    def _spread_over(self, keys: _Keys) -> NDArray[np.float64]:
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
def _statistic_names(keys: _Keys) -> list[str]:
    return [f"{key}/{statistic}" for key in keys for statistic in STATISTICS]


class _Message(NamedTuple):
    """What a subtree of ranks reports. `calls` and `steps` map a few values to a rank each."""

    calls: dict[int, int]
    steps: dict[int | None, int]
    moments: _Moments
    busy_time: RankComputeTimes

    def merged(self, other: "_Message") -> "_Message":
        calls, steps = dict(self.calls), dict(self.steps)
        for call, rank in other.calls.items():
            if len(calls) < 2:
                calls.setdefault(call, rank)
        for step, rank in other.steps.items():
            if len(steps) < _MOST_STEPS:
                steps.setdefault(step, rank)
        moments = self.moments.merged(other.moments)
        return _Message(calls, steps, moments, self.busy_time.merged(other.busy_time))


class CrossRankStatistics:
    """Computes metrics' mean, max, min and std across ranks, for every `History` of a process.

    Enter it around all of `History.update`, so that rank 0's writing does not make it look slow.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._calls: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._callers = self._updates = 0
        self._steps_have_agreed = self._sees_model = False
        self._detector = SlowRankDetector(rank, world.get_hostname(), world.ranks_per_node())
        self._tally = SlowRankTally()
        self._interval: ComputeTimer | None = None
        self._busy_seconds: float | None = None
        self._statistics: dict[str, float] = {}

    def __enter__(self) -> "CrossRankStatistics":
        # Use the interval before the last, which the GPU has surely finished on all ranks.
        self._busy_seconds = self._interval.busy_seconds() if self._interval else None
        self._interval = waiting_for_ranks.end_interval()
        return self

    def __exit__(self, *_: object) -> None:
        self._updates += 1
        if not self._sees_model and self._updates in _UPDATES_THAT_SEARCH_FOR_MODELS:
            self._sees_model = time_model_collectives()
        waiting_for_ranks.begin_interval()

    def statistics(
        self, caller: object, row: Mapping[str, Any], step: int | None, timeout: float
    ) -> dict[str, float]:
        """Return each metric's mean, max, min and std on rank 0, else {}. All ranks must call."""
        if caller not in self._calls:
            self._calls[caller] = self._callers << 32  # Each caller numbers its calls apart.
            self._callers += 1
        call = self._calls[caller] = self._calls[caller] + 1
        busy_time = self._detector.own_compute_time(self._busy_seconds)
        scalars = {key: value for key, value in row.items() if type(value) in (float, int, bool)}
        own = _Message({call: self._rank}, {step: self._rank}, _Moments.of(scalars), busy_time)
        join_pending_collectives(_PURPOSE, StepPhase.PASSING_BY)
        answer = get_tcp_tree(_PURPOSE).exchange(own, _Message.merged, self._decide, timeout)
        if isinstance(answer, str):
            raise RankSkippedCall(f"every rank must call {_PURPOSE}, but {answer} skipped a call")
        self._detector.compare_with_other_ranks(busy_time, answer)
        for key in row.keys() & self._statistics.keys():  # The user's own `loss/max` stays theirs.
            del self._statistics[key]
        return self._statistics

    def _decide(self, everyone: _Message) -> RankComputeTimes | str:
        if len(everyone.calls) > 1:
            first, second = everyone.calls.values()
            return f"ranks {first} and {second} are in calls on different History objects: one"
        steps = [(rank, step) for step, rank in everyone.steps.items() if step is not None]
        # Steps that never agreed are each rank's own count, of tokens perhaps.
        if self._steps_have_agreed and len(steps) > 1:
            return "rank {} is at step {} and rank {} at step {}: one".format(*steps[0], *steps[1])
        self._steps_have_agreed |= len(steps) == len(everyone.steps) == 1
        self._statistics = everyone.moments.statistics()
        for who, how in self._tally.add(everyone.busy_time.slow).items():
            logger.warning("The others wait for %s: it takes %s.", who, how)
        return everyone.busy_time._replace(slow=())

    def describe_slow_ranks(self) -> dict[str, str]:
        """Describe the straggler ranks, for the "Slow ranks" section of a run's report."""
        if slow := self._tally.describe_slow_ranks():
            return slow
        if not self._sees_model:
            return {"not measured": "no DDP or FSDP2 model was seen"}
        if not self._detector.has_enough_samples:
            return {"not measured": "too few steps were timed"}
        return {"none": "no rank is steadily slower than the others"}


_exchanges: weakref.WeakKeyDictionary[TcpTree, CrossRankStatistics] = weakref.WeakKeyDictionary()


def get_cross_rank_statistics() -> CrossRankStatistics:
    """Return the object that computes metrics' statistics across the current process group."""
    tree = get_tcp_tree(_PURPOSE)
    if tree not in _exchanges:
        _exchanges[tree] = CrossRankStatistics(tree.rank)
    return _exchanges[tree]
