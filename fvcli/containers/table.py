"""Text tables of numbers: choosing the columns, and parsing the body once."""

from __future__ import annotations

import csv
from functools import cache
from itertools import chain, groupby

import numpy as np

from fvcli.containers import text
from fvcli.containers.arrays import Container, Index, Stored, read_plain
from fvcli.containers.source import Source, Spool
from fvcli.containers.table_header import COMMENT, SAY_WHERE, STARTS_AS_NUMBER, THOUSANDS, Header, number
from fvcli.errors import FvError

SUFFIXES = (".csv", ".tsv", ".txt")
FLOAT = np.dtype("f8")
Parsed = tuple[np.ndarray, list[list[str]]]  # the numbers (rows, columns), and each column of text


def has_suffix(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(SUFFIXES)


@cache
def shared_spool() -> Spool:
    """One for all tables, since a job may have more of them than it can hold files open."""
    return Spool("tables")


class Table(Container):
    """It holds `descriptors` and, where the user named their columns, `weights`, `labels` and `groups`."""

    description = "text table"
    fixed_axes = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        batches = text.batches(source)
        first_batch = next(batches, [])
        self._header = header = Header(first_batch, source.columns)
        if not header.width:
            self.add("descriptors", (0, 0), FLOAT)
            return
        self._choose_columns()
        for row in header.titles:
            self.add_texts(f"title on line {row.line}", [header.separator.join(row.cells)])

        # Joining files with cat repeats the header.
        repeated = first_batch[header.line - 1] if header.names else None
        self._spool = shared_spool()
        offset = self._spool.size
        self._count = 0
        lines_before = header.line
        for batch in chain([first_batch[header.line :]], batches):
            lines = batch
            if repeated in batch or "#" in "".join(batch):  # blanked, to keep the lines' numbers
                lines = ["\n" if line == repeated or COMMENT.match(line) else line for line in batch]
            numbers, texts = self._parse_tidy(lines) or self._parse_cells(lines, lines_before)
            self._spool.write(numbers.tobytes())
            for key, cells in zip(self._texts_at, texts, strict=True):
                spelling = {cell: text.label(cell) for cell in set(cells)}
                self.add_texts(key, [spelling[cell] for cell in cells])
            self._count += len(numbers)
            lines_before += len(batch)

        weighted = source.columns.weight is not None
        self._copy = Stored(self._spool.source, "", (self._count, len(self._numbers_at)), FLOAT, offset)
        self.add("descriptors", (self._count, len(self._numbers_at) - weighted), FLOAT)
        if weighted:
            self.add("weights", (self._count, 1), FLOAT)

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        rows = read_plain(self._copy, (index[0], self._copy.whole[1]))
        return rows[:, -1:] if stored.key == "weights" else rows[:, index[1]]

    def _choose_columns(self) -> None:
        asked = self.source.columns
        names = self._header.names
        width = self._header.width
        wanted = {"labels": asked.label, "groups": asked.group}
        self._texts_at = {key: text.column(name, names, width) for key, name in wanted.items() if name}
        weight_at = [] if asked.weight is None else [text.column(asked.weight, names, width)]
        values_at = text.columns(asked.values, names, width)
        self._empty_at: set[int] = set()  # columns that are passed over only as long as they hold nothing
        if not asked.values:
            self._empty_at = {at for at in self._header.blank if not names or not names[at]}
            taken = {*self._empty_at, *self._texts_at.values(), *weight_at}
            if names and not names[0] and 0 not in taken:  # as R and pandas write them
                self.add_texts("row names in column 0", [])
                taken.add(0)
            values_at = [at for at in range(width) if at not in taken]
        if not values_at:
            raise FvError("no column is left for the values", "Check --label-column and --weights.")
        self._numbers_at = values_at + weight_at
        # Columns that are numbered, in the file or by the user, are matched by their places.
        by_place = any(STARTS_AS_NUMBER.match(name) and name not in names for name in asked.values)
        chosen = [names[at] for at in values_at] if names and not by_place else []
        self.column_names = () if all(map(str.isdecimal, chosen)) else tuple(chosen)

    def _parse_tidy(self, lines: list[str]) -> Parsed | None:
        """The lines through NumPy's C parser, or None if anything in them needs a closer look."""
        header = self._header
        first = next(filter(str.strip, lines), None)
        points = "." in "".join(lines)
        if first is None or (points and header.decimal_comma):
            return None
        if header.decimal_comma:
            lines = [line.replace(",", ".") for line in lines]
        # Spreadsheets pad every line with the same empty cells.
        padded = header.separator != " " and first.rstrip("\n").endswith(header.separator)
        cells = next(csv.reader([first], delimiter=header.separator)) if padded else []
        width = max(header.width, len(cells))
        numbers_at = set(self._numbers_at)
        if not numbers_at.isdisjoint(self._texts_at.values()):
            return None
        number_type = FLOAT if points or header.decimal_comma else np.int64  # which parses faster
        runs = [(is_number, list(run)) for is_number, run in groupby(range(width), numbers_at.__contains__)]
        fields = [(str(run[0]), number_type if is_number else object, len(run)) for is_number, run in runs]
        try:
            records = np.loadtxt(
                lines,
                dtype=[(name, dtype, (length,)) for name, dtype, length in fields],
                delimiter=None if header.separator == " " else header.separator,
                quotechar='"',
                comments=None,
                ndmin=1,
            )
        except ValueError:
            return None
        columns = [column for name, _, _ in fields for column in records[name].T]
        texts = [[cell.strip() for cell in columns[at]] for at in self._texts_at.values()]
        changed = '".' if header.decimal_comma else '"'  # marks that may not be as the user wrote them
        if any(not cell or set(cell) & set(changed) for cells in texts for cell in set(cells)):
            return None
        if any("".join(columns[at]).strip() for at in (*self._empty_at, *range(header.width, width))):
            return None
        return np.array([columns[at] for at in self._numbers_at], FLOAT).T, texts

    def _parse_cells(self, lines: list[str], lines_before: int) -> Parsed:
        """The lines cell by cell: slowly, but forgiving gaps and spaces, and saying exactly what is wrong."""
        header = self._header
        numbers: list[list[float]] = []
        texts: list[list[str]] = [[] for _ in self._texts_at]
        for row in text.rows(lines, header.separator, lines_before):
            if row.cells == header.names or COMMENT.match(row.cells[0]):
                continue
            place = f"row {self._count + len(numbers)} (line {row.line})"
            if len(row.cells) > header.width or any(map(row.cell, self._empty_at)):
                expected = header.width - len(self._empty_at)
                raise FvError(
                    f"{place} has {sum(map(bool, row.cells))} cells, not {expected}", "Mend that line."
                )
            numbers.append([self._value(row.cell(at), at, place) for at in self._numbers_at])
            for cells, at in zip(texts, self._texts_at.values(), strict=True):
                if not row.cell(at):
                    raise FvError(f"{place} has no label in column {self._name(at)}", "Fill it in.")
                cells.append(row.cell(at))
        return np.array(numbers, FLOAT), texts

    def _value(self, cell: str, at: int, place: str) -> float:
        mark, other_mark = ",." if self._header.decimal_comma else ".,"
        in_doubt = other_mark in cell and THOUSANDS.fullmatch(cell)
        value = None if in_doubt else number(cell.replace(mark, "."))
        if value is not None:
            return value
        remedy = f"Mend that cell, or remove the row. {SAY_WHERE if place.startswith('row 0 ') else ''}"
        if in_doubt:
            remedy = (
                f"Its {other_mark!r} could mark thousands or decimals: write decimal points and no thousands."
            )
        elif at not in self._header.numeric:
            remedy = f"For labels, add --label-column {self._name(at)}; or choose the numbers with --columns."
        found = f"{cell[:40]!r}, not a number" if cell else "empty"
        raise FvError(f"{place}, column {self._name(at)}, is {found}", remedy)

    def _name(self, at: int) -> str:
        return self._header.names[at] if self._header.names else str(at)
