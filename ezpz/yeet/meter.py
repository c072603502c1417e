"""Measures on a node how fast each stripe of a broadcast arrives. It does no I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from ezpz.control.messages import BroadcastRates

WINDOW_SECONDS = 0.4
SAMPLE_SECONDS = 0.1

_LONGEST_WINDOW_SECONDS = 1
_LEAST_PIECES = 3
_BUSY_SHARE = 0.6
_NEWS_FACTOR = 1.6


class TransferCounters(NamedTuple):
    """The bytes that a node has received from one broadcast parent, and its time spent waiting."""

    received: int
    waited: float
    """The seconds for which the node had all that its parent had."""


class TransferRateMeter:
    """Computes a node's download rates, and reports only changes, so that nodes need no polling."""

    def __init__(self, piece: int) -> None:
        """`piece` is how many bytes are counted at a time."""
        self._least_bytes = _LEAST_PIECES * piece
        self._route = 0
        self._start: tuple[float, Sequence[TransferCounters]] | None = None
        self._told: BroadcastRates | None = None

    def sample(
        self, now: float, route: int, counts: Sequence[TransferCounters]
    ) -> BroadcastRates | None:
        """Take the bytes and waits so far, and return the download rates if they changed enough."""
        if route != self._route or not self._start:
            self._route, self._start, self._told = route, (now, counts), None
            return None
        seconds, before = now - self._start[0], self._start[1]
        gained = [new.received - old.received for new, old in zip(counts, before, strict=True)]
        is_coarse = sum(gained) < self._least_bytes and seconds < _LONGEST_WINDOW_SECONDS
        if seconds < WINDOW_SECONDS - SAMPLE_SECONDS / 2 or is_coarse:
            return None
        self._start = (now, counts)
        waits = [new.waited - old.waited for new, old in zip(counts, before, strict=True)]
        is_busy = [1 - waited / seconds > _BUSY_SHARE for waited in waits]
        report = BroadcastRates(route, [count / seconds for count in gained], is_busy)
        if self._told and not _is_news(report, self._told):
            return None
        self._told = report
        return report


def _is_news(report: BroadcastRates, told: BroadcastRates) -> bool:
    if sum(report.rates) > _NEWS_FACTOR * sum(told.rates):
        return True
    for rate, is_busy, old, was_busy in zip(*report[1:], *told[1:], strict=True):
        has_moved = max(rate, old) > _NEWS_FACTOR * min(rate, old)
        if is_busy != was_busy or (is_busy and has_moved):
            return True
    return False
