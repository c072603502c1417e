"""Follows a notice's delivery on all nodes, for the supervisor. See `node/notices.py`."""

import signal
from collections.abc import Collection, Iterable

from ezpz.common.processes import WARNING_SIGNALS
from ezpz.control.messages import Notified


class NoticeProgress:
    """What the nodes have reported of one notice."""

    def __init__(self, number: int, warn_signal: int, ranks_per_node: int) -> None:
        """`number` came from outside, and is 0 for ezpz's own warning."""
        self.number, self._warn_signal, self._ranks_per_node = number, warn_signal, ranks_per_node
        self._reports: dict[int, Notified] = {}
        self._had_handlers = False
        self.sent: set[int] = set()
        """The signals that some program has got for it."""
        self._last_line: tuple[str, str] | None = None

    def add(self, node: int, report: Notified) -> None:
        self._had_handlers |= bool(report.held) and node not in self._reports
        self._reports[node] = report
        self.sent.update(report.sent)

    def may_be_released(self, nodes: Collection[int]) -> bool:
        """Whether all have reported, and no rank is expected to install a handler soon.

        If some ranks had theirs when the notice came, the others are taken to have none.
        """
        reports = self._reports
        return all(
            node in reports and (self._had_handlers or not reports[node].unready) for node in nodes
        )

    def news(self) -> tuple[str, str] | None:
        """Return a line for the user and its level, unless the last one still holds."""
        if not self._reports or (line := self._describe()) == self._last_line:
            return None
        self._last_line = line
        return line

    def _describe(self) -> tuple[str, str]:
        ranks = len(self._reports) * self._ranks_per_node
        unready = sum(report.unready for report in self._reports.values())
        if self.sent and unready in (0, ranks):
            return f"The ranks got {_names(sorted(self.sent), 'and')}.", "I"
        if self.sent:
            return (
                f"{ranks - unready} of {ranks} ranks got {_names(sorted(self.sent), 'and')}. "
                "The others have no handler, and go on.",
                "I",
            )
        if self.number not in (0, signal.SIGUSR1):
            wanted = [self.number]
        else:
            wanted = [self.number, *([self._warn_signal] if self._warn_signal else WARNING_SIGNALS)]
        return (
            f"The program has no handler for {_names(filter(None, wanted), 'or')}, so it goes on"
            f"{'' if self.number else ' until the wall time'}. It gets the signal if it installs "
            "one; see ezpz.should_stop() and --warn-signal.",
            "W",
        )


def _names(numbers: Iterable[int], joint: str) -> str:
    *first, last = (signal.Signals(number).name for number in dict.fromkeys(numbers))
    return f"{', '.join(first)} {joint} {last}" if first else last
