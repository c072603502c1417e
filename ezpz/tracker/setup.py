"""Makes trackers from names."""

import atexit
import functools
import inspect
import os
from collections.abc import Sequence
from typing import Any

from ezpz.cluster.rank_env import get_rank
from ezpz.common.errors import EzpzError, has_crashed
from ezpz.common.secrets import redact_text, secrets_of_this_process
from ezpz.log import get_logger
from ezpz.tracker.backend import StrPath, TrackerBackend, TrackerDisabled
from ezpz.tracker.csv_backend import CSVBackend
from ezpz.tracker.dispatch import BackendThread, NullTracker, Tracker, missed_updates_folder
from ezpz.tracker.mlflow_backend import MLflowBackend
from ezpz.tracker.wandb_backend import WandbBackend
from ezpz.utils.conversion import to_config_dict
from ezpz.utils.timing import live_wandb_run

logger = get_logger(__name__)

_backends: dict[str, type[TrackerBackend]] = {
    backend.name: backend for backend in (WandbBackend, MLflowBackend, CSVBackend)
}


def register_backend(name: str, cls: type[TrackerBackend]) -> None:
    """Make a subclass of `TrackerBackend` available under `name`."""
    if not (isinstance(cls, type) and issubclass(cls, TrackerBackend)):
        raise TypeError(f"the backend {name!r} must be a subclass of TrackerBackend")
    _backends[name.lower()] = cls


def _named_in_environment() -> str | None:
    return os.environ.get("EZPZ_TRACKER_BACKENDS") or os.environ.get("EZPZ_TRACKERS")


def setup_tracker(
    project_name: str | None = None,
    backends: str | Sequence[str] | None = None,
    config: Any = None,
    outdir: StrPath | None = None,
    rank: int | None = None,
    **options: Any,
) -> Tracker:
    """Start `backends`, else those in `EZPZ_TRACKER_BACKENDS`, else W&B. "none" starts none.

    What is logged for a backend that cannot start is kept in a file.
    """
    return _make_tracker(project_name, backends, config, outdir, options, rank, keeps_missed=True)


def _make_tracker(
    project_name: str | None,
    backends: str | Sequence[str] | None,
    config: Any,
    outdir: StrPath | None,
    options: dict[str, Any],
    rank: int | None = None,
    keeps_missed: bool = False,
) -> Tracker:
    backends = (_named_in_environment() or "wandb") if backends is None else backends
    names = backends.split(",") if isinstance(backends, str) else backends
    names = list(dict.fromkeys(filter(None, (name.strip().lower() for name in names))))
    if "none" in names or (get_rank() if rank is None else rank) != 0:
        return NullTracker()
    options |= {
        "project_name": project_name,
        "config": to_config_dict(config),
        "outdir": outdir,
        "rank": 0,
    }
    workers = []
    for name in names:
        try:
            workers.append(_start(name, options))
        except Exception as error:  # noqa: BLE001 (no tracker may end a run)
            if keeps_missed and not isinstance(error, TrackerDisabled):
                fail = functools.partial(_Unavailable, str(error))
                workers.append(
                    BackendThread(name, fail, _Unavailable, missed_updates_folder(outdir))
                )
            else:
                _warn_is_off(name, error)
    return Tracker(workers) if workers else NullTracker()


def _warn_is_off(name: str, error: Exception) -> None:
    logger.warning(
        "The %s tracker is off: %s", name, redact_text(str(error), secrets_of_this_process())
    )


class _Unavailable(TrackerBackend):
    """Stands for a backend that cannot start, so that its worker keeps what it misses."""

    def __init__(self, reason: str) -> None:
        raise EzpzError(reason)

    def log(self, metrics: dict[str, Any], step: int | None = None, commit: bool = True) -> None:
        raise NotImplementedError


def _start(name: str, options: dict[str, Any]) -> BackendThread:
    if not (cls := _backends.get(name)):
        raise EzpzError(f"there is no tracker named {name!r}; use {', '.join(_backends)} or none")
    try:
        options = cls._prepare(options) | options
    except ImportError as error:
        raise EzpzError(f"{error}; install ezpz's `{name}` extra") from None
    parameters = inspect.signature(cls).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    taken = {key: value for key, value in options.items() if takes_all or key in parameters}
    folder = missed_updates_folder(options["outdir"])
    return BackendThread(name, functools.partial(cls, **taken), cls, folder)


def default_tracker(
    project_name: str | None,
    backends: str | Sequence[str] | None,
    config: Any,
    outdir: StrPath | None,
) -> Tracker:
    """Return the tracker of a History that was given none. Its JSONL keeps every update."""
    if project_name or backends is not None or _named_in_environment() or live_wandb_run():
        return _make_tracker(project_name, backends, config, outdir, {})
    return NullTracker()


def setup_wandb(
    project_name: str | None = None,
    entity: str | None = None,
    config: Any = None,
    outdir: StrPath | None = None,
    **options: Any,
) -> Any | None:
    """Return a W&B run on rank 0; None elsewhere, or if it cannot start. See `wandb.init`."""
    rank, options = options.pop("rank", None), {"entity": entity, **options}
    return _make_tracker(project_name, "wandb", config, outdir, options, rank).wandb_run


def setup_mlflow(
    project_name: str | None = None, config: Any = None, outdir: StrPath | None = None
) -> Any | None:
    """Return MLflow's active run on rank 0; None elsewhere, or if it cannot start."""
    if (run := _make_tracker(project_name, "mlflow", config, outdir, {}).mlflow_run) is None:
        return None
    import mlflow

    try:
        active = mlflow.active_run() or mlflow.start_run(run.info.run_id)
    except Exception as error:  # noqa: BLE001 (no tracker may end a run)
        _warn_is_off("mlflow", error)
        return None
    # MLflow's own exit handler calls every run finished.
    atexit.register(lambda: mlflow.end_run("FAILED") if has_crashed() else None)
    return active
