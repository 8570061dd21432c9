"""Scattered positions as the squares of a raster: one for each patch, where they lie on a lattice."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

MAX_SQUARES = 1000  # on a side
LATTICE_SHARE = 0.2  # of the points must be one same step from their neighbour


@dataclass(frozen=True)
class Squares:
    frame: np.ndarray  # (2, 2): the raster's corner and size
    shape: tuple[int, int]  # down and across
    places: np.ndarray  # (N,) each point's square, in reading order

    @classmethod
    def around(cls, points: np.ndarray) -> Squares:
        """For x and y (N, 2)."""
        low = points.min(axis=0)
        spread = points.max(axis=0) - low
        across, down = _lattice_step(points), _lattice_step(points[:, ::-1])
        # Without a lattice, there are about four squares to a point.
        side = across or down or spread.max() / np.sqrt(4 * len(points)) or 1
        steps = np.maximum([across or side, down or side], spread / MAX_SQUARES)
        x, y = np.floor((points - low) / steps + 0.5).astype(int).T
        shape = (y.max() + 1, x.max() + 1)
        return cls(np.stack([low - steps / 2, steps * shape[::-1]]), shape, y * shape[1] + x)

    @property
    def filled(self) -> np.ndarray:
        return self._sums(None) > 0

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Of the `values` (N,) in each square."""
        return self._sums(values) / np.maximum(self._sums(None), 1)

    def commonest(self, numbers: np.ndarray) -> np.ndarray:
        """Of the `numbers` (N,) in each square."""
        pairs, counts = np.unique(np.column_stack([self.places, numbers]), axis=0, return_counts=True)
        places, found = pairs[np.argsort(-counts, kind="stable")].T
        filled, first = np.unique(places, return_index=True)
        raster = np.zeros(self.shape, int)
        raster.flat[filled] = found[first]
        return raster

    def _sums(self, values: np.ndarray | None) -> np.ndarray:
        return np.bincount(self.places, values, self.shape[0] * self.shape[1]).reshape(self.shape)


def _lattice_step(points: np.ndarray) -> float:
    """The commonest gap in x between neighbours of one y, or 0 if none is common.

    A pyramid of SIFT is several lattices, and the finest of them has the most points.
    """
    x, y = np.unique(points[:, ::-1], axis=0).T[::-1]
    gaps = np.diff(x)[np.diff(y) == 0]
    if not len(gaps):
        return 0.0
    # Positions in float32 leave the gaps of one lattice a rounding apart.
    kinds, counts = np.unique(np.log(gaps).round(2), return_counts=True)
    if counts.max() < LATTICE_SHARE * len(x):
        return 0.0
    return float(gaps[np.log(gaps).round(2) == kinds[counts.argmax()]].mean())
