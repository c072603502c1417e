"""Decides which of the ranks' output is shown, and keeps all of it in a log."""

import collections
import contextlib
import re
import time
from collections.abc import Sequence
from typing import BinaryIO

from ezpz.cluster.binding import format_ranges
from ezpz.node.output import RANK_LABEL

LAUNCHER = -1
"""Stands for the launcher where a rank is expected."""

# With more ranks than this, any line that they share on stderr is folded, not only errors.
_FEW_RANKS = 16
_QUIET_SECONDS = 1
_MEMORY_SECONDS = 60
_MAX_REMEMBERED = 2000
_LAST_WORDS = 10
_ERROR = re.compile(r"error|exception|warn|fatal|fail|abort|^\[[WE]\d{4} ", re.IGNORECASE)
_CLOCK = re.compile(r"\d\d:\d\d:\d\d([.,]\d+)?")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_STEP = re.compile(
    r"""\b((global|train)_)?(step|iter|iteration|epoch)['"]?[ \t]*[=: ][ \t\[]*\d""", re.IGNORECASE
)


class _Repeat:
    def __init__(self, text: str) -> None:
        self.last_line = text.strip().rpartition("\n")[2]
        self.times: collections.Counter[int] = collections.Counter()
        self.shown = 0
        self.ranks_told = 1
        self.heard = 0.0


def as_wire_text(text: str) -> str:
    """The ranks' output is bytes, held as Latin-1."""
    return text.encode(errors="surrogateescape").decode("latin-1")


def name_ranks(ranks: Sequence[int]) -> str:
    folded = format_ranges(ranks)
    folded = folded if len(folded) < 60 else f"{folded[:60].rpartition(',')[0]},..."
    return f"rank {folded}" if len(ranks) == 1 else f"{len(ranks):,} ranks ({folded})"


class Transcript:
    def __init__(
        self,
        hosts: Sequence[str],
        per_node: int,
        filters: Sequence[str] = (),
        noise: Sequence[str] = (),
        logs: Sequence[BinaryIO] = (),
    ) -> None:
        """`filters` are texts, and `noise` regular expressions."""
        self.hosts, self._per_node, self._logs = hosts, per_node, list(logs)
        self._unwanted = [re.compile(re.escape(as_wire_text(text))) for text in filters if text]
        self._unwanted += [re.compile(as_wire_text(pattern)) for pattern in noise]
        self._folds_everything = len(hosts) * per_node > _FEW_RANKS
        self._repeats: collections.OrderedDict[str, _Repeat] = collections.OrderedDict()
        self._dropped: dict[int, collections.deque[str]] = {}
        self.saw_progress = False
        self.log_failure: OSError | None = None

    def note(self, rank: int, text: str, is_traceback: bool) -> None:
        if self._logs:
            who = (
                "launcher"
                if rank == LAUNCHER
                else f"rank {rank} {self.hosts[rank // self._per_node]}"
            )
            self.log(who, text)
        if not (self.saw_progress or is_traceback or rank == LAUNCHER):  # srun has steps too.
            self.saw_progress = bool(_STEP.search(text))

    def take(self, rank: int, sink: int, text: str, is_traceback: bool = False) -> str:
        """Return what to show of it."""
        self.note(rank, text, is_traceback)
        if is_traceback:
            self._dropped.pop(rank, None)
            return text if self._is_new(rank, text) else ""
        if sink == 1 and not self._unwanted:
            return text
        return "".join(line for line in _LINE.findall(text) if self._is_shown(rank, sink, line))

    def log(self, who: str, text: str) -> None:
        lines = "".join(f"[{who}] {line.removesuffix(chr(10))}\n" for line in _LINE.findall(text))
        for log in list(self._logs):
            try:
                log.write(lines.encode("latin-1", "replace"))
                log.flush()
            except OSError as error:
                self.log_failure = error
                self._logs.remove(log)
                with contextlib.suppress(OSError):
                    log.close()

    def _is_shown(self, rank: int, sink: int, line: str) -> bool:
        if any(pattern.search(line) for pattern in self._unwanted):
            if sink == 2:
                self._dropped.setdefault(rank, collections.deque(maxlen=_LAST_WORDS)).append(line)
            return False
        if sink == 1 or rank == LAUNCHER:
            return True
        self._dropped.pop(rank, None)
        folds = line.endswith("\n") and (self._folds_everything or _ERROR.search(line))
        return not folds or self._is_new(rank, line)

    def _is_new(self, rank: int, text: str) -> bool:
        """A rank's second copy of a text is new until another rank's second copy has been shown."""
        key = _CLOCK.sub("", text := RANK_LABEL.sub("", text))
        repeat = self._repeats.get(key) or self._repeats.setdefault(key, _Repeat(text))
        self._repeats.move_to_end(key)
        repeat.times[rank] += 1
        repeat.heard = time.monotonic()
        is_new = repeat.times[rank] > repeat.shown
        repeat.shown += is_new
        return is_new

    def last_words(self, rank: int) -> str:
        """Return the lines that were dropped from the end of a failed rank's stderr."""
        return "".join(self._dropped.pop(rank, ()))

    def counts(self, is_final: bool = False) -> list[str]:
        """Return a line for each set of ranks whose copies were left out, once they are quiet."""
        now, excess = time.monotonic(), len(self._repeats) - _MAX_REMEMBERED
        lines_by_ranks = collections.defaultdict(list)
        for number, (key, repeat) in enumerate(list(self._repeats.items())):
            is_old = number < excess or now - repeat.heard > _MEMORY_SECONDS
            is_due = is_final or is_old or now - repeat.heard > _QUIET_SECONDS
            if is_due and len(repeat.times) > repeat.ranks_told and repeat.last_line:
                repeat.ranks_told = len(repeat.times)
                lines_by_ranks[name_ranks(sorted(repeat.times))].append(repeat.last_line)
            if is_old:
                del self._repeats[key]
        return [
            f"{ranks} printed this, shown once: "
            + lines[0].encode("latin-1").decode(errors="replace")[:200]
            + (f" (and {len(lines) - 1} more)" if len(lines) > 1 else "")
            for ranks, lines in lines_by_ranks.items()
        ]
