"""Kaldi's matrices: in an archive (ark), or wherever the lines of a script file (scp) point.

An archive is a key, a space and a matrix, over and over. A binary matrix starts with a zero byte, `B`, and a
word for its type; one in text stands between brackets. Nothing else is read: no command is run, and the
pickles and sounds that other tools put in archives are refused.
"""

from __future__ import annotations

import os
import re
import struct
from dataclasses import dataclass, replace
from typing import IO

import numpy as np

from fvcli.errors import FvError
from fvcli.io import text
from fvcli.io.arrays import OPAQUE, Container, Index, Stored, read_plain, require_bytes, suffix
from fvcli.io.source import Source, corrupt, reading

PLAIN_TYPES = {b"FM": "<f4", b"DM": "<f8", b"FV": "<f4", b"DV": "<f8"}  # matrices and vectors
COMPRESSED_TYPES = {b"CM": "u1", b"CM2": "<u2", b"CM3": "u1"}
QUARTILE_CODES = (0, 64, 192, 255)  # in CM, the bytes that stand for a column's least, quartiles and most
MAX_KEY_BYTES = 4096
ARCHIVE_START = re.compile(rb"[^\s\0]+ (\0B| ?\[\s+[-0-9\]])")
LOCATION = re.compile(r"(?P<path>.+?)(:(?P<offset>[0-9]{1,18}))?(\[(?P<rows>[^,]*)(,(?P<columns>.*))?\])?")
COPY_FEATS = "Write plain matrices with Kaldi's copy-feats."


@dataclass(frozen=True)
class Matrix:
    """A binary matrix. If it is compressed, its codes map evenly onto `least` to `least + extent`."""

    codes: Stored
    least: float | None = None
    extent: float = 0
    quartiles: Stored | None = None  # (D, 4) such codes, between which each column's own are interpolated
    corner: tuple[int, int] = (0, 0)  # the first row and column that a script file takes

    def read(self, index: Index) -> np.ndarray:
        rows, columns = (
            slice(part.start + first, part.stop + first)
            for part, first in zip(index, self.corner, strict=True)
        )
        codes = read_plain(self.codes, (rows, columns))
        if self.least is None:
            return codes
        if self.quartiles is None:
            return self._spread(codes)
        quartiles = self._spread(read_plain(self.quartiles, (columns, slice(0, 4))))  # (D, 4)
        shares = np.stack([np.interp(range(256), QUARTILE_CODES, unit) for unit in np.eye(4)])  # (4, 256)
        levels = (quartiles[:, :, None] * shares).sum(axis=1).astype(np.float32)  # (D, 256)
        return levels[np.arange(len(levels)), codes]

    def _spread(self, codes: np.ndarray) -> np.ndarray:
        return (self.least + codes * (self.extent / np.iinfo(codes.dtype).max)).astype(np.float32)


class Ark(Container):
    description = "Kaldi archive"
    suffixes: tuple[str, ...] = (".ark",)
    fixed_axes = True
    keys_are_names = True
    sorted_by_name = False

    @staticmethod
    def recognises(head: bytes, source: Source) -> bool:
        return bool(ARCHIVE_START.match(head))

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._matrices: dict[str, Matrix] = {}
        self._list()

    def _list(self) -> None:
        with self.source.open() as file:
            while key := _word(file):
                self._add(key.decode(), _matrix(file, self.source))

    def _add(self, key: str, matrix: Matrix | np.ndarray, rows: str = "", columns: str = "") -> None:
        height, width = matrix.shape if isinstance(matrix, np.ndarray) else matrix.codes.shape
        # Kaldi forgives a last row up to two past the end, which rounding the times of a segment gives.
        index = (_range(rows, height, slack=3), _range(columns, width, slack=0))
        if isinstance(matrix, np.ndarray):
            self.keep(key, matrix[index])
            return
        shape = tuple(part.stop - part.start for part in index)
        if matrix.least is None and shape == (height, width) and matrix.codes.source is self.source:
            self.add(key, shape, matrix.codes.dtype, offset=matrix.codes.offset)
        else:
            self.add(key, shape, matrix.codes.dtype if matrix.least is None else np.dtype("f4"))
            self._matrices[key] = replace(matrix, corner=(index[0].start, index[1].start))

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        matrix = self._matrices.get(stored.key)
        return matrix.read(index) if matrix else super().read(stored, index)


class Scp(Ark):
    """Each line is a key and `PATH[:OFFSET][[ROWS,COLUMNS]]`. Paths are from the current folder."""

    description = "Kaldi script file"
    suffixes = ()

    @staticmethod
    def recognises(head: bytes, source: Source) -> bool:
        return suffix(source.name) == ".scp" or bool(re.match(rb"\S+ \S+\.ark:[0-9]+\S*\s", head))

    def _list(self) -> None:
        archives: dict[str, Source] = {}
        for line in text.entries(self.source):
            key, location = (*line.split(maxsplit=1), "")[:2]
            parts = LOCATION.fullmatch(location)
            if not parts or location.endswith("|"):
                raise FvError(
                    f"the line of {key!r} is a command or has no path; fvcli runs nothing", COPY_FEATS
                )
            path = parts["path"]
            if path not in archives and not os.path.isfile(path):
                problem = FvError(
                    f"its archive {path} is missing", "Run from where the script file was made."
                )
                self.add(key, (), OPAQUE, problem=problem)
                continue
            archive = archives[path] = archives.get(path) or Source.at(path)
            with reading(location), archive.open() as file:
                file.seek(int(parts["offset"] or 0))
                self._add(key, _matrix(file, archive), parts["rows"] or "", parts["columns"] or "")
        self.linked.update(archives)


def _range(written: str, length: int, slack: int) -> slice:
    """FIRST:LAST, with both included."""
    if written in ("", ":"):
        return slice(0, length)
    ends = re.fullmatch(r"([0-9]{1,18}):([0-9]{1,18})", written)
    if not ends or not int(ends[1]) <= int(ends[2]) < length + slack or int(ends[1]) >= length:
        raise FvError(f"the range {written} is not within 0:{length - 1}", "Mend that line.")
    return slice(int(ends[1]), min(int(ends[2]) + 1, length))


def _word(file: IO[bytes]) -> bytes:
    """The next word, with the file left after the space that ends it. Empty at the end of the file."""
    start = file.tell()
    ahead = file.read(MAX_KEY_BYTES)
    word = re.match(rb"\s*([^\s\0]+)[ \t]", ahead)
    if not word and ahead.strip():
        raise corrupt(f"no key or type at byte {start}")
    file.seek(start + (word.end() if word else 0))
    return word[1] if word else b""


def _matrix(file: IO[bytes], source: Source) -> Matrix | np.ndarray:
    """The matrix at the file's position, which moves past it. A vector is a matrix of one row."""

    def numbers(layout: str) -> tuple:
        require_bytes(file.tell() + struct.calcsize(layout), source.size)
        return struct.unpack(layout, file.read(struct.calcsize(layout)))

    def array(shape: tuple[int, ...], dtype: str, fortran: bool = False) -> Stored:
        if min(shape) < 0:
            raise corrupt(f"a matrix claims the shape {shape}")
        stored = Stored(source, "", shape, np.dtype(dtype), offset=file.tell(), fortran=fortran)
        end = file.tell() + stored.size * stored.dtype.itemsize
        require_bytes(end, source.size)
        file.seek(end)
        return stored

    start = file.tell()
    head = file.read(6)
    if head.lstrip().startswith(b"["):
        file.seek(start)
        return _text_matrix(file)
    kind = head[2:].partition(b" ")[0]
    if head[:2] != b"\0B" or kind not in PLAIN_TYPES | COMPRESSED_TYPES:
        raise FvError(
            f"byte {start} does not start a Kaldi matrix; it is corrupt, or another kind of entry", COPY_FEATS
        )
    file.seek(start + 3 + len(kind))
    if kind in PLAIN_TYPES:  # each length follows a byte that gives its own size
        shape = numbers("<xixi") if kind.endswith(b"M") else (1, *numbers("<xi"))
        return Matrix(array(shape, PLAIN_TYPES[kind]))
    least, extent, rows, columns = numbers("<ffii")
    if not abs(least) + abs(extent) < np.finfo(np.float32).max.item():
        raise corrupt(f"a matrix claims values from {least} over {extent}")
    if not columns:  # Kaldi writes the header of an empty one with four more zero bytes
        file.seek(4, 1)
    quartiles = array((columns, 4), "<u2") if kind == b"CM" else None
    return Matrix(
        array((rows, columns), COMPRESSED_TYPES[kind], fortran=kind == b"CM"), least, extent, quartiles
    )


def _text_matrix(file: IO[bytes]) -> np.ndarray:
    lines = [file.readline().partition(b"[")[2]]
    while b"]" not in lines[-1]:
        lines.append(file.readline())
        if not lines[-1]:
            raise corrupt("a matrix has no closing bracket")
    lines[-1] = lines[-1].rstrip().removesuffix(b"]")
    return np.loadtxt(lines, ndmin=2, comments=None) if any(map(bytes.strip, lines)) else np.empty((0, 0))
