"""The live JSONL file of a History, and how a resumed run takes it over."""

import contextlib
import glob
import os
import shutil
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from ezpz.files import atomic_write
from ezpz.history import records
from ezpz.history.records import Position
from ezpz.history.table import Row, Table
from ezpz.log import get_logger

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
            self.path = self._unused_name()
        elif any(other.path == self.path for other in self._others()):
            self._first_updates = None  # Another History of this very run.
        elif self._overwrite:
            self.path.write_bytes(b"")
        elif self.path.is_file():
            self._inherit()
        self._has_started = True

    def _inherit(self) -> None:
        self._first_updates = None
        for record in records.read_records(self.path):
            if (reached := records.position_of(record)) is not None:
                for key in records.series(record["metrics"]):
                    self._inherited[key] = max(reached, self._inherited.get(key, reached))

    def _unused_name(self) -> Path:
        path, number = self.path, 1
        while True:
            try:
                path.touch(exist_ok=False)
                return path
            except FileExistsError:
                path = self.path.with_stem(f"{self.path.stem}-{(number := number + 1)}")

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
        if earlier.parent == self.path.parent:
            self.path.unlink(missing_ok=True)
            self.path = earlier
        else:
            shutil.copyfile(earlier, self.path)
        self._inherit()
        for update in updates:
            self._resume(update[0], update[2])
            self._append(*update)
        return True

    def _find_earlier(self, keys: set[tuple[str, str]], start: Position) -> Path | None:
        """Return the last file that has these keys, if they began there before `start`."""
        pattern = glob.escape(self.path.name) if self._is_named else _AUTOMATIC_NAMES
        notes = self.path.parent.glob(f".{pattern}.moved")
        moved = {Path(os.fsdecode(note.read_bytes().rstrip(b"\n"))) for note in notes}
        in_use = {self.path, *(other.path for other in self._others())}
        existing = filter(Path.is_file, {*self.path.parent.glob(pattern), *moved} - in_use)
        for path in sorted(existing, key=lambda file: file.stat().st_mtime, reverse=True):
            alike = (r for r in records.read_records(path) if keys & records.series(r["metrics"]))
            if first := next(alike, None):
                began = records.position_of(first)
                return path if began is not None and began < start else None
        return None

    def _resume(self, metrics: Row, step: int | None) -> bool:
        # Key by key, so that an evaluation at step 0 does not supersede the training so far.
        keys = records.series(metrics) & self._inherited.keys()
        if not keys or (start := records.position(metrics, step)) is None:
            return False
        if max([self._inherited.pop(key) for key in keys]) >= start:
            self._set_aside(keys, start)
        return True

    def _set_aside(self, keys: set[tuple[str, str]], start: Position) -> None:
        """Move the steps that this run repeats to a file of their own."""
        for journal in (self, *self._others()):
            journal.close()  # Each opens the new file at its next update.
        aside = self._beside(".superseded")
        with (
            atomic_write(self.path, is_durable=False) as kept,
            self.path.open("rb") as old,
            kept.open("wb") as new,
            aside.open("ab") as repeated,
        ):
            for line in old:
                stays = False
                if record := records.decode(line):
                    reached = records.position_of(record)
                    is_other = keys.isdisjoint(records.series(record["metrics"]))
                    stays = reached is None or reached < start or is_other
                (new if stays else repeated).write(line.rstrip(b"\n") + b"\n")
        logger.info("Continuing %s; the steps that are repeated went to %s.", self.path, aside.name)

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(self.path.name + suffix)

    def _forwarding_note(self) -> Path:
        return self.path.with_name(f".{self.path.name}.moved")

    def move_to(self, folder: Path) -> Path | None:
        """Return the file's new place, where later updates also go."""
        self.close()
        if not self._has_started or not self.path.is_file():
            return None
        if not folder.samefile(self.path.parent):
            target = folder.absolute() / self.path.name
            if target.exists():
                _keep_earlier(target)
            # An earlier `finalize` keeps its copy.
            (shutil.copyfile if self._has_moved else shutil.move)(self.path, target)
            if not self._is_named and self.path.stem.startswith(self.path.parent.name):
                with contextlib.suppress(OSError):  # The folder that was made for it, if empty.
                    self.path.parent.rmdir()
            elif not self._has_moved:
                self._forwarding_note().write_bytes(os.fsencode(target) + b"\n")
            self.path = target
        self._has_moved = True
        return self.path

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def __del__(self) -> None:
        self.close()


def _keep_earlier(file: Path) -> None:
    with file.open("rb") as old, file.with_name(f"{file.name}.superseded").open("ab") as aside:
        shutil.copyfileobj(old, aside)
