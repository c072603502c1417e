"""Finds the metrics that a rollback superseded, once a later job resumes from beyond it.

A rollback supersedes rows at its first update, but abandons checkpoints only at its first save. If
it dies in between, the next job resumes from a checkpoint whose own rows are superseded.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ezpz.history import journal_lines
from ezpz.history.journal_index import JsonlBlock, index_metrics_file
from ezpz.history.journal_lines import SeriesKey, StepPosition
from ezpz.utils.run_identity import matches_this_run, resumed_checkpoint_time

_TimedLine = tuple[float, StepPosition, bytes]


def find_metrics_to_restore(
    live: Path, superseded: Path, keys: set[SeriesKey], reached: StepPosition, start: StepPosition
) -> list[tuple[StepPosition, bytes]]:
    """Return (step, line) for metrics that a rollback set aside but the resumed checkpoint needs.

    `reached` is their last step in the `live` metrics file, and `start` is this job's first step.
    """
    saved_at = resumed_checkpoint_time()
    if saved_at is None or not superseded.is_file():
        return []
    blocks = index_metrics_file(superseded)
    # Nearly every resume comes here, so only the blocks that may tell are read first.
    spanning = (
        b for b in blocks if any(reached < s.last and s.first < start for s in b.step_ranges(keys))
    )
    rows: Iterable[_TimedLine] = _rows(superseded, spanning, keys)
    if not any(time <= saved_at and reached < position < start for time, position, _ in rows):
        return []
    # Rows from before the last live one are of a branch that was abandoned before the save.
    since = _last_time(live, keys, saved_at)
    rows = sorted({row for row in _rows(superseded, blocks, keys) if row[0] > since})
    if not any(time <= saved_at and position < start for time, position, _ in rows):
        return []
    found: list[tuple[StepPosition, bytes]] = []
    for time, position, line in rows:
        if position >= start:
            continue
        if found and position < found[-1][0]:
            if time > saved_at:
                break  # Here the rollback begins.
            # An earlier resume repeated the rest.
            found = [row for row in found if row[0] < position]
        found.append((position, line))
    return found


def _last_time(path: Path, keys: set[SeriesKey], latest: float) -> float:
    """Return when this run last logged any of the keys, up to `latest`; 0 if it never did."""
    for block in reversed(index_metrics_file(path)):
        if times := [time for time, _, _ in _rows(path, [block], keys) if time <= latest]:
            return max(times)
    return 0


def _rows(path: Path, blocks: Iterable[JsonlBlock], keys: set[SeriesKey]) -> Iterator[_TimedLine]:
    """Yield this run's lines that have any of the keys."""
    own = (b for b in blocks if b.runs and matches_this_run(set(b.runs)) and b.step_ranges(keys))
    with path.open("rb") as file:
        for line in (line for block in own for line in block.lines(file)):
            record = journal_lines.decode_metrics_line(line, path)
            if not record or keys.isdisjoint(journal_lines.metric_series_keys(record["metrics"])):
                continue
            position = journal_lines.training_step_of_record(record)
            if position is not None and "run" in record and matches_this_run({str(record["run"])}):
                yield record.get("timestamp", 0), position, line
