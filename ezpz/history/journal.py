"""The journal: a `History`'s live JSONL file, which a resumed run takes over and continues."""

import atexit
import collections
import contextlib
import errno
import glob
import itertools
import math
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, BinaryIO

from ezpz.common import files
from ezpz.common.environment import NOTES_VARIABLE
from ezpz.common.errors import EzpzError
from ezpz.common.step_counters import MonotonicStep
from ezpz.common.text import MIB, open_bytes, read_lines
from ezpz.history import journal_index, journal_lines, superseded
from ezpz.history.journal_index import JsonlBlock
from ezpz.history.journal_lines import JournalRecord, MetricsUpdate, SeriesKey, StepPosition
from ezpz.log import get_logger
from ezpz.utils.run_identity import matches_this_run

logger = get_logger(__name__)

_AUTOMATIC_NAMES = "[0-9]" * 8 + "-" + "[0-9]" * 6 + "*.jsonl"
# A resumed run may log a few other things, such as an evaluation, before its first step.
_MOST_EARLY_UPDATES = 8
# A write may copy much of a long file before it fails, so such retries get 5% of the time.
_SLOW_TRY_SECONDS, _PAUSE_FACTOR = 0.25, 20
_BLOCKS_AT_ONCE = 4  # The index is updated after so many blocks.
_LONGEST_TAIL = 30 * MIB  # Lines this near the end are removed in place.

_journals: "weakref.WeakSet[MetricsJournal]" = weakref.WeakSet()


@dataclass
class _InheritedRows:
    """The rows that earlier jobs wrote, which are the first `size` bytes of the file."""

    size: int = 0
    runs: set[str] = field(default_factory=set)
    reached: dict[SeriesKey, StepPosition] = field(default_factory=dict)
    """How far each metric got. An entry is dropped once this job has logged that metric."""
    rows: collections.Counter[SeriesKey] = field(default_factory=collections.Counter)
    file: IO[bytes] | None = None  # Kept open, as another History may move it before it is read.

    @classmethod
    def read(cls, path: Path) -> "_InheritedRows":
        size = path.stat().st_size
        blocks = journal_index.index_metrics_file(path, size)
        ranges = journal_index.step_ranges_by_metric(blocks)
        reached = {key: steps.last for key, steps in ranges.items()}
        rows = collections.Counter({key: steps.rows for key, steps in ranges.items()})
        return cls(size, journal_index.run_ids_in_metrics_blocks(blocks), reached, rows)

    def switch_to(self, file: IO[bytes]) -> None:
        """Read the rows from this file from now on, since it has replaced the last one."""
        self.close()
        self.file = file

    def lines(self, name: Path) -> Iterator[bytes]:
        if self.file:
            offset = self.file.seek(0)
            for line in read_lines(self.file, name):
                if offset >= self.size:
                    return
                offset += len(line)
                yield line

    def close(self) -> None:
        if self.file:
            self.file.close()

    __del__ = close


class MetricsJournal:
    """Appends logged metrics to a JSONL file, continuing an earlier job's file after a resume.

    Nothing is created before the first row. While the disk fails, rows wait in memory. Each step
    of a write changes this object only after its files, so a failed step is simply repeated.
    """

    def __init__(self, path: Path, is_named: bool, overwrite: bool) -> None:
        self._waiting: collections.deque[MetricsUpdate] = collections.deque()
        self._file: BinaryIO | None = None
        self.path = path.absolute()
        self._first_folder = self.path.parent
        self._is_named, self._overwrite = is_named, overwrite
        self._has_started = self._has_moved = self._is_failing = False
        self._written = self._last_length = self._unindexed_bytes = 0
        self._next_try = 0.0
        self._process = os.getpid()
        # Kept while this run may yet turn out to continue one in another file.
        self._first_updates: list[MetricsUpdate] | None = None if overwrite else []
        self._inherited = _InheritedRows()
        self._lock: files.HeldLock | None = None
        self.earlier_rows_changed = False  # Set by a resume, and cleared by the History.
        self.has_concurrent_writer = False  # Another live job writes in the same place.
        _journals.add(self)

    @property
    def unwritten_count(self) -> int:
        """The number of metric rows that wait in memory because writing to the disk fails."""
        return len(self._waiting)

    def write(self, update: MetricsUpdate) -> None:
        """Append a row of metrics to the file. If the disk fails, queue it without raising."""
        self._waiting.append(update)
        started = time.monotonic()
        if started < self._next_try:
            return
        try:
            self._flush()
        except OSError as error:
            if not self._is_failing:
                logger.warning(
                    "Cannot write %s (%s); metrics stay in memory until it can be written.",
                    *(self.path, error.strerror or str(error)),
                )
            self._is_failing = True
            seconds = time.monotonic() - started
            if seconds > _SLOW_TRY_SECONDS:
                self._next_try = time.monotonic() + _PAUSE_FACTOR * seconds

    def earlier_job_records(self) -> Iterator[JournalRecord]:
        """Yield the metrics that a resumed run's earlier jobs logged, less the repeated steps."""
        return journal_lines.decode_metrics_lines(self._inherited.lines(self.path), self.path)

    def tracker_step_axis(self, with_last: bool) -> MonotonicStep:
        """Return the x axis for W&B or MLflow after all logged metrics, or all but the last row."""
        size, waiting = self.path.stat().st_size, list(self._waiting)
        if not with_last:
            size -= 0 if waiting else self._last_length
            waiting = waiting[:-1]
        blocks = journal_index.index_metrics_file(self.path, size)
        axis = MonotonicStep(blocks[-1].axis if blocks else ())
        for update in waiting:
            if update.step is None:
                axis.next_x(update.metrics)
        return axis

    def _flush(self) -> None:
        try:
            while self._waiting:
                if not self._has_started:
                    self._start()
                if self._first_updates is not None:
                    self._join_earlier(self._waiting[0])
                if self._inherited.size:
                    self._resume(self._waiting[0])
                self._append(self._waiting[0])
                written = self._waiting.popleft()
                self._written += 1
                if self._first_updates is not None:
                    self._first_updates.append(written)
        except OSError:
            self.close()
            raise
        if self._is_failing:
            logger.info("%s can be written again, and has every update.", self.path)
        self._is_failing, self._next_try = False, 0

    def _append(self, update: MetricsUpdate) -> None:
        if self._file is None:
            _report_path_to_launch(self.path)
            # Unbuffered, so that a kill loses nothing.
            self._file = file = self.path.open("a+b", buffering=0)
            if _ends_mid_line(file, file.tell()):
                files.append_all_or_nothing(file.fileno(), b"\n")
        line = journal_lines.encode_metrics_line(update)
        files.append_all_or_nothing(self._file.fileno(), line)
        self._last_length = len(line)
        self._unindexed_bytes += len(line)
        if self._unindexed_bytes > _BLOCKS_AT_ONCE * journal_index.BLOCK_BYTES:
            self._unindexed_bytes = 0
            with contextlib.suppress(OSError, EzpzError):  # It only saves the next job time.
                journal_index.index_metrics_file(self.path)

    def _others(self) -> list["MetricsJournal"]:
        return [j for j in _journals if j is not self and j._has_started and not j._has_moved]

    def _start(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self._is_named:
            self.path, self._lock = files.create_locked_file(self.path, "-")
        elif sharer := next((other for other in self._others() if other.path == self.path), None):
            # Another History of this very run.
            self._first_updates, self._lock, self._inherited = None, sharer._lock, sharer._inherited
        else:
            self._open_named_file()
        self._has_started = True

    def _open_named_file(self) -> None:
        existed = self.path.is_file()
        lock = files.try_hold_lock(self.path)
        if not lock:
            taken = self.path
            self.path, lock = files.create_locked_file(taken, "-")
            self._note_concurrent_writer(taken)
        elif self._overwrite:
            self.path.write_bytes(b"")
        elif existed:
            inherited = _InheritedRows.read(self.path)
            inherited.switch_to(open_bytes(self.path))
            self._inherited, self._first_updates = inherited, None
        self._lock = lock

    def _note_concurrent_writer(self, taken: Path) -> None:
        logger.warning("Another job is writing %s, so this one writes %s.", taken, self.path.name)
        self.has_concurrent_writer, self._first_updates = True, None

    def _join_earlier(self, update: MetricsUpdate) -> None:
        """Switch to the file of the run that this one continues, if there is one."""
        updates, keys = self._first_updates or [], journal_lines.metric_series_keys(update.metrics)
        if len(updates) > _MOST_EARLY_UPDATES:
            self._first_updates = None
            return
        for written in updates:
            keys -= journal_lines.metric_series_keys(written.metrics)
        start = journal_lines.training_step_of_metrics(update.metrics, update.step)
        earlier = self._find_earlier(keys, start) if keys and start else None
        if not earlier:
            return
        self.close()
        inherited = _InheritedRows.read(earlier)
        if earlier.parent != self.path.parent:
            with files.atomic_write(self.path, is_durable=False) as partial:
                shutil.copyfile(earlier, partial)
                inherited.switch_to(open_bytes(partial))
            journal_index.copy_metrics_index(earlier, self.path)
            self._lock = files.try_hold_lock(self.path)
        elif lock := files.try_hold_lock(earlier):
            inherited.switch_to(open_bytes(earlier))
            self.path.unlink(missing_ok=True)
            self.path, self._lock = earlier, lock
        else:
            self._note_concurrent_writer(earlier)
            return
        self._inherited, self._first_updates, self.earlier_rows_changed = inherited, None, True
        self._waiting.extendleft(reversed(updates))

    def _find_earlier(self, keys: set[SeriesKey], start: StepPosition) -> Path | None:
        """Return this run's last file that has these keys, if they began there before `start`."""
        pattern = glob.escape(self.path.name) if self._is_named else _AUTOMATIC_NAMES
        notes = self._first_folder.glob(f".{pattern}.moved")
        moved = {Path(os.fsdecode(note.read_bytes().rstrip(b"\n"))) for note in notes}
        in_use = {self.path, *(other.path for other in self._others())}
        existing = filter(Path.is_file, {*self._first_folder.glob(pattern), *moved} - in_use)
        for path in sorted(existing, key=lambda file: file.stat().st_mtime, reverse=True):
            blocks = journal_index.index_metrics_file(path)
            runs = journal_index.run_ids_in_metrics_blocks(blocks)
            if matches_this_run(runs) and (first := _first_with(keys, path, blocks)):
                began = journal_lines.training_step_of_record(first)
                if began is None or began >= start:
                    return None
                reached = max(steps.last for block in blocks for steps in block.step_ranges(keys))
                return None if not runs and _starts_over(start, reached) else path
        return None

    def _resume(self, update: MetricsUpdate) -> None:
        """Move the inherited rows that this update repeats to `*.superseded`."""
        inherited = self._inherited
        if not inherited.reached and matches_this_run(inherited.runs):
            return
        # Key by key, so that an evaluation at step 0 does not supersede the training so far.
        keys = journal_lines.metric_series_keys(update.metrics) & inherited.reached.keys()
        start = journal_lines.training_step_of_metrics(update.metrics, update.step)
        if not keys or start is None:
            # At first the run may still load a checkpoint, which gives it the file's identity.
            if self._written >= _MOST_EARLY_UPDATES and not matches_this_run(inherited.runs):
                self._supersede_all()
            return
        reached = max(inherited.reached[key] for key in keys)
        starts_over = not inherited.runs and _starts_over(start, reached)
        is_training = max(inherited.rows[key] for key in keys) == max(inherited.rows.values())
        if not matches_this_run(inherited.runs) or (starts_over and is_training):
            self._supersede_all()
            return
        if reached >= start:
            first = (-math.inf,) if starts_over else start
            if self._supersede(keys, first):
                logger.info(
                    "Continuing %s; the steps that are repeated are in *.superseded.", self.path
                )
        else:
            self._undo_rollback(keys, reached, start)
        for key in keys:
            del inherited.reached[key]
        self.earlier_rows_changed = True

    def _undo_rollback(
        self, keys: set[SeriesKey], reached: StepPosition, start: StepPosition
    ) -> None:
        """Take back the rows that a job set aside, if it rolled back and died before it saved."""
        aside = _superseded_path(self.path)
        lines = superseded.find_metrics_to_restore(self.path, aside, keys, reached, start)
        if not lines:
            return
        first, _ = lines[0]
        self._supersede(keys, first)
        size, restored = self._inherited.size, b"".join(line for _, line in lines)
        with self._rewriting() as (old, new):
            _copy(old, new, 0, size)
            new.write(restored)
            _copy(old, new, size, self.path.stat().st_size)
        self._inherited.size += len(restored)
        logger.info("A rollback was never saved, so %s has its earlier rows again.", self.path)

    def _supersede_all(self) -> None:
        self._supersede()
        self.earlier_rows_changed = True
        logger.warning("%s held another run's metrics, now in *.superseded.", self.path)

    def _supersede(self, keys: set[SeriesKey] | None = None, start: StepPosition = ()) -> bool:
        """Move inherited lines to `*.superseded`, and return whether there were any.

        Those are the lines of `keys` from `start` on, and damaged ones. Without `keys`, all move.
        """
        size, end = self.path.stat().st_size, self._inherited.size
        with _appending(_superseded_path(self.path)) as aside, self.path.open("rb") as old:
            if _ends_mid_line(old, end):
                end = self._inherited.size = min(size, end + 1)  # `_append` ends a cut line.
            if keys is None:
                leaving = [range(end)] if end else []
            else:
                leaving = journal_index.metric_byte_ranges_from_step(self.path, end, keys, start)
            for part in leaving:
                _copy(old, aside, part.start, part.stop)
                if _ends_mid_line(old, part.stop):
                    aside.write(b"\n")
            aside.flush()
            moved = sum(map(len, leaving))
            if leaving and leaving[0].start + moved == size:
                os.truncate(self.path, leaving[0].start)  # This needs no room for a copy.
            elif leaving:
                self._rewrite_without([*leaving, range(size, size)])
        self._inherited.size -= moved
        return bool(moved)

    def _rewrite_without(self, parts: list[range]) -> None:
        """Remove these byte ranges from the file. The last is empty, and marks the file's end."""
        start, size = parts[0].start, parts[-1].stop
        if size - start <= _LONGEST_TAIL and start > _BLOCKS_AT_ONCE * journal_index.BLOCK_BYTES:
            _cut_from_tail(self.path, parts)  # Copying gigabytes would hold up every job.
            self._inherited.switch_to(open_bytes(self.path))
            return
        with self._rewriting() as (old, new):
            for before, after in itertools.pairwise([range(0), *parts]):
                _copy(old, new, before.stop, after.start)

    @contextlib.contextmanager
    def _rewriting(self) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        sharers = [self, *(other for other in self._others() if other.path == self.path)]
        for journal in sharers:
            journal.close()  # Each opens the new file at its next update.
        with (
            files.atomic_write(self.path, is_durable=False) as kept,
            self.path.open("rb") as old,
            kept.open("wb") as new,
        ):
            yield old, new
            rewritten = open_bytes(kept)
        self._inherited.switch_to(rewritten)
        with contextlib.suppress(OSError):  # The lines have moved, whether or not it is locked.
            lock = files.try_hold_lock(self.path)
            for journal in sharers:
                journal._lock = lock

    def move_to(self, folder: Path) -> Path | None:
        """Flush the metrics file and move it into `folder`. Return its new path, if it exists."""
        with contextlib.suppress(OSError):  # The new folder may have the room.
            self._flush()
        self.close()
        self._lock = None
        if not self._has_started:
            self.path = folder.absolute() / self.path.name if self._waiting else self.path
        elif self.path.is_file() and not folder.samefile(self.path.parent):
            self._move_file(folder.absolute() / self.path.name)
        self._flush()
        if self._inherited.size and not matches_this_run(self._inherited.runs):
            self._supersede_all()
        self.close()
        self._lock = None
        if not self._has_started or not self.path.is_file():
            return None
        self._has_moved = True
        return self.path

    def _move_file(self, target: Path) -> None:
        if target.exists() and not files.try_hold_lock(target):
            target, _ = files.create_locked_file(target, "-")
        elif target.exists():
            with target.open("rb") as old, _appending(_superseded_path(target)) as aside:
                shutil.copyfileobj(old, aside)
        with files.atomic_write(target, is_durable=False) as partial:
            shutil.copyfile(self.path, partial)
        source, self.path = self.path, target
        journal_index.copy_metrics_index(source, target)
        if self._inherited.size:
            self._inherited.switch_to(open_bytes(target))
        _report_path_to_launch(target)
        if not self._has_moved:  # An earlier `finalize` keeps its copy.
            source.unlink()
            journal_index.remove_metrics_index(source)
        if not self._is_named and source.stem.startswith(source.parent.name):
            with contextlib.suppress(OSError):  # The folder that was made for it, if empty.
                source.parent.rmdir()
        elif not self._has_moved:
            try:
                with files.atomic_write(source.with_name(f".{source.name}.moved"), False) as note:
                    note.write_bytes(os.fsencode(target) + b"\n")
            except OSError as error:
                logger.warning("To resume these metrics, give jsonl_path=%s (%s).", target, error)

    def close(self) -> None:
        """Close the metrics file. The next write opens it again."""
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):
                file.close()

    def flush_or_save_elsewhere(self) -> None:
        """Write the queued metrics to their file, or else to a temporary file or the log."""
        if not self._waiting or os.getpid() != self._process:
            return
        try:
            self._flush()
        except (OSError, EzpzError) as error:
            lost = f"{len(self._waiting)} updates could not be written to {self.path} ({error})"
            try:
                with tempfile.NamedTemporaryFile(suffix=f"-{self.path.name}", delete=False) as file:
                    file.writelines(map(journal_lines.encode_metrics_line, self._waiting))
                logger.error("%s; they are in %s:%s", lost, os.uname().nodename, file.name)
            except OSError:
                lines = b"".join(map(journal_lines.encode_metrics_line, self._waiting)).decode()
                logger.error("%s; here they are:\n%s", lost, lines)
            self._waiting.clear()

    def __del__(self) -> None:
        self.flush_or_save_elsewhere()
        self.close()


@atexit.register
def _flush_or_rescue_all() -> None:
    for journal in list(_journals):
        journal.flush_or_save_elsewhere()


def _report_path_to_launch(path: Path) -> None:
    """Note the file's path for `ezpz launch`, so that `ezpz runs` finds the metrics."""
    if folder := os.environ.get(NOTES_VARIABLE):
        with contextlib.suppress(OSError), Path(folder, "metrics").open("ab") as note:
            note.write(os.fsencode(path) + b"\n")


def _starts_over(start: StepPosition, reached: StepPosition) -> bool:
    """Guess whether a run begins anew, for a file that names no run. Steps start at 0 or 1."""
    is_beginning = start[0] <= start[-1] <= 1
    return is_beginning and reached > (*start[:-1], start[-1] + 1)


def _superseded_path(journal: Path) -> Path:
    return journal.with_name(f"{journal.name}.superseded")


def _ends_mid_line(file: BinaryIO, end: int) -> bool:
    return end > 0 and os.pread(file.fileno(), 1, end - 1) != b"\n"


def _first_with(keys: set[SeriesKey], path: Path, blocks: list[JsonlBlock]) -> JournalRecord | None:
    block = next((block for block in blocks if not keys.isdisjoint(block.ranges)), None)
    with path.open("rb") as file:
        records = journal_lines.decode_metrics_lines(block.lines(file) if block else (), path)
    return next((r for r in records if keys & journal_lines.metric_series_keys(r["metrics"])), None)


def _cut_from_tail(path: Path, parts: list[range]) -> None:
    """Remove these parts in place, with one write, so that a kill after it leaves only blanks."""
    with path.open("r+b", buffering=0) as file:
        start = file.seek(parts[0].start)
        old = file.readall()
        gaps = itertools.pairwise(parts)
        new = b"".join(old[before.stop - start : after.start - start] for before, after in gaps)
        if os.pwrite(file.fileno(), new.ljust(len(old) - 1) + b"\n", start) < len(old):
            os.pwrite(file.fileno(), old, start)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        file.truncate(start + len(new))


def _copy(source: BinaryIO, target: BinaryIO, start: int, end: int) -> None:
    source.seek(start)
    while data := source.read(min(MIB, end - source.tell())):
        target.write(data)


@contextlib.contextmanager
def _appending(path: Path) -> Iterator[BinaryIO]:
    """Open a file for appending, and take the addition back if the block fails."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            yield file
    except OSError:
        if size:
            os.truncate(path, size)
        else:
            path.unlink(missing_ok=True)
        raise
    if not path.stat().st_size:
        path.unlink()
