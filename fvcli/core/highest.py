"""Each row's highest scores, among columns that arrive a tile at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

AT_ONCE = 1 << 19  # scores that are ranked together
WORKING_BYTES = 64  # for each of those


class Scores(NamedTuple):
    values: np.ndarray  # (rows, n)
    indices: np.ndarray  # of their columns: (rows, n), or (1, n) if all rows have the same


def highest(scores: Scores, count: int) -> Scores:
    """Each row's `count` highest scores, falling. Ties go to the earlier."""
    values, indices = scores
    count = min(count, values.shape[1])
    least = np.partition(values, -count, axis=1)[:, -count, None]  # the last score to get in
    above = values > least
    tied = values == least
    places_left = count - above.sum(axis=1, keepdims=True)
    chosen = above | (tied & (tied.cumsum(axis=1, dtype=np.int32) <= places_left))
    values = values[chosen].reshape(-1, count)
    indices = np.broadcast_to(indices, chosen.shape)[chosen].reshape(-1, count)
    order = np.argsort(-values, axis=1, kind="stable")
    return Scores(np.take_along_axis(values, order, 1), np.take_along_axis(indices, order, 1))


class Highest:
    """Gathers candidates in the order of their columns, and thins them out only when they fill its room.

    The room holds twice `count`, so each thinning is paid for by at least `count` new candidates.
    """

    def __init__(self, rows: int, count: int, most_added: int, dtype: np.dtype) -> None:
        shape = (rows, self._room(count, most_added))
        self._values = np.empty(shape, dtype)
        self._indices = np.empty(shape, np.int32)
        self._count = count
        self._filled = 0

    @staticmethod
    def _room(count: int, most_added: int) -> int:
        return 2 * count + min(count, most_added)

    @classmethod
    def bytes_for(cls, rows: int, count: int, most_added: int, dtype: np.dtype) -> int:
        room = cls._room(count, most_added)
        ranked = min(max(AT_ONCE, room), rows * room)
        return rows * room * (dtype.itemsize + 4) + ranked * WORKING_BYTES

    def add(self, scores: Scores) -> None:
        """At most `count`, and at most `most_added`, for each row."""
        added = scores.values.shape[1]
        if self._filled + added > self._values.shape[1]:
            self._thin()
        places = slice(self._filled, self._filled + added)
        self._values[:, places] = scores.values
        self._indices[:, places] = scores.indices
        self._filled += added

    def pieces(self) -> Iterator[Scores]:
        """The highest so far, a few rows at a time."""
        step = max(AT_ONCE // self._filled, 1)
        for start in range(0, len(self._values), step):
            part = np.s_[start : start + step, : self._filled]
            yield highest(Scores(self._values[part], self._indices[part]), self._count)

    def _thin(self) -> None:
        start = 0
        for values, indices in self.pieces():
            part = np.s_[start : start + len(values), : self._count]
            self._values[part] = values
            self._indices[part] = indices
            start += len(values)
        self._filled = self._count
