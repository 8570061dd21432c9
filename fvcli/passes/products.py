"""Dot products of vectors, a tile at a time. The tiles depend on the shapes alone, and so do the bits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fvcli.backends import Backend
from fvcli.engine.executor import Machine
from fvcli.errors import FvError
from fvcli.kinds.vectors import Vectors
from fvcli.progress import progress

MOST_SIDE, STRIP_BYTES = (
    1280,
    16384,
)  # a task holds two strips of that many bytes from each of that many vectors


class Tile(NamedTuple):
    rows: range
    columns: range


class Operands(NamedTuple):
    left: Vectors
    right: Vectors | None  # None for the left's own square
    transpose: bool = False


def sides(count: int) -> list[range]:
    """Runs of nearly one length."""
    step = -(-count // -(-count // MOST_SIDE))
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


@dataclass(frozen=True)
class Multiply:
    backend: Backend
    dtype: np.dtype
    top: int | None = None  # keep only each row's highest scores

    @np.errstate(all="ignore")
    def __call__(self, operands: Operands) -> tuple[np.ndarray, np.ndarray | None]:
        left, right, transpose = operands
        total = np.zeros((len(left.rows), len((right or left).rows)), self.dtype)
        product, step = np.empty_like(total), STRIP_BYTES // self.dtype.itemsize
        for start in range(0, left.length, step):
            strip = slice(start, min(start + step, left.length))
            first = left.read(strip).astype(self.dtype, copy=False)
            self.backend.dot_products(
                first, right.read(strip).astype(self.dtype, copy=False) if right else first, product
            )
            total += product
        if not np.isfinite(total).all():
            for vectors in (left, right or left):
                for _ in vectors.blocks():  # names the vector that is not finite, if one is
                    pass
            raise FvError(f"{left.file}: the dot products overflow {self.dtype}", "Add --precision double.")
        total = total.T if transpose else total
        return highest(total, np.arange(total.shape[1])[None], self.top) if self.top else (total, None)


def highest(scores: np.ndarray, indices: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's `count` highest scores, falling, and their indices. Ties go to the earlier."""
    count = min(count, scores.shape[1])
    least = np.partition(scores, -count, axis=1)[:, -count, None]
    above, level = scores > least, scores == least
    chosen = above | (
        level & (level.cumsum(axis=1, dtype=np.int32) <= count - above.sum(axis=1, keepdims=True))
    )
    scores, indices = (np.broadcast_to(a, chosen.shape)[chosen].reshape(-1, count) for a in (scores, indices))
    order = np.argsort(-scores, axis=1, kind="stable")
    return np.take_along_axis(scores, order, 1), np.take_along_axis(indices, order, 1)


@dataclass(frozen=True)
class Product:
    left: Vectors
    right: Vectors | None  # None for the square kernel
    machine: Machine

    @property
    def columns(self) -> Vectors:
        return self.right or self.left

    @property
    def dtype(self) -> np.dtype:
        return (
            np.dtype("f8")
            if self.machine.backend.double
            else np.promote_types(self.left.dtype, self.columns.dtype)
        )

    def tiles(self, bands: list[range]) -> list[Tile]:
        return [Tile(rows, columns) for rows in bands for columns in sides(len(self.columns.rows))]

    def compute(
        self, tiles: list[Tile], top: int | None = None
    ) -> Iterator[tuple[Tile, np.ndarray, np.ndarray | None]]:
        side = min(max(len(self.left.rows), len(self.columns.rows)), MOST_SIDE)
        needed = side * (3 * STRIP_BYTES + 5 * side * self.dtype.itemsize)
        sources = [self.left.matrix.source, self.columns.matrix.source]
        multiply = Multiply(self.machine.backend, self.dtype, top)
        with (
            self.machine.executor(needed, sources) as executor,
            progress("kernel", len(tiles), "tiles") as advance,
        ):
            for tile, result in zip(tiles, executor.map(multiply, map(self._operands, tiles)), strict=True):
                advance(1)
                yield tile, result[0], result[1]

    def symmetric_tiles(self, bands: list[range]) -> Iterator[tuple[Tile, np.ndarray]]:
        """Every tile of the `bands`. One whose mirror image is among them is computed once."""
        tiles = self.tiles(bands)
        mirrored = (
            set()
            if self.right
            else {t for t in tiles if t.columns in bands and t.columns.start > t.rows.start}
        )
        needed = [tile for tile in tiles if Tile(tile.columns, tile.rows) not in mirrored]
        needed.sort(key=lambda tile: tile.rows == tile.columns)  # those take half as long, so they go last
        for tile, values, _ in self.compute(needed):
            yield tile, values
            if tile in mirrored:
                yield Tile(tile.columns, tile.rows), values.T

    def _operands(self, tile: Tile) -> Operands:
        if self.right:
            return Operands(self.left.part(tile.rows), self.right.part(tile.columns))
        if tile.rows == tile.columns:
            return Operands(self.left.part(tile.rows), None)
        # Below the diagonal, do the very product of the tile above it, so that the kernel is symmetric.
        first, second = sorted(tile, key=lambda side: side.start)
        return Operands(self.left.part(first), self.left.part(second), transpose=first != tile.rows)


def square_kernel(vectors: Vectors, machine: Machine) -> np.ndarray:
    """In memory, and in float64."""
    count = len(vectors.rows)
    kernel, product = (
        np.empty((count, count)),
        Product(vectors, None, replace(machine, backend=machine.backend.in_double())),
    )
    for (rows, columns), values in product.symmetric_tiles(sides(count)):
        kernel[rows.start : rows.stop, columns.start : columns.stop] = values
    return kernel
