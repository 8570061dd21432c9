"""A matrix on disk that is filled in any order, and then read in order."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from fvcli.output.publish import Output
from fvcli.progress import progress

BLOCK_BYTES = 4 << 20


class Scratch:
    def __init__(self, file: IO[bytes], width: int, dtype: np.dtype) -> None:
        self.file, self.width, self.dtype = file, width, dtype

    def write(self, row: int, column: int, tile: np.ndarray) -> None:
        tile = np.ascontiguousarray(tile, self.dtype)
        for i, run in enumerate([tile.ravel()] if tile.shape[1] == self.width else tile):
            data, offset = run.view(np.uint8), ((row + i) * self.width + column) * self.dtype.itemsize
            while len(data):
                written = os.pwrite(self.file.fileno(), data.data, offset)
                data, offset = data[written:], offset + written

    def blocks(self, rows: int) -> Iterator[np.ndarray]:
        row_bytes = self.width * self.dtype.itemsize
        step = max(BLOCK_BYTES // row_bytes, 1)
        with progress("write", rows) as advance:
            for start in range(0, rows, step):
                count = min(step, rows - start)
                data = os.pread(self.file.fileno(), count * row_bytes, start * row_bytes)
                yield np.frombuffer(data, self.dtype).reshape(count, self.width)
                advance(count)


@contextmanager
def scratch_for(
    output: Output, width: int, dtype: np.dtype, kept: IO[bytes] | None = None
) -> Iterator[Scratch]:
    """The file that a checkpoint has `kept`, or an unlinked one on the output's disk."""
    # Not in TMPDIR, which may be small.
    with (
        output.writing(),
        kept or tempfile.TemporaryFile(dir=output.folder) as file,
    ):
        yield Scratch(file, width, dtype)
