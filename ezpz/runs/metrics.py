"""Finds and reads the metrics files that a launch's `History` wrote, without importing torch.

While a launch runs, its first node keeps notes in the store that list those files. The record
then keeps a *mark* for each: its size and a hash of its end. A mark tells the run's own lines from
those of a later run that continues or overwrites the file.
"""

import contextlib
import hashlib
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common import text
from ezpz.common.files import atomic_write_private
from ezpz.common.step_counters import find_step_counter
from ezpz.node import HF_REVISIONS_SUFFIX, SIGNAL_SUFFIX
from ezpz.runs.record import Record
from ezpz.store import Store

STATUS_SUFFIX, REQUEST_SUFFIX = ".status", ".request"

_TAIL_BYTES, _LONGEST_TAIL_BYTES = 1 << 18, 1 << 24
_MARK_BYTES = 4096
_LOSS_NAMES = ("loss", "train/loss", "train_loss", "loss/train")
_STATISTICS = ("/mean", "/max", "/min", "/std")


def metrics_file_list_path(launch_id: str) -> Path:
    """Return the file under EZPZ_HOME in which a running launch lists its metrics files."""
    return Store().cache / "metrics" / launch_id


def read_launch_status(launch_id: str) -> tuple[list[str], dict[str, object], str]:
    """Return a running launch's metrics files, Hugging Face revisions and terminating signal.

    Its first node writes these under EZPZ_HOME as it goes. Anything missing or damaged is empty.
    """
    note, files, revisions, signal = metrics_file_list_path(launch_id), [], {}, ""
    with contextlib.suppress(OSError, text.InputError):
        paths = os.fsdecode(text.read_bytes(note)).splitlines()
        files = list(filter(os.path.isfile, dict.fromkeys(paths)))  # A moved file is listed twice.
    with contextlib.suppress(ValueError, TypeError):
        revisions = dict(text.read_json(note.with_suffix(HF_REVISIONS_SUFFIX)))
    with contextlib.suppress(text.InputError):
        signal = text.read_text(note.with_suffix(SIGNAL_SUFFIX), text.SETTINGS_LIMIT)
    return files, revisions, signal


def delete_launch_status(launch_id: str) -> None:
    """Delete a launch's temporary status files, once their content is in the run's record."""
    for suffix in ("", HF_REVISIONS_SUFFIX, SIGNAL_SUFFIX, STATUS_SUFFIX, REQUEST_SUFFIX):
        with contextlib.suppress(OSError):
            metrics_file_list_path(launch_id).with_suffix(suffix).unlink()


def fingerprint_metrics(files: list[str]) -> dict[str, str]:
    """Return the present size and hash of each metrics file, by which it is recognized later."""
    marks = {}
    for file in files:
        with contextlib.suppress(OSError):
            marks[file] = _mark_of(Path(file), Path(file).stat().st_size)
    return marks


def _mark_of(file: Path, size: int) -> str:
    # Each line has its time, so the last few identify the run.
    return f"{size}-{hashlib.sha256(_tail(file, size, _MARK_BYTES)).hexdigest()[:32]}"


def _size_in(mark: str) -> int:
    return int(mark.partition("-")[0])


def _has_mark(file: Path, mark: str) -> bool:
    with contextlib.suppress(OSError):
        return file.is_file() and _mark_of(file, _size_in(mark)) == mark
    return False


def _tail(file: Path, size: int, length: int) -> bytes:
    """Return the last `length` of a file's first `size` bytes."""
    with file.open("rb") as stream:
        stream.seek(max(0, size - length))
        return stream.read(min(size, length))


def _parse_rows(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        with contextlib.suppress(ValueError, LookupError, TypeError, OverflowError):
            row = text.parse_json(line, "a line of metrics")
            if isinstance(row["metrics"], dict) and math.isfinite(row.get("step") or 0):
                yield row


def last_logged_step(files: list[str]) -> int | None:
    """Return the highest step at which one of these metrics files ends."""
    steps = []
    for file in map(Path, files):
        with contextlib.suppress(OSError):
            lines = _tail(file, file.stat().st_size, _TAIL_BYTES).splitlines()
            for row in _parse_rows(reversed(lines)):
                if counter := find_step_counter(row["metrics"], row.get("step")):
                    steps.append(int(counter[1]))
                    break
    return max(steps, default=None)


def last_logged_loss(files: list[str]) -> float | str | None:
    """Return the latest value of `loss` in these metrics files. NaN and infinity are text."""
    for file in map(Path, reversed(files)):
        with contextlib.suppress(OSError):
            lines = _tail(file, file.stat().st_size, _TAIL_BYTES).splitlines()
            for row in _parse_rows(reversed(lines)):
                for name in _LOSS_NAMES:
                    loss = row["metrics"].get(f"{name}/mean", row["metrics"].get(name))
                    if isinstance(loss, int | float | str):
                        return loss if isinstance(loss, str) or math.isfinite(loss) else str(loss)
    return None


class DivergedMetric(NamedTuple):
    """A metric whose last value is NaN or infinite."""

    metric: str
    value: str
    since: str
    """When that began, as "step 5". Empty if the metric has no counter."""

    def __str__(self) -> str:
        return f"{self.metric} is {self.value}" + (f" since {self.since}" if self.since else "")


def diverged_metrics(file: Path, mark: str | None) -> list[DivergedMetric]:
    """Return the metrics in a file that end in NaN or infinity. `mark` limits how far to read."""
    with contextlib.suppress(OSError, ValueError):
        size, length = _size_in(mark) if mark else file.stat().st_size, _TAIL_BYTES
        tail = _tail(file, size, length)
        if (b"NaN" not in tail and b"Infinity" not in tail) or (mark and not _has_mark(file, mark)):
            return []
        found, never_finite = _divergences_in(tail)
        # Look further back for where they began, though a listing must stay quick.
        while never_finite and length < min(size, _LONGEST_TAIL_BYTES):
            length *= 8
            found, never_finite = _divergences_in(_tail(file, size, length))
        for name in never_finite:
            if length < size and found[name].since:
                found[name] = found[name]._replace(since=f"{found[name].since} or earlier")
        return list(found.values())
    return []


def _divergences_in(lines: bytes) -> tuple[dict[str, DivergedMetric], set[str]]:
    """Return the divergences in the order in which they began, and which were never finite."""
    found: dict[str, DivergedMetric] = {}
    were_finite: set[str] = set()
    for row in _parse_rows(lines.splitlines()):
        metrics = row["metrics"]
        for name in metrics:
            value = metrics.get(f"{name}/mean", metrics[name])
            is_statistic = name.endswith(_STATISTICS) and name.rpartition("/")[0] in metrics
            if is_statistic or value is None:
                continue
            bad = _non_finite_part(value)
            if bad is None:
                found.pop(name, None)
                were_finite.add(name)
            elif name in found:
                found[name] = found[name]._replace(value=bad)
            else:
                step = find_step_counter(metrics, row.get("step"))
                found[name] = DivergedMetric(name, bad, f"{step[0]} {step[1]:.15g}" if step else "")
    return found, found.keys() - were_finite


def _non_finite_part(value: Any) -> str | None:
    """Return "nan", "inf" or "-inf" if the number is that, or the vector holds it."""
    if isinstance(value, list):
        return next(filter(None, map(_non_finite_part, value)), None)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else None


class RecordedMetrics:
    """A recorded run's metrics files, as they were when it ended.

    They may be larger than the memory, so they are only streamed. Relative paths, as in an archive,
    start from `folder`.
    """

    def __init__(self, record: Record, folder: Path) -> None:
        marks = record.get("metrics_marks", {})
        self._marks = {folder / name: mark for name, mark in marks.items()}
        self.files: dict[str, Path] = {}  # By their marks. Each may have grown since.
        self.lost: list[str] = []
        for file, mark in self._marks.items():
            if not _size_in(mark):
                continue
            if _has_mark(file, mark):
                self.files[mark] = file
            elif _has_mark(_backup_path(mark), mark):
                self.files[mark] = _backup_path(mark)
            else:
                self.lost.append(str(file))

    def lines(self) -> Iterator[bytes]:
        """Yield the lines that the run's metrics files had when it ended."""
        for mark, file in self.files.items():
            yield from _read_lines(file, _size_in(mark))

    def current_line_hashes(self) -> set[int]:
        """Return the hashes of the lines now in the metrics files, perhaps from a later run."""
        hashes: set[int] = set()
        for file in filter(Path.is_file, self._marks):
            with contextlib.suppress(OSError):
                hashes.update(map(hash, _read_lines(file, file.stat().st_size)))
        return hashes

    def copy_file(self, mark: str, target: Path) -> None:
        """Copy the metrics file with the fingerprint `mark`, without lines added after the run."""
        shutil.copyfile(self.files[mark], target)
        os.truncate(target, _size_in(mark))

    @contextlib.contextmanager
    def guard_against_overwrite(self, folder: Path) -> Iterator[None]:
        """Read the metrics from copies in `folder` for a block, as a rerun may overwrite them.

        Files that were overwritten are then backed up under EZPZ_HOME, for the next rerun.
        """
        for _ in self.lines():  # A line that is too long is refused now, and not after the job.
            pass
        for mark in self.files:
            self.copy_file(mark, folder / mark)
            self.files[mark] = folder / mark
        try:
            yield
        finally:
            for file, mark in self._marks.items():
                if mark in self.files and not _has_mark(file, mark):
                    with (
                        contextlib.suppress(OSError),
                        atomic_write_private(_backup_path(mark)) as partial,
                    ):
                        self.copy_file(mark, partial)


def _backup_path(mark: str) -> Path:
    return Store().runs / f"metrics-{mark}.jsonl"


def _read_lines(file: Path, size: int) -> Iterator[bytes]:
    """Yield the lines of a file's first `size` bytes, without their ends."""
    with file.open("rb") as stream:
        for line in text.read_lines(stream, file):
            if size <= 0:
                return
            yield line[:size].rstrip(b"\r\n")
            size -= len(line)
