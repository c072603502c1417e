"""Encodes and decodes the lines of a journal, the metrics file with a JSON object per update."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common import text
from ezpz.common.errors import EzpzError
from ezpz.common.step_counters import COUNTER_NAMES, step_counter_values
from ezpz.history.table import MetricsRow, MetricsTable, metric_group
from ezpz.log import get_logger
from ezpz.utils.conversion import to_metric_value
from ezpz.utils.formatting import STATISTICS
from ezpz.utils.run_identity import current_run_id

logger = get_logger(__name__)

_FORMAT = 1

_MOST_DAMAGED_LINES = 1000
_SURELY_SMALL = 50_000

JournalRecord = dict[str, Any]
StepPosition = tuple[float, ...]
SeriesKey = tuple[str, str]
"""A group, and a key in its rows."""

_to_json = json.JSONEncoder(default=lambda array: array.tolist(), check_circular=False).encode


class MetricsUpdate(NamedTuple):
    """What one call of `History.update` records."""

    metrics: MetricsRow
    statistics: Mapping[str, float]
    step: int | None
    timestamp: float
    measured: Sequence[str] = ()  # The keys whose values ezpz measured itself.
    timings: Sequence[str] | None = None  # The keys that the program calls timings, if it says.


def encode_metrics_line(update: MetricsUpdate) -> bytes:
    """Return the metrics of one `History.update` call as a line of JSON."""
    metrics, statistics = update.metrics, update.statistics
    # Printing floats is most of an update's own cost, so the statistics are printed once.
    own, aggregated = _to_json(metrics), _to_json(statistics) if statistics else "{}"
    both = own if metrics else aggregated
    if metrics and statistics:
        both = f"{own[:-1]}, {aggregated[1:]}"
    run = current_run_id()
    more = f'"run": {_to_json(run)}, ' if run else ""
    if update.step is not None:
        more += f'"step": {update.step}, '
    if update.measured:
        more += f'"measured": {_to_json(update.measured)}, '
    if update.timings is not None:
        more += f'"timings": {_to_json(update.timings)}, '
    return (
        f'{{"format": {_FORMAT}, "timestamp": {update.timestamp:.6f}, "rank": 0, {more}'
        f'"metrics": {both}, "aggregated": {aggregated}}}\n'
    ).encode()


def reject_oversized_metrics(metrics: MetricsRow) -> None:
    """Raise if one step's metrics are too large to be read back from the JSONL metrics file."""
    size = sum(len(x) if type(x) is str else getattr(x, "size", 1) for x in metrics.values())
    if size < _SURELY_SMALL:
        return
    try:
        encoded, limit = _to_json(metrics), text.JSON_LIMIT - text.MIB  # A line has other parts.
        if len(encoded) > limit:
            raise text.too_large_error("its JSON", limit)
        text.parse_json(f"[{encoded}{', 0' * _SURELY_SMALL}]", "its JSON")
    except text.LimitError as error:
        cause = str(error).rpartition(";")[0]
        raise EzpzError(
            f"this update is too large, as {cause}; save large values in a file of their own"
        ) from None


def decode_metrics_line(line: bytes, name: object) -> JournalRecord | None:
    """Parse a line of the JSONL metrics file `name`. Return None if it is truncated or corrupt."""
    try:
        record = text.parse_json(line, f"a line of {name}")
    except text.LimitError:
        raise
    except text.InputError:
        return None
    if not isinstance(record, dict) or not isinstance(record.get("metrics"), dict):
        return None
    numbers = (0 if record.get("step") is None else record["step"], record.get("timestamp", 0))
    version = text.read_format_number(record, _FORMAT)
    if not version or not all(map(_is_number, numbers)):
        return None
    if version > _FORMAT:
        raise EzpzError(f"{name} was written by a newer ezpz; upgrade this one")
    return record


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**63


def reject_too_many_corrupt_lines(lines: int, name: object) -> None:
    """Raise if a metrics file has too many corrupt lines, since reading on would take minutes."""
    if lines > _MOST_DAMAGED_LINES:
        raise text.LimitError(
            f"{name} has over {_MOST_DAMAGED_LINES:,} lines that are no metrics, the limit; "
            "name the .jsonl file that History wrote"
        )


def read_metrics_records(path: Path) -> Iterator[JournalRecord]:
    """Yield each line that rank 0 logged in a JSONL metrics file, as a dict."""
    with text.open_bytes(path) as file:
        yield from decode_metrics_lines(text.read_lines(file, path), path)


def decode_metrics_lines(lines: Iterable[bytes], name: object) -> Iterator[JournalRecord]:
    """Parse lines of a JSONL metrics file, yield rank 0's as dicts, and warn of corrupt ones."""
    skipped: list[int] = []
    in_a_row = 0
    for number, line in enumerate(lines, start=1):
        if record := decode_metrics_line(line, name):
            in_a_row = 0
            # In the original ezpz's files, every rank has lines.
            if record.get("rank", 0) == 0:
                yield record
        else:
            in_a_row += 1
            reject_too_many_corrupt_lines(in_a_row, name)
            skipped += [number] if line.strip() else []
    if skipped:
        others = f", like {len(skipped) - 1:,} more" if skipped[1:] else ""
        logger.warning(
            "Line %d of %s is not a whole record, and is skipped%s.", skipped[0], name, others
        )


def read_metrics_table(path: Path) -> MetricsTable:
    """Return all rows of a metrics file, or raise if it has none."""
    table = records_to_table(read_metrics_records(path))
    if not len(table):
        raise EzpzError(f"{path} holds no metrics; name the .jsonl file that History wrote")
    return table


def records_to_table(records: Iterable[JournalRecord]) -> MetricsTable:
    """Return a table with a row for each parsed line of a JSONL metrics file."""
    table = MetricsTable()
    for record in records:
        row = {key: to_metric_value(value) for key, value in record["metrics"].items()}
        statistics = record["aggregated"] if isinstance(record.get("aggregated"), dict) else {}
        table.append(row, record.get("step"), metric_group(k for k in row if k not in statistics))
    return table


def training_step_of_metrics(metrics: MetricsRow, step: int | None) -> StepPosition | None:
    """Return `(step,)`, else the counters in `metrics` such as epoch and batch, else None."""
    if step is not None:
        return (step,)
    counters = step_counter_values(metrics)
    return tuple(counters[name] for name in COUNTER_NAMES if name in counters) or None


def metric_series_keys(metrics: MetricsRow) -> set[SeriesKey]:
    """Return a (prefix, key) pair per metric, except step counters and cross-rank statistics."""
    own = [key for key in metrics if key.rpartition("/")[2] not in STATISTICS] or list(metrics)
    measured = [key for key in own if key.rpartition("/")[2] not in COUNTER_NAMES]
    group = metric_group(own)
    return {(group, key) for key in measured or own}


def training_step_of_record(record: JournalRecord) -> StepPosition | None:
    """Return the step, or counters such as the epoch, of a parsed metrics line; else None."""
    return training_step_of_metrics(record["metrics"], record.get("step"))
