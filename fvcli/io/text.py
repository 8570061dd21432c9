"""Text files as people save them: lines, rows of cells under any common separator, and columns' names."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from fvcli.errors import FvError, listing
from fvcli.io import foreign
from fvcli.io.arrays import suffix
from fvcli.io.source import Source

SEPARATORS = "\t;|,"  # the comma is last, because it also stands inside numbers and names
SAMPLE_LINES = 200
BLOCK_BYTES = 1 << 20  # for each thread that parses it
MAX_THREADS = 4
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
PLACES = re.compile(r"(place:|name:)?(\d+)(?:-(\d+))?")  # a number, or a range that includes both ends


class Row(NamedTuple):
    line: int  # from 1
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def blocks(source: Source) -> Iterator[bytes]:
    """The file's bytes, some whole lines at a time. A block does not end between quotes."""
    size = BLOCK_BYTES * min(source.threads, MAX_THREADS)
    packed = suffix(source.name) == ".gz"
    size = size if packed else min(size, source.size)  # asking for more takes time, even if it is not there
    with source.open() as file:
        stream = gzip.GzipFile(fileobj=file) if packed else file
        block = stream.read(size).removeprefix(codecs.BOM_UTF8)
        foreign.refuse(block[: foreign.HEAD_BYTES], source.name)
        while block := block + stream.readline():
            if b"\0" in block:
                raise FvError("it is not UTF-8 text", "Save it as UTF-8.")
            rest = []
            for line in stream if b'"' in block and block.count(b'"') % 2 else ():
                rest.append(line)
                if line.count(b'"') % 2:
                    break
            yield block + b"".join(rest)
            block = stream.read(size)


def decoded(block: bytes) -> Iterator[str]:
    """Its lines, with any system's line ends."""
    return io.TextIOWrapper(io.BytesIO(block), encoding="utf-8")


def lines(source: Source) -> list[str]:
    return [line for block in blocks(source) for line in decoded(block)]


def entries(source: Source) -> list[str]:
    """The lines that hold something, without the space around them."""
    return [entry for line in lines(source) if (entry := line.strip())]


def separator(sample: list[str]) -> str:
    """The first separator that splits most of the lines, or else a space."""
    sample = [line for line in sample if line.strip()]
    sample = sample[len(sample) // 3 :]  # the later lines decide, since titles come first
    for candidate in SEPARATORS:
        holding = [line for line in sample if candidate in line]
        split = sum(len(row) > 1 for row in csv.reader(holding, delimiter=candidate, skipinitialspace=True))
        if 2 * split > len(sample):
            return candidate
    return " "


def rows(lines: Iterable[str], separator: str, lines_before: int = 0) -> Iterator[Row]:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return filled((lines_before + reader.line_num, list(map(str.strip, row))) for row in reader)


def filled(lines: Iterable[tuple[int, list[str]]]) -> Iterator[Row]:
    """From each line's number and cells, the rows that hold something, without empty cells at their ends."""
    for line, cells in lines:
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(line, cells)


def split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator))


def all_rows(source: Source) -> tuple[str, list[Row]]:
    """The separator and the rows of a file that is small enough to hold."""
    everything = list(map(composed, lines(source)))
    found = separator(everything[:SAMPLE_LINES])
    return found, list(rows(everything, found))


def column(wanted: str, header: list[str], width: int) -> int:
    """The place of the column that the user calls `wanted`: a name, or a number from 0."""
    found = columns([wanted], header, width)
    if len(found) > 1:
        raise FvError(f"{wanted} is several columns", "Name one.")
    return found[0]


def columns(wanted: Iterable[str], header: list[str], width: int) -> list[int]:
    """As `column`, for several, among which may be ranges such as 40-135."""
    exact: dict[str, list[int]] = {}
    for at, name in enumerate(header if wanted else ()):
        exact.setdefault(name, []).append(at)
    places: list[int] = []
    for name in wanted:
        numbers = PLACES.fullmatch(name)
        if numbers and not (numbers[3] and name in exact):
            places += _numbered(numbers, header, width)
            continue
        matches = exact.get(name) or [at for at, own in enumerate(header) if folded(own) == folded(name)]
        if len(matches) > 1:
            raise FvError(f"several columns are named {name!r}", "Rename them, or give a number from 0.")
        if not matches:
            raise _no_column(name, header, width)
        places += matches
    return places


def _numbered(wanted: re.Match[str], header: list[str], width: int) -> range:
    """Columns may have numbers for names, as in Row,Column,0,1,2. Then a number could mean two things."""
    ends = [wanted[2], wanted[3] or wanted[2]]
    readings = []
    if wanted[1] != "place:" and all(header.count(end) == 1 for end in ends):
        readings.append(range(header.index(ends[0]), header.index(ends[1]) + 1))
    row_names = bool(readings) and int(ends[0]) == 0 and not header[0]  # pandas' own, which nobody means
    if wanted[1] != "name:" and int(ends[1]) < width and not row_names:
        readings.append(range(int(ends[0]), int(ends[1]) + 1))
    if len(set(readings)) > 1:
        cause = f"{wanted[0]} could be what the header calls some columns, or their places from 0"
        raise FvError(cause, f"Write name:{wanted[0]} or place:{wanted[0]}.")
    if not readings or not readings[0]:
        raise _no_column(wanted[0], header, width)
    return readings[0]


def _no_column(wanted: str, header: list[str], width: int) -> FvError:
    known = listing(header, most=12) if header else f"numbered from 0 to {width - 1}"
    return FvError(f"it has no column {wanted!r}", f"Its columns are {known}.")


def has_column(wanted: str, header: Iterable[str]) -> bool:
    return folded(wanted) in map(folded, header)


def is_place(wanted: str, header: list[str]) -> bool:
    """Whether the user gave a number or a range, and not a name."""
    return bool(PLACES.fullmatch(wanted)) and wanted not in header


def not_values(title: str) -> str:
    """The remedy for a column of text among the values."""
    return (
        f"For labels, add --label-column {title}; for the items' names, --item-column {title}; "
        "or choose the numbers with --columns."
    )


def is_number(text: str) -> bool:
    return bool(NUMBER.fullmatch(text))


def of_value(value: object) -> str:
    """A stored number or other value, as a text table would hold it."""
    if isinstance(value, bytes):
        return value.decode()
    return "" if value is None else str(value).removesuffix(".0" if isinstance(value, float) else "")


def composed(name: str) -> str:
    """macOS stores accents as separate characters, and they look the same."""
    return unicodedata.normalize("NFC", name)


def printable(name: str) -> str:
    """A file's name need not be valid text, and a name in an output must."""
    return name.encode(errors="backslashreplace").decode()


@lru_cache(maxsize=1024)  # every file of a folder brings the same few
def folded(header: str) -> str:
    """A column's name as it is compared: Petal_Length is petal length."""
    return " ".join(composed(header).casefold().replace("_", " ").split())


def label(text: str) -> str:
    """A label as it is compared: 1.0 and 1 are the same class."""
    if re.fullmatch(r"-?[0-9]{1,15}\.[0-9]+([eE]\+[0-9]{1,2})?", text) and float(text).is_integer():
        return str(int(float(text)))
    return composed(text)
