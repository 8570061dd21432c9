"""MATLAB v5 to v7. Only the headers are parsed, so that variables of any size stream like .npy.

The file is a list of elements, each a type and a length before its bytes. A matrix is an element that
holds its class, shape, name and then its values, or for a cell or a struct, more matrices.
"""

from __future__ import annotations

import math
import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, NamedTuple

import numpy as np

from fvcli.containers.arrays import Container, Index, Stored, natural, read_plain, require_bytes
from fvcli.containers.source import COPY_BYTES, Source, Spool
from fvcli.errors import FvError

HEADER_BYTES = 128
MATRIX, COMPRESSED = 14, 15  # types of element
NUMBERS = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
ENCODINGS = {2: "latin-1", 4: "utf-16", 16: "utf-8", 17: "utf-16", 18: "utf-32"}
CELL, STRUCT, CHAR, NUMERIC = 1, 2, 4, range(6, 16)  # classes of matrix
LOGICAL, COMPLEX = 0x200, 0x800  # flags


class Element(NamedTuple):
    type: int
    start: int
    stop: int


class Matlab5(Container):
    description = "MATLAB v5"
    matlab = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._texts: dict[str, list[str]] = {}
        self._inflated = Spool(source.name)
        with source.open() as file:
            self._order = "<" if file.read(HEADER_BYTES)[126:] == b"IM" else ">"
            found = list(self._variables(file, source, HEADER_BYTES))
        if self._inflated.size:
            with self._inflated.source.open() as file:
                found += self._variables(file, self._inflated.source, 0)
        self._plain = {stored.key: stored for stored in sorted(found, key=lambda stored: natural(stored.key))}
        self.stored = {
            key: replace(stored, source=source, offset=stored.offset if stored.source == source else None)
            for key, stored in self._plain.items()
        }

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        return read_plain(self._plain[stored.key], index)

    def texts(self, key: str) -> list[str] | None:
        return self._texts.get(key)

    def _elements(self, file: IO[bytes], start: int, stop: int) -> Iterator[Element]:
        while start < stop:
            kind, length = struct.unpack(f"{self._order}II", os.pread(file.fileno(), 8, start))
            if kind >> 16:  # up to four bytes, packed into the tag
                element, start = Element(kind & 0xFFFF, start + 4, start + 4 + (kind >> 16)), start + 8
            else:
                element = Element(kind, start + 8, start + 8 + length)
                start = element.stop + (0 if kind == COMPRESSED else -length % 8)
            # Octave overstates the length of a matrix that ends in a short text.
            require_bytes(element.stop, stop + 4 * (kind == MATRIX))
            yield element

    def _variables(self, file: IO[bytes], source: Source, start: int) -> Iterator[Stored]:
        for element in self._elements(file, start, source.size):
            if element.type == COMPRESSED and source == self.source:
                self._inflate(file, element)
            else:
                yield from self._matrix(file, source, element, None, in_cell=False)

    def _inflate(self, file: IO[bytes], element: Element) -> None:
        inflater = zlib.decompressobj()
        for start in range(element.start, element.stop, COPY_BYTES):
            data = os.pread(file.fileno(), min(COPY_BYTES, element.stop - start), start)
            while not inflater.eof and (inflated := inflater.decompress(data, 8 * COPY_BYTES)):
                self._inflated.write(inflated)
                data = inflater.unconsumed_tail
        if not inflater.eof:
            raise ValueError("a compressed variable ends early")
        self._inflated.write(bytes(-self._inflated.size % 8))

    def _matrix(
        self, file: IO[bytes], source: Source, element: Element, key: str | None, in_cell: bool
    ) -> Iterator[Stored]:
        def contents(part: Element) -> bytes:
            return os.pread(file.fileno(), part.stop - part.start, part.start)

        def integers(part: Element) -> list[int]:
            return np.frombuffer(contents(part), f"{self._order}u4").tolist()

        if element.type != MATRIX:
            raise ValueError(f"an element of type {element.type} stands where a matrix should")
        if element.start == element.stop:  # a cell that was never set
            yield Stored(source, key or "", (0, 0), np.dtype("f8"), 0, in_sequence=in_cell)
            return
        parts = self._elements(file, element.start, element.stop)
        flags = integers(next(parts))[0]
        matrix_class = flags & 0xFF
        if matrix_class not in (CELL, STRUCT, CHAR, *NUMERIC) or flags & LOGICAL:
            return
        shape, name = tuple(integers(next(parts))), contents(next(parts)).decode()
        key = name if key is None else key
        if not key:  # MATLAB's own bookkeeping
            return
        if matrix_class == CELL:
            for i in range(math.prod(shape)):
                yield from self._matrix(file, source, next(parts), f"{key}/{i}", in_cell=True)
        elif matrix_class == STRUCT:
            width, names, many = integers(next(parts))[0], contents(next(parts)), math.prod(shape) > 1
            fields = [
                names[at : at + width].rstrip(b"\0").decode() for at in range(0, len(names), width or 1)
            ]
            for place in range(math.prod(shape) * len(fields)):
                i, field = divmod(place, len(fields))
                inner = f"{key}/{fields[field]}" + (f"/{i}" if many else "")
                yield from self._matrix(file, source, next(parts), inner, in_cell=many)
        elif matrix_class == CHAR:
            data = next(parts)
            encoding = ENCODINGS[data.type]
            encoding += {"<": "-le", ">": "-be"}[self._order] if encoding in ("utf-16", "utf-32") else ""
            self._texts.setdefault(key.rpartition("/")[0] if in_cell else key, []).append(
                contents(data).decode(encoding)
            )
        else:
            data = next(parts)
            dtype = np.dtype(self._order + NUMBERS[data.type])
            if math.prod(shape) * dtype.itemsize != data.stop - data.start:
                raise ValueError(f"{key} claims the shape {shape}, and has {data.stop - data.start} bytes")
            problem = (
                FvError("it holds complex numbers", "Save their magnitudes.") if flags & COMPLEX else None
            )
            yield Stored(source, key, shape, dtype, data.start, True, in_cell, problem)
