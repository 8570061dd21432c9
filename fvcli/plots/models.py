"""The pictures of models: a mixture from fit-gmm, and an estimate from mle."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fvcli.batch import Rows
from fvcli.engine import plan
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.io.read.catalog import Catalog
from fvcli.mixture.file import load_model
from fvcli.mixture.model import Model
from fvcli.plots.densities import draw_densities
from fvcli.plots.ellipses import draw_ellipses
from fvcli.plots.request import Request
from fvcli.plots.sample import Sample, component_legend
from fvcli.plots.style import COLOURS, add_legend, colours
from fvcli.upstream import Inputs

MAX_COLUMNS = 5  # that get a panel each
PANEL_WIDTH = 3.8  # inches
LEGEND_WIDTH = 1.6
MIN_RISE = 0.001  # nats
MAX_ROWS = 5000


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
    columns = min(mixture.dims, MAX_COLUMNS)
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
    if np.ptp(history) < MIN_RISE:  # or rounding errors would fill the panel
        axes.set_ylim(history[-1] - MIN_RISE, history[-1] + MIN_RISE)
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


def draw_model(job: Job, request: Request) -> Figure:
    model = load_model(job.files, request.file)
    sample = None
    if request.data:
        catalog = Inputs(request.data, request.reading).descriptors(job, model.stages, row_labels=True)
        sample = _sample(catalog, model)
        model = replace(model, columns=model.columns or catalog.columns)
    return estimate_figure(model, sample) if model.classes else mixture_figure(model, sample)


def _sample(catalog: Catalog, model: Model) -> Sample:
    model.check(catalog)
    catalog.require_rows()
    spans = plan.sample(plan.whole(catalog.items), MAX_ROWS, np.random.default_rng(0))
    pieces = [piece for span in spans for piece in span.pieces()]
    counts = model.mixture.discrete
    rows = Rows.join([model.prepare(piece.read(counts), double=True) for piece in pieces])

    number_of = {label: k for k, label in enumerate(model.classes)}
    classes = [number_of.get(label) for piece in pieces for label in _labels(piece)]
    if classes and None not in classes and len(classes) == len(rows.values):
        return Sample(rows.values, rows.weights, np.array(classes), labelled=True)
    with np.errstate(all="ignore"):
        posteriors, likelihoods = model.mixture.posteriors(rows.values)
    if not np.isfinite(likelihoods).all():
        raise FvError("some rows of --data are too far from the model to be drawn", "Check their units.")
    return Sample(rows.values, rows.weights, posteriors.argmax(axis=1))


def _labels(piece: plan.Span) -> list[str]:
    """Each row's label, or nothing if they have none."""
    item = piece.item
    if not item.fields.classes:
        return [] if item.label is None else [item.label] * piece.rows
    rows = np.arange(piece.start, piece.stop) if piece.picks is None else piece.picks
    classes = item.row_classes(int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]]
    return [item.fields.class_names[number] for number in classes]
