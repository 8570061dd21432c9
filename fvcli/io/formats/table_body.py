"""The body of a text table: which columns hold what, and turning its lines into numbers."""

from __future__ import annotations

import csv
from itertools import groupby

import numpy as np

from fvcli.errors import FvError
from fvcli.io import text
from fvcli.io.formats.table_header import COMMENT, SAY_WHERE, STARTS_AS_NUMBER, THOUSANDS, Header, number
from fvcli.io.source import Columns

FLOAT = np.dtype("f8")
Parsed = tuple[np.ndarray, list[list[str]]]  # the numbers (rows, columns), and each column of text


class Body:
    """Parses the lines under `header`, a batch at a time. Any weights are the last of the numbers."""

    def __init__(self, header: Header, header_line: str | None, asked: Columns) -> None:
        self._header = header
        self._header_line = header_line
        self._lines_before = header.line
        self.rows = 0
        self.has_row_names = False
        self._choose_columns(asked)

    def parse(self, lines: list[str]) -> Parsed:
        # Joining files with cat repeats the header. It and comments are blanked, to keep the lines' numbers.
        if self._header_line in lines or "#" in "".join(lines):
            lines = ["\n" if line == self._header_line or COMMENT.match(line) else line for line in lines]
        numbers, texts = self._parse_tidy(lines) or self._parse_cells(lines)
        self.rows += len(numbers)
        self._lines_before += len(lines)
        return numbers, texts

    def _choose_columns(self, asked: Columns) -> None:
        names = self._header.names
        width = self._header.width
        wanted = {"labels": asked.label, "groups": asked.group}
        self.texts_at = {key: text.column(name, names, width) for key, name in wanted.items() if name}
        weight_at = [] if asked.weight is None else [text.column(asked.weight, names, width)]
        values_at = text.columns(asked.values, names, width)
        self._empty_at: set[int] = set()  # columns that are passed over only as long as they hold nothing
        if not asked.values:
            self._empty_at = {at for at in self._header.blank if not names or not names[at]}
            taken = {*self._empty_at, *self.texts_at.values(), *weight_at}
            if names and not names[0] and 0 not in taken:  # as R and pandas write them
                self.has_row_names = True
                taken.add(0)
            values_at = [at for at in range(width) if at not in taken]
        if not values_at:
            raise FvError("no column is left for the values", "Check --label-column and --weights.")
        self.numbers_at = values_at + weight_at
        # Columns that are numbered, in the file or by the user, are matched by their places.
        by_place = any(STARTS_AS_NUMBER.match(name) and name not in names for name in asked.values)
        chosen = [names[at] for at in values_at] if names and not by_place else []
        self.column_names = () if all(map(str.isdecimal, chosen)) else tuple(chosen)

    def _parse_tidy(self, lines: list[str]) -> Parsed | None:
        """The lines through NumPy's C parser, or None if anything in them needs a closer look."""
        header = self._header
        first = next(filter(str.strip, lines), None)
        whole_text = "".join(lines)
        if first is None or (header.decimal_comma and "." in whole_text):
            return None
        if header.decimal_comma:
            lines = [line.replace(",", ".") for line in lines]
        # Spreadsheets pad every line with the same empty cells.
        padded = header.separator != " " and first.rstrip("\n").endswith(header.separator)
        cells = next(csv.reader([first], delimiter=header.separator)) if padded else []
        width = max(header.width, len(cells))
        numbers_at = set(self.numbers_at)
        if not numbers_at.isdisjoint(self.texts_at.values()):
            return None
        fractions = header.decimal_comma or any(mark in whole_text for mark in ".eEnN")  # 1e-5, nan, inf
        number_type = FLOAT if fractions else np.int64  # which parses faster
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
        texts = [[cell.strip() for cell in columns[at]] for at in self.texts_at.values()]
        changed = '".' if header.decimal_comma else '"'  # marks that may not be as the user wrote them
        if any(not cell or set(cell) & set(changed) for cells in texts for cell in set(cells)):
            return None
        if any("".join(columns[at]).strip() for at in (*self._empty_at, *range(header.width, width))):
            return None
        return np.array([columns[at] for at in self.numbers_at], FLOAT).T, texts

    def _parse_cells(self, lines: list[str]) -> Parsed:
        """The lines cell by cell: slowly, but forgiving gaps and spaces, and saying exactly what is wrong."""
        header = self._header
        numbers: list[list[float]] = []
        texts: list[list[str]] = [[] for _ in self.texts_at]
        for row in text.rows(lines, header.separator, self._lines_before):
            if row.cells == header.names or COMMENT.match(row.cells[0]):
                continue
            place = f"row {self.rows + len(numbers)} (line {row.line})"
            if len(row.cells) > header.width or any(map(row.cell, self._empty_at)):
                expected = header.width - len(self._empty_at)
                raise FvError(
                    f"{place} has {sum(map(bool, row.cells))} cells, not {expected}", "Mend that line."
                )
            numbers.append([self._value(row.cell(at), at, place) for at in self.numbers_at])
            for cells, at in zip(texts, self.texts_at.values(), strict=True):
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
