"""The base class of tracker backends, and the settings that they share."""

import abc
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ezpz.common.environment import read_positive_number
from ezpz.common.errors import EzpzError
from ezpz.configs import PathLike
from ezpz.output_paths import script_path

_DEFAULT_TIMEOUT_SECONDS = 30


class TrackerDisabled(EzpzError):
    """Raised for a tracker, such as W&B, that the user turned off, so nothing is kept for it."""


class TrackerUpdate(NamedTuple):
    """The metrics and step of one `Tracker.log` call, queued for a backend such as W&B."""

    metrics: dict[str, Any]
    step: int | None
    commit: bool
    timestamp: float
    x: int | None = None  # Without a `step`: the x value that the row's counters give it.


class TrackerBackend(abc.ABC):
    """A destination for metrics. Subclass it and define `log`; the rest is optional.

    The constructor is given those of `project_name`, `config`, `outdir` and `rank` that it takes.
    All methods run on one thread of their own on rank 0, so they may be slow, and may raise.
    """

    name: ClassVar[str] = ""
    _batch_size: ClassVar[int] = 1
    _is_remote: ClassVar[bool] = False  # Every call waits for a server, so training must not.

    @classmethod
    def _prepare(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return more options, or raise if the backend cannot work. Runs on the caller's thread."""
        return {}

    @classmethod
    def _seconds_to_start(cls) -> float:
        return tracker_timeout()

    @classmethod
    def _seconds_to_finish(cls) -> float:
        return tracker_timeout()

    @abc.abstractmethod
    def log(self, metrics: dict[str, Any], step: int | None = None, commit: bool = True) -> None:
        """Record metrics. With `commit=False`, more follow for the same step."""

    def _log_updates(self, updates: Sequence[TrackerUpdate]) -> None:
        for update in updates:
            self.log(update.metrics, step=update.step, commit=update.commit)

    def log_config(self, config: dict[str, Any]) -> None:
        """Record the run's settings."""

    def log_table(self, key: str, columns: Sequence[str], data: Iterable[Sequence[Any]]) -> None:
        """Record a table under the name `key`."""

    def log_image(self, key: str, image_path: PathLike, caption: str | None = None) -> None:
        """Record an image file under the name `key`."""

    def log_artifacts(self, paths: Mapping[str, PathLike]) -> None:
        """Upload files as the tracked run's artifacts. `paths` maps a label to each file's path."""

    def watch(self, model: Any, **options: Any) -> None:
        """Record a model's gradients as it trains, as `wandb.watch` does."""

    def finish(self) -> None:
        """End the tracked run, and send what is still waiting."""


def tracker_timeout(default: float = _DEFAULT_TIMEOUT_SECONDS) -> float:
    """Return how many seconds an experiment tracker, such as W&B, may take to start or finish."""
    return read_positive_number(os.environ, "EZPZ_TRACKER_TIMEOUT", default)


def is_smoke_test() -> bool:
    """Return whether this runs under `ezpz smoke`, where trackers such as W&B stay offline."""
    return os.environ.get("EZPZ_SMOKE") == "1"


def default_project_name() -> str:
    """Return the W&B or MLflow project: from `WANDB_PROJECT` or the like, or the script's path."""
    for name in ("WB_PROJECT", "WANDB_PROJECT", "WB_PROJECT_NAME"):
        if os.environ.get(name):
            return os.environ[name]
    return f"ezpz.{script_path().parent.name}.{script_path().stem}"
