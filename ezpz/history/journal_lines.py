"""The lines of a journal: one JSON object per update."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.errors import EzpzError
from ezpz.common.step_counters import COUNTER_NAMES, counter_values
from ezpz.common.text import (
    JSON_LIMIT,
    MIB,
    InputError,
    LimitError,
    format_version,
    open_bytes,
    parse_json,
    read_lines,
    too_large_error,
)
from ezpz.history.table import MetricsRow, MetricsTable, metric_group
from ezpz.log import get_logger
from ezpz.utils.conversion import to_metric_value
from ezpz.utils.formatting import STATISTICS
from ezpz.utils.run_identity import current_run_id

logger = get_logger(__name__)

FORMAT = 1

_MOST_DAMAGED_LINES = 1000
_SURELY_SMALL = 50_000

JournalRecord = dict[str, Any]
StepPosition = tuple[float, ...]
SeriesKey = tuple[str, str]
"""A group, and a key in its rows."""

_to_text = json.JSONEncoder(default=lambda array: array.tolist(), check_circular=False).encode


class MetricsUpdate(NamedTuple):
    """What one call of `History.update` records."""

    metrics: MetricsRow
    statistics: Mapping[str, float]
    step: int | None
    timestamp: float
    measured: Sequence[str] = ()
    """The keys whose values ezpz measured itself."""
    timings: Sequence[str] | None = None
    """The keys that the program calls timings, or None if it does not say."""


def encode_line(update: MetricsUpdate) -> bytes:
    metrics, statistics = update.metrics, update.statistics
    # Printing floats is most of an update's own cost, so the statistics are printed once.
    own, aggregated = _to_text(metrics), _to_text(statistics) if statistics else "{}"
    both = f"{own[:-1]}, {aggregated[1:]}" if metrics and statistics else own
    both = both if metrics else aggregated
    more = f'"run": {_to_text(run)}, ' if (run := current_run_id()) else ""
    if update.step is not None:
        more += f'"step": {update.step}, '
    if update.measured:
        more += f'"measured": {_to_text(update.measured)}, '
    if update.timings is not None:
        more += f'"timings": {_to_text(update.timings)}, '
    return (
        f'{{"format": {FORMAT}, "timestamp": {update.timestamp:.6f}, "rank": 0, {more}'
        f'"metrics": {both}, "aggregated": {aggregated}}}\n'
    ).encode()


def check_update_size(metrics: MetricsRow) -> None:
    """Refuse metrics whose line `decode` would refuse, which would spoil the whole file."""
    size = sum(len(x) if type(x) is str else getattr(x, "size", 1) for x in metrics.values())
    if size < _SURELY_SMALL:
        return
    try:
        if len(text := _to_text(metrics)) > JSON_LIMIT - MIB:  # The line has other parts too.
            raise too_large_error("its JSON", JSON_LIMIT - MIB)
        parse_json(f"[{text}{', 0' * _SURELY_SMALL}]", "its JSON")
    except LimitError as error:
        cause = str(error).rpartition(";")[0]
        raise EzpzError(
            f"this update is too large, as {cause}; save large values in a file of their own"
        ) from None


def decode_line(line: bytes, name: object) -> JournalRecord | None:
    """Return None for a line that is no record, such as the one that a kill cut short."""
    try:
        record = parse_json(line, f"a line of {name}")
    except LimitError:
        raise
    except InputError:
        return None
    if not isinstance(record, dict) or not isinstance(record.get("metrics"), dict):
        return None
    numbers = (0 if record.get("step") is None else record["step"], record.get("timestamp", 0))
    if not (version := format_version(record, FORMAT)) or not all(map(_is_number, numbers)):
        return None
    if version > FORMAT:
        raise EzpzError(f"{name} was written by a newer ezpz; upgrade this one")
    return record


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**63


def check_damaged_line_count(lines: int, name: object) -> None:
    """A kill damages one line. Skipping all those of a large file of another kind takes minutes."""
    if lines > _MOST_DAMAGED_LINES:
        raise LimitError(
            f"{name} has over {_MOST_DAMAGED_LINES:,} lines that are no metrics, the limit; "
            "name the .jsonl file that History wrote"
        )


def read_records(path: Path) -> Iterator[JournalRecord]:
    with open_bytes(path) as file:
        yield from decode_lines(read_lines(file, path), path)


def decode_lines(lines: Iterable[bytes], name: object) -> Iterator[JournalRecord]:
    skipped: list[int] = []
    in_a_row = 0
    for number, line in enumerate(lines, start=1):
        if record := decode_line(line, name):
            in_a_row = 0
            # In the original ezpz's files, every rank has lines.
            if record.get("rank", 0) == 0:
                yield record
        else:
            check_damaged_line_count(in_a_row := in_a_row + 1, name)
            skipped += [number] if line.strip() else []
    if skipped:
        others = f", like {len(skipped) - 1:,} more" if skipped[1:] else ""
        logger.warning(
            "Line %d of %s is not a whole record, and is skipped%s.", skipped[0], name, others
        )


def read_metrics_table(path: Path) -> MetricsTable:
    return records_to_table(read_records(path))


def records_to_table(records: Iterable[JournalRecord]) -> MetricsTable:
    table = MetricsTable()
    for record in records:
        row = {key: to_metric_value(value) for key, value in record["metrics"].items()}
        statistics = found if isinstance(found := record.get("aggregated"), dict) else {}
        table.append(row, record.get("step"), metric_group(k for k in row if k not in statistics))
    return table


def step_position(metrics: MetricsRow, step: int | None) -> StepPosition | None:
    """Return how far the run was: by `step`, else by the counters among the metrics."""
    if step is not None:
        return (step,)
    counters = counter_values(metrics)
    return tuple(counters[name] for name in COUNTER_NAMES if name in counters) or None


def series_keys(metrics: MetricsRow) -> set[SeriesKey]:
    """Return the keys that say what a row is about, each with the row's group."""
    own = [key for key in metrics if key.rpartition("/")[2] not in STATISTICS] or list(metrics)
    group, measured = (
        metric_group(own),
        [k for k in own if k.rpartition("/")[2] not in COUNTER_NAMES],
    )
    return {(group, key) for key in measured or own}


def record_position(record: JournalRecord) -> StepPosition | None:
    return step_position(record["metrics"], record.get("step"))
