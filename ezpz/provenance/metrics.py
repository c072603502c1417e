"""Finds a recorded run's metrics as they were when it ended."""

import contextlib
from pathlib import Path

from ezpz.files import private_write
from ezpz.images.store import Store
from ezpz.provenance.progress import mark_of
from ezpz.provenance.record import Record


def _kept(mark: str) -> Path:
    return Store().runs / f"metrics-{mark}.jsonl"


def _read(file: Path, mark: str) -> bytes | None:
    size = int(mark.partition("-")[0])
    with contextlib.suppress(OSError):
        if file.is_file() and mark_of(file, size) == mark:
            with file.open("rb") as stream:
                return stream.read(size)
    return None


class RecordedMetrics:
    def __init__(self, record: Record, folder: Path) -> None:
        """Relative paths, as in an archive, start from `folder`."""
        self._files = {
            folder / name: mark for name, mark in record.get("metrics_marks", {}).items()
        }
        self.texts: dict[str, bytes] = {}
        """By their marks."""
        self.lost: list[str] = []
        for file, mark in self._files.items():
            if text := _read(file, mark) or _read(_kept(mark), mark):
                self.texts[mark] = text
            elif not mark.startswith("0-"):
                self.lost.append(str(file))

    def lines(self) -> list[bytes]:
        return [line for text in self.texts.values() for line in text.splitlines()]

    def lines_now(self) -> set[bytes]:
        """Return what its files hold now, perhaps from a later run."""
        lines: set[bytes] = set()
        for file in self._files:
            with contextlib.suppress(OSError):
                lines.update(file.read_bytes().splitlines() if file.is_file() else ())
        return lines

    def keep_the_overwritten(self) -> None:
        """A rerun may write to the same file, and the next one must still find the record's."""
        for file, mark in self._files.items():
            if mark in self.texts and _read(file, mark) is None:
                with contextlib.suppress(OSError), private_write(_kept(mark)) as partial:
                    partial.write_bytes(self.texts[mark])
