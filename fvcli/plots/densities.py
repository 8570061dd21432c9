"""A panel of one column: each component's share of its density, and their sum, over the data's histogram."""

from __future__ import annotations

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from scipy import stats

from fvcli.mixture.model import Model
from fvcli.plots.sample import Sample, column_names
from fvcli.plots.style import Legend, colour

REACH = 4  # deviations on each side of a mean
CURVE_POINTS = 400
MAX_COUNTS = 200  # that get a point of their own
HISTOGRAM_GREY = "0.82"


def draw_densities(axes: Axes, model: Model, column: int, sample: Sample | None) -> Legend:
    """Returns the legend of what it draws besides the components."""
    mixture = model.mixture
    means = mixture.means[:, column, None]  # (K, 1)
    deviations = np.sqrt([[mixture.covariance(k)[column, column]] for k in range(mixture.components)])
    values = sample.values[:, column] if sample else np.empty(0)
    low = values.min(initial=(means - REACH * deviations).min())
    high = values.max(initial=(means + REACH * deviations).max())

    if mixture.discrete:
        step = np.ceil((high - low + 1) / MAX_COUNTS)
        grid = np.arange(max(np.floor(low), 0), high + step + 1, step)
        curves = stats.poisson.pmf(grid, means)
        edges = np.append(grid, grid[-1] + step) - 0.5
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        # A narrow component could fall between evenly spaced points, so each brings some of its own.
        own = means + deviations * np.linspace(-REACH, REACH, 33)
        grid = np.union1d(np.linspace(low, high, CURVE_POINTS), own)
        curves = stats.norm.pdf(grid, means, deviations)
        edges = np.linspace(low, high, 51 if len(values) > 1000 else 21)
    curves *= mixture.weights[:, None]  # (K, points)

    legend: dict[str, Artist] = {}
    for k, curve in enumerate(curves):
        axes.plot(grid, curve, color=colour(k), marker="o" if mixture.discrete else "")
    if mixture.components > 1:
        (legend["their sum"],) = axes.plot(grid, curves.sum(axis=0), "--", color="black", linewidth=0.8)
    if sample:
        axes.hist(values, edges.tolist(), weights=sample.weights, density=True, color=HISTOGRAM_GREY)
        legend["data"] = Patch(color=HISTOGRAM_GREY)
    axes.set(xlabel=column_names(model)[column], ylabel="probability" if mixture.discrete else "density")
    return legend
