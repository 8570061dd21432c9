"""The labels, groups and the like that an input holds itself: as arrays beside its rows, or as columns."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain

import numpy as np

from fvcli.errors import FvError, located
from fvcli.io.arrays import Coded, Stored, natural
from fvcli.io.cells import cleaned, column_of, is_flag
from fvcli.io.containers import HELD, kind_of, open_container, read_coded
from fvcli.io.formats.table import Table
from fvcli.io.item_table import COLUMNS, ItemTable
from fvcli.io.read.bags import bags_of
from fvcli.io.read.discover import Found
from fvcli.io.read.items import Item
from fvcli.io.read.labels import Labelling, report_missing, require_distinct, whole_groups
from fvcli.io.read.leaks import require_no_hidden_groups
from fvcli.io.read.options import NONE, LabelOptions
from fvcli.io.read.view import View
from fvcli.io.source import reading

log = logging.getLogger("fvcli")
Arrays = list[tuple[Found, list[Item]]]  # each with all the items that it was cut into
ROLES = ("labels", "groups", "patients", "events", "censored", "folds")


@dataclass(frozen=True)
class Annotator:
    row_labels: bool = False  # whether a label may belong to a row
    exact_labels: bool = False

    def annotate(self, found: Found, items: list[Item], many: bool) -> None:
        """Fill in the cells of the `items` that `found` was cut into."""
        for role in ROLES if items else ():
            if stored := found.beside.get(role):
                cells = self._per_item(found, items, role, stored, many)
                for item, cell in zip(items, cells or (), strict=False):
                    item.cells[column_of(role)] = cell

    def _per_item(
        self, found: Found, items: list[Item], role: str, stored: Stored, many: bool
    ) -> list[str] | None:
        place, length = found.in_list or (0, 1)
        if stored.size in (1, length) and role in {"patients", *found.asked}:  # one cell for all its items
            column = _read_column(role, stored, self.exact_labels)
            return [column.values[column.codes[min(place, stored.size - 1)]]] * len(items)
        view = items[0].fields.descriptors
        by_bag = "items" in found.beside
        by_row = "B" not in view.layout and stored.size == view.rows and (by_bag or stored.size != len(items))
        if not by_row:
            if stored.size == len(items):
                if by_bag and sorted(names := [item.name for item in items], key=natural) != names:
                    cause = f"its {stored.key} could follow the order of the rows, or of the items' names"
                    raise FvError(cause, "Store one for each row, or give --labels a table of names.")
                return _read_column(role, stored, self.exact_labels).cells()
            if many or role in found.asked:
                cause = f"it has {stored.size} {stored.key} for {len(items)} items"
                raise FvError(cause, "Store one for each item, or for each row.")
            return None
        if role == "labels" and not (self.row_labels or many or role in found.asked):
            return None
        column = _read_column(role, stored, self.exact_labels)
        if view.bags:
            column = Coded(column.codes[bags_of(view.bags).order], column.values)
        mixed = _first_mixed(items, column.codes)
        if role == "labels" and self.row_labels and (mixed or not by_bag):
            label_rows(items, column, starts=[item.first for item in items])
            return None
        if mixed and (role in found.asked or (role != "patients" and not by_bag)) and many:
            cause = f"the rows of the item {mixed.name!r} differ in {stored.key}"
            raise FvError(cause, "Give all the rows of an item one value there.")
        if mixed:
            if self.row_labels and role in ("groups", "patients"):
                _note_groups(items, column)
            return None
        return [column.values[column.codes[item.first]] if item.rows else "" for item in items]


@lru_cache(maxsize=4)  # the members of a list share their columns
def _read_column(role: str, stored: Stored, exact_labels: bool) -> Coded:
    column = read_coded(stored)
    if kind_of(open_container(stored.source)):  # what is missing was settled when fvcli wrote it
        return column
    return column.renamed(cleaned(role, column.values, exact_labels))


HELD.append(_read_column)


def _first_mixed(items: list[Item], codes: np.ndarray) -> Item | None:
    """The first item whose rows have more than one code."""
    changes = np.flatnonzero(codes[1:] != codes[:-1]) + 1
    first = np.array([item.first for item in items])
    last = first + [item.rows - 1 for item in items]
    mixed = np.searchsorted(changes, first, "right") < np.searchsorted(changes, last, "right")
    return items[mixed.argmax()] if mixed.any() else None


def _note_groups(items: list[Item], groups: Coded) -> None:
    """Give each item the names of its rows' groups, by which predict knows what mle saw."""
    for item in items:
        codes = np.unique(groups.codes[item.first : item.first + item.rows])
        item.fields = replace(item.fields, group_names=tuple(groups.values[code] for code in codes))


def label_rows(items: list[Item], labels: Coded, starts: list[int]) -> None:
    """Give each item's rows the `labels` from its place in `starts` on."""
    names = tuple(labels.values)
    for item, start in zip(items, starts, strict=True):
        classes = View(labels.codes[start : start + item.rows], "N")
        item.fields = replace(item.fields, classes=classes, class_names=names)
        item.cells.pop("labels", None)


def label_items(
    items: list[Item],
    places: list[int],
    labelling: Labelling,
    arrays: Arrays,
    sorted_by_name: bool,
    for_splits: bool,
) -> None:
    """Settle the cells of the chosen `items`, from the input's own columns and from the options."""
    options = labelling.options
    own = _own_table(items, arrays, options)
    table = labelling.apply(own, places, sorted_by_name, for_splits)
    if table.labels is own.labels:
        _check_own_labels(items, options)
    if for_splits and table.labels and table.groups is None and options.groups is None:
        _require_no_hidden_groups(items, table.labels, arrays)
    columns = table.without("names").columns
    for i, item in enumerate(items):
        item.cells.pop("patients", None)
        item.cells.pop("groups", None)
        for key, cells in columns.items():
            item.cells[key] = cells[i]


def _own_table(items: list[Item], arrays: Arrays, options: LabelOptions) -> ItemTable:
    """The columns that all the items have; and groups if any has one, so that those are not parted."""
    shared = [key for key in items[0].cells if key in COLUMNS and all(key in item.cells for item in items)]
    table = ItemTable.of(
        [item.name for item in items], **{key: [item.cells[key] for item in items] for key in shared}
    )
    groups = [item.cells.get("groups", item.cells.get("patients")) for item in items]
    if not any(groups) or options.groups == NONE:
        return table.without("groups")
    titles = [found.beside["patients"].key for found, own in arrays if own and "patients" in own[0].cells]
    cells = [group or "" for group in groups]
    if titles and is_flag(titles[0], cells):
        return table
    if titles and options.groups is None:
        log.info("grouping the items by %s; --groups names another column", titles[0])
    return table.plus(groups=whole_groups(cells, table.names))


def _check_own_labels(items: list[Item], options: LabelOptions) -> None:
    of_items = [item.cells["labels"] for item in items if "labels" in item.cells]
    of_rows = {id(item.fields.class_names): item.fields.class_names for item in items}.values()
    arrays = {id(item.fields): item.fields.descriptors.array for item in items if item.label}.values()
    sources = {array.source for array in arrays if isinstance(array, Stored)}
    if len(sources) == 1 and kind_of(open_container(*sources)):  # fvcli checked them when it wrote them
        return
    with located(items[0].place.rpartition(", item ")[0]):
        require_distinct(chain(of_items, *of_rows), options)
    report_missing(of_items)


def _require_no_hidden_groups(items: list[Item], labels: list[str], arrays: Arrays) -> None:
    place_of = {id(item): place for place, item in enumerate(items)}
    columns: dict[str, list[str]] = {}
    for found, own in arrays:
        with reading(found.stored.source.name):
            for title, cells in _unused_columns(found, own) if len(own) > 1 else ():
                column = columns[title] = columns.get(title) or [""] * len(items)
                for item, cell in zip(own, cells, strict=True):
                    if id(item) in place_of:
                        column[place_of[id(item)]] = cell
    with located(items[0].place.rpartition(", item ")[0]):
        require_no_hidden_groups(columns.items(), labels)


def _unused_columns(found: Found, items: list[Item]) -> Iterator[tuple[str, list[str]]]:
    """What else the file says of all the `items` of one array: each title, with a cell for each item."""
    view = items[0].fields.descriptors
    container = open_container(found.stored.source)
    numbers = np.array([item.number for item in items])
    first_rows = numbers if "B" in view.layout else np.minimum([item.first for item in items], view.rows - 1)
    if view.bags:
        first_rows = bags_of(view.bags).order[first_rows]  # type: ignore[index]
    if isinstance(container, Table):
        rising, back = np.unique(first_rows, return_inverse=True)
        yield from ((title, [cells[i] for i in back]) for title, cells in container.identifiers(rising))
        return
    used = {stored.key for stored in (found.stored, *found.beside.values())}
    for title, key in container.neighbours(found.stored.key).items():
        stored = None if key in used else container.entry(key)
        if stored and not stored.problem and stored.size in stored.shape:
            if "B" not in view.layout and stored.size == view.rows:
                yield title, read_coded(stored).cells(first_rows)
            elif stored.size == len(items):
                yield title, read_coded(stored).cells()
