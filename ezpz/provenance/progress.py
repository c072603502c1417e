"""What a launch's first node has noted: where its metrics are, and the models that it used."""

import contextlib
import hashlib
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.text import (
    SETTINGS_LIMIT,
    InputError,
    parse_json,
    read_bytes,
    read_json,
    read_text,
)
from ezpz.images.store import Store
from ezpz.node import HUB_SUFFIX, SIGNAL_SUFFIX
from ezpz.utils.counters import step_in

_TAIL_BYTES, _LONGEST_TAIL_BYTES = 1 << 18, 1 << 24
_MARK_BYTES = 4096
_MOST_KEPT = 20
_STATISTICS = ("/mean", "/max", "/min", "/std")


def metrics_note(launch: str) -> Path:
    return Store().cache / "metrics" / launch


def metrics_files(launch: str) -> list[str]:
    """A file that was moved is noted again, in its new place."""
    with contextlib.suppress(OSError, InputError):
        paths = os.fsdecode(read_bytes(metrics_note(launch))).splitlines()
        return list(filter(os.path.isfile, dict.fromkeys(paths)))
    return []


def hub_use(launch: str) -> dict[str, object]:
    with contextlib.suppress(ValueError, TypeError):
        return dict(read_json(metrics_note(launch).with_suffix(HUB_SUFFIX)))
    return {}


def last_signal(launch: str) -> str:
    with contextlib.suppress(InputError):
        return read_text(metrics_note(launch).with_suffix(SIGNAL_SUFFIX), SETTINGS_LIMIT)
    return ""


def forget_notes(launch: str) -> None:
    for suffix in ("", HUB_SUFFIX, SIGNAL_SUFFIX):
        with contextlib.suppress(OSError):
            metrics_note(launch).with_suffix(suffix).unlink()


def marks(files: list[str]) -> dict[str, str]:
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


def last_step(files: list[str]) -> int | None:
    steps = (step for file in files if (step := _last_step_in(Path(file))) is not None)
    return max(steps, default=None)


def _last_step_in(file: Path) -> int | None:
    with contextlib.suppress(OSError):
        tail = _tail(file, file.stat().st_size, _TAIL_BYTES)
        for record in _records(reversed(tail.splitlines())):
            if found := step_in(record["metrics"], record.get("step")):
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


def divergences(file: Path, mark: str | None) -> list[Divergence]:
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
    return [one._asdict() for file in files for one in divergences(Path(file), None)][:_MOST_KEPT]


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
                step = step_in(metrics, record.get("step"))
                found[name] = Divergence(name, bad, f"{step[0]} {step[1]:.15g}" if step else "")
    return list(found.values()), found.keys() - were_finite


def _not_finite(value: Any) -> str | None:
    """Return "nan", "inf" or "-inf" if the number is that, or the vector holds it."""
    if isinstance(value, list):
        return next(filter(None, map(_not_finite, value)), None)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else None
