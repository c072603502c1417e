"""What the ranks tell each other in an update: one message up the tree, and one down."""

import weakref
from collections.abc import Mapping
from typing import NamedTuple

from ezpz.distributed import world
from ezpz.distributed.model_waits import watch_models
from ezpz.distributed.schedule import Phase, serve_other_ranks
from ezpz.distributed.tree import RankMissing, Tree, tree_for
from ezpz.distributed.waits import Interval, waiting
from ezpz.history.moments import Moments
from ezpz.history.pace import Findings, OwnPace, Pace
from ezpz.log import get_logger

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
    pace: Pace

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


class Exchange:
    """All the updates of a process, of whichever History."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._calls: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._callers = self._updates = 0
        self._steps_have_agreed = self._sees_model = False
        self._pace = OwnPace(rank, world.get_hostname(), world.ranks_per_node())
        self._findings = Findings()
        self._interval: Interval | None = None
        self._busy_seconds: float | None = None
        self._statistics: dict[str, float] = {}

    def __enter__(self) -> "Exchange":
        """An update is no part of a rank's work, since rank 0 alone writes it down."""
        # The interval before the last, which the device has surely passed on all ranks.
        self._busy_seconds = self._interval.busy_seconds() if self._interval else None
        self._interval = waiting.end_interval()
        return self

    def __exit__(self, *_: object) -> None:
        self._updates += 1
        if not self._sees_model and self._updates in _UPDATES_THAT_LOOK:
            self._sees_model = watch_models()
        waiting.begin_interval()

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
        serve_other_ranks(_PURPOSE, Phase.PASSING_BY)
        answer = tree_for(_PURPOSE).exchange(own, _Message.merged, self._decide, timeout)
        if isinstance(answer, str):
            raise RankMissing(f"every rank must call {_PURPOSE}, but {answer} skipped a call")
        self._pace.compare(pace, answer)
        return self._statistics

    def _decide(self, everyone: _Message) -> Pace | str:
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


_exchanges: weakref.WeakKeyDictionary[Tree, Exchange] = weakref.WeakKeyDictionary()


def current_exchange() -> Exchange:
    tree = tree_for(_PURPOSE)
    if tree not in _exchanges:
        _exchanges[tree] = Exchange(tree.rank)
    return _exchanges[tree]
