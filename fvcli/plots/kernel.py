"""The picture of a kernel: a heat map, with each label's rows and columns together."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.io.arrays import Stored
from fvcli.io.containers import read
from fvcli.io.read.arguments import split_path
from fvcli.io.read.labels import sort_labels
from fvcli.io.source import DAMAGED, reading
from fvcli.plots.request import Request
from fvcli.plots.style import COLOURS, shortened
from fvcli.progress import progress

Ends = dict[str, int]  # where each label's items end
MAX_PIXELS = 500  # on a side
PIECE_VALUES = 1 << 20


def kernel_figure(pixels: np.ndarray, shape: tuple[int, ...], row_ends: Ends, column_ends: Ends) -> Figure:
    """`pixels` is the kernel of that `shape`, or a smaller average of it."""
    figure = Figure((6.6, 5.6), layout="constrained")
    axes = figure.subplots()
    # The diagonal of a square kernel would take the whole colour scale.
    low, high = np.percentile(pixels, [1, 98.5] if pixels.size > 400 else [0, 100])
    rows, columns = shape
    heat = axes.imshow(
        pixels, vmin=low, vmax=high, extent=(0, columns, rows, 0), aspect="auto", interpolation="nearest"
    )
    figure.colorbar(heat, extend="both", label="kernel value")
    _name_labels(axes.yaxis, row_ends, rotation=0)
    _name_labels(axes.xaxis, column_ends, rotation=90 if len(column_ends) > 5 else 0)
    ordered = ", ordered by label" if row_ends or column_ends else ""
    axes.set(title=f"Kernel, {rows} x {columns}{ordered}")
    return figure


def _name_labels(axis: Axis, ends: Ends, rotation: float) -> None:
    """Put each label between the ticks that bound its items, if there is room."""
    if not 0 < len(ends) <= COLOURS:
        axis.set_label_text("item")
        return
    edges = np.array([0, *ends.values()])
    axis.set_ticks((edges[1:] + edges[:-1]) / 2, list(map(shortened, ends)), rotation=rotation)
    axis.set_ticks(edges, minor=True)
    axis.set_tick_params(which="major", length=0, pad=6)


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
        return cls(ranks * min(count, MAX_PIXELS) // count, dict(zip(number_of, ends, strict=False)))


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
