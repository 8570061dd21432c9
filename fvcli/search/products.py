"""Dot products of vectors, a tile at a time. The tiles depend on the shapes alone, and so do the bits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fvcli.encode.vectors import Vectors
from fvcli.engine.executor import Machine, Result, Work
from fvcli.progress import progress
from fvcli.search import code_search, on_card
from fvcli.search.operands import MAX_SIDE, Operands, has_values, numbers, overflow, scale_of, sides
from fvcli.search.top import Candidates, Highest, Scores, candidates

__all__ = ["Product", "sides", "square_kernel"]
READ_BYTES = 16384  # of each vector at once, so that a task's memory does not grow with their length
MAX_KEPT = 1 << 23  # scores: under a large --top, tiles have fewer rows


class Tile(NamedTuple):
    rows: range
    columns: range

    @property
    def mirror(self) -> Tile:
        return Tile(self.columns, self.rows)


@dataclass(frozen=True)
class Multiply:
    """The task that computes one tile, from the operands' own numbers: see `numbers`."""

    dtype: np.dtype
    of_empty: float = 0.0  # what an empty item scores with any other

    @np.errstate(all="ignore")
    def __call__(self, operands: Operands) -> np.ndarray:
        left, right, transpose = operands
        step = READ_BYTES // self.dtype.itemsize
        runs = [slice(start, min(start + step, left.length)) for start in range(0, left.length, step)]
        total, rows_in_use, columns_in_use = self._over(runs[0], left, right)
        for run in runs[1:]:
            term, rows, columns = self._over(run, left, right)
            total += term
            rows_in_use |= rows
            columns_in_use |= columns
        if not np.isfinite(total).all():
            raise overflow(left, right or left, self.dtype)
        total[~rows_in_use] = self.of_empty
        total[:, ~columns_in_use] = self.of_empty
        return total.T if transpose else total

    def _over(self, run: slice, left: Vectors, right: Vectors | None) -> tuple[np.ndarray, ...]:
        """The part of the dot products that a run of the values gives, and who has any values there."""
        first = numbers(left, run).astype(self.dtype, copy=False)
        # Given one array twice, BLAS computes only half of the square.
        second = numbers(right, run).astype(self.dtype, copy=False) if right else first
        return first @ second.T, has_values(first), has_values(second)


@dataclass(frozen=True)
class Select:
    """The task that computes one tile, and returns only the scores that could be among a row's `top`."""

    dtype: np.dtype
    top: int

    def __call__(self, work: tuple[Operands, np.ndarray]) -> Candidates:
        operands, floors = work
        return candidates(Multiply(self.dtype, of_empty=-np.inf)(operands), floors, self.top)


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
        if self._on_card:
            for rows, columns, values in self._card.tiles(row_sides):
                yield Tile(rows, columns), self._scaled(values)
            return
        tiles = self._tiles(row_sides, MAX_SIDE)
        mirrored = set()
        if not self.right:
            mirrored = {
                tile for tile in tiles if tile.columns in row_sides and tile.columns.start > tile.rows.start
            }
        needed = [tile for tile in tiles if tile.mirror not in mirrored]
        needed.sort(key=lambda tile: tile.rows == tile.columns)  # those take half as long, so they go last
        task = Multiply(self.dtype)
        for tile, products in self._map(task, needed, self._operands, self._task_bytes(row_sides)):
            values = self._scaled(products)
            yield tile, values
            if tile in mirrored:
                yield tile.mirror, values.T

    def in_memory(self) -> np.ndarray:
        """The whole matrix, which the caller counts in `held`."""
        count = len(self.left.rows)
        matrix = np.empty((count, len(self.columns.rows)), self.dtype)
        for (rows, columns), values in self.symmetric_tiles(sides(count)):
            matrix[rows.start : rows.stop, columns.start : columns.stop] = values
        return matrix

    def nearest(self, row_sides: list[range], top: int) -> Iterator[Scores]:
        """Each row's `top` highest scores and their columns, a few rows at a time, in order.

        An empty item has no neighbour, and is nobody's.
        """
        found = self._card.nearest(row_sides, top) if self._on_card else self._nearest(row_sides, top)
        return (Scores(self._scaled(values), indices) for values, indices in found)

    @property
    def _on_card(self) -> bool:
        return self.machine.backend.name == "cuda"

    @property
    def _card(self) -> on_card.CardProduct:
        return on_card.CardProduct(self.left, self.right, self.machine, self.dtype, self.held)

    def _scaled(self, products: np.ndarray) -> np.ndarray:
        scale = scale_of(self.left) * scale_of(self.columns)
        return products if scale == 1 else np.multiply(products, scale, dtype="f8").astype(self.dtype)

    def _nearest(self, row_sides: list[range], top: int) -> Iterator[Scores]:
        most_rows = max(MAX_KEPT // top, 1)
        row_sides = [side[cut.start : cut.stop] for side in row_sides for cut in sides(len(side), most_rows)]
        rows = max(map(len, row_sides), default=0)
        task: Callable[[tuple[Operands, np.ndarray]], Candidates] = Select(self.dtype, top)
        width = MAX_SIDE
        task_bytes = self._task_bytes(row_sides, top)
        operands = self._operands
        if search := code_search.task_for(self.left, self.columns, top):
            # Whole numbers give the same sums in any order, so these tiles can follow the threads.
            width = search.width(len(self.columns.rows), tasks=self.machine.threads / max(len(row_sides), 1))
            task, task_bytes, operands = search, search.task_bytes(rows, width), self._both_operands
        held = Highest.bytes_for(rows, top, MAX_SIDE, self.dtype)
        floors: dict[range, np.ndarray] = {}  # of the side that is being gathered, as they are now

        def work(tile: Tile) -> tuple[Operands, np.ndarray]:
            """Made only just before it runs. Its floors decide how long it takes, but not the result."""
            none_yet = np.full(len(tile.rows), -np.inf, self.dtype)
            return operands(tile), floors.get(tile.rows, none_yet)

        results = self._map(task, self._tiles(row_sides, width), work, task_bytes, held)
        for side, of_side in groupby(results, key=lambda result: result[0].rows):
            best = Highest(len(side), top, width, self.dtype)
            for tile, found in of_side:
                best.add(found, tile.columns.start)
                floors[side] = best.floors
            yield from best.pieces()
            del best, floors[side]  # before the next ones are made

    def _tiles(self, row_sides: list[range], width: int) -> list[Tile]:
        column_sides = sides(len(self.columns.rows), width)
        return [Tile(rows, columns) for rows in row_sides for columns in column_sides]

    def _task_bytes(self, row_sides: list[range], top: int = 0) -> int:
        rows = max(map(len, row_sides), default=1)
        columns = min(len(self.columns.rows), MAX_SIDE)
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

    def _both_operands(self, tile: Tile) -> Operands:
        return Operands(self.left.part(tile.rows), self.columns.part(tile.columns))

    def _operands(self, tile: Tile) -> Operands:
        if self.right:
            return self._both_operands(tile)
        if tile.rows == tile.columns:
            return Operands(self.left.part(tile.rows), None)
        # Below the diagonal, do the very product of the tile above it, so that the kernel is symmetric.
        first, second = sorted(tile, key=lambda side: side.start)
        return Operands(self.left.part(first), self.left.part(second), transpose=first != tile.rows)


def square_kernel(vectors: Vectors, machine: Machine) -> np.ndarray:
    """In memory, and in float64."""
    count = len(vectors.rows)
    in_double = replace(machine, backend=machine.backend.in_double())
    return Product(vectors, None, in_double, held=8 * count * count).in_memory()
