"""Items: named sets of descriptors, and reading their rows whatever the order of the axes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fvcli.containers.arrays import Stored, is_numeric
from fvcli.containers.formats import read
from fvcli.core.moments import Rows
from fvcli.errors import FvError, UsageError, located

EXTENT_ROWS = 1 << 16


def check_layout(layout: str) -> str:
    layout = layout.upper()
    rows = "".join(sorted(set(layout) - set("BD")))
    if len(set(layout)) < len(layout) or rows not in ("", "N", "HW") or not layout:
        cause = f"--layout {layout} does not name the axes"
        raise UsageError(
            cause, "Use B for items, N or H and W for rows, and D for values: ND, DN, BDHW, BD..."
        )
    return layout


@dataclass(frozen=True, slots=True)
class View:
    """An array seen as items x rows x values. An axis that the layout leaves out has length 1."""

    array: Stored | np.ndarray
    layout: str
    columns: tuple[int, ...] | None = None  # the places on the D axis to read, where not all in order

    def length(self, axis: str) -> int:
        if axis == "D" and self.columns is not None:
            return len(self.columns)
        return self.array.shape[self.layout.index(axis)] if axis in self.layout else 1

    @property
    def rows(self) -> int:
        return math.prod(map(self.length, "NHW")) if self.array.size else 0

    def read(self, member: int, start: int, stop: int) -> np.ndarray:
        """(stop - start, D), with a grid's rows in reading order."""
        if self.columns is not None:
            return View(self.array, self.layout).read(member, start, stop).take(self.columns, axis=1)
        if self.layout == "ND":
            return read(self.array, (slice(start, stop), slice(0, self.array.shape[1])))
        width, dims = self.length("W"), self.length("D")
        lines = slice(start // width, -(-stop // width))
        parts = {
            "B": slice(member, member + 1),
            "N": lines,
            "H": lines,
            "W": slice(0, width),
            "D": slice(0, dims),
        }
        values = read(self.array, tuple(parts[axis] for axis in self.layout))
        values = values.transpose([self.layout.index(axis) for axis in "BNHWD" if axis in self.layout])
        return values.reshape(-1, dims)[start % width :][: stop - start]


@dataclass(frozen=True, slots=True)
class Fields:
    """The descriptors of one or more items, and what stands beside them row for row."""

    descriptors: View
    weights: View | None = None
    points: View | None = None
    image_size: Stored | None = None
    classes: View | None = None  # each row's place in class_names
    class_names: tuple[str, ...] = ()
    column_names: tuple[str, ...] = ()


@dataclass(slots=True)
class Item:
    name: str
    fields: Fields
    rows: int
    first: int = 0  # its first row in the view
    member: int = 0  # its place on the B axis
    label: str | None = None
    extent: np.ndarray | None = None  # (2, 2): the origin and the size of its positions
    group: str | None = None  # such as its patient: a group never stands on both sides of a split
    number: int = 0  # its place among the items of its array

    @classmethod
    def in_memory(cls, name: str, values: np.ndarray, weights: np.ndarray | None = None) -> Item:
        """From (N, D) descriptors, or an (H, W, D) feature map."""
        layout = {2: "ND", 3: "HWD"}.get(values.ndim) if values.size else "N"
        if layout is None or not is_numeric(values.dtype):
            raise FvError(
                f"item {name} is {values.dtype} {values.shape}", "Give (N, D) numbers for each item."
            )
        view = View(values, layout)
        return cls(name, Fields(view, None if weights is None else View(weights, "N")), view.rows)

    @property
    def dims(self) -> int:
        return self.fields.descriptors.length("D")

    @property
    def place(self) -> str:
        array = self.fields.descriptors.array
        return (
            f"{array.source.name}, item {self.name!r}" if isinstance(array, Stored) else f"item {self.name}"
        )

    def read(self, start: int, stop: int, counts: bool = False) -> Rows:
        """Rows `start` to `stop`, all of them finite and, if asked, counts."""
        with located(self.place):
            values = self._field(self.fields.descriptors, start, stop, "")
            for row, column in np.argwhere((values < 0) | (values != np.floor(values)))[:1] if counts else ():
                cause = f"row {start + row} holds {values[row, column]:g}, which is not a count"
                raise FvError(cause, "A Poisson model takes whole numbers from 0.")
            weights = positions = None
            if self.fields.weights:
                weights = self._field(self.fields.weights, start, stop, "the weight of ")[:, 0].astype(
                    np.float64
                )
                for row in np.flatnonzero(weights < 0)[:1]:
                    raise FvError(
                        f"the weight of row {start + row} is {weights[row]}", "Weights cannot be negative."
                    )
            if self.extent is not None:
                positions = ((self._points(start, stop) - self.extent[0]) / self.extent[1]).clip(0, 1)
        return Rows(values, weights, positions)

    def row_classes(self, start: int, stop: int) -> np.ndarray:
        view = self.fields.classes
        assert view
        first = self.first if isinstance(view.array, Stored) else 0  # labels from a file are this item's own
        return view.read(self.member, first + start, first + stop)[:, 0].astype(np.intp)

    def measure(self) -> None:
        """Find the extent of its positions: the grid, the image's size, or else the box around its points."""
        view, size = self.fields.descriptors, self.fields.image_size
        with located(self.place):
            if "H" in view.layout:
                low, high = np.full(2, -0.5), np.array([view.length("W"), view.length("H")]) - 0.5
            elif not self.fields.points:
                remedy = "Store `keypoints` or `coords` beside the descriptors, or give a grid's --layout."
                raise FvError("it has no positions", remedy)
            elif size:
                own = size.whole if size.size == 2 else (slice(self.number, self.number + 1), slice(0, 2))
                low, high = np.zeros(2), read(size, own).ravel()
            else:
                low, high = np.full(2, np.inf), np.full(2, -np.inf)
                for start in range(0, self.rows, EXTENT_ROWS):
                    points = self._points(start, min(start + EXTENT_ROWS, self.rows))
                    low, high = np.minimum(low, points.min(axis=0)), np.maximum(high, points.max(axis=0))
        flat = ~(high > low)  # such points sit in the middle
        self.extent = np.stack([np.where(flat, low - 0.5, low), np.where(flat, 1, high - low)])

    def _points(self, start: int, stop: int) -> np.ndarray:
        view = self.fields.descriptors
        if "H" in view.layout:
            return np.column_stack(np.divmod(self.first + np.arange(start, stop), view.length("W"))[::-1])
        assert self.fields.points
        return self._field(self.fields.points, start, stop, "the position of ")[:, :2].astype(np.float64)

    def _field(self, view: View, start: int, stop: int, what: str) -> np.ndarray:
        values = view.read(self.member, self.first + start, self.first + stop)
        if not all_finite(values):
            row, column = np.argwhere(~np.isfinite(values))[0]
            found = "NaN" if np.isnan(values[row, column]) else "infinite"
            cause = f"{what}row {start + row} is {found}" + ("" if what else f" in column {column}")
            raise FvError(cause, "Mend or remove that row.")
        return values


def all_finite(values: np.ndarray) -> bool:
    if values.dtype == np.float16:  # NumPy tests halves one at a time; their bits it tests in bulk
        return bool(
            values.view(np.int16).max(initial=0) < 0x7C00 and values.view(np.uint16).max(initial=0) < 0xFC00
        )
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())
