"""Text tables of numbers. Arrow parses their cells; a part that it refuses is gone through cell by cell."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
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
SHORT_BYTES = 8 << 10
LINE_END = re.compile(rb"\r\n?|\n")
# Arrow gives each thread this much. A block for one thread is less, and so Arrow starts no more than we may.
ARROW_BYTES = text.BLOCK_BYTES * 17 // 16
MEND = "Mend that cell, or remove the row."


def has_suffix(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(SUFFIXES)


class TextTable(Table):
    description = "text table"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        blocks = text.blocks(source)
        first = next(blocks, b"")
        parser, piece = _start(first, source.columns)
        if parser is None:
            self.add("descriptors", (0, 0), FLOAT)
            return
        self._parser = parser
        for row in parser.header.titles:
            self.note(f"title on line {row.line}")
        if parser.has_row_names:
            self.note("row names in column 0")
        self.fill(parser.plan, self._pieces(first, piece, blocks), FLOAT)

    def _pieces(self, first: bytes, piece: Piece | None, blocks: Iterator[bytes]) -> Iterator[Piece]:
        """One for each block. That of the `first` may have been parsed already."""
        parser = self._parser
        rows = 0
        for place, block in enumerate(chain([b"" if piece else _below(first, parser.header.line)], blocks)):
            piece = piece or parser.parse_tidy(block)
            piece = piece or parser.parse_cells(block, rows, partial(self._lines_before, place))
            rows += len(piece[0])
            yield piece
            piece = None

    def _lines_before(self, place: int) -> int:
        """Of the block at `place`. Counting takes time, so it is done only for a message."""
        earlier = islice(text.blocks(self.source), place)
        return sum(len(block.splitlines()) for block in earlier) if place else self._parser.header.line

    def cells(self, columns: list[int], rows: Sequence[int]) -> list[list[str]]:
        header = self._parser.header
        lines = islice(chain.from_iterable(map(text.decoded, text.blocks(self.source))), header.line, None)
        wanted = set(rows)
        found = [row for i, row in enumerate(self._parser.data_rows(lines)) if i in wanted]
        return [[row.cell(at) for row in found] for at in columns]


# The tables of a folder mostly start alike, and finding a header takes longer than parsing a short table.
_last_parser: dict[Columns, Parser] = {}


def _start(block: bytes, asked: Columns) -> tuple[Parser | None, Piece | None]:
    """The parser for a table that starts with `block`, and the rows of that block if they are tidy.

    The last table's header, or else a few lines, give a guess. If Arrow then takes every line, it was right.
    """
    last = _last_parser.get(asked)
    if last and block.startswith(last.header_line) and (piece := last.parse_tidy(_below(block, 1))):
        return last, piece
    with contextlib.suppress(FvError):
        parser = _parser_from(block, GLANCE_LINES, asked)
        if parser and (piece := parser.parse_tidy(_below(block, parser.header.line))):
            if (
                parser.header_line.endswith(b"\n")
                and parser.header.line == 1
                and not parser.header.decimal_comma
            ):
                _last_parser.clear()
                _last_parser[asked] = parser
            return parser, piece
    return _parser_from(block, text.SAMPLE_LINES, asked), None


def _parser_from(block: bytes, sampled: int, asked: Columns) -> Parser | None:
    """None for a table with no rows."""
    header = Header(list(islice(text.decoded(block), (asked.header_line or 0) + sampled)), asked)
    if not header.width:
        return None
    header_line = (
        block[_start_of(block, header.line - 1) : _start_of(block, header.line)] if header.names else b""
    )
    return Parser(header, header_line, asked)


def _start_of(block: bytes, line: int) -> int:
    """Where the line of that number from 0 starts."""
    ends = [0, *(end.end() for end in islice(LINE_END.finditer(block), line))]
    return ends[line] if line < len(ends) else len(block)


def _below(block: bytes, lines: int) -> bytes:
    return block[_start_of(block, lines) :]


class Parser:
    """Turns blocks of the lines under one `header` into numbers and texts."""

    def __init__(self, header: Header, header_line: bytes, asked: Columns) -> None:
        self.header = header
        self.header_line = header_line
        names = header.names
        # These columns are passed over only as long as they hold nothing.
        self._empty_at = set() if asked.values else {at for at in header.blank if not names or not names[at]}
        unheaded = bool(names) and not names[0]  # as R and pandas write row names
        self.plan = Plan(names, header.width, asked, aside={*self._empty_at, *[0] * unheaded})
        self.has_row_names = unheaded and 0 in self.plan.unused_at and 0 not in self._empty_at

    def parse_tidy(self, block: bytes) -> Piece | None:
        """None if anything in the block needs a closer look."""
        if not set(self.plan.numbers_at).isdisjoint(self.plan.texts_at):
            return None
        if b"#" in block:
            block = "".join(line for line in text.decoded(block) if not COMMENT.match(line)).encode()
        if len(block) < SHORT_BYTES and (piece := self._parse_short(block)):
            return piece
        return self._parse_with_arrow(block) or self._parse_with_arrow(self._tidied(block))

    def _parse_short(self, block: bytes) -> Piece | None:
        """NumPy parses a few lines of plain numbers in less time than Arrow takes to wake its reader."""
        header = self.header
        if (
            len(self.plan.numbers_at) < header.width
            or self.plan.texts_at
            or header.decimal_comma
            or not block.strip()
        ):
            return None
        try:
            values = np.loadtxt(
                block.splitlines(), delimiter=header.separator.strip(" ") or None, comments=None, ndmin=2
            )
        except ValueError:
            return None
        return (values[:, self.plan.numbers_at], []) if values.shape[1] == header.width else None

    def _tidied(self, block: bytes) -> bytes:
        """Without the repeats of the header that joining files leaves, and without spaces that only align."""
        header = self.header_line.rstrip(b"\r\n")
        lines = (line for line in block.splitlines() if line and line != header)
        return b"\n".join(
            (b" ".join(line.split()) for line in lines) if self.header.separator == " " else lines
        )

    def _parse_with_arrow(self, block: bytes) -> Piece | None:
        import pyarrow
        from pyarrow import csv

        plan = self.plan
        separator = self.header.separator
        # Spreadsheets pad every line with the same empty cells.
        first = block[: _start_of(block, 1)].decode().rstrip("\r\n")
        padded = first.endswith(separator) and separator != " "
        width = max(self.header.width, len(text.split(first, separator)) if padded else 0)
        empty_at = (*self._empty_at, *range(self.header.width, width))
        options = _arrow_options(
            self, width, empty_at, quoted=b'"' in block, threaded=len(block) > ARROW_BYTES
        )
        try:
            table = csv.read_csv(pyarrow.BufferReader(block), *options)
        except pyarrow.ArrowInvalid:
            return None
        batches = table.to_batches()
        numbers = len(plan.numbers_at)
        texts = [
            Coded.join([_coded(batch[at]) for batch in batches]) for at in range(numbers, table.num_columns)
        ]
        texts, empty = texts[: len(plan.texts_at)], texts[len(plan.texts_at) :]
        if not table.num_rows or any(any(cells.values) for cells in empty):
            return None
        # A quote after a space is not taken for one. And among spaces, an empty cell is only a second space.
        if any('"' in value or (separator == " " and not value) for cells in texts for value in cells.values):
            return None
        parts = [np.asarray(batch.select(range(numbers)).to_tensor(row_major=True)) for batch in batches]
        return parts[0] if len(parts) == 1 else np.concatenate(parts), texts

    def data_rows(self, lines: Iterable[str]) -> Iterator[text.Row]:
        rows = text.rows(lines, self.header.separator)
        return (row for row in rows if row.cells != self.header.names and not COMMENT.match(row.cells[0]))

    def parse_cells(self, block: bytes, rows_before: int, lines_before: Callable[[], int]) -> Piece:
        """Slowly, but forgiving gaps and spaces, and saying exactly what is wrong."""
        rows = list(self.data_rows(text.decoded(block)))
        numbers: list[list[float]] = []
        for place, row in enumerate(rows, start=rows_before):
            try:
                numbers.append(self._values(row))
            except FvError as error:
                cause = f"row {place} (line {lines_before() + row.line}){error.cause}"
                hint = SAY_WHERE if place == 0 and error.remedy == MEND else ""
                raise FvError(cause, f"{error.remedy} {hint}") from None
        texts = [Coded.of(row.cell(at) for row in rows) for at in self.plan.texts_at]
        return np.array(numbers, FLOAT).reshape(-1, len(self.plan.numbers_at)), texts

    def _values(self, row: text.Row) -> list[float]:
        """An error's cause goes on from the row's place."""
        if len(row.cells) > self.header.width or any(map(row.cell, self._empty_at)):
            expected = self.header.width - len(self._empty_at)
            raise FvError(f" has {sum(map(bool, row.cells))} cells, not {expected}", "Mend that line.")
        return [self._value(row.cell(at), at) for at in self.plan.numbers_at]

    def _value(self, cell: str, at: int) -> float:
        mark, other_mark = ",." if self.header.decimal_comma else ".,"
        in_doubt = other_mark in cell and THOUSANDS.fullmatch(cell)
        value = None if in_doubt else number(cell.replace(mark, "."))
        if value is not None:
            return value
        title = self.plan.title(at)
        remedy = MEND if at in self.header.numeric else text.not_values(title)
        if in_doubt:
            remedy = (
                f"Its {other_mark!r} could mark thousands or decimals: write decimal points and no thousands."
            )
        found = f"{cell[:40]!r}, not a number" if cell else "empty"
        raise FvError(f", column {title}, is {found}", remedy)


@lru_cache(maxsize=4)
def _arrow_options(
    parser: Parser, width: int, empty_at: tuple[int, ...], quoted: bool, threaded: bool
) -> tuple[Any, ...]:
    """For a table of the plan's numbers, then its texts, and then the columns that should be empty."""
    import pyarrow
    from pyarrow import csv

    plan = parser.plan
    types = dict.fromkeys(map(str, plan.numbers_at), pyarrow.float64())
    types |= dict.fromkeys(map(str, [*plan.texts_at, *empty_at]), pyarrow.dictionary("int32", "string"))
    return (
        csv.ReadOptions(
            column_names=list(map(str, range(width))), block_size=ARROW_BYTES, use_threads=threaded
        ),
        csv.ParseOptions(delimiter=parser.header.separator, newlines_in_values=quoted),
        csv.ConvertOptions(
            column_types=types,
            include_columns=list(map(str, [*plan.numbers_at, *plan.texts_at, *empty_at])),
            null_values=[],
            decimal_point="," if parser.header.decimal_comma else ".",
        ),
    )


def _coded(column: Any) -> Coded:
    # Arrow's to_numpy would import pandas.
    cells = Coded(np.from_dlpack(column.indices), column.dictionary.to_pylist())
    return cells.renamed(map(str.strip, cells.values))
