"""A launch's log file, which neither ends the job nor loses lines when its disk fills up."""

from collections.abc import Callable
from typing import BinaryIO, Self

_MOST_WAITING = 32 << 20


class LogFile:
    """Appends to an unbuffered file. What the disk refuses waits in memory for the next write."""

    def __init__(self, file: BinaryIO, warn: Callable[[str], None]) -> None:
        self.name = file.name
        self._file, self._warn = file, warn
        self._waiting = bytearray()
        self._dropped = 0
        self._is_failing = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            if not self._catch_up():
                lost = len(self._waiting) + self._dropped
                self._warn(f"{self.name} lacks its last {lost:,} bytes. Check its disk.")

    def write(self, data: bytes) -> None:
        if self._file.closed:  # After Ctrl-C, the console's thread may outlast the launch.
            return
        if self._is_failing and not self._catch_up() and len(self._waiting) >= _MOST_WAITING:
            self._dropped += len(data)
            return
        if self._dropped:  # The disk took only a part, and the gap comes before this.
            self._mark_gap()
        self._waiting += data
        self._catch_up()

    def _mark_gap(self) -> None:
        self._waiting += f"[ezpz] {self._dropped:,} bytes are missing here.\n".encode()
        self._dropped = 0

    def _catch_up(self) -> bool:
        """Write what is waiting, and return whether the disk took it all."""
        try:
            while self._waiting:
                del self._waiting[: self._file.write(self._waiting)]
                if self._dropped and not self._waiting:
                    self._mark_gap()
        except OSError as error:
            if not self._is_failing:
                self._warn(f"{self.name}: {error.strerror}. Its lines wait until there is room.")
            self._is_failing = True
        else:
            self._is_failing = False
        return not self._is_failing
