"""Shows only once what many nodes write alike to stderr, and counts the ranks that wrote it."""

import collections
import re
from collections.abc import Iterable, KeysView, Sequence

from ezpz.control.messages import StderrPiece
from ezpz.node.output_folding import RANK_LABEL, split_lines

_QUIET_SECONDS = 1
_MEMORY_SECONDS = 60
_MAX_REPEATS = 2000
_MIN_SINGLES, _MAX_SINGLES = 4000, 40_000
_MAX_RANGES_LENGTH = 60


def ranks_to_bitmask(ranks: Iterable[int]) -> int:
    """Return an integer in which the bit of each of these ranks is set."""
    ranks = list(ranks)
    digits = bytearray(b"0") * (max(ranks) + 1)
    for rank in ranks:
        digits[rank] = ord("1")
    return int(digits[::-1], 2)


def format_rank_bitmask(mask: int) -> str:
    """Describe the ranks in a bitmask, as in `rank 3` or `4 ranks (0-2,7)`."""
    ranges: list[str] = []
    for run in re.finditer("1+", f"{mask:b}"[::-1]):
        first, last = run.start(), run.end() - 1
        ranges.append(f"{first}-{last}" if last > first else str(first))
        if len(",".join(ranges)) >= _MAX_RANGES_LENGTH:
            ranges[-1] = "..."
            break
    count = mask.bit_count()
    return f"rank {ranges[0]}" if count == 1 else f"{count:,} ranks ({','.join(ranges)})"


class _RepeatedText:
    __slots__ = ("copies_shown", "last_line", "last_seen", "ranks", "ranks_reported")

    def __init__(self, text: bytes) -> None:
        self.last_line = RANK_LABEL.sub(b"", text.strip().rpartition(b"\n")[2])[:800]
        self.ranks = self.copies_shown = 0
        self.ranks_reported = 1
        self.last_seen = 0.0


class StderrDeduplicator:
    """Drops the lines and tracebacks on stderr that another rank has already printed.

    A text seen once is a "single", and costs only its hash and rank. `interval` is how long a node
    may hold back its output.
    """

    def __init__(self, nodes: int, per_node: int, interval: float = 0) -> None:
        self._per_node, self._quiet_seconds = per_node, _QUIET_SECONDS + 2 * interval
        self._max_singles = min(_MIN_SINGLES + nodes * per_node, _MAX_SINGLES)
        self._singles: dict[int, int] = {}
        self._older_singles: dict[int, int] = {}
        self._singles_since = 0.0
        self._repeats: collections.OrderedDict[int, _RepeatedText] = collections.OrderedDict()
        self._forgotten: list[_RepeatedText] = []

    def drop_repeats(self, node: int, pieces: Sequence[StderrPiece], now: float) -> bytes:
        """Return the part of a node's stderr that has not been shown before."""
        if len(self._singles) > self._max_singles or now - self._singles_since > _MEMORY_SECONDS:
            self._older_singles, self._singles, self._singles_since = self._singles, {}, now
        first_rank, shown = node * self._per_node, []
        # The usual message of a large job has one new line from each rank.
        lone_lines = {
            hash(key[:-1]): first_rank + ranks.bit_length() - 1
            for _, key, is_traceback, ranks, copy in pieces
            if copy == 1 and not is_traceback and ranks.bit_count() == 1 and key.count(b"\n") == 1
        }
        if len(lone_lines) == len(pieces) and self._are_unknown(lone_lines.keys()):
            self._singles.update(lone_lines)
            return b"".join([piece[0] for piece in pieces])
        for text, key, is_traceback, ranks, copy in pieces:
            if not copy:
                shown.append(text)
                continue
            keys = [hash(key)] if is_traceback else list(map(hash, key[:-1].split(b"\n")))
            if copy == 1 and ranks.bit_count() == 1:
                singles = dict.fromkeys(keys, first_rank + ranks.bit_length() - 1)
                if self._are_unknown(singles.keys()):
                    self._singles.update(singles)
                    shown.append(text)
                    continue
            parts = [text] if is_traceback else split_lines(text)
            for own_key, part in zip(keys, parts, strict=True):
                if self._is_new(own_key, part, ranks << first_rank, copy, now):
                    shown.append(part)
        return b"".join(shown)

    def _are_unknown(self, keys: KeysView[int]) -> bool:
        return (
            self._singles.keys().isdisjoint(keys)
            and self._older_singles.keys().isdisjoint(keys)
            and self._repeats.keys().isdisjoint(keys)
        )

    def _is_new(self, key: int, text: bytes, ranks: int, copy: int, now: float) -> bool:
        if repeat := self._repeats.get(key):
            self._repeats.move_to_end(key)
        else:
            repeat = self._repeats[key] = _RepeatedText(text)
            for singles in (self._singles, self._older_singles):
                if key in singles:
                    repeat.ranks, repeat.copies_shown = 1 << singles.pop(key), 1
            if len(self._repeats) > _MAX_REPEATS:
                self._forget_oldest()
        if copy == 1 and repeat.ranks & ranks:  # Their node has forgotten it, and counts anew.
            repeat.ranks, repeat.copies_shown = 0, 0
        repeat.ranks |= ranks
        repeat.last_seen = now
        is_new = copy > repeat.copies_shown
        repeat.copies_shown = max(copy, repeat.copies_shown)
        return is_new

    def _forget_oldest(self) -> None:
        repeat = self._repeats.popitem(last=False)[1]
        if repeat.ranks.bit_count() > repeat.ranks_reported:
            self._forgotten.append(repeat)

    def repeat_summaries(self, now: float) -> list[str]:
        """Return lines like `3 ranks (0-2) printed this`, for repeats that have stopped coming."""
        repeats = self._repeats.values()
        while repeats and now - next(iter(repeats)).last_seen > _MEMORY_SECONDS:
            self._forget_oldest()
        quiet = [one for one in repeats if now - one.last_seen > self._quiet_seconds]
        due, self._forgotten = self._forgotten + quiet, []
        lines_by_ranks = collections.defaultdict(list)
        for repeat in due:
            count = repeat.ranks.bit_count()
            if count > repeat.ranks_reported and repeat.last_line:
                repeat.ranks_reported = count
                lines_by_ranks[repeat.ranks].append(repeat.last_line)
        counts = []
        for ranks, lines in lines_by_ranks.items():
            more = f" (and {len(lines) - 1} more)" if len(lines) > 1 else ""
            first = lines[0].decode(errors="replace")[:200]
            counts.append(f"{format_rank_bitmask(ranks)} printed this, shown once: {first}{more}")
        return counts
