"""MATLAB v7.3: HDF5 with reversed axes, and cells stored as references."""

from __future__ import annotations

from dataclasses import replace

import h5py
import numpy as np

from fvcli.containers.arrays import Container, Index, Stored, natural
from fvcli.containers.hdf5 import Hdf5
from fvcli.containers.matlab import Matlab
from fvcli.containers.source import Source, corrupt

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMERIC = {"double", "single", "logical", "canonical empty", *INTEGERS}
MOST_NESTING = 64


class Matlab73(Matlab, Hdf5):
    description = "MATLAB v7.3"
    # The variables are listed when the file is opened, and not by walking HDF5's groups.
    contents = Container.contents
    entry = Container.entry
    texts = Container.texts
    holds_only = Container.holds_only

    @staticmethod
    def recognises(head: bytes, source: Source) -> bool:
        return head.startswith(b"MATLAB") and Hdf5.recognises(head, source)  # early ones call themselves 7.0

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._references: dict[str, h5py.Reference] = {}
        self._add(self.file, "", in_cell=False)

    def _add(self, node: h5py.HLObject, key: str, in_cell: bool) -> None:
        if key.count("/") > MOST_NESTING:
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
