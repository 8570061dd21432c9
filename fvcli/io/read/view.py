"""An array seen as items, rows and values, whatever the order of its axes and of its rows."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import numpy as np

from fvcli.io.arrays import Stored, read_plain, usable
from fvcli.io.containers import HELD, read
from fvcli.io.read.bags import bags_of
from fvcli.io.read.bands import read_along
from fvcli.io.source import Spool, explained

PIECE_VALUES = 1 << 21
_regrouping = threading.Lock()


@dataclass(frozen=True, slots=True)
class View:
    """An axis that the layout leaves out has length 1."""

    array: Stored | np.ndarray
    layout: str
    columns: tuple[int, ...] | None = None  # the places on the D axis to read, where not all in order
    bags: Stored | None = None  # where a bag's rows lie apart: the column by which they are brought together

    def length(self, axis: str) -> int:
        if axis == "D" and self.columns is not None:
            return len(self.columns)
        return self.array.shape[self.layout.index(axis)] if axis in self.layout else 1

    @property
    def rows(self) -> int:
        return math.prod(map(self.length, "NHW")) if self.array.size else 0

    @property
    def dtype(self) -> np.dtype:
        """Of the values that `read` gives."""
        return usable(np.empty(0, self.array.dtype)).dtype

    def read(self, member: int, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        """(stop - start, D), with a grid's rows in reading order."""
        if out is not None:
            return self._read_into(out, member, start, stop)
        if self.bags:
            return self._read_regrouped(self.bags, start, stop)
        if self.columns is None:
            return self._read_all_columns(member, start, stop)
        # A caller sizes its reads by the chosen columns, which may be a few genes among thousands.
        whole = View(self.array, self.layout)
        parts = [
            whole.read(member, *piece).take(self.columns, axis=1) for piece in whole._pieces(start, stop)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        step = max(PIECE_VALUES // max(self.length("D"), 1), 1)
        return [(first, min(first + step, stop)) for first in range(start, max(stop, start + 1), step)]

    def _read_all_columns(self, member: int, start: int, stop: int) -> np.ndarray:
        if self.layout == "ND" and isinstance(self.array, Stored):  # the usual case, in fewer steps
            return read_along(self.array, (slice(start, stop), self.array.whole[1]), axis=0, singly=False)
        width = self.length("W")
        dims = self.length("D")
        lines = slice(start // width, -(-stop // width))  # the whole lines of a grid that hold those rows
        parts = {
            "B": slice(member, member + 1),
            "N": lines,
            "H": lines,
            "W": slice(0, width),
            "D": slice(0, dims),
        }
        index = tuple(parts[axis] for axis in self.layout)
        order = [self.layout.index(axis) for axis in "BNHWD" if axis in self.layout]
        if isinstance(self.array, Stored):
            values = read_along(self.array, index, order[0], singly=self.layout[order[0]] != "N")
        else:
            values = read(self.array, index)
        return values.transpose(order).reshape(-1, dims)[start % width :][: stop - start]

    def _read_into(self, out: np.ndarray, member: int, start: int, stop: int) -> np.ndarray:
        array = self.array
        as_stored = self.layout in ("ND", "BND") and self.columns is None and not self.bags
        is_plain = isinstance(array, Stored) and array.offset is not None and not array.fortran
        if as_stored and is_plain and isinstance(array, Stored) and array.dtype == out.dtype:
            index = (slice(member, member + 1), slice(start, stop), array.whole[-1])
            with explained():
                read_plain(array, index[-len(self.layout) :], out)
        else:
            out[:] = self.read(member, start, stop)
        return out

    def _read_regrouped(self, bags: Stored, start: int, stop: int) -> np.ndarray:
        array = self.array
        if isinstance(array, Stored) and array.sparse and self.columns is None:
            # A copy would be dense, and many times the file's size. So each row is fetched where it lies.
            rows = bags_of(bags).order[start:stop]  # type: ignore[index]
            return read(array, (rows, array.whole[1]))  # type: ignore[arg-type]
        with _regrouping:
            copy = _regrouped(replace(self, bags=None), bags)
        with explained():
            return read_plain(copy, (slice(start, stop), copy.whole[1]))


@cache
def _spool() -> Spool:
    return Spool("bags")


@cache
def _regrouped(view: View, bags: Stored) -> Stored:
    """A copy in TMPDIR with each bag's rows together, made in one pass over the array."""
    order = bags_of(bags).order
    assert order is not None
    destinations = np.empty_like(order)
    destinations[order] = np.arange(len(order), dtype=order.dtype)
    spool = _spool()
    offset = spool.size
    row_bytes = view.length("D") * view.dtype.itemsize
    for start, stop in view._pieces(0, view.rows):
        ranks = np.argsort(destinations[start:stop])
        targets = destinations[start:stop][ranks]
        values = np.ascontiguousarray(view.read(0, start, stop)[ranks], view.dtype)
        runs = [0, *(np.flatnonzero(np.diff(targets) != 1) + 1).tolist(), len(targets)]
        for first, last in pairwise(runs):
            spool.write(values[first:last].tobytes(), offset + int(targets[first]) * row_bytes)
    return Stored(spool.source, "", (view.rows, view.length("D")), view.dtype, offset)


HELD.extend([_regrouped, _spool])
