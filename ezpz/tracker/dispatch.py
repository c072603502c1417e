"""Tracker: one call, every backend."""

import atexit
import collections
import copy
import json
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from ezpz.cluster.rank_env import get_rank
from ezpz.common.secrets import redact_text, secrets_of_this_process
from ezpz.common.step_counters import StepAxis
from ezpz.log import get_logger
from ezpz.output_paths import get_timestamp, safe_file_name, work_dir
from ezpz.tracker.backend import StrPath, TrackerBackend, TrackerUpdate
from ezpz.utils.conversion import (
    has_dtensor,
    tensors_to_cpu,
    to_config_dict,
    to_json_value,
    to_metric_value,
)

# MERGED ezpz.tracker.worker
# Runs one backend on a thread of its own, so that it can neither stall nor end training.

logger = get_logger(__name__)

MISSED_FORMAT = 1

BackendCall = Callable[[TrackerBackend], None]

# A quick backend is waited for, which keeps it in order with the program's own `wandb.log`.
_QUICK_SECONDS = 0.05
_MAX_WAITING = 10_000
_RETRY_START_SECONDS = 60


class BackendThread:
    def __init__(
        self,
        name: str,
        start: Callable[[], TrackerBackend],
        kind: type[TrackerBackend],
        folder: Path,
    ) -> None:
        self.name = name
        self.backend: TrackerBackend | None = None
        self.is_remote = kind._is_remote
        self._seconds_to_start = kind._seconds_to_start()
        self._seconds_to_finish = kind._seconds_to_finish()
        self._start = start
        self._missed_file = folder / f"{safe_file_name(name)}-missed-{get_timestamp()}.jsonl"
        self._changed = threading.Condition()
        self._waiting: collections.deque[TrackerUpdate | BackendCall] = collections.deque(
            [lambda _: None]
        )
        self._current: list[TrackerUpdate | BackendCall] = []
        self._next_start = 0.0
        self._missed = self._failed_calls = 0
        self._has_warned = self._is_closed = self._is_slow = False
        threading.Thread(target=self._run, name=f"ezpz-{name}", daemon=True).start()

    def submit(self, work: TrackerUpdate | BackendCall) -> None:
        with self._changed:
            if self._is_closed:
                return
            if isinstance(work, TrackerUpdate) and len(self._waiting) >= _MAX_WAITING:
                self._miss([work], "it is too slow")
                return
            was_idle = self._is_idle()
            self._waiting.append(work)
            self._changed.notify_all()
            if was_idle and not self.is_remote and not self._is_slow:
                self._changed.wait_for(self._is_idle, _QUICK_SECONDS)

    def _is_idle(self) -> bool:
        return not self._waiting and not self._current

    def wait_for_start(self, since: float) -> TrackerBackend | None:
        with self._changed:
            self._changed.wait_for(
                lambda: self.backend or self._has_warned or self._is_closed,
                since + self._seconds_to_start - time.monotonic(),
            )
        return self.backend

    def close(self, since: float) -> None:
        """Wait for what is queued, and report what the backend never took."""
        deadline = since + (self._seconds_to_finish if self.backend else self._seconds_to_start)
        with self._changed:
            if self._is_closed:
                return
            if not self._changed.wait_for(self._is_idle, deadline - time.monotonic()):
                late = [*self._current, *self._waiting]
                self._miss(late, "it did not answer within EZPZ_TRACKER_TIMEOUT")
            self._is_closed = True
            self._changed.notify_all()
        if self._missed:
            logger.warning(
                "%s missed %d updates; they are in %s", self.name, self._missed, self._missed_file
            )
        elif self._failed_calls:
            logger.warning(
                "%s missed %d other calls, such as uploads.", self.name, self._failed_calls
            )

    def _run(self) -> None:
        while batch := self._take():
            started, failure = time.monotonic(), None
            try:
                self._perform(batch)
            except Exception as error:  # noqa: BLE001 (no tracker may end a run)
                failure = f"{type(error).__name__}: {redact_text(str(error), secrets_of_this_process())[:300]}"
            with self._changed:
                if failure and not self._is_closed:
                    self._miss(batch, failure)
                if isinstance(batch[0], TrackerUpdate):
                    self._is_slow = time.monotonic() - started > _QUICK_SECONDS
                self._current = []
                self._changed.notify_all()

    def _take(self) -> list[TrackerUpdate | BackendCall]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            if self._is_closed:
                return []
            batch = self._current = [self._waiting.popleft()]
            limit = (
                self.backend._batch_size
                if self.backend and isinstance(batch[0], TrackerUpdate)
                else 1
            )
            while (
                len(batch) < limit and self._waiting and isinstance(self._waiting[0], TrackerUpdate)
            ):
                batch.append(self._waiting.popleft())
            return batch

    def _perform(self, batch: list[TrackerUpdate | BackendCall]) -> None:
        if self.backend is None:
            if time.monotonic() < self._next_start:
                raise ConnectionError("it has not started")
            try:
                self.backend = self._start()
            finally:
                self._next_start = time.monotonic() + _RETRY_START_SECONDS
        if callable(batch[0]):
            batch[0](self.backend)
        else:
            self.backend._log_entries([work for work in batch if isinstance(work, TrackerUpdate)])

    def _miss(self, batch: Iterable[TrackerUpdate | BackendCall], why: str) -> None:
        if not self._has_warned:
            logger.warning("The %s tracker is failing (%s); training goes on.", self.name, why)
        self._has_warned = True
        lines = []
        for work in batch:
            if isinstance(work, TrackerUpdate):
                record = {"timestamp": work.timestamp, "step": work.step, "metrics": work.metrics}
                lines.append(json.dumps({"format": MISSED_FORMAT, **to_json_value(record)}) + "\n")
            else:
                self._failed_calls += 1
        self._missed += len(lines)
        try:
            if lines:
                self._missed_file.parent.mkdir(parents=True, exist_ok=True)
                with self._missed_file.open("a") as file:
                    file.writelines(lines)
        except OSError as error:
            if self._missed == len(lines):
                logger.warning("What %s misses cannot be kept: %s", self.name, error)


# MERGED ezpz.tracker.fan_out
# Tracker: one call, every backend.


T = TypeVar("T")


def missed_updates_folder(outdir: StrPath | None) -> Path:
    return Path(outdir or work_dir() / "outputs").absolute()


def _snapshot(value: Any) -> Any:
    """Copy a tensor now, before the program changes it. Leave objects such as wandb.Image."""
    if not hasattr(value, "shape"):
        return copy.copy(value) if isinstance(value, list | dict) else value
    plain = to_metric_value(value)
    return plain.tolist() if hasattr(plain, "tolist") else plain


def _on_host(values: T, is_needed: bool) -> T:
    """Ranks that send nothing must still help to make a DTensor whole."""
    return cast(T, tensors_to_cpu(values)) if is_needed or has_dtensor(values) else values


class Tracker:
    """Only rank 0 sends anything. No method raises because of a backend."""

    def __init__(self, backends: Iterable[TrackerBackend | BackendThread] | None = None) -> None:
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
                worker.submit(TrackerUpdate(dict(plain), step, commit, time.time(), x))

    def follow(self, axis: StepAxis) -> None:
        """Continue the x axis of a History's earlier rows, which are not sent."""
        self._axis = axis

    def log_config(self, config: Any) -> None:
        plain = to_config_dict(config) or {}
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

    def _call(self, call: BackendCall) -> None:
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


def _as_worker(backend: TrackerBackend | BackendThread) -> BackendThread:
    if isinstance(backend, BackendThread):
        return backend
    name = backend.name or type(backend).__name__
    return BackendThread(name, lambda: backend, type(backend), missed_updates_folder(None))
