"""Compares the metrics of a rerun with those of its record."""

import collections
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ezpz.printable import one_line, some_of
from ezpz.provenance.progress import COUNTERS

_STATISTIC = re.compile(r"/(mean|max|min|std)$")
# Memory goes with them, since it depends on the device and on its allocator's timing.
_TIMING = re.compile(
    r"(^|[\W_])(dt[a-z]?|(run|wall|step)?time|timestamp|timings?|secs?|seconds?|[mu]s|minutes|hours"
    r"|elapsed|duration|eta|latency|speed|throughput|[tsiw]ps|[gtp]flops|[mh]fu|mem|memory|[mg]i?b"
    r"|(per_|/)s)($|[\W_])",
    re.IGNORECASE,
)
_MOST_LINES = 10

Place = tuple[tuple[tuple[str, Any], ...], int]
"""A row's counters, and how many rows had them before."""


@dataclass
class _Tally:
    compared: int = 0
    differing: int = 0
    beyond: int = 0
    """Of those, how many by more than the tolerance."""
    largest: float = 0
    first: str = ""
    only_recorded: int = 0
    only_new: int = 0
    first_unmatched: str = ""


class Verdict(NamedTuple):
    is_same: bool
    lines: list[str]
    """The last one sums up."""


def nothing_compared(why: str) -> Verdict:
    return Verdict(False, [f"Verdict: nothing was compared, since {why}."])


def _rows(lines: Iterable[bytes], since: float) -> Iterator[tuple[Place, bytes]]:
    """A file that was copied as it grew repeats its lines, times and all."""
    seen, times_at = set(), collections.Counter[Any]()
    for line in lines:
        try:
            row = json.loads(line)
            if row.get("rank", 0) or row.get("timestamp", since) < since or hash(line) in seen:
                continue
            counters = [(k, v) for k, v in row["metrics"].items() if _is_counter(k)]
            position = tuple([("step", row["step"])] if "step" in row else counters)
            times_at[position] += 1
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            continue  # A kill may have cut it short.
        seen.add(hash(line))
        yield (position, times_at[position] - 1), line


def _is_counter(name: str) -> bool:
    return name.rpartition("/")[2] in (*COUNTERS, "batch", "idx")


def _said(place: Place) -> str:
    position, earlier = place
    return ", ".join(f"{name} {value}" for name, value in position) or f"update {earlier + 1}"


def _gap(old: Any, new: Any) -> float:
    """Return the difference as a share of the old value."""
    if old == new or (old != old and new != new):  # NaN twice is the same result.
        return 0
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return max(map(_gap, old, new))
    if isinstance(old, int | float) and isinstance(new, int | float) and old:
        gap = abs(new - old) / abs(old)
        return math.inf if math.isnan(gap) else gap
    return math.inf


def _tally(
    old: Iterable[bytes], new: Iterable[bytes], since: float, rtol: float
) -> dict[str, _Tally]:
    recorded = dict(_rows(old, 0))
    tallies: dict[str, _Tally] = collections.defaultdict(_Tally)

    def compare(place: Place, then: dict[str, Any], now: dict[str, Any]) -> None:
        for name in {**then, **now}:
            tally = tallies[name]
            if name not in then or name not in now:
                tally.only_recorded += name in then
                tally.only_new += name in now
                tally.first_unmatched = tally.first_unmatched or _said(place)
                continue
            gap = _gap(then[name], now[name])
            tally.compared += 1
            tally.differing += gap > 0
            tally.beyond += gap > rtol
            tally.largest = max(tally.largest, gap)
            if gap > rtol and not tally.first:
                by = f", by {gap:.2g} of its value" if math.isfinite(gap) else ""
                tally.first = f"{_said(place)}: was {then[name]!s:.60}, is {now[name]!s:.60}{by}"

    for place, line in _rows(new, since):
        match = recorded.pop(place, None)
        compare(place, json.loads(match)["metrics"] if match else {}, json.loads(line)["metrics"])
    for place, line in recorded.items():
        compare(place, json.loads(line)["metrics"], {})
    return tallies


def judge(
    old: Iterable[bytes], new: Iterable[bytes], since: float, rtol: float, ignored: Sequence[str]
) -> Verdict:
    """`since` is when the rerun began. Its file may hold earlier lines, which prove nothing."""
    metrics: dict[str, list[tuple[str, _Tally]]] = collections.defaultdict(list)
    left_out: dict[str, None] = {}
    for name, tally in _tally(old, new, since, rtol).items():
        base = _STATISTIC.sub("", name)
        if _TIMING.search(base) or any(fnmatchcase(base, one) for one in ignored):
            left_out[base] = None
        elif not _is_counter(base):
            metrics[base].append((name, tally))
    if not any(tally.compared for own in metrics.values() for _, tally in own):
        if any(tally.only_recorded for own in metrics.values() for _, tally in own):
            return nothing_compared("the rerun logged none of the record's steps; did it resume?")
        return nothing_compared("the run logged only counters and timings")

    faults = {base: fault for base, own in metrics.items() if (fault := _fault(own))}
    close = {
        base: own
        for base, own in metrics.items()
        if base not in faults and any(t.differing for _, t in own)
    }
    identical = [base for base in metrics if base not in faults and base not in close]
    lines = [one_line(fault) for fault in faults.values()][:_MOST_LINES]
    if len(faults) > _MOST_LINES:
        lines.append(f"Also different: {some_of(list(faults)[_MOST_LINES:])}.")
    if close:
        largest = max(tally.largest for own in close.values() for _, tally in own)
        lines.append(f"Within --rtol, and at most {largest:.2g} apart: {some_of(close)}.")
    if identical:
        values = max(tally.compared for base in identical for _, tally in metrics[base])
        lines.append(f"Identical, in {values:,} updates: {some_of(identical, 20)}.")
    if left_out:
        lines.append(f"Not compared, as timings, memory or by --ignore: {some_of(left_out, 20)}.")
    if faults:
        summary = f"different, in {len(faults)} of {len(metrics)} metrics"
    else:
        summary = f"the same within {rtol:g}" if close else "identical"
    return Verdict(not faults, [*lines, f"Verdict: {summary}."])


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
