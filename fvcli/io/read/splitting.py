"""From an array whose axes are settled to its items, each with its companions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from fvcli.errors import FvError
from fvcli.io import text
from fvcli.io.arrays import Stored
from fvcli.io.containers import open_container, read, read_texts
from fvcli.io.read.discover import MOST_ITEMS, Found, join
from fvcli.io.read.items import POINT_VALUES, Fields, Item, View


@dataclass(frozen=True)
class Splitter:
    """What the user said about every array."""

    drop_rows: int = 0
    columns: tuple[str, ...] = ()
    weights: str | Stored | None = None  # the name of an array beside the descriptors, or a file's array
    grid: tuple[int, int] | None = None
    row_labels: bool = False  # whether a label may belong to a row

    def items(self, found: Found, layout: str) -> list[Item]:
        view = View(found.stored, layout)
        offsets = found.beside.get("offsets")
        many = bool(offsets) or "B" in layout
        if not found.stored.size and not many:
            items = [Item(found.name, Fields(view), rows=0)]
        else:
            fields = self._fields(found, view)
            items = []
            for number, (member, start, stop) in enumerate(_spans(view, offsets)):
                first = min(start + self.drop_rows, stop)
                name = f"{found.name}/{number}" if many else found.name
                items.append(Item(name, fields, rows=stop - first, first=first, member=member, number=number))
        self._require_grid(items)
        for role in ("names", "groups", "labels") if many else ("groups", "labels"):
            if role in found.beside:
                self._name_and_label(found, items, role, many)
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

    def _require_grid(self, items: list[Item]) -> None:
        for item in items:
            if self.grid and item.rows not in (0, self.grid[0] * self.grid[1]):
                cause = f"its {item.rows} rows do not fill --grid {self.grid[0]}x{self.grid[1]}"
                raise FvError(cause, "Drop class and register tokens with --drop-rows.")

    def _name_and_label(self, found: Found, items: list[Item], role: str, many: bool) -> None:
        stored = found.beside[role]
        if stored.size == len(items):
            texts = read_texts(open_container(stored.source), stored.key) or []
            for item, own in zip(items, texts, strict=False):
                if role == "names":
                    item.name = join(found.prefix, own)
                else:
                    item.cells[role] = own
        elif role == "labels" and self.row_labels and items and _labels_rows(stored, items[0].fields):
            texts = read_texts(open_container(stored.source), stored.key) or []
            label_rows(items, texts, starts=[item.first for item in items])
        elif many:
            raise FvError(
                f"it has {stored.size} {stored.key} for {len(items)} items", "Store one for each item."
            )


def _labels_rows(labels: Stored, fields: Fields) -> bool:
    return "B" not in fields.descriptors.layout and labels.size == fields.descriptors.rows


def label_rows(items: list[Item], labels: list[str], starts: list[int]) -> None:
    """Give each item's rows the `labels` from its place in `starts` on."""
    names = tuple(dict.fromkeys(labels))
    code_of = {name: code for code, name in enumerate(names)}
    codes = np.fromiter(map(code_of.__getitem__, labels), np.intp, len(labels))
    for item, start in zip(items, starts, strict=True):
        classes = View(codes[start : start + item.rows], "N")
        item.fields = replace(item.fields, classes=classes, class_names=names)
        item.cells.pop("labels", None)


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
    if count > MOST_ITEMS:
        raise FvError(
            f"it claims {count} items, and the limit is {MOST_ITEMS}", "Split it, or check --layout."
        )
    if not offsets:
        return [(member, 0, view.rows) for member in range(count)]
    edges = read(offsets).ravel() if offsets.may_be_numbers else np.empty(0)
    in_order = len(edges) and edges[0] == 0 and edges[-1] == view.rows and (edges[1:] >= edges[:-1]).all()
    if not in_order or (edges != np.floor(edges)).any() or "B" in view.layout:
        raise FvError(
            f"its offsets do not rise from 0 to its {view.rows} rows", "Store items + 1 whole numbers."
        )
    return [(0, start, stop) for start, stop in pairwise(edges.astype(np.int64).tolist())]
