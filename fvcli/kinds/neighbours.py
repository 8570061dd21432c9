"""Writing each row's nearest items, a band of rows at a time."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from fvcli.containers.source import Source
from fvcli.kinds.joining import joined_blocks, joined_sheet
from fvcli.output.matrices import Sheet
from fvcli.output.publish import Output
from fvcli.output.records import hdf5_writer
from fvcli.output.spreadsheet import as_text, write_row


def write_neighbours(output: Output, sheet: Sheet, bands: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
    """`bands` holds scores, and their indices into the column names."""
    with output.publish() as file:
        if output.format == "h5":
            with hdf5_writer(file, sheet.attributes, sheet.datasets) as hdf5:
                for name, dtype in (("scores", sheet.dtype), ("indices", np.int64)):
                    hdf5.create_dataset(name, sheet.shape, dtype, track_times=False)
                start = 0
                for scores, indices in bands:
                    rows, start = slice(start, start + len(scores)), start + len(scores)
                    hdf5["scores"][rows], hdf5["indices"][rows] = scores, indices
            return
        write_row(file, output.format, ["name", "rank", "neighbour", "score"])
        rows_of_bands = (row for band in bands for row in zip(*band, strict=True))
        for name, (scores, indices) in zip(sheet.names, rows_of_bands, strict=True):
            for rank, (score, index) in enumerate(zip(scores, indices, strict=True), 1):
                neighbour = sheet.datasets["column_names"][index]
                write_row(file, output.format, [as_text(name), rank, as_text(neighbour), str(score)])


def merge(shards: list[Source], output: Output, memory: int) -> None:
    sheet = joined_sheet(shards, "scores")
    scores = joined_blocks(shards, "scores", sheet)
    indices = joined_blocks(shards, "indices", sheet)
    write_neighbours(output, sheet, zip(scores, indices, strict=True))
