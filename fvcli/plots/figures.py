"""The pictures themselves."""

from __future__ import annotations

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator
from scipy import stats

from fvcli.core.model import Model
from fvcli.core.moments import Rows
from fvcli.inputs.labels import sort_labels

MOST_NAMED, MOST_COLUMNS = 20, 6  # labels in a legend or on an axis; histograms in a picture
# Users' labels are text, even with dollar signs in them.
STYLE = matplotlib.rc_context(
    {
        "text.parse_math": False,
        "axes.formatter.useoffset": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
)


def _colour(i: int) -> tuple[float, ...]:
    return matplotlib.colormaps["tab20"]((2 * i + i // 10) % 20)


@STYLE
def mixture(model: Model, sample: Rows | None) -> Figure:
    figure, gmm = Figure((12, 3.8), layout="constrained"), model.mixture
    history, weights, ellipses = figure.subplots(1, 3)
    history.plot(model.history, marker=".")
    history.set(title="Log-likelihood of a row", xlabel="iteration", ylabel="nats")
    weights.bar(
        np.arange(gmm.components), np.sort(gmm.weights)[::-1], width=1 if gmm.components > 32 else 0.8
    )
    weights.set(title=f"Weights of {gmm.components} components", xlabel="rank")
    for axes in (history, weights):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if gmm.dims == 1:
        _densities(ellipses, model, 0, sample)
    else:
        _ellipses(ellipses, model, sample)
    return figure


def _ellipses(axes: Axes, model: Model, sample: Rows | None) -> None:
    gmm = model.mixture
    plane, centre, names = np.eye(2), np.zeros(2), ["column 0", "column 1"]
    if gmm.dims > 2:
        centre, names = gmm.weights @ gmm.means, ["first principal axis", "second principal axis"]
        spread = (gmm.means - centre).T * gmm.weights @ (gmm.means - centre)
        spread += sum(weight * gmm.covariance(k) for k, weight in enumerate(gmm.weights))
        plane = np.linalg.eigh(spread)[1][:, :-3:-1]
    if sample:
        size = 8 if len(sample.values) < 1000 else 2
        x, y = ((sample.values - centre) @ plane).T
        axes.scatter(x, y, s=size, color="0.6", linewidths=0, rasterized=True)
    for k, mean in enumerate((gmm.means - centre) @ plane):
        variances, directions = np.linalg.eigh(plane.T @ gmm.covariance(k) @ plane)
        angle, (width, height) = np.degrees(np.arctan2(*directions[::-1, 0])), 4 * np.sqrt(variances)
        alpha = 0.25 + 0.75 * gmm.weights[k] / gmm.weights.max()
        axes.add_patch(Ellipse(mean, width, height, angle=angle, fill=False, color=_colour(k), alpha=alpha))
    axes.autoscale_view()
    axes.set(title="Components at two deviations", xlabel=names[0], ylabel=names[1])


@STYLE
def estimate(model: Model, sample: Rows | None) -> Figure:
    shown = min(model.mixture.dims, MOST_COLUMNS)
    across = shown if shown <= 3 else (shown + 1) // 2
    down = -(-shown // across)
    figure = Figure((max(4 * across, 6), 3.4 * down), layout="constrained")
    for column in range(shown):
        _densities(figure.add_subplot(down, across, column + 1), model, column, sample)
    if 1 < len(model.classes) <= MOST_NAMED:
        figure.legend(figure.axes[0].lines[: len(model.classes)], model.classes, loc="outside right upper")
    more = f", first {shown} of {model.mixture.dims} columns" if shown < model.mixture.dims else ""
    figure.suptitle(f"Estimated {'probability' if model.mixture.discrete else 'density'}{more}")
    return figure


def _densities(axes: Axes, model: Model, column: int, sample: Rows | None) -> None:
    """Each component's share of one column's density, and their sum, over the data's histogram."""
    gmm = model.mixture
    means = gmm.means[:, column, None]
    deviations = np.sqrt([[gmm.covariance(k)[column, column]] for k in range(gmm.components)])
    reach = np.concatenate(
        [
            means - 4 * deviations,
            means + 4 * deviations,
            *([sample.values[:, column, None]] if sample else []),
        ]
    )
    if gmm.discrete:
        step = np.ceil((np.ptp(reach) + 1) / 200)
        grid = np.arange(max(np.floor(reach.min()), 0), reach.max() + step + 1, step)
        curves, bins = stats.poisson.pmf(grid, means), np.append(grid, grid[-1] + step) - 0.5
    else:
        grid = np.linspace(reach.min(), reach.max(), 400)
        curves, bins = (
            stats.norm.pdf(grid, means, deviations),
            np.linspace(grid[0], grid[-1], 51 if sample and len(sample.values) > 1000 else 21),
        )
    if sample:
        axes.hist(sample.values[:, column], bins.tolist(), weights=sample.weights, density=True, color="0.82")
    curves *= gmm.weights[:, None]
    for k, curve in enumerate(curves):
        axes.plot(grid, curve, color=_colour(k), marker="o" if gmm.discrete else "")
    if gmm.components > 1:
        axes.plot(grid, curves.sum(axis=0), color="black", linewidth=0.8, linestyle="--")
    axes.set(xlabel=f"column {column}")


@STYLE
def vectors(points: np.ndarray, shares: np.ndarray, labels: list[str] | None, count: int) -> Figure:
    figure = Figure((7, 5), layout="constrained")
    axes, classes, owners = (
        figure.subplots(),
        sort_labels(labels or [""]),
        np.array(labels or [""] * len(points)),
    )
    marks = [
        axes.scatter(
            points[owners == label, 0], points[owners == label, 1], s=16, color=_colour(i), linewidths=0
        )
        for i, label in enumerate(classes)
    ]
    if labels and len(classes) <= MOST_NAMED:
        figure.legend(marks, classes, loc="outside right upper")
    title = f"{count} vectors" if count == len(points) else f"{len(points)} of {count} vectors"
    axes.set(
        title=title, xlabel=f"first principal axis ({shares[0]:.1%})", ylabel=f"second ({shares[1]:.1%})"
    )
    return figure


@STYLE
def kernel(
    image: np.ndarray, shape: tuple[int, ...], row_ends: dict[str, int], column_ends: dict[str, int]
) -> Figure:
    figure = Figure((6.6, 5.6), layout="constrained")
    axes = figure.subplots()
    # The diagonal of a square kernel would take the whole colour scale.
    low, high = np.percentile(image, [1, 98.5]) if image.size > 400 else (image.min(), image.max())
    picture = axes.imshow(
        image, vmin=low, vmax=high, extent=(0, shape[1], shape[0], 0), aspect="auto", interpolation="nearest"
    )
    figure.colorbar(picture, extend="both")
    for axis, ends, rotation in (
        (axes.yaxis, row_ends, 0),
        (axes.xaxis, column_ends, 90 * (len(column_ends) > 5)),
    ):
        if 0 < len(ends) <= MOST_NAMED:
            edges = np.array([0, *ends.values()])
            axis.set_ticks((edges[1:] + edges[:-1]) / 2, list(ends), rotation=rotation)
            axis.set_ticks(edges, minor=True)
            axis.set_tick_params(which="major", length=0, pad=6)
    axes.set(
        title=f"Kernel, {shape[0]} x {shape[1]}" + (", ordered by label" if row_ends or column_ends else "")
    )
    return figure
