"""Items: named sets of descriptors, and reading their rows with their weights and positions."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from fvcli.batch import Rows
from fvcli.errors import FvError, located
from fvcli.io.arrays import Stored, is_numeric
from fvcli.io.containers import read
from fvcli.io.read.view import View

EXTENT_ROWS = 1 << 16
POINT_VALUES = range(2, 16)  # x and y, then perhaps a scale, an angle or an affine shape


@dataclass(frozen=True, slots=True)
class Fields:
    """The descriptors of one or more items, and what stands beside them."""

    descriptors: View
    weights: View | None = None
    points: View | None = None
    grid: tuple[int, int] | None = None  # the height and width that each item's flat rows fill
    image_size: Stored | None = None  # (2,), or (items, 2)
    height_first: bool = False  # in image_size
    classes: View | None = None  # of one item: each row's place in class_names
    class_names: tuple[str, ...] = ()
    group_names: tuple[str, ...] = ()  # of one item whose rows belong to several groups
    column_names: tuple[str, ...] = ()

    @property
    def grid_shape(self) -> tuple[int, int] | None:
        view = self.descriptors
        return self.grid or ((view.length("H"), view.length("W")) if "H" in view.layout else None)


@dataclass(slots=True)
class Item:
    name: str
    fields: Fields
    rows: int
    first: int = 0  # its first row in the view
    member: int = 0  # its place on the B axis
    cells: dict[str, str] = field(default_factory=dict)  # its entries in the item table, by column
    extent: np.ndarray | None = None  # (2, 2): the origin and the size of its positions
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
    def label(self) -> str | None:
        """None where the input has no labels, and empty where only its own is missing."""
        return self.cells.get("labels")

    @property
    def group(self) -> str | None:
        return self.cells.get("groups")

    @property
    def dims(self) -> int:
        return self.fields.descriptors.length("D")

    @property
    def dtype(self) -> np.dtype:
        return self.fields.descriptors.dtype

    @property
    def has_positions(self) -> bool:
        return bool(self.fields.grid_shape or self.fields.points)

    @property
    def is_framed(self) -> bool:
        """Whether a grid or its image's size gives its extent, rather than the box around its points."""
        return bool(self.fields.grid_shape or self.fields.image_size)

    @property
    def place(self) -> str:
        array = self.fields.descriptors.array
        return (
            f"{array.source.name}, item {self.name!r}" if isinstance(array, Stored) else f"item {self.name}"
        )

    def read(
        self, start: int, stop: int, counts: bool = False, checked: bool = True, out: np.ndarray | None = None
    ) -> Rows:
        """Rows `start` to `stop`: finite, unless the caller will check that, and if asked, counts.

        The values go into `out`, if there is one: a contiguous array of their shape, and of `self.dtype`.
        """
        with located(self.place):
            values = self._field(self.fields.descriptors, start, stop, checked=checked, out=out)
            if counts and (wrong := (values < 0) | (values != np.floor(values))).any():
                row, column = np.argwhere(wrong)[0]
                cause = f"row {start + row} holds {values[row, column]:g}, which is not a count"
                raise FvError(cause, "A Poisson model takes whole numbers from 0.")
            return Rows(values, self._weights(start, stop), self._positions(start, stop))

    def row_classes(self, start: int, stop: int) -> np.ndarray:
        assert self.fields.classes
        return self.fields.classes.read(0, start, stop)[:, 0]

    def measure(self) -> None:
        """Find the extent of its positions: the grid, the image's size, or else the box around its points."""
        with located(self.place):
            if grid := self.fields.grid_shape:  # each row is the middle of its cell
                low = np.full(2, -0.5)
                high = low + grid[::-1]
            elif not self.fields.points:
                remedy = "Store `keypoints` or `coords` beside the descriptors, or give --grid."
                raise FvError("it has no positions", remedy)
            elif (size := self._image_size()) is not None:
                low = np.zeros(2)
                high = size
            else:
                low, high = self._box()
        flat = ~(high > low)  # such points sit in the middle
        self.extent = np.stack([np.where(flat, low - 0.5, low), np.where(flat, 1, high - low)])

    def _image_size(self) -> np.ndarray | None:
        """Its width and height."""
        stored = self.fields.image_size
        if stored is None:
            return None
        if stored.may_be_numbers and stored.size == 2:
            size = read(stored)
        elif stored.may_be_numbers and stored.shape[1:] == (2,) and self.number < stored.shape[0]:
            size = read(stored, (slice(self.number, self.number + 1), slice(0, 2)))
        else:
            raise FvError(f"{stored} gives it no width and height", "Store those two numbers, or remove it.")
        size = size.ravel().astype(np.float64)
        if not (np.isfinite(size) & (size > 0)).all():
            raise FvError(f"its image_size is {size.tolist()}", "Store its width and height, or remove it.")
        return size[::-1] if self.fields.height_first else size

    def _box(self) -> tuple[np.ndarray, np.ndarray]:
        low = np.full(2, np.inf)
        high = -low
        for start in range(0, self.rows, EXTENT_ROWS):
            points = self.points(start, min(start + EXTENT_ROWS, self.rows))
            low = np.minimum(low, points.min(axis=0))
            high = np.maximum(high, points.max(axis=0))
        return low, high

    def points(self, start: int, stop: int) -> np.ndarray:
        """(rows, 2): x and y in the file's own units."""
        if grid := self.fields.grid_shape:
            dropped = 0 if self.fields.grid else self.first  # --grid describes the rows that are left
            y, x = np.divmod(dropped + np.arange(start, stop), grid[1])
            return np.column_stack([x, y])
        assert self.fields.points
        return self._field(self.fields.points, start, stop, "the position of ")[:, :2].astype(np.float64)

    def _positions(self, start: int, stop: int) -> np.ndarray | None:
        """(rows, 2): x and y from 0 to 1, once the item is measured."""
        if self.extent is None:
            return None
        origin, size = self.extent
        points = self.points(start, stop)
        # Tools differ by half a pixel on where an image starts, and float16 rounds to a thousandth.
        slack = 1 + size / 1000
        outside = ((points < origin - slack) | (points > origin + size + slack)).any(axis=1)
        if outside.any():
            row = outside.argmax()
            cause = f"row {start + row} is at {points[row].tolist()}, outside its image_size, {size.tolist()}"
            raise FvError(cause, "Store the width and then the height, in the units of the positions.")
        return ((points - origin) / size).clip(0, 1)

    def _weights(self, start: int, stop: int) -> np.ndarray | None:
        if not self.fields.weights:
            return None
        weights = self._field(self.fields.weights, start, stop, "the weight of ")[:, 0].astype(np.float64)
        if (weights < 0).any():
            row = (weights < 0).argmax()
            raise FvError(f"the weight of row {start + row} is {weights[row]}", "Weights cannot be negative.")
        return weights

    def _field(
        self,
        view: View,
        start: int,
        stop: int,
        what: str = "",
        checked: bool = True,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        values = view.read(self.member, self.first + start, self.first + stop, out)
        if checked and not all_finite(values):
            row, column = np.argwhere(~np.isfinite(values))[0]
            found = "NaN" if np.isnan(values[row, column]) else "infinite"
            cause = f"{what}row {start + row} is {found}" + ("" if what else f" in column {column}")
            raise FvError(cause, "Mend or remove that row.")
        return values


def all_finite(values: np.ndarray) -> bool:
    if values.dtype == np.float16:
        # NumPy tests halves one at a time, but their bits in bulk. Infinity is 0x7C00, and NaN lies above it.
        positive = values.view(np.int16).max(initial=0) < 0x7C00
        negative = values.view(np.uint16).max(initial=0) < 0xFC00
        return bool(positive and negative)
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())
