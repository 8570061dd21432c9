"""Writing a matrix as text: CSV, TSV and LIBSVM's format."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from itertools import chain
from typing import IO

import numpy as np

from fvcli.digest import digest
from fvcli.errors import FvError, listing
from fvcli.io.write.sheet import Pieces, Sheet
from fvcli.io.write.spreadsheet import SEPARATORS, as_text, is_number, joined

log = logging.getLogger("fvcli")
AT_ONCE = 1 << 16  # values: as Python strings they take 20 times their size, and a row may have millions
MOST_CLASS_NUMBER = 2**31 - 1


def write_table(format: str, file: IO[bytes], sheet: Sheet, pieces: Pieces) -> None:
    """A header, and then each item's name, its label and group if known, and its values."""
    separator = SEPARATORS[format]
    known = {"name": sheet.names, "label": sheet.labels, "group": sheet.groups}
    texts = {title: column for title, column in known.items() if column}
    columns = sheet.datasets.get("column_names")
    file.write(joined(format, texts).encode())
    for start in range(0, sheet.width, AT_ONCE):
        places = range(start, min(start + AT_ONCE, sheet.width))
        titles = [as_text(columns[i]) if columns else f"v{i}" for i in places]
        file.write((separator + joined(format, titles)).encode())
    file.write(b"\n")
    for i, row in enumerate(chain.from_iterable(pieces)):
        file.write(joined(format, [as_text(column[i]) for column in texts.values()]).encode())
        for _, numbers in _as_numbers(row):
            file.write((separator + separator.join(numbers)).encode())
        file.write(b"\n")


def class_numbers(labels: list[str]) -> dict[str, str]:
    """Each label's number for LIBSVM, which casts it to a 32-bit integer.

    A label that survives the cast stays. Any other gets a number made from its own letters, so that
    separate runs agree even when they hold different classes.
    """
    numbers = {
        label: label if _survives_cast(label) else str(int(digest(label), 16) % 10**9)
        for label in sorted(set(labels))
    }
    owners: dict[float, str] = {}
    for label, number in numbers.items():
        other = owners.setdefault(float(number), label)
        if other != label:
            raise FvError(
                f"the labels {listing([other, label])} are the same number to LIBSVM", "Rename one."
            )
    return numbers


def write_libsvm(file: IO[bytes], sheet: Sheet, pieces: Pieces) -> None:
    labels = sheet.labels or ["0"] * len(sheet.names)
    classes = class_numbers(labels)
    if any(label != number for label, number in classes.items()):
        log.warning(
            "LIBSVM labels: %s", ", ".join(f"{label} = {number}" for label, number in classes.items())
        )
    for serial, (label, row) in enumerate(zip(labels, chain.from_iterable(pieces), strict=True), 1):
        file.write(classes[label].encode())
        if sheet.kind == "kernel":
            file.write(f" 0:{serial}".encode())
        # A precomputed kernel's values are found by position, so zeros are written too.
        for start, numbers in _as_numbers(row):
            file.write("".join(f" {i}:{number}" for i, number in enumerate(numbers, start + 1)).encode())
        file.write(b"\n")


def _survives_cast(label: str) -> bool:
    return is_number(label) and float(label).is_integer() and abs(float(label)) <= MOST_CLASS_NUMBER


def _as_numbers(row: np.ndarray) -> Iterator[tuple[int, Iterator[str]]]:
    """Runs of the row, each with its start, as text that reads back to the same values."""
    digits = "{!r}" if row.dtype == np.float64 else "{:.9g}"
    for start in range(0, len(row), AT_ONCE):
        values = row[start : start + AT_ONCE]
        if row.dtype == np.float64:  # LIBSVM rejects subnormal numbers
            values = np.where(np.abs(values) < np.finfo(np.float64).tiny, 0, values)
        yield start, map(digits.format, values.tolist())
