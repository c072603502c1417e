"""What the ranks tell their agent through files: where their metrics are, and a last error."""

import contextlib
import time
from pathlib import Path

from ezpz.files import atomic_write

_LOOK_SECONDS = 2


def last_error(folder: Path) -> str:
    """A lone rank keeps the terminal, so an image's Python writes its exception here."""
    with contextlib.suppress(OSError):
        return " ".join((folder / "error").read_text(errors="replace").split())[:300]
    return ""


class MetricsNote:
    """Copies the note to the store, which the container may not see."""

    def __init__(self, folder: Path, target: str) -> None:
        self._note, self._target, self._copied = folder / "metrics", Path(target), b""

    def copy(self) -> None:
        with contextlib.suppress(OSError):
            if (text := self._note.read_bytes()) != self._copied:
                with atomic_write(self._target, is_durable=False) as partial:
                    partial.write_bytes(text)
                self._copied = text

    def copy_now_and_then(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            self.copy()
