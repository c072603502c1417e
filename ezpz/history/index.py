"""The index of a journal: a summary of each block of lines, so that a resume reads only the last.

It is a cache in a hidden file beside the journal, with a line for each whole block. Each line has
its own checksum and that of its block's end, so what no longer fits the journal is made again.
"""

import collections
import contextlib
import io
import itertools
import json
import shutil
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from ezpz.common.text import JSON_LIMIT, InputError, open_bytes, read_lines, too_large_error
from ezpz.history.records import Position, Series
from ezpz.history.scanning import Rows, Scanner
from ezpz.utils.counters import StepAxis

BLOCK_BYTES = 4 << 20

_FORMAT = 1  # It seeds the checksums, so an index of another format is ignored.
_MARK_BYTES = 4096


class Span(NamedTuple):
    """The rows of one series that have a position."""

    least: Position
    most: Position
    rows: int

    def join(self, other: "Span | None") -> "Span":
        if other is None:
            return self
        return Span(
            min(self.least, other.least), max(self.most, other.most), self.rows + other.rows
        )


class Block(NamedTuple):
    start: int
    end: int
    mark: int
    """The checksum of its last bytes. Lines have their times, so those are enough."""
    is_damaged: bool
    runs: list[str]
    spans: dict[Series, Span | None]
    axis: list[list[Any]]
    """The state of the trackers' axis at its end."""

    def spans_of(self, keys: Iterable[Series]) -> list[Span]:
        return list(filter(None, map(self.spans.get, keys)))

    def lines(self, journal: IO[bytes]) -> list[bytes]:
        journal.seek(self.start)
        return io.BytesIO(journal.read(self.end - self.start)).readlines()


def read_index(path: Path, size: int | None = None) -> list[Block]:
    """Return the blocks of a journal, or of its first `size` bytes. This brings the cache along."""
    with open_bytes(path) as journal:
        size = path.stat().st_size if size is None else size
        stored = list(_read_stored(path))
        while stored and (stored[-1][0].end > size or not _fits(stored[-1][0], journal)):
            stored.pop()
        blocks, scanner = [block for block, _ in stored], Scanner(path)
        start = journal.seek(blocks[-1].end if blocks else 0)
        axis = StepAxis(blocks[-1].axis if blocks else ())
        new: list[Block] = []
        while data := journal.read(min(BLOCK_BYTES, size - start)):
            if not data.endswith(b"\n"):
                data += journal.readline(min(JSON_LIMIT + 1, size - start - len(data)))
                if len(data) - data.rfind(b"\n", 0, -1) - 1 > JSON_LIMIT:
                    raise too_large_error(f"a line of {path}", JSON_LIMIT)
            blocks.append(_summarize(data, start, scanner, axis))
            if len(data) >= BLOCK_BYTES and data.endswith(b"\n"):
                new.append(blocks[-1])
            start += len(data)
    if new:
        with contextlib.suppress(OSError), _cache_of(path).open("ab") as cache:
            cache.truncate(stored[-1][1] if stored else 0)
            cache.writelines(map(_encode, new))
    return blocks


def runs_in(blocks: Iterable[Block]) -> set[str]:
    return {run for block in blocks for run in block.runs}


def spans_in(blocks: Iterable[Block]) -> dict[Series, Span]:
    spans: dict[Series, Span] = {}
    for block in blocks:
        spans |= {key: span.join(spans.get(key)) for key, span in block.spans.items() if span}
    return spans


def copy_index(source: Path, target: Path) -> None:
    """Give the copy of a journal the index of the original."""
    with contextlib.suppress(OSError):
        shutil.copyfile(_cache_of(source), _cache_of(target))


def remove_index(path: Path) -> None:
    with contextlib.suppress(OSError):
        _cache_of(path).unlink()


def _cache_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.index")


def _summarize(data: bytes, start: int, scanner: Scanner, axis: StepAxis) -> Block:
    found, damaged = scanner.scan(io.BytesIO(data))
    own = [rows for rows in found if rows.layout.is_rank_zero]
    spans: dict[Series, Span | None] = {}
    for rows in own:
        span = _span_of(rows)
        for key in rows.layout.series:
            spans[key] = span.join(spans.get(key)) if span else spans.get(key)
    _follow(axis, own)
    runs = sorted({rows.layout.run for rows in own if rows.layout.run is not None})
    mark = zlib.crc32(data[-_MARK_BYTES:])
    return Block(start, start + len(data), mark, bool(damaged), runs, spans, axis.state())


def _span_of(rows: Rows) -> Span | None:
    if len(rows.counters) == 1:  # As is usual. Numbers compare faster than tuples.
        return Span((min(rows.counters[0]),), (max(rows.counters[0]),), len(rows.lines))
    positions = list(rows.positions())
    return Span(min(positions), max(positions), len(positions)) if positions else None


def _follow(axis: StepAxis, found: Iterable[Rows]) -> None:
    by_series: dict[tuple[str, str], list[Any]] = collections.defaultdict(list)
    for rows in found:
        if series := rows.layout.axis_series:
            epochs = rows.column("epoch") or itertools.repeat(None)
            by_series[series] += zip(rows.lines, rows.column(series[0]) or (), epochs, strict=False)
    for series, points in by_series.items():
        axis.advance(series, ((counter, epoch) for _, counter, epoch in sorted(points)))


def _fits(block: Block, journal: IO[bytes]) -> bool:
    start = journal.seek(max(block.start, block.end - _MARK_BYTES))
    return zlib.crc32(journal.read(block.end - start)) == block.mark


def _encode(block: Block) -> bytes:
    text = json.dumps([*block[:5], list(block.spans.items()), block.axis]).encode() + b"\n"
    return b"%08x %b" % (zlib.crc32(text, _FORMAT), text)


def _decode(text: bytes) -> Block:
    start, end, mark, is_damaged, runs, pairs, axis = json.loads(text)
    spans = {
        (group, key): span and Span(tuple(span[0]), tuple(span[1]), span[2])
        for (group, key), span in pairs
    }
    return Block(start, end, mark, is_damaged, runs, spans, axis)


def _read_stored(path: Path) -> Iterator[tuple[Block, int]]:
    """Yield each block that is sound and follows the last, with where its line ends."""
    end = 0
    with contextlib.suppress(OSError, InputError), open_bytes(_cache_of(path)) as cache:
        for line in read_lines(cache, path):
            checksum, _, text = line.partition(b" ")
            if checksum != b"%08x" % zlib.crc32(text, _FORMAT):
                return
            block = _decode(text)
            if block.start != end:
                return
            end = block.end
            yield block, cache.tell()
