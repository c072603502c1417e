"""Mean, max, min and standard deviation, in a form that merges."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ezpz.utils.text import STATISTICS

Keys = tuple[str, ...]

# The values of a key that no rank gave, by row.
_ABSENT = (0, 0, 0, -np.inf, np.inf)


class Moments(NamedTuple):
    keys: Keys
    rows: NDArray[np.float64]
    """For each key: the count, sum, sum of squared deviations, maximum and minimum."""

    @classmethod
    def of(cls, scalars: Mapping[str, float]) -> "Moments":
        rows = np.empty((len(_ABSENT), len(scalars)))
        rows[:] = list(scalars.values())
        rows[0], rows[2] = 1, 0
        return cls(tuple(scalars), rows)

    def merged(self, other: "Moments") -> "Moments":
        """Each key's moments are over the ranks that gave it."""
        keys = tuple(dict.fromkeys(self.keys + other.keys))
        first, second = self._spread_over(keys), other._spread_over(keys)
        with np.errstate(all="ignore"):
            rows = first + second
            # Chan's formula. The mean of squares would lose a spread of 1 around 1e9.
            gap = first[1] / first[0] - second[1] / second[0]
            pairs = first[0] * second[0]
            rows[2] += np.where(pairs, gap * gap * pairs / rows[0], 0)
        np.maximum(first[3], second[3], out=rows[3])
        np.minimum(first[4], second[4], out=rows[4])
        return Moments(keys, rows)

    def _spread_over(self, keys: Keys) -> NDArray[np.float64]:
        if keys == self.keys:
            return self.rows
        columns = {key: index for index, key in enumerate(keys)}
        rows = np.repeat(np.array(_ABSENT)[:, None], len(keys), axis=1)
        rows[:, [columns[key] for key in self.keys]] = self.rows
        return rows

    def statistics(self) -> dict[str, float]:
        count, total, squares, highest, lowest = self.rows
        # Rounding must not give equal values a spread.
        are_equal = lowest == highest
        mean = np.where(are_equal, lowest, total / count)
        std = np.where(are_equal, 0, np.sqrt(squares / count))
        values = np.array([mean, highest, lowest, std]).T.ravel().tolist()
        return dict(zip(_statistic_names(self.keys), values, strict=True))


@functools.lru_cache(maxsize=256)
def _statistic_names(keys: Keys) -> list[str]:
    return [f"{key}/{statistic}" for key in keys for statistic in STATISTICS]
