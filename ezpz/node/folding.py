"""Turns what a node's ranks write, and how they end, into few messages. A pure state machine."""

import math
import re
import zlib
from collections.abc import Callable

from ezpz.control.messages import Exited, Message, Output, RelayOutput
from ezpz.node import reasons
from ezpz.node.repeats import Repeats
from ezpz.node.sieve import Sieve
from ezpz.node.streams import Stream, labelled, split_tracebacks

STDOUT, STDERR = 1, 2

# How long an exit waits for those of the node's other ranks, unless it is news.
_EXITS_SECONDS = 0.25
_STEP = rb"""(?i)\b((global|train)_)?(step|iter|iteration|epoch)['"]?[ \t]*[=: ][ \t\[]*\d"""


class Folding:
    """Ranks are counted from 0 on the node. `due` gives the messages."""

    def __init__(
        self,
        rules: RelayOutput,
        host: str,
        first_rank: int,
        ranks: int,
        print_here: Callable[[int, bytes], None] = lambda *_: None,
    ) -> None:
        """`print_here` gets the output if the launcher is to show it."""
        self._rules, self._host, self._first_rank = rules, host, first_rank
        self._print_here = print_here
        self._streams = {
            (rank, sink): Stream(sink == STDERR)
            for rank in range(ranks)
            for sink in (STDOUT, STDERR)
        }
        self._unfinished: set[tuple[int, int]] = set()
        self._sieve, self._repeats = Sieve(rules.unwanted), Repeats(ranks, rules.folds_every_line)
        self._stdout, self._log = bytearray(), bytearray()
        self._has_output = self._saw_progress = False
        self._last_sent = -math.inf
        self._running = ranks
        self._exits: dict[tuple[int, str], Exited] = {}
        self.exits_due = math.inf
        self._has_told_a_cause = False

    @property
    def size(self) -> int:
        """What the output that is waiting will take of the window."""
        return len(self._stdout) + len(self._log) + self._repeats.size

    @property
    def next_due(self) -> float:
        times = [self.exits_due, *(self._streams[key].deadline for key in self._unfinished)]
        if self._has_output:
            times.append(self._last_sent + self._rules.interval)
        return min(times)

    def write(self, rank: int, sink: int, data: bytes, now: float) -> None:
        stream = self._streams[rank, sink]
        self._add(rank, sink, stream.add(data, now))
        if stream.pending:
            self._unfinished.add((rank, sink))
        else:
            self._unfinished.discard((rank, sink))

    def end(self, rank: int, status: int, now: float) -> None:
        self._release(rank, STDOUT)
        self._release(rank, STDERR)
        error = self._streams[rank, STDERR].last_error() if status else ""
        kind = (status, reasons.without_numbers(error))
        if alike := self._exits.get(kind):
            self._exits[kind] = alike._replace(local_ranks=[*alike.local_ranks, rank])
        else:
            hidden = self._sieve.take_hidden(rank) if status else b""
            self._exits[kind] = Exited([rank], status, error, kind[1], hidden)
        self._running -= 1
        self.exits_due = min(self.exits_due, now + _EXITS_SECONDS)
        if not self._running or (status and not self._has_told_a_cause):
            self.exits_due = now
        if status and not reasons.is_an_effect(error):
            self._has_told_a_cause = True

    def due(self, now: float, room: float = math.inf) -> list[Message]:
        """Output waits for more of its kind, unless it fills the `room` left in the window."""
        for rank, sink in sorted(self._unfinished):
            if self._streams[rank, sink].deadline <= now:
                self._release(rank, sink)
        exits: list[Message] = []
        if self.exits_due <= now:
            exits, self._exits, self.exits_due = list(self._exits.values()), {}, math.inf
        # Ranks that end together are likely to have the same last words.
        is_large = self.size >= min(room, self._rules.portion) and self.exits_due == math.inf
        is_time = now >= self._last_sent + self._rules.interval
        if self._has_output and (exits or is_large or is_time):
            self._last_sent = now
            return [self._take_output(), *exits]
        return exits

    def _release(self, rank: int, sink: int) -> None:
        self._unfinished.discard((rank, sink))
        self._add(rank, sink, self._streams[rank, sink].release())

    def _add(self, rank: int, sink: int, text: bytes) -> None:
        if not text:
            return
        rules, self._has_output = self._rules, True
        if rules.is_logged:
            self._log += labelled(f"rank {self._first_rank + rank} {self._host}", text)
        for piece, is_traceback in split_tracebacks(text) if sink == STDERR else [(text, False)]:
            if rules.looks_for_progress and not self._saw_progress and not is_traceback:
                self._saw_progress = bool(re.search(_STEP, piece))
            if rules.launcher_shows_it:
                self._print_here(sink, piece)
            elif is_traceback:
                self._sieve.take_hidden(rank)  # They are not its last words any more.
                self._repeats.add_traceback(rank, piece)
            elif sink == STDERR:
                self._repeats.add_text(rank, self._sieve.sift(rank, piece, is_stderr=True))
            else:
                self._stdout += self._sieve.sift(rank, piece, is_stderr=False)

    def _take_output(self) -> Output:
        # Last words go whatever room is left, and those of all nodes must fit in the CLI's memory.
        compresses = len(self._log) > self._rules.window
        if compresses:
            self._log = bytearray(zlib.compress(self._log, level=1))
        size, stdout, log = self.size, bytes(self._stdout), bytes(self._log)
        self._stdout, self._log, self._has_output = bytearray(), bytearray(), False
        return Output(stdout, self._repeats.take(), log, size, self._saw_progress, compresses)
