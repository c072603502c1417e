"""Measures how long this rank computes between two `History.update` calls, without its waits.

That time tells a slow rank from those that wait for it. On a GPU it comes from events in the
compute stream, which are read once they have passed, so nothing here waits for the device.
"""

import contextlib
import gc
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ezpz import torch_private
from ezpz.distributed.devices import GPU_DEVICE_TYPES, get_torch_device_type

# A program that stops calling History must not pile up events.
_MAX_EVENTS = 50_000


class _HostEvent:
    """The CPU's counterpart of `torch.cuda.Event`."""

    def record(self) -> None:
        self._at = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostEvent") -> float:
        return (later._at - self._at) * 1e3


class ComputeTimer:
    """Measures how long this rank computes in a span of time, without its waits for other ranks."""

    def __init__(self) -> None:
        kind = get_torch_device_type()
        self._gpu = getattr(torch, kind) if kind in GPU_DEVICE_TYPES else None
        self._events: list[Any] = []
        self._is_complete = True
        self.toggle_busy()

    def toggle_busy(self) -> None:
        """Record that the rank now goes from working to waiting, or back."""
        # An event that is recorded into a CUDA graph has no time.
        is_captured = self._gpu is torch.cuda and torch.cuda.is_current_stream_capturing()
        if is_captured or len(self._events) >= _MAX_EVENTS:
            self._is_complete = False
            return
        try:
            event = self._gpu.Event(enable_timing=True) if self._gpu else _HostEvent()
            event.record()
            self._events.append(event)
        except RuntimeError:  # Some drivers cannot time events, which must not end a run.
            self._is_complete = False

    def busy_seconds(self) -> float | None:
        """Return the seconds spent computing; None if unknown, or if the GPU has yet to finish."""
        events = self._events
        if not self._is_complete or len(events) % 2 or not all(event.query() for event in events):
            return None
        pairs = zip(events[::2], events[1::2], strict=True)
        try:
            return float(sum(began.elapsed_time(paused) for began, paused in pairs)) / 1e3
        except RuntimeError:  # The events are on different devices.
            return None


class _WaitTimer(contextlib.ContextDecorator):
    """Marks a block or a function as a wait for other ranks. Such blocks may nest."""

    def __init__(self) -> None:
        self._interval: ComputeTimer | None = None
        self._depth = 0
        self._is_disabled = False
        self._lock = threading.RLock()  # The backward pass has a thread of its own.

    def __enter__(self) -> None:
        with self._lock:
            self._depth += 1
            if self._depth == 1 and self._interval:
                self._interval.toggle_busy()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self._depth == 1 and self._interval:
                self._interval.toggle_busy()
            self._depth = max(0, self._depth - 1)

    def begin_interval(self) -> None:
        self._interval, self._depth = None if self._is_disabled else ComputeTimer(), 0

    def end_interval(self) -> ComputeTimer | None:
        interval, self._interval = self._interval, None
        if interval:
            interval.toggle_busy()
        return interval

    def disable(self, error: Exception) -> None:
        """Measure no more, since a wait that cannot be seen would count as work."""
        self._is_disabled, self._interval = True, None
        torch_private.warn_metric_dropped("Slow ranks", error)


waiting_for_ranks = _WaitTimer()


class _TimedMethod:
    """Stands in for one object's method, as a wait. A copy of that object gets the plain method."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        self._method = getattr(owner, name)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, str]]:
        return getattr, (self._owner, self._name)

    # torch.compile would otherwise trace this frame, between those that it skips.
    @torch_private.disable_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with waiting_for_ranks:
            return self._method(*args, **kwargs)


def time_model_collectives() -> bool:
    """Time how long every DDP or FSDP2 model waits for other ranks. Return whether a model exists.

    Any wrapper's model counts. If torch's internals have changed, this warns and measures nothing.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = (DistributedDataParallel, fsdp.FSDPModule) if fsdp else DistributedDataParallel
    # torch keeps no list of its models. The test is by type, as `isinstance` wakes lazy proxies.
    models = [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]
    try:
        for model in models:
            _time_waits(model)
    except Exception as error:  # noqa: BLE001 (no metric is worth a training)
        waiting_for_ranks.disable(error)
    return bool(models)


def _time_waits(model: Any) -> None:
    if not isinstance(model, DistributedDataParallel):
        for owner, name in torch_private.fsdp_methods_that_wait(model):
            if name not in vars(owner):
                setattr(owner, name, _TimedMethod(owner, name))
        return
    name = torch_private.DDP_BUFFER_SYNC_METHOD
    # Only wrap_model's DDP has `parallelism`, and its reducer times its own waits.
    if name not in vars(model) and "parallelism" not in vars(model):
        setattr(model, name, _TimedMethod(model, name))
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # Hook a few, since any one may go unused.
        for parameter in trainable[:: max(1, len(trainable) // 4)]:
            parameter.register_post_accumulate_grad_hook(_time_ddps_final_callback)


def _time_ddps_final_callback(_: torch.Tensor) -> None:
    """DDP waits in a callback that it queues after this hook's, and before the one `begin` does."""

    def begin() -> None:
        waiting_for_ranks.__enter__()
        torch_private.call_after_backward(waiting_for_ranks.__exit__)

    try:
        torch_private.call_after_backward(begin)
    except Exception as error:  # noqa: BLE001 (no metric is worth a training)
        waiting_for_ranks.disable(error)
