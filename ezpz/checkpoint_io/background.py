"""Runs one save at a time on a thread, and raises its failure in the training's thread."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable

from ezpz.common.output import print_to_stderr
from ezpz.log import get_logger

logger = get_logger(__name__)

_thread: threading.Thread | None = None
_failure: Exception | None = None


def run_save_in_thread(save: Callable[[], object]) -> None:
    """Run `save`, which writes a checkpoint, on a thread. Call `wait_for_checkpoint` first."""
    global _thread

    def run() -> None:
        global _failure
        try:
            save()
        except Exception as error:  # noqa: BLE001 (raised again in the program's thread)
            _failure = error
            logger.error("A background save failed: %s", error)

    _install_handlers()
    _thread = threading.Thread(target=run, name="ezpz-checkpoint", daemon=False)
    _thread.start()


def is_saving() -> bool:
    """Return whether a checkpoint is being written in the background."""
    return bool(_thread and _thread.is_alive())


def wait_for_checkpoint() -> None:
    """Wait for the checkpoint being saved in the background, if any. Raise if the save failed."""
    global _thread, _failure
    if _thread:
        _thread.join()
    failure, _failure, _thread = _failure, None, None
    if failure:
        raise failure


def _wait_at_exit() -> None:
    try:
        wait_for_checkpoint()
    except Exception as error:  # noqa: BLE001 (it becomes the exit status)
        print_to_stderr(f"ezpz: error: {error}")
        sys.last_value = error  # So that trackers mark the run as failed.
        # An exit handler cannot change the exit status, so finish Python's shutdown by hand.
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)


def _forget_save() -> None:
    global _thread, _failure
    _thread = _failure = None


@functools.cache
def _install_handlers() -> None:
    # Unlike `atexit.register`, this runs before the handler that ends the process group.
    threading._register_atexit(_wait_at_exit)  # type: ignore[attr-defined]
    os.register_at_fork(after_in_child=_forget_save)
