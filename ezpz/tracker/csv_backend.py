"""Metrics as CSV files."""

import collections
import csv
import io
import itertools
import json
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.placement import get_rank
from ezpz.files import atomic_write
from ezpz.log import get_logger
from ezpz.tracker.backend import StrPath, TrackerBackend
from ezpz.utils.appending import append_whole
from ezpz.utils.holding import Hold, hold, hold_new
from ezpz.utils.text import file_name
from ezpz.utils.values import to_config, to_json

logger = get_logger(__name__)

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _cell(value: Any) -> Any:
    value = to_json(value)
    if isinstance(value, list | dict):
        return json.dumps(value)
    # A spreadsheet would run it.
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def _write(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Write the whole file, or leave it as it was."""
    with (
        atomic_write(path, is_durable=False) as partial,
        partial.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        csv.writer(file).writerows(rows)


def _append(path: Path, row: Iterable[Any]) -> None:
    csv.writer(text := io.StringIO()).writerow(row)
    with path.open("ab", buffering=0) as file:
        append_whole(file.fileno(), text.getvalue().encode(errors="replace"))


class CSVBackend(TrackerBackend):
    """Writes `metrics.csv`, `config.json` and a file per table.

    While the disk fails, rows and the configuration wait in memory.
    """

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
        self._waiting: collections.deque[dict[str, Any]] = collections.deque()
        self._written_config = b""
        self._config_waits = self._has_warned = False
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
        if row and self._writes:
            self._waiting.append(row)
            self._try_to_flush()

    def _try_to_flush(self) -> None:
        try:
            self._flush()
        except OSError as error:
            if not self._has_warned:
                logger.warning("The csv tracker waits until it can write (%s).", str(error))
            self._has_warned = True

    def _flush(self) -> None:
        if self._config_waits:
            self._write_config()
        while self._waiting:
            row = self._waiting[0]
            self._file = self._file or self._claim(self._folder / "metrics.csv")
            if row.keys() - self._columns.keys():
                self._widen(self._file, self._columns | dict.fromkeys(row))
            _append(self._file, (_cell(row.get(column)) for column in self._columns))
            self._waiting.popleft()

    def _write_config(self) -> None:
        """Another `config.json`, which may be the program's own, is kept under a number."""
        path, text = self._folder / "config.json", json.dumps(self._config, indent=2) + "\n"
        with atomic_write(path, is_durable=False) as partial:
            partial.write_text(text)
            if path.exists() and path.read_bytes() not in (self._written_config, text.encode()):
                path.replace(kept := hold_new(path, "_")[0])
                logger.warning("The %s that was there is now %s.", path, kept.name)
        self._written_config, self._config_waits = text.encode(), False

    def _claim(self, path: Path) -> Path:
        """A live tracker's file stays where it is; an earlier run's is numbered."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and hold(path):
            path.replace(hold_new(path, "_")[0])
        path, self._hold = hold_new(path, "_")
        return path

    def _widen(self, path: Path, columns: dict[str, None]) -> None:
        padding = [""] * (len(columns) - len(self._columns))
        csv.field_size_limit(max(csv.field_size_limit(), path.stat().st_size))
        with path.open(encoding="utf-8", newline="") as old:
            rows = (row + padding for row in itertools.islice(csv.reader(old), 1, None))
            _write(path, itertools.chain([list(map(_cell, columns))], rows))
        self._columns, self._hold = columns, hold(path)

    def log_config(self, config: dict[str, Any]) -> None:
        self._config |= to_config(config) or {}
        if self._writes:
            self._config_waits = True
            self._try_to_flush()

    def log_table(self, key: str, columns: Sequence[str], data: Iterable[Sequence[Any]]) -> None:
        if self._writes:
            path = self._folder / f"{'metrics_table' if key == 'metrics' else file_name(key)}.csv"
            _write(path, (map(_cell, row) for row in itertools.chain([columns], data)))

    def finish(self) -> None:
        self._commit()
        try:
            self._flush()
        except OSError as error:
            raise OSError(f"{len(self._waiting)} rows are not in metrics.csv: {error}") from None
        finally:
            self._hold = None

    def move_to(self, folder: Path) -> None:
        """Move `metrics.csv` into `folder`, where later files also go."""
        self._folder = folder.absolute()
        if self._file and not self._file.parent.samefile(folder):
            target = self._claim(self._folder / "metrics.csv")
            self._hold = None
            self._file = Path(shutil.move(self._file, target))
        self._flush()
        self._hold = None
