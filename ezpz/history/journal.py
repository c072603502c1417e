"""The live JSONL file of a History, and how a resumed run takes it over."""

import contextlib
import glob
import math
import os
import shutil
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from ezpz.cluster.programs import NOTES_VARIABLE
from ezpz.files import atomic_write
from ezpz.history import records
from ezpz.history.records import Position
from ezpz.history.table import Row, Table
from ezpz.log import get_logger
from ezpz.utils.holding import Hold, hold, hold_new
from ezpz.utils.identity import may_continue

logger = get_logger(__name__)

_AUTOMATIC_NAMES = "[0-9]" * 8 + "-" + "[0-9]" * 6 + "*.jsonl"
# A resumed run may log a few other things, such as an evaluation, before its first step.
_PRELUDE_UPDATES = 8

Update = tuple[Row, Mapping[str, float], int | None]

_all: "weakref.WeakSet[Journal]" = weakref.WeakSet()


class Journal:
    """Creates nothing until the first update. A disk that fails costs the file, not the run."""

    def __init__(self, path: Path, is_named: bool, overwrite: bool) -> None:
        self.path = path.absolute()
        self._is_named, self._overwrite = is_named, overwrite
        self._file: BinaryIO | None = None
        self._has_started = self._has_failed = self._has_moved = False
        self._first_updates: list[Update] | None = None if overwrite else []
        """Kept while the run may yet turn out to continue one in another file."""
        self._inherited: dict[tuple[str, str], Position] = {}
        """What an earlier run logged and this one has not yet, with how far it got."""
        self._inherited_runs: set[str] = set()
        self._inherited_bytes = 0
        self._hold: Hold | None = None
        self.has_rival = False
        """Whether a job that is still running writes its metrics in the same place."""
        _all.add(self)

    def write(
        self, metrics: Row, statistics: Mapping[str, float], step: int | None
    ) -> Table | None:
        """Append a record. If it resumes an earlier run, return the rows that come before it."""
        try:
            if not self._has_started:
                self._start()
            joined = self._first_updates is not None and self._join_earlier(metrics, step)
            resumed = bool(self._inherited) and self._resume(metrics, step)
            earlier = records.read_table(self.path) if joined or resumed else None
            self._append(metrics, statistics, step)
            if self._first_updates is not None:
                self._first_updates.append((metrics, statistics, step))
            return earlier
        except OSError as error:
            self.close()
            if not self._has_failed:
                logger.warning("Cannot write %s (%s); metrics stay in memory.", self.path, error)
            self._has_failed = True
            return None

    def _append(self, metrics: Row, statistics: Mapping[str, float], step: int | None) -> None:
        if self._file is None:
            _tell_launch(self.path)
            # Unbuffered, so that a kill loses nothing.
            self._file = file = self.path.open("a+b", buffering=0)
            if (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n":
                file.write(b"\n")
        line = records.encode(metrics, statistics, step)
        if self._file.write(line) != len(line):
            raise OSError("the disk is full")

    def _others(self) -> list["Journal"]:
        return [j for j in _all if j is not self and j._has_started and not j._has_moved]

    def _start(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self._is_named:
            self.path, self._hold = hold_new(self.path, "-")
        elif sharer := next((other for other in self._others() if other.path == self.path), None):
            self._first_updates, self._hold = None, sharer._hold  # A History of this very run.
        else:
            self._take_named()
        self._has_started = True

    def _take_named(self) -> None:
        existed = self.path.is_file()
        self._hold = hold(self.path)
        if not self._hold:
            taken = self.path
            self.path, self._hold = hold_new(taken, "-")
            self._keep_apart_from(taken)
        elif self._overwrite:
            self.path.write_bytes(b"")
        elif existed:
            self._inherit()

    def _keep_apart_from(self, taken: Path) -> None:
        logger.warning("Another job is writing %s, so this one writes %s.", taken, self.path.name)
        self.has_rival, self._first_updates = True, None

    def _inherit(self) -> None:
        self._first_updates = None
        self._inherited_bytes = self.path.stat().st_size
        for record in records.read_records(self.path):
            if "run" in record:
                self._inherited_runs.add(str(record["run"]))
            if (reached := records.position_of(record)) is not None:
                for key in records.series(record["metrics"]):
                    self._inherited[key] = max(reached, self._inherited.get(key, reached))

    def _join_earlier(self, metrics: Row, step: int | None) -> bool:
        """Move into the file of the run that this one continues, if there is one."""
        updates, keys = self._first_updates or [], records.series(metrics)
        if len(updates) > _PRELUDE_UPDATES:
            self._first_updates = None
            return False
        for earlier_metrics, _, _ in updates:
            keys -= records.series(earlier_metrics)
        start = records.position(metrics, step)
        if start is None or not keys or not (earlier := self._find_earlier(keys, start)):
            return False
        self.close()
        if earlier.parent != self.path.parent:
            shutil.copyfile(earlier, self.path)
        elif held := hold(earlier):
            self.path.unlink(missing_ok=True)
            self.path, self._hold = earlier, held
        else:
            self._keep_apart_from(earlier)
            return False
        self._inherit()
        for update in updates:
            self._resume(update[0], update[2])
            self._append(*update)
        return True

    def _find_earlier(self, keys: set[tuple[str, str]], start: Position) -> Path | None:
        """Return this run's last file that has these keys, if they began there before `start`."""
        pattern = glob.escape(self.path.name) if self._is_named else _AUTOMATIC_NAMES
        notes = self.path.parent.glob(f".{pattern}.moved")
        moved = {Path(os.fsdecode(note.read_bytes().rstrip(b"\n"))) for note in notes}
        in_use = {self.path, *(other.path for other in self._others())}
        existing = filter(Path.is_file, {*self.path.parent.glob(pattern), *moved} - in_use)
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

    def _resume(self, metrics: Row, step: int | None) -> bool:
        # Key by key, so that an evaluation at step 0 does not supersede the training so far.
        keys = records.series(metrics) & self._inherited.keys()
        if not keys or (start := records.position(metrics, step)) is None:
            return False
        reached = max([self._inherited.pop(key) for key in keys])
        is_unrelated = not may_continue(self._inherited_runs)
        if is_unrelated:
            self._inherited.clear()
            self._set_aside(lambda _, offset: offset < self._inherited_bytes)
            logger.warning("%s held another run's metrics, now in *.superseded.", self.path)
        elif reached >= start:
            if not self._inherited_runs and _starts_over(start, reached):
                start = (-math.inf,)
            self._set_aside(lambda line, _: _repeats(line, keys, start))
            logger.info(
                "Continuing %s; the steps that are repeated are in *.superseded.", self.path
            )
        return True

    def _set_aside(self, leaves: Callable[[bytes, int], bool]) -> None:
        """Move some lines to a file of their own. `leaves` gets each line and its offset."""
        sharers = [self, *(other for other in self._others() if other.path == self.path)]
        for journal in sharers:
            journal.close()  # Each opens the new file at its next update.
        with (
            _appending(self._beside(".superseded")) as aside,
            atomic_write(self.path, is_durable=False) as kept,
            self.path.open("rb") as old,
            kept.open("wb") as new,
        ):
            offset = 0
            for line in old:
                (aside if leaves(line, offset) else new).write(line.rstrip(b"\n") + b"\n")
                offset += len(line)
            aside.flush()
        held = hold(self.path)
        for journal in sharers:
            journal._hold = held

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(self.path.name + suffix)

    def _forwarding_note(self) -> Path:
        return self.path.with_name(f".{self.path.name}.moved")

    def move_to(self, folder: Path) -> Path | None:
        """Return the file's new place, where later updates also go."""
        self.close()
        self._hold = None
        if not self._has_started or not self.path.is_file():
            return None
        if not folder.samefile(self.path.parent):
            target = folder.absolute() / self.path.name
            if target.exists() and not hold(target):
                target, _ = hold_new(target, "-")
            elif target.exists():
                _keep_earlier(target)
            # An earlier `finalize` keeps its copy.
            with atomic_write(target, is_durable=False) as partial:
                shutil.copyfile(self.path, partial)
            if not self._has_moved:
                self.path.unlink()
            if not self._is_named and self.path.stem.startswith(self.path.parent.name):
                with contextlib.suppress(OSError):  # The folder that was made for it, if empty.
                    self.path.parent.rmdir()
            elif not self._has_moved:
                self._forwarding_note().write_bytes(os.fsencode(target) + b"\n")
            self.path = target
            _tell_launch(target)
        self._has_moved = True
        return self.path

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def __del__(self) -> None:
        self.close()


def _tell_launch(path: Path) -> None:
    """So that `ezpz runs` finds the metrics."""
    if folder := os.environ.get(NOTES_VARIABLE):
        with contextlib.suppress(OSError), Path(folder, "metrics").open("ab") as note:
            note.write(os.fsencode(path) + b"\n")


def _starts_over(start: Position, reached: Position) -> bool:
    """Guess it, for a file that names no run. Programs count from 0 or from 1."""
    is_beginning = start[0] <= start[-1] <= 1
    return is_beginning and reached > (*start[:-1], start[-1] + 1)


def _repeats(line: bytes, keys: set[tuple[str, str]], start: Position) -> bool:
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


def _keep_earlier(file: Path) -> None:
    with file.open("rb") as old, _appending(file.with_name(f"{file.name}.superseded")) as aside:
        shutil.copyfileobj(old, aside)
