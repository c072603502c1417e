"""The metrics that count a run's progress, such as `step` and `epoch`.

Commands import this too, so it needs only the standard library.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

COUNTERS = ("epoch", "global_step", "train_step", "step", "iteration", "iter", "batch", "idx")
"""From the coarsest to the finest."""
STEP_NAMES = (*COUNTERS[1:], "epoch")
"""In the order in which one of them is taken for a row's step."""

_NAMES = frozenset(COUNTERS)


def counters_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return a row's counters, by their names without a prefix.

    `loss/epoch` and `time/step` are measurements, so a float with a prefix counts only in a row
    that has no other counter.
    """
    counters: dict[str, float] = {}
    doubtful: dict[str, float] = {}
    for key, value in metrics.items():
        name = key.rpartition("/")[2]
        if name not in _NAMES or type(value) not in (int, float) or not math.isfinite(value):
            continue
        if name == key:
            counters[name] = value
        else:
            (counters if type(value) is int else doubtful).setdefault(name, value)
    return counters or doubtful


def step_in(metrics: Mapping[str, Any], step: int | None) -> tuple[str, float] | None:
    """Return the name and value of what says best how far a row is: `step`, else a counter."""
    if step is not None:
        return "step", step
    counters = counters_in(metrics)
    return next(((name, counters[name]) for name in STEP_NAMES if name in counters), None)


class _Point(NamedTuple):
    counter: float
    epoch: float | None
    x: int


class StepAxis:
    """Gives trackers an x value for rows that have a counter but no `step=`.

    That is the counter, continued where it starts again in each epoch. It depends only on the
    rows so far, so a run that replays its earlier rows goes on as an unbroken one would.
    """

    def __init__(self) -> None:
        self._last: dict[tuple[str, str], _Point] = {}
        self._knows_the_past = False

    def restart(self) -> None:
        """Forget all rows. The caller then gives every row of the run, from its first."""
        self._last.clear()
        self._knows_the_past = True

    def place(self, metrics: Mapping[str, Any]) -> int | None:
        """Return the row's x value, or None if its counters do not tell."""
        if not (found := step_in(metrics, None)):
            return None
        (name, counter), epoch = found, counters_in(metrics).get("epoch")
        if epoch is not None and name != "global_step" and not self._knows_the_past:
            return None
        # An evaluation may count by itself, so each kind of row is followed separately.
        series = name, next((key for key in metrics if key.rpartition("/")[2] not in _NAMES), "")
        last = self._last.get(series)
        if last is None:
            x = int(counter)
        elif name == "epoch":
            x = max(int(counter), last.x + 1)
        elif counter <= last.counter and (epoch != last.epoch or counter <= 1 < last.counter):
            x = last.x + max(1, int(counter))
        else:
            x = last.x + int(counter) - int(last.counter)
        self._last[series] = _Point(counter, epoch, x)
        return x
