"""Compares the metrics of a rerun with those of its record, and words the verdict.

Rows are matched by their step, or else by their counters. A *key* is a name in a row, such as
`loss` or `loss/max`, and both of those belong to the *metric* `loss`.
"""

import collections
import itertools
import json
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ezpz.common.output import escape_one_line, list_briefly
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
_OBJECT_ADDRESS = re.compile(r"<[^<>]* at 0x[0-9a-fA-F]+>")
_MOST_LINES = 10

# Why a metric is not compared.
_TIMING = "timings or memory"
_USUAL = "the usual names of timings or memory (--compare NAME compares one)"
_IGNORED = "--ignore asks"

_Position = tuple[tuple[tuple[str, Any], ...], int]
"""A row's counters, and how many earlier rows had the same."""


class RerunVerdict(NamedTuple):
    """Whether a rerun reproduced the original run's metrics, with a report ending in a summary."""

    is_same: bool
    lines: list[str]


def no_comparison_verdict(why: str, *earlier_lines: str) -> RerunVerdict:
    """Return the verdict for a rerun whose metrics could not be compared at all."""
    return RerunVerdict(False, [*earlier_lines, f"Verdict: nothing was compared, since {why}."])


class RunMetrics(NamedTuple):
    """A run's logged metrics lines and exit status, for comparing an original with its rerun."""

    lines: Iterable[bytes]
    since: float  # When the launch began. A file that it continues has lines from before.
    status: int | None = None


class CompareOptions(NamedTuple):
    """The `--rtol`, `--ignore` and `--compare` of `ezpz rerun`. Names may hold wildcards."""

    rtol: float = 0
    ignored: Sequence[str] = ()
    compared: Sequence[str] = ()


@dataclass
class _Tally:
    """How the values of one key compare, over all rows."""

    compared: int = 0
    beyond_tolerance: int = 0
    largest_gap: float = 0
    first_difference: str = ""
    only_recorded: int = 0
    only_new: int = 0
    first_unmatched: str = ""
    is_counter: bool = True
    is_opaque: bool = False  # The file has only an object's address, as for a wandb.Image.
    ends_diverged: bool = False


_Metrics = dict[str, dict[str, _Tally]]


class _Row(NamedTuple):
    line: bytes
    is_earlier: bool  # It was in the file before the launch began.


class _Comparison:
    """Streams through both runs' rows, and keeps a tally for each key of each metric."""

    def __init__(self, old: RunMetrics, new: RunMetrics, options: CompareOptions) -> None:
        self._options = options
        self.metrics: _Metrics = {}
        self._left_out: dict[str, str] = {}
        self._damaged_lines = 0
        # Both sides usually have the same order, so few of the record's rows wait here.
        unread, waiting = self._rows(old), dict[_Position, _Row]()
        for position, row in self._rows(new):
            while position not in waiting and (ahead := next(unread, None)):
                waiting[ahead[0]] = ahead[1]
            # A row that the rerun took over proves nothing, but it must not contradict the record.
            if not row.is_earlier or (position in waiting and waiting[position].is_earlier):
                self._compare(position, waiting.pop(position, None), row)
        for position, row in itertools.chain(waiting.items(), unread):
            if not row.is_earlier:  # The rerun may resume where the recorded launch did.
                self._compare(position, row, None)

    def _rows(self, run: RunMetrics) -> Iterator[tuple[_Position, _Row]]:
        seen = set()  # A file that was copied as it grew repeats its lines, times and all.
        rows_at, is_earlier = collections.Counter[int](), False
        for line in run.lines:
            try:
                row = parse_json(line, "a line of the metrics")
                is_earlier = row.get("timestamp", run.since) < run.since
                found = [item for item in row["metrics"].items() if _is_counter(*item)]
                counters = (("step", row["step"]),) if "step" in row else tuple(found)
                if row.get("rank", 0) or hash(line) in seen or (is_earlier and not counters):
                    continue
                rows_at[hash(counters)] += 1
            except LimitError:
                raise
            except (ValueError, LookupError, TypeError, AttributeError):
                self._damaged_lines += bool(line.strip()) and not is_earlier
                continue
            seen.add(hash(line))
            yield (counters, rows_at[hash(counters)] - 1), _Row(line, is_earlier)

    def _compare(self, position: _Position, old: _Row | None, new: _Row | None) -> None:
        rows: list[Any] = [json.loads(row.line) if row else {"metrics": {}} for row in (old, new)]
        then, now = (row["metrics"] for row in rows)
        was_run = not (new and new.is_earlier)
        for key, value in {**then, **now}.items():
            metric = _STATISTIC.sub("", key)
            if why := self._why_left_out(key, metric, value, rows):
                self._left_out[metric] = why
                continue
            tallies = self.metrics.setdefault(metric, collections.defaultdict(_Tally))
            tally = tallies[key]
            tally.is_counter &= _is_counter(metric, value)
            if key not in then or key not in now:
                tally.only_recorded += key in then
                tally.only_new += key in now
                tally.first_unmatched = tally.first_unmatched or _format_position(position)
                continue
            tally.is_opaque |= isinstance(value, str) and bool(_OBJECT_ADDRESS.search(value))
            tally.ends_diverged = isinstance(value, float) and not math.isfinite(value)
            gap = _relative_gap(then[key], now[key])
            tally.compared += was_run or gap > 0
            tally.largest_gap = max(tally.largest_gap, gap)
            tally.beyond_tolerance += gap > self._options.rtol
            if gap > self._options.rtol and not tally.first_difference:
                by = f", by {gap:.2g} of its value" if math.isfinite(gap) else ""
                values = f"was {then[key]!s:.60}, is {now[key]!s:.60}{by}"
                tally.first_difference = f"{_format_position(position)}: {values}"

    def _why_left_out(self, key: str, metric: str, value: Any, rows: list[Any]) -> str | None:
        if _matches(self._options.compared, key, metric):
            return None
        if _matches(self._options.ignored, key, metric):
            return _IGNORED
        marked = [row.get(kind) for row in rows for kind in ("measured", "timings")]
        if any(isinstance(keys, list) and (key in keys or metric in keys) for keys in marked):
            return _TIMING
        names_its_timings = any("timings" in row for row in rows)
        is_usual = isinstance(value, int | float) and _USUAL_TIMING.fullmatch(metric)
        return _USUAL if is_usual and not names_its_timings else None

    def left_out_lines(self) -> Iterator[str]:
        for reason in (_TIMING, _USUAL, _IGNORED):
            if names := [name for name, why in self._left_out.items() if why == reason]:
                yield f"Not compared, as {reason}: {list_briefly(names, len(names))}."

    def blind_spot_lines(self, opaque: Sequence[str]) -> Iterator[str]:
        """Yield a line for each reason why a difference could have gone unseen."""
        if opaque:
            yield (
                f"The files have only the addresses of these objects: {list_briefly(opaque)}. "
                "To go without them, add --ignore NAME."
            )
        if self._damaged_lines:
            yield f"{self._damaged_lines:,} lines of the metrics are damaged or cut short."
        for pattern in self._options.compared:
            if not any(_matches([pattern], name, *keys) for name, keys in self.metrics.items()):
                yield f"Neither run logged {escape_one_line(pattern)}, which --compare names."


def compare_metrics(old: RunMetrics, new: RunMetrics, options: CompareOptions) -> RerunVerdict:
    """Compare two runs' metrics. They are the same only if every value but the timings matches."""
    comparison = _Comparison(old, new, options)
    counters: _Metrics = {}
    results: _Metrics = {}
    for name, keys in comparison.metrics.items():
        (counters if next(iter(keys.values())).is_counter else results)[name] = keys
    if not _metrics_with(results, "compared"):
        why = "the run logged only counters and timings"
        if _metrics_with(results, "only_recorded"):
            why = "the rerun logged none of the record's steps; did it resume?"
        return no_comparison_verdict(why, *comparison.left_out_lines())

    # A counter is only worth a line where nothing else shows that the runs differ.
    different = _describe_differences(results) or _describe_differences(counters)
    lines = list(map(escape_one_line, different.values()))[:_MOST_LINES]
    if len(different) > _MOST_LINES:
        lines.append(f"Also different: {list_briefly(list(different)[_MOST_LINES:])}.")
    statuses_differ = None not in (old.status, new.status) and old.status != new.status
    if statuses_differ:
        lines.append(f"The run exited with {old.status}, and the rerun with {new.status}.")
    rest = {name: keys for name, keys in results.items() if name not in different}
    opaque, close = _metrics_with(rest, "is_opaque"), _metrics_with(rest, "largest_gap")
    if close:
        gap = max(tally.largest_gap for name in close for tally in rest[name].values())
        lines.append(f"Within --rtol, and at most {gap:.2g} apart: {list_briefly(close)}.")
    if identical := [name for name in rest if name not in opaque + close]:
        updates = max(tally.compared for name in identical for tally in rest[name].values())
        lines.append(f"Identical, in {updates:,} updates: {list_briefly(identical, 20)}.")
    if diverged := _metrics_with(rest, "ends_diverged"):
        lines.append(f"Both runs diverged, and end in NaN or infinity: {list_briefly(diverged)}.")
    blind_spots = list(comparison.blind_spot_lines(opaque))
    lines += [*comparison.left_out_lines(), *blind_spots]

    if different:
        summary = f"different, in {len(different)} of {len(results | different)} metrics"
    elif statuses_differ:
        summary = "different, in the exit status"
    elif blind_spots:
        summary = "incomplete, since not every result could be compared"
    else:
        summary = f"the same within {options.rtol:g}" if close else "identical"
    is_same = not (different or statuses_differ or blind_spots)
    return RerunVerdict(is_same, [*lines, f"Verdict: {summary}."])


def _metrics_with(metrics: _Metrics, field: str) -> list[str]:
    """Return the metrics for which this field of a key's tally is true."""
    return [name for name in metrics if any(getattr(t, field) for t in metrics[name].values())]


def _describe_differences(metrics: _Metrics) -> dict[str, str]:
    """Return one line for each metric that differs, however many of its statistics do."""
    lines = {}
    for name, keys in metrics.items():
        unequal, unmatched = [], []
        for key, tally in keys.items():
            if tally.beyond_tolerance:
                count = f"{tally.beyond_tolerance:,} of {tally.compared:,} values differ"
                gap = f", by up to {tally.largest_gap:.2g}" if tally.largest_gap < math.inf else ""
                unequal.append(f"{key} first differs at {tally.first_difference}; {count}{gap}.")
            elif tally.only_recorded or tally.only_new:
                old = f"{tally.only_recorded:,} values only in the record"
                new = f"{tally.only_new:,} only in the rerun"
                example = f"such as that of {tally.first_unmatched}"
                unmatched.append(f"{key} has {old} and {new}, {example}.")
        if unequal or unmatched:
            lines[name] = (unequal or unmatched)[0]
    return lines


def _matches(patterns: Sequence[str], *names: str) -> bool:
    return any(name == one or fnmatchcase(name, one) for one in patterns for name in names)


def _is_counter(name: str, value: Any) -> bool:
    """Return whether a key counts steps. If it is a result after all, the rows will not match."""
    group, _, last = name.rpartition("/")
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    return last in COUNTER_NAMES and is_whole and (not group or type(value) is int)


def _format_position(position: _Position) -> str:
    counters, earlier = position
    return ", ".join(f"{name} {value}" for name, value in counters) or f"update {earlier + 1}"


def _relative_gap(old: Any, new: Any) -> float:
    if old == new or (old != old and new != new):  # NaN twice is the same result.
        return 0
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return max(map(_relative_gap, old, new))
    if isinstance(old, str) and isinstance(new, str):
        return 0 if _OBJECT_ADDRESS.sub("<>", old) == _OBJECT_ADDRESS.sub("<>", new) else math.inf
    try:
        gap = float(abs(new - old) / abs(old))
    except (ArithmeticError, TypeError):
        return math.inf
    return math.inf if math.isnan(gap) else max(gap, sys.float_info.min)
