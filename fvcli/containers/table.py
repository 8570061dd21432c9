"""Text tables of numbers: finding the header, choosing the columns, and reading the values."""

from __future__ import annotations

import re
from array import array
from collections import Counter
from itertools import islice

import numpy as np

from fvcli.containers import text
from fvcli.containers.arrays import Container, Index, Stored, read_plain
from fvcli.containers.source import Source, Spool
from fvcli.errors import FvError, listing

SUFFIXES = (".csv", ".tsv", ".txt")
LIKE_A_VALUE = re.compile(r"[-+\u2212]?\.?\d.*|na|n/a|null|none|-|\?|#.*[!?#]|#n/a", re.IGNORECASE)
DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
THOUSANDS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def _is_comment(row: list[str]) -> bool:
    """A spreadsheet's #DIV/0! and ##### are cells, not comments."""
    return row[0].partition(" ")[0] in ("#", "##")


class Table(Container):
    """The arrays are `descriptors`, and where their columns were named, `weights` and `classes`."""

    description = "text table"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._separator = text.separator(source)
        sample = list(islice(text.rows(source, self._separator), text.SAMPLE_LINES))
        if not sample:
            raise FvError("it is empty", "Check the step that made it.")
        cells = [cell for _, row in sample for cell in row]
        commas = [cell for cell in cells if DECIMAL_COMMA.fullmatch(cell)] if self._separator != "," else []
        # 1,234 alone could be either of two numbers, and is refused when it is read.
        self._decimal_comma = not all(map(THOUSANDS_COMMA.fullmatch, commas))
        first_line = self._find_header(sample)
        self._choose_columns([row for line, row in sample if line >= first_line and not _is_comment(row)])
        self._classes: dict[str, int] = {}
        self._spool = Spool(source.name)
        count = self._convert(first_line)
        text.require_distinct(self._classes)
        self._plain = Stored(self._spool.source, "", (count, len(self._values) + 2), np.dtype("f8"), offset=0)
        shapes = {"descriptors": (count, len(self._values))}
        shapes |= {key: (count, 1) for key, at in self._extras.items() if at is not None}
        self.stored = {key: Stored(source, key, shape, np.dtype("f8")) for key, shape in shapes.items()}
        self.class_names = tuple(self._classes)
        by_number = any(name.isdecimal() for name in source.columns.values)
        self.column_names = tuple(map(self._name, self._values)) if self._header and not by_number else ()

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        rows = read_plain(self._plain, (index[0], self._plain.whole[1]))
        parts = {"descriptors": rows[:, :-2], "weights": rows[:, -2:-1], "classes": rows[:, -1:]}
        return parts[stored.key][:, index[1]]

    def key_of(self, name: str) -> str:
        return "classes" if name == self.source.columns.label else "weights"

    def _number(self, cell: str) -> float | None:
        try:
            return float(cell.replace(",", ".") if self._decimal_comma and "." not in cell else cell)
        except ValueError:
            return None

    def _find_header(self, sample: list[tuple[int, list[str]]]) -> int:
        """Set the width and the header, and return the line on which the data starts."""
        with_numbers = [row for _, row in sample if any(self._number(cell) is not None for cell in row)]
        if not with_numbers:
            remedy = "fvcli reads .npy, .npz, HDF5, .mat, .fvecs, .bvecs and text tables of numbers."
            raise FvError("it is text with no numbers", remedy)
        self._width = Counter(map(len, reversed(with_numbers))).most_common(1)[0][0]
        body = [row for row in with_numbers if len(row) == self._width]
        self._numeric = [
            at for at in range(self._width) if any(self._number(row[at]) is not None for row in body)
        ]
        # Titles and the header end at the last row that is not data, above the first that is all numbers.
        clean = (i for i, (_, row) in enumerate(sample) if self._is_data(row) and self._is_clean(row))
        top = [i for i in range(next(clean, 1)) if not self._is_data(sample[i][1])]
        start = top[-1] + 1 if top else 0
        if start == len(sample):
            raise FvError("it has a header and no rows", "Check the step that made it.")
        self._header: list[str] = []
        above: list[str] = []
        for _, row in sample[:start]:
            above = row[1:] if row[0] == "#" else [row[0].lstrip("# "), *row[1:]]
            numbered = 0 not in self._numeric or [cells[0] for cells in body[:3]] == ["1", "2", "3"]
            if len(above) == self._width:
                self._header = above
            elif len(above) == self._width - 1 > 1 and numbered and not self._header:
                self._header = ["", *above]  # R leaves out the cell above the row names
        if len(above) > self._width and self._separator != " ":  # the last columns are mostly empty
            self._header, self._width = above, len(above)
        self._refuse_ambiguous(above, sample[start][1], body)
        return sample[start][0]

    def _is_clean(self, row: list[str]) -> bool:
        numbers = [self._number(cell) is not None for cell in row]
        return len(row) == self._width and all(numbers[at] for at in self._numeric)

    def _is_data(self, row: list[str]) -> bool:
        """A row with a slip in it must count as data, so that it is reported rather than dropped."""
        if _is_comment(row) or row == ["", *map(str, range(self._width - 1))]:  # pandas' own header
            return False
        numbers = [self._number(cell) is not None for cell in row]
        if len(row) != self._width:
            return all(numbers) or (len(row) > self._width and self._is_clean(row[: self._width]))
        if self._width == 1:
            return numbers[0] or bool(LIKE_A_VALUE.fullmatch(row[0]))
        return any(numbers[at] for at in self._numeric)

    def _refuse_ambiguous(self, above: list[str], first: list[str], body: list[list[str]]) -> None:
        whole = [all(cell.lstrip("-").isdigit() for cell in row) for row in body]
        if (
            self._separator == ","
            and self._width == 2
            and len(above) == 1
            and not self._header
            and all(whole)
        ):
            cause = f"under {above[0]!r}, {','.join(first)} could be two values, or one with a decimal comma"
            raise FvError(cause, "Name both columns, or write decimal points.")
        numbered = first == [str(at) for at in range(self._width)]
        if numbered and self._width > 2 and not self._header and len(body) > 1 and not any(whole[1:]):
            raise FvError(
                "its first row, 0, 1, 2..., could be a header or data", "Name the columns, or remove it."
            )

    def _name(self, at: int) -> str:
        return self._header[at] if self._header else str(at)

    def _column(self, wanted: str) -> int:
        for same in (str, lambda name: " ".join(name.casefold().replace("_", " ").split())):
            matches = [at for at, name in enumerate(self._header) if same(name) == same(wanted)]
            if len(matches) > 1:
                raise FvError(
                    f"several columns are named {wanted!r}", "Rename them, or give a number from 0."
                )
            if matches:
                return matches[0]
        if wanted.isdecimal() and int(wanted) < self._width:
            return int(wanted)
        names = listing(map(self._name, range(self._width)), most=12)
        raise FvError(f"it has no column {wanted!r}", f"Its columns are {names}.")

    def _choose_columns(self, body: list[list[str]]) -> None:
        asked = self.source.columns
        named = {"weights": asked.weight, "classes": asked.label}
        self._extras = {key: None if name is None else self._column(name) for key, name in named.items()}
        self._values = [self._column(name) for name in asked.values]
        if not asked.values:
            blank = {at for at in range(self._width) if not any(row[at] for row in body if at < len(row))}
            unused = {at for at in blank if not self._header or not self._header[at]}
            unused |= {0} if self._header and not self._header[0] else set()  # row names, from R or pandas
            self._values = [at for at in range(self._width) if at not in {*unused, *self._extras.values()}]
        if not self._values:
            raise FvError("no column is left for the values", "Check --label-column and --weights.")

    def _convert(self, first_line: int) -> int:
        weight, label = self._extras["weights"], self._extras["classes"]
        values, count = array("d"), 0
        for line, row in text.rows(self.source, self._separator):
            if line < first_line or row == self._header or _is_comment(row):
                continue
            place = f"row {count} (line {line})"
            if len(row) > self._width:
                raise FvError(f"{place} has {len(row)} cells, not {self._width}", "Mend that line.")
            row += [""] * (self._width - len(row))
            values.extend(self._value(row, at, place) for at in self._values)
            values.append(1 if weight is None else self._value(row, weight, place))
            if label is not None and not row[label]:
                raise FvError(f"{place} has no label in column {self._name(label)}", "Fill it in.")
            values.append(
                0 if label is None else self._classes.setdefault(text.label(row[label]), len(self._classes))
            )
            count += 1
            if len(values) > 1 << 16:
                self._spool.write(values.tobytes())
                del values[:]
        self._spool.write(values.tobytes())
        return count

    def _value(self, row: list[str], at: int, place: str) -> float:
        value = self._number(row[at])
        if value is not None:
            return value
        remedy = "Mend that cell, or remove the row."
        if THOUSANDS_COMMA.fullmatch(row[at]):
            remedy = "Its comma could mark thousands or decimals: write decimal points and no thousands."
        elif at not in self._numeric:
            remedy = f"For labels, add --label-column {self._name(at)}; or choose the numbers with --columns."
        found = f"{row[at][:40]!r}, not a number" if row[at] else "empty"
        raise FvError(f"{place}, column {self._name(at)}, is {found}", remedy)
