"""Labels and groups for named things: from a table, from a list in their order, or from their folders."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from fvcli.errors import FvError, UsageError, listing, located
from fvcli.io import text
from fvcli.io.arrays import Container, natural
from fvcli.io.containers import open_container, read_texts, recognise
from fvcli.io.read.arguments import split_path
from fvcli.io.read.files import Files
from fvcli.io.read.label_table import LABEL_HEADERS, Asked, LabelTable, Names
from fvcli.io.read.options import LabelOptions
from fvcli.io.source import reading
from fvcli.io.write.spreadsheet import is_number


class Labelled(NamedTuple):
    """One entry for each chosen name, or None where the options give none."""

    labels: list[str] | None
    groups: list[str] | None


@dataclass(frozen=True)
class Labels:
    """A label file: a table, or else labels in the order of the items."""

    name: str
    table: LabelTable | None = None
    in_order: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, files: Files, options: LabelOptions, names: list[str]) -> Labels:
        path, inside = split_path(options.labels[0])
        source = files.find(path)
        asked = Asked(name=options.name_column, label=options.label_column, group=options.groups)
        with reading(source.name):
            if inside or recognise(source):
                if asked != Asked():
                    raise FvError("it has no columns to choose from", "Name an array with FILE::PATH.")
                return cls(source.name, in_order=_array_of_labels(open_container(source), inside))
            separator, rows = text.all_rows(source)
            known = Names(names)
            wide = [row for row in rows if len(row.cells) > 1]
            # Under spaces, `living room` is one label, unless one of its words names an item.
            named = any(known.named_by(cell) for row in wide for cell in row.cells)
            if named or (wide and separator != " ") or (rows and asked != Asked()):
                return cls(source.name, table=LabelTable(rows, known, asked))
        labels = [text.label(" ".join(row.cells)) for row in rows]
        headers = [at for at, label in enumerate(labels[:5]) if label.casefold() in LABEL_HEADERS]
        # A class can be called "target" too, and then the word comes again.
        start = headers[0] + 1 if headers and labels.count(labels[headers[0]]) == 1 else 0
        return cls(source.name, in_order=labels[start:])

    def of(self, names: list[str], chosen: list[int], sorted_by_name: bool) -> Labelled:
        if self.table:
            own = [names[i] for i in chosen]
            return Labelled(self.table.labels(own), self.table.groups(own))
        remedy = "Give a table of name,label; `fvcli info` shows the names."
        if sorted_by_name:
            raise FvError("it has no names, and fvcli sorted these items, so its order means nothing", remedy)
        if len(self.in_order) != len(names):
            raise FvError(f"it has {len(self.in_order)} labels for {len(names)} items", remedy)
        return Labelled([self.in_order[i] for i in chosen], None)


def label_names(
    files: Files,
    options: LabelOptions,
    names: list[str],
    chosen: list[int],
    sorted_by_name: bool,
    file: Labels | None = None,
) -> Labelled:
    """What `options` say of the `chosen` among all the `names`. `file` saves reading theirs again."""
    if options.labels and options.folder_labels:
        raise UsageError("--labels and --folder-labels both give the labels", "Leave one out.")
    if options.labels:
        file = file or Labels.read(files, options, names)
        with located(file.name):
            labelled = file.of(names, chosen, sorted_by_name)
            require_distinct(labelled.labels or [], options)
        return labelled
    if options.label_column or options.name_column or options.groups:
        cause = "--label-column, --name-column and --groups name columns of a label table"
        raise UsageError(cause, "Give it with --labels FILE.")
    if not options.folder_labels:
        return Labelled(None, None)
    if loose := [repr(names[i]) for i in chosen if "/" not in names[i]]:
        raise FvError(f"{listing(loose)}: in no folder", "Give the folder above the classes' folders.")
    folders = [text.label(names[i].split("/")[-2]) for i in chosen]  # train/cat/1.jpg is a cat
    require_distinct(folders, options)
    return Labelled(folders, None)


def _array_of_labels(container: Container, inside: str) -> list[str]:
    contents = container.contents(inside)
    contents = [stored for stored in contents if stored.key == "labels"] or contents
    if len(contents) != 1 or contents[0].size not in contents[0].shape:
        cause = f"it is not one list of labels; it holds {listing(contents or container.contents())}"
        raise FvError(cause, "Name an array with one label for each item: FILE::PATH.")
    labels = read_texts(container, contents[0].key) or []
    if missing := [str(place) for place, label in enumerate(labels) if label in ("", "nan")]:
        raise FvError(f"it has no label at {listing(missing)}", "Fill them in.")
    return list(map(text.label, labels))


def require_distinct(labels: Iterable[str], options: LabelOptions) -> None:
    """Cat and cat are more likely a slip than two classes. Single letters may well be classes."""
    seen: dict[str, str] = {}
    for label in () if options.exact_labels else dict.fromkeys(labels):
        first = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if first != label and max(len(first), len(label)) > 1:
            cause = f"the labels {first!r} and {label!r} differ only in case, width or a full stop"
            raise FvError(cause, "Spell them alike, or add --exact-labels if they are two classes.")


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Each label once: numbers by value, and text in natural order."""
    unique = set(labels)
    if all(map(is_number, unique)):
        return sorted(unique, key=lambda label: (float(label), label))
    return sorted(unique, key=natural)
