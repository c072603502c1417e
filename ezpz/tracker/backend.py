"""What a tracker backend provides."""

import abc
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ezpz.common.environment import read_positive_number
from ezpz.common.errors import EzpzError
from ezpz.output_paths import script_path

StrPath = str | os.PathLike[str]

_DEFAULT_TIMEOUT_SECONDS = 30


class TrackerDisabled(EzpzError):
    """The user has disabled a backend, and so does not miss what it would have been sent."""


class TrackerUpdate(NamedTuple):
    metrics: dict[str, Any]
    step: int | None
    commit: bool
    timestamp: float
    x: int | None = None
    """Without a `step`: the place on the x axis that the row's own counters give it."""


class TrackerBackend(abc.ABC):
    """Subclass this and define `log`. The other methods are optional.

    The constructor is given those of `project_name`, `config`, `outdir` and `rank` that it takes.
    It and every method run on one thread of their own, on rank 0; they may be slow, and may raise.
    """

    name: ClassVar[str] = ""
    _batch_size: ClassVar[int] = 1
    _is_remote: ClassVar[bool] = False
    """Whether every call waits for a server, so that training should never wait for a call."""

    @classmethod
    def _prepare(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """Runs on the caller's thread. Raise if the backend can never work; return more options."""
        return {}

    @classmethod
    def _seconds_to_start(cls) -> float:
        return tracker_timeout()

    @classmethod
    def _seconds_to_finish(cls) -> float:
        return tracker_timeout()

    @abc.abstractmethod
    def log(
        self, metrics: dict[str, Any], step: int | None = None, commit: bool = True
    ) -> None: ...

    def _log_entries(self, entries: Sequence[TrackerUpdate]) -> None:
        for entry in entries:
            self.log(entry.metrics, step=entry.step, commit=entry.commit)

    def log_config(self, config: dict[str, Any]) -> None: ...

    def log_table(
        self, key: str, columns: Sequence[str], data: Iterable[Sequence[Any]]
    ) -> None: ...

    def log_image(self, key: str, image_path: StrPath, caption: str | None = None) -> None: ...

    def log_artifacts(self, paths: Mapping[str, StrPath]) -> None: ...

    def watch(self, model: Any, **options: Any) -> None: ...

    def finish(self) -> None: ...


def tracker_timeout(default: float = _DEFAULT_TIMEOUT_SECONDS) -> float:
    """Return how many seconds a backend may take to start, and to finish."""
    return read_positive_number(os.environ, "EZPZ_TRACKER_TIMEOUT", default)


def is_smoke_test() -> bool:
    """Under `ezpz smoke`, neither a script's arguments nor its .env may put a tracker online."""
    return os.environ.get("EZPZ_SMOKE") == "1"


def default_project_name() -> str:
    names = ("WB_PROJECT", "WANDB_PROJECT", "WB_PROJECT_NAME")
    script = script_path()
    return next(
        filter(None, map(os.environ.get, names)), f"ezpz.{script.parent.name}.{script.stem}"
    )
