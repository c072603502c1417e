"""The tracker backend that writes CSV files."""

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
from ezpz.common import files
from ezpz.configs import PathLike
from ezpz.log import get_logger
from ezpz.output_paths import safe_file_name
from ezpz.tracker.backend import TrackerBackend
from ezpz.utils.conversion import to_config_dict, to_json_value

logger = get_logger(__name__)

_LINE_END = b"\r\n"
_PLAIN_REWRITES = 8
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _cell(value: Any) -> Any:
    value = to_json_value(value)
    if isinstance(value, list | dict):
        return json.dumps(value)
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def _line(row: Iterable[Any]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(row)
    return text.getvalue().encode(errors="replace")


def _holds_one_of(path: Path, *texts: bytes) -> bool:
    return path.stat().st_size in map(len, texts) and path.read_bytes() in texts


class CSVBackend(TrackerBackend):
    """A tracker backend that writes `metrics.csv`, `config.json` and a file for each table.

    While writes fail, rows and the configuration wait in memory.
    """

    name = "csv"

    def __init__(
        self, outdir: PathLike | None = None, config: Any = None, rank: int | None = None
    ) -> None:
        self._folder = Path(outdir or ".").absolute()
        self._writes = (get_rank() if rank is None else rank) == 0
        self._file: Path | None = None
        self._lock: files.HeldLock | None = None
        self._columns: dict[str, int] = {}
        self._header_size = self._header_room = self._rewrites = 0
        self._uncommitted: dict[str, Any] = {}
        self._config: dict[str, Any] = {}
        self._waiting: collections.deque[dict[str, Any]] = collections.deque()
        self._written_config = b""
        self._config_waits = self._has_warned = self._has_padding = False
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
            self._file = self._file or self._claim_file(self._folder / "metrics.csv")
            if not row.keys() <= self._columns.keys():
                self._add_columns(self._file, row)
            cells = [""] * len(self._columns)
            for key, value in row.items():
                cells[self._columns[key]] = _cell(value)
            with self._file.open("ab", buffering=0) as file:
                files.append_all_or_nothing(file.fileno(), _line(cells))
            self._waiting.popleft()

    def _write_config(self) -> None:
        """Write `config.json`. A different one, perhaps the program's own, gets a number."""
        path, text = self._folder / "config.json", json.dumps(self._config, indent=2) + "\n"
        with files.atomic_write(path, is_durable=False) as partial:
            partial.write_text(text)
            if path.exists() and not _holds_one_of(path, self._written_config, text.encode()):
                kept = path.replace(files.create_locked_file(path, "_")[0])
                logger.warning("The %s that was there is now %s.", path, kept.name)
        self._written_config, self._config_waits = text.encode(), False

    def _claim_file(self, path: Path) -> Path:
        """Create and lock a file. An earlier run's gets a number, and a live tracker's stays."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and files.try_hold_lock(path):
            path.replace(files.create_locked_file(path, "_")[0])
        path, self._lock = files.create_locked_file(path, "_")
        return path

    def _add_columns(self, path: Path, keys: Iterable[str]) -> None:
        """Add columns to the header. Rewriting the file each time would be quadratic.

        So after a few rewrites, blank lines leave the header room to double in place. CSV readers
        skip those, and take the cells that earlier rows lack as empty. `finish` mends both.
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
            files.atomic_write(path, is_durable=False) as partial,
            partial.open("w", encoding="utf-8", newline="") as new,
        ):
            new.write(header.decode() + "\n" * room)
            rows = filter(None, itertools.islice(csv.reader(old), 1, None))
            csv.writer(new).writerows(row + [""] * (len(columns) - len(row)) for row in rows)
        self._header_size, self._header_room, self._has_padding = len(header), room, leaves_room
        self._rewrites += 1
        self._lock = files.try_hold_lock(path)

    def log_config(self, config: dict[str, Any]) -> None:
        self._config |= to_config_dict(config) or {}
        if self._writes:
            self._config_waits = True
            self._try_to_flush()

    def log_table(self, key: str, columns: Sequence[str], data: Iterable[Sequence[Any]]) -> None:
        if self._writes:
            stem = "metrics_table" if key == "metrics" else safe_file_name(key)
            path = self._folder / f"{stem}.csv"
            with files.atomic_write(path, is_durable=False) as partial, partial.open("wb") as file:
                file.writelines(_line(map(_cell, row)) for row in itertools.chain([columns], data))

    def finish(self) -> None:
        self._commit()
        try:
            self._flush()
            if self._file and self._has_padding:
                with contextlib.suppress(OSError):  # The file has every row even if this fails.
                    self._rewrite(self._file, list(self._columns), leaves_room=False)
        except OSError as error:
            raise OSError(f"{len(self._waiting)} rows are not in metrics.csv: {error}") from None
        finally:
            self._lock = None

    def move_to(self, folder: Path) -> None:
        """Move `metrics.csv` into `folder`, where later files also go."""
        self._folder = folder.absolute()
        if self._file and not self._file.parent.samefile(folder):
            target = self._claim_file(self._folder / "metrics.csv")
            self._lock = None
            self._file = Path(shutil.move(self._file, target))
        self._flush()
        self._lock = None
