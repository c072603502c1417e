"""Rows of metrics, at 8 bytes a number.

Rows with the same keys and types share one flat array, so adding a row is one `extend`.
"""

import math
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ezpz.utils.conversion import to_metric_value

MetricsRow = dict[str, Any]

_SCALARS = frozenset({float, int, bool})
_LARGEST_EXACT_INT = 2**53
_BLOCK_ROWS = 10_000


@dataclass
class _Shape:
    """All the rows of one layout."""

    group: str
    has_step: bool
    numeric: dict[str, tuple[type, tuple[int, ...]]]
    other_keys: tuple[str, ...]
    keys: tuple[str, ...]
    numbers: "array[float]" = field(default_factory=lambda: array("d"))
    others: list[tuple[Any, ...]] = field(default_factory=list)


@dataclass(frozen=True)
class ColumnChunk:
    """Some values of one key, and the numbers of the rows that they are from."""

    rows: NDArray[np.intp]
    values: NDArray[Any]


def metric_group(keys: Iterable[str]) -> str:
    """The first key with a slash names the group."""
    return next((key.partition("/")[0] for key in keys if "/" in key), "")


def strip_group_prefix(group: str | None, keys: Collection[str]) -> dict[str, str]:
    """Return each key's name within a group: without the prefix, unless another key is that."""
    labels = {key: key.removeprefix(f"{group}/") if group else key for key in keys}
    return {key: key if label in keys else label for key, label in labels.items()}


def _kind(value: Any) -> tuple[type, tuple[int, ...]] | None:
    if type(value) is np.ndarray:
        return {"b": bool, "f": float}.get(value.dtype.kind, int), value.shape
    is_exact = type(value) is not int or abs(value) <= _LARGEST_EXACT_INT
    return (type(value), ()) if type(value) in _SCALARS and is_exact else None


class MetricsTable:
    def __init__(self) -> None:
        self._shapes: list[_Shape] = []
        self._index: dict[tuple[Any, ...], int] = {}
        self._order = array("B")

    def __len__(self) -> int:
        return len(self._order)

    def append(self, row: MetricsRow, step: int | None, group: str) -> None:
        values = list(row.values())
        types = tuple(map(type, values))
        is_plain = _SCALARS.issuperset(types) and not any(
            abs(value) > _LARGEST_EXACT_INT for value in values if type(value) is int
        )
        kinds = types if is_plain else tuple(map(_kind, values))
        signature = (tuple(row), kinds, step is None, group)
        if (number := self._index.get(signature)) is None:
            number = self._index[signature] = self._add_shape(row, step is not None, group)
        shape = self._shapes[number]
        if step is not None:
            shape.numbers.append(step)
        if is_plain:
            shape.numbers.extend(values)
        else:
            for key in shape.numeric:
                shape.numbers.frombytes(np.asarray(row[key], np.float64).tobytes())
            if shape.other_keys:
                shape.others.append(tuple(row[key] for key in shape.other_keys))
        self._order.append(number)

    def extend(self, other: "MetricsTable") -> None:
        numbers = []
        for signature, shape in zip(other._index, other._shapes, strict=True):
            if signature not in self._index:
                self._index[signature] = self._add(replace(shape, numbers=array("d"), others=[]))
            numbers.append(self._index[signature])
            self._shapes[numbers[-1]].numbers.extend(shape.numbers)
            self._shapes[numbers[-1]].others.extend(shape.others)
        self._order.extend(map(numbers.__getitem__, other._order))

    def _add_shape(self, row: MetricsRow, has_step: bool, group: str) -> int:
        numeric = {key: kind for key, value in row.items() if (kind := _kind(value))}
        others = tuple(key for key in row if key not in numeric)
        return self._add(_Shape(group, has_step, numeric, others, tuple(row)))

    def _add(self, shape: _Shape) -> int:
        self._shapes.append(shape)
        if len(self._shapes) == 256:
            self._order = array("I", self._order)
        return len(self._shapes) - 1

    def groups(self) -> list[str]:
        return list(dict.fromkeys(shape.group for shape in self._shapes))

    def columns(
        self, group: str | None = None
    ) -> tuple[int, dict[str, list[ColumnChunk]], list[ColumnChunk]]:
        """Return the number of rows, each key's values, and the steps; of one group or of all."""
        order = np.array(self._order, np.intp)
        chosen = np.array([group in (None, shape.group) for shape in self._shapes], bool)
        order = order[chosen[order]]
        ends = np.cumsum(np.bincount(order, minlength=len(self._shapes)))
        rows_by_shape = np.split(np.argsort(order, kind="stable"), ends)
        columns: dict[str, list[ColumnChunk]] = {}
        steps: list[ColumnChunk] = []
        for shape, rows in zip(self._shapes, rows_by_shape, strict=False):
            if len(rows):
                values = dict(_unpack(shape, len(rows)))
                for key in shape.keys:
                    columns.setdefault(key, []).append(ColumnChunk(rows, values[key]))
                if shape.has_step:
                    steps.append(ColumnChunk(rows, values[None]))
        return len(order), columns, steps

    def lists(self, group: str | None = None) -> dict[str, list[Any]]:
        """Return each key's values in order, with no gaps for the rows that lack it."""
        result = {}
        for key, pieces in self.columns(group)[1].items():
            values = [value for piece in pieces for value in piece.values.tolist()]
            order = np.argsort(np.concatenate([piece.rows for piece in pieces]))
            result[key] = [values[index] for index in order.tolist()]
        return result

    def as_rows(self) -> tuple[list[str], Iterator[list[Any]]]:
        """Return the names of the columns, and each row with None where it lacks a key."""
        count, columns, steps = self.columns()
        columns = {"step": steps, **columns} if steps else columns

        def rows() -> Iterator[list[Any]]:
            for start in range(0, count, _BLOCK_ROWS):
                block = [[None] * len(columns) for _ in range(min(_BLOCK_ROWS, count - start))]
                for position, pieces in enumerate(columns.values()):
                    for piece in pieces:
                        part = slice(*np.searchsorted(piece.rows, [start, start + _BLOCK_ROWS]))
                        values = piece.values[part].tolist()
                        for row, value in zip(piece.rows[part].tolist(), values, strict=True):
                            block[row - start][position] = value
                yield from block

        return list(columns), rows()


def _unpack(shape: _Shape, count: int) -> Iterator[tuple[str | None, NDArray[Any]]]:
    # A copy: an array that NumPy still looks at cannot grow.
    numbers = np.array(shape.numbers).reshape(count, len(shape.numbers) // count)
    if shape.has_step:
        yield None, numbers[:, 0].astype(np.int64)
    start = int(shape.has_step)
    for key, (kind, dimensions) in shape.numeric.items():
        end = start + math.prod(dimensions)
        yield key, numbers[:, start:end].reshape(count, *dimensions).astype(kind, copy=False)
        start = end
    for position, key in enumerate(shape.other_keys):
        yield key, np.array([others[position] for others in shape.others], object)


def table_from_lists(lists: Mapping[str, Iterable[Any]]) -> MetricsTable:
    columns = {
        str(key): [to_metric_value(value) for value in values] for key, values in lists.items()
    }
    table = MetricsTable()
    for index in range(max(map(len, columns.values()), default=0)):
        table.append({k: v[index] for k, v in columns.items() if index < len(v)}, None, "")
    return table
