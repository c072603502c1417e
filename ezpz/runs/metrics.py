"""Finds a recorded run's metrics as they were when it ended."""

import collections
import contextlib
import hashlib
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.files import private_write
from ezpz.common.step_counters import find_step_counter
from ezpz.common.text import (
    SETTINGS_LIMIT,
    InputError,
    parse_json,
    read_bytes,
    read_json,
    read_lines,
    read_text,
)
from ezpz.node import HF_REVISIONS_SUFFIX, SIGNAL_SUFFIX
from ezpz.runs import Record
from ezpz.store import Store

# MERGED ezpz.provenance.progress
# What a launch's first node has noted: where its metrics are, and the models that it used.

_TAIL_BYTES, _LONGEST_TAIL_BYTES = 1 << 18, 1 << 24
_MARK_BYTES = 4096
_MOST_KEPT = 20
_STATISTICS = ("/mean", "/max", "/min", "/std")


def metrics_note_path(launch: str) -> Path:
    return Store().cache / "metrics" / launch


def metrics_files(launch: str) -> list[str]:
    """A file that was moved is noted again, in its new place."""
    with contextlib.suppress(OSError, InputError):
        paths = os.fsdecode(read_bytes(metrics_note_path(launch))).splitlines()
        return list(filter(os.path.isfile, dict.fromkeys(paths)))
    return []


def hub_use(launch: str) -> dict[str, object]:
    with contextlib.suppress(ValueError, TypeError):
        return dict(read_json(metrics_note_path(launch).with_suffix(HF_REVISIONS_SUFFIX)))
    return {}


def last_signal(launch: str) -> str:
    with contextlib.suppress(InputError):
        return read_text(metrics_note_path(launch).with_suffix(SIGNAL_SUFFIX), SETTINGS_LIMIT)
    return ""


def forget_notes(launch: str) -> None:
    for suffix in ("", HF_REVISIONS_SUFFIX, SIGNAL_SUFFIX):
        with contextlib.suppress(OSError):
            metrics_note_path(launch).with_suffix(suffix).unlink()


def metrics_marks(files: list[str]) -> dict[str, str]:
    """Return what tells each file from that of a later run, which may take its place."""
    found = {}
    for file in files:
        with contextlib.suppress(OSError):
            found[file] = mark_of(Path(file), Path(file).stat().st_size)
    return found


def mark_of(file: Path, size: int) -> str:
    """Its lines have their times, so the last few are enough."""
    with file.open("rb") as stream:
        stream.seek(start := max(0, size - _MARK_BYTES))
        return f"{size}-{hashlib.sha256(stream.read(size - start)).hexdigest()[:32]}"


def last_logged_step(files: list[str]) -> int | None:
    steps = (step for file in files if (step := _last_step_in(Path(file))) is not None)
    return max(steps, default=None)


def _last_step_in(file: Path) -> int | None:
    with contextlib.suppress(OSError):
        tail = _tail(file, file.stat().st_size, _TAIL_BYTES)
        for record in _records(reversed(tail.splitlines())):
            if found := find_step_counter(record["metrics"], record.get("step")):
                return int(found[1])
    return None


def _tail(file: Path, size: int, length: int) -> bytes:
    with file.open("rb") as stream:
        stream.seek(start := max(0, size - length))
        return stream.read(size - start)


def _records(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        with contextlib.suppress(ValueError, LookupError, TypeError, OverflowError):
            record = parse_json(line, "a line of metrics")
            if isinstance(record["metrics"], dict) and math.isfinite(record.get("step") or 0):
                yield record


class Divergence(NamedTuple):
    """A metric whose last value is NaN or infinite."""

    metric: str
    value: str
    since: str
    """As "step 5". It is empty if the metric has no counter."""

    def __str__(self) -> str:
        return f"{self.metric} is {self.value}" + (f" since {self.since}" if self.since else "")


def find_divergences(file: Path, mark: str | None) -> list[Divergence]:
    """Return those among the file's last rows. With a `mark`, only as the file was then."""
    with contextlib.suppress(OSError, ValueError):
        size = int(mark.partition("-")[0]) if mark else file.stat().st_size
        tail = _tail(file, size, length := _TAIL_BYTES)
        if (b"NaN" not in tail and b"Infinity" not in tail) or (
            mark and mark != mark_of(file, size)
        ):
            return []
        while True:
            found, without_start = _divergences_in(tail)
            if not without_start or length >= size:
                return found
            if length >= _LONGEST_TAIL_BYTES:  # A listing must stay quick.
                return [
                    one._replace(since=f"{one.since} or earlier")
                    if one.since and one.metric in without_start
                    else one
                    for one in found
                ]
            tail = _tail(file, size, length := 8 * length)
    return []


def diverged(files: list[str]) -> list[dict[str, str]]:
    """Return what a record's outcome says of the metrics that end in NaN or infinity."""
    return [one._asdict() for file in files for one in find_divergences(Path(file), None)][
        :_MOST_KEPT
    ]


def _divergences_in(text: bytes) -> tuple[list[Divergence], set[str]]:
    """Return them in the order in which they began, and the metrics that are never finite here."""
    found: dict[str, Divergence] = {}
    were_finite: set[str] = set()
    for record in _records(text.splitlines()):
        metrics = record["metrics"]
        for name, own in metrics.items():
            is_statistic = name.endswith(_STATISTICS) and name.rpartition("/")[0] in metrics
            if is_statistic or (value := metrics.get(f"{name}/mean", own)) is None:
                continue
            if (bad := _not_finite(value)) is None:
                found.pop(name, None)
                were_finite.add(name)
            elif name in found:
                found[name] = found[name]._replace(value=bad)
            else:
                step = find_step_counter(metrics, record.get("step"))
                found[name] = Divergence(name, bad, f"{step[0]} {step[1]:.15g}" if step else "")
    return list(found.values()), found.keys() - were_finite


def _not_finite(value: Any) -> str | None:
    """Return "nan", "inf" or "-inf" if the number is that, or the vector holds it."""
    if isinstance(value, list):
        return next(filter(None, map(_not_finite, value)), None)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else None


# MERGED ezpz.provenance.metrics
# Finds a recorded run's metrics as they were when it ended.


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
