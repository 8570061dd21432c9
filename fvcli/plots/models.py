"""The pictures of models: a mixture from fit-gmm, and an estimate from mle."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fvcli.core.model import Model
from fvcli.plots.densities import draw_densities
from fvcli.plots.ellipses import draw_ellipses
from fvcli.plots.sample import Sample, component_legend
from fvcli.plots.style import COLOURS, add_legend, colours

MOST_COLUMNS = 5  # that get a panel each
PANEL_WIDTH = 3.8  # inches
LEGEND_WIDTH = 1.6
LEAST_RISE = 0.001  # nats


def mixture_figure(model: Model, sample: Sample | None) -> Figure:
    """The fit's progress if the model records it, the weights, and the components over the data."""
    count = 3 if model.history else 2
    figure = Figure((PANEL_WIDTH * count + LEGEND_WIDTH, 4.4), layout="constrained")
    panels = figure.subplots(1, count)
    if model.history:
        _draw_history(panels[0], model.history)
    _draw_weights(panels[-2], model.mixture.weights)
    if model.mixture.dims == 1:
        others = draw_densities(panels[-1], model, 0, sample)
        add_legend(figure, component_legend(model), others)
    else:
        draw_ellipses(panels[-1], model, sample)
        add_legend(figure, component_legend(model))
    return figure


def estimate_figure(model: Model, sample: Sample | None) -> Figure:
    """A panel for each of the first columns, and one that shows how two directions vary together."""
    mixture = model.mixture
    columns = min(mixture.dims, MOST_COLUMNS)
    with_ellipses = mixture.dims > 1 and not mixture.discrete
    count = columns + with_ellipses
    across = count if count <= 3 else (count + 1) // 2
    down = -(-count // across)
    figure = Figure((PANEL_WIDTH * max(across, 1.5) + LEGEND_WIDTH, 3.6 * down), layout="constrained")
    for column in range(columns):
        others = draw_densities(figure.add_subplot(down, across, column + 1), model, column, sample)
    if with_ellipses:
        draw_ellipses(figure.add_subplot(down, across, count), model, sample)
    add_legend(figure, component_legend(model), others)
    more = f", first {columns} of {mixture.dims} columns" if columns < mixture.dims else ""
    figure.suptitle(f"Estimated {'probability' if mixture.discrete else 'density'}{more}")
    return figure


def _draw_history(axes: Axes, history: tuple[float, ...]) -> None:
    axes.plot(history, marker=".", color="0.25", label="mean of the training rows")
    if np.ptp(history) < LEAST_RISE:  # or rounding errors would fill the panel
        axes.set_ylim(history[-1] - LEAST_RISE, history[-1] + LEAST_RISE)
    axes.legend(loc="lower right")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(title="Log-likelihood", xlabel="iteration", ylabel="nats")


def _draw_weights(axes: Axes, weights: np.ndarray) -> None:
    heaviest_first = np.argsort(-weights, kind="stable")
    ranks = np.arange(len(weights))
    if len(weights) <= COLOURS:
        axes.bar(ranks, weights[heaviest_first], color=colours(heaviest_first))
        axes.set_xticks(ranks, map(str, heaviest_first), fontsize="small")
        axes.set(xlabel="component")
    else:
        axes.bar(ranks, weights[heaviest_first], width=1, color="0.5")
        axes.set(xlabel="components, heaviest first")
    axes.set(title="Weights")
