"""CSV and TSV in which users' text stays text."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable
from typing import IO

SEPARATORS = {"csv": ",", "tsv": "\t"}
NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def is_number(text: str) -> bool:
    return bool(NUMBER.fullmatch(text))


def as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running the cell as a formula."""
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if risky and not is_number(cell) else cell


def joined(format: str, cells: Iterable[object]) -> str:
    """The cells as one line, quoted where they need it, with no line ending."""
    # Under its own line ending, the writer quotes cells that hold either half of it.
    line = io.StringIO()
    csv.writer(line, delimiter=SEPARATORS[format]).writerow(cells)
    return line.getvalue().removesuffix("\r\n")


def write_row(file: IO[bytes], format: str, cells: Iterable[object]) -> None:
    file.write(joined(format, cells).encode() + b"\n")
