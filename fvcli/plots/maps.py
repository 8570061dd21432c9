"""The map of one item: its rows' components, and one more column, at their positions."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import CenteredNorm, Normalize
from matplotlib.figure import Figure

from fvcli.plots.squares import Squares
from fvcli.plots.style import COLOURS, Legend, add_legend, colours, shortened, swatches

PANEL_SIDE = 4.2  # inches
FULL_COLOUR = 99  # the percentile of the contributions' sizes, so that a few extremes leave the rest visible


class Map(NamedTuple):
    name: str
    points: np.ndarray  # (N, 2) x and y
    components: np.ndarray  # (N,)
    values: np.ndarray | None  # (N,)
    value_name: str = "contribution"  # their column in the table
    frame: np.ndarray | None = None  # (2, 2): the corner and the size of its image or grid
    prediction: tuple[str, float] | None = None  # the class of the contributions, and its probability


class Backdrop(NamedTuple):
    pixels: np.ndarray  # (height, width, 3)
    frame: np.ndarray  # (2, 2): the corner and the size of what it covers, in the positions' units


def map_figure(shown: Map, backdrop: Backdrop | None) -> Figure:
    """Side by side: the image if there is one, the values if there are any, and the components."""
    squares = Squares.around(shown.points)
    frame = backdrop.frame if backdrop else squares.frame if shown.frame is None else shown.frame
    # A network's grid is often square where its image is not, and the image keeps its shape.
    height, width = backdrop.pixels.shape[:2] if backdrop else frame[1, ::-1]
    shape = float(np.clip(height / width, 0.2, 5))
    count = 1 + bool(backdrop) + (shown.values is not None)
    inches = PANEL_SIDE * np.array([count, shape]) / max(shape, 1) + (3, 1.2)
    figure = Figure(tuple(inches), layout="compressed")
    panels = figure.subplots(1, count, sharex=True, sharey=True, squeeze=False)[0]

    if backdrop:
        panels[0].imshow(backdrop.pixels, extent=_extent(frame))
        panels[0].set(title="Image")
        # In grey, so that no colour of the image is taken for one of the map.
        for axes in panels[1:]:
            axes.imshow(backdrop.pixels.mean(axis=2), extent=_extent(frame), cmap="gray", vmin=0, vmax=255)
    if shown.values is not None and shown.value_name != "contribution":
        _draw_lowest(panels[-2], squares, shown.values, shown.value_name, bool(backdrop))
    elif shown.values is not None:
        _draw_contributions(panels[-2], squares, shown.values, shown.prediction, bool(backdrop))
    add_legend(figure, _draw_components(panels[-1], squares, shown.components, bool(backdrop)))

    left, right, bottom, top = _extent(frame)
    for axes in panels:
        axes.set(xlim=(left, right), ylim=(bottom, top), xlabel="x", aspect="auto", box_aspect=shape)
    panels[0].set(ylabel="y")
    figure.suptitle(shortened(shown.name))
    return figure


def _draw_components(axes: Axes, squares: Squares, components: np.ndarray, over_image: bool) -> Legend:
    # A small mixture's components keep their colours from map to map. Those of a large one are numbered
    # afresh, so that no two share a colour while there are enough.
    present, ranks = np.unique(components, return_inverse=True)
    small = present[-1] < COLOURS
    paint = colours(squares.commonest(components if small else ranks))
    paint[..., 3] = squares.filled * (0.6 if over_image else 1)
    axes.imshow(paint, extent=_extent(squares.frame), interpolation="nearest")
    axes.set(title="Components")
    names = {k if small else rank: f"component {k}" for rank, k in enumerate(present.tolist())}
    return swatches(names, "components")


def _draw_contributions(
    axes: Axes,
    squares: Squares,
    contributions: np.ndarray,
    prediction: tuple[str, float] | None,
    over_image: bool,
) -> None:
    means = squares.mean(contributions)
    sizes = np.abs(means[squares.filled])
    full = np.percentile(sizes, FULL_COLOUR) or sizes.max() or 1
    # The middle of this scale is grey, which tells a row that did nothing from a place with no row.
    scale = ScalarMappable(CenteredNorm(halfrange=full), colormaps["coolwarm"])
    paint = scale.to_rgba(means)
    opacity = 0.35 + 0.55 * np.minimum(np.abs(means) / full, 1) if over_image else 1
    paint[..., 3] = squares.filled * opacity
    axes.imshow(paint, extent=_extent(squares.frame), interpolation="nearest")
    axes.figure.colorbar(scale, ax=axes, extend="both", label="a row's contribution")
    whose = f" to {shortened(prediction[0])},\nwhose probability is {prediction[1]:.2f}" if prediction else ""
    axes.set(title=f"Contributions{whose}")


def _draw_lowest(axes: Axes, squares: Squares, values: np.ndarray, name: str, over_image: bool) -> None:
    """For a likelihood or a posterior, of which the lowest are the news: they get the strongest colour."""
    means = squares.mean(values)
    shown = means[squares.filled]
    # The best rows can lie far above the rest, as flat patches do, and would take up the whole scale.
    scale = ScalarMappable(Normalize(shown.min(), np.percentile(shown, 75)), colormaps["YlOrRd_r"])
    paint = scale.to_rgba(means)
    paint[..., 3] = squares.filled * (0.7 if over_image else 1)
    axes.imshow(paint, extent=_extent(squares.frame), interpolation="nearest")
    words = name.replace("_", "-")
    axes.figure.colorbar(scale, ax=axes, extend="max", label=f"a row's {words}")
    axes.set(title=words.capitalize())


def _extent(frame: np.ndarray) -> tuple[float, float, float, float]:
    """Left, right, bottom and top. As in an image, y runs down."""
    (left, top), (width, height) = frame
    return left, left + width, top + height, top
