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

from fvcli.errors import FvError, UsageError, listing, located
from fvcli.io.arrays import Coded, Stored
from fvcli.io.cells import cleaned
from fvcli.io.containers import is_result, open_container, require_whole
from fvcli.io.formats.text_table import TextTable, has_suffix
from fvcli.io.read.arguments import Entry, expand, read_list
from fvcli.io.read.axes import check_layout, possible_layouts, settle
from fvcli.io.read.beside import Annotator, label_items, label_rows
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.discover import Discovery, Found
from fvcli.io.read.files import Files
from fvcli.io.read.items import Item
from fvcli.io.read.labels import Labelling, report_missing, require_distinct
from fvcli.io.read.options import SETTLED, InputOptions, LabelOptions, names_a_file, split_path
from fvcli.io.read.selection import selected
from fvcli.io.read.skipping import Skipped
from fvcli.io.read.splitting import Splitter
from fvcli.io.source import Columns, reading
from fvcli.io.stages import Stages
from fvcli.io.text import printable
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
        roles = {"items": options.item_column} if options.item_column else {}
        # With no label file, --label-column and the like name columns of the input itself.
        roles |= {} if options.labels else options.roles
        groups = options.roles.get("groups", "")
        self.columns = Columns(
            values=options.column_list,
            roles=tuple(roles.items()),
            group_hint=groups if options.labels and groups and not groups.isdecimal() else None,
            weight=weights if isinstance(weights, str) else None,
            header_line=options.header,
        )
        self.layout = options.layout and check_layout(options.layout)
        self.splitter = Splitter(
            drop_rows=options.drop_rows or 0,
            columns=self.columns.values,
            weights=weights,
            grid=options.grid,
            annotator=Annotator(
                row_labels and not (options.labels or options.folder_labels), options.exact_labels
            ),
        )
        self.row_labels = row_labels
        self.arrays: list[tuple[Found, list[Item]]] = []  # each with its items
        given = {"labels": next(iter(options.labels), None), "weights": options.chosen_weights}
        self.named_files = {role: split_path(argument) for role, argument in given.items() if argument}
        if options.name_column and not options.labels:
            cause = "--name-column is about a label table, and none is given"
            raise UsageError(cause, f"To name the input's rows, give --item-column {options.name_column}.")

    def open(self, arguments: Sequence[str]) -> Catalog:
        catalog = self.catalog
        options = self.options
        lists = [
            split_path(value[1:])[0] for value in (options.names, *options.select) if value.startswith("@")
        ]
        tables = [path for path, inside in map(split_path, options.labels) if not inside]
        companions = [*lists, *tables, *(path for path, inside in self.named_files.values() if not inside)]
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
        unread = [skipped.name for skipped in (*self.broken, *catalog.skipped)]
        labelling = Labelling(self.files, catalog.names + unread, self._for_label_files())
        chosen = self._select(labelling)
        items = [catalog.items[place] for place in chosen]
        if not self._label_rows(labelling):
            label_items(items, chosen, labelling, self.arrays, catalog.sorted_by_name, not self.row_labels)
        catalog.items = items
        catalog.match_columns()
        catalog.stages = catalog.stages.plus("reading", options.stage | self._item_settings())
        catalog.account.report()
        return catalog

    def _item_settings(self) -> dict[str, str]:
        """How a table was cut into items, where that can be done again. A column's number cannot."""
        column = self.options.item_column
        if column:
            return {} if column.isdecimal() else {"item_column": column}
        by_row = not self.row_labels and all(
            item.fields.descriptors.layout == "BD" for item in self.catalog.items
        )
        return {"layout": "BD"} if by_row else {}

    def _find(self, entry: Entry) -> list[Found]:
        """The file's arrays that hold items, each with the layouts that it may have."""
        catalog = self.catalog
        may_be_result = entry.in_folder and not has_suffix(entry.path)
        source = replace(self.files.find(entry.path, as_input=not may_be_result), columns=self.columns)
        with reading(source.name):
            container = open_container(source)
            if may_be_result:
                if is_result(container):  # not counted as an input, so that a second run may replace it
                    catalog.account.companions[source.name] = None
                    return []
                self.files.find(entry.path)
            require_whole(container)
            if self.columns.header_line is not None and not isinstance(container, TextTable):
                raise FvError("--header is for text tables", "Leave it out.")
            path = os.path.normpath(source.name) if self.options.names == "path" else ""
            claimed = {
                role: inside
                for role, (named, inside) in self.named_files.items()
                if inside and os.path.realpath(named) == os.path.realpath(entry.path)
            }
            discovery = Discovery(container, entry.inside, self.columns.weight, claimed)
            everything = discovery.found(stem=path or entry.stem, prefix=path, account=catalog.account)
            for found in everything:
                found.stem = path or entry.stem
                found.in_subfolder = "/" in entry.stem
            if container.attributes:
                stages = Stages.of(container)
                catalog.require_extracted_like(stages.making, "this file's")
                catalog.stages = catalog.stages.merged(stages)
            self.files.find_linked(container)
        catalog.sources.append(source)
        catalog.sorted_by_name |= discovery.sorted_by_name or bool(self.options.item_column)
        for found in everything:
            try:
                with located(found.place):
                    if found.problem:
                        raise found.problem
                    found.layouts = possible_layouts(found, self._layout_of(found), container.fixed_axes)
            except FvError as error:
                self.broken.append(Skipped(printable(found.name), error))
        return [found for found in everything if found.layouts]

    def _layout_of(self, found: Found) -> str | None:
        """A labelled row is an item, unless the rows make bags or the command takes labelled rows."""
        if self.row_labels or self.options.item_column or "labels" not in dict(self.columns.roles):
            return self.layout
        if found.is_table:
            return "BD"
        shape = found.stored.shape
        by_row = (
            len(shape) == 2 and "offsets" not in found.beside and 1 < found.beside["labels"].size == shape[0]
        )
        return self.layout or ("BD" if by_row else None)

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
            self.arrays.append((found, items))
            turnable += [(found, items[0])] if len(found.layouts) == 2 else []
        if not self.options.names.startswith("@"):
            _note_folders(self.arrays)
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

    def _for_label_files(self) -> LabelOptions:
        """The options, less the columns that were found in the input itself."""
        options = self.options
        if not options.labels:
            options = replace(
                options, label_column=None, event_column=None, censored_column=None, fold_column=None
            )
        in_input = not options.labels or any("groups" in found.asked for found, _ in self.arrays)
        return replace(options, groups=SETTLED) if in_input and "groups" in self.options.roles else options

    def _select(self, labelling: Labelling) -> list[int]:
        """The places of the selected items."""
        catalog = self.catalog
        sound = len(catalog.items)
        places = selected(labelling, self.options.select)
        for place in places:
            if sound <= place < sound + len(self.broken):
                catalog.reject(*self.broken[place - sound])
        chosen = [place for place in places if place < sound]
        if not chosen:
            raise FvError(f"{listing(s.name for s in catalog.sources) or 'the input'}: no item could be read")
        return chosen

    def _label_rows(self, labelling: Labelling) -> bool:
        """Check that the label files can be joined to the items. Returns whether they label rows instead."""
        catalog = self.catalog
        items = catalog.items
        if labelling.tables:
            catalog.require_unique_names()
        if not (file := labelling.in_order):
            return False
        if self.broken or catalog.skipped:
            raise FvError(
                f"{file.file}: with items unread, its order means nothing", "Give name,label pairs."
            )
        labels = (
            None if len(items) == catalog.rows or file.fitting(len(items)) else file.fitting(catalog.rows)
        )
        if labels and self.row_labels and not catalog.sorted_by_name:
            labels = cleaned("labels", labels, self.options.exact_labels)
            with located(file.file):
                require_distinct(labels, self.options)
            report_missing(labels, "rows")
            label_rows(items, Coded.of(labels), starts=[0, *accumulate(item.rows for item in items[:-1])])
            return True
        if labels and len(items) == 1:
            raise FvError(
                f"{file.file}: it labels the rows of one item", "For an item a row, add --layout BD."
            )
        return False


def _note_folders(arrays: list[tuple[Found, list[Item]]]) -> None:
    """The items cat/v0/0 and cat/v0/1 of one file lie in the folder cat, though their names suggest v0."""
    numbered = [
        (found, items)
        for found, items in arrays
        if items and found.stem and items[0].name.rpartition("/")[0] == found.stem
    ]
    paths = {os.path.dirname(os.path.abspath(found.stored.source.name)) for found, _ in numbered}
    # Where cat.npy and dog.npy lie side by side at the top, each file is the folder of its items.
    if len(paths) > 1 or any(found.in_subfolder for found, _ in numbered):
        for found, items in numbered:
            folder = os.path.basename(os.path.dirname(os.path.abspath(found.stored.source.name)))
            for item in items:
                item.cells["folders"] = printable(folder)
        for item in (item for _, items in arrays for item in items):
            item.cells.setdefault("folders", "")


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
