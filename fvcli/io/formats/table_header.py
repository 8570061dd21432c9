"""Where a table's header is, and where its data starts.

The rule: the header is the last line of words, with a cell for each column, before the data begins. The data
begins at the first full line of numbers or missing values, or at the first line with any number under a
header. Lines above the header are titles. Every line below it is data, so a slip there is an error, never a
title. Where the first line could be either, the error names --header.
"""

from __future__ import annotations

import re
from collections import Counter

from fvcli.errors import FvError
from fvcli.io import text
from fvcli.io.source import Columns

MISSING = re.compile(r"na|n/a|null|none|-|\?|#.*[!?#]|#n/a|", re.IGNORECASE)
STARTS_AS_NUMBER = re.compile(r"[-+\u2212]?\.?\d")
DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")  # or three decimals: only other cells can tell
COMMENT = re.compile(r"\s*##?(\s|$)")  # a spreadsheet's #DIV/0! and ##### are cells
MAX_SAMPLE_CHARACTERS = 16_000
SAY_WHERE = "Give the header's line with --header, or --header 0 if there is none."


def number(cell: str) -> float | None:
    try:
        return None if "_" in cell else float(cell)  # Python alone reads 1_2 as 12
    except ValueError:
        return None


def _is_number(cell: str) -> bool:
    return number(cell.replace(",", ".")) is not None


class Header:
    """What the first `lines` of a table show of it."""

    def __init__(self, lines: list[str], asked: Columns) -> None:
        skipped = max((asked.header_line or 0) - 1, 0)
        lines = _sample(lines[skipped:])
        self.separator = text.separator([line for line in lines if not COMMENT.match(line)] or lines)
        sample = list(text.rows(lines, self.separator, skipped))
        self.names: list[str] = []
        self.titles: list[text.Row] = []  # with the comments above the data
        self.line = asked.header_line or 0  # the last one that is not data

        counted = [row.cells for row in self._below(sample) if any(map(_is_number, row.cells))]
        if not counted:
            if len(sample) > 1 or (sample and self.separator == " "):
                cause = "it is text with no numbers, which is not a format that fvcli reads"
                raise FvError(cause, "Give a table of numbers, or a file of arrays.")
            self.width = 0  # an item with no descriptors
            return
        self.width = Counter(map(len, reversed(counted))).most_common(1)[0][0]
        self._body = [cells for cells in counted if len(cells) == self.width]
        self.numeric = [at for at in range(self.width) if any(_is_number(cells[at]) for cells in self._body)]
        commas = [] if self.separator == "," else [cell for cells in counted for cell in cells if "," in cell]
        self.decimal_comma = any(
            DECIMAL_COMMA.fullmatch(cell) and not THOUSANDS.fullmatch(cell) for cell in commas
        )

        if asked.header_line is None:
            self._find(sample, asked)
        elif sample[0].line == asked.header_line:
            self.names = self._as_names(sample[0])
        self.width = max(self.width, len(self.names))  # the last columns may be mostly empty
        data = self._below(sample)
        if asked.header_line is None and data and not self.names:
            self._refuse_doubt(data, asked)
        self.blank = set(range(self.width))
        for row in data:
            self.blank = {at for at in self.blank if not row.cell(at)}

    def _below(self, sample: list[text.Row]) -> list[text.Row]:
        return [row for row in sample if row.line > self.line and not _is_comment(row)]

    def _find(self, sample: list[text.Row], asked: Columns) -> None:
        """Go down to the first line of data, noting the header and the titles on the way."""
        header: text.Row | None = None
        for row in sample:
            names = self._as_names(row)
            under_header = header is not None and not _is_comment(header)
            if _is_comment(row):  # NumPy writes its header as one
                is_header = bool(names) and not under_header and not any(map(_is_number, names))
            elif self._is_words(row) or _holds_asked_name(names, asked):
                # A line of units, such as cm,cm, must not take the place of the names above it.
                repeats = any(name and times > 1 for name, times in Counter(names).items())
                is_header = bool(names) and not (under_header and repeats)
            elif len(row.cells) >= self.width and (under_header or self._is_values(row)):
                break
            elif len(row.cells) == self.width or self._is_values(row):
                continue  # data with a slip in it, unless a header comes below
            else:
                is_header = False
            if is_header:
                header = row
                self.names = names
            if is_header or not under_header:
                self.line = row.line
        self.titles = [row for row in sample if row.line <= self.line and row is not header]

    def _is_values(self, row: text.Row) -> bool:
        """Whether it has only numbers and missing values in the columns of numbers."""
        cells = [row.cell(at) for at in self.numeric]
        return any(cells) and all(_is_number(cell) or MISSING.fullmatch(cell) for cell in cells)

    def _is_words(self, row: text.Row) -> bool:
        if row.cells == ["", *map(str, range(self.width - 1))]:  # what pandas writes for unnamed columns
            return True
        # The same after some named columns: Row,Column,0,1,2
        cells = [row.cell(at) for at in self.numeric]
        numbers = list(filter(_is_number, cells))
        words = [cell for cell in cells if not _is_number(cell) and not MISSING.fullmatch(cell)]
        if words and len(numbers) > 2 and numbers == list(map(str, range(len(numbers)))):
            return True
        # With no other cell to show that the line is data, 1.5kg is taken for a slip.
        like_a_number = STARTS_AS_NUMBER.match if self.width == 1 else _is_number
        return not self._is_values(row) and not any(like_a_number(row.cell(at)) for at in self.numeric)

    def _as_names(self, row: text.Row) -> list[str]:
        """The row as a header, if it has a cell for each column."""
        cells = row.cells[1:] if row.cells[0] == "#" else [row.cells[0].lstrip("# "), *row.cells[1:]]
        if len(cells) == self.width or (len(cells) > self.width and self.separator != " "):
            return cells
        if len(cells) == self.width - 1 > 1 and not self.names:  # R leaves out the cell above the row names
            firsts = [other[0] for other in self._body[:3]]
            if 0 not in self.numeric or firsts == ["1", "2", "3"]:
                return ["", *cells]
        return []

    def _refuse_doubt(self, data: list[text.Row], asked: Columns) -> None:
        first = data[0]
        whole = all(cell.lstrip("-").isdecimal() for row in data for cell in row.cells)
        counts_first = len(first.cells) <= 2 < self.width and all(map(str.isdecimal, first.cells))
        if counts_first and self.separator == " ":
            cause = "it starts with counts, as keypoint files do: not a format that fvcli reads"
            raise FvError(cause, "Save the descriptors alone, one to a line or as .npy.")
        under_one_word = self.titles and len(self.titles[-1].cells) == 1
        if self.separator == "," and self.width == 2 and under_one_word and whole:
            cause = f"line {first.line} could be two values, or one with a decimal comma"
            raise FvError(cause, "Name both columns, or write decimal points.")
        # Parsing would not notice a word above a column that is not read.
        if (
            asked.values
            and not self._is_values(first)
            and len(data) > 1
            and all(map(self._is_values, data[1:]))
        ):
            raise FvError(
                f"line {first.line} mixes words and numbers, and could be a header or data", SAY_WHERE
            )
        # pandas heads unnamed columns 0, 1, 2... A lone 0 above other whole numbers is just a count.
        numbered = [first.cell(at) for at in self.numeric] == list(map(str, range(len(self.numeric))))
        if numbered and len(data) > 1 and not (len(self.numeric) == 1 and (whole or self.width > 1)):
            raise FvError(f"line {first.line} counts from 0, and could be a header or data", SAY_WHERE)


def _sample(lines: list[str]) -> list[str]:
    """The first lines: many if they are short, and ten however long."""
    characters = 0
    for count, line in enumerate(lines[: text.SAMPLE_LINES], start=1):
        characters += len(line)
        if characters > MAX_SAMPLE_CHARACTERS and count >= 10:
            return lines[:count]
    return lines[: text.SAMPLE_LINES]


def _holds_asked_name(cells: list[str], asked: Columns) -> bool:
    """The line with a column that the user named is the header, even if its other names are numbers."""
    words = {text.folded(name) for name in asked.named if not STARTS_AS_NUMBER.match(name)}
    return bool(words) and not words.isdisjoint(map(text.folded, cells))


def _is_comment(row: text.Row) -> bool:
    return bool(COMMENT.match(row.cells[0]))
