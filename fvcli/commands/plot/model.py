"""A model, over a sample of its data."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from fvcli.commands.plot.request import Request
from fvcli.core.model import Model
from fvcli.core.moments import Rows
from fvcli.engine import plan
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.inputs.catalog import Catalog
from fvcli.kinds.model import load_model
from fvcli.plots.models import estimate_figure, mixture_figure
from fvcli.plots.sample import Sample

MOST_ROWS = 5000


def draw_model(job: Job, request: Request) -> Figure:
    model = load_model(job.files, request.file)
    sample = None
    if request.data:
        catalog = job.catalog(request.data, request.reading, row_labels=True)
        sample = _sample(catalog, model)
        model = replace(model, columns=model.columns or catalog.columns)
    return estimate_figure(model, sample) if model.classes else mixture_figure(model, sample)


def _sample(catalog: Catalog, model: Model) -> Sample:
    catalog.require_for(model)
    catalog.require_rows()
    spans = plan.sample(plan.whole(catalog.items), MOST_ROWS, np.random.default_rng(0))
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
