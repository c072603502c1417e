"""What an agent learns beside the ranks' output: their metrics' place, models and last error."""

import contextlib
import signal
import time
from collections.abc import Mapping
from pathlib import Path

from ezpz.common.files import private_write
from ezpz.node import HUB_SUFFIX, SIGNAL_SUFFIX
from ezpz.node.hub_use import HubUse

_LOOK_SECONDS = 2


def last_error(folder: Path) -> str:
    """A lone rank keeps the terminal, so an image's Python writes its exception here."""
    with contextlib.suppress(OSError):
        return " ".join((folder / "error").read_text(errors="replace").split())[:300]
    return ""


def note_signal(metrics_note: str, number: int) -> None:
    """Write the name of the signal that ends the job into the store.

    The scheduler may kill the CLI before it can record the outcome, or even hear the signal.
    """
    target = Path(metrics_note).with_suffix(SIGNAL_SUFFIX)
    with contextlib.suppress(OSError), private_write(target) as partial:
        partial.write_text(signal.Signals(number).name)


class RunNotes:
    """On the first node. It writes them into the store, which the container may not see."""

    def __init__(self, folder: Path, target: str, env: Mapping[str, str]) -> None:
        self._note, self._target, self._copied = folder / "metrics", Path(target), b""
        self._hub_use = HubUse(env, folder)

    def _copy(self) -> None:
        with contextlib.suppress(OSError):
            if (text := self._note.read_bytes()) != self._copied:
                with private_write(self._target) as partial:
                    partial.write_bytes(text)
                self._copied = text

    def copy_now_and_then(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            self._copy()

    def finish(self) -> None:
        self._copy()
        with contextlib.suppress(OSError):
            if used := self._hub_use.finish():
                import json

                with private_write(self._target.with_suffix(HUB_SUFFIX)) as partial:
                    partial.write_text(json.dumps(used))
