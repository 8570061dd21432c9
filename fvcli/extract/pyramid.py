"""An image at every level of a pyramid, in one array, so that later steps take all the levels in one call."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fvcli.extract.images import Size

BAND_PIXELS = 24  # made by one product. More would multiply more zeros, and fewer would make more calls.


class Band(NamedTuple):
    """A part of the matrix that resizes one side. The rest of its rows are zeros."""

    source: slice
    weights: np.ndarray  # (target, source)
    target: slice


class Pyramid:
    """The levels lie one below another, at the left. Each has a border of one pixel.

    The border continues the slope at the edge, so that a central difference there is the one-sided one.
    """

    def __init__(self, sizes: list[Size]) -> None:
        """The first of the `sizes` is the image's."""
        self._sizes = sizes
        *self.tops, height = np.cumsum([0, *(down + 2 for _, down in sizes)]).tolist()  # of the borders
        self.pixels = np.zeros((height, sizes[0][0] + 2), np.float32)

    def fill(self, grey: np.ndarray) -> None:
        """With the levels of `grey` (height, width). Each is made from the image itself."""
        height, width = grey.shape
        for (across, down), top in zip(self._sizes, self.tops, strict=True):
            shortened = np.empty((down + 2, width), np.float32)
            for source, weights, target in _bands(height, down):
                np.matmul(weights, grey[source], out=shortened[target])
            level = self.pixels[top : top + down + 2]
            for source, weights, target in _bands(width, across):
                np.matmul(shortened[:, source], weights.T, out=level[:, target])


@lru_cache(256)
def _bands(length: int, shorter: int) -> list[Band]:
    """Pillow's bilinear filter, a tent that widens as it shrinks and so blurs away what would alias."""
    scale = length / shorter
    count = max(round(shorter / BAND_PIXELS), 1)
    bands = []
    for number in range(count):
        start, stop = shorter * number // count, shorter * (number + 1) // count
        first, last = max(int((start - 0.5) * scale), 0), min(int((stop + 0.5) * scale) + 1, length)
        distances = (np.arange(first, last) + 0.5) / scale - (np.arange(start, stop) + 0.5)[:, None]
        weights = np.maximum(1 - np.abs(distances), 0)
        weights /= weights.sum(axis=1, keepdims=True)
        # A pixel of the border is twice the one beside it, less the next.
        before = [2 * weights[0] - weights[1]] if start == 0 else []
        after = [2 * weights[-1] - weights[-2]] if stop == shorter else []
        target = slice(start + 1 - len(before), stop + 1 + len(after))
        bands.append(
            Band(slice(first, last), np.vstack([*before, weights, *after], dtype=np.float32), target)
        )
    return bands
