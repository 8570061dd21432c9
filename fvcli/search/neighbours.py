"""Writing each row's nearest items, a piece at a time: as HDF5, as a table, or as pairs of names."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import groupby
from typing import IO

import numpy as np

from fvcli.errors import FvError, listing
from fvcli.io.source import Source
from fvcli.io.write.existing import PEEK_BYTES, Existing
from fvcli.io.write.joining import joined_pieces, joined_sheet
from fvcli.io.write.matrices import Admit, Sheet
from fvcli.io.write.publish import Output
from fvcli.io.write.records import hdf5_writer
from fvcli.io.write.spreadsheet import as_text, write_row

HEADER = ["name", "rank", "neighbour", "score"]
PAIRABLE = re.compile(r"[^#\s]\S*")  # readers split a line at spaces, and COLMAP takes # for a comment
# Scores and their indices into the column names, both (rows, top) and best first.
Nearest = Iterable[tuple[np.ndarray, np.ndarray]]


def write_neighbours(output: Output, sheet: Sheet, pieces: Nearest, most_pairs: int | None = None) -> None:
    """`most_pairs` is for a row. As pairs leave its own item out, the `pieces` may have one to spare."""
    if output.format == "pairs":
        _require_single_words([*sheet.names, *sheet.datasets["column_names"]])
    with output.publish() as file:
        if output.format == "h5":
            _write_hdf5(file, sheet, pieces)
        elif output.format == "pairs":
            _write_pairs(file, sheet, pieces, most_pairs)
        else:
            _write_table(file, output.format, sheet, pieces)


def _write_hdf5(file: IO[bytes], sheet: Sheet, pieces: Nearest) -> None:
    with hdf5_writer(file, sheet.attributes, sheet.datasets) as hdf5:
        hdf5.create_dataset("scores", sheet.shape, sheet.dtype, track_times=False)
        hdf5.create_dataset("indices", sheet.shape, np.int64, track_times=False)
        start = 0
        for scores, indices in pieces:
            rows = slice(start, start + len(scores))
            hdf5["scores"][rows] = scores
            hdf5["indices"][rows] = indices
            start = rows.stop


def _write_table(file: IO[bytes], format: str, sheet: Sheet, pieces: Nearest) -> None:
    columns = sheet.datasets["column_names"]
    rows = (row for piece in pieces for row in zip(*piece, strict=True))
    write_row(file, format, HEADER)
    for name, (scores, indices) in zip(sheet.names, rows, strict=True):
        for rank, (score, index) in enumerate(zip(scores, indices, strict=True), 1):
            write_row(file, format, [as_text(name), rank, as_text(columns[index]), str(score)])


def _require_single_words(names: list[str]) -> None:
    if unfit := [repr(name) for name in dict.fromkeys(names) if not PAIRABLE.fullmatch(name)]:
        cause = f"hloc and COLMAP cannot read a name that holds a space or starts with #: {listing(unfit, 3)}"
        raise FvError(cause, "Rename those items, or write csv.")


def _write_pairs(file: IO[bytes], sheet: Sheet, pieces: Nearest, most: int | None) -> None:
    columns = sheet.datasets["column_names"]
    rows = (row for _, indices in pieces for row in indices)
    for name, indices in zip(sheet.names, rows, strict=True):
        others = [columns[index] for index in indices.tolist() if columns[index] != name]
        file.write("".join(f"{name} {other}\n" for other in others[:most]).encode())


def is_earlier(found: Existing) -> bool:
    return found.header == HEADER or _is_pairs(found)


def _is_pairs(found: Existing) -> bool:
    """Whether it starts as a run of lines for each query, all as long, give or take the query's own item.

    A list of right answers has such lines too, but seldom such runs.
    """
    lines = [line.split(b" ") for line in found.head.split(b"\n")[:-1]]
    if not lines or any(len(words) != 2 or words[0] == words[1] for words in lines):
        return False
    runs = [len(list(run)) for _, run in groupby(query for query, _ in lines)]
    if len(runs) != len({query for query, _ in lines}):
        return False
    if len(found.head) == PEEK_BYTES:
        runs = runs[:-1] or runs  # the last one may be cut short
    if max(runs) == 1:  # as in any table of two columns, such as one of labels
        return found.expected is not None and found.expected[1] == 1
    return max(runs) - min(runs) <= 1


def merge(shards: list[Source], output: Output, admit: Admit) -> None:
    sheet = joined_sheet(shards, "scores")
    scores = joined_pieces(shards, "scores", sheet)
    indices = joined_pieces(shards, "indices", sheet)
    write_neighbours(output, sheet, zip(scores, indices, strict=True))
