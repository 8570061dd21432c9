"""From an array whose axes are settled to its items, each with its companions."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from fvcli.errors import FvError
from fvcli.io import text
from fvcli.io.arrays import Stored
from fvcli.io.containers import open_container, read, read_texts
from fvcli.io.read.bags import bags_of
from fvcli.io.read.beside import Annotator
from fvcli.io.read.discover import MAX_ITEMS, Found, join
from fvcli.io.read.items import POINT_VALUES, Fields, Item
from fvcli.io.read.view import View


@dataclass(frozen=True)
class Splitter:
    """What the user said about every array."""

    drop_rows: int = 0
    columns: tuple[str, ...] = ()
    weights: str | Stored | None = None  # the name of an array beside the descriptors, or a file's array
    grid: tuple[int, int] | None = None
    annotator: Annotator = field(default_factory=Annotator)

    def items(self, found: Found, layout: str) -> list[Item]:
        column = found.beside.get("items")
        view = View(found.stored, layout)
        many = bool(column or found.beside.get("offsets")) or "B" in layout
        if not found.stored.size and not column and "items" in dict(found.stored.source.columns.roles):
            return []  # a table with no rows has no bags
        if not found.stored.size and not many:
            items = [Item(found.name, Fields(view), rows=0)]
        else:
            spans = _bag_spans(view, column) if column else _spans(view, found.beside.get("offsets"))
            fields = self._fields(found, view)
            if column and bags_of(column).order is not None:
                fields = _regrouped(fields, column)
            items = []
            for number, (member, start, stop) in enumerate(spans):
                first = min(start + self.drop_rows, stop)
                name = f"{found.name}/{number}" if many else found.name
                items.append(Item(name, fields, rows=stop - first, first=first, member=member, number=number))
        require_grid(items, self.grid)
        if column or (many and "names" in found.beside):
            _name(items, bags_of(column).names if column else _stored_names(found, len(items)), found.prefix)
        self.annotator.annotate(found, items, many)
        return items

    def _fields(self, found: Found, view: View) -> Fields:
        weights = None
        if self.weights:
            array = self.weights if isinstance(self.weights, Stored) else found.beside.get("weights")
            if array is None:
                cause = f"it has no {self.weights!r} beside its descriptors"
                raise FvError(cause, "--weights takes that name, or a file.")
            weights = _row_for_row(array, view, range(1, 2), found.matlab)
            if weights is None:
                cause = f"weights of shape {array.shape} do not fit its shape {found.stored.shape}"
                raise FvError(cause, "Give one a row.")
        points = found.beside.get("points")
        names = found.column_names
        chosen = [] if found.is_table else text.columns(self.columns, list(names), view.length("D"))
        return Fields(
            replace(view, columns=tuple(chosen) or None),
            weights=weights,
            points=_row_for_row(points, view, POINT_VALUES, found.matlab) if points else None,
            grid=self.grid,
            image_size=found.beside.get("image_size"),
            height_first="tile_idx" in found.beside,  # the mark of deep-image-matching
            column_names=tuple(names[at] for at in chosen) if names and chosen else names,
        )


def require_grid(items: list[Item], grid: tuple[int, int] | None) -> None:
    for item in items:
        if grid and item.rows not in (0, grid[0] * grid[1]):
            cause = f"its {item.rows} rows do not fill --grid {grid[0]}x{grid[1]}"
            raise FvError(cause, "Drop class and register tokens with --drop-rows.")


def _name(items: list[Item], names: list[str], prefix: str) -> None:
    for item, name in zip(items, names, strict=True):
        item.name = join(prefix, name)


def _stored_names(found: Found, count: int) -> list[str]:
    stored = found.beside["names"]
    names = read_texts(open_container(stored.source), stored.key) or []
    if len(names) != count:
        raise FvError(f"it has {len(names)} {stored.key} for {count} items", "Store one for each item.")
    return names


def _regrouped(fields: Fields, column: Stored) -> Fields:
    views = {"descriptors": fields.descriptors, "weights": fields.weights, "points": fields.points}
    return replace(fields, **{name: replace(view, bags=column) for name, view in views.items() if view})  # type: ignore[arg-type]


def _bag_spans(view: View, column: Stored) -> list[tuple[int, int, int]]:
    if "N" not in view.layout or "B" in view.layout or column.size != view.rows:
        cause = f"its {column.key} has {column.size} values, and its shape is {view.array.shape}"
        raise FvError(cause, "--item-column takes one value for each row of a matrix. Check --layout.")
    return [(0, start, stop) for start, stop in pairwise(bags_of(column).edges.tolist())]


def _row_for_row(array: Stored, view: View, widths: range, matlab: bool) -> View | None:
    """`array` seen with the same items and rows as `view`, and a number of columns in `widths`."""
    axes = view.layout.replace("D", "")
    with_columns = [f"D{axes}", f"{axes}D"] if matlab and view.layout != "ND" else [f"{axes}D", f"D{axes}"]
    for layout in (axes, *with_columns, view.layout) if array.may_be_numbers else ():
        other = View(array, layout)
        fits = len(layout) == len(array.shape) and all(
            other.length(axis) == view.length(axis) for axis in axes
        )
        if fits and other.length("D") in widths:
            return other
    return None


def _spans(view: View, offsets: Stored | None) -> list[tuple[int, int, int]]:
    """Each item's place on the B axis, its first row, and the row after its last."""
    count = offsets.size - 1 if offsets else view.length("B")
    if count > MAX_ITEMS:
        raise FvError(
            f"it claims {count} items, and the limit is {MAX_ITEMS}", "Split it, or check --layout."
        )
    if not offsets:
        rows = view.rows
        return [(member, 0, rows) for member in range(count)]
    edges = read(offsets).ravel() if offsets.may_be_numbers else np.empty(0)
    in_order = len(edges) and edges[0] == 0 and edges[-1] == view.rows and (edges[1:] >= edges[:-1]).all()
    if not in_order or (edges != np.floor(edges)).any() or "B" in view.layout:
        raise FvError(
            f"its offsets do not rise from 0 to its {view.rows} rows", "Store items + 1 whole numbers."
        )
    return [(0, start, stop) for start, stop in pairwise(edges.astype(np.int64).tolist())]
