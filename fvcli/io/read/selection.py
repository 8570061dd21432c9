"""Choosing items by glob, or by a list of names."""

from __future__ import annotations

from fnmatch import fnmatchcase

from fvcli.errors import FvError, listing
from fvcli.io.item_table import ItemTable
from fvcli.io.read.arguments import read_list
from fvcli.io.read.files import Files
from fvcli.io.read.labels import label_names
from fvcli.io.read.options import LabelOptions
from fvcli.io.text import composed


def choose_items(
    files: Files, table: ItemTable, options: LabelOptions, sorted_by_name: bool = True
) -> tuple[list[int], ItemTable]:
    """The places of the selected items, and their table, with what the options say in place of its own."""
    places = select(files, table.names, options.select, options)
    given = label_names(files, options, table.names, places, sorted_by_name)
    return places, table.take(places).plus(**given._asdict())


def select(
    files: Files, names: list[str], patterns: tuple[str, ...], options: LabelOptions | None = None
) -> list[int]:
    """The places of the chosen names. A glob keeps their order, and an @LIST sets its own."""
    if not patterns:
        return list(range(len(names)))
    places: dict[str, list[int]] = {}
    for i, name in enumerate(names):
        places.setdefault(composed(name), []).append(i)
    listed: list[int] = []
    matched: set[int] = set()
    known = f"The items are named {listing(map(repr, names), most=3)}"
    for pattern in patterns:
        if pattern.startswith("@"):
            wanted = [
                name
                for name in map(composed, read_list(files, pattern[1:]))
                if name in places or not name.startswith("#")
            ]
            if missing := [repr(name) for name in wanted if name not in places]:
                raise FvError(f"{pattern[1:]}: no item is named {listing(missing)}", known)
            found = [i for name in wanted for i in places[name]]
            listed += found
        else:
            found = places.get(pattern) or [i for i, name in enumerate(names) if fnmatchcase(name, pattern)]
            matched.update(found)
        if not found:
            raise FvError(f"{pattern} selects no item", known)
    return list(dict.fromkeys([*listed, *sorted(matched)]))
