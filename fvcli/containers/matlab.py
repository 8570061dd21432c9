"""What MATLAB's two kinds of file share: cells and structs become paths, and every variable is listed."""

from __future__ import annotations

from typing import Any

import numpy as np

from fvcli.containers.arrays import OPAQUE, Container, not_plain

MOST_DENSE_VALUES = 1 << 26  # of a sparse matrix, whose shape costs its file nothing
WRAPPERS = ("table", "timetable", "dataset", "dlarray", "gpuArray")  # classes of objects that hold matrices


class Matlab(Container):
    """The key of cell i of `c` is c/i, counted from 0 down the columns; that of s(i).f is s/f/i."""

    suffixes: tuple[str, ...] = (".mat",)
    matlab = True

    def _add_chars(self, key: str, rows: list[str], in_cell: bool) -> None:
        """The strings of a cell array form one list. So do the rows of a char matrix, less their padding."""
        texts = [row.rstrip(" \0") for row in rows] if len(rows) > 1 else rows or [""]
        self.add_texts(key.rpartition("/")[0] if in_cell else key, texts)

    def _add_sparse(self, key: str, matrix: Any, in_cell: bool) -> None:
        if matrix.shape[0] * matrix.shape[1] > MOST_DENSE_VALUES:
            problem = not_plain(f"a sparse matrix of more than {MOST_DENSE_VALUES} values")
            self.add(key, matrix.shape, np.dtype("f8"), in_sequence=in_cell, problem=problem)
        else:
            matrix.check_format(full_check=True)  # toarray trusts the indices
            self.keep(key, matrix.toarray(), in_cell)

    def _add_object(self, key: str, matlab_class: str, in_cell: bool) -> None:
        problem = not_plain(f"a MATLAB {matlab_class}") if in_cell or matlab_class in WRAPPERS else None
        self.add(key, (), OPAQUE, in_sequence=in_cell, problem=problem)
