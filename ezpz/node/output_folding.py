"""Turns what a node's ranks write, and how they end, into few messages. A pure state machine."""

import collections
import itertools
import math
import re
import zlib
from collections.abc import Callable, Sequence

from ezpz.control.messages import Message, RankOutput, RanksExited, RelayOutput, StderrPiece
from ezpz.node import rank_errors
from ezpz.node.rank_errors import TAIL_BYTES, find_last_error, mask_numbers

# MERGED ezpz.node.streams
# Cuts a rank's output into whole lines, and keeps a traceback in one piece.

RANK_LABEL = re.compile(rb"^\[rank\d+\]: ?", re.MULTILINE)
"""What torch puts before each line of a rank's traceback."""
PATIENCE_SECONDS = 0.25
"""How long an unfinished line, such as a prompt or a progress bar, waits for its end."""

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


def split_tracebacks(text: bytes) -> list[tuple[bytes, bool]]:
    """Return the pieces of `text`, each with whether it is a traceback."""
    pieces = re.split(_TRACEBACK, text) if _MARK in text else [text]
    return [(piece, number % 2 == 1) for number, piece in enumerate(pieces) if piece]


class Stream:
    __slots__ = ("_is_stderr", "_tail", "deadline", "pending")

    def __init__(self, is_stderr: bool) -> None:
        self._is_stderr = is_stderr
        self.pending = self._tail = b""
        self.deadline = 0.0
        """When what is pending must go as it is."""

    def add(self, data: bytes, now: float) -> bytes:
        """Return what can go: whole lines, but no traceback that may go on."""
        if not self.pending or b"\n" in data or len(data) >= _BULK_BYTES:
            self.deadline = now + PATIENCE_SECONDS
        text = self.pending + data
        end = len(text) if len(text) > _MAX_HELD else self._settled(text)
        self.pending = text[end:]
        return self._passed(text[:end])

    def release(self) -> bytes:
        text, self.pending = self.pending, b""
        return self._passed(text)

    def last_error(self) -> str:
        return find_last_error(
            RANK_LABEL.sub(b"", self._tail[-TAIL_BYTES:]).decode(errors="replace")
        )

    def _passed(self, text: bytes) -> bytes:
        if self._is_stderr and text:
            kept = max(0, TAIL_BYTES - len(text))
            self._tail = self._tail[-kept:] + text if kept else text
        return text

    def _settled(self, text: bytes) -> int:
        end = text.rfind(b"\n") + 1
        if self._is_stderr and _MARK in text:
            tracebacks = list(re.finditer(_TRACEBACK, text[:end]))
            if tracebacks and re.fullmatch(_MAY_CONTINUE, text[tracebacks[-1].end() : end]):
                return tracebacks[-1].start()
        return end


def split_lines(text: bytes) -> list[bytes]:
    """Each with its newline, if it has one. A carriage return ends no line."""
    return re.findall(rb"[^\n]*\n|[^\n]+", text)


def label_lines(who: str, text: bytes) -> bytes:
    """Return `text` as a log has it."""
    label = f"[{who}] ".encode(errors="replace")
    return label + text.removesuffix(b"\n").replace(b"\n", b"\n" + label) + b"\n"


# MERGED ezpz.node.sieve
# Leaves out unwanted lines, but keeps the last ones, which may be why their writer failed.

_LAST_WORDS = 10


class LineFilter:
    def __init__(self, unwanted: Sequence[bytes]) -> None:
        self._unwanted = [re.compile(pattern) for pattern in unwanted]
        self._hidden: dict[int, collections.deque[bytes]] = {}

    def filter_lines(self, writer: int, text: bytes, is_stderr: bool) -> bytes:
        if not self._unwanted:
            return text
        shown = []
        for line in split_lines(text):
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


# MERGED ezpz.node.repeats
# Folds what a node's ranks write alike to stderr into pieces that each name their ranks.

_ERROR_WORDS = (b"error", b"exception", b"warn", b"fatal", b"fail", b"abort")
_TORCH_LEVEL = re.compile(rb"\[[WE]\d{4} ")
# From its first colon, which the search can skip to.
_CLOCK = re.compile(rb":\d\d:\d\d(?:[.,]\d+)?")
_MAX_REMEMBERED = 4000
_PIECE_BYTES = 32


def _has_error(text: bytes) -> bool:
    return any(map(text.lower().__contains__, _ERROR_WORDS)) or bool(_TORCH_LEVEL.search(text))


def _key(text: bytes) -> bytes:
    return _CLOCK.sub(b"", RANK_LABEL.sub(b"", text) if b"[rank" in text else text)


def _traceback_key(text: bytes) -> bytes:
    """Ranks with one error differ in its numbers, but not in those of its frames."""
    lines = _key(text).decode("latin-1").split("\n")
    masked = (line if line.startswith("  ") else mask_numbers(line) for line in lines)
    return "\n".join(masked).encode("latin-1")


class _Memory:
    """How often one rank has written each key, by its hash."""

    def __init__(self) -> None:
        self._copies: dict[int, int] = {}
        self._unsorted: list[set[int]] = []
        """First copies, which are entered only once something is looked up."""

    def clear(self) -> None:
        self._copies, self._unsorted = {}, []

    def add_new(self, keys: set[int]) -> None:
        self._unsorted.append(keys)

    def lacks(self, keys: set[int]) -> bool:
        self._sort()
        return self._copies.keys().isdisjoint(keys)

    def count(self, key: int) -> int:
        """Return which copy this is."""
        self._sort()
        copy = self._copies[key] = self._copies.get(key, 0) + 1
        return copy

    def _sort(self) -> None:
        while self._unsorted:
            self._copies.update(dict.fromkeys(self._unsorted.pop(), 1))


class Repeats:
    """A rank's second copy of a text folds only with the other ranks' second copies."""

    def __init__(self, ranks: int, folds_every_line: bool) -> None:
        self._folds_every_line = folds_every_line
        self._memories = [_Memory() for _ in range(ranks)]
        self._recent: set[int] = set()
        """The hashes of all the keys in those memories."""
        self._pieces: list[StderrPiece] = []
        self._places: dict[tuple[bytes, int], int] = {}
        """Of the pieces, by key and copy."""
        self._last_places: dict[int, int] = {}
        """Of each rank's pieces."""
        self.size = 0

    def take(self) -> list[StderrPiece]:
        pieces, self._pieces = self._pieces, []
        self._places, self._last_places, self.size = {}, {}, 0
        return pieces

    def add_traceback(self, rank: int, text: bytes) -> None:
        key = _traceback_key(text)
        self._make_room()
        self._recent.add(hash(key))
        self._add(rank, text, key, is_traceback=True, copy=self._memories[rank].count(hash(key)))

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
        key, memory = _key(text), self._memories[rank]
        keys = key[:-1].split(b"\n")
        hashes = set(map(hash, keys))
        self._make_room()
        known = len(self._recent)
        self._recent |= hashes
        are_new_here = len(self._recent) == known + len(keys)
        is_a_twin = (key, 1) in self._places and len(hashes) == len(keys) and memory.lacks(hashes)
        # The usual cases take no step for each line.
        if are_new_here or is_a_twin:
            memory.add_new(hashes)
            self._add(rank, text, key, is_traceback=False, copy=1)
        else:
            for line, own in zip(split_lines(text), keys, strict=True):
                copy = memory.count(hash(own))
                self._add(rank, line, own + b"\n", is_traceback=False, copy=copy)

    def _make_room(self) -> None:
        if len(self._recent) > _MAX_REMEMBERED:
            self._recent.clear()
            for memory in self._memories:
                memory.clear()

    def _add(self, rank: int, text: bytes, key: bytes, is_traceback: bool, copy: int) -> None:
        place, bit = self._places.get((key, copy)), 1 << rank
        last_place = self._last_places.get(rank, 0)
        # A later copy must not pass the rank's first, which would then look like a new start.
        if place is None or self._pieces[place][3] & bit or (copy > 1 and place < last_place):
            place = self._places[key, copy] = len(self._pieces)
            self._pieces.append((text, key, is_traceback, bit, copy))
            self.size += len(text) + _PIECE_BYTES
        else:
            first_text, _, _, ranks, _ = self._pieces[place]
            self._pieces[place] = (first_text, key, is_traceback, ranks | bit, copy)
        self._last_places[rank] = max(place, last_place)


# MERGED ezpz.node.folding
# Turns what a node's ranks write, and how they end, into few messages. A pure state machine.

STDOUT, STDERR = 1, 2

# How long an exit waits for those of the node's other ranks, unless it is news.
_EXITS_SECONDS = 0.25
_STEP = rb"""(?i)\b((global|train)_)?(step|iter|iteration|epoch)['"]?[ \t]*[=: ][ \t\[]*\d"""


class OutputBatcher:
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
        self._sieve, self._repeats = (
            LineFilter(rules.unwanted),
            Repeats(ranks, rules.folds_every_line),
        )
        self._stdout, self._log = bytearray(), bytearray()
        self._has_output = self._saw_progress = False
        self._last_sent = -math.inf
        self._running = ranks
        self._exits: dict[tuple[int, str], RanksExited] = {}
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
        kind = (status, rank_errors.mask_numbers(error))
        if alike := self._exits.get(kind):
            self._exits[kind] = alike._replace(local_ranks=[*alike.local_ranks, rank])
        else:
            hidden = self._sieve.take_hidden(rank) if status else b""
            self._exits[kind] = RanksExited([rank], status, error, kind[1], hidden)
        self._running -= 1
        self.exits_due = min(self.exits_due, now + _EXITS_SECONDS)
        if not self._running or (status and not self._has_told_a_cause):
            self.exits_due = now
        if status and not rank_errors.is_lost_peer_error(error):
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
            self._log += label_lines(f"rank {self._first_rank + rank} {self._host}", text)
        for piece, is_traceback in split_tracebacks(text) if sink == STDERR else [(text, False)]:
            if rules.looks_for_progress and not self._saw_progress and not is_traceback:
                self._saw_progress = bool(re.search(_STEP, piece))
            if rules.uses_launcher_stdio:
                self._print_here(sink, piece)
            elif is_traceback:
                self._sieve.take_hidden(rank)  # They are not its last words any more.
                self._repeats.add_traceback(rank, piece)
            elif sink == STDERR:
                self._repeats.add_text(rank, self._sieve.filter_lines(rank, piece, is_stderr=True))
            else:
                self._stdout += self._sieve.filter_lines(rank, piece, is_stderr=False)

    def _take_output(self) -> RankOutput:
        # Last words go whatever room is left, and those of all nodes must fit in the CLI's memory.
        compresses = len(self._log) > self._rules.window
        if compresses:
            self._log = bytearray(zlib.compress(self._log, level=1))
        size, stdout, log = self.size, bytes(self._stdout), bytes(self._log)
        self._stdout, self._log, self._has_output = bytearray(), bytearray(), False
        return RankOutput(stdout, self._repeats.take(), log, size, self._saw_progress, compresses)
