"""MATLAB v4 to v7, which SciPy parses."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from fvcli.containers.arrays import is_numeric, natural
from fvcli.containers.loadmat import load_apart
from fvcli.containers.matlab import Matlab
from fvcli.containers.source import Source

# Version 4 has no mark. It starts with five small integers, in either byte order: the type, rows, columns,
# whether it is complex, and the length of the name that follows.
VERSION_4 = re.compile(
    rb"(.\0\0\0.{8}[\0\1]\0\0\0.\0\0\0|\0\0[\3\4]..{8}\0\0\0[\0\1]\0\0\0.)\w+\0", re.DOTALL
)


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
    name = next((value[field].flat[0] for field in ("s2", "_Class") if field in fields), "object")
    return name.decode() if isinstance(name, bytes) else str(name)
