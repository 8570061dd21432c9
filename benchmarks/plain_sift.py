"""Dense SIFT at one scale, written plainly and for any cell and step.

The tests hold fvcli's fast code to it, and the benchmarks make their descriptors with it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

DIRECTIONS = 8
CELLS = 4  # along each side of a descriptor
DIMS = CELLS * CELLS * DIRECTIONS
CELL = STEP = 4
WINDOW = 2.0
CEILING = 0.2
BYTE_SCALE = 512
FLAT = 1e-3


class Features(NamedTuple):
    descriptors: np.ndarray  # (rows, DIMS)
    centres: np.ndarray  # (rows, 2): x and y, as shares of the image's width and height


def describe_level(grey: np.ndarray, cell: int = CELL, step: int = STEP) -> Features:
    """The descriptors of `grey` (height, width; 0 to 255) at one scale, row by row."""
    height, width = grey.shape
    tops = _first_cells(height, cell, step)
    lefts = _first_cells(width, cell, step)
    # The centre of every cell of every descriptor lies on a grid of this pitch.
    pitch = math.gcd(cell, step)
    histograms = _pool(_direction_maps(grey), cell, pitch)  # (grid height, grid width, DIRECTIONS)
    reach = (CELLS - 1) * cell // pitch + 1
    patches = np.lib.stride_tricks.sliding_window_view(histograms, (reach, reach), axis=(0, 1))
    patches = patches[:: step // pitch, :: step // pitch, :, :: cell // pitch, :: cell // pitch]
    # (tops, lefts, DIRECTIONS, CELLS, CELLS) to a row for each descriptor, with directions running fastest.
    values = np.array(patches.transpose(0, 1, 3, 4, 2), order="C").reshape(-1, DIMS)
    values *= _window(cell)
    middle = (CELLS - 1) * cell / 2 + 0.5  # pixel i covers i to i + 1
    x, y = np.meshgrid((lefts + middle) / width, (tops + middle) / height)
    return Features(_to_bytes(values), np.column_stack([x.ravel(), y.ravel()]))


def _first_cells(length: int, cell: int = CELL, step: int = STEP) -> np.ndarray:
    """Along one side, the pixel at the centre of each descriptor's first cell."""
    return np.arange(0, length - (CELLS - 1) * cell, step)


def _direction_maps(grey: np.ndarray) -> np.ndarray:
    """(height, width, DIRECTIONS): each pixel's gradient, shared between the two nearest directions."""
    down, across = (gradient.ravel() for gradient in np.gradient(grey.astype(np.float32, copy=False)))
    strength = np.sqrt(down * down + across * across)
    direction = np.arctan2(down, across) * np.float32(DIRECTIONS / (2 * np.pi))
    below = np.floor(direction)
    upper_share = (direction - below) * strength
    lower = below.astype(np.intp)
    wrap = DIRECTIONS - 1  # as a mask, this takes a remainder faster than % does
    starts = np.arange(0, grey.size * DIRECTIONS, DIRECTIONS)
    maps = np.zeros(grey.size * DIRECTIONS, np.float32)
    maps[starts + (lower & wrap)] = strength - upper_share
    maps[starts + ((lower + 1) & wrap)] = upper_share
    return maps.reshape(*grey.shape, DIRECTIONS)


def _pool(maps: np.ndarray, cell: int, pitch: int) -> np.ndarray:
    """The average of `maps` around every `pitch`th pixel, down and then across."""
    for _ in range(2):
        length, breadth, _ = maps.shape
        averages = _tents(length, cell, pitch) @ maps.reshape(length, -1)
        maps = averages.reshape(-1, breadth, DIRECTIONS).swapaxes(0, 1)
    return maps


def _tents(length: int, cell: int, pitch: int) -> csr_array:
    """A row of weights for every `pitch`th pixel, which fall to 0 a `cell` away and sum to 1.

    That is SIFT's bilinear sharing of a pixel among cells. Past the border, the last pixel repeats.
    """
    offsets = np.arange(1 - cell, cell)
    pixels = np.clip(np.arange(0, length, pitch)[:, None] + offsets, 0, length - 1)
    weights = np.tile((cell - np.abs(offsets)) / cell**2, len(pixels)).astype(np.float32)
    starts = np.arange(0, pixels.size + 1, len(offsets))
    return csr_array((weights, pixels.ravel(), starts), shape=(len(pixels), length))


def _window(cell: int) -> np.ndarray:
    """(DIMS,): the mean of the Gaussian window over each value's cell."""
    centres = np.arange(CELLS) - (CELLS - 1) / 2
    distances = centres[:, None] + np.arange(1 - cell, cell) / cell
    means = np.exp(-0.5 * (distances / WINDOW) ** 2).mean(axis=1)
    return np.outer(means, means).repeat(DIRECTIONS).astype(np.float32)


def _to_bytes(values: np.ndarray) -> np.ndarray:
    """Scale to unit length, clip, scale again and round. Flat patches give zeros. It overwrites `values`."""
    lengths = _lengths(values)
    # Clipping at a share of the length saves the first scaling, which the second would undo.
    np.minimum(values, CEILING * lengths, out=values)
    scales = np.divide(BYTE_SCALE, _lengths(values), out=np.zeros_like(lengths), where=lengths > FLAT)
    values *= scales
    values += 0.5
    return np.minimum(values, 255, out=values).astype(np.uint8)


def _lengths(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("nd,nd->n", values, values))[:, None]
