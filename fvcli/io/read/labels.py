"""Labels, groups, events and folds for named things: from label files, from folders, or from keys."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from functools import cached_property

from fvcli.errors import FvError, UsageError, listing, located
from fvcli.io import text
from fvcli.io.arrays import natural
from fvcli.io.cells import cleaned, loosely
from fvcli.io.item_table import ItemTable, group_key, spelled_alike, take
from fvcli.io.read.files import Files
from fvcli.io.read.label_table import LabelList, LabelTable, read_label_file
from fvcli.io.read.leaks import require_no_hidden_groups
from fvcli.io.read.lists import keys_of
from fvcli.io.read.options import NONE, LabelOptions

log = logging.getLogger("fvcli")


class Labelling:
    """What the `options` say of the things called `names`. Their files are read when first needed."""

    def __init__(self, files: Files, names: list[str], options: LabelOptions) -> None:
        if options.labels and options.folder_labels:
            raise UsageError("--labels and --folder-labels both give the labels", "Leave one out.")
        self.files = files
        self.names = names
        self.options = options

    @cached_property
    def keys(self) -> list[str] | None:
        """Empty for a name in which --key finds nothing, which is an error only if that item is chosen."""
        return keys_of(self.names, self.options.key) if self.options.key else None

    @cached_property
    def _files(self) -> list[LabelTable | LabelList]:
        found = [
            read_label_file(self.files, path, self.names, self.keys, self.options)
            for path in self.options.labels
        ]
        lists = [file for file in found if isinstance(file, LabelList)]
        if lists and len(found) > 1:
            raise FvError(f"{lists[0].file}: it names no items", "Several --labels must be tables of names.")
        return found

    @property
    def tables(self) -> list[LabelTable]:
        return [file for file in self._files if isinstance(file, LabelTable)]

    @property
    def in_order(self) -> LabelList | None:
        return next((file for file in self._files if isinstance(file, LabelList)), None)

    def apply(
        self, table: ItemTable, places: list[int], sorted_by_name: bool, for_splits: bool = True
    ) -> ItemTable:
        """The `table` of the items at `places`, with what the options say in place of its own.

        `for_splits` says that the groups may come to be split, so that hidden ones are an error.
        """
        options = self.options
        self._require_columns_exist()
        keys = self._keys_at(places)
        if self.tables:
            given = self._from_tables(places)
        elif self.in_order:
            labels = take(self.in_order.of_items(len(self.names), sorted_by_name), places)
            given = {"labels": cleaned("labels", labels, options.exact_labels)}
        else:
            given = {"labels": _folders(table)} if options.folder_labels else {}
        if "labels" in given:
            with located(listing(options.labels) or "the folders"):
                require_distinct(given["labels"], options)
            report_missing(given["labels"])
        if missing := given.get("events", []).count(""):
            log.warning("%d of %d items have no event", missing, len(table))
        if "groups" in given:
            given["groups"] = whole_groups(given["groups"], table.names, keys)
        table = table.plus(**given)
        if options.groups == NONE:
            return table.without("groups")
        grouped = table.groups is not None
        if keys:
            table = table.plus(groups=_joined(table.groups or keys, keys))
        if for_splits and options.groups is None and table.labels and self.tables:
            self._require_no_hidden_groups(table, places, grouped)
        return table

    def _keys_at(self, places: list[int]) -> list[str] | None:
        if self.keys is None:
            return None
        if unmatched := [repr(self.names[place]) for place in places if not self.keys[place]]:
            cause = f"--key {self.options.key} finds nothing in {listing(unmatched, 3)}"
            raise FvError(cause, "Put the part of the name that the table lists in brackets: '(P[0-9]+)_'.")
        return take(self.keys, places)

    def _require_columns_exist(self) -> None:
        asked = {**self.options.roles, "names": self.options.name_column}
        if self.in_order:
            asked.pop("labels", None)  # its header
        if any(asked.values()) and not self.tables:
            cause = (
                f"there is no label table in which to find the column {next(filter(None, asked.values()))}"
            )
            raise UsageError(cause, "Give one with --labels FILE.")

    def _from_tables(self, places: list[int]) -> dict[str, list[str]]:
        """Each item's cells from the table that lists it. Where several do, they must agree."""
        known: dict[str, dict[int, str]] = {}  # by column, then by item
        for table in self.tables:
            listed = list(filter(table.lists, places))
            columns = table.columns(listed)
            if "groups" in columns and "groups" not in known and self.options.groups is None:
                log.info("grouping the items by %s; --groups names another column", table.group_title)
            for key, cells in columns.items():
                column = known.setdefault(key, {})
                for place, cell in zip(listed, cells, strict=True):
                    if column.setdefault(place, cell) != cell:
                        cause = f"{table.file} and another table differ in the {key} of {self.names[place]!r}"
                        raise FvError(cause, "Keep one line for each item.")
        if unlisted := [
            repr(self.names[i]) for i in places if not any(table.lists(i) for table in self.tables)
        ]:
            cause = f"{listing(table.file for table in self.tables)}: it has no label for {listing(unlisted)}"
            remedy = "Add them, leave them out with --select, or give --key if it lists a part of each name."
            raise FvError(cause, f"{remedy} It lists {self.tables[0].examples}")
        return {key: [column.get(place, "") for place in places] for key, column in known.items()}

    def _require_no_hidden_groups(self, table: ItemTable, places: list[int], grouped: bool) -> None:
        # The items of one group are kept together already, so one of them stands for all.
        one_of_each = {group: i for i, group in enumerate(table.groups or table.names)}.values()
        labels = take(table.labels, list(one_of_each))
        with located(listing(self.options.labels)):
            require_no_hidden_groups(self._unused_columns(take(places, list(one_of_each))), labels, grouped)

    def _unused_columns(self, places: list[int]) -> Iterator[tuple[str, list[str]]]:
        columns: dict[str, dict[int, str]] = {}
        for table in self.tables:
            listed = list(filter(table.lists, places))
            for title, cells in table.unused_columns(listed):
                columns.setdefault(title, {}).update(zip(listed, cells, strict=True))
        return ((title, [column.get(place, "") for place in places]) for title, column in columns.items())


def _folders(table: ItemTable) -> list[str]:
    """train/cat/1.jpg is a cat."""
    known = table.get("folders") or [""] * len(table)
    folders = [
        own or name.rpartition("/")[0].rpartition("/")[2]
        for own, name in zip(known, table.names, strict=True)
    ]
    if loose := [repr(name) for name, folder in zip(table.names, folders, strict=True) if not folder]:
        raise FvError(f"{listing(loose)}: in no folder", "Give the folder above the classes' folders.")
    return list(map(text.label, folders))


def whole_groups(groups: list[str], names: list[str], keys: list[str] | None = None) -> list[str]:
    """With one spelling for each group, and a group for each item that has none."""
    if alone := groups.count(""):
        log.warning("%d items have no group, so each is a group of its own", alone)
    return spelled_alike(group or f"item {own}" for group, own in zip(groups, keys or names, strict=True))


def _joined(groups: list[str], keys: list[str]) -> list[str]:
    """The `groups`, with any that share a key made one."""
    parent: dict[tuple[str, str], tuple[str, str]] = {}

    def root(node: tuple[str, str]) -> tuple[str, str]:
        while (above := parent.setdefault(node, node)) != node:
            parent[node] = node = parent[above]
        return node

    for group, key in dict.fromkeys(zip(groups, keys, strict=True)):
        parent[root(("key", group_key(key)))] = root(("group", group))
    return spelled_alike(groups, key=lambda group: root(("group", group))[1])


def report_missing(labels: list[str], things: str = "items") -> None:
    if missing := labels.count(""):
        remark = (
            "%d of %d %s have no label: it is empty, or a word such as NA, which --exact-labels would keep"
        )
        log.warning(remark, missing, len(labels), things)


def require_distinct(labels: Iterable[str], options: LabelOptions) -> None:
    """Cat and cat are more likely a slip than two classes. Single letters may well be classes."""
    seen: dict[str, str] = {}
    for label in () if options.exact_labels else filter(None, dict.fromkeys(labels)):
        first = seen.setdefault(loosely(label), label)
        if first != label and max(len(first), len(label)) > 1:
            cause = f"the labels {first!r} and {label!r} differ only in case, width or a full stop"
            raise FvError(cause, "Spell them alike, or add --exact-labels if they are two classes.")


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Each label once: numbers by value, and text in natural order."""
    unique = set(labels)
    if all(map(text.is_number, unique)):
        return sorted(unique, key=lambda label: (float(label), label))
    return sorted(unique, key=natural)
