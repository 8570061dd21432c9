"""Writing a matrix as text: CSV, TSV and LIBSVM's format."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice

import numpy as np

from fvcli.digest import digest
from fvcli.errors import FvError, listing
from fvcli.io.item_table import COLUMNS
from fvcli.io.text import is_number
from fvcli.io.write.draft import Draft
from fvcli.io.write.sheet import GIVEN_COLUMNS, Pieces, Sheet
from fvcli.io.write.spreadsheet import SEPARATORS
from fvcli.io.write.tables import VALUES_AT_ONCE, number_cells, table_lines, text_cells

log = logging.getLogger("fvcli")
MAX_CLASS_NUMBER = 2**31 - 1


def write_csv(format: str, draft: Draft, sheet: Sheet, pieces: Pieces) -> None:
    """A header, and then each item's name, its label and other texts if known, and its values."""
    separator = SEPARATORS[format].encode()
    known = {
        COLUMNS[key].singular: cells for key, cells in sheet.table.columns.items() if key in GIVEN_COLUMNS
    }
    titles = iter(sheet.datasets.get("column_names") or map("v{}".format, range(sheet.width)))
    stream = draft.stream()
    stream.append(separator.join(text_cells(format, known)))
    while few := list(islice(titles, VALUES_AT_ONCE)):
        stream.append(separator + separator.join(text_cells(format, few)))
    stream.append(b"\n")
    texts = [text_cells(format, cells) for cells in known.values()]
    start = 0
    for piece in pieces:
        own = [cells[start : start + len(piece)] for cells in texts]
        start += len(piece)
        if sheet.width <= VALUES_AT_ONCE:
            for text in table_lines(separator, [*own, piece]):
                stream.append(text)
            continue
        for *cells, row in zip(*own, piece, strict=True):  # a row may have millions of values
            stream.append(separator.join(cells))
            for run in _runs(row):
                stream.append(separator + number_cells(run[None], separator)[0])
            stream.append(b"\n")


def class_numbers(labels: list[str]) -> dict[str, str]:
    """Each label's number for LIBSVM, which casts it to a 32-bit integer.

    A label that survives the cast stays. Any other gets a number made from its own letters, so that
    separate runs agree even when they hold different classes.
    """
    if missing := labels.count(""):
        cause = f"{missing} items have no label, and LIBSVM's format has no way to say so"
        raise FvError(cause, "Leave them out with --select, or write another format.")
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


def write_libsvm(draft: Draft, sheet: Sheet, pieces: Pieces) -> None:
    labels = sheet.table.labels or ["0"] * len(sheet.names)
    classes = class_numbers(labels)
    if any(label != number for label, number in classes.items()):
        log.warning(
            "LIBSVM labels: %s", ", ".join(f"{label} = {number}" for label, number in classes.items())
        )
    stream = draft.stream()
    for serial, (label, row) in enumerate(zip(labels, chain.from_iterable(pieces), strict=True), 1):
        stream.append(classes[label].encode() + (b" 0:%d" % serial if sheet.kind == "kernel" else b""))
        if row.dtype == np.float64:  # LIBSVM rejects subnormal numbers
            row = np.where(np.abs(row) < np.finfo(np.float64).tiny, 0, row)
        # A precomputed kernel's values are found by position, so zeros are written too.
        for number, run in enumerate(_runs(row)):
            stream.append(_indexed(number * VALUES_AT_ONCE + 1, len(run)) % tuple(number_cells(run, b" ")))
        stream.append(b"\n")


@lru_cache(maxsize=16)
def _indexed(first: int, count: int) -> bytes:
    """A template for that many values."""
    return b"".join(b" %d:%%b" % index for index in range(first, first + count))


def _survives_cast(label: str) -> bool:
    return is_number(label) and float(label).is_integer() and abs(float(label)) <= MAX_CLASS_NUMBER


def _runs(row: np.ndarray) -> Iterator[np.ndarray]:
    return (row[start : start + VALUES_AT_ONCE] for start in range(0, len(row), VALUES_AT_ONCE))
