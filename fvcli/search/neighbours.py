"""Writing each row's nearest items, a piece at a time: as HDF5, as a table, or as pairs of names."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fvcli.errors import FvError, listing
from fvcli.io.source import Source
from fvcli.io.write.joining import join
from fvcli.io.write.matrices import Admit, Sheet
from fvcli.io.write.publish import Output
from fvcli.io.write.result import Layout, Piece, Result, write_result
from fvcli.io.write.tables import Column, table_lines, text_cells, write_table

log = logging.getLogger("fvcli")
HEADER = ["name", "rank", "neighbour", "score"]
PAIRABLE = re.compile(r"[^#\s]\S*")  # readers split a line at spaces, and COLMAP takes # for a comment
NOBODY = -1  # the index of a place that no item takes
MATRICES = ("scores", "indices", "spare_scores", "spare_indices")
# Scores and their indices into the column names, both (rows, width) and best first.
Nearest = Iterable[tuple[np.ndarray, np.ndarray]]


def write_neighbours(output: Output, sheet: Sheet, pieces: Nearest, top: int) -> None:
    """The `pieces` may be wider than `top`. Those to spare stand in where a row's own item is left out."""
    top = min(top, sheet.width)
    if output.format == "h5":
        _write_hdf5(output, sheet, pieces, top)
    elif output.format == "pairs":
        _write_pairs(output, sheet, pieces, top)
    else:
        _write_table(output, sheet, pieces, top)


def _write_hdf5(output: Output, sheet: Sheet, pieces: Nearest, top: int) -> None:
    widths = {"": top, "spare_": sheet.width - top} if sheet.width > top else {"": top}
    layouts = {
        prefix + key: Layout((len(sheet.names), width), dtype)
        for prefix, width in widths.items()
        for key, dtype in (("scores", sheet.dtype), ("indices", np.dtype(np.int64)))
    }

    def cut(scores: np.ndarray, indices: np.ndarray) -> Piece:
        parts = scores[:, :top], indices[:, :top], scores[:, top:], indices[:, top:]
        return dict(zip(layouts, parts, strict=False))

    write_result(output, Result(sheet.attributes, sheet.datasets, layouts), (cut(*piece) for piece in pieces))


class _Lines(NamedTuple):
    """An entry for each pair of a row and a neighbour."""

    rows: np.ndarray
    ranks: np.ndarray
    neighbours: np.ndarray
    scores: np.ndarray


def _lines(pieces: Nearest, top: int, selves: np.ndarray | None = None) -> Iterator[_Lines]:
    """Each row's first `top` neighbours, less the one that `selves` names."""
    start = 0
    for scores, indices in pieces:
        wanted = indices != NOBODY
        if selves is not None:
            wanted &= indices != selves[start : start + len(indices), None]
        ranks = wanted.cumsum(axis=1)
        wanted &= ranks <= top
        yield _Lines(start + wanted.nonzero()[0], ranks[wanted], indices[wanted], scores[wanted])
        start += len(indices)


def _write_table(output: Output, sheet: Sheet, pieces: Nearest, top: int) -> None:
    names = text_cells(output.format, sheet.names)
    others = text_cells(output.format, sheet.datasets["column_names"])

    def columns(lines: _Lines) -> list[Column]:
        return [names[lines.rows], lines.ranks, others[lines.neighbours], lines.scores]

    write_table(output, HEADER, map(columns, _lines(pieces, top)))


def _write_pairs(output: Output, sheet: Sheet, pieces: Nearest, top: int) -> None:
    columns = sheet.datasets["column_names"]
    _require_single_words([*sheet.names, *columns])
    selves = sheet.datasets.get("row_selves")
    if selves is None:  # shards of 0.2 know an item only by its name
        places = {name: place for place, name in enumerate(columns)}
        selves = np.array([places.get(name, NOBODY) for name in sheet.names], np.int64)
    if top == sheet.width < len(columns) and (selves != NOBODY).any():
        log.warning("the shards hold no neighbour to spare, so a row that found itself has one pair fewer")
    names, others = (np.array([name.encode() for name in side], object) for side in (sheet.names, columns))
    with output.publish() as draft:
        draft.append_all(
            text
            for lines in _lines(pieces, top, selves)
            for text in table_lines(b" ", [names[lines.rows], others[lines.neighbours]])
        )


def _require_single_words(names: list[str]) -> None:
    if unfit := [repr(name) for name in dict.fromkeys(names) if not PAIRABLE.fullmatch(name)]:
        cause = f"hloc and COLMAP cannot read a name that holds a space or starts with #: {listing(unfit, 3)}"
        raise FvError(cause, "Rename those items, or write csv.")


def merge(shards: list[Source], output: Output, admit: Admit) -> None:
    result, pieces = join(shards, MATRICES)
    best = Sheet.of(result, "scores")
    spare = Sheet.of(result, "spare_scores").width if "spare_scores" in result.streamed else 0
    sheet = Sheet(best.attributes, best.width + spare, best.dtype, best.datasets)

    def side_by_side(piece: Piece, key: str) -> np.ndarray:
        return np.hstack([piece[key], piece[f"spare_{key}"]]) if spare else piece[key]

    nearest = ((side_by_side(piece, "scores"), side_by_side(piece, "indices")) for piece in pieces)
    write_neighbours(output, sheet, nearest, best.width)
