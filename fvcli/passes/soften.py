"""Measuring a model's softening on a sample of its training items."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fvcli.core.model import Model
from fvcli.core.moments import Rows
from fvcli.core.softening import Softening
from fvcli.engine import plan
from fvcli.inputs.catalog import Catalog

MOST_ITEMS = 128
MOST_ROWS, MOST_VALUES = 8192, 1 << 22  # of the whole sample


def with_softening(model: Model, catalog: Catalog, seed: int) -> Model:
    """It rests on the data and the preprocessing alone, so every shard and every K finds the same."""
    random = np.random.default_rng([seed, 2])
    items = [item for item in catalog.items if item.rows]
    chosen = np.sort(random.permutation(len(items))[:MOST_ITEMS])
    rows_each = max(min(MOST_ROWS, MOST_VALUES // model.input_dims) // len(chosen), 2)
    samples = []
    for place in chosen:
        (span,) = plan.sample(plan.whole([items[place]]), rows_each, random)
        rows = Rows.join([model.prepare(piece.read(), double=True) for piece in span.pieces()])
        counted = rows.values if rows.weights is None else rows.values[rows.weights > 0]
        samples.append(counted.astype(np.float64))
    if not any(map(len, samples)):
        return model
    return replace(model, softening=Softening.measure(samples, model.constant))
