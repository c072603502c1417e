"""Folds what a node's ranks write alike to stderr into pieces that each name their ranks."""

import itertools
import re

from ezpz.control.messages import Piece
from ezpz.node.reasons import without_numbers
from ezpz.node.streams import RANK_LABEL, lines_of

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
    masked = (line if line.startswith("  ") else without_numbers(line) for line in lines)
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
        self._pieces: list[Piece] = []
        self._places: dict[tuple[bytes, int], int] = {}
        """Of the pieces, by key and copy."""
        self._last_places: dict[int, int] = {}
        """Of each rank's pieces."""
        self.size = 0

    def take(self) -> list[Piece]:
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
            for is_error, lines in itertools.groupby(lines_of(whole), key=_has_error):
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
            for line, own in zip(lines_of(text), keys, strict=True):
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
