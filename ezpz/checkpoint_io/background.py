"""The one save that may run beside training, and the ways in which its failure is told."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable

from ezpz.log import get_logger

logger = get_logger(__name__)

_thread: threading.Thread | None = None
_failure: Exception | None = None


def start_background_save(work: Callable[[], object]) -> None:
    global _thread

    def run() -> None:
        global _failure
        try:
            work()
        except Exception as error:  # noqa: BLE001 (raised again in the program's thread)
            _failure = error
            logger.error("A background save failed: %s", error)

    _watch_exit()
    _thread = threading.Thread(target=run, name="ezpz-checkpoint", daemon=False)
    _thread.start()


def wait_for_checkpoint() -> None:
    """Return once the background save, if there is one, is complete. Raise if it failed."""
    global _thread, _failure
    if _thread:
        _thread.join()
    failure, _failure, _thread = _failure, None, None
    if failure:
        raise failure


def _at_exit() -> None:
    try:
        wait_for_checkpoint()
    except Exception as error:  # noqa: BLE001 (it becomes the exit status)
        print(f"ezpz: error: {error}", file=sys.stderr)
        sys.last_value = error  # So that trackers mark the run as failed.
        # No handler can change the status, so do what Python would, and then end.
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)


def _forget() -> None:
    global _thread, _failure
    _thread = _failure = None


@functools.cache
def _watch_exit() -> None:
    # Before `atexit`'s handlers, which end the process group.
    threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
    os.register_at_fork(after_in_child=_forget)
