"""Dense SIFT: upright descriptors on a regular grid, at every level of an image pyramid.

A descriptor is 4 x 4 cells, each a histogram of the gradient in 8 directions. At one level the values are
those of VLFeat's dense SIFT in its fast mode: the Gaussian window weighs whole cells, not pixels, so that
neighbouring descriptors can share their cells.

The pyramid makes a cell cover 4 pixels of the image, then 5, 6.3, 8 and so on, and thins the grid to match.

NumPy is fast only in large calls, so each call takes many levels at once. The levels are cut into tiles,
the squares of 4 x 4 pixels between the centres of four cells, and all the tiles form one list. A tile shares
its gradients among the cells at its corners, and a cell goes by the number of the tile above and left of it.
"""

from __future__ import annotations

import itertools
import math
import threading
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import Any

import numpy as np
from PIL import Image

from fvcli.extract.extractor import Described
from fvcli.extract.images import Prepared, Size, decode
from fvcli.extract.options import ExtractOptions
from fvcli.extract.pyramid import Pyramid
from fvcli.extract.workers import Preparer
from fvcli.io.source import Source

DIRECTIONS = 8
CELLS = 4  # along each side of a descriptor
DIMS = CELLS * CELLS * DIRECTIONS
CELL = 4  # pixels between the centres of cells, and also between descriptors
TILE = CELL * CELL  # its pixels
LEVELS_AN_OCTAVE = 3
DEFAULT_SIZE = 640
WINDOW = 2.0  # the Gaussian window's deviation, in cells
CEILING = 0.2  # Lowe's limit on a value, which keeps one strong edge from being the whole descriptor
BYTE_SCALE = 512
# A patch with a weaker gradient than this, in grey levels of 255, is flat: all it holds is the rounding of
# float32, which scaling to unit length would pass off as texture.
FLAT = 1e-3
# arctan(t) / 45 degrees is t times this polynomial in t squared, to 2e-5 for t from -1 to 1. NumPy's own
# arctangent takes one value at a time on most processors, and would be most of the work.
ARCTANGENT = np.array([1.27305563, -0.42032920, 0.22840730, -0.10691357, 0.02577983], np.float32)
SIGN_BIT = np.uint32(1 << 31)

CHUNK = 4096  # tiles or descriptors in one call: few enough for the cache
SCRATCH_BYTES = 16 << 20  # for one chunk, and for cached filters
BYTES_A_PIXEL = 120  # of the one image that is being described

_of_thread = threading.local()


class DenseSift:
    dims = DIMS
    dtype = np.dtype(np.uint8)
    block_images = 1
    held_bytes = SCRATCH_BYTES
    on_card = False
    sees_brightness = False  # each descriptor is scaled to unit length

    def __init__(self, options: ExtractOptions) -> None:
        """Images are shrunk until they fit in the size, upright or on their side, and never enlarged."""
        self._box = sorted(options.sides or (DEFAULT_SIZE, DEFAULT_SIZE))
        self.origin: dict[str, Any] = {"descriptor": "dense SIFT"}
        self.options: dict[str, Any] = {"size": options.size or DEFAULT_SIZE}

    def task_bytes(self, size: Size, images: int) -> int:
        # Results are there as made, as received and as joined, and two more blocks wait to be written.
        results = 5 * images * self.rows(size) * (DIMS + 8)
        return SCRATCH_BYTES + BYTES_A_PIXEL * math.prod(_fitted(size, self._box)) + results

    def rows(self, size: Size) -> int:
        return _count(_fitted(size, self._box))

    def preparer(self, bits: int | None) -> Preparer:
        return partial(_prepare, self._box)

    def running(self) -> AbstractContextManager[object]:
        return nullcontext()

    def finish(self, images: list[Prepared]) -> Described:
        """Preparing has done all the work."""
        values, keypoints = zip(*(image.arrays for image in images), strict=True)
        sizes = np.array([image.size for image in images])
        return Described(np.concatenate(values), np.concatenate(keypoints), sizes, list(map(len, values)))


def _prepare(box: list[int], source: Source) -> Prepared:
    image = decode(source)
    original = image.size
    grey = as_grey(image, _fitted(original, box))
    del image  # it may be far larger than all that follows
    return Prepared(original, describe(grey, original))


def as_grey(image: Image.Image, size: Size) -> np.ndarray:
    if size != image.size:  # Pillow widens its filter as it shrinks, which blurs away what would alias
        image = image.convert("F").resize(size, Image.Resampling.BILINEAR)
    return np.asarray(image.convert("F") if image.mode == "RGB" else image).astype(np.float32, copy=False)


def describe(grey: np.ndarray, original: Size) -> tuple[np.ndarray, np.ndarray]:
    """The descriptors of `grey` (height, width; 0 to 255), and their keypoints in an image of that size."""
    size = grey.shape[::-1]
    keypoints = np.empty((_count(size), 2), np.float32)
    if not len(keypoints):
        return np.empty((0, DIMS), np.uint8), keypoints
    # Images often come in runs of one size, so each thread keeps its last plan.
    plan = getattr(_of_thread, "plan", None)
    if plan is None or plan.size != size:
        plan = _of_thread.plan = Plan(pyramid_sizes(size))
    np.multiply(plan.centres, np.array(original)[:, None], out=keypoints.T, casting="same_kind")
    return plan.describe(grey), keypoints


def _fitted(size: Size, box: list[int]) -> Size:
    shorter, longer = box
    return _scaled(size, min(longer / max(size), shorter / min(size), 1))


def _scaled(size: Size, factor: float) -> Size:
    width, height = size
    return max(round(width * factor), 1), max(round(height * factor), 1)


def pyramid_sizes(size: Size) -> list[Size]:
    """From `size` down to the smallest that holds a descriptor."""
    sizes = (_scaled(size, 2 ** (-level / LEVELS_AN_OCTAVE)) for level in itertools.count())
    return list(itertools.takewhile(lambda scaled: _places(min(scaled)) > 0, sizes))


def _places(length: Any) -> Any:
    """How many descriptors lie along a side. The first cell is centred on the first pixel."""
    return (length - 1) // CELL + 1 - (CELLS - 1)


@lru_cache(1024)
def _count(size: Size) -> int:
    return sum(_places(width) * _places(height) for width, height in pyramid_sizes(size))


class Plan:
    """Where the tiles and descriptors of one size of image lie, and room to compute them. For one thread."""

    def __init__(self, sizes: list[Size]) -> None:
        self.size = sizes[0]
        self._pyramid = Pyramid(sizes)
        stride = self._pyramid.pixels.shape[1]
        widths, heights = np.array(sizes).T
        tiles_across, tiles_down = _places(widths) + CELLS, _places(heights) + CELLS

        level, row, column = _enumerate(tiles_down, tiles_across)
        steps = np.arange(CELL)[:, None] - CELL  # the first tile lies outside, before the first cell
        # Past an edge, the last pixel repeats. A pixel's place is the sum of one from each of these.
        rows = (CELL * row + steps).clip(0, (heights - 1)[level]) + np.array(self._pyramid.tops)[level]
        self._pixel_rows = stride * rows[:, None]  # (CELL, 1, tiles)
        self._pixel_columns = (CELL * column + steps).clip(0, (widths - 1)[level])  # (CELL, tiles)
        self._tile_below = np.arange(len(level)) + tiles_across[level]
        first_tiles = np.cumsum([0, *(tiles_across * tiles_down)])

        level, row, column = _enumerate(_places(heights), _places(widths))
        across = tiles_across[level]
        # (descriptors, CELLS): the first cell in each of a descriptor's rows of cells.
        self._first_cells = (
            first_tiles[level] + column + across * (row + np.arange(CELLS)[:, None])
        ).T.copy()
        middle = (CELLS - 1) * CELL / 2 + 0.5  # pixel i covers i to i + 1
        # (2, descriptors): x and y, as shares of the image's width and height.
        self.centres = np.array(
            [(CELL * column + middle) / widths[level], (CELL * row + middle) / heights[level]]
        )

    def describe(self, grey: np.ndarray) -> np.ndarray:
        """(descriptors, DIMS) of `grey` (height, width; 0 to 255): the finest level first, row by row."""
        self._pyramid.fill(grey)
        cells = self._histograms()
        # Four cells side by side are one run of bytes, which NumPy copies at once if it is one element.
        run = np.dtype((np.void, CELLS * cells[0].nbytes))
        runs = np.ndarray(len(cells) - CELLS + 1, run, cells, strides=cells.strides[:1])
        descriptors = np.empty((len(self._first_cells), DIMS), np.uint8)
        for chunk in _chunks(len(descriptors)):
            _to_bytes(runs[self._first_cells[chunk]].view(np.float32), out=descriptors[chunk])
        return descriptors

    def _histograms(self) -> np.ndarray:
        """(cells, DIRECTIONS). Those that go by a level's last row or column of tiles mean nothing."""
        stride = self._pyramid.pixels.shape[1]
        pixels = self._pyramid.pixels.ravel()
        # Both start at the first pixel inside the border. They are twice the gradient.
        across = pixels[stride + 2 :] - pixels[stride:-2]
        down = pixels[2 * stride + 1 :] - pixels[1 : -2 * stride]
        tiles = len(self._tile_below)
        corners = np.empty((4, DIRECTIONS, tiles), np.float32)
        for chunk in _chunks(tiles):
            places = (self._pixel_rows[..., chunk] + self._pixel_columns[:, chunk]).reshape(TILE, -1)
            shares = _signed_shares(across.take(places, mode="clip"), down.take(places, mode="clip"))
            np.matmul(TO_CORNERS, shares, out=corners[..., chunk].swapaxes(0, 1))
        # A cell is the lower right corner of its own tile, the lower left of the next, and so on.
        upper_left, upper_right, lower_left, lower_right = corners.reshape(4, -1)
        lower_right[:-1] += lower_left[1:]
        upper_right[:-1] += upper_left[1:]
        from_above, from_below = corners[3].T @ TO_DIRECTIONS, corners[1].T @ TO_DIRECTIONS
        from_above += from_below.take(self._tile_below, axis=0, mode="clip")
        return from_above


def _enumerate(downs: np.ndarray, acrosses: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The level, row and column of every place in grids of these heights and widths, in reading order."""
    level_of_row = np.arange(len(downs)).repeat(downs)
    lengths = acrosses[level_of_row]
    rows = np.arange(len(lengths)) - (downs.cumsum() - downs)[level_of_row]
    columns = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
    return level_of_row.repeat(lengths), rows.repeat(lengths), columns


def _chunks(count: int) -> list[slice]:
    """Of nearly one length, so that no call is made for a small remainder."""
    parts = max(round(count / CHUNK), 1)
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def _signed_shares(dx: np.ndarray, dy: np.ndarray) -> np.ndarray:
    """Share each gradient between the two nearest directions. It overwrites `dx` and `dy`.

    One of the two is an axis and the other a diagonal. Sorting the shares into eight directions would take a
    branch for each pixel. So they get the gradient's signs instead, and TO_DIRECTIONS sorts their sums.
    """
    shares = np.empty((DIRECTIONS, *dx.shape), np.float32)
    horizontal, vertical, diagonal, strength, angle, square = (shares[i] for i in (0, 1, 2, 3, 4, 5))
    bits = shares.view(np.uint32)

    x, y = np.abs(dx, out=horizontal), np.abs(dy, out=vertical)
    # The tangent of the angle from the diagonal, which runs from -1 along the x axis to 1 along the y axis.
    tangent = np.subtract(y, x, out=diagonal)
    x += y
    x += np.float32(1e-20)  # for pixels with no gradient
    tangent /= x
    np.square(tangent, out=square)
    np.multiply(square, ARCTANGENT[-1], out=angle)
    for coefficient in ARCTANGENT[-2:0:-1]:
        angle += coefficient
        angle *= square
    angle += ARCTANGENT[0]
    angle *= tangent

    np.square(dx, out=strength)
    strength += np.square(dy, out=square)
    np.sqrt(strength, out=strength)
    signed_axis = np.multiply(angle, strength, out=vertical)
    axis = np.abs(signed_axis, out=square)
    np.subtract(strength, axis, out=diagonal)
    np.subtract(axis, signed_axis, out=horizontal)  # twice the share, or zero
    vertical += axis

    x_sign, y_sign = dx.view(np.uint32), dy.view(np.uint32)
    x_sign &= SIGN_BIT
    y_sign &= SIGN_BIT
    np.bitwise_xor(bits[0:3:2], x_sign, out=bits[3:5])
    np.bitwise_xor(bits[1:3], y_sign, out=bits[5:7])
    np.bitwise_xor(bits[4], y_sign, out=bits[7])
    return shares


def _to_directions() -> np.ndarray:
    """(signed shares, DIRECTIONS), for directions from the x axis towards the y axis.

    With s = 1 or -1, (1 + s * sign) / 2 keeps the pixels whose sign is s, and drops the others.
    """
    matrix = np.zeros((DIRECTIONS, DIRECTIONS), np.float32)
    for direction, (x, y) in enumerate(
        [(1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1)]
    ):
        h, v, d = y == 0, x == 0, x * y != 0  # horizontal, vertical or diagonal
        matrix[:, direction] = [h, v, d, h * x, d * x, v * y, d * y, d * x * y]
    return matrix / 4 / 2  # for the halves above, and since the differences were twice the gradient


def _to_corners() -> np.ndarray:
    """(4, TILE): SIFT's bilinear sharing of a tile's pixels among its corners, both in reading order."""
    along_a_side = np.array([CELL - np.arange(CELL), np.arange(CELL)]) / CELL**2
    return np.kron(along_a_side, along_a_side).astype(np.float32)


def _window() -> np.ndarray:
    """(DIMS,): the mean of the Gaussian window over each value's cell."""
    centres = np.arange(CELLS) - (CELLS - 1) / 2
    distances = centres[:, None] + np.arange(1 - CELL, CELL) / CELL
    means = np.exp(-0.5 * (distances / WINDOW) ** 2).mean(axis=1)
    return np.outer(means, means).repeat(DIRECTIONS).astype(np.float32)


TO_DIRECTIONS = _to_directions()
TO_CORNERS = _to_corners()
WINDOW_WEIGHTS = _window()


def _to_bytes(values: np.ndarray, out: np.ndarray) -> None:
    """Weigh, scale to unit length, clip, scale again and round. Flat patches give zeros."""
    values *= WINDOW_WEIGHTS
    lengths = np.sqrt(np.vecdot(values, values))
    # Clipping at a share of the length saves the first scaling, which the second would undo.
    ceilings = CEILING * lengths
    np.minimum(values, ceilings[:, None], out=values)
    scales = BYTE_SCALE / np.where(lengths > FLAT, np.sqrt(np.vecdot(values, values)), np.float32(np.inf))
    values *= scales[:, None]
    sharp = np.flatnonzero(ceilings * scales > 255)  # few have a value that a byte cannot hold
    values[sharp] = np.minimum(values[sharp], 255)
    values += 0.5
    np.copyto(out, values, casting="unsafe")
