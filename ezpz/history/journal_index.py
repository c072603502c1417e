"""Summarises each block of a metrics file, so that a resume need not read all of it.

The index is a cache in a hidden file beside the journal, with a line for each whole block. A line
has its own checksum and that of its block's end, so one that no longer fits is made again.

Blocks are scanned ten times faster than JSON is parsed. Nearly every line has the layout of an
earlier one, so each layout becomes a regular expression that captures only the counters.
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

from ezpz.common import step_counters
from ezpz.common.step_counters import MonotonicStep
from ezpz.common.text import JSON_LIMIT, InputError, open_bytes, read_lines, too_large_error
from ezpz.history import journal_lines
from ezpz.history.journal_lines import JournalRecord, SeriesKey, StepPosition

BLOCK_BYTES = 4 << 20

_FORMAT = 1  # Seeds the checksums, so that an index of another format is ignored.
_TAIL_BYTES = 4096
_MOST_PATTERNS = 32
# Compiling a pattern costs as much as parsing 50 lines. One from an odd line is replaced later.
_LEARN_AFTER_LINES = (50, 500, 5000)
_COUNTER_PATTERNS = {int: r"(-?[0-9]{1,18})", float: r"(-?[0-9]{1,18}\.[0-9]+)"}
_NUMBER_PATTERNS = {int: "-?[0-9]+", float: "-?[0-9]+[.e][-+.e0-9]+"}
_VALUE_PATTERNS: dict[type, str] = {str: r'"(?:[^"\\]++|\\.)*+"', list: r"\[[^\[\]]*+\]"}


class _LineLayout:
    """What the lines of a metrics file have in common that differ only in their values."""

    def __init__(self, record: JournalRecord, counters: dict[str, str]) -> None:
        metrics = record["metrics"]
        self.run = str(record["run"]) if "run" in record else None
        self.is_rank_zero = record.get("rank", 0) == 0
        self.series = journal_lines.metric_series_keys(metrics)
        self.has_step = record.get("step") is not None
        self.counter_keys = [key for key in metrics if key in counters.values()]
        self.types = list(map(type, self.counters_of(record)))
        self.columns = {name: self.counter_keys.index(key) for name, key in counters.items()}
        """Where each counter is among those of a line. There are none with a `step`."""
        name = step_counters.preferred_step_counter(counters)
        self.axis_series = step_counters.step_series_key(name, metrics) if name else None
        self.parsed_lines = 0
        self.match: Callable[[bytes], re.Match[bytes] | None] = lambda _: None
        self.successor = self  # The layout that last came next, and is tried first.

    def counters_of(self, record: JournalRecord) -> Sequence[Any]:
        if self.has_step:
            return (record["step"],)
        return [record["metrics"][key] for key in self.counter_keys]

    def pattern(self, record: JournalRecord) -> bytes:
        """Return a regular expression for lines like this record's, as ezpz writes them."""
        metrics = []
        for number, (key, value) in enumerate(record["metrics"].items(), start=1):
            if key in self.counter_keys:
                shape = _COUNTER_PATTERNS[type(value)]
            elif not self.has_step and key.rpartition("/")[2] in step_counters.COUNTER_NAMES:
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


class _ScannedLines(NamedTuple):
    """The lines of one layout."""

    layout: _LineLayout
    lines: list[int]  # Their numbers among the lines that were scanned.
    counters: list[list[float]]  # A column of values for each counter.

    def column(self, name: str) -> list[float] | None:
        place = self.layout.columns.get(name)
        return None if place is None else self.counters[place]

    def positions(self) -> Iterable[StepPosition]:
        """Yield each line's `training_step_of_record`, or nothing if these lines have none."""
        by_name = map(self.column, step_counters.COUNTER_NAMES)
        return zip(*filter(None, self.counters if self.layout.has_step else by_name), strict=True)


class _Scanner:
    def __init__(self, name: object) -> None:
        self._name = name  # The file's, for messages.
        self._layouts: dict[tuple[Any, ...], _LineLayout] = {}
        self._with_patterns = collections.deque[_LineLayout](maxlen=_MOST_PATTERNS)

    def scan(self, lines: Iterable[bytes]) -> tuple[list[_ScannedLines], list[int]]:
        """Return the records grouped by layout, and the numbers of the damaged lines."""
        found: dict[_LineLayout, tuple[list[int], list[Any]]] = {}
        damaged: list[int] = []
        last = _LineLayout({"metrics": {}}, {})
        for place, line in enumerate(lines):
            layout = last.successor
            if match := layout.match(line):
                counters: Sequence[Any] = match.groups()
            elif identified := self._identify(line):
                layout, counters = identified
                last.successor = layout
            else:
                damaged.append(place)
                journal_lines.reject_too_many_corrupt_lines(len(damaged), self._name)
                continue
            if layout not in found:
                found[layout] = [], []
            places, values = found[layout]
            last = layout
            places.append(place)
            values += counters
        rows = []
        for layout, (places, values) in found.items():
            width = len(layout.types)
            columns = [list(map(kind, values[n::width])) for n, kind in enumerate(layout.types)]
            rows.append(_ScannedLines(layout, places, columns))
        return rows, damaged

    def _identify(self, line: bytes) -> tuple[_LineLayout, Sequence[Any]] | None:
        for layout in self._with_patterns:
            if match := layout.match(line):
                return layout, match.groups()
        record = journal_lines.decode_metrics_line(line, self._name)
        if not record:
            return None
        metrics, step = record["metrics"], record.get("step")
        counters = step_counters.step_counter_keys(metrics) if step is None else {}
        types = (type(step), *((key, type(metrics[key])) for key in counters.values()))
        signature = (repr(record.get("run")), record.get("rank", 0) == 0, tuple(metrics), types)
        if signature not in self._layouts:
            self._layouts[signature] = _LineLayout(record, counters)
        layout = self._layouts[signature]
        layout.parsed_lines += 1
        if layout.parsed_lines in _LEARN_AFTER_LINES:
            match_line = re.compile(layout.pattern(record)).fullmatch
            if match_line(line):  # Another program may have written the file, in its own style.
                layout.match = match_line
                self._with_patterns.appendleft(layout)
        return layout, layout.counters_of(record)


class StepRange(NamedTuple):
    """The lowest and highest step of one metric in part of a metrics file, and its row count."""

    first: StepPosition
    last: StepPosition
    rows: int

    def join(self, other: "StepRange | None") -> "StepRange":
        """Return the range of training steps that covers this one and `other`."""
        if other is None:
            return self
        first, last = min(self.first, other.first), max(self.last, other.last)
        return StepRange(first, last, self.rows + other.rows)


class JsonlBlock(NamedTuple):
    """The run ids and each metric's step range between two byte offsets of a metrics file."""

    start: int
    end: int
    tail_crc: int  # Lines have their times, so the last bytes are enough to identify a block.
    is_damaged: bool
    runs: list[str]
    ranges: dict[SeriesKey, StepRange | None]
    axis: list[list[Any]]  # The state of the trackers' x axis at the block's end.

    def step_ranges(self, keys: Iterable[SeriesKey]) -> list[StepRange]:
        """Return the first and last step of each named metric in this part of a metrics file."""
        return list(filter(None, map(self.ranges.get, keys)))

    def lines(self, journal: IO[bytes]) -> list[bytes]:
        """Read this block's byte range from the open JSONL metrics file, and return its lines."""
        journal.seek(self.start)
        return io.BytesIO(journal.read(self.end - self.start)).readlines()


def index_metrics_file(path: Path, size: int | None = None) -> list[JsonlBlock]:
    """Summarise a metrics file, or its first `size` bytes, in blocks, and cache that on disk."""
    with open_bytes(path) as journal:
        size = path.stat().st_size if size is None else size
        stored = list(_read_stored(path))
        while stored and (stored[-1][0].end > size or not _fits(stored[-1][0], journal)):
            stored.pop()
        blocks, scanner = [block for block, _ in stored], _Scanner(path)
        start = journal.seek(blocks[-1].end if blocks else 0)
        axis = MonotonicStep(blocks[-1].axis if blocks else ())
        new: list[JsonlBlock] = []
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
        with contextlib.suppress(OSError), _index_path(path).open("ab") as cache:
            cache.truncate(stored[-1][1] if stored else 0)
            cache.writelines(map(_encode, new))
    return blocks


def run_ids_in_metrics_blocks(blocks: Iterable[JsonlBlock]) -> set[str]:
    """Return the ids of the training runs that wrote these blocks of a metrics file."""
    return {run for block in blocks for run in block.runs}


def step_ranges_by_metric(blocks: Iterable[JsonlBlock]) -> dict[SeriesKey, StepRange]:
    """Return the range of steps that each metric has in these blocks of a metrics file."""
    ranges: dict[SeriesKey, StepRange] = {}
    for block in blocks:
        ranges |= {key: own.join(ranges.get(key)) for key, own in block.ranges.items() if own}
    return ranges


def metric_byte_ranges_from_step(
    path: Path, size: int, keys: set[SeriesKey], start: StepPosition
) -> list[range]:
    """Return a metrics file's byte ranges that are corrupt or log `keys` from step `start` on."""
    parts: list[range] = []
    scanner = _Scanner(path)
    with path.open("rb") as file:
        for block in index_metrics_file(path, size):
            if not block.is_damaged and all(own.last < start for own in block.step_ranges(keys)):
                continue
            lines = block.lines(file)
            found, leaving = scanner.scan(lines)
            for rows in found:
                if not keys.isdisjoint(rows.layout.series):
                    places = zip(rows.lines, rows.positions(), strict=False)
                    leaving += (line for line, position in places if position >= start)
            offsets = list(itertools.accumulate(map(len, lines), initial=block.start))
            for line in sorted(leaving):
                is_next = parts and parts[-1].stop == offsets[line]
                first = parts.pop().start if is_next else offsets[line]
                parts.append(range(first, offsets[line + 1]))
    return parts


def copy_metrics_index(source: Path, target: Path) -> None:
    """Copy the cached index of the metrics file `source` for use with its copy, `target`."""
    with contextlib.suppress(OSError):
        shutil.copyfile(_index_path(source), _index_path(target))


def remove_metrics_index(path: Path) -> None:
    """Delete a metrics file's index, if it has one."""
    with contextlib.suppress(OSError):
        _index_path(path).unlink()


def _index_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.index")


def _summarize(data: bytes, start: int, scanner: _Scanner, axis: MonotonicStep) -> JsonlBlock:
    found, damaged = scanner.scan(io.BytesIO(data))
    own = [rows for rows in found if rows.layout.is_rank_zero]
    ranges: dict[SeriesKey, StepRange | None] = {}
    for rows in own:
        steps = _range_of(rows)
        for key in rows.layout.series:
            ranges[key] = steps.join(ranges.get(key)) if steps else ranges.get(key)
    _advance_axis(axis, own)
    runs = sorted({rows.layout.run for rows in own if rows.layout.run is not None})
    tail_crc = zlib.crc32(data[-_TAIL_BYTES:])
    return JsonlBlock(start, start + len(data), tail_crc, bool(damaged), runs, ranges, axis.state())


def _range_of(rows: _ScannedLines) -> StepRange | None:
    if len(rows.counters) == 1:  # As is usual. Numbers compare faster than tuples.
        return StepRange((min(rows.counters[0]),), (max(rows.counters[0]),), len(rows.lines))
    positions = list(rows.positions())
    return StepRange(min(positions), max(positions), len(positions)) if positions else None


def _advance_axis(axis: MonotonicStep, found: Iterable[_ScannedLines]) -> None:
    by_series: dict[tuple[str, str], list[Any]] = collections.defaultdict(list)
    for rows in found:
        if series := rows.layout.axis_series:
            epochs = rows.column("epoch") or itertools.repeat(None)
            by_series[series] += zip(rows.lines, rows.column(series[0]) or (), epochs, strict=False)
    for series, points in by_series.items():
        axis.advance(series, ((counter, epoch) for _, counter, epoch in sorted(points)))


def _fits(block: JsonlBlock, journal: IO[bytes]) -> bool:
    start = journal.seek(max(block.start, block.end - _TAIL_BYTES))
    return zlib.crc32(journal.read(block.end - start)) == block.tail_crc


def _encode(block: JsonlBlock) -> bytes:
    text = json.dumps([*block[:5], list(block.ranges.items()), block.axis]).encode() + b"\n"
    return b"%08x %b" % (zlib.crc32(text, _FORMAT), text)


def _decode(text: bytes) -> JsonlBlock:
    start, end, tail_crc, is_damaged, runs, pairs, axis = json.loads(text)
    ranges = {
        (group, key): steps and StepRange(tuple(steps[0]), tuple(steps[1]), steps[2])
        for (group, key), steps in pairs
    }
    return JsonlBlock(start, end, tail_crc, is_damaged, runs, ranges, axis)


def _read_stored(path: Path) -> Iterator[tuple[JsonlBlock, int]]:
    """Yield each cached block that is intact and follows the last, with where its line ends."""
    end = 0
    with contextlib.suppress(OSError, InputError), open_bytes(_index_path(path)) as cache:
        for line in read_lines(cache, path):
            checksum, _, text = line.partition(b" ")
            if checksum != b"%08x" % zlib.crc32(text, _FORMAT):
                return
            block = _decode(text)
            if block.start != end:
                return
            end = block.end
            yield block, cache.tell()
