"""Lets all ranks end at the same step when the scheduler signals that the job's time is up."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

import torch
import torch.distributed as dist

from ezpz.common.errors import EzpzError
from ezpz.distributed import tcp_tree
from ezpz.distributed.collective_schedule import join_collectives_first
from ezpz.distributed.collectives import collective_device
from ezpz.torch_private import is_dataloader_signal_handler

_listening = False
_signalled = 0
_is_asked_by_program = False


@join_collectives_first
def should_stop() -> bool:
    """Return True, on all ranks at the same call, once any has had SIGTERM or SIGUSR1.

    Every rank must call it. The first call installs the signal handlers. Until then, `ezpz launch`
    holds back the signal that warns of the job's wall time.
    """
    global _is_asked_by_program
    _is_asked_by_program = True
    _listen()
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return bool(_signalled)
    flag = torch.tensor([_signalled], device=collective_device())
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    # Not `_signalled`, which a signal may have set since the all-reduce.
    return bool(flag.item())


def own_stop_signal() -> int:
    """Return the signal to stop that this rank itself has had, or 0."""
    return _signalled


@contextlib.contextmanager
def listening_for_stop() -> Iterator[None]:
    """Handle the signals in a block. After it SIGTERM ends the program again, unless one came."""
    global _listening
    before, was_listening = signal.getsignal(signal.SIGTERM), _listening
    _listen()
    try:
        yield
    finally:
        # The collector may end an abandoned loop in any thread.
        is_main = threading.current_thread() is threading.main_thread()
        is_needed = was_listening or _is_asked_by_program or _signalled
        if is_main and before is not None and not is_needed:
            signal.signal(signal.SIGTERM, before)
            _listening = False


def _listen() -> None:
    global _listening
    if _listening:
        return
    if threading.current_thread() is not threading.main_thread():
        raise EzpzError("call should_stop or steps from the main thread first: it handles signals")
    earlier = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}

    def on_signal(number: int, frame: FrameType | None) -> None:
        global _signalled
        _signalled = number
        tcp_tree.is_told_to_end |= number == signal.SIGTERM
        # A signal to the whole job may end DataLoader workers, and torch would raise at once.
        if is_dataloader_signal_handler(signal.getsignal(signal.SIGCHLD)):
            signal.signal(signal.SIGCHLD, lambda *_: None)
        handler = earlier[signal.Signals(number)]
        if callable(handler):
            handler(number, frame)

    for number in earlier:
        signal.signal(number, on_signal)
    # So that `terminate()` still ends a forked child.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    _listening = True
