"""Runs one backend on a thread of its own, so that it can neither stall nor end training."""

import collections
import json
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from ezpz.cluster.secrecy import hide_text, own_secrets
from ezpz.log import get_logger
from ezpz.tracker.backend import Entry, TrackerBackend
from ezpz.utils.text import file_name, get_timestamp
from ezpz.utils.values import to_json

logger = get_logger(__name__)

MISSED_FORMAT = 1

Call = Callable[[TrackerBackend], None]

# A quick backend is waited for, which keeps it in order with the program's own `wandb.log`.
_QUICK_SECONDS = 0.05
_MAX_WAITING = 10_000
_RETRY_START_SECONDS = 60


class Worker:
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
        self._missed_file = folder / f"{file_name(name)}-missed-{get_timestamp()}.jsonl"
        self._changed = threading.Condition()
        self._waiting: collections.deque[Entry | Call] = collections.deque([lambda _: None])
        self._current: list[Entry | Call] = []
        self._next_start = 0.0
        self._missed = self._failed_calls = 0
        self._has_warned = self._is_closed = self._is_slow = False
        threading.Thread(target=self._run, name=f"ezpz-{name}", daemon=True).start()

    def submit(self, work: Entry | Call) -> None:
        with self._changed:
            if self._is_closed:
                return
            if isinstance(work, Entry) and len(self._waiting) >= _MAX_WAITING:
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
                failure = f"{type(error).__name__}: {hide_text(str(error), own_secrets())[:300]}"
            with self._changed:
                if failure and not self._is_closed:
                    self._miss(batch, failure)
                if isinstance(batch[0], Entry):
                    self._is_slow = time.monotonic() - started > _QUICK_SECONDS
                self._current = []
                self._changed.notify_all()

    def _take(self) -> list[Entry | Call]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            if self._is_closed:
                return []
            batch = self._current = [self._waiting.popleft()]
            limit = self.backend._batch_size if self.backend and isinstance(batch[0], Entry) else 1
            while len(batch) < limit and self._waiting and isinstance(self._waiting[0], Entry):
                batch.append(self._waiting.popleft())
            return batch

    def _perform(self, batch: list[Entry | Call]) -> None:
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
            self.backend._log_entries([work for work in batch if isinstance(work, Entry)])

    def _miss(self, batch: Iterable[Entry | Call], why: str) -> None:
        if not self._has_warned:
            logger.warning("The %s tracker is failing (%s); training goes on.", self.name, why)
        self._has_warned = True
        lines = []
        for work in batch:
            if isinstance(work, Entry):
                record = {"timestamp": work.timestamp, "step": work.step, "metrics": work.metrics}
                lines.append(json.dumps({"format": MISSED_FORMAT, **to_json(record)}) + "\n")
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
