"""AnnData's .h5ad: the matrix `X`, dense or sparse, with a row for each cell, and the columns of `obs`."""

from __future__ import annotations

import warnings
from functools import lru_cache
from typing import Any

import h5py
import numpy as np

from fvcli.errors import FvError, listing
from fvcli.io import text
from fvcli.io.arrays import TEXT, Coded, Index, Stored, suffix
from fvcli.io.formats.hdf5 import Hdf5
from fvcli.io.source import MachineError, Source, corrupt

OTHER_MATRICES = ("layers", "obsm", "raw")


class AnnData(Hdf5):
    description = "AnnData"
    suffixes = (".h5ad",)
    fixed_axes = True

    @staticmethod
    def recognises(head: bytes, source: Source) -> bool:
        return suffix(source.name) == ".h5ad" and Hdf5.recognises(head, source)

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        titles = self.file["obs"].attrs.get("column-order", []) if "obs" in self.file else []
        self._obs = {title: f"obs/{title}" for title in titles}
        self._sparse = lru_cache(maxsize=2)(_open_sparse)

    def contents(self, inside: str = "") -> list[Stored]:
        if inside:
            return [stored] if (stored := self.entry(inside)) else super().contents(inside)
        others = [f"{group}/{name}" for group in OTHER_MATRICES for name in self.file.get(group, ())]
        if not (matrix := self.entry("X")):
            raise FvError(
                "it has no X", f"Name a matrix with FILE::PATH. It holds {listing(others) or 'none'}"
            )
        return [matrix, *(Stored(self.source, key, (), TEXT) for key in (*others, *self._obs.values()))]

    def entry(self, key: str) -> Stored | None:
        node = self.file.get(key)
        if key in self._obs.values() and isinstance(node, h5py.Group):  # categories, or values beside a mask
            return Stored(self.source, key, node["codes" if "codes" in node else "values"].shape, TEXT)
        if isinstance(node, h5py.Group) and "indptr" in node:
            shape = node.attrs.get("shape", node.attrs.get("h5sparse_shape"))
            if shape is None:
                raise corrupt(f"its sparse {key} has no shape")
            return Stored(self.source, key, tuple(map(int, shape)), node["data"].dtype, sparse=True)
        return super().entry(key)

    def holds_only(self, key: str) -> bool:
        return bool(self.entry(key))  # whichever matrix is read, the file is one sample

    def neighbours(self, key: str) -> dict[str, str]:
        return self._obs

    def columns_of(self, key: str) -> tuple[str, ...]:
        frame = {"X": "var", "layers": "var", "raw": "raw/var"}.get(key.partition("/")[0])
        if not frame or not isinstance(self.file.get(frame), h5py.Group):
            return ()
        names = tuple(map(str, _read(self.file[frame][self.file[frame].attrs["_index"]])))
        return () if all(map(str.isdecimal, names)) else names

    def coded(self, key: str) -> Coded | None:
        if key not in self._obs.values():
            return None
        obs = self.file["obs"]
        # Before version 0.8, a column's categories lie elsewhere in the frame.
        column = _read(obs)[key.removeprefix("obs/")] if "__categories" in obs else _read(self.file[key])
        import pandas  # anndata brings it

        codes, values = pandas.factorize(pandas.Series(column))
        if (codes < 0).any():  # a missing value
            return Coded.of(text.of_value(values[code]) if code >= 0 else "" for code in codes.tolist())
        return Coded(codes, list(map(text.of_value, values.tolist())))

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        if not stored.sparse:
            return super().read(stored, index)
        rows = self._sparse(self.file[stored.key])[index[0]]
        rows.check_format(full_check=True)  # toarray trusts the indices
        return rows.toarray()[:, index[1]]


def _anndata() -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import anndata.io
    except ImportError as error:
        raise MachineError("reading it takes anndata", "Install it: pip install 'fvcli[anndata]'") from error
    return anndata.io


def _read(node: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the file is of an old version
        return _anndata().read_elem(node)


def _open_sparse(node: h5py.Group) -> Any:
    """Compressed rows stream from the file. Compressed columns give no row alone, so they are held."""
    matrix = _anndata().sparse_dataset(node)
    if matrix.format == "csr":
        return matrix
    columns = matrix.to_memory()
    columns.check_format(full_check=True)
    return columns.tocsr()
