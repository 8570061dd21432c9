"""Rows in memory, as every stage takes them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# The most of one item that the CPU reads and computes at once.
PIECE_ROWS = 8192
PIECE_VALUES = 1 << 20


def piece_rows(dims: int) -> int:
    return min(PIECE_ROWS, PIECE_VALUES // max(dims, 1))


class Rows(NamedTuple):
    """Descriptors, with a weight and an (x, y) position in [0, 1] for each if they have one."""

    values: np.ndarray  # (N, D), in the type that they were stored in
    weights: np.ndarray | None = None  # (N,) float64
    positions: np.ndarray | None = None  # (N, 2)

    @property
    def total(self) -> float:
        """Their weight."""
        return float(len(self.values) if self.weights is None else self.weights.sum())

    @property
    def mean_weight(self) -> float:
        """What to divide the weights by, to bring them within float32's range."""
        return self.total / len(self.values) or 1.0

    def weighted_sum(self) -> np.ndarray:
        """(D,), in float64."""
        if self.weights is None:
            return self.values.sum(axis=0, dtype=np.float64)
        return self.weights @ self.values

    def take(self, index: np.ndarray | slice) -> Rows:
        weights = None if self.weights is None else self.weights[index]
        positions = None if self.positions is None else self.positions[index]
        return Rows(self.values[index], weights, positions)

    def pieces(self, max_rows: int) -> Iterator[Rows]:
        return (self.take(slice(start, start + max_rows)) for start in range(0, len(self.values), max_rows))

    @staticmethod
    def join(parts: list[Rows], joined: np.ndarray | None = None) -> Rows:
        """End to end. Give their values as `joined` if they were read into one array."""
        if len(parts) == 1:
            return parts[0]
        values, weights, positions = zip(*parts, strict=True)
        return Rows(
            np.concatenate(values) if joined is None else joined,
            None if weights[0] is None else np.concatenate(weights),
            None if positions[0] is None else np.concatenate(positions),
        )


class Batch(NamedTuple):
    """The rows of several items, end to end. Item i has the rows from `offsets[i]` to `offsets[i + 1]`."""

    rows: Rows  # on a card, its values may be a tensor
    offsets: np.ndarray  # (items + 1,) int64

    @classmethod
    def of(cls, items: list[Rows]) -> Batch:
        return cls(Rows.join(items), np.cumsum([0, *(len(rows.values) for rows in items)]))

    @property
    def size(self) -> int:
        """The number of items."""
        return len(self.offsets) - 1

    def take(self, start: int, stop: int) -> Batch:
        """Items `start` to `stop`, as a view."""
        offsets = self.offsets[start : stop + 1]
        return Batch(self.rows.take(slice(int(offsets[0]), int(offsets[-1]))), offsets - offsets[0])

    def items(self) -> Iterator[Rows]:
        return (self.rows.take(slice(start, stop)) for start, stop in pairwise(self.offsets.tolist()))
