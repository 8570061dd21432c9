"""The picture of a kernel: a heat map, with each label's rows and columns together."""

from __future__ import annotations

import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from fvcli.plots.style import COLOURS, shortened

Ends = dict[str, int]  # where each label's items end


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
