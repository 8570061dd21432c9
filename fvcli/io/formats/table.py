"""Text tables of numbers, each parsed once and then read from TMPDIR."""

from __future__ import annotations

from functools import cache, lru_cache
from itertools import chain

import numpy as np

from fvcli.io import text
from fvcli.io.arrays import Container, Index, Stored, read_plain
from fvcli.io.formats.table_body import FLOAT, Body
from fvcli.io.formats.table_header import Header
from fvcli.io.source import Source, Spool

SUFFIXES = (".csv", ".tsv", ".txt")


def has_suffix(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(SUFFIXES)


@cache
def shared_spool() -> Spool:
    """One for all tables, since a job may have more of them than it can hold files open."""
    return Spool("tables")


@lru_cache(maxsize=16)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """One copy of a header, however many tables have it."""
    return names


class Table(Container):
    """It holds `descriptors` and, where the user named their columns, `weights`, `labels` and `groups`."""

    description = "text table"
    fixed_axes = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        batches = text.batches(source)
        first_batch = next(batches, [])
        header = Header(first_batch, source.columns)
        if not header.width:
            self.add("descriptors", (0, 0), FLOAT)
            return
        body = Body(header, first_batch[header.line - 1] if header.names else None, source.columns)
        self.column_names = _shared(body.column_names)
        for row in header.titles:
            self.add_texts(f"title on line {row.line}", [])
        if body.has_row_names:
            self.add_texts("row names in column 0", [])

        self._spool = shared_spool()
        offset = self._spool.size
        for numbers, texts in map(body.parse, chain([first_batch[header.line :]], batches)):
            self._spool.write(numbers.tobytes())
            for key, cells in zip(body.texts_at, texts, strict=True):
                labels = {cell: text.label(cell) for cell in set(cells)}
                self.add_texts(key, [labels[cell] for cell in cells])

        width = len(body.numbers_at)
        weighted = source.columns.weight is not None
        self._copy = Stored(self._spool.source, "", (body.rows, width), FLOAT, offset)
        self.add("descriptors", (body.rows, width - weighted), FLOAT)
        if weighted:
            self.add("weights", (body.rows, 1), FLOAT)

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        rows = read_plain(self._copy, (index[0], self._copy.whole[1]))
        return rows[:, -1:] if stored.key == "weights" else rows[:, index[1]]
