"""assign --per-item: a line for each item, with its likelihoods and its components' shares."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from fvcli.assign.contributions import TILE_VALUES, add_by_item
from fvcli.assign.rows import BLOCK_VALUES, item_groups, owned_pieces, require_finite
from fvcli.backends.scorer import Scorer
from fvcli.engine import plan
from fvcli.engine.executor import Machine, over_blocks
from fvcli.engine.memory import task_bytes
from fvcli.io.read.catalog import Catalog
from fvcli.io.write.publish import Output
from fvcli.io.write.tables import Column, write_table
from fvcli.mixture.model import Model

log = logging.getLogger("fvcli")


class ItemSums(NamedTuple):
    """Over the rows of each of B items, or of one part of a long item. Each row counts by its weight."""

    masses: np.ndarray  # (B, K) the posteriors
    log_likelihoods: np.ndarray  # (B,)
    lowest: np.ndarray  # (B,) the worst row's log-likelihood

    def plus(self, other: ItemSums) -> ItemSums:
        lowest = np.minimum(self.lowest, other.lowest)
        return ItemSums(self.masses + other.masses, self.log_likelihoods + other.log_likelihoods, lowest)


@dataclass(frozen=True)
class Summer:
    """The task for a block."""

    model: Model
    scorer: Scorer  # in float64

    @np.errstate(all="ignore")
    def __call__(self, block: plan.Block) -> ItemSums:
        items = len(block.spans)
        components = self.model.mixture.components
        sums = ItemSums(np.zeros((items, components)), np.zeros(items), np.full(items, np.inf))
        step = max(TILE_VALUES // components, 1)
        done = 0
        for rows, owners in owned_pieces(block, self.model):
            values = self.model.prepare(rows, double=True).values
            weights = np.ones(len(owners)) if rows.weights is None else rows.weights
            likelihoods = np.empty(len(owners))
            for start in range(0, len(owners), step):
                tile = slice(start, start + step)
                posteriors, likelihoods[tile] = self.scorer.soft_assign(values[tile])
                add_by_item(sums.masses, owners[tile], weights[tile, None] * posteriors)
            require_finite(likelihoods, block, done)
            add_by_item(sums.log_likelihoods, owners, weights * likelihoods)
            np.minimum.at(sums.lowest, owners, np.where(weights > 0, likelihoods, np.inf))
            done += len(owners)
        return sums


def write_per_item(output: Output, catalog: Catalog, model: Model, machine: Machine) -> None:
    model.check(catalog)
    catalog.require_unique_names()
    catalog.require_rows()
    components = model.mixture.components
    header = [
        "name",
        "rows",
        "mean_log_likelihood",
        "min_log_likelihood",
        *(f"share_{k}" for k in range(components)),
    ]
    write_table(output, header, _lines(catalog, model, machine))
    log.info("%d items in %d components, from %d rows", len(catalog.items), components, catalog.rows)


def _lines(catalog: Catalog, model: Model, machine: Machine) -> Iterator[list[Column]]:
    summer = Summer(model, machine.backend.scorer(model.mixture).in_float64)
    groups = item_groups(catalog, model, item_values=model.mixture.components)
    needed = task_bytes(model.input_dims, BLOCK_VALUES + TILE_VALUES) + summer.scorer.task_bytes
    with machine.executor(needed, catalog.sources) as executor:
        results = over_blocks(executor, summer, [block for group in groups for block in group], "assign")
        for group in groups:
            sums = reduce(ItemSums.plus, [next(results) for _ in group])
            items = [span.item for span in group[0].spans]
            weights = sums.masses.sum(axis=1)  # a row's posteriors add up to 1
            weights[weights == 0] = np.nan  # an empty item has no figures
            yield [
                [item.name for item in items],
                np.array([item.rows for item in items]),
                sums.log_likelihoods / weights,
                np.where(np.isnan(weights), np.nan, sums.lowest),
                sums.masses / weights[:, None],
            ]
