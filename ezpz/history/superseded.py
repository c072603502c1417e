"""Finds the rows that a rollback displaced, once a later job resumes from beyond it.

A rollback supersedes rows at its first update, but abandons checkpoints only at its first save.
If it dies in between, the next job resumes from a checkpoint whose own rows are superseded.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ezpz.history import journal_lines
from ezpz.history.journal_index import IndexBlock, read_index
from ezpz.history.journal_lines import SeriesKey, StepPosition
from ezpz.utils.run_identity import may_continue_runs, resumed_checkpoint_time

_Row = tuple[float, StepPosition, bytes]
"""A line's time, position and text."""


def find_lines_to_restore(
    live: Path, superseded: Path, keys: set[SeriesKey], reached: StepPosition, start: StepPosition
) -> list[tuple[StepPosition, bytes]]:
    """Return the superseded lines that led to the resumed checkpoint, with their positions.

    `reached` is how far these keys go in the live file, and `start` where this job begins.
    """
    if (saved_at := resumed_checkpoint_time()) is None or not superseded.is_file():
        return []
    blocks = read_index(superseded)
    # Nearly every resume comes here, so only the blocks that may tell are read first.
    spanning = (
        b for b in blocks if any(reached < s.most and s.least < start for s in b.spans_of(keys))
    )
    rows: Iterable[_Row] = _rows(superseded, spanning, keys)
    if not any(time <= saved_at and reached < at < start for time, at, _ in rows):
        return []
    # Rows from before the last live one are of a branch that was abandoned before the save.
    since = _last_time(live, keys, saved_at)
    rows = sorted({row for row in _rows(superseded, blocks, keys) if row[0] > since})
    if not any(time <= saved_at and at < start for time, at, _ in rows):
        return []
    found: list[tuple[StepPosition, bytes]] = []
    for time, at, line in rows:
        if at >= start:
            continue
        if found and at < found[-1][0]:
            if time > saved_at:
                break  # Here the rollback begins.
            found = [row for row in found if row[0] < at]  # An earlier resume repeated the rest.
        found.append((at, line))
    return found


def _last_time(path: Path, keys: set[SeriesKey], latest: float) -> float:
    """Return when this run last logged any of the keys, up to `latest`; 0 if it never did."""
    for block in reversed(read_index(path)):
        if times := [time for time, _, _ in _rows(path, [block], keys) if time <= latest]:
            return max(times)
    return 0


def _rows(path: Path, blocks: Iterable[IndexBlock], keys: set[SeriesKey]) -> Iterator[_Row]:
    """Yield this run's lines that have any of the keys."""
    own = (b for b in blocks if b.runs and may_continue_runs(set(b.runs)) and b.spans_of(keys))
    with path.open("rb") as file:
        for line in (line for block in own for line in block.lines(file)):
            record = journal_lines.decode_line(line, path)
            if not record or keys.isdisjoint(journal_lines.series_keys(record["metrics"])):
                continue
            at = journal_lines.record_position(record)
            if at is not None and "run" in record and may_continue_runs({str(record["run"])}):
                yield record.get("timestamp", 0), at, line
