"""Tracker: one call, every backend."""

import atexit
import copy
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from ezpz.cluster.placement import get_rank
from ezpz.configs import work_dir
from ezpz.log import get_logger
from ezpz.tracker.backend import Entry, StrPath, TrackerBackend
from ezpz.tracker.worker import Call, Worker
from ezpz.utils.counters import StepAxis
from ezpz.utils.values import has_dtensor, to_config, to_host, to_metric

logger = get_logger(__name__)

T = TypeVar("T")


def missed_folder(outdir: StrPath | None) -> Path:
    return Path(outdir or work_dir() / "outputs").absolute()


def _snapshot(value: Any) -> Any:
    """Copy a tensor now, before the program changes it. Leave objects such as wandb.Image."""
    if not hasattr(value, "shape"):
        return copy.copy(value) if isinstance(value, list | dict) else value
    plain = to_metric(value)
    return plain.tolist() if hasattr(plain, "tolist") else plain


def _on_host(values: T, is_needed: bool) -> T:
    """Ranks that send nothing must still help to make a DTensor whole."""
    return cast(T, to_host(values)) if is_needed or has_dtensor(values) else values


class Tracker:
    """Only rank 0 sends anything. No method raises because of a backend."""

    def __init__(self, backends: Iterable[TrackerBackend | Worker] | None = None) -> None:
        self._workers = list(map(_as_worker, backends or ())) if get_rank() == 0 else []
        self._axis = StepAxis()
        now = time.monotonic()
        for worker in self._workers:
            if not worker.is_remote:
                worker.wait_for_start(now)
        if self._workers:
            atexit.register(self._close)

    @property
    def is_active(self) -> bool:
        return bool(self._workers)

    def without(self, name: str) -> "Tracker":
        """Return a tracker that shares all of this one's backends but `name`."""
        others = copy.copy(self)
        others._workers = [worker for worker in self._workers if worker.name != name]
        return others

    def log(self, metrics: Mapping[str, Any], step: int | None = None, commit: bool = True) -> None:
        metrics = _on_host(metrics, self.is_active)
        if self._workers:
            plain = {key: _snapshot(value) for key, value in metrics.items()}
            x = self._axis.place({str(k): v for k, v in plain.items()}) if step is None else None
            for worker in self._workers:
                worker.submit(Entry(dict(plain), step, commit, time.time(), x))

    def follow(self, axis: StepAxis) -> None:
        """Continue the x axis of a History's earlier rows, which are not sent."""
        self._axis = axis

    def log_config(self, config: Any) -> None:
        plain = to_config(config) or {}
        self._call(lambda backend: backend.log_config(plain))

    def log_table(self, key: str, columns: Sequence[str], data: Iterable[Sequence[Any]]) -> None:
        data = _on_host(data, self.is_active)
        rows = [list(map(_snapshot, row)) for row in data] if self._workers else []
        self._call(lambda backend: backend.log_table(key, list(columns), rows))

    def log_image(self, key: str, image_path: StrPath, caption: str | None = None) -> None:
        self._call(lambda backend: backend.log_image(key, str(image_path), caption))

    def log_artifacts(self, paths: Mapping[str, StrPath]) -> None:
        files = {label: str(path) for label, path in paths.items()}
        self._call(lambda backend: backend.log_artifacts(files))

    def watch(self, model: Any, **options: Any) -> None:
        if hasattr(model, "parameters") and has_dtensor(list(model.parameters())):
            logger.warning("A sharded model is not watched, since rank 0 would gather it alone.")
            return
        self._call(lambda backend: backend.watch(model, **options))

    def finish(self) -> None:
        """End every backend's run. The wait for each is limited."""
        self._call(lambda backend: backend.finish())
        self._drain()

    def _close(self) -> None:
        # W&B ends its own run at exit, and marks it as failed if the program did.
        self.without("wandb")._call(lambda backend: backend.finish())
        self._drain()

    def _drain(self) -> None:
        now = time.monotonic()
        for worker in self._workers:
            worker.close(now)

    def _call(self, call: Call) -> None:
        for worker in self._workers:
            worker.submit(call)

    def get_backend(self, name: str) -> TrackerBackend | None:
        """Return the backend, or None if there is none of that name or it could not start."""
        worker = next((worker for worker in self._workers if worker.name == name), None)
        return worker.wait_for_start(time.monotonic()) if worker else None

    @property
    def wandb_run(self) -> Any | None:
        return getattr(self.get_backend("wandb"), "run", None)

    @property
    def mlflow_run(self) -> Any | None:
        return getattr(self.get_backend("mlflow"), "run", None)


class NullTracker(Tracker):
    """Takes every call and does nothing."""

    def __init__(self) -> None:
        super().__init__()


def _as_worker(backend: TrackerBackend | Worker) -> Worker:
    if isinstance(backend, Worker):
        return backend
    name = backend.name or type(backend).__name__
    return Worker(name, lambda: backend, type(backend), missed_folder(None))
