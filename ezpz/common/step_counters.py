"""Recognises the metrics that count a run's progress, such as `step` and `epoch`."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

COUNTER_NAMES = ("epoch", "global_step", "train_step", "step", "iteration", "iter", "batch", "idx")
"""The names of counters, from the coarsest to the finest."""
STEP_NAMES_BY_PREFERENCE = (*COUNTER_NAMES[1:], "epoch")
"""In the order in which one of them is taken for a row's step."""

_NAMES = frozenset(COUNTER_NAMES)


def step_counter_values(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the progress counters, such as `epoch`, in a dict of metrics, by unprefixed name."""
    return {name: metrics[key] for name, key in step_counter_keys(metrics).items()}


def step_counter_keys(metrics: Mapping[str, Any]) -> dict[str, str]:
    """Map each progress counter in a row of metrics, such as `step`, to its key, as `train/step`.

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


def preferred_step_counter(names: Container[str]) -> str | None:
    """Return which of these metric names, such as `iter` or `epoch`, best serves as the step."""
    return next((name for name in STEP_NAMES_BY_PREFERENCE if name in names), None)


def find_step_counter(metrics: Mapping[str, Any], step: int | None) -> tuple[str, float] | None:
    """Return the name and value of the step of some metrics: `step` if given, else one of them."""
    if step is not None:
        return "step", step
    counters = step_counter_values(metrics)
    name = preferred_step_counter(counters)
    return (name, counters[name]) if name else None


def step_series_key(counter: str, metrics: Mapping[str, Any]) -> tuple[str, str]:
    """Return a key that tells training from evaluation metrics, as each may count its own steps."""
    return counter, next((key for key in metrics if key.rpartition("/")[2] not in _NAMES), "")


class MonotonicStep:
    """Gives experiment trackers an x value for metrics with a counter like `iter` but no `step=`.

    The value is the counter, continued where it restarts in each epoch. It depends only on earlier
    metrics, so a resumed run that is given the `state` of its `past` goes on as an unbroken one.
    """

    def __init__(self, past: Iterable[Sequence[Any]] | None = None) -> None:
        self._knows_the_past = past is not None
        self._last = {(name, key): tuple(point) for name, key, *point in past or ()}
        """Each series' last counter, epoch and x value."""

    def state(self) -> list[list[Any]]:
        """Return the state of a metrics x axis as JSON values, for a resumed run to continue."""
        return [[*series, *point] for series, point in self._last.items()]

    def next_x(self, metrics: Mapping[str, Any]) -> int | None:
        """Advance the axis past these metrics; return their x, or None if no counter tells it."""
        if not (found := find_step_counter(metrics, None)):
            return None
        (name, counter), epoch = found, step_counter_values(metrics).get("epoch")
        if epoch is not None and name != "global_step" and not self._knows_the_past:
            return None
        return self.advance(step_series_key(name, metrics), [(counter, epoch)])

    def advance(self, series: tuple[str, str], rows: Iterable[tuple[float, float | None]]) -> int:
        """Advance a metrics x axis by logged (counter, epoch) pairs; return the last x value."""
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
