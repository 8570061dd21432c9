""".fvecs, .bvecs and .ivecs: each row is an int32 D, then D values."""

from __future__ import annotations

import numpy as np

from fvcli.errors import FvError
from fvcli.io.arrays import Container, Index, Stored, read_plain, suffix
from fvcli.io.source import DAMAGED, Source

TYPES = {".fvecs": "<f4", ".bvecs": "u1", ".ivecs": "<i4"}


class Vecs(Container):
    suffixes = tuple(TYPES)

    @staticmethod
    def recognises(head: bytes, source: Source) -> bool:
        # Nothing in the bytes tells the three apart.
        return suffix(source.name) in TYPES and not head.startswith(b"version https://git-lfs")

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.description = suffix(source.name)
        with source.open() as file:
            self._dims = int.from_bytes(file.read(4), "little", signed=True)
        dtype = np.dtype(TYPES[self.description])
        row_bytes = 4 + self._dims * dtype.itemsize
        if self._dims <= 0 or source.size % row_bytes:
            cause = f"{source.size} bytes are not rows of {self._dims} values"
            raise FvError(f"it is truncated or not {self.description}: {cause}", DAMAGED)
        rows = source.size // row_bytes
        self._bytes = Stored(source, "", (rows, row_bytes), np.dtype("u1"), offset=0)
        self.add("", (rows, self._dims), dtype)

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        rows = read_plain(self._bytes, (index[0], self._bytes.whole[1]))
        claimed = rows[:, :4].copy().view("<i4")[:, 0]
        if (wrong := claimed != self._dims).any():
            row = wrong.argmax()
            raise FvError(
                f"row {index[0].start + row} claims {claimed[row]} values, not {self._dims}", DAMAGED
            )
        return rows[:, 4:].copy().view(stored.dtype)[:, index[1]]
