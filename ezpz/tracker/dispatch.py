"""`Tracker`, which passes each call to every backend, on a thread for each of them."""

import atexit
import collections
import copy
import json
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ezpz.cluster.rank_env import get_rank
from ezpz.common.secrets import redact_text, secrets_of_this_process
from ezpz.common.step_counters import MonotonicStep
from ezpz.configs import PathLike
from ezpz.log import get_logger
from ezpz.output_paths import get_timestamp, safe_file_name, submit_dir
from ezpz.tracker.backend import TrackerBackend, TrackerUpdate
from ezpz.utils import conversion

logger = get_logger(__name__)

_MISSED_FORMAT = 1

_BackendCall = Callable[[TrackerBackend], None]
_Work = TrackerUpdate | _BackendCall
_Start = Callable[[], TrackerBackend]

# A quick backend is waited for, which keeps it in order with the program's own `wandb.log`.
_QUICK_SECONDS = 0.05
_MAX_WAITING = 10_000
_RETRY_START_SECONDS = 60


class BackendThread:
    """Runs a tracker backend, such as W&B, on its own thread, so it cannot stall or end training.

    Metrics that the backend fails to log are kept in a file in `folder`.
    """

    def __init__(self, name: str, start: _Start, kind: type[TrackerBackend], folder: Path) -> None:
        self.name = name
        self.backend: TrackerBackend | None = None
        self.is_remote = kind._is_remote
        self._seconds_to_start = kind._seconds_to_start()
        self._seconds_to_finish = kind._seconds_to_finish()
        self._start = start
        self._missed_file = folder / f"{safe_file_name(name)}-missed-{get_timestamp()}.jsonl"
        self._changed = threading.Condition()
        # This first call does nothing but make the thread start the backend.
        self._waiting: collections.deque[_Work] = collections.deque([lambda _: None])
        self._current: list[_Work] = []
        self._next_start = 0.0
        self._missed = self._failed_calls = 0
        self._has_warned = self._is_closed = self._is_slow = False
        threading.Thread(target=self._run, name=f"ezpz-{name}", daemon=True).start()

    def submit(self, work: _Work) -> None:
        """Queue metrics or a call for a tracker backend, and wait briefly if it is a quick one."""
        with self._changed:
            if self._is_closed:
                return
            if isinstance(work, TrackerUpdate) and len(self._waiting) >= _MAX_WAITING:
                self._keep_missed([work], "it is too slow")
                return
            was_idle = self._is_idle()
            self._waiting.append(work)
            self._changed.notify_all()
            if was_idle and not self.is_remote and not self._is_slow:
                self._changed.wait_for(self._is_idle, _QUICK_SECONDS)

    def _is_idle(self) -> bool:
        return not self._waiting and not self._current

    def wait_for_start(self, since: float) -> TrackerBackend | None:
        """Return the tracker backend once started; None on failure, or timeout after `since`."""
        with self._changed:
            self._changed.wait_for(
                lambda: self.backend or self._has_warned or self._is_closed,
                since + self._seconds_to_start - time.monotonic(),
            )
        return self.backend

    def close(self, since: float) -> None:
        """Wait a limited time for a tracker backend's queue to drain, and warn of unsent data."""
        deadline = since + (self._seconds_to_finish if self.backend else self._seconds_to_start)
        with self._changed:
            if self._is_closed:
                return
            if not self._changed.wait_for(self._is_idle, deadline - time.monotonic()):
                late = [*self._current, *self._waiting]
                self._keep_missed(late, "it did not answer within EZPZ_TRACKER_TIMEOUT")
            self._is_closed = True
            self._changed.notify_all()
        if self._missed:
            logger.warning(
                "%s missed %d updates; they are in %s", self.name, self._missed, self._missed_file
            )
        elif self._failed_calls:
            count = self._failed_calls
            logger.warning("%s missed %d other calls, such as uploads.", self.name, count)

    def _run(self) -> None:
        while batch := self._next_batch():
            started, failure = time.monotonic(), None
            try:
                self._perform(batch)
            except Exception as error:  # noqa: BLE001 (no tracker may end a run)
                message = redact_text(str(error), secrets_of_this_process())
                failure = f"{type(error).__name__}: {message[:300]}"
            with self._changed:
                if failure and not self._is_closed:
                    self._keep_missed(batch, failure)
                if isinstance(batch[0], TrackerUpdate):
                    self._is_slow = time.monotonic() - started > _QUICK_SECONDS
                self._current = []
                self._changed.notify_all()

    def _next_batch(self) -> list[_Work]:
        """Wait for work, and return one call or several updates; nothing once this is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            if self._is_closed:
                return []
            batch = self._current = [self._waiting.popleft()]
            limit = self.backend._batch_size if self.backend and not callable(batch[0]) else 1
            while len(batch) < limit and self._waiting and not callable(self._waiting[0]):
                batch.append(self._waiting.popleft())
            return batch

    def _perform(self, batch: list[_Work]) -> None:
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
            self.backend._log_updates([work for work in batch if isinstance(work, TrackerUpdate)])

    def _keep_missed(self, batch: Iterable[_Work], why: str) -> None:
        if not self._has_warned:
            logger.warning("The %s tracker is failing (%s); training goes on.", self.name, why)
        self._has_warned = True
        lines = []
        for work in batch:
            if isinstance(work, TrackerUpdate):
                record = {"timestamp": work.timestamp, "step": work.step, "metrics": work.metrics}
                record = {"format": _MISSED_FORMAT, **conversion.to_json_value(record)}
                lines.append(json.dumps(record) + "\n")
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


def unsent_metrics_folder(outdir: PathLike | None) -> Path:
    """Return the folder that keeps the metrics that a tracker, such as W&B, failed to log."""
    return Path(outdir or submit_dir() / "outputs").absolute()


def _copy_value(value: Any) -> Any:
    """Copy a tensor now, before the program changes it. Leave objects such as wandb.Image."""
    if not hasattr(value, "shape"):
        return copy.copy(value) if isinstance(value, list | dict) else value
    plain = conversion.to_metric_value(value)
    return plain.tolist() if hasattr(plain, "tolist") else plain


def _on_host(values: Any, is_needed: bool) -> Any:
    """Copy tensors to the CPU. Ranks that send nothing must still help to gather a DTensor."""
    if is_needed or conversion.has_dtensor(values):
        return conversion.tensors_to_cpu(values)
    return values


class Tracker:
    """Sends metrics and files from rank 0 to backends such as W&B. Their failures never raise."""

    def __init__(self, backends: Iterable[TrackerBackend | BackendThread] | None = None) -> None:
        self._threads = list(map(_as_thread, backends or ())) if get_rank() == 0 else []
        self._axis = MonotonicStep()
        now = time.monotonic()
        for thread in self._threads:
            if not thread.is_remote:
                thread.wait_for_start(now)
        if self._threads:
            atexit.register(self._finish_at_exit)

    @property
    def is_active(self) -> bool:
        """Whether this tracker has a backend, such as W&B, to log to. Only rank 0's can."""
        return bool(self._threads)

    def without(self, name: str) -> "Tracker":
        """Return a tracker that shares all of this one's backends but `name`."""
        others = copy.copy(self)
        others._threads = [thread for thread in self._threads if thread.name != name]
        return others

    def log(self, metrics: Mapping[str, Any], step: int | None = None, commit: bool = True) -> None:
        """Send metrics to every backend. If one is a sharded tensor, every rank must call this."""
        metrics = _on_host(metrics, self.is_active)
        if self._threads:
            plain = {key: _copy_value(value) for key, value in metrics.items()}
            x = self._axis.next_x({str(k): v for k, v in plain.items()}) if step is None else None
            for thread in self._threads:
                thread.submit(TrackerUpdate(dict(plain), step, commit, time.time(), x))

    def resume_step_axis(self, axis: MonotonicStep) -> None:
        """Make a resumed run's charts continue from its earlier steps, which are not resent."""
        self._axis = axis

    def log_config(self, config: Any) -> None:
        """Send the run's settings to every backend, with their secrets hidden."""
        plain = conversion.to_config_dict(config) or {}
        self._call(lambda backend: backend.log_config(plain))

    def log_table(self, key: str, columns: Sequence[str], data: Iterable[Sequence[Any]]) -> None:
        """Send a table to every backend, under the name `key`."""
        data = _on_host(data, self.is_active)
        rows = [list(map(_copy_value, row)) for row in data] if self._threads else []
        self._call(lambda backend: backend.log_table(key, list(columns), rows))

    def log_image(self, key: str, image_path: PathLike, caption: str | None = None) -> None:
        """Send an image file to every backend, under the name `key`."""
        self._call(lambda backend: backend.log_image(key, str(image_path), caption))

    def log_artifacts(self, paths: Mapping[str, PathLike]) -> None:
        """Upload files to every tracker backend. `paths` maps a label to each file's path."""
        files = {label: str(path) for label, path in paths.items()}
        self._call(lambda backend: backend.log_artifacts(files))

    def watch(self, model: Any, **options: Any) -> None:
        """Have the backends that can, such as W&B, record an unsharded model's gradients."""
        if hasattr(model, "parameters") and conversion.has_dtensor(list(model.parameters())):
            logger.warning("A sharded model is not watched, since rank 0 would gather it alone.")
            return
        self._call(lambda backend: backend.watch(model, **options))

    def finish(self) -> None:
        """End the run in every backend, such as W&B, waiting a limited time for each."""
        self._call(lambda backend: backend.finish())
        self._drain()

    def _finish_at_exit(self) -> None:
        # W&B ends its own run at exit, and marks it as failed if the program did.
        self.without("wandb")._call(lambda backend: backend.finish())
        self._drain()

    def _drain(self) -> None:
        now = time.monotonic()
        for thread in self._threads:
            thread.close(now)

    def _call(self, call: _BackendCall) -> None:
        for thread in self._threads:
            thread.submit(call)

    def get_backend(self, name: str) -> TrackerBackend | None:
        """Return the tracker backend `name`, such as "wandb"; None if absent or not started."""
        thread = next((thread for thread in self._threads if thread.name == name), None)
        return thread.wait_for_start(time.monotonic()) if thread else None

    @property
    def wandb_run(self) -> Any | None:
        """W&B's run object, or None if that backend is not running."""
        return getattr(self.get_backend("wandb"), "run", None)

    @property
    def mlflow_run(self) -> Any | None:
        """MLflow's run object, or None if that backend is not running."""
        return getattr(self.get_backend("mlflow"), "run", None)


class NullTracker(Tracker):
    """A tracker with no backend, which accepts every call and does nothing."""

    def __init__(self) -> None:
        super().__init__()


def _as_thread(backend: TrackerBackend | BackendThread) -> BackendThread:
    if isinstance(backend, BackendThread):
        return backend
    name = backend.name or type(backend).__name__
    return BackendThread(name, lambda: backend, type(backend), unsent_metrics_folder(None))
