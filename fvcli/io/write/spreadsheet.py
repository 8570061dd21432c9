"""CSV and TSV in which users' text stays text."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable

from fvcli.io.text import is_number

SEPARATORS = {"csv": ",", "tsv": "\t"}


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
