"""Each row's highest scores, among columns that arrive a tile at a time. Ties go to the earlier column.

Ranking every score would take longer than computing it. But once a row has `count` scores, a later one
matters only if it beats the least of those, the row's floor, and one comparison tells that. In a random
order, about count * ln(columns / count) of a row's scores ever do.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

AT_ONCE = 1 << 19  # scores that are ranked together
WORKING_BYTES = 64  # for each of those


class Scores(NamedTuple):
    values: np.ndarray  # (rows, n)
    indices: np.ndarray  # (rows, n): their columns. A row with too few ends in -inf, and in columns of -1


class Candidates(NamedTuple):
    """Some of a tile's scores, by row and then by column."""

    rows: np.ndarray  # (n,)
    columns: np.ndarray  # (n,)
    values: np.ndarray  # (n,)


def candidates(tile: np.ndarray, floors: np.ndarray, count: int) -> Candidates:
    """The scores of `tile` (rows, columns) above their row's floor: the highest `count` of them at most."""
    width = tile.shape[1]
    # Most rows have none, which their maximum shows four times as fast as comparing each score.
    hopeful = np.flatnonzero(tile.max(axis=1) > floors).astype(np.int32)
    scores = tile[hopeful]
    passing = scores > floors[hopeful, None]
    places = np.flatnonzero(passing)
    crowded = np.flatnonzero(np.bincount(places // width) > count)
    if len(crowded):
        passing[crowded] = _among_highest(scores[crowded], count)
        places = np.flatnonzero(passing)
    rows, columns = np.divmod(places.astype(np.int32), np.int32(width))
    return Candidates(hopeful[rows], columns, scores[rows, columns])


def _among_highest(values: np.ndarray, count: int) -> np.ndarray:
    """A mask of `values` (rows, n) that holds `count` in each row."""
    least = np.partition(values, -count, axis=1)[:, -count, None]  # the last score to get in
    above = values > least
    tied = values == least
    places_left = count - above.sum(axis=1, keepdims=True)
    return above | (tied & (tied.cumsum(axis=1, dtype=np.int32) <= places_left))


class Highest:
    """Gathers candidates in the order of their columns, and thins them out only when a row fills its room.

    The room holds twice `count`, so each thinning is paid for by at least `count` new candidates.
    """

    def __init__(self, rows: int, count: int, tile_width: int, dtype: np.dtype) -> None:
        shape = (rows, self._room(count, tile_width))
        # Each thinning raises these, in a new array. An older one is still right, but lets more through.
        self.floors = np.full(rows, -np.inf, dtype)
        self._values = np.full(shape, -np.inf, dtype)
        self._indices = np.empty(shape, np.int32)
        self._filled = np.zeros(rows, np.int64)
        self._count = count

    @staticmethod
    def _room(count: int, tile_width: int) -> int:
        return 2 * count + min(count, tile_width)

    @classmethod
    def bytes_for(cls, rows: int, count: int, tile_width: int, dtype: np.dtype) -> int:
        room = cls._room(count, tile_width)
        ranked = min(max(AT_ONCE, room), rows * room)
        added = rows * min(count, tile_width)
        return rows * room * (dtype.itemsize + 4) + max(ranked * WORKING_BYTES, added * 32)

    def add(self, found: Candidates, first_column: int) -> None:
        added = np.bincount(found.rows, minlength=len(self._filled))
        # A candidate's place is its row's first free one, plus the number of that row's candidates before it.
        firsts = np.cumsum(added) - added
        places = (self._filled - firsts)[found.rows] + np.arange(len(found.rows))
        self._values[found.rows, places] = found.values
        self._indices[found.rows, places] = found.columns + first_column
        self._filled += added
        if self._filled.max() >= 2 * self._count:
            self._thin()

    def pieces(self) -> Iterator[Scores]:
        """The highest so far, falling, a few rows at a time."""
        for _, (values, indices) in self._chosen():
            order = np.argsort(-values, axis=1, kind="stable")
            indices[np.isneginf(values)] = -1
            yield Scores(np.take_along_axis(values, order, 1), np.take_along_axis(indices, order, 1))

    def candidates(self) -> Candidates:
        """The highest so far, for another Highest to add."""
        self._thin()
        rows, places = np.nonzero(self._values[:, : self._count] > -np.inf)
        return Candidates(rows, self._indices[rows, places], self._values[rows, places])

    def _chosen(self) -> Iterator[tuple[slice, Scores]]:
        """For a few rows at a time, their highest scores, still in the order of the columns."""
        width = max(int(self._filled.max()), self._count)
        step = max(AT_ONCE // width, 1)
        for start in range(0, len(self._values), step):
            rows = slice(start, start + step)
            chosen = _among_highest(self._values[rows, :width], self._count)
            values = self._values[rows, :width][chosen].reshape(-1, self._count)
            indices = self._indices[rows, :width][chosen].reshape(-1, self._count)
            yield rows, Scores(values, indices)

    def _thin(self) -> None:
        for rows, (values, indices) in self._chosen():
            self._values[rows, : self._count] = values
            self._values[rows, self._count :] = -np.inf
            self._indices[rows, : self._count] = indices
        self._filled[:] = self._count
        self.floors = self._values[:, : self._count].min(axis=1)
