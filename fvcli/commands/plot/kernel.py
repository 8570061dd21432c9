"""A kernel, ordered by label, and averaged in squares when it has more rows than the picture has pixels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from fvcli.commands.plot.request import Request
from fvcli.containers.arrays import Stored
from fvcli.containers.formats import read
from fvcli.containers.source import DAMAGED, reading
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.inputs.arguments import split_path
from fvcli.inputs.labels import sort_labels
from fvcli.plots.kernel import Ends, kernel_figure
from fvcli.progress import progress

MOST_PIXELS = 500  # on a side
PIECE_VALUES = 1 << 20


class Side(NamedTuple):
    """The rows or the columns."""

    pixels: np.ndarray  # (items,) where each one is drawn
    ends: Ends

    @classmethod
    def of(cls, labels: list[str] | None, count: int) -> Side:
        if labels and len(labels) != count:
            raise FvError("its labels do not fit its `kernel`", DAMAGED)
        number_of = {label: number for number, label in enumerate(sort_labels(labels or []))}
        numbers = np.array([number_of[label] for label in labels] if labels else [0] * count)
        ranks = np.argsort(np.argsort(numbers, kind="stable"))
        ends = np.cumsum(np.bincount(numbers)).tolist()
        return cls(ranks * min(count, MOST_PIXELS) // count, dict(zip(number_of, ends, strict=False)))


def draw_kernel(job: Job, request: Request) -> Figure:
    container = job.files.open_whole(split_path(request.file)[0])
    with reading(container.source.name):
        matrix = container.array("kernel")
        if matrix is None or len(matrix.shape) != 2 or not matrix.size:
            raise FvError("it has no `kernel`", DAMAGED)
        rows = Side.of(container.texts("row_labels"), matrix.shape[0])
        columns = Side.of(container.texts("column_labels"), matrix.shape[1])
        pixels = _averaged(matrix, rows.pixels, columns.pixels)
    return kernel_figure(pixels, matrix.shape, rows.ends, columns.ends)


def _averaged(matrix: Stored, row_pixels: np.ndarray, column_pixels: np.ndarray) -> np.ndarray:
    """The mean of the entries that fall on each pixel."""
    heights = np.bincount(row_pixels)
    widths = np.bincount(column_pixels)
    by_pixel = np.argsort(column_pixels, kind="stable")
    sums = np.zeros((len(heights), len(widths)))
    count = matrix.shape[0]
    step = max(PIECE_VALUES // matrix.shape[1], 1)
    with progress("plot", count) as advance:
        for start in range(0, count, step):
            rows = slice(start, min(start + step, count))
            piece = read(matrix, (rows, matrix.whole[1]))[:, by_pixel]
            np.add.at(sums, row_pixels[rows], np.add.reduceat(piece, np.cumsum(widths) - widths, axis=1))
            advance(len(piece))
    return sums / np.outer(heights, widths)
