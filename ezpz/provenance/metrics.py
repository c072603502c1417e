"""Finds a recorded run's metrics as they were when it ended."""

import collections
import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ezpz.common.files import private_write
from ezpz.common.text import read_lines
from ezpz.images.store import Store
from ezpz.provenance.progress import mark_of
from ezpz.provenance.record import Record


def _kept(mark: str) -> Path:
    return Store().runs / f"metrics-{mark}.jsonl"


def _size(mark: str) -> int:
    return int(mark.partition("-")[0])


def _has(file: Path, mark: str) -> bool:
    with contextlib.suppress(OSError):
        return file.is_file() and mark_of(file, _size(mark)) == mark
    return False


def _lines(file: Path, size: int) -> Iterator[bytes]:
    """Yield the lines of its first `size` bytes, without their ends."""
    with file.open("rb") as stream:
        for line in read_lines(stream, file):
            if size <= 0:
                return
            yield line[:size].rstrip(b"\r\n")
            size -= len(line)


class RecordedMetrics:
    """The files may be larger than the memory, so they are only ever streamed."""

    def __init__(self, record: Record, folder: Path) -> None:
        """Relative paths, as in an archive, start from `folder`."""
        self._named = {
            folder / name: mark for name, mark in record.get("metrics_marks", {}).items()
        }
        self.files: dict[str, Path] = {}
        """By their marks. Each may have grown since."""
        self.lost: list[str] = []
        for file, mark in self._named.items():
            if _size(mark):
                if found := next((one for one in (file, _kept(mark)) if _has(one, mark)), None):
                    self.files[mark] = found
                else:
                    self.lost.append(str(file))

    def lines(self) -> Iterator[bytes]:
        for mark, file in self.files.items():
            yield from _lines(file, _size(mark))

    def hashes_now(self) -> set[int]:
        """Return the hashes of the lines that its files hold now, perhaps from a later run."""
        hashes: set[int] = set()
        for file in filter(Path.is_file, self._named):
            with contextlib.suppress(OSError):
                hashes.update(map(hash, _lines(file, file.stat().st_size)))
        return hashes

    def copy(self, mark: str, target: Path) -> None:
        shutil.copyfile(self.files[mark], target)
        os.truncate(target, _size(mark))

    def copy_aside(self) -> None:
        """Read from temporary copies from now on, since a rerun may write to the same files."""
        self._copies = tempfile.TemporaryDirectory(prefix="ezpz-metrics-")
        for mark, file in self.files.items():
            collections.deque(_lines(file, _size(mark)), 0)  # Refuse it before the job, if at all.
            self.copy(mark, copy := Path(self._copies.name, mark))
            self.files[mark] = copy

    def keep_the_overwritten(self) -> None:
        """After `copy_aside` and a rerun: the next one must still find the record's metrics."""
        for file, mark in self._named.items():
            if mark in self.files and not _has(file, mark):
                with contextlib.suppress(OSError), private_write(_kept(mark)) as partial:
                    self.copy(mark, partial)
