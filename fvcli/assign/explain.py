"""Contributions take two passes over an item: one adds up its rows, and one hands each row its share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fvcli.assign.contributions import Judge, Rates, Sums, cell_members, explain
from fvcli.backends.scorer import Scorer
from fvcli.batch import Rows
from fvcli.encode.recipe import Recipe
from fvcli.engine import plan
from fvcli.engine.executor import Executor
from fvcli.errors import FvError
from fvcli.io.read.items import Item

TILE_VALUES = 1 << 18  # posteriors held at once
BLOCK_VALUES = 1 << 18  # of sums, in one block's result


class Explained(NamedTuple):
    """What the first pass finds of an item."""

    number: int  # of its class
    probability: float
    rates: Rates


@dataclass(frozen=True)
class Explainer:
    recipe: Recipe  # of the classifier's vectors
    scorer: Scorer  # of that recipe, in float64
    judge: Judge

    @property
    def _sums_values(self) -> int:
        return self.recipe.options.cells * self.recipe.mixture.length

    @property
    def most_block_items(self) -> int:
        return min(max(BLOCK_VALUES // self._sums_values, 1), plan.MOST_BLOCK_ITEMS)

    @property
    def task_bytes(self) -> int:
        """A block's sums with their temporaries and those that wait, and a tile with its own."""
        own = 8 * (8 * self.most_block_items * self._sums_values + 4 * TILE_VALUES)
        return own + self.scorer.task_bytes

    @property
    def held_bytes(self) -> int:
        """The classifier, and the few copies of one item's vector that explaining it takes."""
        return self.judge.nbytes + 8 * 8 * self._sums_values

    def explained(self, executor: Executor, blocks: list[plan.Block]) -> Iterator[list[Explained]]:
        """The first pass. For each block in turn, it gives what is found of each span's item."""
        results = zip(blocks, executor.map(self._add_block, iter(blocks)), strict=True)
        for block, sums in results:
            if block.spans[0].closes_item:
                yield [self._explain(span.item, own) for span, own in zip(block.spans, sums, strict=True)]
                continue
            # A long item has blocks of its own, which all wait for the last of them.
            whole = sums[0]
            count = 1
            while not block.spans[0].closes_item:
                block, sums = next(results)
                whole += sums[0]
                count += 1
            yield from [[self._explain(block.spans[0].item, whole)]] * count

    def contributions(self, rows: Rows, rates: Rates) -> np.ndarray:
        """The second pass: (N,), for `rows` as they were read."""
        rows = self.recipe.model.prepare(rows, double=True)
        shares = rows.values @ rates.slopes + rates.each
        for tile, posteriors, members in self._tiles(rows):
            for by_component, inside in zip(rates.by_component, members, strict=True):
                shares[tile][inside] += (posteriors @ by_component)[inside]
        return shares if rows.weights is None else shares * rows.weights

    @np.errstate(all="ignore")
    def _explain(self, item: Item, sums: Sums) -> Explained:
        found, rates = explain(self.recipe, sums, self.judge)
        if not np.isfinite(found.probability + rates.by_component.sum()):
            raise FvError(f"{item.place}: it is so far from the model that it overflows", "Check its units.")
        return Explained(found.number, found.probability, rates)

    def _add_block(self, block: plan.Block) -> list[Sums]:
        sums = []
        for pieces in block.read(counts=self.recipe.mixture.discrete):
            parts = (self._add(self.recipe.model.prepare(piece, double=True)) for piece in pieces)
            sums.append(sum(parts, start=Sums.zeros(self.recipe)))
        return sums

    @np.errstate(all="ignore")
    def _add(self, rows: Rows) -> Sums:
        sums = Sums.zeros(self.recipe)
        for cell, own in enumerate(self.recipe.cells(rows)):
            if len(own.values):
                sums.scores[cell] = self.scorer.piece_score(own)
        weights = np.ones(len(rows.values)) if rows.weights is None else rows.weights
        for tile, posteriors, members in self._tiles(rows):
            for cell, inside in enumerate(members):
                sums.masses[cell] += weights[tile][inside] @ posteriors[inside]
        return Sums(sums.scores, sums.masses, weights @ rows.values, weight=rows.total, rows=len(weights))

    def _tiles(self, rows: Rows) -> Iterator[tuple[slice, np.ndarray, list[np.ndarray]]]:
        """Runs of the rows, each with its posteriors (N, K) and the members of each cell."""
        step = max(TILE_VALUES // self.recipe.mixture.components, 1)
        for start in range(0, len(rows.values), step):
            tile = slice(start, start + step)
            own = rows.take(tile)
            yield tile, self.scorer.posteriors(own.values), cell_members(self.recipe, own)
