"""Items to vectors: add the scores within each item, and finish them."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np

from fvcli.backends.scorer import Scorer, VladScorer
from fvcli.core.model import Model
from fvcli.core.moments import Rows
from fvcli.core.options import VectorOptions
from fvcli.core.vectors import Recipe
from fvcli.engine import plan
from fvcli.engine.executor import Machine, over_blocks, task_bytes
from fvcli.engine.job import Job
from fvcli.errors import FvError, listing
from fvcli.inputs.catalog import Catalog
from fvcli.inputs.items import Item
from fvcli.inputs.opening import InputOptions
from fvcli.kinds.model import load_model
from fvcli.passes.whitening import with_information

log = logging.getLogger("fvcli")
BLOCK_VALUES = 1 << 20  # of vectors, in one block's result


@dataclass
class Encoded:
    """A block's result: its items' vectors or, from part of a long item, the sums so far."""

    vectors: np.ndarray
    sums: tuple[np.ndarray, np.ndarray] | None = None
    failures: dict[int, FvError] = field(default_factory=dict)  # by place in the block


@dataclass(frozen=True)
class Encoder:
    recipe: Recipe
    scorer: Scorer
    double: bool  # whether rows are prepared in float64
    dtype: np.dtype  # of the vectors

    @classmethod
    def of(
        cls, model: Model, options: VectorOptions, machine: Machine, reference: Catalog | None = None
    ) -> Encoder:
        recipe = with_information(Recipe(model, options), reference, machine)
        backend = machine.backend
        dtype = np.dtype("f8" if backend.double else "f4")
        if recipe.whitener is not None:
            backend = backend.in_double()  # the whitener magnifies rounding errors
        if options.norm == "intra" and "weights" not in options.parts and not options.vlad:
            backend = backend.in_double()  # and so does scaling up a component that the item barely touches
        scorer = (
            VladScorer(model.mixture) if options.vlad else backend.scorer(recipe.mixture, recipe.temperature)
        )
        return cls(recipe, scorer, backend.double, dtype)

    @property
    def options(self) -> dict[str, Any]:
        """As they are recorded in a file."""
        return self.recipe.recorded

    def check(self, catalog: Catalog) -> None:
        pyramid = any(level != (1, 1) for level in self.recipe.options.pyramid)
        catalog.require_for(self.recipe.model, positions=pyramid)
        catalog.require_unique_names()
        if empty := [repr(item.name) for item in catalog.items if not item.rows]:
            log.warning(
                "%d items have no descriptors, and get vectors of zeros: %s", len(empty), listing(empty)
            )

    def __call__(self, block: plan.Block) -> Encoded:
        result = Encoded(np.zeros((len(block.spans), self.recipe.length), self.dtype))
        owners: deque[tuple[int, int, np.ndarray]] = deque()
        scored = (
            (*owners.popleft(), score) for score in self.scorer.scores(self._pieces(block, owners, result))
        )
        for place, parts in groupby(scored, key=lambda part: part[0]):
            span, sums = block.spans[place], self._add(parts)
            if not (span.opens_item and span.closes_item):
                result.sums = sums
                continue
            try:
                self._finish(span.item, *sums, result.vectors[place])
            except FvError as error:
                result.failures.setdefault(place, error)
        return result

    def _pieces(
        self, block: plan.Block, owners: deque[tuple[int, int, np.ndarray]], result: Encoded
    ) -> Iterator[Rows]:
        """Every cell of every piece. Each one's place, cell and weight go to `owners`."""
        model = self.recipe.model
        for place, pieces in enumerate(block.read(counts=model.mixture.discrete)):
            try:
                for piece in pieces:
                    for cell, rows in enumerate(self.recipe.cells(model.prepare(piece, self.double))):
                        if len(rows.values):
                            owners.append((place, cell, self._totals(rows)))
                            yield rows
            except FvError as error:
                result.failures[place] = error

    def _totals(self, rows: Rows) -> np.ndarray:
        """The rows' weight and, if the recipe needs it, their weighted sum."""
        totals = np.zeros(1 + rows.values.shape[1])
        totals[0] = rows.total
        if self.recipe.mean_share:
            totals[1:] = (np.ones(len(rows.values)) if rows.weights is None else rows.weights) @ rows.values
        return totals

    def _add(self, parts: Iterator[tuple[int, int, np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        cells: dict[int, np.ndarray] = {}
        totals = np.zeros((self.recipe.options.cells, 1 + self.recipe.mixture.dims))
        for _, cell, weight, score in parts:
            cells[cell] = np.add(cells[cell], score, dtype=np.float64) if cell in cells else score
            totals[cell] += weight
        if len(totals) == 1:
            return cells[0][None], totals
        return np.stack(
            [cells[cell] if cell in cells else np.zeros_like(score) for cell in range(len(totals))]
        ), totals

    def _finish(self, item: Item, scores: np.ndarray, totals: np.ndarray, vector: np.ndarray) -> None:
        run = self.recipe.improved_run
        with np.errstate(all="ignore"):
            if not (run and self.scorer.improve(scores[0, run], vector)):
                vector[:] = self.recipe.finish(scores, totals[:, 0])
            if self.recipe.mean_share and totals[:, 0].any():
                self.recipe.add_mean(vector, totals[:, 1:].sum(axis=0) / totals[:, 0].sum())
        if not np.isfinite(vector).all():
            cause = f"{item.place}: it is so far from the model that its vector overflows {self.dtype}"
            raise FvError(cause, "Check its units, or try --precision double.")

    def blocks(self, catalog: Catalog, items: list[Item]) -> list[plan.Block]:
        """Long items are cut at places that depend on the whole catalog, so a shard cuts them the same."""
        most_items = min(max(BLOCK_VALUES // self.recipe.length, 1), plan.MOST_BLOCK_ITEMS)
        return plan.cut(
            plan.whole(items), plan.block_rows(catalog.rows, self.recipe.model.input_dims), most_items
        )

    def vectors(
        self, catalog: Catalog, blocks: list[plan.Block], machine: Machine
    ) -> Iterator[tuple[int, np.ndarray]]:
        """The vectors in order, each batch with the number of the block that completed it."""
        model, cells = self.recipe.model, self.recipe.options.cells
        needed = (
            task_bytes(model.input_dims, 2 * cells * model.mixture.length)
            + 4 * BLOCK_VALUES * self.dtype.itemsize
        )
        with machine.executor(needed, catalog.sources) as executor:
            results = zip(blocks, over_blocks(executor, self, blocks, "encode"), strict=True)
            for block, result in results:
                if not block.spans[0].closes_item:
                    block, result = self._join_long_item(result, results)
                for place, error in result.failures.items():
                    catalog.reject(block.spans[place].item.name, error)
                yield (
                    block.number,
                    np.delete(result.vectors, list(result.failures), 0)
                    if result.failures
                    else result.vectors,
                )

    def _join_long_item(
        self, joined: Encoded, rest: Iterator[tuple[plan.Block, Encoded]]
    ) -> tuple[plan.Block, Encoded]:
        for block, part in rest:
            joined.failures = joined.failures or part.failures
            if joined.sums and part.sums:
                joined.sums = (
                    np.add(joined.sums[0], part.sums[0], dtype=np.float64),
                    joined.sums[1] + part.sums[1],
                )
            if block.spans[0].closes_item:
                break
        try:
            if joined.sums and not joined.failures:
                self._finish(block.spans[0].item, *joined.sums, joined.vectors[0])
        except FvError as error:
            joined.failures[0] = error
        return block, joined


def open_encoder(
    job: Job, model: str, options: VectorOptions, reference: Sequence[str], reading: InputOptions
) -> Encoder:
    """From the files that a command names. The `reference` has the inputs' axes, and none of their names."""
    axes = replace(reading, select=(), labels=None, weights=None, on_error="stop")
    catalog = job.catalog(reference, axes, row_labels=True) if reference else None
    return Encoder.of(load_model(job.files, model), options, job.machine, catalog)
