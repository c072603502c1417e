"""What an agent hears from the CLI, and its heartbeat while it works."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator

from ezpz.control.link import Link, in_background
from ezpz.control.messages import Heartbeat, Message, Route

_LOOK_SECONDS = 0.1


class Orders:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._waiting: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._is_working = False
        self.on_route: Callable[[Route], None] | None = None
        """Routes come in the middle of a broadcast, and sometimes just after it."""
        self.hung_up = threading.Event()
        in_background(self._listen)

    def take(self) -> Message | None:
        """Return the next order, or None once the CLI is gone."""
        if (order := self._waiting.get()) is None:
            self._waiting.put(None)
        return order

    @contextlib.contextmanager
    def working(
        self, interval: float, heartbeat: Callable[[], Message] = lambda: Heartbeat(0)
    ) -> Iterator[None]:
        """If the CLI hangs up within this block, the agent exits, whatever it is stuck in."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(interval):
                self._link.send(heartbeat())

        in_background(beat)
        self._is_working = True
        try:
            yield
        finally:
            self._is_working = False
            done.set()

    def _listen(self) -> None:
        while (order := self._link.receive()) is not None:
            if not isinstance(order, Route):
                self._waiting.put(order)
            elif follow := self.on_route:
                follow(order)
        self._waiting.put(None)
        self.hung_up.set()
        while not self._is_working:  # Orders that had already come may still be taken.
            time.sleep(_LOOK_SECONDS)
        os._exit(0)  # What has arrived of a broadcast stays, for the next run.
