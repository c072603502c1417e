"""Sends the user's standard input to the first node, a block at a time.

Given it directly, Hydra aborts on a large input, and srun copies it to every task.
"""

import os
import select
import threading

from ezpz.control.events import Send
from ezpz.control.hub import Hub
from ezpz.control.link import in_background
from ezpz.control.messages import Input

_BLOCK = 1 << 16
_LOOK_SECONDS = 0.1


def may_read_stdin() -> bool:
    """A background job must leave the terminal's keys to the shell."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True


class StdinSender:
    def __init__(self) -> None:
        self._may_send = threading.Semaphore()
        self._is_over = False

    def start(self, hub: Hub, has_input: bool) -> None:
        if has_input:
            in_background(self._send_all, hub)
        else:
            hub.send(Send([0], [Input(b"")]))

    def was_taken(self) -> None:
        self._may_send.release()

    def stop(self) -> None:
        """What is typed next is for the next attempt."""
        self._is_over = True

    def _send_all(self, hub: Hub) -> None:
        while self._may_send.acquire() and (data := self._read()) is not None:
            hub.post(Send([0], [Input(data)]))
            if not data:
                return

    def _read(self) -> bytes | None:
        try:
            while not self._is_over:
                if select.select([0], [], [], _LOOK_SECONDS)[0] and not self._is_over:
                    return os.read(0, _BLOCK)
        except OSError:
            return b""
        return None
