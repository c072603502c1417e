from signal import SIGTERM, SIGUSR1

import pytest

from ezpz.node.ranks import SignalCopies


@pytest.mark.parametrize(
    ("number", "arrivals", "delivered"),
    [
        (SIGUSR1, [("task", 0), ("cli", 1)], [True, False]),
        (SIGUSR1, [("cli", 0), ("task", 2)], [True, False]),
        (SIGUSR1, [("task", 0), ("task", 1)], [True, True]),
        (SIGUSR1, [("task", 0), ("cli", 10)], [True, True]),
        (SIGTERM, [("task", 0), ("cli", 1), ("task", 60)], [True, False, False]),
    ],
)
def test_a_signal_counts_once_by_however_many_routes(number, arrivals, delivered):
    copies = SignalCopies()
    assert [copies.is_new(number, *arrival) for arrival in arrivals] == delivered
