"""Finds the keys and counters of a journal's lines, ten times faster than parsing them.

Nearly every line has the layout of an earlier one. So each layout becomes a regular expression that
skips the values and captures the counters, and only a line that fits none is parsed as JSON.
"""

import collections
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ezpz.history import records
from ezpz.history.records import Position, Record
from ezpz.utils.counters import COUNTERS, STEP_NAMES, axis_series, counter_keys

_MOST_PATTERNS = 32
# Compiling a pattern costs as much as parsing 50 lines. One from an odd line is replaced later.
_LEARN_AFTER_LINES = (50, 500, 5000)
_COUNTER_PATTERNS = {int: r"(-?[0-9]{1,18})", float: r"(-?[0-9]{1,18}\.[0-9]+)"}
_NUMBER_PATTERNS = {int: "-?[0-9]+", float: "-?[0-9]+[.e][-+.e0-9]+"}
_VALUE_PATTERNS: dict[type, str] = {str: r'"(?:[^"\\]++|\\.)*+"', list: r"\[[^\[\]]*+\]"}


class Layout:
    """What lines have in common that differ only in their values."""

    def __init__(self, record: Record, counters: dict[str, str]) -> None:
        metrics = record["metrics"]
        self.run = str(record["run"]) if "run" in record else None
        self.is_rank_zero = record.get("rank", 0) == 0
        self.series = records.series(metrics)
        self.has_step = record.get("step") is not None
        self.counter_keys = [key for key in metrics if key in counters.values()]
        self.types = list(map(type, self.counters_of(record)))
        self.columns = {name: self.counter_keys.index(key) for name, key in counters.items()}
        """Where each counter is among those of a line. There are none with a `step`."""
        name = next((name for name in STEP_NAMES if name in counters), None)
        self.axis_series = axis_series(name, metrics) if name else None
        self.parsed_lines = 0
        self.match: Callable[[bytes], re.Match[bytes] | None] = lambda _: None
        self.successor = self

    def counters_of(self, record: Record) -> Sequence[Any]:
        if self.has_step:
            return (record["step"],)
        return [record["metrics"][key] for key in self.counter_keys]

    def pattern(self, record: Record) -> bytes:
        """Return an expression for this record's line, as `records.encode` writes it."""
        metrics = []
        for number, (key, value) in enumerate(record["metrics"].items(), start=1):
            if key in self.counter_keys:
                shape = _COUNTER_PATTERNS[type(value)]
            elif not self.has_step and key.rpartition("/")[2] in COUNTERS:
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


class Rows(NamedTuple):
    """The lines of one layout."""

    layout: Layout
    lines: list[int]
    """Their places among the lines that were scanned."""
    counters: list[list[float]]
    """A column for each."""

    def column(self, name: str) -> list[float] | None:
        place = self.layout.columns.get(name)
        return None if place is None else self.counters[place]

    def positions(self) -> Iterable[Position]:
        """Yield what `records.position_of` gives for each line; nothing if that is None."""
        columns = self.counters if self.layout.has_step else map(self.column, COUNTERS)
        return zip(*filter(None, columns), strict=True)


class Scanner:
    def __init__(self, name: object) -> None:
        """`name` is the file's, for messages."""
        self._name = name
        self._layouts: dict[tuple[Any, ...], Layout] = {}
        self._with_patterns: collections.deque[Layout] = collections.deque(maxlen=_MOST_PATTERNS)

    def scan(self, lines: Iterable[bytes]) -> tuple[list[Rows], list[int]]:
        """Return the lines that are records, and the places of the others."""
        found: dict[Layout, tuple[list[int], list[Any]]] = {}
        damaged: list[int] = []
        last = Layout({"metrics": {}}, {})
        for place, line in enumerate(lines):
            layout = last.successor
            if match := layout.match(line):
                counters: Sequence[Any] = match.groups()
            elif identified := self._identify(line):
                layout, counters = identified
                last.successor = layout
            else:
                damaged.append(place)
                records.check_damage(len(damaged), self._name)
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
            rows.append(Rows(layout, places, columns))
        return rows, damaged

    def _identify(self, line: bytes) -> tuple[Layout, Sequence[Any]] | None:
        for layout in self._with_patterns:
            if match := layout.match(line):
                return layout, match.groups()
        if not (record := records.decode(line, self._name)):
            return None
        metrics, step = record["metrics"], record.get("step")
        counters = counter_keys(metrics) if step is None else {}
        types = (type(step), *((key, type(metrics[key])) for key in counters.values()))
        signature = (repr(record.get("run")), record.get("rank", 0) == 0, tuple(metrics), types)
        if signature not in self._layouts:
            self._layouts[signature] = Layout(record, counters)
        layout = self._layouts[signature]
        layout.parsed_lines += 1
        if layout.parsed_lines in _LEARN_AFTER_LINES:
            match_line = re.compile(layout.pattern(record)).fullmatch
            if match_line(line):  # Another program may have written the file, in its own style.
                layout.match = match_line
                self._with_patterns.appendleft(layout)
        return layout, layout.counters_of(record)
