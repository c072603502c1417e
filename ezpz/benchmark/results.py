"""Reads what an example left in its folder."""

import contextlib
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.text import InputError, open_text, parse_json, read_json, read_lines

_WARMUP_FRACTION = 0.1


class Run(NamedTuple):
    name: str
    exit_code: int
    wall_seconds: float


class Measurements:
    def __init__(self, folder: Path) -> None:
        self._rows: list[dict[str, Any]] = []
        self.info: dict[str, Any] = {}
        # A run that failed may have left no file, or half a line.
        with contextlib.suppress(InputError), open_text(file := folder / "metrics.jsonl") as stream:
            for line in read_lines(stream, file):
                self._rows.append(parse_json(line, file)["metrics"])
        with contextlib.suppress(InputError):
            self.info = read_json(folder / "run_info.json")

    def series(self, key: str) -> list[float]:
        """Return each step's mean over the ranks."""
        return [row.get(f"{key}/mean", row[key]) for row in self._rows if key in row]

    def typical(self, key: str) -> float | None:
        """Return the median, without the first steps, which fill caches."""
        values = self.series(key)
        return statistics.median(values[int(len(values) * _WARMUP_FRACTION) :]) if values else None
