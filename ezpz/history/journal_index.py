"""The index of a journal: a summary of each block of lines, so that a resume reads only the last.

It is a cache in a hidden file beside the journal, with a line for each whole block. Each line has
its own checksum and that of its block's end, so what no longer fits the journal is made again.
"""

import collections
import contextlib
import io
import itertools
import json
import math
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from ezpz.common.step_counters import (
    COUNTER_NAMES,
    STEP_NAMES_BY_PREFERENCE,
    StepAxis,
    counter_keys,
    step_series_key,
)
from ezpz.common.text import JSON_LIMIT, InputError, open_bytes, read_lines, too_large_error
from ezpz.history import journal_lines
from ezpz.history.journal_lines import JournalRecord, SeriesKey, StepPosition

# MERGED ezpz.history.scanning
# Finds the keys and counters of a journal's lines, ten times faster than parsing them.
#
# Nearly every line has the layout of an earlier one. So each layout becomes a regular expression that
# skips the values and captures the counters, and only a line that fits none is parsed as JSON.

_MOST_PATTERNS = 32
# Compiling a pattern costs as much as parsing 50 lines. One from an odd line is replaced later.
_LEARN_AFTER_LINES = (50, 500, 5000)
_COUNTER_PATTERNS = {int: r"(-?[0-9]{1,18})", float: r"(-?[0-9]{1,18}\.[0-9]+)"}
_NUMBER_PATTERNS = {int: "-?[0-9]+", float: "-?[0-9]+[.e][-+.e0-9]+"}
_VALUE_PATTERNS: dict[type, str] = {str: r'"(?:[^"\\]++|\\.)*+"', list: r"\[[^\[\]]*+\]"}


class LineLayout:
    """What lines have in common that differ only in their values."""

    def __init__(self, record: JournalRecord, counters: dict[str, str]) -> None:
        metrics = record["metrics"]
        self.run = str(record["run"]) if "run" in record else None
        self.is_rank_zero = record.get("rank", 0) == 0
        self.series = journal_lines.series_keys(metrics)
        self.has_step = record.get("step") is not None
        self.counter_keys = [key for key in metrics if key in counters.values()]
        self.types = list(map(type, self.counters_of(record)))
        self.columns = {name: self.counter_keys.index(key) for name, key in counters.items()}
        """Where each counter is among those of a line. There are none with a `step`."""
        name = next((name for name in STEP_NAMES_BY_PREFERENCE if name in counters), None)
        self.axis_series = step_series_key(name, metrics) if name else None
        self.parsed_lines = 0
        self.match: Callable[[bytes], re.Match[bytes] | None] = lambda _: None
        self.successor = self

    def counters_of(self, record: JournalRecord) -> Sequence[Any]:
        if self.has_step:
            return (record["step"],)
        return [record["metrics"][key] for key in self.counter_keys]

    def pattern(self, record: JournalRecord) -> bytes:
        """Return an expression for this record's line, as `records.encode` writes it."""
        metrics = []
        for number, (key, value) in enumerate(record["metrics"].items(), start=1):
            if key in self.counter_keys:
                shape = _COUNTER_PATTERNS[type(value)]
            elif not self.has_step and key.rpartition("/")[2] in COUNTER_NAMES:
                # Such as `time/step`. With another type, it might be the counter.
                is_finite = type(value) in _NUMBER_PATTERNS and abs(value) < math.inf
                shape = _NUMBER_PATTERNS[type(value)] if is_finite else _literal(value)
            else:
                number_shape = "[^}]*+" if number == len(record["metrics"]) else "[^,]*+"
                shape = _VALUE_PATTERNS.get(type(value), number_shape)
            metrics.append(f"{_literal(key)}: {shape}")
        varying = {
            "timestamp": "[^,]*+",
            "metrics": rf"\{{{', '.join(metrics)}\}}",
            "aggregated": r"\{[^}]*+\}",
        }
        if self.has_step:
            varying["step"] = _COUNTER_PATTERNS.get(self.types[0], "(?!)")
        fields = (f"{_literal(k)}: {varying.get(k) or _literal(v)}" for k, v in record.items())
        return rf"\{{{', '.join(fields)}\}}\s*".encode()


def _literal(value: Any) -> str:
    return re.escape(json.dumps(value))


class ScannedLines(NamedTuple):
    """The lines of one layout."""

    layout: LineLayout
    lines: list[int]
    """Their places among the lines that were scanned."""
    counters: list[list[float]]
    """A column for each."""

    def column(self, name: str) -> list[float] | None:
        place = self.layout.columns.get(name)
        return None if place is None else self.counters[place]

    def positions(self) -> Iterable[StepPosition]:
        """Yield what `records.position_of` gives for each line; nothing if that is None."""
        columns = self.counters if self.layout.has_step else map(self.column, COUNTER_NAMES)
        return zip(*filter(None, columns), strict=True)


class JournalScanner:
    def __init__(self, name: object) -> None:
        """`name` is the file's, for messages."""
        self._name = name
        self._layouts: dict[tuple[Any, ...], LineLayout] = {}
        self._with_patterns: collections.deque[LineLayout] = collections.deque(
            maxlen=_MOST_PATTERNS
        )

    def scan(self, lines: Iterable[bytes]) -> tuple[list[ScannedLines], list[int]]:
        """Return the lines that are records, and the places of the others."""
        found: dict[LineLayout, tuple[list[int], list[Any]]] = {}
        damaged: list[int] = []
        last = LineLayout({"metrics": {}}, {})
        for place, line in enumerate(lines):
            layout = last.successor
            if match := layout.match(line):
                counters: Sequence[Any] = match.groups()
            elif identified := self._identify(line):
                layout, counters = identified
                last.successor = layout
            else:
                damaged.append(place)
                journal_lines.check_damaged_line_count(len(damaged), self._name)
                continue
            if layout not in found:
                found[layout] = [], []
            places, values = found[last := layout]
            places.append(place)
            values += counters
        rows = []
        for layout, (places, values) in found.items():
            width = len(layout.types)
            columns = [list(map(kind, values[n::width])) for n, kind in enumerate(layout.types)]
            rows.append(ScannedLines(layout, places, columns))
        return rows, damaged

    def _identify(self, line: bytes) -> tuple[LineLayout, Sequence[Any]] | None:
        for layout in self._with_patterns:
            if match := layout.match(line):
                return layout, match.groups()
        if not (record := journal_lines.decode_line(line, self._name)):
            return None
        metrics, step = record["metrics"], record.get("step")
        counters = counter_keys(metrics) if step is None else {}
        types = (type(step), *((key, type(metrics[key])) for key in counters.values()))
        signature = (repr(record.get("run")), record.get("rank", 0) == 0, tuple(metrics), types)
        if signature not in self._layouts:
            self._layouts[signature] = LineLayout(record, counters)
        layout = self._layouts[signature]
        layout.parsed_lines += 1
        if layout.parsed_lines in _LEARN_AFTER_LINES:
            match_line = re.compile(layout.pattern(record)).fullmatch
            if match_line(line):  # Another program may have written the file, in its own style.
                layout.match = match_line
                self._with_patterns.appendleft(layout)
        return layout, layout.counters_of(record)


# MERGED ezpz.history.index
# The index of a journal: a summary of each block of lines, so that a resume reads only the last.
#
# It is a cache in a hidden file beside the journal, with a line for each whole block. Each line has
# its own checksum and that of its block's end, so what no longer fits the journal is made again.

BLOCK_BYTES = 4 << 20

_FORMAT = 1  # It seeds the checksums, so an index of another format is ignored.
_MARK_BYTES = 4096


class StepRange(NamedTuple):
    """The rows of one series that have a position."""

    least: StepPosition
    most: StepPosition
    rows: int

    def join(self, other: "StepRange | None") -> "StepRange":
        if other is None:
            return self
        return StepRange(
            min(self.least, other.least), max(self.most, other.most), self.rows + other.rows
        )


class IndexBlock(NamedTuple):
    start: int
    end: int
    mark: int
    """The checksum of its last bytes. Lines have their times, so those are enough."""
    is_damaged: bool
    runs: list[str]
    spans: dict[SeriesKey, StepRange | None]
    axis: list[list[Any]]
    """The state of the trackers' axis at its end."""

    def spans_of(self, keys: Iterable[SeriesKey]) -> list[StepRange]:
        return list(filter(None, map(self.spans.get, keys)))

    def lines(self, journal: IO[bytes]) -> list[bytes]:
        journal.seek(self.start)
        return io.BytesIO(journal.read(self.end - self.start)).readlines()


def read_index(path: Path, size: int | None = None) -> list[IndexBlock]:
    """Return the blocks of a journal, or of its first `size` bytes. This brings the cache along."""
    with open_bytes(path) as journal:
        size = path.stat().st_size if size is None else size
        stored = list(_read_stored(path))
        while stored and (stored[-1][0].end > size or not _fits(stored[-1][0], journal)):
            stored.pop()
        blocks, scanner = [block for block, _ in stored], JournalScanner(path)
        start = journal.seek(blocks[-1].end if blocks else 0)
        axis = StepAxis(blocks[-1].axis if blocks else ())
        new: list[IndexBlock] = []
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


def run_ids_in_blocks(blocks: Iterable[IndexBlock]) -> set[str]:
    return {run for block in blocks for run in block.runs}


def step_ranges_in_blocks(blocks: Iterable[IndexBlock]) -> dict[SeriesKey, StepRange]:
    spans: dict[SeriesKey, StepRange] = {}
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


def _summarize(data: bytes, start: int, scanner: JournalScanner, axis: StepAxis) -> IndexBlock:
    found, damaged = scanner.scan(io.BytesIO(data))
    own = [rows for rows in found if rows.layout.is_rank_zero]
    spans: dict[SeriesKey, StepRange | None] = {}
    for rows in own:
        span = _span_of(rows)
        for key in rows.layout.series:
            spans[key] = span.join(spans.get(key)) if span else spans.get(key)
    _follow(axis, own)
    runs = sorted({rows.layout.run for rows in own if rows.layout.run is not None})
    mark = zlib.crc32(data[-_MARK_BYTES:])
    return IndexBlock(start, start + len(data), mark, bool(damaged), runs, spans, axis.state())


def _span_of(rows: ScannedLines) -> StepRange | None:
    if len(rows.counters) == 1:  # As is usual. Numbers compare faster than tuples.
        return StepRange((min(rows.counters[0]),), (max(rows.counters[0]),), len(rows.lines))
    positions = list(rows.positions())
    return StepRange(min(positions), max(positions), len(positions)) if positions else None


def _follow(axis: StepAxis, found: Iterable[ScannedLines]) -> None:
    by_series: dict[tuple[str, str], list[Any]] = collections.defaultdict(list)
    for rows in found:
        if series := rows.layout.axis_series:
            epochs = rows.column("epoch") or itertools.repeat(None)
            by_series[series] += zip(rows.lines, rows.column(series[0]) or (), epochs, strict=False)
    for series, points in by_series.items():
        axis.advance(series, ((counter, epoch) for _, counter, epoch in sorted(points)))


def _fits(block: IndexBlock, journal: IO[bytes]) -> bool:
    start = journal.seek(max(block.start, block.end - _MARK_BYTES))
    return zlib.crc32(journal.read(block.end - start)) == block.mark


def _encode(block: IndexBlock) -> bytes:
    text = json.dumps([*block[:5], list(block.spans.items()), block.axis]).encode() + b"\n"
    return b"%08x %b" % (zlib.crc32(text, _FORMAT), text)


def _decode(text: bytes) -> IndexBlock:
    start, end, mark, is_damaged, runs, pairs, axis = json.loads(text)
    spans = {
        (group, key): span and StepRange(tuple(span[0]), tuple(span[1]), span[2])
        for (group, key), span in pairs
    }
    return IndexBlock(start, end, mark, is_damaged, runs, spans, axis)


def _read_stored(path: Path) -> Iterator[tuple[IndexBlock, int]]:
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
