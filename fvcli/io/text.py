"""Text files as people save them: lines, rows of cells under any common separator, and columns' names."""

from __future__ import annotations

import csv
import gzip
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fvcli.errors import FvError, listing
from fvcli.io.arrays import suffix
from fvcli.io.source import Source

SEPARATORS = "\t;|,"  # the comma is last, because it also stands inside numbers and names
SAMPLE_LINES = 200
BATCH_CHARACTERS = 1 << 20


class Row(NamedTuple):
    line: int  # from 1
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def batches(source: Source) -> Iterator[list[str]]:
    """The file's lines, some at a time. A batch does not end between quotes."""
    with source.open() as file:
        unpacked = gzip.GzipFile(fileobj=file) if suffix(source.name) == ".gz" else file
        with io.TextIOWrapper(unpacked, encoding="utf-8-sig") as decoded:
            while batch := decoded.readlines(BATCH_CHARACTERS):
                whole = "".join(batch)
                if "\0" in whole:
                    raise FvError("it is not UTF-8 text", "Save it as UTF-8.")
                for line in decoded if '"' in whole and whole.count('"') % 2 else ():
                    batch.append(line)
                    if line.count('"') % 2:
                        break
                yield batch


def lines(source: Source) -> list[str]:
    return [line for batch in batches(source) for line in batch]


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
    """Each row that holds something, without empty cells at its end."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = list(map(str.strip, row))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(lines_before + reader.line_num, cells)


def all_rows(source: Source) -> tuple[str, list[Row]]:
    """The separator and the rows of a file that is small enough to hold."""
    everything = list(map(composed, lines(source)))
    found = separator(everything[:SAMPLE_LINES])
    return found, list(rows(everything, found))


def column(wanted: str, header: list[str], width: int) -> int:
    """The place of the column that the user calls `wanted`: a name, or else a number from 0."""
    for spelling in (str, folded):
        matches = [at for at, name in enumerate(header) if spelling(name) == spelling(wanted)]
        if len(matches) > 1:
            raise FvError(f"several columns are named {wanted!r}", "Rename them, or give a number from 0.")
        if matches:
            return matches[0]
    if wanted.isdecimal() and int(wanted) < width:
        return int(wanted)
    known = listing(header, most=12) if header else f"numbered from 0 to {width - 1}"
    raise FvError(f"it has no column {wanted!r}", f"Its columns are {known}.")


def columns(wanted: Iterable[str], header: list[str], width: int) -> list[int]:
    """As `column`, for several. 40-135 is a range that includes both ends, unless a column has that name."""
    places: list[int] = []
    for name in wanted:
        ends = re.fullmatch(r"(\d+)-(\d+)", name)
        if ends and name not in header and int(ends[1]) <= int(ends[2]):
            places += range(column(ends[1], header, width), column(ends[2], header, width) + 1)
        else:
            places.append(column(name, header, width))
    return places


def composed(name: str) -> str:
    """macOS stores accents as separate characters, and they look the same."""
    return unicodedata.normalize("NFC", name)


def printable(name: str) -> str:
    """A file's name need not be valid text, and a name in an output must."""
    return name.encode(errors="backslashreplace").decode()


def folded(header: str) -> str:
    """A column's name as it is compared: Petal_Length is petal length."""
    return " ".join(composed(header).casefold().replace("_", " ").split())


def label(text: str) -> str:
    """A label as it is compared: 1.0 and 1 are the same class."""
    if re.fullmatch(r"-?[0-9]{1,15}\.[0-9]+([eE]\+[0-9]{1,2})?", text) and float(text).is_integer():
        return str(int(float(text)))
    return composed(text)
