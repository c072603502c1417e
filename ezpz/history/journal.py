"""The live JSONL file of a History, and how a resumed run takes it over."""

import atexit
import collections
import contextlib
import glob
import math
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from ezpz.cluster.programs import NOTES_VARIABLE
from ezpz.errors import EzpzError
from ezpz.files import atomic_write
from ezpz.history import records, rollback
from ezpz.history.records import Position, Record, Series, Update
from ezpz.log import get_logger
from ezpz.utils.appending import append_whole
from ezpz.utils.holding import Hold, hold, hold_new
from ezpz.utils.identity import may_continue

logger = get_logger(__name__)

_AUTOMATIC_NAMES = "[0-9]" * 8 + "-" + "[0-9]" * 6 + "*.jsonl"
# A resumed run may log a few other things, such as an evaluation, before its first step.
_PRELUDE_UPDATES = 8
# A try that fails may first have copied much of a long file. Such tries get 5% of the time.
_SLOW_TRY_SECONDS, _PAUSE_FACTOR = 0.25, 20

_all: "weakref.WeakSet[Journal]" = weakref.WeakSet()


@dataclass
class _Inherited:
    """What earlier jobs wrote, which is the first `size` bytes of the file."""

    size: int = 0
    runs: set[str] = field(default_factory=set)
    reached: dict[Series, Position] = field(default_factory=dict)
    """How far each series got. It is dropped once this job has logged it."""
    rows: collections.Counter[Series] = field(default_factory=collections.Counter)

    @classmethod
    def read(cls, path: Path) -> "_Inherited":
        found = cls(path.stat().st_size)
        for record in records.read_records(path):
            if "run" in record:
                found.runs.add(str(record["run"]))
            if (reached := records.position_of(record)) is not None:
                for key in records.series(record["metrics"]):
                    found.reached[key] = max(reached, found.reached.get(key, reached))
                    found.rows[key] += 1
        return found


class Journal:
    """Writes each update once, and creates nothing until the first.

    While the disk fails, updates wait in memory. Each step of writing one changes this object
    only after its files, so a step that failed is simply taken again.
    """

    def __init__(self, path: Path, is_named: bool, overwrite: bool) -> None:
        self._waiting: collections.deque[Update] = collections.deque()
        self._file: BinaryIO | None = None
        self.path = path.absolute()
        self._first_folder = self.path.parent
        self._is_named, self._overwrite = is_named, overwrite
        self._has_started = self._has_moved = False
        self._is_failing = False
        self._written = 0
        self._next_try = 0.0
        self._process = os.getpid()
        self._first_updates: list[Update] | None = None if overwrite else []
        """Kept while the run may yet turn out to continue one in another file."""
        self._inherited = _Inherited()
        self._hold: Hold | None = None
        self.has_new_past = False
        """Set when a resume has changed the rows that come before this job's."""
        self.has_rival = False
        """Whether a job that is still running writes its metrics in the same place."""
        _all.add(self)

    @property
    def unwritten(self) -> int:
        return len(self._waiting)

    def write(self, update: Update) -> None:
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

    def records(self) -> Iterator[Record]:
        """Yield all of the run's rows, with those that are waiting."""
        yield from records.read_records(self.path)
        yield from filter(None, (records.decode(records.encode(one)) for one in self._waiting))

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

    def _append(self, update: Update) -> None:
        if self._file is None:
            _tell_launch(self.path)
            # Unbuffered, so that a kill loses nothing.
            self._file = file = self.path.open("a+b", buffering=0)
            if (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n":
                append_whole(file.fileno(), b"\n")
        append_whole(self._file.fileno(), records.encode(update))

    def _others(self) -> list["Journal"]:
        return [j for j in _all if j is not self and j._has_started and not j._has_moved]

    def _start(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self._is_named:
            self.path, self._hold = hold_new(self.path, "-")
        elif sharer := next((other for other in self._others() if other.path == self.path), None):
            # Another History of this very run.
            self._first_updates, self._hold, self._inherited = None, sharer._hold, sharer._inherited
        else:
            self._take_named()
        self._has_started = True

    def _take_named(self) -> None:
        existed = self.path.is_file()
        if not (held := hold(self.path)):
            taken = self.path
            self.path, held = hold_new(taken, "-")
            self._keep_apart_from(taken)
        elif self._overwrite:
            self.path.write_bytes(b"")
        elif existed:
            self._inherited, self._first_updates = _Inherited.read(self.path), None
        self._hold = held

    def _keep_apart_from(self, taken: Path) -> None:
        logger.warning("Another job is writing %s, so this one writes %s.", taken, self.path.name)
        self.has_rival, self._first_updates = True, None

    def _join_earlier(self, update: Update) -> None:
        """Move into the file of the run that this one continues, if there is one."""
        updates, keys = self._first_updates or [], records.series(update.metrics)
        if len(updates) > _PRELUDE_UPDATES:
            self._first_updates = None
            return
        for written in updates:
            keys -= records.series(written.metrics)
        start = records.position(update.metrics, update.step)
        if start is None or not keys or not (earlier := self._find_earlier(keys, start)):
            return
        self.close()
        inherited = _Inherited.read(earlier)
        if earlier.parent != self.path.parent:
            with atomic_write(self.path, is_durable=False) as partial:
                shutil.copyfile(earlier, partial)
            self._hold = hold(self.path)
        elif held := hold(earlier):
            self.path.unlink(missing_ok=True)
            self.path, self._hold = earlier, held
        else:
            self._keep_apart_from(earlier)
            return
        self._inherited, self._first_updates, self.has_new_past = inherited, None, True
        self._waiting.extendleft(reversed(updates))

    def _find_earlier(self, keys: set[Series], start: Position) -> Path | None:
        """Return this run's last file that has these keys, if they began there before `start`."""
        pattern = glob.escape(self.path.name) if self._is_named else _AUTOMATIC_NAMES
        notes = self._first_folder.glob(f".{pattern}.moved")
        moved = {Path(os.fsdecode(note.read_bytes().rstrip(b"\n"))) for note in notes}
        in_use = {self.path, *(other.path for other in self._others())}
        existing = filter(Path.is_file, {*self._first_folder.glob(pattern), *moved} - in_use)
        for path in sorted(existing, key=lambda file: file.stat().st_mtime, reverse=True):
            alike = (r for r in records.read_records(path) if keys & records.series(r["metrics"]))
            if first := next(alike, None):
                if not may_continue(runs := records.runs_in(path)):
                    continue
                began = records.position_of(first)
                if began is None or began >= start:
                    return None
                positions = filter(None, map(records.position_of, alike))
                starts_over = not runs and _starts_over(start, max(positions, default=began))
                return None if starts_over else path
        return None

    def _resume(self, update: Update) -> None:
        """Set aside the inherited rows that this update supersedes."""
        inherited = self._inherited
        if not inherited.reached and may_continue(inherited.runs):
            return
        # Key by key, so that an evaluation at step 0 does not supersede the training so far.
        keys = records.series(update.metrics) & inherited.reached.keys()
        start = records.position(update.metrics, update.step)
        if not keys or start is None:
            # At first the run may still load a checkpoint, which gives it the file's identity.
            if self._written >= _PRELUDE_UPDATES and not may_continue(inherited.runs):
                self._set_all_aside()
            return
        reached = max(inherited.reached[key] for key in keys)
        starts_over = not inherited.runs and _starts_over(start, reached)
        is_training = max(inherited.rows[key] for key in keys) == max(inherited.rows.values())
        if not may_continue(inherited.runs) or (starts_over and is_training):
            self._set_all_aside()
            return
        if reached >= start:
            first = (-math.inf,) if starts_over else start
            if self._set_aside(lambda line: _repeats(line, keys, first)):
                logger.info(
                    "Continuing %s; the steps that are repeated are in *.superseded.", self.path
                )
        else:
            self._undo_rollback(keys, reached, start)
        for key in keys:
            del inherited.reached[key]
        self.has_new_past = True

    def _undo_rollback(self, keys: set[Series], reached: Position, start: Position) -> None:
        """Take back the rows that a job set aside, if it rolled back and died before it saved."""
        aside = self._beside(".superseded")
        if not (lines := rollback.displaced_lines(self.path, aside, keys, reached, start)):
            return
        first, _ = lines[0]
        self._set_aside(lambda line: _repeats(line, keys, first))
        size, restored = self._inherited.size, b"".join(line for _, line in lines)
        with self._rewriting() as (old, new):
            while line := old.readline(size - old.tell()):
                new.write(line)
            new.write(restored)
            shutil.copyfileobj(old, new)
        self._inherited.size += len(restored)
        logger.info("A rollback was never saved, so %s has its earlier rows again.", self.path)

    def _set_all_aside(self) -> None:
        self._set_aside(lambda _: True)
        self.has_new_past = True
        logger.warning("%s held another run's metrics, now in *.superseded.", self.path)

    def _set_aside(self, leaves: Callable[[bytes], bool]) -> bool:
        """Move the inherited lines that `leaves` chooses to a file of their own, if it does any."""
        leaving: set[int] = set()
        size = moved = 0
        with _appending(self._beside(".superseded")) as aside, self.path.open("rb") as old:
            for line in old:
                if size < self._inherited.size and leaves(line):
                    aside.write(line.rstrip(b"\n") + b"\n")
                    leaving.add(size)
                    moved += len(line)
                size += len(line)
            aside.flush()
            if leaving and min(leaving) + moved == size:
                os.truncate(self.path, min(leaving))  # This needs no room for a copy.
            elif leaving:
                self._rewrite_without(leaving)
        self._inherited.size = max(0, self._inherited.size - moved)
        return bool(moved)

    def _rewrite_without(self, offsets: set[int]) -> None:
        with self._rewriting() as (old, new):
            offset = 0
            for line in old:
                if offset not in offsets:
                    new.write(line)
                offset += len(line)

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
        with contextlib.suppress(OSError):  # The lines have moved, whether or not it is locked.
            held = hold(self.path)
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
        if self._inherited.size and not may_continue(self._inherited.runs):
            self._set_all_aside()
        self.close()
        self._hold = None
        if not self._has_started or not self.path.is_file():
            return None
        self._has_moved = True
        return self.path

    def _move_file(self, target: Path) -> None:
        if target.exists() and not hold(target):
            target, _ = hold_new(target, "-")
        elif target.exists():
            _keep_earlier(target)
        with atomic_write(target, is_durable=False) as partial:
            shutil.copyfile(self.path, partial)
        source, self.path = self.path, target
        _tell_launch(target)
        if not self._has_moved:  # An earlier `finalize` keeps its copy.
            source.unlink()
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
                    file.writelines(map(records.encode, self._waiting))
                logger.error("%s; they are in %s:%s", lost, os.uname().nodename, file.name)
            except OSError:
                lines = b"".join(map(records.encode, self._waiting)).decode()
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


def _starts_over(start: Position, reached: Position) -> bool:
    """Guess it, for a file that names no run. Programs count from 0 or from 1."""
    is_beginning = start[0] <= start[-1] <= 1
    return is_beginning and reached > (*start[:-1], start[-1] + 1)


def _repeats(line: bytes, keys: set[Series], start: Position) -> bool:
    if not (record := records.decode(line)):
        return True
    reached = records.position_of(record)
    is_alike = not keys.isdisjoint(records.series(record["metrics"]))
    return is_alike and reached is not None and reached >= start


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
