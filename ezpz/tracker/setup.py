"""Makes a `Tracker` from the names of its backends."""

import atexit
import functools
import inspect
import os
from collections.abc import Sequence
from typing import Any

from ezpz.cluster.rank_env import get_rank
from ezpz.common.errors import EzpzError, is_crashing
from ezpz.common.secrets import redact_text, secrets_of_this_process
from ezpz.configs import PathLike
from ezpz.log import get_logger
from ezpz.tracker.backend import TrackerBackend, TrackerDisabled
from ezpz.tracker.csv_backend import CSVBackend
from ezpz.tracker.dispatch import BackendThread, NullTracker, Tracker, unsent_metrics_folder
from ezpz.tracker.mlflow_backend import MLflowBackend
from ezpz.tracker.wandb_backend import WandbBackend
from ezpz.utils.conversion import to_config_dict
from ezpz.utils.timing import active_wandb_run

logger = get_logger(__name__)

_Names = str | Sequence[str] | None
_BUILT_IN = (WandbBackend, MLflowBackend, CSVBackend)
_backends: dict[str, type[TrackerBackend]] = {backend.name: backend for backend in _BUILT_IN}


def register_backend(name: str, cls: type[TrackerBackend]) -> None:
    """Make a subclass of `TrackerBackend` available under `name`."""
    if not (isinstance(cls, type) and issubclass(cls, TrackerBackend)):
        raise TypeError(f"the backend {name!r} must be a subclass of TrackerBackend")
    _backends[name.lower()] = cls


def _named_in_environment() -> str | None:
    return os.environ.get("EZPZ_TRACKER_BACKENDS") or os.environ.get("EZPZ_TRACKERS")


def setup_tracker(
    project_name: str | None = None,
    backends: _Names = None,
    config: Any = None,
    outdir: PathLike | None = None,
    rank: int | None = None,
    **options: Any,
) -> Tracker:
    """Return a tracker for `backends`, else for `EZPZ_TRACKER_BACKENDS`, else for W&B.

    "none" starts no backend. What is logged for one that cannot start is kept in a file.
    """
    return _make_tracker(project_name, backends, config, outdir, options, rank, keeps_missed=True)


def _make_tracker(
    project_name: str | None,
    backends: _Names,
    config: Any,
    outdir: PathLike | None,
    options: dict[str, Any],
    rank: int | None = None,
    keeps_missed: bool = False,
) -> Tracker:
    backends = (_named_in_environment() or "wandb") if backends is None else backends
    names = backends.split(",") if isinstance(backends, str) else backends
    names = [name.strip().lower() for name in names if name.strip()]
    if "none" in names or (get_rank() if rank is None else rank) != 0:
        return NullTracker()
    options.update(project_name=project_name, config=to_config_dict(config), outdir=outdir, rank=0)
    threads = []
    for name in dict.fromkeys(names):
        try:
            threads.append(_start_backend(name, options))
        except Exception as error:  # noqa: BLE001 (no tracker may end a run)
            if keeps_missed and not isinstance(error, TrackerDisabled):
                fail = functools.partial(_fail_to_start, str(error))
                folder = unsent_metrics_folder(outdir)
                threads.append(BackendThread(name, fail, TrackerBackend, folder))  # type: ignore[type-abstract]
            else:
                _warn_is_off(name, error)
    return Tracker(threads) if threads else NullTracker()


def _warn_is_off(name: str, error: Exception) -> None:
    reason = redact_text(str(error), secrets_of_this_process())
    logger.warning("The %s tracker is off: %s", name, reason)


def _fail_to_start(reason: str) -> TrackerBackend:
    """Stand in for a backend that cannot start, so that its thread keeps what it misses."""
    raise EzpzError(reason)


def _start_backend(name: str, options: dict[str, Any]) -> BackendThread:
    if not (cls := _backends.get(name)):
        raise EzpzError(f"there is no tracker named {name!r}; use {', '.join(_backends)} or none")
    try:
        options = cls._prepare(options) | options
    except ImportError as error:
        raise EzpzError(f"{error}; install ezpz's `{name}` extra") from None
    parameters = inspect.signature(cls).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    taken = {key: value for key, value in options.items() if takes_all or key in parameters}
    folder = unsent_metrics_folder(options["outdir"])
    return BackendThread(name, functools.partial(cls, **taken), cls, folder)


def make_default_tracker(
    project_name: str | None, backends: _Names, config: Any, outdir: PathLike | None
) -> Tracker:
    """Return the tracker for a `History` that was given none; by default it has no backend."""
    if project_name or backends is not None or _named_in_environment() or active_wandb_run():
        return _make_tracker(project_name, backends, config, outdir, {})
    return NullTracker()


def setup_wandb(
    project_name: str | None = None,
    entity: str | None = None,
    config: Any = None,
    outdir: PathLike | None = None,
    **options: Any,
) -> Any | None:
    """Start a W&B run with `wandb.init`'s options. Return it on rank 0, unless that fails."""
    rank, options = options.pop("rank", None), {"entity": entity, **options}
    return _make_tracker(project_name, "wandb", config, outdir, options, rank).wandb_run


def setup_mlflow(
    project_name: str | None = None, config: Any = None, outdir: PathLike | None = None
) -> Any | None:
    """Start an MLflow run and make it active. Return it on rank 0, unless that fails."""
    if (run := _make_tracker(project_name, "mlflow", config, outdir, {}).mlflow_run) is None:
        return None
    import mlflow

    try:
        active = mlflow.active_run() or mlflow.start_run(run.info.run_id)
    except Exception as error:  # noqa: BLE001 (no tracker may end a run)
        _warn_is_off("mlflow", error)
        return None
    # MLflow's own exit handler calls every run finished.
    atexit.register(lambda: mlflow.end_run("FAILED") if is_crashing() else None)
    return active
