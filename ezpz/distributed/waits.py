"""Times what this rank does outside collectives, where it waits for no other.

On a GPU the times are those of events in the compute stream, which are read once they have passed.
So nothing here waits for the device.
"""

import contextlib
import threading
import time
from typing import Any

import torch

from ezpz.distributed.devices import GPU_TYPES, get_torch_device_type

# A program that stops calling History must not pile up events.
_MAX_MARKS = 50_000


class _HostEvent:
    def record(self) -> None:
        self._at = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostEvent") -> float:
        return (later._at - self._at) * 1e3


class Interval:
    """Marks at which work began and paused, in turns."""

    def __init__(self) -> None:
        kind = get_torch_device_type()
        self._gpu = getattr(torch, kind) if kind in GPU_TYPES else None
        self._marks: list[Any] = []
        self._is_whole = True
        self.mark()

    def mark(self) -> None:
        # An event that is recorded into a CUDA graph has no time.
        is_captured = self._gpu is torch.cuda and torch.cuda.is_current_stream_capturing()
        if is_captured or len(self._marks) >= _MAX_MARKS:
            self._is_whole = False
            return
        try:
            event = self._gpu.Event(enable_timing=True) if self._gpu else _HostEvent()
            event.record()
            self._marks.append(event)
        except RuntimeError:  # Some drivers cannot time events, which must not end a run.
            self._is_whole = False

    def busy_seconds(self) -> float | None:
        """Return None if that is not known, or the device has not got so far."""
        marks = self._marks
        if not self._is_whole or len(marks) % 2 or not all(mark.query() for mark in marks):
            return None
        pairs = zip(marks[::2], marks[1::2], strict=True)
        try:
            return float(sum(began.elapsed_time(paused) for began, paused in pairs)) / 1e3
        except RuntimeError:  # They are on different devices.
            return None


class _Waiting(contextlib.ContextDecorator):
    """Marks a block or function as a wait for other ranks. It may nest."""

    def __init__(self) -> None:
        self._interval: Interval | None = None
        self._depth = 0
        self._lock = threading.RLock()  # The backward pass has a thread of its own.

    def __enter__(self) -> None:
        self.pause()

    def __exit__(self, *_: object) -> None:
        self.resume()

    def pause(self) -> None:
        with self._lock:
            self._depth += 1
            if self._depth == 1 and self._interval:
                self._interval.mark()

    def resume(self) -> None:
        with self._lock:
            if self._depth == 1 and self._interval:
                self._interval.mark()
            self._depth = max(0, self._depth - 1)

    def begin_interval(self) -> None:
        self._interval, self._depth = Interval(), 0

    def end_interval(self) -> Interval | None:
        interval, self._interval = self._interval, None
        if interval:
            interval.mark()
        return interval


waiting = _Waiting()
