"""Metrics as CSV files."""

import csv
import itertools
import json
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.placement import get_rank
from ezpz.files import atomic_write
from ezpz.tracker.backend import StrPath, TrackerBackend
from ezpz.utils.holding import Hold, hold, hold_new
from ezpz.utils.text import file_name
from ezpz.utils.values import to_config, to_json

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _cell(value: Any) -> Any:
    value = to_json(value)
    if isinstance(value, list | dict):
        return json.dumps(value)
    # A spreadsheet would run it.
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def _write(path: Path, mode: str, rows: Iterable[Iterable[Any]]) -> None:
    with path.open(mode, encoding="utf-8", errors="replace", newline="") as file:
        csv.writer(file).writerows(rows)


class CSVBackend(TrackerBackend):
    """Writes `metrics.csv`, `config.json` and a file per table."""

    name = "csv"

    def __init__(
        self, outdir: StrPath | None = None, config: Any = None, rank: int | None = None
    ) -> None:
        self._folder = Path(outdir or ".").absolute()
        self._writes = (get_rank() if rank is None else rank) == 0
        self._file: Path | None = None
        self._hold: Hold | None = None
        self._columns: dict[str, None] = {}
        self._uncommitted: dict[str, Any] = {}
        self._config: dict[str, Any] = {}
        if self._writes:
            self._folder.mkdir(parents=True, exist_ok=True)
        if config:
            self.log_config(config)

    def log(self, metrics: dict[str, Any], step: int | None = None, commit: bool = True) -> None:
        if step is not None and self._uncommitted.get("step", step) != step:
            self._commit()
        self._uncommitted |= metrics if step is None else {"step": step, **metrics}
        if commit:
            self._commit()

    def _commit(self) -> None:
        row, self._uncommitted = self._uncommitted, {}
        if not row or not self._writes:
            return
        self._file = self._file or self._claim(self._folder / "metrics.csv")
        if row.keys() - self._columns.keys():
            self._widen(self._file, self._columns | dict.fromkeys(row))
        _write(self._file, "a", [[_cell(row.get(column)) for column in self._columns]])

    def _claim(self, path: Path) -> Path:
        """A live tracker's file stays where it is; an earlier run's is numbered."""
        if path.exists() and hold(path):
            path.replace(hold_new(path, "_")[0])
        path, self._hold = hold_new(path, "_")
        return path

    def _widen(self, path: Path, columns: dict[str, None]) -> None:
        padding = [""] * (len(columns) - len(self._columns))
        csv.field_size_limit(max(csv.field_size_limit(), path.stat().st_size))
        with (
            atomic_write(path, is_durable=False) as partial,
            path.open(encoding="utf-8", newline="") as old,
        ):
            rows = (row + padding for row in itertools.islice(csv.reader(old), 1, None))
            _write(partial, "w", itertools.chain([list(map(_cell, columns))], rows))
        self._columns, self._hold = columns, hold(path)

    def log_config(self, config: dict[str, Any]) -> None:
        self._config |= to_config(config) or {}
        if self._writes:
            (self._folder / "config.json").write_text(json.dumps(self._config, indent=2) + "\n")

    def log_table(self, key: str, columns: Sequence[str], data: Iterable[Sequence[Any]]) -> None:
        if self._writes:
            path = self._folder / f"{'metrics_table' if key == 'metrics' else file_name(key)}.csv"
            _write(path, "w", (map(_cell, row) for row in itertools.chain([columns], data)))

    def finish(self) -> None:
        self._commit()
        self._hold = None

    def move_to(self, folder: Path) -> None:
        """Move `metrics.csv` into `folder`, where later files also go."""
        self._folder = folder.absolute()
        if self._file and not self._file.parent.samefile(folder):
            target = self._claim(self._folder / "metrics.csv")
            self._hold = None
            self._file = Path(shutil.move(self._file, target))
