"""The metrics that count a run's progress, such as `step` and `epoch`.

Commands import this too, so it needs only the standard library.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

COUNTER_NAMES = ("epoch", "global_step", "train_step", "step", "iteration", "iter", "batch", "idx")
"""From the coarsest to the finest."""
STEP_NAMES_BY_PREFERENCE = (*COUNTER_NAMES[1:], "epoch")
"""In the order in which one of them is taken for a row's step."""

_NAMES = frozenset(COUNTER_NAMES)


def counter_values(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return a row's counters, by their names without a prefix."""
    return {name: metrics[key] for name, key in counter_keys(metrics).items()}


def counter_keys(metrics: Mapping[str, Any]) -> dict[str, str]:
    """Return the key of each of a row's counters.

    `loss/epoch` and `time/step` are measurements, so a float with a prefix counts only in a row
    that has no other counter.
    """
    counters: dict[str, str] = {}
    doubtful: dict[str, str] = {}
    for key, value in metrics.items():
        name = key.rpartition("/")[2]
        if name not in _NAMES or type(value) not in (int, float) or not abs(value) < math.inf:
            continue
        if name == key:
            counters[name] = key
        else:
            (counters if type(value) is int else doubtful).setdefault(name, key)
    return counters or doubtful


def find_step_counter(metrics: Mapping[str, Any], step: int | None) -> tuple[str, float] | None:
    """Return the name and value of what says best how far a row is: `step`, else a counter."""
    if step is not None:
        return "step", step
    counters = counter_values(metrics)
    return next(
        ((name, counters[name]) for name in STEP_NAMES_BY_PREFERENCE if name in counters), None
    )


def step_series_key(counter: str, metrics: Mapping[str, Any]) -> tuple[str, str]:
    """Return a row's kind. An evaluation may count by itself, so each is followed separately."""
    return counter, next((key for key in metrics if key.rpartition("/")[2] not in _NAMES), "")


class StepAxis:
    """Gives trackers an x value for rows that have a counter but no `step=`.

    That is the counter, continued where it starts again in each epoch. It depends only on the
    rows so far, so a run that replays its earlier rows goes on as an unbroken one would.
    """

    def __init__(self, past: Iterable[Sequence[Any]] | None = None) -> None:
        """`past` is the `state` after all earlier rows of the run, or None if that is unknown."""
        self._knows_the_past = past is not None
        self._last = {(name, key): tuple(point) for name, key, *point in past or ()}
        """Each series' last counter, epoch and x value."""

    def state(self) -> list[list[Any]]:
        return [[*series, *point] for series, point in self._last.items()]

    def place(self, metrics: Mapping[str, Any]) -> int | None:
        """Return the row's x value, or None if its counters do not tell."""
        if not (found := find_step_counter(metrics, None)):
            return None
        (name, counter), epoch = found, counter_values(metrics).get("epoch")
        if epoch is not None and name != "global_step" and not self._knows_the_past:
            return None
        return self.advance(step_series_key(name, metrics), [(counter, epoch)])

    def advance(self, series: tuple[str, str], rows: Iterable[tuple[float, float | None]]) -> int:
        """Take the counter and epoch of one row or more, and return the last one's x value."""
        last, last_epoch, x = self._last.get(series, (None, None, 0))
        counts_epochs = series[0] == "epoch"
        for counter, epoch in rows:
            if last is None:
                x = int(counter)
            elif counts_epochs:
                x = max(int(counter), x + 1)
            elif counter <= last and (epoch != last_epoch or counter <= 1 < last):
                x += max(1, int(counter))
            else:
                x += int(counter) - int(last)
            last, last_epoch = counter, epoch
        self._last[series] = (last, last_epoch, x)
        return int(x)
