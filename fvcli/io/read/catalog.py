"""A command's items, with the checks that come before any long work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fvcli.digest import digest
from fvcli.errors import FvError, listing, located
from fvcli.io.item_table import ItemTable
from fvcli.io.read.folders import Account
from fvcli.io.read.items import Fields, Item
from fvcli.io.read.skipping import Skips
from fvcli.io.read.view import View
from fvcli.io.source import MachineError, Source
from fvcli.io.stages import Stages, differences
from fvcli.io.text import folded

PROBED_ITEMS = 16
MAX_DIMS = 1 << 16


@dataclass
class Catalog(Skips):
    items: list[Item]
    sources: list[Source] = field(default_factory=list)
    sorted_by_name: bool = False
    stages: Stages = field(default_factory=Stages)  # how its rows were extracted and read
    columns: tuple[str, ...] = ()  # the names of the values in a row, where tables name them
    account: Account = field(default_factory=Account)
    # Where only a model could show which way some matrices run: the error if none does, and a function
    # that turns them to fit its dimension and says whether that settled it.
    doubt: FvError | None = None
    turn: Callable[[int], bool] | None = None

    @property
    def names(self) -> list[str]:
        return [item.name for item in self.items]

    @property
    def labels(self) -> list[str] | None:
        return _column(self.items, "labels")

    @property
    def groups(self) -> list[str] | None:
        return _column(self.items, "groups")

    @property
    def table(self) -> ItemTable:
        """Made anew each time, since items are dropped as they turn out to be bad."""
        texts = {key: _column(self.items, key) for key in self.items[0].cells} if self.items else {}
        return ItemTable.of(
            self.names, counts=np.array([item.rows for item in self.items], np.int64), **texts
        )

    @property
    def rows(self) -> int:
        return sum(item.rows for item in self.items)

    def keep(self, check: Callable[[Item], object]) -> None:
        """Reject the items with rows for which `check` raises."""
        kept = []
        for item in self.items:
            try:
                if item.rows:
                    check(item)
                kept.append(item)
            except FvError as error:
                self.reject(item.name, error)
        self.items = kept
        if not kept:
            raise FvError("no item is left to work on", "Check the input with `fvcli info`.")

    def require(self, dims: int | None, positions: bool = False) -> int:
        """Check that every row has `dims` values, or as many as most items have, and return that number."""
        if dims and self.turn and self.turn(dims):
            self.doubt = self.turn = None
        if self.doubt:
            raise self.doubt
        filled = [item for item in self.items if item.rows]
        counted = Counter(item.dims for item in filled)
        wanted = dims or max(counted, key=counted.__getitem__, default=0)
        views = [item.fields.descriptors for item in filled]

        def check(item: Item) -> None:
            if item.dims > MAX_DIMS:
                cause = f"{item.place}: its rows have {item.dims} values, and the limit is {MAX_DIMS}"
                raise FvError(cause, "If the axes run the other way, give --layout.")
            if item.dims != wanted:
                other = "the model takes" if dims else "the other items have"
                cause = f"{item.place}: its rows have dimension {item.dims}, and {other} {wanted}"
                raise FvError(cause, _axes_remedy(item.fields.descriptors, views, dims))
            if positions:
                item.measure()

        self.keep(check)
        return wanted

    def require_extracted_like(self, making: dict[str, Any], whose: str) -> None:
        """Descriptors of two networks or layers may have one length, and still mean nothing to each other."""
        if text := differences(self.stages.making, making):
            cause = f"the descriptors were not made like {whose}: {text}"
            raise FvError(cause, "Extract them all with the same options.")

    def match_columns(self, model_columns: tuple[str, ...] = ()) -> None:
        """Put named columns in the model's order, or else in that of the first input that names them."""
        named = [item for item in self.items if item.fields.column_names]
        if not named:
            return
        self.columns = model_columns or named[0].fields.column_names
        whose = "the model" if model_columns else named[0].place
        arranged: dict[int, tuple[Fields, Fields]] = {}  # holding the old keeps its id from being reused

        def arrange(item: Item) -> None:
            old = item.fields
            if id(old) not in arranged:
                with located(item.place):
                    arranged[id(old)] = (old, _in_order(old, self.columns, whose))
            item.fields = arranged[id(old)][1]

        self.keep(arrange)

    def require_rows(self) -> None:
        if not self.rows:
            raise FvError(f"{listing(s.name for s in self.sources) or 'the input'}: there are no descriptors")

    def require_unique_names(self) -> None:
        seen: dict[str, Item] = {}
        for item in self.items:
            if seen.setdefault(item.name, item) is not item:
                cause = f"two items have one name: {seen[item.name].place} and {item.place}"
                raise FvError(cause, "Add --names path to put each file's path in its items' names.")

    def fingerprint(self, named: bool = True) -> str:
        """Of the names, sizes and labels, and of a few rows. It does not depend on where the files lie."""
        filled = [item for item in self.items if item.rows]
        probes: list[object] = []
        for item in filled[:: max(len(filled) // PROBED_ITEMS, 1)]:
            try:
                probes += item.read(item.rows // 2, item.rows // 2 + 1)
            except MachineError:
                raise
            except FvError:
                continue  # whoever reads the whole item reports it
        classes = [item.fields.classes.array for item in filled if item.fields.classes]
        labels = [array.astype(np.intp) for array in classes if isinstance(array, np.ndarray)]
        sizes = [(item.name, item.rows, item.label, item.fields.class_names) for item in self.items]
        others = [cells for key in ("events", "folds") if (cells := _column(self.items, key))]
        return (
            digest(sizes, *labels, *others, *probes)
            if named
            else digest([item.rows for item in filled], *probes)
        )


def _column(items: list[Item], key: str) -> list[str] | None:
    """If every item has an entry."""
    return [item.cells[key] for item in items] if all(key in item.cells for item in items) else None


def _in_order(fields: Fields, wanted: tuple[str, ...], whose: str) -> Fields:
    if fields.column_names == wanted:
        return fields
    own = list(map(folded, fields.column_names))
    theirs = list(map(folded, wanted))
    if not own or own == theirs:
        return fields
    if sorted(own) != sorted(set(theirs)) or len(own) != len(theirs):
        cause = f"its columns are {listing(fields.column_names, 12)}, and {whose} has {listing(wanted, 12)}"
        if max(len(own), len(theirs)) > 12:  # those lists are cut, perhaps before the difference
            unshared = set(own) ^ set(theirs)
            names = [name for name in (*fields.column_names, *wanted) if folded(name) in unshared]
            cause += f"; only one of them has {listing(names)}"
        raise FvError(cause, "Name them alike, or choose them with --columns; numbers there match by place.")
    view = fields.descriptors
    place_of = dict(zip(own, view.columns or range(len(own)), strict=True))
    reordered = replace(view, columns=tuple(place_of[name] for name in theirs))
    return replace(fields, descriptors=reordered, column_names=wanted)


def _axes_remedy(view: View, views: list[View], dims: int | None) -> str:
    swapped = view.layout.translate(str.maketrans("ND", "DN"))
    if swapped != view.layout and "N" in view.layout and "D" in view.layout:
        agree = view.rows == dims if dims else all(other.rows == view.rows for other in views[:100])
        if agree:
            return f"Its shape is {view.array.shape}. If the axes run the other way, give --layout {swapped}."
    return "Check the model and --layout, or choose the arrays with FILE::PATH or --select."
