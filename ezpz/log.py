"""Loggers that print on rank 0 only, and keep a copy of the log as JSON lines."""

import collections
import contextlib
import functools
import json
import logging
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from ezpz.cluster.rank_env import get_rank
from ezpz.common.files import append_all_or_nothing
from ezpz.common.output import say, write_line
from ezpz.common.secrets import redact_secret_values, secrets_of_this_process
from ezpz.output_paths import get_timestamp, safe_file_name, script_path, submit_dir

__all__ = ["get_file_logger", "get_logger", "silence_noisy_loggers"]

_FORMAT = 1

_NOISY = (
    *("httpx", "httpcore", "urllib3", "filelock", "fsspec"),
    *("huggingface_hub", "matplotlib", "PIL", "git"),
)
_PREFIX_STYLES = {
    "full": {"TIME", "LEVEL", "PATH"},
    "minimal": {"TIME", "LEVEL"},
    "time": {"TIME"},
    "plain": set(),
    "none": set(),
}
_LEVEL_COLORS = {"D": "2", "I": "32", "W": "33", "E": "31", "C": "1;31"}


def _flag(*names: str, default: bool = False) -> bool:
    text = next(filter(None, map(os.environ.get, names)), None)
    return default if text is None else text.lower() not in ("0", "false", "no", "off")


class _LineFormatter(logging.Formatter):
    def __init__(self, colored: bool, show_rank: bool) -> None:
        super().__init__()
        style = os.environ.get("EZPZ_LOG_PREFIX_STYLE", "").lower() or "full"
        if style not in _PREFIX_STYLES:
            raise ValueError(f"EZPZ_LOG_PREFIX_STYLE={style!r}; use {', '.join(_PREFIX_STYLES)}")
        self._shown = {
            part
            for part in _PREFIX_STYLES["full"]
            if _flag(f"EZPZ_LOG_SHOW_{part}", default=part in _PREFIX_STYLES[style])
        }
        self._time_format = os.environ.get("EZPZ_LOG_TIME_FORMAT") or "%Y-%m-%d %H:%M:%S"
        self._colored = colored and not os.environ.get("NO_COLOR")
        self._show_rank = show_rank or _flag("EZPZ_LOG_RANK")
        self._secrets = secrets_of_this_process()

    def format(self, record: logging.LogRecord) -> str:
        level, source = record.levelname[0], Path(record.pathname)
        parts = {
            "TIME": (time.strftime(self._time_format, time.localtime(record.created)), "2"),
            "LEVEL": (level, _LEVEL_COLORS.get(level, "0")),
            "PATH": (f"{source.parent.name}/{source.stem}:{record.lineno}:{record.funcName}", "2"),
        }
        fields = [field for part, field in parts.items() if part in self._shown]
        fields += [(str(get_rank()), "36")] if self._show_rank else []
        template = "[\033[{1}m{0}\033[0m]" if self._colored and sys.stdout.isatty() else "[{0}]"
        prefix = "".join(template.format(*field) for field in fields)
        text = redact_secret_values(super().format(record), self._secrets)
        return f"{prefix} {text}" if prefix else text


class _StdoutHandler(logging.Handler):
    """Writes to whatever `sys.stdout` is at the time."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            write_line(sys.stdout, self.format(record))
            sys.stdout.flush()
        except Exception:  # noqa: BLE001 (logging's contract: a bad record never raises)
            self.handleError(record)


class _JsonFileHandler(logging.Handler):
    """Writes records as JSON lines on rank 0. The file is created at the first record."""

    def __init__(self) -> None:
        super().__init__()
        self.path: Path | None = None
        self._descriptor: int | None = None
        self._has_failed = False
        self._waiting: collections.deque[bytes] = collections.deque()  # While the disk is full.
        self.secrets: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self.path is None and get_rank() == 0:
                self._open()
            if self._descriptor is not None:
                self._waiting.append(json.dumps(self._fields(record)).encode() + b"\n")
                while self._waiting:
                    append_all_or_nothing(self._descriptor, self._waiting[0])
                    self._waiting.popleft()
        except OSError as error:
            if not self._has_failed:
                with contextlib.suppress(OSError):  # stderr may be on the same disk.
                    say(f"the log's copy cannot be written ({error})")
            self._has_failed = True
        except Exception:  # noqa: BLE001 (the console handler reports a bad record)
            pass

    def _open(self) -> None:
        spec = getattr(sys.modules.get("__main__"), "__spec__", None)
        job = os.environ.get("EZPZ_JOB_NAME") or (spec.name if spec else script_path().stem)
        stamp = os.environ.get("EZPZ_LOG_TIMESTAMP") or get_timestamp()
        folder = submit_dir() / "logs" / safe_file_name(job)
        self.path = folder / f"{safe_file_name(stamp)}-rank0.jsonl"
        folder.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

    def _fields(self, record: logging.LogRecord) -> dict[str, object]:
        return {
            "format": _FORMAT,
            "timestamp": time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(record.created)),
            "level": record.levelname,
            "message": redact_secret_values(logging.Formatter().format(record), self.secrets),
            "logger": record.name,
            "line": record.lineno,
            "module": record.module,
            "function": record.funcName,
        }


_json_file = functools.cache(_JsonFileHandler)


def json_log_path() -> Path | None:
    """Return the path of this process's JSON log, or None if it has written none."""
    return _json_file().path


def disable_json_log() -> None:
    """Stop writing the JSON copy of the log. Commands that do not train call this."""
    _json_file().addFilter(lambda _: False)


def _level(level: str | int | None) -> int:
    known = logging.getLevelNamesMapping()
    # Other programs read LOG_LEVEL too, and have levels of their own.
    shared = os.environ.get("LOG_LEVEL", "").upper()
    chosen = level or os.environ.get("EZPZ_LOG_LEVEL") or (shared if shared in known else "INFO")
    name = str(chosen).strip().upper()
    if not name.isdecimal() and name not in known:
        raise ValueError(
            f"unknown log level {chosen!r}; set EZPZ_LOG_LEVEL to DEBUG, INFO, WARNING or ERROR"
        )
    return known[name] if name in known else int(name)


def get_logger(
    name: str | None = None,
    level: str | int | None = None,
    rank_zero_only: bool = True,
    rank: int | str | None = None,
    colored_logs: bool = True,
) -> logging.Logger:
    """Return a standard logger that prints to stdout. Ranks other than 0 print only CRITICAL."""
    logger = logging.getLogger(name or "__main__")
    everyone = _flag("LOG_FROM_ALL_RANKS", "EZPZ_LOG_FROM_ALL_RANKS") or not rank_zero_only
    prints = everyone or int(get_rank() if rank is None else rank) == 0
    logger.setLevel(_level(level) if prints else logging.CRITICAL)
    console = _StdoutHandler()
    console.setFormatter(_LineFormatter(colored_logs, show_rank=everyone))
    others = [h for h in logger.handlers if not isinstance(h, _StdoutHandler | _JsonFileHandler)]
    _json_file().secrets = secrets_of_this_process()
    logger.handlers = [console, _json_file(), *others]
    logger.propagate = False
    return logger


def get_file_logger(
    name: str | None = None,
    level: str | int | None = None,
    rank_zero_only: bool = True,
    fname: str | os.PathLike[str] | None = None,
) -> logging.Logger:
    """Return a logger that also writes to `<fname or output>.log`."""
    logger = get_logger(name, level, rank_zero_only)
    path = Path(f"{os.fspath(fname or 'output').removesuffix('.log')}.log").absolute()
    is_new = all(getattr(handler, "baseFilename", "") != str(path) for handler in logger.handlers)
    if is_new and (get_rank() == 0 or not rank_zero_only):
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(path, encoding="utf-8")
        handler.setFormatter(_LineFormatter(colored=False, show_rank=not rank_zero_only))
        logger.addHandler(handler)
    return logger


def silence_noisy_loggers(
    level: int = logging.WARNING,
    extra: Iterable[str] = (),
    *,
    silence_transformers: bool = False,
    silence_datasets: bool = False,
) -> None:
    """Quiet libraries that log every request or file. `silence_*` leaves only one's errors."""
    for name in (*_NOISY, *extra):
        logging.getLogger(name).setLevel(level)
    for name, is_asked in (("transformers", silence_transformers), ("datasets", silence_datasets)):
        if is_asked:
            logging.getLogger(name).setLevel(logging.ERROR)
            os.environ[f"{name.upper()}_VERBOSITY"] = "error"  # Its import would reset the level.
