"""Writing each row's nearest items, a piece at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import IO

import numpy as np

from fvcli.containers.source import Source
from fvcli.kinds.joining import joined_pieces, joined_sheet
from fvcli.output.existing import Existing
from fvcli.output.matrices import Admit, Sheet
from fvcli.output.publish import Output
from fvcli.output.records import hdf5_writer
from fvcli.output.spreadsheet import as_text, write_row

HEADER = ["name", "rank", "neighbour", "score"]
# Scores and their indices into the column names, both (rows, top) and best first.
Nearest = Iterable[tuple[np.ndarray, np.ndarray]]


def write_neighbours(output: Output, sheet: Sheet, pieces: Nearest) -> None:
    with output.publish() as file:
        if output.format == "h5":
            _write_hdf5(file, sheet, pieces)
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


def is_earlier(found: Existing) -> bool:
    return found.header == HEADER


def merge(shards: list[Source], output: Output, admit: Admit) -> None:
    sheet = joined_sheet(shards, "scores")
    scores = joined_pieces(shards, "scores", sheet)
    indices = joined_pieces(shards, "indices", sheet)
    write_neighbours(output, sheet, zip(scores, indices, strict=True))
