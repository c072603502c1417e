"""Notes the uncaught exception that ends a rank's Python, whatever `sys.excepthook` does with it.

Python keeps it as `sys.last_value`. Its traceback goes into a file `TASK.PID` in `exceptions/`.
"""

from __future__ import annotations

import atexit
import os
import sys

_noted: object = None


def install() -> None:
    """Have the exception noted when this process exits, even through `os._exit`."""
    exit_at_once = os._exit

    def _exit(status: int) -> None:
        note_exception()
        exit_at_once(status)

    _exit.__module__, _exit.__qualname__ = "os", "_exit"  # pickle finds a function by these.
    atexit.register(note_exception)
    os._exit = _exit  # type: ignore[assignment]


def note_exception() -> bool:
    """Write the uncaught exception down, if there is a new one. Return whether there is any."""
    global _noted
    error = getattr(sys, "last_value", None)
    if error is not None and error is not _noted:
        _noted = error
        try:
            import traceback

            text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
            name = f"{os.environ['EZPZ_LOCAL_TASK']}.{os.getpid()}"
            with open(f"{os.path.dirname(__file__)}/exceptions/{name}", "wb") as note:  # noqa: PTH120, PTH123
                note.write(text.encode(errors="replace"))
        except Exception:  # noqa: BLE001 (the agent then reads the rank's stderr instead)
            pass
    return error is not None
