"""Marks where a DDP or FSDP2 model waits for other ranks, whoever wrapped it."""

import contextlib
import gc
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel

from ezpz.distributed.devices import GPU_DEVICE_TYPES, get_torch_device_type

# MERGED ezpz.distributed.waits
# Times what this rank does outside collectives, where it waits for no other.
#
# On a GPU the times are those of events in the compute stream, which are read once they have passed.
# So nothing here waits for the device.

# A program that stops calling History must not pile up events.
_MAX_MARKS = 50_000


class _HostEvent:
    def record(self) -> None:
        self._at = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostEvent") -> float:
        return (later._at - self._at) * 1e3


class BusyInterval:
    """Marks at which work began and paused, in turns."""

    def __init__(self) -> None:
        kind = get_torch_device_type()
        self._gpu = getattr(torch, kind) if kind in GPU_DEVICE_TYPES else None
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
        self._interval: BusyInterval | None = None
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
        self._interval, self._depth = BusyInterval(), 0

    def end_interval(self) -> BusyInterval | None:
        interval, self._interval = self._interval, None
        if interval:
            interval.mark()
        return interval


waiting_for_ranks = _Waiting()


# MERGED ezpz.distributed.model_waits
# Marks where a DDP or FSDP2 model waits for other ranks, whoever wrapped it.

_IN_FSDP_STATE = ("_pre_backward", "_root_post_backward_final_callback")
_IN_FSDP_GROUP = ("pre_forward", "post_backward")


class _Wait:
    """Stands in for one object's method. A copy of that object gets the plain method."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        self._method = getattr(owner, name)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, str]]:
        return getattr, (self._owner, self._name)

    # torch.compile would otherwise trace this frame, between those that it skips.
    @_disable_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with waiting_for_ranks:
            return self._method(*args, **kwargs)


def _mark(owner: object, *names: str) -> None:
    for name in names:
        if name not in vars(owner):
            setattr(owner, name, _Wait(owner, name))


def _around_ddps_wait(_: torch.Tensor) -> None:
    """DDP waits in a callback that it queues later than this one. Callbacks run in order."""
    engine = torch.autograd.Variable._execution_engine

    def begin() -> None:
        waiting_for_ranks.pause()
        engine.queue_callback(waiting_for_ranks.resume)

    engine.queue_callback(begin)


def _watch_ddp(model: DistributedDataParallel) -> None:
    # wrap_model's own reducer marks its waits itself.
    if "_sync_buffers" not in vars(model) and "parallelism" not in vars(model):
        _mark(model, "_sync_buffers")
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # A few, since any one may go unused.
        for parameter in trainable[:: max(1, len(trainable) // 4)]:
            parameter.register_post_accumulate_grad_hook(_around_ddps_wait)


def _watch_fsdp(module: Any) -> None:
    state = module._get_fsdp_state()
    _mark(state, *_IN_FSDP_STATE)
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for group in filter(None, groups):
        _mark(group, *_IN_FSDP_GROUP)


def time_waits_in_models() -> bool:
    """Look through the process's objects, and return whether there is such a model."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = (DistributedDataParallel, fsdp.FSDPModule) if fsdp else DistributedDataParallel
    # By type, since `isinstance` wakes lazy proxies.
    models = [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]
    for model in models:
        if isinstance(model, DistributedDataParallel):
            _watch_ddp(model)
        else:
            _watch_fsdp(model)
    return bool(models)
