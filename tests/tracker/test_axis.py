"""The x value that trackers get for rows that have counters but no `step=`."""

import pytest

import ezpz


class Axis(ezpz.TrackerBackend):
    name = "axis"

    def __init__(self):
        self.xs = []

    def log(self, metrics, step=None, commit=True): ...

    def _log_updates(self, updates):
        self.xs += [update.x for update in updates]


def xs_of(rows, path):
    history = ezpz.History(jsonl_path=path, tracker=ezpz.Tracker([backend := Axis()]))
    for row in rows:
        history.update({**row, "loss": 1.0})
    history.tracker.finish()
    return backend.xs


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (lambda n: {"step": 10 * n}, range(0, 90, 10)),
        (lambda n: {"train/global_step": n + 1, "train/epoch": n / 3}, range(1, 10)),
        (lambda n: {"epoch": n // 3, "iter": n % 3}, range(9)),
        (lambda n: {"epoch": n // 3, "batch": n % 3 + 1}, range(1, 10)),
        (lambda n: {"epoch": n // 3}, range(9)),
        (lambda n: {"iter": n, "time/step": 0.5, "loss/epoch": 9.0 - n}, range(9)),
    ],
)
def test_a_resumed_run_has_the_axis_of_an_unbroken_one(row, expected):
    rows = [row(n) for n in range(9)]
    assert xs_of(rows, "unbroken.jsonl") == list(expected)
    xs_of(rows[:8], "resumed.jsonl")
    assert xs_of(rows[6:], "resumed.jsonl") == list(expected)[6:]


def test_a_tracker_that_cannot_know_earlier_epochs_leaves_the_axis_to_its_backend():
    tracker = ezpz.Tracker([backend := Axis()])
    for row in ({"step": 7}, {"epoch": 3, "iter": 0}, {"loss": 1}):
        tracker.log(row)
    tracker.finish()
    assert backend.xs == [7, None, None]
