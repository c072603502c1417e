"""The head node's clock, which counts only the time in which the CLI could run."""

import contextlib
import time
from collections.abc import Iterator

_WAKING_SECONDS = 0.01


class RunningClock:
    """It counts waits, up to their planned length, and between them CPU time.

    So it stands still while the CLI is stopped, and slows down when it is starved. Nodes wait for
    the CLI then, and must not be blamed for it.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self._wall, self._cpu = time.monotonic(), time.process_time()

    def count_work(self) -> float:
        wall, cpu = time.monotonic(), time.process_time()
        self.now += min(wall - self._wall, cpu - self._cpu)
        self._wall, self._cpu = wall, cpu
        return self.now

    @contextlib.contextmanager
    def waiting(self, seconds: float) -> Iterator[None]:
        self.count_work()
        yield
        wall = time.monotonic()
        self.now += min(wall - self._wall, seconds + _WAKING_SECONDS)
        self._wall, self._cpu = wall, time.process_time()
