""".fvecs, .bvecs and .ivecs: each row is an int32 D, then D values."""

from __future__ import annotations

import numpy as np

from fvcli.containers.arrays import Container, Index, Stored, read_plain
from fvcli.containers.source import DAMAGED, Source
from fvcli.errors import FvError

TYPES = {".fvecs": "<f4", ".bvecs": "u1", ".ivecs": "<i4"}


class Vecs(Container):
    def __init__(self, source: Source, suffix: str) -> None:
        super().__init__(source)
        self.description = suffix
        with source.open() as file:
            self._dims = int.from_bytes(file.read(4), "little", signed=True)
        dtype = np.dtype(TYPES[suffix])
        row_bytes = 4 + self._dims * dtype.itemsize
        if self._dims <= 0 or source.size % row_bytes:
            cause = (
                f"it is truncated or not {suffix}: {source.size} bytes are not rows of {self._dims} values"
            )
            raise FvError(cause, DAMAGED)
        self._bytes = Stored(source, "", (source.size // row_bytes, row_bytes), np.dtype("u1"), offset=0)
        self.stored = {"": Stored(source, "", (source.size // row_bytes, self._dims), dtype)}

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        rows = read_plain(self._bytes, (index[0], self._bytes.whole[1]))
        claimed = rows[:, :4].copy().view("<i4")[:, 0]
        for row in np.flatnonzero(claimed != self._dims)[:1]:
            raise FvError(
                f"row {index[0].start + row} claims {claimed[row]} values, not {self._dims}", DAMAGED
            )
        return rows[:, 4:].copy().view(stored.dtype)[:, index[1]]
