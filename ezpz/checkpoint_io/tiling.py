"""The arithmetic of a tensor's shards: where one lies, and which ones overlap a region."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

Box = tuple[range, ...]
"""A region of a tensor, as its indices in each dimension."""


class Tiling(NamedTuple):
    """How a tensor is cut into shards, which are numbered in row-major order.

    `splits` has some counts for each dimension. The dimension is cut into as many parts as the
    first says, each of those as the second says, and so on. As with `torch.chunk`, the last parts
    may be short or empty.
    """

    shape: tuple[int, ...]
    splits: tuple[tuple[int, ...], ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Tiling":
        """Return the tiling of a tensor that is in one piece."""
        return cls(shape, ((),) * len(shape))

    def box(self, number: int) -> Box:
        """Return where a shard lies."""
        box = []
        for dim, counts in enumerate(self.splits):
            rows, stride = range(self.shape[dim]), self._stride(dim) * math.prod(counts)
            for count in counts:
                stride //= count
                step, part = _divide_up(len(rows), count), number // stride % count
                rows = rows[part * step : (part + 1) * step]
            box.append(rows)
        return tuple(box)

    def overlapping(self, wanted: Box) -> Iterator[tuple[int, Box]]:
        """Yield the number and the box of each shard that has elements of a non-empty region."""
        axes = []
        for dim, counts in enumerate(self.splits):
            stride, found = self._stride(dim), _parts(range(self.shape[dim]), counts, wanted[dim])
            axes.append([(number * stride, rows) for number, rows in found])
        for parts in itertools.product(*axes):
            yield sum(number for number, _ in parts), tuple(rows for _, rows in parts)

    def runs(self, dim: int) -> Iterator[tuple[range, range]]:
        """Yield a dimension's non-empty parts in even runs, as (numbers, first indices).

        A shard's number is the sum of its parts' numbers.
        """
        if not self.splits[dim]:
            yield range(1), range(1)
            return
        *outer, count = self.splits[dim]
        everything, stride = range(self.shape[dim]), self._stride(dim)
        for number, rows in _parts(everything, tuple(outer), everything):
            starts = rows[:: _divide_up(len(rows), count)]
            first = number * count * stride
            yield range(first, first + len(starts) * stride, stride), starts

    def _stride(self, dim: int) -> int:
        return math.prod(map(math.prod, self.splits[dim + 1 :]))


def _divide_up(size: int, count: int) -> int:
    return -(-size // count)


def _parts(rows: range, counts: tuple[int, ...], wanted: range) -> Iterator[tuple[int, range]]:
    """Yield the number and the indices of each part of `rows` that overlaps `wanted`."""
    start, stop = max(rows.start, wanted.start), min(rows.stop, wanted.stop)
    if start >= stop:
        return
    if not counts:
        yield 0, rows
        return
    step, inner = _divide_up(len(rows), counts[0]), math.prod(counts[1:])
    for part in range((start - rows.start) // step, _divide_up(stop - rows.start, step)):
        for number, found in _parts(rows[part * step : (part + 1) * step], counts[1:], wanted):
            yield part * inner + number, found
