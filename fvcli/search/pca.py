"""The principal axes of vectors that may be too many and too long to hold.

Let X (items, F) be the vectors less their mean, and A be X or its transpose, whichever has fewer columns.
The square A'A has the same leading eigenvalues either way. Its eigenvectors are the axes if A is X. If not,
they are the weights with which the vectors add up to the axes. So the memory follows the shorter side.

The method depends on the shapes alone, and so do the bits.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations_with_replacement

import numpy as np
from threadpoolctl import threadpool_limits

from fvcli.batch import Rows
from fvcli.encode.codes import rotation
from fvcli.encode.vectors import PIECE_VALUES, Vectors
from fvcli.engine.executor import Executor, Machine
from fvcli.errors import FvError
from fvcli.mixture.axes import leading_axes, with_fixed_signs
from fvcli.mixture.moments import Moments, total
from fvcli.progress import progress
from fvcli.search.operands import sides

log = logging.getLogger("fvcli")
SIDE = 1024  # of a tile of A
TILE_BYTES = 20 * SIDE * SIDE  # as it is read, and centred in float64
MAX_EXACT = 2500  # columns of A, whose square then takes 50 MB
TOLERANCE = 1e-3  # the iteration ends once no variance grows by this share of itself
MAX_PASSES = 40
NEGLIGIBLE = 1e-12  # of the largest eigenvalue: anything smaller is rounding


@dataclass(frozen=True)
class Centred:
    """The matrix A, which is read a tile at a time."""

    vectors: Vectors
    mean: np.ndarray  # (F,)
    scatter: float  # the sum of A's squares

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, vectors: Vectors, machine: Machine) -> Centred:
        length = vectors.length
        parts = vectors.parts(max(PIECE_VALUES // length, 1))
        with (
            machine.executor(24 * max(PIECE_VALUES, length) + 48 * length, held=80 * length) as executor,
            progress("mean", len(vectors.rows), "vectors") as advance,
        ):

            def counted(moments: Moments) -> Moments:
                advance(int(moments.mass[0]))
                return moments

            moments = total(map(counted, executor.map(_moments_of, parts)))
        scatter = float(moments.scatter.sum())
        if not scatter:
            raise FvError(f"{vectors.file}: all its vectors are the same, so they have no axes")
        if not math.isfinite(scatter):
            raise FvError(f"{vectors.file}: its variance is beyond the range of float64", "Rescale it.")
        return cls(vectors, moments.mean[0], scatter)

    @property
    def transposed(self) -> bool:
        return self.vectors.length > len(self.vectors.rows)

    @property
    def width(self) -> int:
        return min(self.vectors.length, len(self.vectors.rows))

    @property
    def row_sides(self) -> list[range]:
        return sides(max(self.vectors.length, len(self.vectors.rows)), SIDE)

    @property
    def column_sides(self) -> list[range]:
        return sides(self.width, SIDE)

    def tile(self, rows: range, columns: range, dtype: np.dtype) -> np.ndarray:
        items, places = (columns, rows) if self.transposed else (rows, columns)
        values = self.vectors.part(items).read(_slice(places))
        # It subtracts in float64 whatever the type, since a rounded mean would make an axis of its own.
        centred = np.subtract(values, self.mean[_slice(places)], out=np.empty(values.shape, dtype))
        return centred.T if self.transposed else centred

    def times(self, matrix: np.ndarray, rows: range) -> np.ndarray:
        """A[rows] @ matrix, in the type of `matrix` (width, n)."""
        return total(self.tile(rows, side, matrix.dtype) @ matrix[_slice(side)] for side in self.column_sides)

    def square_times(self, basis: np.ndarray, rows: range) -> tuple[np.ndarray, np.ndarray]:
        """For the basis Q, the parts of A'AQ and of Q'A'AQ that the `rows` of A give."""
        inner = self.times(basis, rows)
        product = np.empty(basis.shape, basis.dtype)
        for side in self.column_sides:
            product[_slice(side)] = self.tile(rows, side, basis.dtype).T @ inner
        # Taken from `product`, in float32, the second would lose every eigenvalue under 1e-7 of the largest.
        inner = inner.astype(np.float64)
        return product, inner.T @ inner


@np.errstate(all="ignore")
def _moments_of(vectors: Vectors) -> Moments:
    (values,) = vectors.pieces()
    return Moments.of_rows(Rows(values), full=False)


class Passes:
    """The passes over A, on the threads."""

    def __init__(self, centred: Centred, executor: Executor) -> None:
        self.centred = centred
        self.executor = executor

    @staticmethod
    def of(centred: Centred, executor: Executor, machine: Machine) -> Passes:
        if machine.backend.name == "cuda":
            return CardPasses(centred, executor, machine.backend.device)
        return Passes(centred, executor)

    def square(self) -> np.ndarray:
        """A'A in float64, with at least its upper half filled."""
        centred = self.centred
        dtype = np.dtype("f8")

        def multiply(work: tuple[range, range, range]) -> np.ndarray:
            rows, first, second = work
            left = centred.tile(rows, first, dtype)
            return left.T @ (left if first == second else centred.tile(rows, second, dtype))

        upper_tiles = list(combinations_with_replacement(centred.column_sides, 2))
        works = [(rows, first, second) for rows in centred.row_sides for first, second in upper_tiles]
        square = np.zeros((centred.width, centred.width))
        with progress("PCA", len(works), "tiles") as advance:
            for (_, first, second), product in zip(works, self.executor.map(multiply, works), strict=True):
                square[_slice(first), _slice(second)] += product
                advance(1)
        return square

    def square_times(self, basis: np.ndarray, step: str) -> tuple[np.ndarray, np.ndarray]:
        """For the basis Q, A'AQ and Q'A'AQ."""
        row_sides = self.centred.row_sides
        product = np.zeros(basis.shape, basis.dtype)
        square = np.zeros((basis.shape[1], basis.shape[1]))
        with progress(step, len(row_sides), "tiles") as advance:
            for parts in self.executor.map(partial(self.centred.square_times, basis), row_sides):
                product += parts[0]
                square += parts[1]
                advance(1)
        return product, square

    def times(self, matrix: np.ndarray) -> Iterator[np.ndarray]:
        """A @ matrix, for each of the row sides."""
        return self.executor.map(partial(self.centred.times, matrix), self.centred.row_sides)

    def orthonormal(self, matrix: np.ndarray) -> np.ndarray:
        import scipy.linalg

        return scipy.linalg.qr(matrix, mode="economic", overwrite_a=True, check_finite=False)[0]


class CardPasses(Passes):
    """The same on a card. The threads only read and centre."""

    def __init__(self, centred: Centred, executor: Executor, device: str) -> None:
        from fvcli.backends.cuda.products import CardMatrix

        super().__init__(centred, executor)
        shape = (centred.row_sides[-1].stop, centred.width)
        self._matrix = CardMatrix(device, shape, self._tiles)

    def _tiles(self, dtype: np.dtype) -> Iterator[np.ndarray]:
        works = [(rows, columns) for rows in self.centred.row_sides for columns in self.centred.column_sides]
        with progress("PCA", len(works), "tiles") as advance:
            for tile in self.executor.map(lambda work: self.centred.tile(*work, dtype), works):
                advance(1)
                yield tile

    def square(self) -> np.ndarray:
        return self._matrix.square()

    def square_times(self, basis: np.ndarray, step: str) -> tuple[np.ndarray, np.ndarray]:
        return self._matrix.square_times(basis)

    def times(self, matrix: np.ndarray) -> Iterator[np.ndarray]:
        return self._matrix.times(matrix)

    def orthonormal(self, matrix: np.ndarray) -> np.ndarray:
        return self._matrix.orthonormal(matrix)


def _slice(side: range) -> slice:
    return slice(side.start, side.stop)


def leading_eigenvectors(centred: Centred, count: int, machine: Machine) -> tuple[np.ndarray, np.ndarray]:
    """The `count` largest eigenvalues of A'A, falling, and their eigenvectors (width, count)."""
    # With that many axes, the iteration would hold about as much as the whole square.
    exact = centred.width <= max(MAX_EXACT, 4 * count)
    values, vectors = (_exactly if exact else _by_iteration)(centred, count, machine)
    rank = np.count_nonzero(values > NEGLIGIBLE * values[0])
    if rank < count:
        cause = f"{centred.vectors.file}: its vectors vary along only {rank} axes"
        raise FvError(cause, f"Give -d {rank} or less, or fit on more varied vectors.")
    return values, vectors


def _exactly(centred: Centred, count: int, machine: Machine) -> tuple[np.ndarray, np.ndarray]:
    """From the whole square, which one pass adds up."""
    held = centred.mean.nbytes + 8 * centred.width * (centred.width + 2 * count)
    with machine.executor(3 * TILE_BYTES, held=held) as executor:
        return leading_axes(Passes.of(centred, executor, machine).square(), count)


def _by_iteration(centred: Centred, count: int, machine: Machine) -> tuple[np.ndarray, np.ndarray]:
    """By subspace iteration: each pass multiplies a basis by A'A, and so turns it to the leading axes.

    The error of axis i shrinks in each pass by the ratio of the largest eigenvalue outside the basis to its
    own. Two things make that ratio small. The basis has spare columns. And half of its least eigenvalue is
    subtracted from A'A, which centres the unwanted ones on zero.
    """
    size = count + max(count // 2, 32)
    # A'A is of the size of the scatter, which must be well within the range of the type.
    dtype = centred.vectors.dtype if 1e-20 < centred.scatter < 1e30 else np.dtype("f8")
    result_bytes = size * (centred.width * dtype.itemsize + 8 * size)
    # The basis, its product and their next versions; and a task's result, with two that wait for their turn.
    held = centred.mean.nbytes + 4 * result_bytes
    with machine.executor(TILE_BYTES + 16 * SIDE * size + 3 * result_bytes, held=held) as executor:
        passes = Passes.of(centred, executor, machine)
        start = np.random.default_rng(0).standard_normal((centred.width, size), np.float32)
        basis = passes.orthonormal(start.astype(dtype, copy=False))
        del start
        earlier = np.zeros(count)
        for number in range(1, MAX_PASSES + 1):
            product, square = passes.square_times(basis, f"PCA, pass {number}")
            # The best estimates within the basis: the eigenvectors of A'A as it acts there.
            values, turn = leading_axes(square, size)
            turn = turn.astype(dtype)
            real = np.flatnonzero(values[:count] > NEGLIGIBLE * values[0])
            growth = np.max(1 - earlier[real] / values[real], initial=0)
            log.debug("pass %d: the variances grew by at most %.3g of themselves", number, growth)
            if growth < TOLERANCE or number == MAX_PASSES:
                break
            earlier = values
            product -= float(max(values[-1], 0) / 2) * basis
            del basis
            basis = passes.orthonormal(product @ turn)
        if growth >= TOLERANCE:
            log.warning("after %d passes, a variance still grows by %.1f%% a pass", number, 100 * growth)
        return values[:count], with_fixed_signs((basis @ turn[:, :count]).astype(np.float64))


def projection_weights(
    centred: Centred,
    values: np.ndarray,
    vectors: np.ndarray,
    machine: Machine,
    *,
    whiten: float,
    rotate: bool,
) -> np.ndarray:
    """(width, d): the transpose of the projection. Or, if A is transposed, what A turns into that."""
    count = len(values)
    machine.admit(held=centred.mean.nbytes + 3 * vectors.nbytes + (24 * count**2 if rotate else 0))
    # reduce returns to unit length, so only the ratios of the scales matter.
    scales = (values / values[0]) ** (-whiten / 2)
    if centred.transposed:
        scales /= np.sqrt(values)  # the length of the axis A u is sqrt(u' A'A u)
    weights = vectors * scales
    with threadpool_limits(1):
        return weights @ rotation(count) if rotate else weights


def projection_tiles(
    centred: Centred, weights: np.ndarray, machine: Machine
) -> Iterator[tuple[int, np.ndarray]]:
    """The projection (d, F), a few columns at a time, with the number of the first."""
    if not centred.transposed:
        yield from ((side.start, weights[_slice(side)].T) for side in centred.column_sides)
        return
    task_bytes = TILE_BYTES + 6 * 8 * SIDE * weights.shape[1]
    with (
        machine.executor(task_bytes, held=centred.mean.nbytes + 2 * weights.nbytes) as executor,
        progress("axes", len(centred.row_sides), "tiles") as advance,
    ):
        results = Passes.of(centred, executor, machine).times(weights)
        for side, tile in zip(centred.row_sides, results, strict=True):
            yield side.start, tile.T
            advance(1)
