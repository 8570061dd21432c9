"""A look at the file that an output would replace. Only its ends are read, and nothing is taken on trust."""

from __future__ import annotations

import csv
import io
import json
import os
import re
import zipfile
from functools import cached_property
from itertools import islice

import h5py
from numpy.lib import format as npy_format

from fvcli.io.write.marks import MAT_TITLE, npy_kind

PEEK_BYTES = 1 << 16
MOST_LINE_BYTES = 1 << 24
Shape = tuple[int | None, int]  # rows, or None for any number, and columns
# What the libraries raise on a file that is not what its first bytes say.
NOT_THAT_FORMAT = (OSError, ValueError, LookupError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile)


class Existing:
    """A kind's `is_earlier(found)` gets one of these when the file does not record a kind."""

    def __init__(self, path: str, expected: Shape | None = None) -> None:
        self.path = path
        self.expected = expected  # of the matrix that is about to be written
        self._size = os.path.getsize(path)
        with open(path, "rb") as file:
            self.head = file.read(PEEK_BYTES)
            file.seek(max(self._size - PEEK_BYTES, 0))
            self.tail = file.read()

    @cached_property
    def kind(self) -> str | None:
        """The kind that fvcli recorded in it."""
        try:
            kind = self._recorded_kind()
        except NOT_THAT_FORMAT:
            return None
        return kind if isinstance(kind, str) else None

    @cached_property
    def lines(self) -> list[list[str]]:
        """The cells of its first two lines, as CSV or TSV. Empty if it is no such text."""
        separator = "\t" if re.match(rb"[^,\n]*\t", self.head) else ","
        with open(self.path, "rb") as file:
            text = file.read(MOST_LINE_BYTES).decode(errors="replace")
        try:
            return list(islice(csv.reader(io.StringIO(text, newline=""), delimiter=separator), 2))
        except csv.Error:
            return []

    @property
    def header(self) -> list[str]:
        return self.lines[0] if self.lines else []

    @property
    def first_key(self) -> str | None:
        """Of the JSON object that it holds, if that is laid out as fvcli does it."""
        match = re.match(rb'\{\n  "(\w+)": ', self.head)
        return match[1].decode() if match else None

    @property
    def value_columns(self) -> list[str]:
        """The header of a matrix as a table, after the columns of text. Empty if it is no such table."""
        if self.header[:1] != ["name"]:
            return []
        columns = self.header[1:]
        for optional in ("label", "group"):
            columns = columns[1:] if columns[:1] == [optional] else columns
        return columns

    @property
    def libsvm_start(self) -> int | None:
        """The first index, if it opens with a label and then every index in order, as fvcli writes them."""
        line, ended, _ = self.head.partition(b"\n")
        words = line.split(b" ") if ended else line.split(b" ")[:-1]
        if len(words) < 2 or not re.fullmatch(rb"[-+.\deE]+", words[0]):
            return None
        start = 0 if words[1] == b"0:1" else 1
        in_order = all(word.startswith(b"%d:" % index) for index, word in enumerate(words[1:], start))
        return start if in_order else None

    @property
    def is_expected_matrix(self) -> bool:
        """Whether it is a bare matrix of the shape to be written: an .fvecs, or an .npy with no mark."""
        if not self.expected:
            return False
        rows, width = self.expected
        found = self._npy_shape() if self.head.startswith(npy_format.MAGIC_PREFIX) else self._fvecs_shape()
        return len(found) == 2 and found[1] == width and rows in (None, found[0])

    def _recorded_kind(self) -> object:
        if self.head.startswith(npy_format.MAGIC_PREFIX):
            return npy_kind(self.head)
        if self.head.startswith(MAT_TITLE):
            from scipy.io import whosmat

            return whosmat(self.path, appendmat=False)[0][0]  # the matrix is first, and named by its kind
        if self.head.startswith(b"PK"):
            with zipfile.ZipFile(self.path) as archive, archive.open("fvcli.npy") as member:
                return json.loads(npy_format.read_array(member, allow_pickle=False)[0])["fvcli_kind"]
        if marked := re.match(rb'.{8}\{"__metadata__": \{"fvcli_kind": "(\w+)"', self.head, re.DOTALL):
            return marked[1].decode()  # safetensors
        with h5py.File(self.path, "r", locking=False) as file:
            return file.attrs.get("fvcli_kind")

    def _npy_shape(self) -> tuple[int, ...]:
        layout = rb"\{'descr': '<f[48]', 'fortran_order': False, 'shape': \((\d+), (\d+)\), \}"
        match = re.match(layout, self.head[10:])
        return (int(match[1]), int(match[2])) if match else ()

    def _fvecs_shape(self) -> tuple[int, ...]:
        width = int.from_bytes(self.head[:4], "little")
        rows, left_over = divmod(self._size, 4 + 4 * width)
        return () if left_over else (rows, width)
