"""A table of names and labels: its header, which column holds what, and which line is whose.

The rule for names: they are in the column that names the items. A cell names an item when the two are equal,
or differ only by a file's suffix. A column headed `name` is taken at its word, and an unheaded one, which
pandas and R write for row numbers, yields to any other. Two columns that could each be the names, and that
disagree, are an error.
"""

from __future__ import annotations

import logging
import re
from collections import Counter
from dataclasses import dataclass

from fvcli.errors import FvError, listing
from fvcli.io import text

log = logging.getLogger("fvcli")
LABEL_HEADERS = ("label", "labels", "class", "category", "target")
GROUP_HEADERS = ("patient id", "case id")  # a patient may have several cases, so it comes first
FILE_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,5}(\.gz)?$")  # a letter first: slide.01 has none
MOST_TITLE_LINES = 10


@dataclass(frozen=True)
class Asked:
    """The columns that the user chose, by name or by number."""

    name: str | None = None
    label: str | None = None
    group: str | None = None


class Names:
    """The items' names, and which of them a cell refers to."""

    def __init__(self, names: list[str]) -> None:
        self._whole = set(map(text.composed, names))
        self._by_stem: dict[str, list[str]] = {}
        for name in self._whole:
            self._by_stem.setdefault(FILE_SUFFIX.sub("", name), []).append(name)

    def named_by(self, cell: str) -> list[str]:
        for name in (cell, FILE_SUFFIX.sub("", cell)):
            if name in self._whole:
                return [name]
        return self._by_stem.get(cell, [])


class LabelTable:
    def __init__(self, rows: list[text.Row], names: Names, asked: Asked) -> None:
        self._names = names
        self._width = max(len(row.cells) for row in rows)
        self._header = _header(rows, names, asked)
        self._body = [row for row in rows if row.cells != self._header]
        label_at = self._column(asked.label, LABEL_HEADERS)
        self._name_at = self._name_column(asked.name, label_at)
        self._lines = self._line_of_each_item()
        self._group_at = self._column(asked.group, GROUP_HEADERS)
        self._group_asked = asked.group is not None
        self._label_at = self._only_other_column() if label_at is None else label_at

    def labels(self, names: list[str]) -> list[str]:
        labels = self._cells(names, self._label_at)
        if missing := [repr(name) for name, label in zip(names, labels, strict=True) if not label]:
            theirs = listing((repr(row.cell(self._name_at)) for row in self._body), most=3) or "none"
            raise FvError(f"it has no label for {listing(missing)}", f"Add them. It labels {theirs}")
        return labels

    def groups(self, names: list[str]) -> list[str] | None:
        if self._group_at is None:
            return None
        groups = self._cells(names, self._group_at)
        title = self._title(self._group_at)
        if not self._group_asked:
            log.info("grouping the items by %s; --groups names another column", title)
        if alone := groups.count(""):
            log.warning("%d items have no %s, so each is a group of its own", alone, title)
        return [group or f"item {name}" for name, group in zip(names, groups, strict=True)]

    def _cells(self, names: list[str], column: int) -> list[str]:
        """Each item's cell in `column`, or an empty text."""
        rows = (self._lines.get(text.composed(name)) for name in names)
        return [text.label(row.cell(column)) if row else "" for row in rows]

    def _title(self, column: int) -> str:
        return self._header[column] if column < len(self._header) and self._header[column] else str(column)

    def _column(self, asked: str | None, usual: tuple[str, ...]) -> int | None:
        """The column that was asked for, or else the first with one of the `usual` headers."""
        if asked is not None:
            return text.column(asked, self._header, self._width)
        words = list(map(text.folded, self._header))
        return next((words.index(word) for word in usual if word in words), None)

    def _name_column(self, asked: str | None, label_at: int | None) -> int:
        stated = self._column(asked, ("name",))
        if stated is not None and (asked or any(self._items_in(stated))):
            return stated
        columns = [at for at in range(self._width) if at != label_at] or [0]
        # A column of folds or classes may name items too, but it names them many times over.
        named = {at: Counter(self._items_in(at, less_folders=True)) for at in columns}
        scores = {at: sum(times == 1 for name, times in named[at].items() if name) for at in columns}
        rivals = [at for at in columns if 2 * scores[at] > max(scores.values())]
        rivals = [at for at in rivals if self._header[at : at + 1] != [""]] or rivals
        if not rivals:  # the caller reports the missing or repeated names
            return max(columns, key=lambda at: len(named[at]))
        for other in rivals[1:]:
            if self._items_in(other, less_folders=True) != self._items_in(rivals[0], less_folders=True):
                cause = f"the columns {self._title(rivals[0])} and {self._title(other)} both name the items"
                raise FvError(cause, "Choose one with --name-column.")
        return max(rivals, key=lambda at: sum(map(bool, self._items_in(at))))

    def _items_in(self, column: int, less_folders: bool = False) -> list[str]:
        """The item that each line names in `column`, or an empty text.

        A path whose last part names an item is too weak to join on, but casts doubt on another column.
        """
        items = []
        for row in self._body:
            cell = row.cell(column)
            found = self._names.named_by(cell)
            if less_folders and not found:
                found = self._names.named_by(cell.replace("\\", "/").rpartition("/")[2])
            items.append(found[0] if found else "")
        return items

    def _line_of_each_item(self) -> dict[str, text.Row]:
        lines: dict[str, text.Row] = {}
        for row in self._body:
            for name in self._names.named_by(row.cell(self._name_at)) if len(row.cells) > 1 else ():
                if name in lines:
                    raise FvError(
                        f"line {row.line} repeats the name {name!r}", "Keep one line for each item."
                    )
                if self._header and len(row.cells) > len(self._header):
                    cause = f"line {row.line} has more cells than the header"
                    raise FvError(cause, "Quote cells that hold the separator.")
                lines[name] = row
        return lines

    def _only_other_column(self) -> int:
        rows = list(self._lines.values()) or self._body
        filled = {at for row in rows for at, cell in enumerate(row.cells) if cell}
        others = sorted(filled - {self._name_at, self._group_at})
        if len(others) != 1:
            remedy = "Name the labels' column with --label-column. Quote cells that hold the separator."
            raise FvError(f"it has {len(filled)} columns, and none is headed `label`", remedy)
        return others[0]


def _header(rows: list[text.Row], names: Names, asked: Asked) -> list[str]:
    """The first row that names no item, and holds a usual header or one that was asked for."""
    chosen = [word for word in (asked.name, asked.label, asked.group) if word and not word.isdecimal()]
    words = {"name", *LABEL_HEADERS, *GROUP_HEADERS, *map(text.folded, chosen)}
    for row in rows[:MOST_TITLE_LINES]:
        headed = len(row.cells) > 1 and not words.isdisjoint(map(text.folded, row.cells))
        if headed and not any(map(names.named_by, row.cells)):
            # R leaves out the cell above the row names.
            short = all(len(other.cells) == len(row.cells) + 1 for other in rows if other.line > row.line)
            numbered = [other.cells[0] for other in rows if other.line > row.line][:2] == ["1", "2"]
            return ["", *row.cells] if short and numbered else row.cells
    return []
