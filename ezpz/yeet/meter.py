"""On a node: how fast each stripe arrives, and whether that is worth telling the CLI."""

from collections.abc import Sequence
from typing import NamedTuple

from ezpz.control.messages import BroadcastRates

WINDOW_SECONDS = 0.4
LOOK_SECONDS = 0.1

_LONGEST_WINDOW_SECONDS = 1
_LEAST_PIECES = 3
_BUSY_SHARE = 0.6
_NEWS_FACTOR = 1.6


class StripeCount(NamedTuple):
    """Of one stripe, since the start."""

    received: int
    waited: float
    """The seconds for which it had all that its parent had."""


class RateMeter:
    """A node speaks only of a change, so that thousands of them need not be polled."""

    def __init__(self, piece: int) -> None:
        """`piece` is how many bytes are counted at a time."""
        self._least_bytes = _LEAST_PIECES * piece
        self._route = 0
        self._start: tuple[float, Sequence[StripeCount]] | None = None
        self._told: BroadcastRates | None = None

    def look(self, now: float, route: int, counts: Sequence[StripeCount]) -> BroadcastRates | None:
        if route != self._route or not self._start:
            self._route, self._start, self._told = route, (now, counts), None
            return None
        seconds, before = now - self._start[0], self._start[1]
        gained = [new.received - old.received for new, old in zip(counts, before, strict=True)]
        is_coarse = sum(gained) < self._least_bytes and seconds < _LONGEST_WINDOW_SECONDS
        if seconds < WINDOW_SECONDS - LOOK_SECONDS / 2 or is_coarse:
            return None
        self._start = (now, counts)
        waits = [new.waited - old.waited for new, old in zip(counts, before, strict=True)]
        pace = BroadcastRates(
            route,
            [count / seconds for count in gained],
            [1 - waited / seconds > _BUSY_SHARE for waited in waits],
        )
        if self._told and not _is_news(pace, self._told):
            return None
        self._told = pace
        return pace


def _is_news(pace: BroadcastRates, told: BroadcastRates) -> bool:
    if sum(pace.rates) > _NEWS_FACTOR * sum(told.rates):
        return True
    for rate, is_busy, old, was_busy in zip(*pace[1:], *told[1:], strict=True):
        has_moved = max(rate, old) > _NEWS_FACTOR * min(rate, old)
        if is_busy != was_busy or (is_busy and has_moved):
            return True
    return False
