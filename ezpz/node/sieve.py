"""Leaves out unwanted lines, but keeps the last ones, which may be why their writer failed."""

import collections
import re
from collections.abc import Sequence

from ezpz.node.streams import lines_of

_LAST_WORDS = 10


class Sieve:
    def __init__(self, unwanted: Sequence[bytes]) -> None:
        self._unwanted = [re.compile(pattern) for pattern in unwanted]
        self._hidden: dict[int, collections.deque[bytes]] = {}

    def sift(self, writer: int, text: bytes, is_stderr: bool) -> bytes:
        if not self._unwanted:
            return text
        shown = []
        for line in lines_of(text):
            if not any(pattern.search(line) for pattern in self._unwanted):
                shown.append(line)
                if is_stderr:
                    self._hidden.pop(writer, None)
            elif is_stderr:
                self._hidden.setdefault(writer, collections.deque(maxlen=_LAST_WORDS)).append(line)
        return b"".join(shown)

    def take_hidden(self, writer: int) -> bytes:
        """Return the lines that were left out at the end of its stderr."""
        return b"".join(self._hidden.pop(writer, ()))
