"""MATLAB v7.3: HDF5 with reversed axes, and cells stored as references."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import h5py
import numpy as np

from fvcli.containers.arrays import Container, Index, Stored, natural
from fvcli.containers.hdf5 import Hdf5
from fvcli.containers.source import Source

NUMERIC = {b"double", b"single", *(f"{u}int{bits}".encode() for u in ("", "u") for bits in (8, 16, 32, 64))}


class Matlab73(Hdf5):
    description = "MATLAB v7.3"
    matlab = True
    arrays, array, holds_only = Container.arrays, Container.array, Container.holds_only

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._references: dict[str, h5py.Reference] = {}
        self._texts: dict[str, list[str]] = {}
        self.stored = {stored.key: stored for stored in self._variables(self.file, "", in_cell=False)}

    def _variables(self, node: h5py.HLObject, key: str, in_cell: bool) -> Iterator[Stored]:
        matlab_class = node.attrs.get("MATLAB_class", "")
        matlab_class = matlab_class.encode() if isinstance(matlab_class, str) else bytes(matlab_class)
        empty = node.attrs.get("MATLAB_empty")  # then the data is its dimensions
        if isinstance(node, h5py.Group):
            for name in [] if "MATLAB_sparse" in node.attrs else sorted(node, key=natural):
                if not name.startswith("#"):
                    yield from self._variables(node[name], f"{key}/{name}".lstrip("/"), in_cell=False)
        elif h5py.check_ref_dtype(node.dtype):
            for i, reference in enumerate(node[()].ravel()):
                yield from self._variables(self.file[reference], f"{key}/{i}", in_cell=True)
        elif matlab_class == b"char":
            text = "" if empty else node[()].astype("<u2").tobytes().decode("utf-16-le")
            self._texts.setdefault(key.rpartition("/")[0] if in_cell else key, []).append(text)
        elif empty and matlab_class in (*NUMERIC, b"canonical empty"):
            yield Stored(self.source, key, (0, 0), np.dtype("f8"), in_sequence=in_cell)
        elif matlab_class in NUMERIC and (stored := self.describe(node.id, key)):
            self._references[key] = node.ref
            yield replace(stored, shape=stored.shape[::-1], fortran=True, in_sequence=in_cell)

    def texts(self, key: str) -> list[str] | None:
        return self._texts.get(key)

    def locate(self, key: str) -> h5py.Dataset:
        return self.file[self._references[key]]

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        return super().read(stored, index[::-1]).T
