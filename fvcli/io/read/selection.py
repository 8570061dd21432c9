"""Choosing items: by a glob, by a list or a table's column of names, or by a value in the label table."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TypeVar

from fvcli.errors import FvError, listing
from fvcli.io import text
from fvcli.io.cells import MISSING, SIDES, bare, loosely, truth
from fvcli.io.item_table import ItemTable
from fvcli.io.read.files import Files
from fvcli.io.read.labels import Labelling
from fvcli.io.read.lists import MAX_TITLE_LINES, ItemList, Names, Page, as_listed
from fvcli.io.read.options import LabelOptions, split_path
from fvcli.io.source import reading

log = logging.getLogger("fvcli")
Options = TypeVar("Options", bound=LabelOptions)
# What heads a list of one column, without case and punctuation. Any other first line is a name.
NAME_HEADER = re.compile(r"((file|slide|image|sample|item|patient|subject|case)s?)?(id|name|path)?s?")


def choose_items(
    files: Files, table: ItemTable, options: LabelOptions, sorted_by_name: bool = True
) -> tuple[list[int], ItemTable]:
    """The places of the selected items, and their table, with what the options say in place of its own."""
    labelling = Labelling(files, table.names, options)
    places = selected(labelling, options.select)
    return places, labelling.apply(table.take(places), places, sorted_by_name)


def select(
    files: Files, names: list[str], patterns: tuple[str, ...], options: LabelOptions | None = None
) -> list[int]:
    """The places of the names that `patterns` choose. The `options` bring the label tables and the key."""
    return selected(Labelling(files, names, replace(options or LabelOptions(), select=patterns)), patterns)


def for_sides(files: Files, options: Options, sides: tuple[str, ...]) -> Options:
    """For a given split: only the items on its `sides`, with any labels that the sides' tables have."""
    options = replace(options, select=options.select or sides)
    if options.labels or options.folder_labels:
        return options
    wanted = text.folded(options.label_column or "label")
    tables = []
    for path in dict.fromkeys(split_path(side[1:])[0] for side in sides if side.startswith("@")):
        source = files.find(path)
        with reading(source.name):
            pages = Page.all_of(source).values()
        titles = [
            cell
            for page in pages
            for row in page.rows[:MAX_TITLE_LINES]
            if len(row.cells) > 1
            for cell in row.cells
        ]
        tables += [path] if wanted in map(text.folded, titles) else []
    return replace(options, labels=tuple(tables))


def selected(labelling: Labelling, patterns: tuple[str, ...]) -> list[int]:
    """A list sets the order of its items, and the others keep their own."""
    names = labelling.names
    if not patterns:
        return list(range(len(names)))
    listed: list[int] = []
    matched: set[int] = set()
    for pattern in patterns:
        if pattern.startswith("@"):
            found = _listed_in(labelling, pattern[1:])
            listed += found
        else:
            found = _matching(names, pattern) or ("=" in pattern and _with_value(labelling, pattern)) or []
            matched.update(found)
        if not found:
            raise FvError(f"{pattern} selects no item", _known(names))
    return list(dict.fromkeys([*listed, *sorted(matched)]))


def _known(names: list[str]) -> str:
    return f"The items are named {listing(map(repr, names), most=3)}"


def _matching(names: list[str], glob: str) -> list[int]:
    """A name such as a[1] is itself before it is a glob."""
    same = [i for i, name in enumerate(names) if text.composed(name) == text.composed(glob)]
    return same or [i for i, name in enumerate(names) if fnmatchcase(name, glob)]


def _with_value(labelling: Labelling, pattern: str) -> list[int]:
    column, _, value = (part.strip() for part in pattern.partition("="))
    if not labelling.tables:
        cause = f"{pattern} matches no name, and there is no label table with a column {column}"
        raise FvError(cause, f"Give it with --labels FILE. {_known(labelling.names)}")
    # Train is train, but as in labels, a single letter keeps its case.
    spelled = str if labelling.options.exact_labels or len(value) == 1 else loosely
    found: list[int] = []
    values: dict[str, None] = {}
    unlisted = set(range(len(labelling.names)))
    for table in labelling.tables:
        places = list(filter(table.lists, range(len(labelling.names))))
        cells = list(map(text.label, table.cells(column, places)))
        found += [
            i for i, cell in zip(places, cells, strict=True) if spelled(cell) == spelled(text.label(value))
        ]
        values |= dict.fromkeys(cells)
        unlisted -= set(places)
    if not values:
        cause = f"{labelling.tables[0].file}: it lists none of the items, but {labelling.tables[0].examples}"
        raise FvError(cause, _known(labelling.names))
    if not found:
        raise FvError(f"{pattern} selects no item", f"Their values are {listing(map(repr, values))}.")
    if unlisted:
        examples = listing((repr(labelling.names[i]) for i in sorted(unlisted)), most=3)
        log.warning("%s leaves out %d items that no table lists: %s", pattern, len(unlisted), examples)
    return found


def _listed_in(labelling: Labelling, argument: str) -> list[int]:
    """For FILE or FILE::COLUMN; in a workbook, also FILE::SHEET::COLUMN."""
    names = labelling.names
    path, inside = split_path(argument)
    sheet, _, column = inside.rpartition("::")
    source = labelling.files.find(path)
    with reading(source.name):
        page = Page.read(source, sheet, [*names, *(labelling.keys or ())])
        if not page.rows:
            raise FvError("this list is empty", "Put one name on each line.")
        cells = _column(page, column, labelling) if column else _names_in(page, labelling)
        listed = as_listed(names, labelling.keys, cells)
        known = Names(listed)
        cells = [
            cell
            for cell in cells
            if known.named_by(cell) or not (cell.startswith("#") or MISSING.fullmatch(cell))
        ]
        if missing := [repr(cell) for cell in cells if not known.named_by(cell)]:
            raise FvError(f"no item is named {listing(missing)}", _known(names))
    places: dict[str, list[int]] = {}
    for place, name in enumerate(listed):
        places.setdefault(name, []).append(place)
    return [place for cell in cells for name in sorted(known.named_by(cell)) for place in places[name]]


def _names_in(page: Page, labelling: Labelling) -> list[str]:
    """The lines of a list, whose names may hold spaces and commas; or a table's column of names."""
    listed = as_listed(labelling.names, labelling.keys, [*page.lines, *page.cells])
    known = Names(listed)
    if known.any_in(page.lines):
        return _below_header(list(filter(None, page.lines)), known)
    if not page.is_table(listed):
        return _below_header([" ".join(row.cells) for row in page.rows], known)
    table = ItemList(page.rows, known)
    if len(sides := [title for title in table.header if bare(title) in SIDES]) > 1:
        raise FvError(f"it lists several sides: {listing(sides)}", "Choose one with @FILE::COLUMN.")
    name_at = _name_column(table, labelling)
    cells = [row.cell(name_at) for row in table.body]
    for at in range(len(table.header)):
        others = [cell for row in table.body if (cell := row.cell(at))]
        if (
            table.header[at]
            and _are_names(others, known)
            and not _items(others, known) <= _items(cells, known)
        ):
            cause = f"the columns {table.title(name_at)} and {table.title(at)} both name items"
            raise FvError(cause, "Choose one with @FILE::COLUMN.")
    # With digits where the names stand, what passed for a header is a line whose item is not there.
    return [cell for cell in table.header[name_at : name_at + 1] if re.search(r"\d", cell)] + cells


def _are_names(cells: list[str], known: Names) -> bool:
    """Classes and folds may be numbered like the items, but they repeat."""
    return len(set(cells)) == len(cells) and all(map(known.named_by, cells))


def _items(cells: list[str], known: Names) -> set[str]:
    return {name for cell in cells for name in known.named_by(cell)}


def _below_header(lines: list[str], known: Names) -> list[str]:
    return lines[1:] if not known.named_by(lines[0]) and NAME_HEADER.fullmatch(bare(lines[0])) else lines


def _column(page: Page, column: str, labelling: Labelling) -> list[str]:
    """Its cells; or if those are true and false, the names on the lines that are true."""
    known = Names(as_listed(labelling.names, labelling.keys, page.cells))
    table = ItemList(page.rows, known, [column])
    at = table.column(column)
    cells = [row.cell(at) for row in table.body]
    flags = [truth(cell) if cell else False for cell in cells]
    if None in flags or _are_names(list(filter(None, cells)), known):
        return cells
    name_at = _name_column(table, labelling, taken=[at])
    return [row.cell(name_at) for row, flag in zip(table.body, flags, strict=True) if flag]


def _name_column(table: ItemList, labelling: Labelling, taken: Iterable[int] = ()) -> int:
    """--name-column is about the label table, but it serves here too if this table has such a column."""
    asked = labelling.options.name_column
    return table.name_column(asked if asked and table.has(asked) else None, taken)
