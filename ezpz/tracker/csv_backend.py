"""Metrics as CSV files."""

import collections
import contextlib
import csv
import io
import itertools
import json
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.rank_env import get_rank
from ezpz.common.files import (
    HeldLock,
    append_whole,
    atomic_write,
    create_locked_file,
    try_hold_lock,
)
from ezpz.log import get_logger
from ezpz.output_paths import safe_file_name
from ezpz.tracker.backend import StrPath, TrackerBackend
from ezpz.utils.conversion import to_config_dict, to_json_value

logger = get_logger(__name__)

_LINE_END = b"\r\n"
_PLAIN_REWRITES = 8
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _cell(value: Any) -> Any:
    value = to_json_value(value)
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


def _line(row: Iterable[Any]) -> bytes:
    csv.writer(text := io.StringIO()).writerow(row)
    return text.getvalue().encode(errors="replace")


def _append(path: Path, row: Iterable[Any]) -> None:
    with path.open("ab", buffering=0) as file:
        append_whole(file.fileno(), _line(row))


def _holds_one_of(path: Path, *texts: bytes) -> bool:
    return path.stat().st_size in map(len, texts) and path.read_bytes() in texts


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
        self._hold: HeldLock | None = None
        self._columns: dict[str, int] = {}
        self._header_size = self._header_room = self._rewrites = 0
        self._is_tidy = True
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
            if not row.keys() <= self._columns.keys():
                self._widen(self._file, row)
            cells = [""] * len(self._columns)
            for key, value in row.items():
                cells[self._columns[key]] = _cell(value)
            _append(self._file, cells)
            self._waiting.popleft()

    def _write_config(self) -> None:
        """Another `config.json`, which may be the program's own, is kept under a number."""
        path, text = self._folder / "config.json", json.dumps(self._config, indent=2) + "\n"
        with atomic_write(path, is_durable=False) as partial:
            partial.write_text(text)
            if path.exists() and not _holds_one_of(path, self._written_config, text.encode()):
                path.replace(kept := create_locked_file(path, "_")[0])
                logger.warning("The %s that was there is now %s.", path, kept.name)
        self._written_config, self._config_waits = text.encode(), False

    def _claim(self, path: Path) -> Path:
        """A live tracker's file stays where it is; an earlier run's is numbered."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and try_hold_lock(path):
            path.replace(create_locked_file(path, "_")[0])
        path, self._hold = create_locked_file(path, "_")
        return path

    def _widen(self, path: Path, keys: Iterable[str]) -> None:
        """Add columns. Rewriting the file each time would be quadratic, if keys keep coming.

        So after a few rewrites, blank lines leave the header room to double in place. CSV readers
        skip those, and take the cells that earlier rows lack as empty. `_tidy` mends both.
        """
        names = [key for key in keys if key not in self._columns]
        more = b"," + _line(map(_cell, names))
        if len(more) - len(_LINE_END) <= self._header_room:
            with path.open("r+b", buffering=0) as file:
                file.seek(self._header_size - len(_LINE_END))
                file.write(more)
            self._header_size += len(more) - len(_LINE_END)
            self._header_room -= len(more) - len(_LINE_END)
        else:
            self._rewrite(path, [*self._columns, *names], self._rewrites >= _PLAIN_REWRITES)
        self._columns |= {name: place for place, name in enumerate(names, len(self._columns))}

    def _rewrite(self, path: Path, columns: Sequence[str], leaves_room: bool) -> None:
        header = _line(map(_cell, columns))
        room = len(header) if leaves_room else 0
        csv.field_size_limit(max(csv.field_size_limit(), path.stat().st_size))
        with (
            path.open(encoding="utf-8", newline="") as old,
            atomic_write(path, is_durable=False) as partial,
            partial.open("w", encoding="utf-8", newline="") as new,
        ):
            new.write(header.decode() + "\n" * room)
            rows = filter(None, itertools.islice(csv.reader(old), 1, None))
            csv.writer(new).writerows(row + [""] * (len(columns) - len(row)) for row in rows)
        self._header_size, self._header_room, self._is_tidy = len(header), room, not room
        self._rewrites += 1
        self._hold = try_hold_lock(path)

    def _tidy(self) -> None:
        if self._file and not self._is_tidy:
            with contextlib.suppress(OSError):  # It has every row as it is.
                self._rewrite(self._file, list(self._columns), leaves_room=False)

    def log_config(self, config: dict[str, Any]) -> None:
        self._config |= to_config_dict(config) or {}
        if self._writes:
            self._config_waits = True
            self._try_to_flush()

    def log_table(self, key: str, columns: Sequence[str], data: Iterable[Sequence[Any]]) -> None:
        if self._writes:
            path = (
                self._folder / f"{'metrics_table' if key == 'metrics' else safe_file_name(key)}.csv"
            )
            _write(path, (map(_cell, row) for row in itertools.chain([columns], data)))

    def finish(self) -> None:
        self._commit()
        try:
            self._flush()
            self._tidy()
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
