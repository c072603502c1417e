"""Keeps rows of metrics in memory, at 8 bytes a number.

Rows with the same keys and types share one flat array, so adding a row is one `extend`.
"""

import math
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ezpz.utils.conversion import to_metric_value

MetricsRow = dict[str, Any]

_SCALARS = frozenset({float, int, bool})
_LARGEST_EXACT_INT = 2**53
_BLOCK_ROWS = 10_000


@dataclass
class _RowLayout:
    """The values of all rows that have the same keys and types."""

    group: str
    has_step: bool
    numeric: dict[str, tuple[type, tuple[int, ...]]]
    other_keys: tuple[str, ...]
    keys: tuple[str, ...]
    numbers: "array[float]" = field(default_factory=lambda: array("d"))
    others: list[tuple[Any, ...]] = field(default_factory=list)


class MetricColumnChunk(NamedTuple):
    """Some of one metric's values, with the numbers of the rows that they are from."""

    rows: NDArray[np.intp]
    values: NDArray[Any]


Column = list[MetricColumnChunk]


def metric_group(keys: Iterable[str]) -> str:
    """Return the prefix of the first metric key with a slash: "train" for `train/loss`; or ""."""
    return next((key.partition("/")[0] for key in keys if "/" in key), "")


def strip_group_prefix(group: str | None, keys: Collection[str]) -> dict[str, str]:
    """Map each metric key to its name without the prefix `group/`, unless that is another key."""
    labels = {key: key.removeprefix(f"{group}/") if group else key for key in keys}
    return {key: key if label in keys else label for key, label in labels.items()}


def _numeric_type(value: Any) -> tuple[type, tuple[int, ...]] | None:
    if type(value) is np.ndarray:
        return {"b": bool, "f": float}.get(value.dtype.kind, int), value.shape
    is_exact = type(value) is not int or abs(value) <= _LARGEST_EXACT_INT
    return (type(value), ()) if type(value) in _SCALARS and is_exact else None


class MetricsTable:
    """The rows of metrics that a run has logged, in order. Rows may have different keys."""

    def __init__(self) -> None:
        self._layouts: list[_RowLayout] = []
        self._layout_numbers: dict[tuple[Any, ...], int] = {}
        self._row_layouts = array("B")

    def __len__(self) -> int:
        return len(self._row_layouts)

    def append(self, row: MetricsRow, step: int | None, group: str) -> None:
        """Add a row with the metrics that were logged at one step."""
        values = list(row.values())
        types = tuple(map(type, values))
        is_plain = _SCALARS.issuperset(types) and not any(
            abs(value) > _LARGEST_EXACT_INT for value in values if type(value) is int
        )
        kinds = types if is_plain else tuple(map(_numeric_type, values))
        signature = (tuple(row), kinds, step is None, group)
        if (number := self._layout_numbers.get(signature)) is None:
            numeric = {key: kind for key, value in row.items() if (kind := _numeric_type(value))}
            others = tuple(key for key in row if key not in numeric)
            layout = _RowLayout(group, step is not None, numeric, others, tuple(row))
            number = self._add_layout(signature, layout)
        layout = self._layouts[number]
        if step is not None:
            layout.numbers.append(step)
        if is_plain:
            layout.numbers.extend(values)
        else:
            for key in layout.numeric:
                layout.numbers.frombytes(np.asarray(row[key], np.float64).tobytes())
            if layout.other_keys:
                layout.others.append(tuple(row[key] for key in layout.other_keys))
        self._row_layouts.append(number)

    def extend(self, other: "MetricsTable") -> None:
        """Add all rows of another table."""
        numbers = []
        for signature, layout in zip(other._layout_numbers, other._layouts, strict=True):
            if signature not in self._layout_numbers:
                self._add_layout(signature, replace(layout, numbers=array("d"), others=[]))
            numbers.append(self._layout_numbers[signature])
            self._layouts[numbers[-1]].numbers.extend(layout.numbers)
            self._layouts[numbers[-1]].others.extend(layout.others)
        self._row_layouts.extend(numbers[number] for number in other._row_layouts)

    def _add_layout(self, signature: tuple[Any, ...], layout: _RowLayout) -> int:
        number = self._layout_numbers[signature] = len(self._layouts)
        self._layouts.append(layout)
        if number == 255:  # One byte per row no longer holds the layout's number.
            self._row_layouts = array("I", self._row_layouts)
        return number

    def groups(self) -> list[str]:
        """Return the groups of the rows, such as "train" and "eval", in order of appearance."""
        return list(dict.fromkeys(layout.group for layout in self._layouts))

    def as_columns(self, group: str | None = None) -> tuple[int, dict[str, Column], Column]:
        """Return the row count, each metric's values and the steps, of a `group` prefix or all."""
        order = np.array(self._row_layouts, np.intp)
        chosen = np.array([group in (None, layout.group) for layout in self._layouts], bool)
        order = order[chosen[order]]
        ends = np.cumsum(np.bincount(order, minlength=len(self._layouts)))
        rows_by_layout = np.split(np.argsort(order, kind="stable"), ends)
        columns: dict[str, Column] = {}
        steps: Column = []
        for layout, rows in zip(self._layouts, rows_by_layout, strict=False):
            if len(rows):
                values = dict(_unpack(layout, len(rows)))
                for key in layout.keys:
                    columns.setdefault(key, []).append(MetricColumnChunk(rows, values[key]))
                if layout.has_step:
                    steps.append(MetricColumnChunk(rows, values[None]))
        return len(order), columns, steps

    def values_by_metric(self, group: str | None = None) -> dict[str, list[Any]]:
        """Return each metric's values as a list, in order, skipping the rows that lack it."""
        result = {}
        for key, chunks in self.as_columns(group)[1].items():
            values = [value for chunk in chunks for value in chunk.values.tolist()]
            order = np.argsort(np.concatenate([chunk.rows for chunk in chunks]))
            result[key] = [values[index] for index in order.tolist()]
        return result

    def as_rows(self) -> tuple[list[str], Iterator[list[Any]]]:
        """Return the names of the columns, and each row with None where it lacks a key."""
        count, columns, steps = self.as_columns()
        columns = {"step": steps, **columns} if steps else columns
        return list(columns), _rows_of(list(columns.values()), count)


def _rows_of(columns: list[Column], count: int) -> Iterator[list[Any]]:
    for start in range(0, count, _BLOCK_ROWS):  # In blocks, as lists take much more memory.
        block = [[None] * len(columns) for _ in range(min(_BLOCK_ROWS, count - start))]
        for position, chunks in enumerate(columns):
            for rows, values in chunks:
                part = slice(*np.searchsorted(rows, [start, start + _BLOCK_ROWS]))
                for row, value in zip(rows[part].tolist(), values[part].tolist(), strict=True):
                    block[row - start][position] = value
        yield from block


def _unpack(layout: _RowLayout, count: int) -> Iterator[tuple[str | None, NDArray[Any]]]:
    # A copy, since an `array` cannot grow while NumPy has a view of it.
    numbers = np.array(layout.numbers).reshape(count, len(layout.numbers) // count)
    if layout.has_step:
        yield None, numbers[:, 0].astype(np.int64)
    start = int(layout.has_step)
    for key, (kind, dimensions) in layout.numeric.items():
        end = start + math.prod(dimensions)
        yield key, numbers[:, start:end].reshape(count, *dimensions).astype(kind, copy=False)
        start = end
    for position, key in enumerate(layout.other_keys):
        yield key, np.array([others[position] for others in layout.others], object)


def table_from_lists(lists: Mapping[str, Iterable[Any]]) -> MetricsTable:
    """Turn a list of values per metric into a table whose n-th row has each n-th value."""
    columns = {str(key): list(map(to_metric_value, values)) for key, values in lists.items()}
    table = MetricsTable()
    for index in range(max(map(len, columns.values()), default=0)):
        table.append({k: v[index] for k, v in columns.items() if index < len(v)}, None, "")
    return table
