"""How a command takes signals while it has no ranks to pass them to."""

import signal
import sys

from ezpz.control import ENDING_SIGNALS, NOTICES


def unwind_on_signals() -> None:
    """An ending signal exits through every `finally`, and a scheduler's notice is dropped."""
    for number in NOTICES:
        signal.signal(number, lambda *_: None)
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
