"""The live JSONL file of a History, and how a resumed run takes it over."""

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

from ezpz.common.environment import NOTES_VARIABLE
from ezpz.common.errors import EzpzError
from ezpz.common.files import (
    HeldLock,
    append_whole,
    atomic_write,
    create_locked_file,
    try_hold_lock,
)
from ezpz.common.step_counters import StepAxis
from ezpz.common.text import MIB, open_bytes, read_lines
from ezpz.history import journal_index, journal_lines, superseded
from ezpz.history.journal_index import IndexBlock, JournalScanner
from ezpz.history.journal_lines import JournalRecord, MetricsUpdate, SeriesKey, StepPosition
from ezpz.log import get_logger
from ezpz.utils.run_identity import may_continue_runs

logger = get_logger(__name__)

_AUTOMATIC_NAMES = "[0-9]" * 8 + "-" + "[0-9]" * 6 + "*.jsonl"
# A resumed run may log a few other things, such as an evaluation, before its first step.
_PRELUDE_UPDATES = 8
# A try that fails may first have copied much of a long file. Such tries get 5% of the time.
_SLOW_TRY_SECONDS, _PAUSE_FACTOR = 0.25, 20
_BLOCKS_AT_ONCE = 4
_LONGEST_TAIL = 30 * MIB

_all: "weakref.WeakSet[MetricsJournal]" = weakref.WeakSet()


@dataclass
class _Inherited:
    """What earlier jobs wrote, which is the first `size` bytes of the file."""

    size: int = 0
    runs: set[str] = field(default_factory=set)
    reached: dict[SeriesKey, StepPosition] = field(default_factory=dict)
    """How far each series got. It is dropped once this job has logged it."""
    rows: collections.Counter[SeriesKey] = field(default_factory=collections.Counter)

    file: IO[bytes] | None = None
    """Kept open, since its rows are read late, when another History may have moved the file."""

    @classmethod
    def read(cls, path: Path) -> "_Inherited":
        size = path.stat().st_size
        blocks = journal_index.read_index(path, size)
        spans = journal_index.step_ranges_in_blocks(blocks)
        reached = {key: span.most for key, span in spans.items()}
        rows = collections.Counter({key: span.rows for key, span in spans.items()})
        return cls(size, journal_index.run_ids_in_blocks(blocks), reached, rows)

    def follow(self, file: IO[bytes]) -> None:
        """Take the rows from this file, which has replaced the last."""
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
    """Writes each update once, and creates nothing until the first.

    While the disk fails, updates wait in memory. Each step of writing one changes this object
    only after its files, so a step that failed is simply taken again.
    """

    def __init__(self, path: Path, is_named: bool, overwrite: bool) -> None:
        self._waiting: collections.deque[MetricsUpdate] = collections.deque()
        self._file: BinaryIO | None = None
        self.path = path.absolute()
        self._first_folder = self.path.parent
        self._is_named, self._overwrite = is_named, overwrite
        self._has_started = self._has_moved = False
        self._is_failing = False
        self._written = self._last_length = self._unindexed_bytes = 0
        self._next_try = 0.0
        self._process = os.getpid()
        self._first_updates: list[MetricsUpdate] | None = None if overwrite else []
        """Kept while the run may yet turn out to continue one in another file."""
        self._inherited = _Inherited()
        self._hold: HeldLock | None = None
        self.has_new_past = False
        """Set when a resume has changed the rows that come before this job's."""
        self.has_rival = False
        """Whether a job that is still running writes its metrics in the same place."""
        _all.add(self)

    @property
    def unwritten(self) -> int:
        return len(self._waiting)

    def write(self, update: MetricsUpdate) -> None:
        """Append an update, after those that are waiting. A failing disk raises nothing."""
        self._waiting.append(update)
        if (started := time.monotonic()) < self._next_try:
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
            if (seconds := time.monotonic() - started) > _SLOW_TRY_SECONDS:
                self._next_try = time.monotonic() + _PAUSE_FACTOR * seconds

    def past(self) -> Iterator[JournalRecord]:
        """Yield the rows of earlier jobs that this one has not superseded."""
        return journal_lines.decode_lines(self._inherited.lines(self.path), self.path)

    def axis(self, with_last: bool) -> StepAxis:
        """Return the trackers' axis after all of the run's updates, or after all but the last."""
        size, waiting = self.path.stat().st_size, list(self._waiting)
        if not with_last:
            size -= 0 if waiting else self._last_length
            waiting = waiting[:-1]
        blocks = journal_index.read_index(self.path, size)
        axis = StepAxis(blocks[-1].axis if blocks else ())
        for update in waiting:
            if update.step is None:
                axis.place(update.metrics)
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
            _tell_launch(self.path)
            # Unbuffered, so that a kill loses nothing.
            self._file = file = self.path.open("a+b", buffering=0)
            if (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n":
                append_whole(file.fileno(), b"\n")
        append_whole(self._file.fileno(), line := journal_lines.encode_line(update))
        self._last_length = len(line)
        self._unindexed_bytes += len(line)
        if self._unindexed_bytes > _BLOCKS_AT_ONCE * journal_index.BLOCK_BYTES:
            self._unindexed_bytes = 0
            with contextlib.suppress(OSError, EzpzError):  # It only saves the next job time.
                journal_index.read_index(self.path)

    def _others(self) -> list["MetricsJournal"]:
        return [j for j in _all if j is not self and j._has_started and not j._has_moved]

    def _start(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self._is_named:
            self.path, self._hold = create_locked_file(self.path, "-")
        elif sharer := next((other for other in self._others() if other.path == self.path), None):
            # Another History of this very run.
            self._first_updates, self._hold, self._inherited = None, sharer._hold, sharer._inherited
        else:
            self._take_named()
        self._has_started = True

    def _take_named(self) -> None:
        existed = self.path.is_file()
        if not (held := try_hold_lock(self.path)):
            taken = self.path
            self.path, held = create_locked_file(taken, "-")
            self._keep_apart_from(taken)
        elif self._overwrite:
            self.path.write_bytes(b"")
        elif existed:
            inherited = _Inherited.read(self.path)
            inherited.follow(open_bytes(self.path))
            self._inherited, self._first_updates = inherited, None
        self._hold = held

    def _keep_apart_from(self, taken: Path) -> None:
        logger.warning("Another job is writing %s, so this one writes %s.", taken, self.path.name)
        self.has_rival, self._first_updates = True, None

    def _join_earlier(self, update: MetricsUpdate) -> None:
        """Move into the file of the run that this one continues, if there is one."""
        updates, keys = self._first_updates or [], journal_lines.series_keys(update.metrics)
        if len(updates) > _PRELUDE_UPDATES:
            self._first_updates = None
            return
        for written in updates:
            keys -= journal_lines.series_keys(written.metrics)
        start = journal_lines.step_position(update.metrics, update.step)
        if start is None or not keys or not (earlier := self._find_earlier(keys, start)):
            return
        self.close()
        inherited = _Inherited.read(earlier)
        if earlier.parent != self.path.parent:
            with atomic_write(self.path, is_durable=False) as partial:
                shutil.copyfile(earlier, partial)
                inherited.follow(open_bytes(partial))
            journal_index.copy_index(earlier, self.path)
            self._hold = try_hold_lock(self.path)
        elif held := try_hold_lock(earlier):
            inherited.follow(open_bytes(earlier))
            self.path.unlink(missing_ok=True)
            self.path, self._hold = earlier, held
        else:
            self._keep_apart_from(earlier)
            return
        self._inherited, self._first_updates, self.has_new_past = inherited, None, True
        self._waiting.extendleft(reversed(updates))

    def _find_earlier(self, keys: set[SeriesKey], start: StepPosition) -> Path | None:
        """Return this run's last file that has these keys, if they began there before `start`."""
        pattern = glob.escape(self.path.name) if self._is_named else _AUTOMATIC_NAMES
        notes = self._first_folder.glob(f".{pattern}.moved")
        moved = {Path(os.fsdecode(note.read_bytes().rstrip(b"\n"))) for note in notes}
        in_use = {self.path, *(other.path for other in self._others())}
        existing = filter(Path.is_file, {*self._first_folder.glob(pattern), *moved} - in_use)
        for path in sorted(existing, key=lambda file: file.stat().st_mtime, reverse=True):
            blocks = journal_index.read_index(path)
            runs = journal_index.run_ids_in_blocks(blocks)
            if may_continue_runs(runs) and (first := _first_with(keys, path, blocks)):
                began = journal_lines.record_position(first)
                if began is None or began >= start:
                    return None
                reached = max(span.most for block in blocks for span in block.spans_of(keys))
                return None if not runs and _starts_over(start, reached) else path
        return None

    def _resume(self, update: MetricsUpdate) -> None:
        """Set aside the inherited rows that this update supersedes."""
        inherited = self._inherited
        if not inherited.reached and may_continue_runs(inherited.runs):
            return
        # Key by key, so that an evaluation at step 0 does not supersede the training so far.
        keys = journal_lines.series_keys(update.metrics) & inherited.reached.keys()
        start = journal_lines.step_position(update.metrics, update.step)
        if not keys or start is None:
            # At first the run may still load a checkpoint, which gives it the file's identity.
            if self._written >= _PRELUDE_UPDATES and not may_continue_runs(inherited.runs):
                self._set_all_aside()
            return
        reached = max(inherited.reached[key] for key in keys)
        starts_over = not inherited.runs and _starts_over(start, reached)
        is_training = max(inherited.rows[key] for key in keys) == max(inherited.rows.values())
        if not may_continue_runs(inherited.runs) or (starts_over and is_training):
            self._set_all_aside()
            return
        if reached >= start:
            first = (-math.inf,) if starts_over else start
            if self._set_aside(keys, first):
                logger.info(
                    "Continuing %s; the steps that are repeated are in *.superseded.", self.path
                )
        else:
            self._undo_rollback(keys, reached, start)
        for key in keys:
            del inherited.reached[key]
        self.has_new_past = True

    def _undo_rollback(
        self, keys: set[SeriesKey], reached: StepPosition, start: StepPosition
    ) -> None:
        """Take back the rows that a job set aside, if it rolled back and died before it saved."""
        aside = self._beside(".superseded")
        if not (lines := superseded.find_lines_to_restore(self.path, aside, keys, reached, start)):
            return
        first, _ = lines[0]
        self._set_aside(keys, first)
        size, restored = self._inherited.size, b"".join(line for _, line in lines)
        with self._rewriting() as (old, new):
            _copy(old, new, 0, size)
            new.write(restored)
            _copy(old, new, size, self.path.stat().st_size)
        self._inherited.size += len(restored)
        logger.info("A rollback was never saved, so %s has its earlier rows again.", self.path)

    def _set_all_aside(self) -> None:
        self._set_aside()
        self.has_new_past = True
        logger.warning("%s held another run's metrics, now in *.superseded.", self.path)

    def _set_aside(self, keys: set[SeriesKey] | None = None, start: StepPosition = ()) -> bool:
        """Move inherited lines to a file of their own, and return whether there were any.

        They are the damaged ones and those of `keys` from `start` on; without `keys`, all.
        """
        size, end = self.path.stat().st_size, self._inherited.size
        with _appending(self._beside(".superseded")) as aside, self.path.open("rb") as old:
            if end and os.pread(old.fileno(), 1, end - 1) != b"\n":
                end = self._inherited.size = min(size, end + 1)  # `_append` ends a cut line.
            leaving = [range(end)] if keys is None else _repeats(self.path, end, keys, start)
            for part in (leaving := list(filter(None, leaving))):
                _copy(old, aside, part.start, part.stop)
                if os.pread(old.fileno(), 1, part.stop - 1) != b"\n":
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
        """The last part is empty, and marks the file's end."""
        start, size = parts[0].start, parts[-1].stop
        if size - start <= _LONGEST_TAIL and start > _BLOCKS_AT_ONCE * journal_index.BLOCK_BYTES:
            _cut_from_tail(self.path, parts)  # Copying gigabytes would hold up every job.
            self._inherited.follow(open_bytes(self.path))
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
            atomic_write(self.path, is_durable=False) as kept,
            self.path.open("rb") as old,
            kept.open("wb") as new,
        ):
            yield old, new
            rewritten = open_bytes(kept)
        self._inherited.follow(rewritten)
        with contextlib.suppress(OSError):  # The lines have moved, whether or not it is locked.
            held = try_hold_lock(self.path)
            for journal in sharers:
                journal._hold = held

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(self.path.name + suffix)

    def move_to(self, folder: Path) -> Path | None:
        """Return the file's new place, where later updates also go. It then has every update."""
        with contextlib.suppress(OSError):  # The new folder may have the room.
            self._flush()
        self.close()
        self._hold = None
        if not self._has_started:
            self.path = folder.absolute() / self.path.name if self._waiting else self.path
        elif self.path.is_file() and not folder.samefile(self.path.parent):
            self._move_file(folder.absolute() / self.path.name)
        self._flush()
        if self._inherited.size and not may_continue_runs(self._inherited.runs):
            self._set_all_aside()
        self.close()
        self._hold = None
        if not self._has_started or not self.path.is_file():
            return None
        self._has_moved = True
        return self.path

    def _move_file(self, target: Path) -> None:
        if target.exists() and not try_hold_lock(target):
            target, _ = create_locked_file(target, "-")
        elif target.exists():
            _keep_earlier(target)
        with atomic_write(target, is_durable=False) as partial:
            shutil.copyfile(self.path, partial)
        source, self.path = self.path, target
        journal_index.copy_index(source, target)
        if self._inherited.size:
            self._inherited.follow(open_bytes(target))
        _tell_launch(target)
        if not self._has_moved:  # An earlier `finalize` keeps its copy.
            source.unlink()
            journal_index.remove_index(source)
        if not self._is_named and source.stem.startswith(source.parent.name):
            with contextlib.suppress(OSError):  # The folder that was made for it, if empty.
                source.parent.rmdir()
        elif not self._has_moved:
            try:
                with atomic_write(source.with_name(f".{source.name}.moved"), False) as note:
                    note.write_bytes(os.fsencode(target) + b"\n")
            except OSError as error:
                logger.warning("To resume these metrics, give jsonl_path=%s (%s).", target, error)

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):
                file.close()

    def write_the_rest(self) -> None:
        """Give the waiting updates their last chance, if need be in the temporary folder."""
        if not self._waiting or os.getpid() != self._process:
            return
        try:
            self._flush()
        except (OSError, EzpzError) as error:
            lost = f"{len(self._waiting)} updates could not be written to {self.path} ({error})"
            try:
                with tempfile.NamedTemporaryFile(suffix=f"-{self.path.name}", delete=False) as file:
                    file.writelines(map(journal_lines.encode_line, self._waiting))
                logger.error("%s; they are in %s:%s", lost, os.uname().nodename, file.name)
            except OSError:
                lines = b"".join(map(journal_lines.encode_line, self._waiting)).decode()
                logger.error("%s; here they are:\n%s", lost, lines)
            self._waiting.clear()

    def __del__(self) -> None:
        self.write_the_rest()
        self.close()


@atexit.register
def _write_the_rest_of_all() -> None:
    for journal in list(_all):
        journal.write_the_rest()


def _tell_launch(path: Path) -> None:
    """So that `ezpz runs` finds the metrics."""
    if folder := os.environ.get(NOTES_VARIABLE):
        with contextlib.suppress(OSError), Path(folder, "metrics").open("ab") as note:
            note.write(os.fsencode(path) + b"\n")


def _starts_over(start: StepPosition, reached: StepPosition) -> bool:
    """Guess it, for a file that names no run. Programs count from 0 or from 1."""
    is_beginning = start[0] <= start[-1] <= 1
    return is_beginning and reached > (*start[:-1], start[-1] + 1)


def _first_with(keys: set[SeriesKey], path: Path, blocks: list[IndexBlock]) -> JournalRecord | None:
    for block in blocks:
        if not keys.isdisjoint(block.spans):
            with path.open("rb") as file:
                found = journal_lines.decode_lines(block.lines(file), path)
            return next(
                (one for one in found if keys & journal_lines.series_keys(one["metrics"])), None
            )
    return None


def _repeats(path: Path, size: int, keys: set[SeriesKey], start: StepPosition) -> list[range]:
    """Return where the damaged lines are, and those of `keys` from `start` on, up to `size`."""
    parts: list[range] = []
    scanner = JournalScanner(path)
    with path.open("rb") as file:
        for block in journal_index.read_index(path, size):
            if not block.is_damaged and all(span.most < start for span in block.spans_of(keys)):
                continue
            found, leaving = scanner.scan(lines := block.lines(file))
            for rows in found:
                if not keys.isdisjoint(rows.layout.series):
                    places = zip(rows.lines, rows.positions(), strict=False)
                    leaving += (line for line, position in places if position >= start)
            offsets = list(itertools.accumulate(map(len, lines), initial=block.start))
            for line in sorted(leaving):
                is_next = parts and parts[-1].stop == offsets[line]
                first = parts.pop().start if is_next else offsets[line]
                parts.append(range(first, offsets[line + 1]))
    return parts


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
    """Give the space back if the block fails."""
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


def _keep_earlier(file: Path) -> None:
    with file.open("rb") as old, _appending(file.with_name(f"{file.name}.superseded")) as aside:
        shutil.copyfileobj(old, aside)
