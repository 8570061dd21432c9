"""A table that lists items: reading it, its header, its column of names, and which line is whose.

The rule for names: they are in the column that names the items. A cell names an item when the two are equal,
or differ only by a file's suffix. A column headed `name` is taken at its word, and an unheaded one, which
pandas and R write for row numbers, yields to any other. Two columns that could each be the names, and that
disagree, are an error.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fvcli.errors import FvError, listing
from fvcli.io import text
from fvcli.io.cells import PATIENT_HEADERS, bare
from fvcli.io.containers import head_of
from fvcli.io.formats import parquet, workbook
from fvcli.io.source import Source

LABEL_HEADERS = ("label", "labels", "class", "category", "target")
FILE_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,5}(\.gz)?$")  # a letter first: slide.01 has none
MAX_TITLE_LINES = 10


class Names:
    """The items' names, and which of them a cell refers to."""

    def __init__(self, names: Iterable[str]) -> None:
        self._whole = set(map(text.composed, names)) - {""}
        self._by_stem: dict[str, list[str]] = {}
        for name in self._whole:
            self._by_stem.setdefault(FILE_SUFFIX.sub("", name), []).append(name)

    def named_by(self, cell: str) -> list[str]:
        if cell in self._whole:
            return [cell]
        # pandas writes 101 as 101.0 in a column that has gaps.
        for name in (FILE_SUFFIX.sub("", cell), cell.removesuffix(".0")):
            if name in self._whole:
                return [name]
        return self._by_stem.get(cell) or self._by_stem.get(cell.removesuffix(".0"), [])

    def any_in(self, cells: Iterable[str]) -> bool:
        return any(map(self.named_by, cells))


def keys_of(names: list[str], pattern: str) -> list[str]:
    """What --key takes from each name: the first group of the match, or all of a match with none."""
    regex = re.compile(pattern)
    matches = (regex.search(text.composed(name)) for name in names)
    return [(match and match[min(regex.groups, 1)]) or "" for match in matches]


@dataclass(frozen=True)
class Page:
    """The rows of a text file, of a Parquet file or of one sheet of a workbook."""

    rows: list[text.Row]
    lines: list[str]  # each one whole, with the empty ones
    spaced: bool = False  # whether spaces part its cells, so that a line may as well be one cell

    @classmethod
    def read(cls, source: Source, sheet: str, names: list[str]) -> Page:
        """Of several sheets: the one called `sheet`, or else the one that lists any of the `names`."""
        pages = cls.all_of(source)
        fitting = [title for title in pages if not sheet or text.folded(title) == text.folded(sheet)]
        if len(fitting) > 1:
            known = Names(names)
            fitting = [title for title in fitting if known.any_in(pages[title].cells)]
        if len(fitting) != 1:
            cause = f"it has the sheets {listing(pages)}" if any(pages) else "it has no sheets with cells"
            raise FvError(cause, "Choose a workbook's sheet with FILE::SHEET, or @FILE::SHEET::COLUMN.")
        return pages[fitting[0]]

    @classmethod
    def all_of(cls, source: Source) -> dict[str, Page]:
        """By the name of the sheet, which only workbooks have."""
        head = head_of(source)
        if workbook.recognises(head, source):
            return {title: cls._of_cells(rows) for title, rows in workbook.sheets(source).items()}
        if parquet.Parquet.recognises(head, source):
            return {"": cls._of_cells(workbook.as_rows(parquet.all_values(source)))}
        lines = list(map(text.composed, text.lines(source)))
        separator = text.separator(lines[: text.SAMPLE_LINES])
        rows = list(text.rows(lines, separator))
        return {"": cls(rows, list(map(str.strip, lines)), spaced=separator == " ")}

    @classmethod
    def _of_cells(cls, rows: list[text.Row]) -> Page:
        width = max((len(row.cells) for row in rows), default=0)
        lines = [""] * (rows[-1].line if rows else 0)
        for row in rows:
            lines[row.line - 1] = "\t".join(map(row.cell, range(width)))
        return cls(rows, lines)

    @property
    def cells(self) -> Iterator[str]:
        return (cell for row in self.rows for cell in row.cells)

    def is_table(self, names: Iterable[str]) -> bool:
        """Under spaces, `living room` is one cell, unless one of its words names an item."""
        wide = [row for row in self.rows if len(row.cells) > 1]
        return bool(wide) and (
            not self.spaced or Names(names).any_in(cell for row in wide for cell in row.cells)
        )


def as_listed(names: list[str], keys: list[str] | None, cells: Iterable[str]) -> list[str]:
    """What some `cells` call each item: its key if they hold any keys, and else its name."""
    return keys if keys and Names(keys).any_in(cells) else list(map(text.composed, names))


class ItemList:
    """`asked` are the columns that the user named, which show where the header is."""

    def __init__(self, rows: list[text.Row], names: Names, asked: Iterable[str] = ()) -> None:
        self.names = names
        self.width = max(len(row.cells) for row in rows)
        header = _header(rows, names, asked)
        self.header = _with_corner(header, rows) if header else []
        self.body = [
            row for row in rows if not header or (row.line > header.line and row.cells != header.cells)
        ]

    def title(self, column: int) -> str:
        return self.header[column] if column < len(self.header) and self.header[column] else str(column)

    def column(self, wanted: str) -> int:
        return text.column(wanted, self.header, self.width)

    def has(self, wanted: str) -> bool:
        return text.has_column(wanted, self.header)

    def name_column(self, asked: str | None, taken: Iterable[int] = ()) -> int:
        """The column that names the items. It is not one of those `taken` for something else."""
        if asked is not None:
            return self.column(asked)
        words = list(map(text.folded, self.header))
        if "name" in words and any(self._items_in(words.index("name"))):
            return words.index("name")
        columns = sorted(set(range(self.width)) - set(taken)) or [0]
        # A column of folds or classes may name items too, but it names them many times over.
        items = {at: self._items_in(at, less_folders=True) for at in columns}
        named = {at: Counter(items[at]) for at in columns}
        scores = {at: sum(times == 1 for name, times in named[at].items() if name) for at in columns}
        rivals = [at for at in columns if 2 * scores[at] > max(scores.values())]
        rivals = [at for at in rivals if self.header[at : at + 1] != [""]] or rivals
        if not rivals:  # the caller reports the missing or repeated names
            return max(columns, key=lambda at: len(named[at]))
        for other in rivals[1:]:
            if items[other] != items[rivals[0]]:
                cause = f"the columns {self.title(rivals[0])} and {self.title(other)} both name the items"
                raise FvError(cause, "Choose one with --name-column, or in a selection with @FILE::COLUMN.")
        return max(rivals, key=lambda at: sum(map(bool, self._items_in(at))))

    def _items_in(self, column: int, less_folders: bool = False) -> list[str]:
        """The item that each line names in `column`, or an empty text.

        A path whose last part names an item is too weak to join on, but casts doubt on another column.
        """
        cells = [row.cell(column) for row in self.body]
        items = {}
        for cell in set(cells):
            found = self.names.named_by(cell)
            if less_folders and not found:
                found = self.names.named_by(cell.replace("\\", "/").rpartition("/")[2])
            items[cell] = found[0] if found else ""
        return [items[cell] for cell in cells]


def _header(rows: list[text.Row], names: Names, asked: Iterable[str]) -> text.Row | None:
    """Above the first item: a row with a usual title or an asked one, or else a full row of words."""
    chosen = {bare(word) for word in asked if not word.isdecimal()}
    usual = {"name", *LABEL_HEADERS, *PATIENT_HEADERS, *chosen}
    width = max(len(row.cells) for row in rows)
    above = []
    for row in rows[:MAX_TITLE_LINES]:
        if names.any_in(row.cells):
            break
        above += [row] if len(row.cells) > 1 or width == 1 else []
    titled = [row for row in above if not usual.isdisjoint(map(bare, row.cells))]
    worded = [row for row in above if len(row.cells) == width and not any(map(text.is_number, row.cells))]
    return next(iter(titled or worded), None)


def _with_corner(header: text.Row, rows: list[text.Row]) -> list[str]:
    """R leaves out the cell above the row names."""
    below = [row for row in rows if row.line > header.line]
    short = all(len(row.cells) == len(header.cells) + 1 for row in below)
    numbered = [row.cells[0] for row in below[:2]] == ["1", "2"]
    return ["", *header.cells] if short and numbered else header.cells
