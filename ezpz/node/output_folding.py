"""Turns what a node's ranks print, and how they exit, into few messages. It does no I/O.

Output is cut into whole lines and tracebacks, and filtered. Text that several ranks print alike on
stderr is folded: it is sent once, with the ranks that printed it.
"""

import collections
import itertools
import math
import re
import zlib
from collections.abc import Callable, Sequence

from ezpz.control.messages import Message, RankOutput, RanksExited, RelayOutput, StderrPiece
from ezpz.node.rank_errors import TAIL_BYTES, find_last_error, is_lost_peer_error, zero_out_numbers

STDOUT, STDERR = 1, 2
RANK_LABEL = re.compile(rb"^\[rank\d+\]: ?", re.MULTILINE)
"""What torch puts before each line of a rank's traceback."""

# An unfinished line, such as a prompt or a progress bar, waits this long for its end.
_PATIENCE_SECONDS = 0.25
_MAX_HELD = 1 << 20
_BULK_BYTES = 4096
_MARK = b"Traceback (most recent call last):"
_HEAD = r"(?:\[rank\d+\]: )?Traceback \(most recent call last\):\n"
_FRAMES = r"(?:(?:\[rank\d+\]: )?  .*\n)*+"
_CHAIN = r"\n(?:During handling of the above|The above exception was).*\n\n"
# The frames and the exception, then whatever torch marked as the same rank's; and so on for causes.
_ONE = rf"{_HEAD}{_FRAMES}(?:.*\n)?(?:\[rank\d+\]:(?: .*)?\n)*+"
# Left to `re` to compile when they are first needed, which in most jobs is never.
_TRACEBACK = rf"(?m)^({_ONE}(?:{_CHAIN}{_ONE})*+)".encode()
_MAY_CONTINUE = rb"\n?|\n(?:During handling|The above exception).*\n\n?"
_ERROR_WORDS = (b"error", b"exception", b"warn", b"fatal", b"fail", b"abort")
_TORCH_LEVEL = re.compile(rb"\[[WE]\d{4} ")
# A time of day, from its first colon, which the search can skip to.
_CLOCK = re.compile(rb":\d\d:\d\d(?:[.,]\d+)?")
_MAX_REMEMBERED = 4000
_PIECE_BYTES = 32
# An exit waits this long for those of the node's other ranks, unless it is the first failure.
_EXITS_SECONDS = 0.25
_STEP = rb"""(?i)\b((global|train)_)?(step|iter|iteration|epoch)['"]?[ \t]*[=: ][ \t\[]*\d"""


def split_tracebacks(text: bytes) -> list[tuple[bytes, bool]]:
    """Split output into pieces, each with whether it is a Python traceback."""
    pieces = re.split(_TRACEBACK, text) if _MARK in text else [text]
    return [(piece, number % 2 == 1) for number, piece in enumerate(pieces) if piece]


class _LineBuffer:
    """Holds back the unfinished end of one of a rank's streams, and keeps the tail of stderr."""

    __slots__ = ("_is_stderr", "_tail", "deadline", "pending")

    def __init__(self, is_stderr: bool) -> None:
        self._is_stderr = is_stderr
        self.pending = self._tail = b""
        self.deadline = 0.0
        """The time at which the pending text must go as it is."""

    def add(self, data: bytes, now: float) -> bytes:
        """Return the text that can go: whole lines, but no traceback that may continue."""
        if not self.pending or b"\n" in data or len(data) >= _BULK_BYTES:
            self.deadline = now + _PATIENCE_SECONDS
        text = self.pending + data
        end = len(text) if len(text) > _MAX_HELD else self._end_of_settled(text)
        self.pending = text[end:]
        return self._keep_tail(text[:end])

    def release(self) -> bytes:
        text, self.pending = self.pending, b""
        return self._keep_tail(text)

    def last_error(self) -> str:
        tail = RANK_LABEL.sub(b"", self._tail[-TAIL_BYTES:])
        return find_last_error(tail.decode(errors="replace"))

    def _keep_tail(self, text: bytes) -> bytes:
        if self._is_stderr and text:
            kept = max(0, TAIL_BYTES - len(text))
            self._tail = self._tail[-kept:] + text if kept else text
        return text

    def _end_of_settled(self, text: bytes) -> int:
        end = text.rfind(b"\n") + 1
        if self._is_stderr and _MARK in text:
            tracebacks = list(re.finditer(_TRACEBACK, text[:end]))
            if tracebacks and re.fullmatch(_MAY_CONTINUE, text[tracebacks[-1].end() : end]):
                return tracebacks[-1].start()
        return end


def split_lines(text: bytes) -> list[bytes]:
    """Split bytes into lines that keep their newlines. A carriage return ends no line."""
    return re.findall(rb"[^\n]*\n|[^\n]+", text)


def prefix_lines(who: str, text: bytes) -> bytes:
    """Put `[who] ` before each line of output, as the log files have it."""
    label = f"[{who}] ".encode(errors="replace")
    return label + text.removesuffix(b"\n").replace(b"\n", b"\n" + label) + b"\n"


class LineFilter:
    """Drops unwanted lines of output, but keeps the last ones, which may explain a failure."""

    def __init__(self, unwanted: Sequence[bytes]) -> None:
        self._unwanted = [re.compile(pattern) for pattern in unwanted]
        self._hidden: dict[int, collections.deque[bytes]] = {}

    def drop_matching(self, writer: int, text: bytes, is_stderr: bool) -> bytes:
        """Return the lines of `text` that match none of the unwanted patterns."""
        if not self._unwanted:
            return text
        shown = []
        for line in split_lines(text):
            if not any(pattern.search(line) for pattern in self._unwanted):
                shown.append(line)
                if is_stderr:
                    self._hidden.pop(writer, None)
            elif is_stderr:
                last = self._hidden.setdefault(writer, collections.deque(maxlen=10))
                last.append(line)
        return b"".join(shown)

    def pop_dropped_lines(self, writer: int) -> bytes:
        """Return and forget the lines that were filtered out at the end of one process's stderr."""
        return b"".join(self._hidden.pop(writer, ()))


def _has_error(text: bytes) -> bool:
    lower = text.lower()
    return any(word in lower for word in _ERROR_WORDS) or bool(_TORCH_LEVEL.search(text))


def _key(text: bytes) -> bytes:
    """Return the text as it is compared between ranks: without rank labels and times of day."""
    return _CLOCK.sub(b"", RANK_LABEL.sub(b"", text) if b"[rank" in text else text)


def _traceback_key(text: bytes) -> bytes:
    """Ranks with one error differ in its numbers, but not in those of its frames."""
    lines = _key(text).decode("latin-1").split("\n")
    masked = (line if line.startswith("  ") else zero_out_numbers(line) for line in lines)
    return "\n".join(masked).encode("latin-1")


class _CopyCounter:
    """Counts how often one rank has printed each text, by the hash of its key."""

    def __init__(self) -> None:
        self._copies: dict[int, int] = {}
        self.unmerged: list[set[int]] = []
        """First copies, which enter the counts only once something is looked up."""

    def lacks(self, keys: set[int]) -> bool:
        self._merge()
        return self._copies.keys().isdisjoint(keys)

    def count(self, key: int) -> int:
        """Count one more copy of a text, and return how many there have been."""
        self._merge()
        copy = self._copies[key] = self._copies.get(key, 0) + 1
        return copy

    def _merge(self) -> None:
        while self.unmerged:
            self._copies.update(dict.fromkeys(self.unmerged.pop(), 1))


class _RepeatFolder:
    """Merges what ranks print alike. A rank's second copy folds only with others' second copies."""

    def __init__(self, ranks: int, folds_every_line: bool) -> None:
        self._folds_every_line = folds_every_line
        self._counters = [_CopyCounter() for _ in range(ranks)]
        self._recent: set[int] = set()
        """The hashes of all the keys that the counters hold."""
        self._pieces: list[StderrPiece] = []
        self._indexes: dict[tuple[bytes, int], int] = {}
        """The index of each piece, by its key and copy."""
        self._last_indexes: dict[int, int] = {}
        """The index of each rank's last piece."""
        self.size = 0

    def take(self) -> list[StderrPiece]:
        pieces, self._pieces = self._pieces, []
        self._indexes, self._last_indexes, self.size = {}, {}, 0
        return pieces

    def add_traceback(self, rank: int, text: bytes) -> None:
        key = _traceback_key(text)
        self._make_room()
        self._recent.add(hash(key))
        self._add(rank, text, key, is_traceback=True, copy=self._counters[rank].count(hash(key)))

    def add_text(self, rank: int, text: bytes) -> None:
        end = text.rfind(b"\n") + 1
        whole, unfinished = text[:end], text[end:]
        if whole and self._folds_every_line:
            self._add_lines(rank, whole)
        elif whole and _has_error(whole):
            for is_error, lines in itertools.groupby(split_lines(whole), key=_has_error):
                add = self._add_lines if is_error else self._add_plain
                add(rank, b"".join(lines))
        else:
            unfinished = text
        if unfinished:
            self._add_plain(rank, unfinished)

    def _add_plain(self, rank: int, text: bytes) -> None:
        self._pieces.append((text, b"", False, 1 << rank, 0))
        self.size += len(text) + _PIECE_BYTES

    def _add_lines(self, rank: int, text: bytes) -> None:
        self._make_room()
        key, counter = _key(text), self._counters[rank]
        keys = key[:-1].split(b"\n")
        hashes = set(map(hash, keys))
        known = len(self._recent)
        self._recent |= hashes
        are_new_here = len(self._recent) == known + len(keys)
        repeats_a_piece = (
            (key, 1) in self._indexes and len(hashes) == len(keys) and counter.lacks(hashes)
        )
        # The two usual cases need no loop over the lines.
        if are_new_here or repeats_a_piece:
            counter.unmerged.append(hashes)
            self._add(rank, text, key, is_traceback=False, copy=1)
        else:
            for line, own in zip(split_lines(text), keys, strict=True):
                copy = counter.count(hash(own))
                self._add(rank, line, own + b"\n", is_traceback=False, copy=copy)

    def _make_room(self) -> None:
        if len(self._recent) > _MAX_REMEMBERED:
            self._recent.clear()
            self._counters = [_CopyCounter() for _ in self._counters]

    def _add(self, rank: int, text: bytes, key: bytes, is_traceback: bool, copy: int) -> None:
        index, bit = self._indexes.get((key, copy)), 1 << rank
        last_index = self._last_indexes.get(rank, 0)
        # A later copy must not pass the rank's first, which would then look like a new start.
        if index is None or self._pieces[index][3] & bit or (copy > 1 and index < last_index):
            index = self._indexes[key, copy] = len(self._pieces)
            self._pieces.append((text, key, is_traceback, bit, copy))
            self.size += len(text) + _PIECE_BYTES
        else:
            first_text, _, _, ranks, _ = self._pieces[index]
            self._pieces[index] = (first_text, key, is_traceback, ranks | bit, copy)
        self._last_indexes[rank] = max(index, last_index)


def output_batch_size(rules: RelayOutput) -> int:
    """Return how many bytes of the ranks' output make a batch that is sent without further wait."""
    return min(rules.window // 2, 1 << 17)


class OutputBatcher:
    """Collects the output and exits of a node's ranks, and batches them into messages for the CLI.

    Ranks are counted from 0 on the node. If the launcher is to show the output, it goes to
    `print_here` instead.
    """

    def __init__(
        self,
        rules: RelayOutput,
        host: str,
        first_rank: int,
        ranks: int,
        print_here: Callable[[int, bytes], None] = lambda *_: None,
    ) -> None:
        self._rules, self._host, self._first_rank = rules, host, first_rank
        self._print_here = print_here
        pipes = itertools.product(range(ranks), (STDOUT, STDERR))
        self._buffers = {(rank, stream): _LineBuffer(stream == STDERR) for rank, stream in pipes}
        self._unfinished: set[tuple[int, int]] = set()
        self._filter = LineFilter(rules.unwanted)
        self._repeats = _RepeatFolder(ranks, rules.folds_every_line)
        self._batch_size = output_batch_size(rules)
        self._stdout, self._log = bytearray(), bytearray()
        self._has_output = self._saw_progress = False
        self._last_sent = -math.inf
        self._running = ranks
        self._exits: dict[tuple[int, str], RanksExited] = {}
        self.exits_due = math.inf
        self._has_told_a_cause = False

    @property
    def size(self) -> int:
        """The bytes of output that are waiting to be sent."""
        return len(self._stdout) + len(self._log) + self._repeats.size

    @property
    def next_send_time(self) -> float:
        """The time at which the ranks' buffered output or exit statuses are next due to be sent."""
        times = [self.exits_due, *(self._buffers[key].deadline for key in self._unfinished)]
        if self._has_output:
            times.append(self._last_sent + self._rules.interval)
        return min(times)

    def write(self, rank: int, stream: int, data: bytes, now: float) -> None:
        """Take bytes that a rank has written to STDOUT or STDERR."""
        buffer = self._buffers[rank, stream]
        self._add(rank, stream, buffer.add(data, now))
        if buffer.pending:
            self._unfinished.add((rank, stream))
        else:
            self._unfinished.discard((rank, stream))

    def end_rank(self, rank: int, status: int, now: float, error: str = "") -> None:
        """Take a rank's exit status, and release its unfinished lines."""
        self._release(rank, STDOUT)
        self._release(rank, STDERR)
        error = (error or self._buffers[rank, STDERR].last_error()) if status else ""
        kind = (status, zero_out_numbers(error) if error else "")
        if alike := self._exits.get(kind):
            self._exits[kind] = alike._replace(local_ranks=[*alike.local_ranks, rank])
        else:
            hidden = self._filter.pop_dropped_lines(rank) if status else b""
            self._exits[kind] = RanksExited([rank], status, error, kind[1], hidden)
        self._running -= 1
        self.exits_due = min(self.exits_due, now + _EXITS_SECONDS)
        if not self._running or (status and not self._has_told_a_cause):
            self.exits_due = now
        if status and not is_lost_peer_error(error):
            self._has_told_a_cause = True

    def messages_due(self, now: float, room: float = math.inf) -> list[Message]:
        """Return the ranks' output and exits to send now. Small output waits, up to `room`."""
        for rank, stream in sorted(self._unfinished):
            if self._buffers[rank, stream].deadline <= now:
                self._release(rank, stream)
        exits: list[Message] = []
        if self.exits_due <= now:
            exits, self._exits, self.exits_due = list(self._exits.values()), {}, math.inf
        # Ranks that end together probably print the same last lines, so those wait to be folded.
        is_large = self.size >= min(room, self._batch_size) and self.exits_due == math.inf
        is_time = now >= self._last_sent + self._rules.interval
        if self._has_output and (exits or is_large or is_time):
            self._last_sent = now
            return [self._take_output(), *exits]
        return exits

    def _release(self, rank: int, stream: int) -> None:
        self._unfinished.discard((rank, stream))
        self._add(rank, stream, self._buffers[rank, stream].release())

    def _add(self, rank: int, stream: int, text: bytes) -> None:
        if not text:
            return
        rules, self._has_output = self._rules, True
        if rules.is_logged:
            self._log += prefix_lines(f"rank {self._first_rank + rank} {self._host}", text)
        for piece, is_traceback in split_tracebacks(text) if stream == STDERR else [(text, False)]:
            if rules.looks_for_progress and not self._saw_progress and not is_traceback:
                self._saw_progress = bool(re.search(_STEP, piece))
            if rules.uses_launcher_stdio:
                self._print_here(stream, piece)
            elif is_traceback:
                self._filter.pop_dropped_lines(rank)  # The hidden lines are no longer its last.
                self._repeats.add_traceback(rank, piece)
            elif stream == STDERR:
                self._repeats.add_text(
                    rank, self._filter.drop_matching(rank, piece, is_stderr=True)
                )
            else:
                self._stdout += self._filter.drop_matching(rank, piece, is_stderr=False)

    def _take_output(self) -> RankOutput:
        # A rank's last output ignores the window, and that of all nodes must fit in memory.
        compresses = len(self._log) > self._rules.window
        if compresses:
            self._log = bytearray(zlib.compress(self._log, level=1))
        size, stdout, log = self.size, bytes(self._stdout), bytes(self._log)
        self._stdout, self._log, self._has_output = bytearray(), bytearray(), False
        return RankOutput(stdout, self._repeats.take(), log, size, self._saw_progress, compresses)
