"""Notes which warning signals a Python program has a handler for, for `node/signals.py` to read.

The kernel cannot tell such a handler from one that MPI or faulthandler installs in C.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` calls it, and is slow to import.
import atexit
import os
import sys

_NOTED = (_signal.SIGUSR1, _signal.SIGUSR2, _signal.SIGTERM)
# The handlers of these modules kill the ranks that they have started.
_LAUNCHERS = ("torch.distributed.", "accelerate.commands.", "deepspeed.launcher.")


def watch_signal_handlers() -> None:
    """Write which signals this Python handles to a file, now and whenever a handler changes."""
    owner, install = os.getpid(), _signal.signal
    path = f"{os.path.dirname(__file__)}/handlers/{owner}"  # noqa: PTH120

    def signal(number: int, handler: object) -> object:
        earlier = install(number, handler)
        if number in _NOTED and os.getpid() == owner:
            _write(path)
        return earlier

    signal.__doc__ = install.__doc__
    _signal.signal = signal
    _write(path)
    atexit.register(lambda: os.getpid() == owner and _remove(path))  # type: ignore[func-returns-value]


def _kind(handlers: list[object]) -> str:
    if any(str(getattr(one, "__module__", "")).startswith(_LAUNCHERS) for one in handlers):
        return "launcher"
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return "rank" if is_initialized and is_initialized() else "unknown"


def _write(path: str) -> None:
    """The note holds the words `PARENT KIND SIGNAL...`."""
    try:
        numbers = [number for number in _NOTED if callable(_signal.getsignal(number))]
        words = [os.getppid(), _kind([_signal.getsignal(number) for number in numbers]), *numbers]
        with open(f"{path}.new", "wb") as note:  # noqa: PTH123
            note.write(" ".join(map(str, words)).encode())
        os.replace(f"{path}.new", path)  # noqa: PTH105
    except Exception:  # noqa: BLE001 (it must not end a training; the kernel's view then applies)
        _remove(path)


def _remove(path: str) -> None:
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.unlink(path)  # noqa: PTH108
    except OSError:
        pass
