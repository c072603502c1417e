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
    r"(^|[\W_])(dt[a-v]?|(run|wall|step)?time|timestamp|timings?|secs?|seconds?|[mu]s|minutes|hours"
    r"|elapsed|duration|eta|latency|speed|throughput|[ftsiw]ps|[gtp]flops|[mh]fu|mem|memory|[mg]i?b"
    r"|per_s)($|[\W_])|/s$",
    re.IGNORECASE,
)
# Such as duration_loss, or ms_ssim.
_RESULT = re.compile(
    r"(^|[\W_])(loss|acc|accuracy|err|error|mae|r?mse|ssim|psnr|score|f1|auc|reward|ppl|norm)($|[\W_])",
    re.IGNORECASE,
)
_ADDRESS = re.compile(r"<.* at 0x[0-9a-f]+>")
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
    only_counts: bool = True
    is_opaque: bool = False
    """Whether it is an object of which the file has only the address, as a wandb.Image."""


class Verdict(NamedTuple):
    is_same: bool
    lines: list[str]
    """The last one sums up."""


def nothing_compared(why: str) -> Verdict:
    return Verdict(False, [f"Verdict: nothing was compared, since {why}."])


class Side(NamedTuple):
    """One run's metrics."""

    lines: Iterable[bytes]
    since: float
    """When its launch began. A file that it continues has lines from before."""


class _Row(NamedTuple):
    line: bytes
    is_earlier: bool


def _rows(side: Side) -> Iterator[tuple[Place, _Row]]:
    """A file that was copied as it grew repeats its lines, times and all."""
    seen, times_at = set(), collections.Counter[Any]()
    for line in side.lines:
        try:
            row = json.loads(line)
            is_earlier = row.get("timestamp", side.since) < side.since
            counters = [item for item in row["metrics"].items() if _is_counter(*item)]
            position = tuple([("step", row["step"])] if "step" in row else counters)
            if row.get("rank", 0) or hash(line) in seen or (is_earlier and not position):
                continue
            times_at[position] += 1
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            continue  # A kill may have cut it short.
        seen.add(hash(line))
        yield (position, times_at[position] - 1), _Row(line, is_earlier)


def _is_counter(name: str, value: Any) -> bool:
    """Not loss/batch or best/epoch, which are results."""
    group, _, last = name.rpartition("/")
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    is_result = _RESULT.search(group) or "best" in group
    return last in (*COUNTERS, "batch", "idx") and is_whole and not is_result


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


def _tally(old: Side, new: Side, rtol: float) -> dict[str, _Tally]:
    recorded = dict(_rows(old))
    tallies: dict[str, _Tally] = collections.defaultdict(_Tally)

    def compare(place: Place, then: dict[str, Any], now: dict[str, Any]) -> None:
        for name, value in {**then, **now}.items():
            tally = tallies[name]
            tally.only_counts &= _is_counter(_STATISTIC.sub("", name), value)
            tally.is_opaque |= isinstance(value, str) and bool(_ADDRESS.search(value))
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

    for place, row in _rows(new):
        if not row.is_earlier:
            match = recorded.pop(place, None)
            then = json.loads(match.line)["metrics"] if match else {}
            compare(place, then, json.loads(row.line)["metrics"])
    for place, row in recorded.items():
        if not row.is_earlier:  # The rerun may resume where the recorded launch did.
            compare(place, json.loads(row.line)["metrics"], {})
    return tallies


def judge(old: Side, new: Side, rtol: float, ignored: Sequence[str]) -> Verdict:
    metrics: dict[str, list[tuple[str, _Tally]]] = collections.defaultdict(list)
    left_out: dict[str, None] = {}
    for name, tally in _tally(old, new, rtol).items():
        base = _STATISTIC.sub("", name)
        is_timing = _TIMING.search(base) and not _RESULT.search(base)
        if is_timing or tally.is_opaque or any(fnmatchcase(base, one) for one in ignored):
            left_out[base] = None
        elif tally.beyond or not tally.only_counts:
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
        lines.append(
            f"Not compared, as timings, memory, objects or by --ignore: {some_of(left_out, 20)}."
        )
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
