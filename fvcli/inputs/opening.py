"""From a command's INPUT arguments and options to its catalog: found, chosen and labelled."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fvcli.containers.arrays import Stored
from fvcli.containers.files import Files
from fvcli.containers.formats import open_container
from fvcli.containers.recorded import kind_of, recorded, require_whole
from fvcli.containers.source import Columns, reading
from fvcli.errors import FvError, listing
from fvcli.inputs.arguments import Entry, expand, split_path
from fvcli.inputs.catalog import Catalog, printable
from fvcli.inputs.discover import Found, Reading, Skipped, discover
from fvcli.inputs.items import Item, View, check_layout
from fvcli.inputs.labels import LabelOptions, Labels, label_names
from fvcli.inputs.selection import select
from fvcli.progress import progress


@dataclass(frozen=True, kw_only=True)
class InputOptions(LabelOptions):
    layout: str | None = None
    drop_rows: int = 0
    names: str = "stem"
    select: tuple[str, ...] = ()
    columns: str | None = None
    weights: str | None = None
    on_error: str = "stop"


def open_catalog(
    files: Files, arguments: Sequence[str], options: InputOptions, row_labels: bool = False
) -> Catalog:
    """With `row_labels` a label may belong to a row; otherwise a labelled row is an item."""
    layout = options.layout and check_layout(options.layout)
    own_column = None if options.labels else options.label_column
    if own_column and not row_labels:
        layout = "BD"
    weights = _weights(files, options.weights)
    values = tuple(name.strip() for name in options.columns.split(",")) if options.columns else ()
    columns = Columns(values, own_column, weights if isinstance(weights, str) else None)
    how = Reading(layout, options.drop_rows, weights)
    catalog, everything = Catalog([], skipping=options.on_error == "skip"), Found()
    entries = list(expand(files, arguments))
    with progress("open", len(entries), "files") as advance:
        for entry in entries:
            advance(1)
            try:
                found = _scan(files, entry, catalog, columns, how, options.names == "path")
            except FvError as error:
                catalog.reject(entry.stem, error)
                continue
            catalog.items += found.items
            catalog.sorted_by_name |= found.sorted_by_name or (entry.in_folder and len(entries) > 1)
            everything.broken += found.broken
            everything.undecided += found.undecided
            everything.evidence |= found.evidence
    _decide_squares(everything)
    if isinstance(weights, Stored):
        if len({id(item.fields) for item in catalog.items}) > 1:
            raise FvError(
                "one --weights file fits one array", "Store weights beside each, and give their name."
            )
        catalog.sources.append(weights.source)
    _choose(files, catalog, everything.broken, options, row_labels)
    catalog.match_columns()
    return catalog


def _scan(
    files: Files, entry: Entry, catalog: Catalog, columns: Columns, how: Reading, by_path: bool
) -> Found:
    source = replace(files.find(entry.path, as_input=not entry.in_folder), columns=columns)
    with reading(source.name):
        container = open_container(source)
        if entry.in_folder:
            if kind_of(container) not in (None, "descriptors"):  # an output, which a second run may replace
                return Found()
            files.find(entry.path)
        require_whole(container)
        if columns.values and container.description != "text table":
            raise FvError("--columns is for text tables", "Leave it out.")
        catalog.require_origin(recorded(container, "origin"), "the inputs before it")
        catalog.sources.append(source)
        path = os.path.normpath(source.name) if by_path else ""
        found = discover(container, entry.inside, path or entry.stem, path, how)
        files.find_linked(container)
    for item in found.items:
        item.name = printable(item.name)
    return found


def _weights(files: Files, name: str | None) -> str | Stored | None:
    """The array of a file of that name, or else the name itself."""
    if name is None or not (name == "-" or os.path.exists(split_path(name)[0])) or os.path.isdir(name):
        return name
    path, inside = split_path(name)
    source = files.find(path)
    with reading(source.name):
        arrays = open_container(source).arrays(inside)
        if len(arrays) != 1:
            raise FvError(f"it holds {len(arrays)} arrays of weights", "Choose one with FILE::PATH.")
    return arrays[0]


def _decide_squares(found: Found) -> None:
    for item in found.undecided:
        view = item.fields.descriptors
        grouped = isinstance(view.array, Stored) and "/" in view.array.key
        evidence = found.evidence or ({"ND", "DN"} if grouped else {"ND"})
        if len(evidence) > 1:
            cause = f"{item.place}: its shape is {view.array.shape}, and nothing shows which axis is which"
            raise FvError(cause, "Give --layout DN, as for hloc, or --layout ND.")
        item.fields = replace(item.fields, descriptors=View(view.array, min(evidence)))


def _choose(
    files: Files, catalog: Catalog, broken: list[Skipped], options: InputOptions, row_labels: bool
) -> None:
    """Apply --select and the labels. A broken item that was not selected troubles nobody."""
    items, names = catalog.items, catalog.names
    lost = bool(broken or catalog.skipped)
    unread = [*broken, *catalog.skipped]
    places = select(files, [*names, *(skipped.name for skipped in unread)], options.select)
    for place in places:
        if len(names) <= place < len(names) + len(broken):
            catalog.reject(*broken[place - len(names)])
    chosen = [place for place in places if place < len(names)]
    if not chosen:
        raise FvError(f"{listing(s.name for s in catalog.sources) or 'the input'}: no item could be read")
    if options.labels:
        labels = Labels.read(files, options.labels, names, options)
        if labels.table:
            catalog.require_unique_names()
        elif lost:
            raise FvError(
                f"{labels.file}: with items unread, its order means nothing", "Give name,label pairs."
            )
        by_row = not labels.table and len(items) != len(labels.in_order) == catalog.rows
        if by_row and row_labels and not catalog.sorted_by_name:
            _label_rows(items, labels.in_order)
        elif by_row and len(items) == 1:
            raise FvError(
                f"{labels.file}: it labels the rows of one item", "For an item a row, add --layout BD."
            )
        else:
            _label_items(files, catalog, chosen, options)
    elif not options.label_column:
        _label_items(files, catalog, chosen, options)
    elif not row_labels:
        for item in items:
            item.label = item.fields.class_names[item.row_classes(0, 1)[0]]
    catalog.items = [items[place] for place in chosen]


def _label_items(files: Files, catalog: Catalog, chosen: list[int], options: InputOptions) -> None:
    labels, groups = label_names(files, options, catalog.names, chosen, catalog.sorted_by_name)
    for i, place in enumerate(chosen):
        item = catalog.items[place]
        item.label = labels[i] if labels else item.label
        item.group = groups[i] if groups else item.group


def _label_rows(items: list[Item], labels: list[str]) -> None:
    names, codes = np.unique(labels, return_inverse=True)
    start = 0
    for item in items:
        view = View(codes[start : start + item.rows], "N")
        item.fields = replace(item.fields, classes=view, class_names=tuple(names.tolist()))
        start += item.rows
