"""Finds the rows that a rollback displaced, once a later job resumes from beyond it.

A rollback supersedes rows at its first update, but abandons checkpoints only at its first save.
If it dies in between, the next job resumes from a checkpoint whose own rows are superseded.
"""

from collections.abc import Iterator
from pathlib import Path

from ezpz.history import records
from ezpz.history.records import Position, Series
from ezpz.utils.identity import may_continue, resumed_from_time


def displaced_lines(
    live: Path, superseded: Path, keys: set[Series], reached: Position, start: Position
) -> list[tuple[Position, bytes]]:
    """Return the superseded lines that led to the resumed checkpoint, with their positions.

    `reached` is how far these keys go in the live file, and `start` where this job begins.
    """
    if (saved_at := resumed_from_time()) is None or not superseded.is_file():
        return []
    rows = sorted(set(_rows(superseded, keys)))
    if not any(time <= saved_at and reached < at < start for time, at, _ in rows):
        return []
    # Rows from before the last live one are of a branch that was abandoned before the save.
    since = max((time for time, _, _ in _rows(live, keys) if time <= saved_at), default=0)
    if not any(since < time <= saved_at and at < start for time, at, _ in rows):
        return []
    found: list[tuple[Position, bytes]] = []
    for time, at, line in rows:
        if time <= since or at >= start:
            continue
        if found and at < found[-1][0]:
            if time > saved_at:
                break  # Here the rollback begins.
            found = [row for row in found if row[0] < at]  # An earlier resume repeated the rest.
        found.append((at, line))
    return found


def _rows(path: Path, keys: set[Series]) -> Iterator[tuple[float, Position, bytes]]:
    """Yield the time, position and text of this run's lines that have any of the keys."""
    with path.open("rb") as file:
        for line in file:
            record = records.decode(line)
            if not record or keys.isdisjoint(records.series(record["metrics"])):
                continue
            at = records.position_of(record)
            if at is not None and "run" in record and may_continue({str(record["run"])}):
                yield record.get("timestamp", 0), at, line
