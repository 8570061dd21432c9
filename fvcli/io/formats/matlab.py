"""MATLAB's files. Cells and structs become paths, and every variable is listed.

SciPy parses v4 to v7. v7.3 is HDF5 with reversed axes, and cells stored as references.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from fvcli.errors import FvError
from fvcli.io.arrays import OPAQUE, Container, Index, Stored, is_numeric, natural, not_plain
from fvcli.io.formats.hdf5 import Hdf5
from fvcli.io.formats.loadmat import load_apart
from fvcli.io.source import Source, corrupt

MAX_DENSE_VALUES = 1 << 26  # of a sparse matrix, whose shape costs its file nothing
WRAPPERS = ("table", "timetable", "dlarray", "gpuArray")  # classes of objects that hold matrices
PRTOOLS = ("dataset", "prdataset")
# Version 4 has no mark. It starts with five small integers, in either byte order: the type, rows, columns,
# whether it is complex, and the length of the name that follows.
VERSION_4 = re.compile(
    rb"(.\0\0\0.{8}[\0\1]\0\0\0.\0\0\0|\0\0[\3\4]..{8}\0\0\0[\0\1]\0\0\0.)\w+\0", re.DOTALL
)
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMERIC = {"double", "single", "logical", "canonical empty", *INTEGERS}
MAX_NESTING = 64


class Matlab(Container):
    """The key of cell i of `c` is c/i, counted from 0 down the columns; that of s(i).f is s/f/i."""

    suffixes: tuple[str, ...] = (".mat",)
    matlab = True

    def _add_chars(self, key: str, rows: list[str], in_cell: bool) -> None:
        """The strings of a cell array form one list. So do the rows of a char matrix, less their padding."""
        texts = [row.rstrip(" \0") for row in rows] if len(rows) > 1 else rows or [""]
        self.add_texts(key.rpartition("/")[0] if in_cell else key, texts)

    def _add_sparse(self, key: str, matrix: Any, in_cell: bool) -> None:
        if matrix.shape[0] * matrix.shape[1] > MAX_DENSE_VALUES:
            problem = not_plain(f"a sparse matrix of more than {MAX_DENSE_VALUES} values")
            self.add(key, matrix.shape, np.dtype("f8"), in_sequence=in_cell, problem=problem)
        else:
            matrix.check_format(full_check=True)  # toarray trusts the indices
            self.keep(key, matrix.toarray(), in_cell)

    def _add_object(self, key: str, matlab_class: str, in_cell: bool) -> None:
        problem = not_plain(f"a MATLAB {matlab_class}") if in_cell or matlab_class in WRAPPERS else None
        if matlab_class in PRTOOLS:
            remedy = "In MATLAB, save its plain arrays: +A for the rows, and getlabels(A) or getident(A)."
            problem = FvError(f"it is a PRTools {matlab_class} object, which fvcli does not read", remedy)
        self.add(key, (), OPAQUE, in_sequence=in_cell, problem=problem)


class Matlab5(Matlab):
    @staticmethod
    def recognises(head: bytes, source: Source) -> bool:
        return head[124:128] in (b"\0\1IM", b"\1\0MI") or bool(VERSION_4.match(head))

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        version, variables = load_apart(source)
        self.description = f"MATLAB v{version}"
        for name in sorted(variables, key=natural):
            self._add(name, variables.pop(name), in_cell=False)

    def _add(self, key: str, value: Any, in_cell: bool) -> None:
        if hasattr(value, "tocsc"):
            self._add_sparse(key, value.tocsc(), in_cell)
        elif type(value) is not np.ndarray:  # SciPy has a subclass for each sort of object
            self._add_object(key, _class_of(value), in_cell)
        elif value.dtype.names:
            many = value.size > 1
            for field in sorted(value.dtype.names, key=natural):
                for i, member in enumerate(value[field].ravel(order="F")):
                    self._add(f"{key}/{field}/{i}" if many else f"{key}/{field}", member, in_cell=many)
        elif value.dtype.kind == "U":
            self._add_chars(key, value.ravel().tolist(), in_cell)
        elif is_numeric(value.dtype):
            self.keep(key, value, in_cell)
        else:
            for i, member in enumerate(value.ravel(order="F")):
                if member is not None:  # as in a struct with no fields
                    self._add(f"{key}/{i}", member, in_cell=True)


def _class_of(value: Any) -> str:
    fields = getattr(getattr(value, "dtype", None), "names", None) or ()
    name = next((value[field].flat[0] for field in ("s2", "_Class") if field in fields), None)
    name = name or getattr(value, "classname", None) or "object"
    return name.decode() if isinstance(name, bytes) else str(name)


class Matlab73(Matlab, Hdf5):
    description = "MATLAB v7.3"
    # The variables are listed when the file is opened, and not by walking HDF5's groups.
    contents = Container.contents
    entry = Container.entry
    texts = Container.texts
    holds_only = Container.holds_only
    neighbours = Container.neighbours

    @staticmethod
    def recognises(head: bytes, source: Source) -> bool:
        return head.startswith(b"MATLAB") and Hdf5.recognises(head, source)  # early ones call themselves 7.0

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._references: dict[str, h5py.Reference] = {}
        self._add(self.file, "", in_cell=False)

    def _add(self, node: h5py.HLObject, key: str, in_cell: bool) -> None:
        if key.count("/") > MAX_NESTING:
            raise corrupt("a cell or a struct holds itself")
        matlab_class = np.ravel(node.attrs.get("MATLAB_class", "")).astype(str)[0]
        empty = node.attrs.get("MATLAB_empty")  # then the data is its dimensions
        if "MATLAB_sparse" in node.attrs:
            self._add_sparse(key, _sparse(node), in_cell)
        elif isinstance(node, h5py.Group) and matlab_class in ("", "struct"):
            for name in sorted(node, key=natural):
                if not name.startswith("#"):  # MATLAB's own bookkeeping
                    self._add(node[name], f"{key}/{name}".lstrip("/"), in_cell=False)
        elif isinstance(node, h5py.Dataset) and h5py.check_ref_dtype(node.dtype):
            for i, reference in enumerate(node[()].ravel()):
                self._add(self.file[reference], f"{key}/{i}", in_cell=True)
        elif matlab_class == "char":
            rows = np.empty((0, 0)) if empty else np.atleast_2d(node[()].T).astype("<u2")
            self._add_chars(key, [row.tobytes().decode("utf-16-le") for row in rows], in_cell)
        elif matlab_class not in NUMERIC:
            self._add_object(key, matlab_class, in_cell)
        elif empty:
            self.add(key, (0, 0), np.dtype("f8"), in_sequence=in_cell)
        else:
            stored = self.describe(node.id, key)
            self._references[key] = node.ref
            self.stored[key] = replace(
                stored,
                shape=stored.shape[::-1],
                dtype=np.dtype(bool) if matlab_class == "logical" else stored.dtype,
                chunks=stored.chunks and stored.chunks[::-1],
                fortran=True,
                in_sequence=in_cell,
            )

    def locate(self, key: str) -> h5py.Dataset:
        return self.file[self._references[key]]

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        if stored.key in self._copies:
            return Container.read(self, stored, index)
        return Hdf5.read(self, stored, index[::-1]).T


def _sparse(group: h5py.Group) -> object:
    """Compressed columns: the values and their rows, unless all are zero, and where each column starts."""
    from scipy.sparse import csc_array

    values, rows, starts = (np.ravel(group.get(name, [])) for name in ("data", "ir", "jc"))
    shape = (int(group.attrs["MATLAB_sparse"]), len(starts) - 1)
    return csc_array((values, rows.astype(np.int64), starts.astype(np.int64)), shape=shape)
