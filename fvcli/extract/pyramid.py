"""An image at every level of a pyramid, in one array, so that later steps take all the levels in one call."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fvcli.extract.images import Size

BAND_COLUMNS = 64  # made by one product. More would multiply more zeros, and fewer would make more calls.
CACHED_LEVELS = 512


class Taps(NamedTuple):
    """A sparse matrix that resizes one side: result[rows[i]] gets weights[i] * pixel[columns[i]]."""

    rows: np.ndarray  # rising
    columns: np.ndarray
    weights: np.ndarray


class Pyramid:
    """The levels lie one below another, at the left. Each has a border of one pixel.

    The border continues the slope at the edge, so that a central difference there is the one-sided one.
    """

    def __init__(self, sizes: list[Size]) -> None:
        """The first of the `sizes` is the image's."""
        width, height = sizes[0]
        tops = np.cumsum([0, *(down + 2 for _, down in sizes)]).tolist()
        self.tops = tops[:-1]  # the row of each level's border
        self.shape = (tops[-1], width + 2)

        # Down the columns, one sparse product serves all the levels.
        vertical = [_taps(height, down) for _, down in sizes]
        rows = np.concatenate([taps.rows + top for taps, top in zip(vertical, self.tops, strict=True)])
        weights = np.concatenate([taps.weights for taps in vertical])
        columns = np.concatenate([taps.columns for taps in vertical])
        starts = rows.searchsorted(np.arange(tops[-1] + 1))
        self._vertical = csr_array((weights, columns, starts), shape=(tops[-1], height))
        # Along the rows SciPy would have to transpose, and dense products of narrow bands are faster.
        self._horizontal = [
            ((slice(top, top + down + 2), source), band, (slice(top, top + down + 2), target))
            for (across, down), top in zip(sizes, self.tops, strict=True)
            for source, band, target in _bands(width, across)
        ]

    def fill(self, grey: np.ndarray, levels: np.ndarray) -> None:
        """Write the levels of `grey` (height, width). What lies to the right of a level stays as it is."""
        shortened = self._vertical @ grey
        for source, band, target in self._horizontal:
            np.matmul(shortened[source], band, out=levels[target])


@lru_cache(CACHED_LEVELS)
def _taps(length: int, shorter: int) -> Taps:
    """Pillow's bilinear filter, a tent that widens as it shrinks and so blurs away what would alias."""
    scale = length / shorter
    # The border pixels are twice the last pixel, less the one before it.
    sources = np.array([0, 1, *range(shorter), shorter - 1, shorter - 2])
    targets = np.array([0, 0, *range(1, shorter + 1), shorter + 1, shorter + 1])
    centres = (sources[:, None] + 0.5) * scale
    pixels = np.floor(centres - scale).astype(np.intp) + np.arange(int(2 * scale) + 2)
    weights = np.maximum(1 - np.abs(pixels + 0.5 - centres) / scale, 0) * (pixels >= 0) * (pixels < length)
    weights /= weights.sum(axis=1, keepdims=True)
    weights[[0, 1, -2, -1]] *= [[2], [-1], [2], [-1]]
    used = weights.nonzero()
    return Taps(targets[used[0]], pixels[used], weights[used].astype(np.float32))


@lru_cache(CACHED_LEVELS // 4)
def _bands(length: int, shorter: int) -> list[tuple[slice, np.ndarray, slice]]:
    """The same filter as dense blocks: the pixels that each takes, its weights, and the pixels it gives."""
    taps = _taps(length, shorter)
    count = max(round(shorter / BAND_COLUMNS), 1)
    bands = []
    for number in range(count):
        start, stop = (shorter + 2) * number // count, (shorter + 2) * (number + 1) // count
        own = slice(*taps.rows.searchsorted([start, stop]))
        columns = taps.columns[own]
        first, last = int(columns.min()), int(columns.max())
        band = np.zeros((last + 1 - first, stop - start), np.float32)
        np.add.at(band, (columns - first, taps.rows[own] - start), taps.weights[own])
        bands.append((slice(first, last + 1), band, slice(start, stop)))
    return bands
