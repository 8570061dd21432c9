"""A kernel, or its nearest items, read back to be scored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fvcli.errors import FvError
from fvcli.io.arrays import Container, Stored
from fvcli.io.containers import kind_of, read
from fvcli.io.item_table import ItemTable
from fvcli.io.source import DAMAGED, reading
from fvcli.search.scoring import Ranking

PIECE_VALUES = 1 << 18


@dataclass(frozen=True)
class Rankings:
    """The scores that each query, a row, gives the candidates, which are the columns."""

    scores: list[Stored]  # the kernel; or the neighbours' scores, and then their spare ones
    indices: list[Stored]  # of the neighbours, likewise
    queries: ItemTable
    candidates: ItemTable
    selves: np.ndarray  # each query's own column, or -1
    copies: list[np.ndarray]  # of the queries and of the candidates: see `copy_numbers`; empty if none

    @classmethod
    def of(cls, container: Container) -> Rankings:
        def arrays(*keys: str) -> list[Stored]:
            return [stored for key in keys if (stored := container.array(key))]

        with reading(container.source.name):
            queries, candidates = (
                ItemTable.read(container, container.texts(f"{side}names") or [], side)
                for side in ("row_", "column_")
            )
            if kind_of(container) == "kernel":
                scores, indices = arrays("kernel"), []
                shapes = [(len(queries), len(candidates))]
            else:
                scores, indices = arrays("scores", "spare_scores"), arrays("indices", "spare_indices")
                shapes = [(len(queries), stored.shape[-1]) for stored in indices if stored.size]
            selves = _selves(container, queries, candidates)
            copies = [read(stored).ravel() for stored in arrays("row_copies", "column_copies")]
            fitting = all([stored.shape for stored in some] == shapes for some in (scores, indices or scores))
            if not (
                scores
                and fitting
                and list(map(len, copies)) in ([], [len(queries), len(candidates)])
                and len(selves) == len(queries)
                and selves.max(initial=-1) < len(candidates)
            ):
                raise FvError("its matrix does not fit its names", DAMAGED)
        return cls(scores, indices, queries, candidates, selves, copies)

    @property
    def width(self) -> int:
        return sum(stored.shape[1] for stored in self.scores)

    @property
    def top(self) -> int | None:
        """The neighbours that were asked for, if they are fewer than the columns."""
        asked = self.scores[0].shape[1]
        return asked if asked < len(self.candidates) else None

    def of_rows(self, rows: Sequence[int]) -> Iterator[Ranking]:
        """For each of the `rows`, which must rise."""
        step = max(PIECE_VALUES // self.width, 1)
        places = np.asarray(rows)
        every_column = np.arange(len(self.candidates))
        for some in np.split(places, np.flatnonzero(np.diff(places // step)) + 1):
            scores, indices = self._read(slice(int(some[0]), int(some[-1]) + 1))
            for i in some - some[0]:
                if indices is None:
                    yield Ranking(scores[i], every_column, whole=True)
                    continue
                found = indices[i] >= 0
                whole = not found[-1] or self.width == len(self.candidates)
                yield Ranking(scores[i, found], indices[i, found], whole, spare=len(self.scores) > 1)

    def _read(self, rows: slice) -> tuple[np.ndarray, np.ndarray | None]:
        def side_by_side(arrays: list[Stored]) -> np.ndarray:
            return np.hstack([read(stored, (rows, stored.whole[1])) for stored in arrays])

        with reading(self.scores[0].source.name):
            scores = side_by_side(self.scores)
            indices = side_by_side(self.indices) if self.indices else None
            if not np.isfinite(scores if indices is None else scores[indices >= 0]).all():
                raise FvError(f"rows {rows.start} to {rows.stop - 1} hold NaN or infinity", DAMAGED)
            if indices is not None and indices.max() >= len(self.candidates):
                raise FvError("it names a neighbour that is not among its columns", DAMAGED)
        return scores, indices


def _selves(container: Container, queries: ItemTable, candidates: ItemTable) -> np.ndarray:
    if stored := container.array("row_selves"):
        return read(stored).ravel()
    # Earlier releases did not record them, and the vectors are not here to compare.
    columns = {name: column for column, name in enumerate(candidates.names)}
    return np.array([columns.get(name, -1) for name in queries.names], np.int64)
