"""From a command's INPUT arguments and options to its catalog.

The steps, in order: find each file's arrays, settle their axes, split them into items, and then name, select
and label the items.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from fvcli.errors import FvError, listing, located
from fvcli.io.arrays import Stored
from fvcli.io.containers import is_result, open_container, require_whole
from fvcli.io.formats.table import Table
from fvcli.io.read.arguments import Entry, expand, read_list, split_path
from fvcli.io.read.axes import check_layout, possible_layouts, settle
from fvcli.io.read.catalog import Catalog, printable
from fvcli.io.read.discover import Discovery, Found
from fvcli.io.read.files import Files
from fvcli.io.read.items import Item
from fvcli.io.read.labels import Labels, label_names, require_distinct
from fvcli.io.read.options import InputOptions, names_a_file
from fvcli.io.read.selection import select
from fvcli.io.read.skipping import Skipped
from fvcli.io.read.splitting import Splitter, label_rows
from fvcli.io.source import Columns, reading
from fvcli.io.stages import Stages
from fvcli.progress import progress


def open_catalog(
    files: Files, arguments: Sequence[str], options: InputOptions, row_labels: bool = False
) -> Catalog:
    """With `row_labels` a label may belong to a row; otherwise a labelled row of a table is an item."""
    return _Opening(files, options, row_labels).open(arguments)


class _Opening:
    def __init__(self, files: Files, options: InputOptions, row_labels: bool) -> None:
        self.files = files
        self.options = options
        self.catalog = Catalog([], skipping=options.on_error == "skip")
        self.broken: list[Skipped] = []  # these trouble nobody unless they are selected
        weights = _weights(files, options.chosen_weights)
        # With no label file, --label-column and --groups name columns of the input itself.
        own_labels = None if options.labels else options.label_column
        self.columns = Columns(
            values=tuple(name.strip() for name in options.chosen_columns.split(","))
            if options.chosen_columns
            else (),
            label=own_labels,
            group=options.groups if own_labels else None,
            weight=weights if isinstance(weights, str) else None,
            header_line=options.header,
        )
        self.layout = (
            "BD" if own_labels and not row_labels else options.layout and check_layout(options.layout)
        )
        self.splitter = Splitter(
            drop_rows=options.drop_rows or 0,
            columns=self.columns.values,
            weights=weights,
            grid=options.grid,
            row_labels=row_labels and not (options.labels or options.folder_labels),
        )
        self.row_labels = row_labels
        given = {"labels": options.labels and options.labels[0], "weights": options.chosen_weights}
        self.named_files = {role: split_path(argument) for role, argument in given.items() if argument}

    def open(self, arguments: Sequence[str]) -> Catalog:
        catalog = self.catalog
        options = self.options
        lists = [value[1:] for value in (options.names, *options.select) if value.startswith("@")]
        companions = [*lists, *(path for path, inside in self.named_files.values() if not inside)]
        entries = list(expand(self.files, arguments, catalog.account, companions))
        everything: list[Found] = []
        with progress("open", len(entries), "files") as advance:
            for entry in entries:
                advance(1)
                try:
                    everything += self._find(entry)
                except FvError as error:
                    catalog.reject(entry.stem, error)
                catalog.sorted_by_name |= entry.in_folder and len(entries) > 1
        if isinstance(self.splitter.weights, Stored):
            if len(everything) > 1:
                raise FvError(
                    "one --weights file fits one array", "Store weights beside each, and give their name."
                )
            catalog.sources.append(self.splitter.weights.source)
        catalog.doubt = settle(everything)
        self._split(everything)
        if options.names.startswith("@"):
            self._name_from_list(options.names[1:])
        chosen = self._select()
        self._label(chosen)
        catalog.items = [catalog.items[place] for place in chosen]
        catalog.match_columns()
        catalog.stages = catalog.stages.plus("reading", options.stage)
        catalog.account.report()
        return catalog

    def _find(self, entry: Entry) -> list[Found]:
        """The file's arrays that hold items, each with the layouts that it may have."""
        catalog = self.catalog
        source = replace(self.files.find(entry.path, as_input=not entry.in_folder), columns=self.columns)
        with reading(source.name):
            container = open_container(source)
            if entry.in_folder:
                if is_result(container):  # not counted as an input, so that a second run may replace it
                    catalog.account.companions[source.name] = None
                    return []
                self.files.find(entry.path)
            require_whole(container)
            is_table = isinstance(container, Table)
            if (self.columns.label or self.columns.header_line is not None) and not is_table:
                raise FvError(
                    "--label-column and --header are for text tables", "Give labels with --labels FILE."
                )
            path = os.path.normpath(source.name) if self.options.names == "path" else ""
            claimed = {
                role: inside
                for role, (named, inside) in self.named_files.items()
                if inside and os.path.realpath(named) == os.path.realpath(entry.path)
            }
            discovery = Discovery(container, entry.inside, self.columns.weight, claimed)
            everything = discovery.found(stem=path or entry.stem, prefix=path, account=catalog.account)
            stages = Stages.of(container)
            catalog.require_extracted_like(stages.making, "this file's")
            catalog.stages = catalog.stages.merged(stages)
            self.files.find_linked(container)
        catalog.sources.append(source)
        catalog.sorted_by_name |= discovery.sorted_by_name
        for found in everything:
            try:
                with located(found.place):
                    if found.problem:
                        raise found.problem
                    found.layouts = possible_layouts(found, self.layout, container.fixed_axes)
            except FvError as error:
                self.broken.append(Skipped(printable(found.name), error))
        return [found for found in everything if found.layouts]

    def _split(self, everything: list[Found]) -> None:
        # Models often return a batch of one. Where every array is such a batch, each is one item.
        unbatch = all(_is_batch_of_one(found) for found in everything if "B" in found.layouts[0])
        turnable: list[tuple[Found, Item]] = []
        for found in everything:
            try:
                with reading(found.place):
                    items = self.splitter.items(found, found.layouts[0])
            except FvError as error:
                self.broken.append(Skipped(printable(found.name), error))
                continue
            for item in items:
                batched = unbatch and "B" in found.layouts[0] and "names" not in found.beside
                item.name = printable(found.name if batched else item.name)
            self.catalog.items += items
            turnable += [(found, items[0])] if len(found.layouts) == 2 else []
        self.catalog.turn = partial(_turn, self.splitter, turnable) if turnable else None

    def _name_from_list(self, path: str) -> None:
        names = read_list(self.files, path)
        items = self.catalog.items
        for skipped in (*self.broken, *self.catalog.skipped):  # the names after it would all be wrong
            raise skipped.error
        if self.catalog.sorted_by_name:
            cause = f"{path}: fvcli sorted these items, so the order of this list means nothing"
            raise FvError(cause, "A list names the items of an array, or of files given one by one.")
        if len(names) != len(items):
            raise FvError(
                f"{path}: it has {len(names)} names for {len(items)} items", "Give one on each line."
            )
        for item, name in zip(items, names, strict=True):
            item.name = name

    def _select(self) -> list[int]:
        """The places of the selected items."""
        catalog = self.catalog
        sound = len(catalog.items)
        unread = [skipped.name for skipped in (*self.broken, *catalog.skipped)]
        places = select(self.files, catalog.names + unread, self.options.select)
        for place in places:
            if sound <= place < sound + len(self.broken):
                catalog.reject(*self.broken[place - sound])
        chosen = [place for place in places if place < sound]
        if not chosen:
            raise FvError(f"{listing(s.name for s in catalog.sources) or 'the input'}: no item could be read")
        return chosen

    def _label(self, chosen: list[int]) -> None:
        catalog = self.catalog
        options = self.options
        items = catalog.items
        if self.columns.label:  # the splitter has read them
            own = (label for item in items for label in item.fields.class_names or [item.label or ""])
            with located(listing(source.name for source in catalog.sources)):
                require_distinct(own, options)
            return
        file = Labels.read(self.files, options, catalog.names) if options.labels else None
        if file and file.table:
            catalog.require_unique_names()
        elif file and (self.broken or catalog.skipped):
            raise FvError(
                f"{file.name}: with items unread, its order means nothing", "Give name,label pairs."
            )
        elif file and len(items) != len(file.in_order) == catalog.rows:
            if self.row_labels and not catalog.sorted_by_name:
                with located(file.name):
                    require_distinct(file.in_order, options)
                label_rows(items, file.in_order, starts=[0, *accumulate(item.rows for item in items[:-1])])
                return
            if len(items) == 1:
                raise FvError(
                    f"{file.name}: it labels the rows of one item", "For an item a row, add --layout BD."
                )
        labels, groups = label_names(self.files, options, catalog.names, chosen, catalog.sorted_by_name, file)
        for i, place in enumerate(chosen):
            given = {"labels": labels, "groups": groups}
            items[place].cells = items[place].cells | {key: cells[i] for key, cells in given.items() if cells}


def _is_batch_of_one(found: Found) -> bool:
    layout = found.layouts[0]
    return len(layout) > 2 and found.stored.shape[layout.index("B")] == 1


def _turn(splitter: Splitter, turnable: list[tuple[Found, Item]], dims: int) -> bool:
    """Read the unsettled matrices the way that gives a model's `dims`. Returns whether just one way does."""
    first = turnable[0][0]
    fitting = [layout for layout in first.layouts if first.stored.shape[layout.index("D")] == dims]
    for found, item in turnable if fitting == [first.layouts[1]] else ():
        with reading(found.place):
            turned = splitter.items(found, found.layouts[1])[0]
        item.fields = turned.fields
        item.first = turned.first
        item.rows = turned.rows
    return len(fitting) == 1


def _weights(files: Files, name: str | None) -> str | Stored | None:
    """The array of a file of that name, or else the name itself."""
    if name is None or not names_a_file(name):
        return name
    path, inside = split_path(name)
    source = files.find(path)
    with reading(source.name):
        container = open_container(source)
        arrays = container.arrays(inside)
        files.find_linked(container)
        if len(arrays) != 1:
            raise FvError(f"it holds {len(arrays)} arrays of weights", "Choose one with FILE::PATH.")
    return arrays[0]
