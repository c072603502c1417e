"""Compares the metrics of a rerun with those of its record."""

import collections
import itertools
import json
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ezpz.common.output import escape_line, list_briefly
from ezpz.common.step_counters import COUNTER_NAMES
from ezpz.common.text import LimitError, parse_json

_STATISTIC = re.compile(r"/(mean|max|min|std)$")
# For programs that do not name their timings. These are whole names, since a word in a name
# says nothing: `survival_time`, `ms_marco_mrr` and `memory_recall` are results.
_USUAL_TIMING = re.compile(
    r"((train|eval|val|valid|test|perf)[/_])?"
    r"(dt[fb]?|(step|iter|batch|epoch|data|forward|backward|wall)_time|(?<=_)runtime"
    r"|(tokens|samples|images|steps)(_per_sec(ond)?|/s(ec)?)"
    r"|tflops|mfu|mem_(peak_)?(alloc|reserved))"
)
_ADDRESS = re.compile(r"<[^<>]* at 0x[0-9a-fA-F]+>")
_MOST_LINES = 10

_TIMING = "timings or memory"
_USUAL = "the usual names of timings or memory (--compare NAME compares one)"
_IGNORED = "--ignore asks"

Place = tuple[tuple[tuple[str, Any], ...], int]
"""A row's counters, and how many rows had them before."""


class RerunVerdict(NamedTuple):
    is_same: bool
    lines: list[str]
    """The last one sums up."""


def nothing_compared(why: str) -> RerunVerdict:
    return RerunVerdict(False, [f"Verdict: nothing was compared, since {why}."])


class RunMetrics(NamedTuple):
    """One run's metrics."""

    lines: Iterable[bytes]
    since: float
    """When its launch began. A file that it continues has lines from before."""
    status: int | None = None
    """The exit status of its launch."""


class CompareOptions(NamedTuple):
    """What the user asked of the comparison. The names may hold wildcards."""

    rtol: float = 0
    ignored: Sequence[str] = ()
    compared: Sequence[str] = ()


@dataclass
class _Tally:
    """Of one key, over all rows."""

    compared: int = 0
    differing: int = 0
    beyond: int = 0
    """Of those, how many by more than the tolerance."""
    largest: float = 0
    first: str = ""
    only_recorded: int = 0
    only_new: int = 0
    first_unmatched: str = ""
    only_counts: bool = True
    is_opaque: bool = False
    """Whether it is an object of which the file has only the address, as a wandb.Image."""
    ends_diverged: bool = False


class _Row(NamedTuple):
    line: bytes
    is_earlier: bool


@dataclass
class _Comparison:
    criteria: CompareOptions
    tallies: dict[str, _Tally] = field(default_factory=lambda: collections.defaultdict(_Tally))
    left_out: dict[str, str] = field(default_factory=dict)
    """Each metric's reason."""
    damaged_lines: int = 0

    def add(self, old: RunMetrics, new: RunMetrics) -> None:
        # Both sides usually have the same order, so few of the record's rows wait here.
        unread, recorded = self._rows(old), dict[Place, _Row]()
        for place, row in self._rows(new):
            while place not in recorded and (ahead := next(unread, None)):
                recorded[ahead[0]] = ahead[1]
            # A row that the rerun took over proves nothing, but it must not contradict the record.
            if not row.is_earlier or (place in recorded and recorded[place].is_earlier):
                self._compare(place, recorded.pop(place, None), row)
        for place, row in itertools.chain(recorded.items(), unread):
            if not row.is_earlier:  # The rerun may resume where the recorded launch did.
                self._compare(place, row, None)

    def _rows(self, side: RunMetrics) -> Iterator[tuple[Place, _Row]]:
        """A file that was copied as it grew repeats its lines, times and all."""
        seen, times_at = set(), collections.Counter[Any]()
        is_earlier = False
        for line in side.lines:
            try:
                row = parse_json(line, "a line of the metrics")
                is_earlier = row.get("timestamp", side.since) < side.since
                counters = [item for item in row["metrics"].items() if _is_counter(*item)]
                position = tuple([("step", row["step"])] if "step" in row else counters)
                if row.get("rank", 0) or hash(line) in seen or (is_earlier and not position):
                    continue
                times_at[at := hash(position)] += 1
            except LimitError:
                raise
            except (ValueError, LookupError, TypeError, AttributeError):
                self.damaged_lines += bool(line.strip()) and not is_earlier
                continue
            seen.add(hash(line))
            yield (position, times_at[at] - 1), _Row(line, is_earlier)

    def _compare(self, place: Place, old: _Row | None, new: _Row | None) -> None:
        rows: list[Any] = [json.loads(row.line) if row else {"metrics": {}} for row in (old, new)]
        then, now = (row["metrics"] for row in rows)
        was_run = not (new and new.is_earlier)
        for name, value in {**then, **now}.items():
            base = _STATISTIC.sub("", name)
            if why := self._why_left_out(name, base, value, rows):
                self.left_out[base] = why
                continue
            tally = self.tallies[name]
            tally.only_counts &= _is_counter(base, value)
            if name not in then or name not in now:
                tally.only_recorded += name in then
                tally.only_new += name in now
                tally.first_unmatched = tally.first_unmatched or _said(place)
                continue
            tally.is_opaque |= isinstance(value, str) and bool(_ADDRESS.search(value))
            tally.ends_diverged = isinstance(value, float) and not math.isfinite(value)
            gap = _gap(then[name], now[name])
            tally.compared += was_run or gap > 0
            tally.differing += gap > 0
            tally.largest = max(tally.largest, gap)
            if gap > self.criteria.rtol:
                tally.beyond += 1
                by = f", by {gap:.2g} of its value" if math.isfinite(gap) else ""
                said = f"{_said(place)}: was {then[name]!s:.60}, is {now[name]!s:.60}{by}"
                tally.first = tally.first or said

    def _why_left_out(
        self, name: str, base: str, value: Any, rows: Sequence[dict[str, Any]]
    ) -> str | None:
        if _matches(self.criteria.compared, name, base):
            return None
        if _matches(self.criteria.ignored, name, base):
            return _IGNORED
        marks = [row.get(kind) for row in rows for kind in ("measured", "timings")]
        if any(isinstance(keys, list) and (name in keys or base in keys) for keys in marks):
            return _TIMING
        is_told = any("timings" in row for row in rows)
        is_usual = isinstance(value, int | float) and _USUAL_TIMING.fullmatch(base)
        return _USUAL if is_usual and not is_told else None


def _matches(patterns: Sequence[str], *names: str) -> bool:
    return any(name == one or fnmatchcase(name, one) for one in patterns for name in names)


def _is_counter(name: str, value: Any) -> bool:
    """Return whether it places a row. If it is a result after all, the rows will not match."""
    group, _, last = name.rpartition("/")
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    return last in COUNTER_NAMES and is_whole and (not group or type(value) is int)


def _said(place: Place) -> str:
    position, earlier = place
    return ", ".join(f"{name} {value}" for name, value in position) or f"update {earlier + 1}"


def _gap(old: Any, new: Any) -> float:
    """Return the difference as a share of the old value."""
    if old == new or (old != old and new != new):  # NaN twice is the same result.
        return 0
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return max(map(_gap, old, new))
    if isinstance(old, str) and isinstance(new, str):
        return 0 if _ADDRESS.sub("<>", old) == _ADDRESS.sub("<>", new) else math.inf
    if isinstance(old, int | float) and isinstance(new, int | float) and old:
        try:
            gap = abs(new - old) / abs(old)
        except OverflowError:
            return math.inf
        return math.inf if math.isnan(gap) else max(gap, sys.float_info.min)
    return math.inf


def compare_metrics(old: RunMetrics, new: RunMetrics, criteria: CompareOptions) -> RerunVerdict:
    """The runs are the same only if every value that is no timing was compared, and is."""
    comparison = _Comparison(criteria)
    comparison.add(old, new)
    metrics: dict[str, list[tuple[str, _Tally]]] = collections.defaultdict(list)
    for name, tally in comparison.tallies.items():
        metrics[_STATISTIC.sub("", name)].append((name, tally))
    # A counter is only worth a line where nothing else shows that the runs differ.
    counters = {base: own for base, own in metrics.items() if own[0][1].only_counts}
    results = {base: own for base, own in metrics.items() if base not in counters}
    if not any(tally.compared for own in results.values() for _, tally in own):
        if any(tally.only_recorded for own in results.values() for _, tally in own):
            why = "the rerun logged none of the record's steps; did it resume?"
        else:
            why = "the run logged only counters and timings"
        return RerunVerdict(False, [*_left_out_lines(comparison), *nothing_compared(why).lines])

    faults = _faults(results) or _faults(counters)
    lines = [escape_line(fault) for fault in faults.values()][:_MOST_LINES]
    if len(faults) > _MOST_LINES:
        lines.append(f"Also different: {list_briefly(list(faults)[_MOST_LINES:])}.")
    if ends_otherwise := None not in (old.status, new.status) and old.status != new.status:
        lines.append(f"The run exited with {old.status}, and the rerun with {new.status}.")
    rest = {
        base: [tally for _, tally in own] for base, own in results.items() if base not in faults
    }
    opaque = [base for base, own in rest.items() if any(tally.is_opaque for tally in own)]
    close = [base for base, own in rest.items() if any(tally.differing for tally in own)]
    identical = [base for base in rest if base not in {*opaque, *close}]
    if close:
        largest = max(tally.largest for base in close for tally in rest[base])
        lines.append(f"Within --rtol, and at most {largest:.2g} apart: {list_briefly(close)}.")
    if identical:
        values = max(tally.compared for base in identical for tally in rest[base])
        lines.append(f"Identical, in {values:,} updates: {list_briefly(identical, 20)}.")
    if diverged := [base for base, own in rest.items() if any(t.ends_diverged for t in own)]:
        lines.append(f"Both runs diverged, and end in NaN or infinity: {list_briefly(diverged)}.")
    lines += _left_out_lines(comparison)
    lines += (gaps := list(_unchecked(comparison, opaque)))

    if faults:
        summary = f"different, in {len(faults)} of {len(results | faults)} metrics"
    elif ends_otherwise:
        summary = "different, in the exit status"
    elif gaps:
        summary = "incomplete, since not every result could be compared"
    else:
        summary = f"the same within {criteria.rtol:g}" if close else "identical"
    return RerunVerdict(not (faults or ends_otherwise or gaps), [*lines, f"Verdict: {summary}."])


def _left_out_lines(comparison: _Comparison) -> Iterator[str]:
    for reason in (_TIMING, _USUAL, _IGNORED):
        if names := [name for name, why in comparison.left_out.items() if why == reason]:
            yield f"Not compared, as {reason}: {list_briefly(names, len(names))}."


def _unchecked(comparison: _Comparison, opaque: Sequence[str]) -> Iterator[str]:
    """Yield a line for each reason why a difference could have gone unseen."""
    if opaque:
        yield (
            f"The files have only the addresses of these objects: {list_briefly(opaque)}. "
            "To go without them, add --ignore NAME."
        )
    if count := comparison.damaged_lines:
        yield f"{count:,} lines of the metrics are damaged or cut short."
    for pattern in comparison.criteria.compared:
        if not any(_matches([pattern], key, _STATISTIC.sub("", key)) for key in comparison.tallies):
            yield f"Neither run logged {escape_line(pattern)}, which --compare names."


def _faults(metrics: dict[str, list[tuple[str, _Tally]]]) -> dict[str, str]:
    return {base: fault for base, own in metrics.items() if (fault := _fault(own))}


def _fault(own: Sequence[tuple[str, _Tally]]) -> str | None:
    """`own` are a metric and its statistics over the ranks, of which one line is enough."""
    for name, tally in own:
        if tally.beyond:
            count = f"{tally.beyond:,} of {tally.compared:,} values differ"
            most = f", by up to {tally.largest:.2g}" if math.isfinite(tally.largest) else ""
            return f"{name} first differs at {tally.first}; {count}{most}."
    for name, tally in own:
        if tally.only_recorded or tally.only_new:
            return (
                f"{name} has {tally.only_recorded:,} values only in the record and "
                f"{tally.only_new:,} only in the rerun, such as that of {tally.first_unmatched}."
            )
    return None
