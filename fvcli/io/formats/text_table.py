"""Text tables of numbers. Arrow parses their cells; a part that it refuses is gone through cell by cell."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from fvcli.errors import FvError
from fvcli.io import text
from fvcli.io.arrays import Coded
from fvcli.io.formats.table import Piece, Plan, Table
from fvcli.io.formats.table_header import COMMENT, SAY_WHERE, THOUSANDS, Header, number
from fvcli.io.source import Columns, Source

FLOAT = np.dtype("f8")
SUFFIXES = (".csv", ".tsv", ".txt")
GLANCE_LINES = 6


def has_suffix(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(SUFFIXES)


class TextTable(Table):
    description = "text table"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        blocks = text.blocks(source)
        first = next(blocks, "")
        body, piece = _at_a_glance(first, source.columns) or _with_care(first, source.columns)
        if body is None or piece is None:
            self.add("descriptors", (0, 0), FLOAT)
            return
        self._header = body.header.names, body.header.line, body.header.separator
        for row in body.header.titles:
            self.note(f"title on line {row.line}")
        if body.has_row_names:
            self.note("row names in column 0")
        self.fill(body.plan, chain([piece], map(body.parse, blocks)), FLOAT)

    def cells(self, columns: list[int], rows: Sequence[int]) -> list[list[str]]:
        names, line, separator = self._header
        lines = islice(chain.from_iterable(map(io.StringIO, text.blocks(self.source))), line, None)
        wanted = set(rows)
        found = [row for i, row in enumerate(_data(text.rows(lines, separator), names)) if i in wanted]
        return [[row.cell(at) for row in found] for at in columns]


def _at_a_glance(block: str, asked: Columns) -> tuple[Body, Piece] | None:
    """A few lines show the header of a tidy table, and that Arrow takes all the rest proves them right."""
    try:
        header = Header(_first_lines(block, (asked.header_line or 0) + GLANCE_LINES), asked)
        body = Body(header, block, asked) if header.width else None
    except FvError:
        return None
    piece = body and body.parse_tidy(_below(block, header.line))
    return (body, piece) if body and piece else None


def _with_care(block: str, asked: Columns) -> tuple[Body | None, Piece | None]:
    header = Header(_first_lines(block, (asked.header_line or 0) + text.SAMPLE_LINES), asked)
    if not header.width:
        return None, None
    body = Body(header, block, asked)
    return body, body.parse(_below(block, header.line))


def _first_lines(block: str, count: int) -> list[str]:
    return [f"{line}\n" for line in block.split("\n", count)[:count]]


def _below(block: str, lines: int) -> str:
    return "".join(block.split("\n", lines)[lines:])


def _data(rows: Iterator[text.Row], header: list[str]) -> Iterator[text.Row]:
    """Joining files with cat repeats the header."""
    return (row for row in rows if row.cells != header and not COMMENT.match(row.cells[0]))


class Body:
    """Parses the lines under a `header`, a block at a time. `first` is the block that the header is in."""

    def __init__(self, header: Header, first: str, asked: Columns) -> None:
        self.header = header
        names = header.names
        self._header_line = _first_lines(first, header.line)[-1] if names else None
        self._lines_before = header.line
        self._rows_before = 0
        # These columns are passed over only as long as they hold nothing.
        self._empty_at = set() if asked.values else {at for at in header.blank if not names or not names[at]}
        unheaded = bool(names) and not names[0]  # as R and pandas write row names
        self.plan = Plan(names, header.width, asked, aside={*self._empty_at, *[0] * unheaded})
        self.has_row_names = unheaded and 0 in self.plan.unused_at and 0 not in self._empty_at

    def parse(self, block: str) -> Piece:
        return self.parse_tidy(block) or self._counted(block, self._parse_cells(block))

    def parse_tidy(self, block: str) -> Piece | None:
        """None if anything in the block needs a closer look."""
        import pyarrow

        plan = self.plan
        if not set(plan.numbers_at).isdisjoint(plan.texts_at):
            return None
        tidy = self._tidied(block)
        # Spreadsheets pad every line with the same empty cells.
        first = tidy.lstrip("\n").partition("\n")[0]
        padded = first.endswith(self.header.separator)
        width = max(self.header.width, first.count(self.header.separator) + 1 if padded else 0)
        if padded and '"' in first:
            width = max(self.header.width, len(text.split(first, self.header.separator)))
        empty_at = [*self._empty_at, *range(self.header.width, width)]
        try:
            batch = self._arrow_batch(tidy.encode(), width, empty_at)
        except pyarrow.ArrowInvalid:
            return None
        if batch is None:
            return None
        texts = [_coded(batch.column(str(at))) for at in plan.texts_at]
        if any('"' in value for cells in texts for value in cells.values):  # a quote after a space
            return None
        numbers = batch.select(list(map(str, plan.numbers_at))).to_tensor(row_major=True)
        return self._counted(block, (np.asarray(numbers), texts))

    def _tidied(self, block: str) -> str:
        """Without comments, repeats of the header, and spaces that only align."""
        if "#" in block:
            block = "\n".join(line for line in block.split("\n") if not COMMENT.match(line))
        if self._header_line and self._header_line in block:
            block = f"\n{block}".replace(f"\n{self._header_line}", "\n")
        if self.header.separator == " " and (block[:1] == " " or re.search(r"\t| [ \n]|\n ", block)):
            block = "\n".join(" ".join(line.split()) for line in block.split("\n"))
        return block

    def _arrow_batch(self, data: bytes, width: int, empty_at: list[int]) -> Any:
        import pyarrow
        from pyarrow import csv

        types = dict.fromkeys(map(str, self.plan.numbers_at), pyarrow.float64())
        coded = pyarrow.dictionary(pyarrow.int32(), pyarrow.string())
        types |= dict.fromkeys(map(str, [*self.plan.texts_at, *empty_at]), coded)
        table = csv.read_csv(
            pyarrow.BufferReader(data),
            csv.ReadOptions(
                column_names=list(map(str, range(width))), block_size=len(data) + 1, use_threads=False
            ),
            csv.ParseOptions(delimiter=self.header.separator, newlines_in_values=b'"' in data),
            csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=[],
                decimal_point="," if self.header.decimal_comma else ".",
            ),
            memory_pool=pyarrow.system_memory_pool(),  # Arrow's own pool keeps what it frees
        )
        batch = next(iter(table.combine_chunks().to_batches()), None)
        if batch is None or any(any(_coded(batch.column(str(at))).values) for at in empty_at):
            return None
        return batch

    def _counted(self, block: str, piece: Piece) -> Piece:
        self._rows_before += len(piece[0])
        self._lines_before += block.count("\n")
        return piece

    def _parse_cells(self, block: str) -> Piece:
        """Slowly, but forgiving gaps and spaces, and saying exactly what is wrong."""
        header = self.header
        numbers: list[list[float]] = []
        rows = list(_data(text.rows(io.StringIO(block), header.separator, self._lines_before), header.names))
        for row in rows:
            place = f"row {self._rows_before + len(numbers)} (line {row.line})"
            if len(row.cells) > header.width or any(map(row.cell, self._empty_at)):
                expected = header.width - len(self._empty_at)
                cause = f"{place} has {sum(map(bool, row.cells))} cells, not {expected}"
                raise FvError(cause, "Mend that line.")
            numbers.append([self._value(row.cell(at), at, place) for at in self.plan.numbers_at])
        texts = [Coded.of(row.cell(at) for row in rows) for at in self.plan.texts_at]
        return np.array(numbers, FLOAT).reshape(-1, len(self.plan.numbers_at)), texts

    def _value(self, cell: str, at: int, place: str) -> float:
        mark, other_mark = ",." if self.header.decimal_comma else ".,"
        in_doubt = other_mark in cell and THOUSANDS.fullmatch(cell)
        value = None if in_doubt else number(cell.replace(mark, "."))
        if value is not None:
            return value
        title = self.plan.title(at)
        remedy = f"Mend that cell, or remove the row. {SAY_WHERE if place.startswith('row 0 ') else ''}"
        if in_doubt:
            remedy = (
                f"Its {other_mark!r} could mark thousands or decimals: write decimal points and no thousands."
            )
        elif at not in self.header.numeric:
            remedy = text.not_values(title)
        found = f"{cell[:40]!r}, not a number" if cell else "empty"
        raise FvError(f"{place}, column {title}, is {found}", remedy)


def _coded(column: Any) -> Coded:
    # Arrow's to_numpy would import pandas.
    cells = Coded(np.from_dlpack(column.indices), column.dictionary.to_pylist())
    return cells.renamed(map(str.strip, cells.values))
