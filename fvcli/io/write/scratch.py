"""Matrices on disk that are filled first, and then read in order."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from xxhash import xxh3_64

from fvcli.errors import FvError
from fvcli.io.write.draft import write_all
from fvcli.io.write.publish import Output
from fvcli.progress import progress

PIECE_BYTES = 4 << 20


class Scratch:
    """Filled a tile at a time, in any order."""

    def __init__(self, file: IO[bytes], width: int, dtype: np.dtype) -> None:
        self.file = file
        self.width = width
        self.dtype = dtype

    def write(self, row: int, column: int, tile: np.ndarray) -> None:
        """Put the first value of `tile` at (`row`, `column`)."""
        tile = np.ascontiguousarray(tile, self.dtype)
        # A tile of whole rows lies in one run of the file.
        runs = [tile.ravel()] if tile.shape[1] == self.width else tile
        for i, run in enumerate(runs):
            position = ((row + i) * self.width + column) * self.dtype.itemsize
            write_all(self.file.fileno(), position, run.view(np.uint8).data)

    def pieces(self, rows: int) -> Iterator[np.ndarray]:
        """The first `rows` rows, a piece at a time."""
        with progress("write", rows) as advance:
            for data in self._read(rows):
                piece = np.frombuffer(data, self.dtype).reshape(-1, self.width)
                yield piece
                advance(len(piece))

    def _read(self, rows: int) -> Iterator[bytes]:
        row_bytes = self.width * self.dtype.itemsize
        step = max(PIECE_BYTES // row_bytes, 1)
        for start in range(0, rows, step):
            yield os.pread(self.file.fileno(), min(step, rows - start) * row_bytes, start * row_bytes)


class Journal(Scratch):
    """Filled in order, under a running checksum: its file has a name, so others can damage it."""

    def __init__(self, file: IO[bytes], width: int, dtype: np.dtype) -> None:
        super().__init__(file, width, dtype)
        self.rows = 0
        self._hash = xxh3_64()

    def append(self, piece: np.ndarray) -> None:
        piece = np.ascontiguousarray(piece, self.dtype)
        self.write(self.rows, 0, piece)
        self.rows += len(piece)
        self._hash.update(piece.ravel().view(np.uint8).data)

    def sync(self) -> tuple[int, int]:
        """Bring the rows to the disk. Returns what `restore` takes."""
        os.fsync(self.file.fileno())
        return self.rows, self._hash.intdigest()

    def restore(self, rows: int, checksum: int) -> bool:
        """Carry on after an earlier process's rows, if they are all still there."""
        found = xxh3_64()
        for data in super()._read(rows):
            found.update(data)
        if found.intdigest() != checksum:
            return False
        self.rows = rows
        self._hash = found
        return True

    def _read(self, rows: int) -> Iterator[bytes]:
        found = xxh3_64()
        for data in super()._read(rows):
            if len(data) % (self.width * self.dtype.itemsize):
                break
            found.update(data)
            yield data
        if found.digest() != self._hash.digest():
            raise FvError("the checkpoint was damaged while the job ran", "Run it again.")


@contextmanager
def unnamed_file(output: Output) -> Iterator[IO[bytes]]:
    """On the output's disk, because TMPDIR may be small."""
    with output.writing(), tempfile.TemporaryFile(dir=output.folder) as file:
        yield file


@contextmanager
def scratch_for(output: Output, width: int, dtype: np.dtype) -> Iterator[Scratch]:
    with unnamed_file(output) as file:
        yield Scratch(file, width, dtype)
