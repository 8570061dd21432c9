"""Labels and groups for named things: from a table, from a list in their order, or from their folders."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fvcli.containers import text
from fvcli.containers.arrays import natural
from fvcli.containers.files import Files
from fvcli.containers.source import reading
from fvcli.errors import FvError, UsageError, listing, located
from fvcli.inputs.label_table import LABEL_HEADERS, Asked, LabelTable, Names
from fvcli.output.spreadsheet import is_number


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    labels: str | None = None
    label_column: str | None = None  # of the label table, or with none of the input's own
    name_column: str | None = None
    groups: str | None = None
    folder_labels: bool = False
    exact_labels: bool = False


class Labelled(NamedTuple):
    """One entry for each chosen name, or None where the options give none."""

    labels: list[str] | None
    groups: list[str] | None


def label_names(
    files: Files, options: LabelOptions, names: list[str], chosen: list[int], sorted_by_name: bool
) -> Labelled:
    """What `options` say of the `chosen` among all the `names`."""
    if options.labels and options.folder_labels:
        raise UsageError("--labels and --folder-labels both give the labels", "Leave one out.")
    if options.labels:
        labels = Labels.read(files, options.labels, names, options)
        return Labelled(labels.of(names, chosen, sorted_by_name), labels.groups(names, chosen))
    if options.label_column or options.name_column or options.groups:
        cause = "--label-column, --name-column and --groups name columns of a label table"
        raise UsageError(cause, "Give it with --labels FILE.")
    if options.folder_labels:
        return Labelled(_folders([names[i] for i in chosen], options.exact_labels), None)
    return Labelled(None, None)


def _folders(names: list[str], exact: bool) -> list[str]:
    """The folder that each name lies directly in: train/cat/1.jpg is a cat."""
    if loose := [repr(name) for name in names if "/" not in name]:
        raise FvError(f"{listing(loose)}: in no folder", "Give the folder above the classes' folders.")
    labels = [text.label(name.split("/")[-2]) for name in names]
    if not exact:
        text.require_distinct(labels)
    return labels


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Each label once: numbers by value, and text in natural order."""
    unique = set(labels)
    if all(map(is_number, unique)):
        return sorted(unique, key=lambda label: (float(label), label))
    return sorted(unique, key=natural)


@dataclass(frozen=True)
class Labels:
    """A label file: a table, or else labels in the order of the items."""

    file: str
    table: LabelTable | None
    in_order: list[str]
    exact: bool

    @classmethod
    def read(cls, files: Files, path: str, names: list[str], options: LabelOptions | None = None) -> Labels:
        options = options or LabelOptions()
        source = files.find(path)
        known = Names(names)
        asked = Asked(name=options.name_column, label=options.label_column, group=options.groups)
        with reading(source.name):
            separator = text.separator(source)
            rows = [
                text.Row(line, list(map(text.composed, cells)))
                for line, cells in text.rows(source, separator)
            ]
            wide = [row for row in rows if len(row.cells) > 1]
            # Under spaces, `living room` is one label, unless one of its words names an item.
            named = any(known.named_by(cell) for row in wide for cell in row.cells)
            if named or (wide and separator != " ") or (rows and asked != Asked()):
                return cls(source.name, LabelTable(rows, known, asked), [], options.exact_labels)
            lines = [text.label(" ".join(row.cells)) for row in rows]
        headers = [at for at, line in enumerate(lines[:5]) if line.casefold() in LABEL_HEADERS]
        # A class can be called "target" too, and then the word comes again.
        start = headers[0] + 1 if headers and lines.count(lines[headers[0]]) == 1 else 0
        return cls(source.name, None, lines[start:], options.exact_labels)

    def of(self, names: list[str], chosen: list[int], sorted_by_name: bool) -> list[str]:
        """The labels of the `chosen` among all the `names`."""
        remedy = "Give a table of name,label; `fvcli info` shows the names."
        with located(self.file):
            if self.table:
                labels = self.table.labels([names[i] for i in chosen])
            elif sorted_by_name:
                cause = "it has no names, and fvcli sorted these items, so its order means nothing"
                raise FvError(cause, remedy)
            elif len(self.in_order) != len(names):
                raise FvError(f"it has {len(self.in_order)} labels for {len(names)} items", remedy)
            else:
                labels = [self.in_order[i] for i in chosen]
            if not self.exact:
                text.require_distinct(labels)
        return labels

    def groups(self, names: list[str], chosen: list[int]) -> list[str] | None:
        return self.table.groups([names[i] for i in chosen]) if self.table else None
