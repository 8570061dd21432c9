"""Spreadsheets, for labels and lists of items."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fvcli.io import foreign, text
from fvcli.io.arrays import suffix
from fvcli.io.formats.npy import ZIP_MAGIC
from fvcli.io.source import Source, corrupt

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MARKS = (b"[Content_Types].xml", b"docProps/", b"xl/", b"opendocument.spreadsheet")
OLD_MAGIC = b"\xd0\xcf\x11\xe0"


def recognises(head: bytes, source: Source) -> bool:
    """Instruments write text under the name .xls, so a suffix alone does not tell."""
    if not head.startswith((ZIP_MAGIC, OLD_MAGIC)):
        return False
    return suffix(source.name) in SUFFIXES or any(mark in head for mark in MARKS)


def sheets(source: Source) -> dict[str, list[text.Row]]:
    """The rows of each sheet that has any. A formula counts as the value that was saved with it."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with source.open() as file:
            merges = b"opendocument" not in file.read(foreign.HEAD_BYTES)  # not known for .ods
            file.seek(0)
            book = CalamineWorkbook.from_filelike(file)
        found = {name: as_rows(_values(book, name, merges)) for name in book.sheet_names}
    except CalamineError as error:
        raise corrupt(error) from error
    return {name: rows for name, rows in found.items() if rows}


def _values(book: Any, name: str, merges: bool) -> list[list[Any]]:
    """A cell that is merged down several lines, such as a patient beside their slides, stands on each."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=merges)
    lines = sheet.to_python(skip_empty_area=False)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges if merges else ():
        for line in lines[top + 1 : bottom + 1]:
            line[column : column + 1] = lines[top][column : column + 1]
    return lines


def as_rows(lines: Iterable[Iterable[Any]]) -> list[text.Row]:
    """Values of any type, as the same table would be read from text."""
    cells = ([text.composed(text.of_value(value)).strip() for value in line] for line in lines)
    return list(text.filled(enumerate(cells, start=1)))
