"""Each item's log-likelihood: under each class if the model has classes, or else under the mixture."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fvcli.backends.scorer import Scorer
from fvcli.batch import Rows
from fvcli.engine import plan
from fvcli.engine.executor import Machine, over_blocks
from fvcli.engine.memory import task_bytes
from fvcli.errors import FvError
from fvcli.io.read.catalog import Catalog
from fvcli.mixture.model import Model

TILE_VALUES = 1 << 20  # densities held at once


def item_likelihoods(catalog: Catalog, model: Model, machine: Machine) -> np.ndarray:
    """(items, classes or 1). An item's rows count as independent draws, all from one class."""
    mixture = model.mixture
    width = len(model.classes) or 1
    scorer = None if model.classes else machine.backend.scorer(mixture)
    blocks = plan.cut(plan.whole(catalog.items), plan.block_rows(catalog.rows, model.input_dims))
    # Classes need only their densities. A mixture's scorer also adds up moments.
    result_values = TILE_VALUES if model.classes else 2 * mixture.length
    held = 3 * 8 * len(catalog.items) * width  # the sums, and the probabilities made from them
    likelihoods = np.zeros((len(catalog.items), width))
    task = Likelihoods(model, scorer, machine.backend.double)
    place = -1
    with machine.executor(task_bytes(model.input_dims, result_values), held=held) as executor:
        for block, sums in zip(blocks, over_blocks(executor, task, blocks, "predict"), strict=True):
            for span, own in zip(block.spans, sums, strict=True):
                place += span.opens_item
                likelihoods[place] += own
    overflowed = ~np.isfinite(likelihoods).all(axis=1)
    if overflowed.any():
        cause = f"{catalog.items[overflowed.argmax()].place}: it is too far from the model for float64"
        raise FvError(cause, "Check its units.")
    return likelihoods


@dataclass(frozen=True)
class Likelihoods:
    """The task for a block: (spans, classes or 1)."""

    model: Model
    scorer: Scorer | None  # None for a model of classes
    double: bool

    def __call__(self, block: plan.Block) -> np.ndarray:
        sums = np.zeros((len(block.spans), len(self.model.classes) or 1))
        for place, pieces in enumerate(block.read(counts=self.model.mixture.discrete)):
            for piece in pieces:
                rows = self.model.prepare(piece, self.double)
                sums[place] += (
                    self.scorer.moments([rows]).log_likelihood if self.scorer else self._by_class(rows)
                )
        return sums

    def _by_class(self, rows: Rows) -> np.ndarray:
        mixture = self.model.mixture
        weights = np.ones(len(rows.values)) if rows.weights is None else rows.weights
        step = max(TILE_VALUES // mixture.components, 1)
        sums = np.zeros(mixture.components)
        for start in range(0, len(weights), step):
            tile = slice(start, start + step)
            sums += weights[tile] @ mixture.log_densities(rows.values[tile].astype(np.float64))
        return sums
