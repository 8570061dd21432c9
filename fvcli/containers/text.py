"""Text files as people save them: lines, and rows of cells under any common separator."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from fvcli.containers.source import Source
from fvcli.errors import FvError, listing

SEPARATORS = "\t;|,"  # the comma is last, because it also stands inside numbers and names
SAMPLE_LINES = 200


class Row(NamedTuple):
    line: int  # from 1
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def folded(header: str) -> str:
    """A column's name as it is compared: Petal_Length is petal length."""
    return " ".join(composed(header).casefold().replace("_", " ").split())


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
    raise FvError(
        f"it has no column {wanted!r}", f"Its columns are {listing(header or range(width), most=12)}."
    )


def _lines(source: Source) -> Iterator[str]:
    with io.TextIOWrapper(source.open(), encoding="utf-8-sig", newline="") as file:
        for line in file:
            if "\0" in line:
                raise FvError("it is not UTF-8 text", "Save it as UTF-8.")
            yield line


def entries(source: Source) -> list[str]:
    """The lines that hold something, without the space around them."""
    return [entry for line in _lines(source) if (entry := line.strip())]


def separator(source: Source) -> str:
    """The first separator that splits most lines, or else a space."""
    sample = list(islice((line for line in _lines(source) if line.strip()), SAMPLE_LINES))
    for candidate in SEPARATORS:
        widths = [len(row) for row in csv.reader(sample, delimiter=candidate, skipinitialspace=True)]
        widths = widths[len(widths) // 3 :]  # the later lines decide, since titles come first
        if 2 * sum(width > 1 for width in widths) > len(widths):
            return candidate
    return " "


def rows(source: Source, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds something, with its line number and without empty cells at its end."""
    return _split(_lines(source), separator)


def _split(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells


def label(text: str) -> str:
    """A label as it is compared: 1.0 and 1 are the same class."""
    if re.fullmatch(r"-?[0-9]{1,15}\.[0-9]+([eE]\+[0-9]{1,2})?", text) and float(text).is_integer():
        return str(int(float(text)))
    return composed(text)


def composed(name: str) -> str:
    """macOS stores accents as separate characters, and they look the same."""
    return unicodedata.normalize("NFC", name)


def require_distinct(labels: Iterable[str]) -> None:
    """Cat and cat are more likely a slip than two classes. Single letters may well be classes."""
    seen: dict[str, str] = {}
    for name in labels:
        first = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name and max(len(first), len(name)) > 1:
            cause = f"the labels {first!r} and {name!r} differ only in case, width or a full stop"
            raise FvError(cause, "Spell them alike, or add --exact-labels if they are two classes.")
