"""Dot products of vectors, a tile at a time. The tiles depend on the shapes alone, and so do the bits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fvcli.backends import Backend
from fvcli.encode.vectors import Vectors
from fvcli.engine.executor import Machine, Result, Work
from fvcli.errors import FvError
from fvcli.progress import progress
from fvcli.search.top import Candidates, Highest, Scores, candidates

MOST_SIDE = 1280  # vectors on each side of a tile
READ_BYTES = 16384  # of each vector at once, so that a task's memory does not grow with their length
MOST_KEPT = 1 << 23  # scores: under a large --top, tiles have fewer rows


class Tile(NamedTuple):
    rows: range
    columns: range

    @property
    def mirror(self) -> Tile:
        return Tile(self.columns, self.rows)


class Operands(NamedTuple):
    left: Vectors
    right: Vectors | None  # None for the left's own square
    transpose: bool = False


def sides(count: int, most: int = MOST_SIDE) -> list[range]:
    """The fewest runs of at most `most` that cover `count` things, all of nearly one length."""
    step = math.ceil(count / math.ceil(count / most))
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


@dataclass(frozen=True)
class Multiply:
    """The task that computes one tile."""

    backend: Backend
    dtype: np.dtype

    @np.errstate(all="ignore")
    def __call__(self, operands: Operands) -> np.ndarray:
        left, right, transpose = operands
        step = READ_BYTES // self.dtype.itemsize
        runs = [slice(start, min(start + step, left.length)) for start in range(0, left.length, step)]
        total = self._over(runs[0], left, right)
        for columns in runs[1:]:
            total += self._over(columns, left, right)
        if not np.isfinite(total).all():
            left.require_finite()
            (right or left).require_finite()
            raise FvError(f"{left.file}: the dot products overflow {self.dtype}", "Add --precision double.")
        return total.T if transpose else total

    def _over(self, columns: slice, left: Vectors, right: Vectors | None) -> np.ndarray:
        """The part of the dot products that some of the vectors' values give."""
        first = left.read(columns).astype(self.dtype, copy=False)
        # Given one array twice, BLAS computes only half of the square.
        second = right.read(columns).astype(self.dtype, copy=False) if right else first
        product = np.empty((len(first), len(second)), self.dtype)
        self.backend.dot_products(first, second, product)
        return product


@dataclass(frozen=True)
class Select:
    """The task that computes one tile, and returns only the scores that could be among a row's `top`."""

    multiply: Multiply
    top: int

    def __call__(self, work: tuple[Operands, np.ndarray]) -> Candidates:
        operands, floors = work
        return candidates(self.multiply(operands), floors, self.top)


@dataclass(frozen=True)
class Product:
    """left @ right.T. Its methods take the tiles' rows as `row_sides`: `sides`, or a shard's run of them."""

    left: Vectors
    right: Vectors | None  # None for the square kernel
    machine: Machine
    held: int = 0  # the bytes that the caller keeps meanwhile

    @property
    def columns(self) -> Vectors:
        return self.right or self.left

    @property
    def dtype(self) -> np.dtype:
        if self.machine.backend.double:
            return np.dtype("f8")
        return np.promote_types(self.left.dtype, self.columns.dtype)

    def symmetric_tiles(self, row_sides: list[range]) -> Iterator[tuple[Tile, np.ndarray]]:
        """Every tile, in no order. One whose mirror image is among them is computed once."""
        tiles = self._tiles(row_sides)
        mirrored = set()
        if not self.right:
            mirrored = {
                tile for tile in tiles if tile.columns in row_sides and tile.columns.start > tile.rows.start
            }
        needed = [tile for tile in tiles if tile.mirror not in mirrored]
        needed.sort(key=lambda tile: tile.rows == tile.columns)  # those take half as long, so they go last
        task = Multiply(self.machine.backend, self.dtype)
        for tile, values in self._map(task, needed, self._operands, self._task_bytes(row_sides)):
            yield tile, values
            if tile in mirrored:
                yield tile.mirror, values.T

    def nearest(self, row_sides: list[range], top: int) -> Iterator[Scores]:
        """Each row's `top` highest scores and their columns, a few rows at a time, in order."""
        most_rows = max(MOST_KEPT // top, 1)
        row_sides = [side[cut.start : cut.stop] for side in row_sides for cut in sides(len(side), most_rows)]
        rows = max(map(len, row_sides), default=0)
        task = Select(Multiply(self.machine.backend, self.dtype), top)
        held = Highest.bytes_for(rows, top, MOST_SIDE, self.dtype)
        floors: dict[range, np.ndarray] = {}  # of the side that is being gathered, as they are now

        def work(tile: Tile) -> tuple[Operands, np.ndarray]:
            """Made only just before it runs. Its floors decide how long it takes, but not the result."""
            none_yet = np.full(len(tile.rows), -np.inf, self.dtype)
            return self._operands(tile), floors.get(tile.rows, none_yet)

        results = self._map(task, self._tiles(row_sides), work, self._task_bytes(row_sides, top), held)
        for side, of_side in groupby(results, key=lambda result: result[0].rows):
            best = Highest(len(side), top, MOST_SIDE, self.dtype)
            for tile, found in of_side:
                best.add(found, tile.columns.start)
                floors[side] = best.floors
            yield from best.pieces()
            del best, floors[side]  # before the next ones are made

    def _tiles(self, row_sides: list[range]) -> list[Tile]:
        column_sides = sides(len(self.columns.rows))
        return [Tile(rows, columns) for rows in row_sides for columns in column_sides]

    def _task_bytes(self, row_sides: list[range], top: int = 0) -> int:
        rows = max(map(len, row_sides), default=1)
        columns = min(len(self.columns.rows), MOST_SIDE)
        size = self.dtype.itemsize
        # Each operand may exist as it was read and as it was joined or converted.
        operands = 2 * (rows + columns) * min(self.left.length * size, READ_BYTES)
        # The sum, the term being added to it, and the results that wait for their turn.
        tiles = 5 * rows * columns * size
        selecting = rows * (columns * 32 + min(top, columns) * 40) if top else 0
        return operands + tiles + selecting

    def _map(
        self,
        task: Callable[[Work], Result],
        tiles: list[Tile],
        work_of: Callable[[Tile], Work],
        task_bytes: int,
        held: int = 0,
    ) -> Iterator[tuple[Tile, Result]]:
        sources = [self.left.matrix.source, self.columns.matrix.source]
        with (
            self.machine.executor(task_bytes, sources, held=self.held + held) as executor,
            progress("kernel", len(tiles), "tiles") as advance,
        ):
            for tile, result in zip(tiles, executor.map(task, map(work_of, tiles)), strict=True):
                advance(1)
                yield tile, result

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
    in_double = replace(machine, backend=machine.backend.in_double())
    product = Product(vectors, None, in_double, held=8 * count * count)
    kernel = np.empty((count, count))
    for (rows, columns), values in product.symmetric_tiles(sides(count)):
        kernel[rows.start : rows.stop, columns.start : columns.stop] = values
    return kernel
