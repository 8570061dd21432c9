"""Dot products under --backend cuda. The threads read ahead, and whole sides of a tile lie on the card."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fvcli.encode.vectors import Vectors
from fvcli.engine.executor import Machine
from fvcli.progress import progress
from fvcli.search.operands import numbers, overflow, sides
from fvcli.search.top import Scores

if TYPE_CHECKING:
    from torch import Tensor

    from fvcli.backends.cuda.products import Card

    Load = Callable[[Vectors, list[range]], Iterator[Tensor]]

MAX_DOWNLOAD = 1 << 22  # scores that come to the host at once


@dataclass(frozen=True)
class CardProduct:
    """What `Product` does, with scores that are not yet scaled."""

    left: Vectors
    right: Vectors | None
    machine: Machine
    dtype: np.dtype
    held: int

    @property
    def columns(self) -> Vectors:
        return self.right or self.left

    def tiles(self, row_sides: list[range]) -> Iterator[tuple[range, range, np.ndarray]]:
        """The rows, the columns and the values of every tile, in no order."""
        with self._opened() as (card, load):
            row_sides, column_sides = self._sides(card, row_sides)
            symmetric = not self.right and row_sides == column_sides
            with progress("kernel", sum(map(len, row_sides)), "rows") as advance:
                for number, rows in enumerate(row_sides):
                    (first,) = load(self.left, [rows])
                    others = column_sides[number + 1 :] if symmetric else column_sides
                    if symmetric:
                        yield from self._strips(card, rows, rows, card.product(first, first))
                    for columns, second in zip(others, load(self.columns, others), strict=True):
                        for strip, _, values in self._strips(
                            card, rows, columns, card.product(first, second)
                        ):
                            yield strip, columns, values
                            if symmetric:
                                yield columns, strip, values.T
                    advance(len(rows))

    def nearest(self, row_sides: list[range], top: int) -> Iterator[Scores]:
        with self._opened() as (card, load):
            row_sides, column_sides = self._sides(card, row_sides, most_rows=max(MAX_DOWNLOAD // top, 1))
            with progress("kernel", sum(map(len, row_sides)), "rows") as advance:
                for rows in row_sides:
                    (queries,) = load(self.left, [rows])
                    found = card.highest(queries, load(self.columns, column_sides), top)
                    if found is None:
                        raise overflow(self.left, self.columns, self.dtype)
                    yield Scores(*found)
                    advance(len(rows))

    def _sides(
        self, card: Card, row_sides: list[range], most_rows: int | None = None
    ) -> tuple[list[range], list[range]]:
        """The same rows, and all the columns, cut to the card's own size."""
        most = card.side(self.left.length)
        rows = range(row_sides[0].start, row_sides[-1].stop) if row_sides else range(0)
        cuts = sides(len(rows), min(most, most_rows or most)) if rows else []
        return [rows[cut.start : cut.stop] for cut in cuts], sides(len(self.columns.rows), most)

    def _strips(
        self, card: Card, rows: range, columns: range, tile: Tensor
    ) -> Iterator[tuple[range, range, np.ndarray]]:
        for cut in sides(len(rows), max(MAX_DOWNLOAD // len(columns), 1)):
            values = card.download(tile[cut.start : cut.stop])
            if not np.isfinite(values).all():
                raise overflow(self.left, self.columns, self.dtype)
            yield rows[cut.start : cut.stop], columns, values

    @contextmanager
    def _opened(self) -> Iterator[tuple[Card, Load]]:
        from fvcli.backends.cuda.products import Card

        card = Card(self.machine.backend.device, self.dtype)
        length = self.left.length
        step = self.left.piece_items
        count = max(len(self.left.rows), len(self.columns.rows))
        held = self.held + 24 * min(count**2, MAX_DOWNLOAD) + card.host_bytes(count, length)
        with self.machine.executor(4 * 8 * step * length, held=held) as executor:

            def load(vectors: Vectors, runs: list[range]) -> Iterator[Tensor]:
                """Each run of the vectors. The next is being read while one is in use."""
                pieces = executor.map(
                    numbers, (part for run in runs for part in vectors.part(run).parts(step))
                )
                return (card.load(pieces, len(run), length) for run in runs)

            yield card, load
