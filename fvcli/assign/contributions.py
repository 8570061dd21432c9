"""Sharing an item's score among its rows.

The score, less the intercept, is coefficients . vector, and each entry of the vector belongs to one component
in one cell. So the score is a sum of the components' parts, and a part is shared among the cell's rows by
their posteriors. That is exact under any power and norm. A gradient would not do: the signed square root is
infinitely steep at zero, so the entries that matter least would decide the ranking.

Three things are not shared by posterior:

- A component with fewer rows than its weight promises. What its weights entry says is the rows that are
  missing, which is no doing of the few that are there. All the cell's rows share it evenly.
- A component with next to no rows, for the same reason.
- The item's mean, which a softened vector holds. It is linear in the rows, so each gets its own term.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fvcli.backends.scorer import Scorer
from fvcli.batch import Rows
from fvcli.encode.options import PRESETS
from fvcli.encode.recipe import Recipe
from fvcli.io.containers import read
from fvcli.learn.head import Head
from fvcli.search.reduce import Reduce

MIN_MASS = 0.01  # rows: the rows of a component with less get only that fraction of its part
TILE_VALUES = 1 << 18  # posteriors held at once


class Totals(NamedTuple):
    """Sums over the rows of each of B items. Each row counts by its weight."""

    masses: np.ndarray  # (B, cells, K) the posteriors
    values: np.ndarray  # (B, D) the prepared rows
    weights: np.ndarray  # (B,)
    rows: np.ndarray  # (B,)

    def plus(self, other: Totals) -> Totals:
        return Totals(*map(np.add, self, other))


class Rates(NamedTuple):
    """For each of B items. A row of weight 1 contributes the three terms together."""

    by_component: np.ndarray  # (B, cells, K) times its posteriors, in each of its cells
    slopes: np.ndarray  # (B, D) times the prepared row
    each: np.ndarray  # (B,) as it is


class Projection(NamedTuple):
    """A reduction's linear part, which takes a vector v to `axes @ (v - mean)`."""

    mean: np.ndarray  # (F,)
    axes: np.ndarray  # (d, F) float32

    @classmethod
    def of(cls, step: Reduce) -> Projection | None:
        if step.mean is not None and step.projection:
            axes = read(step.projection)
            return cls(step.mean, axes if step.rotation is None else step.rotation.T @ axes)
        return None if step.rotation is None else cls(np.zeros(len(step.rotation)), step.rotation.T)


@dataclass(frozen=True)
class Explainer:
    recipe: Recipe  # of the head's vectors
    scorer: Scorer  # of that recipe, in float64
    head: Head
    projections: Sequence[Projection] = ()  # between the vectors and the head
    output: int | None = None  # the class whose score is shared; None takes each item's predicted one

    @property
    def held_bytes(self) -> int:
        return self.head.coefficients.nbytes + sum(projection.axes.nbytes for projection in self.projections)

    def totals(self, pieces: Iterator[tuple[Rows, np.ndarray]], items: int) -> Totals:
        """The first pass. Each piece is rows as they were read, and the place of each one's item."""
        mixture = self.recipe.mixture
        masses = np.zeros((items, self.recipe.options.cells, mixture.components))
        totals = Totals(masses, np.zeros((items, mixture.dims)), np.zeros(items), np.zeros(items))
        for piece in pieces:
            for rows, owners, posteriors in self._tiles(*piece):
                weights = np.ones(len(owners)) if rows.weights is None else rows.weights
                posteriors *= weights[:, None]
                for cell, inside in enumerate(self._cell_members(rows)):
                    add_by_item(masses[:, cell], owners[inside], posteriors[inside])
                add_by_item(totals.values, owners, weights[:, None] * rows.values)
                add_by_item(totals.weights, owners, weights)
                add_by_item(totals.rows, owners, np.ones(len(owners)))
        return totals

    def contributions(self, rows: Rows, owners: np.ndarray, rates: Rates) -> np.ndarray:
        """The second pass: (N,), for one piece."""
        tiles = []
        for tile, own, posteriors in self._tiles(rows, owners):
            shares = np.einsum("nd,nd->n", tile.values, rates.slopes[own]) + rates.each[own]
            for cell, inside in enumerate(self._cell_members(tile)):
                shares[inside] += np.einsum(
                    "nk,nk->n", posteriors[inside], rates.by_component[own[inside], cell]
                )
            tiles.append(shares if tile.weights is None else shares * tile.weights)
        return np.concatenate(tiles)

    def outputs(self, seen: np.ndarray) -> np.ndarray:
        """(B,): whose score is shared, from the vectors or codes (B, length) that the head sees."""
        return (
            self.head.scores(seen).argmax(axis=1) if self.output is None else np.full(len(seen), self.output)
        )

    def rates(self, vectors: np.ndarray, seen: np.ndarray, totals: Totals) -> Rates:
        """From the items' `vectors` (B, F), those or their codes as `seen` by the head, and their totals."""
        outputs = self.outputs(seen)
        coefficients = self.head.coefficients[outputs]
        if len(self.head.classes) == 2:  # only the difference of two scores means anything
            coefficients = coefficients - self.head.coefficients[1 - outputs]
        scores = _dots(coefficients, seen)
        if seen is not vectors:
            coefficients = self._before_reduction(coefficients, vectors, seen)

        weights = _nonzero(totals.weights)
        parts = self._by_component(coefficients * vectors)
        slopes = np.zeros_like(totals.values)
        if self.recipe.options == PRESETS["mean"]:  # then the whole vector is linear in the rows
            parts[:] = 0
            slopes = coefficients / weights[:, None]
        elif self.recipe.mean_share:
            mean_parts, slopes = self._mean_terms(coefficients, vectors, totals.values / weights[:, None])
            parts -= mean_parts
            slopes /= weights[:, None]
        by_component = self._component_rates(parts, coefficients * vectors, totals)

        # What is left goes to the rows evenly: the model's centre, a PCA's mean, and the rounding of codes.
        shared = (by_component * totals.masses).sum(axis=(1, 2)) + _dots(slopes, totals.values)
        return Rates(by_component, slopes, each=(scores - shared) / weights)

    def _before_reduction(
        self, coefficients: np.ndarray, vectors: np.ndarray, seen: np.ndarray
    ) -> np.ndarray:
        """A code is its vector's projection times a factor. The two carry the coefficients back."""
        projected = vectors
        factors = np.ones(len(vectors))
        for mean, axes in self.projections:
            projected = (projected - mean).astype("f4") @ axes.T
            lengths = _nonzero(np.sqrt(_dots(projected, projected)))
            projected = projected / lengths[:, None]
            factors /= lengths
        factors *= _dots(seen, projected) / _nonzero(_dots(projected, projected))
        for _, axes in reversed(self.projections):
            coefficients = coefficients.astype("f4") @ axes
        return factors[:, None] * coefficients

    def _mean_terms(
        self, coefficients: np.ndarray, vectors: np.ndarray, means: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """What the items' `means` (B, D) add to each part (B, cells, K), and its slopes (B, D) in them."""
        recipe = self.recipe
        centre, inverse_scales = recipe.mean_frame
        offsets = (means - centre) * inverse_scales
        distances = _nonzero(np.sqrt(_dots(offsets, offsets)))
        directions = offsets / distances[:, None]

        def along_term(values: np.ndarray) -> np.ndarray:
            return np.einsum("bckd,bd->bck", self._part(values, "means"), directions) * recipe.mean_factors

        # A vector v is (plain + term) / length, and plain has length 1. So |length v - term| = 1.
        overlaps = along_term(vectors).sum(axis=(1, 2))
        squared_terms = recipe.mean_share / (1 - recipe.mean_share) * _dots(directions, directions)
        lengths = _nonzero(overlaps + np.sqrt(np.maximum(overlaps**2 - squared_terms + 1, 0)))
        slopes = (
            np.einsum("bckd,k->bd", self._part(coefficients, "means"), recipe.mean_factors) * inverse_scales
        )
        return along_term(coefficients) / lengths[:, None, None], slopes / (distances * lengths)[:, None]

    def _component_rates(self, parts: np.ndarray, products: np.ndarray, totals: Totals) -> np.ndarray:
        """(B, cells, K): each component's part, for each unit of its mass."""
        masses = totals.masses
        cell_masses = masses.sum(axis=2, keepdims=True)
        own_parts = parts
        if "weights" in self.recipe.options.parts:
            lacking = masses < cell_masses * self.recipe.mixture.weights
            own_parts = parts - lacking * self._part(products, "weights")[..., 0]
        min_masses = MIN_MASS * _nonzero(totals.weights / _nonzero(totals.rows))
        rates = own_parts / np.maximum(masses, min_masses[:, None, None])
        # Posteriors add up to 1, so what is added to every rate goes to the cell's rows evenly.
        unshared = (parts - rates * masses).sum(axis=2, keepdims=True)
        return rates + unshared / _nonzero(cell_masses)

    def _by_component(self, values: np.ndarray) -> np.ndarray:
        """(B, cells, K): the sum of each component's entries of `values` (B, F)."""
        return np.sum([self._part(values, name).sum(axis=3) for name in self.recipe.options.parts], axis=0)

    def _part(self, values: np.ndarray, name: str) -> np.ndarray:
        """(B, cells, K, entries): the weights, means or variances part of `values` (B, F)."""
        mixture = self.recipe.mixture
        names = self.recipe.options.parts
        start = sum(mixture.part_sizes[earlier] for earlier in names[: names.index(name)])
        size = mixture.part_sizes[name]
        cells = values.reshape(len(values), self.recipe.options.cells, -1)
        return cells[..., start : start + size].reshape(
            *cells.shape[:2], mixture.components, size // mixture.components
        )

    def _tiles(self, rows: Rows, owners: np.ndarray) -> Iterator[tuple[Rows, np.ndarray, np.ndarray]]:
        """Runs of the rows as prepared, each with its owners and its posteriors (N, K)."""
        step = max(TILE_VALUES // max(self.recipe.mixture.means.shape), 1)
        for start in range(0, len(owners), step):
            tile = slice(start, start + step)
            prepared = self.recipe.row_model.prepare(rows.take(tile), double=True)
            yield prepared, owners[tile], self.scorer.posteriors(prepared.values)

    def _cell_members(self, rows: Rows) -> list[np.ndarray | slice]:
        """The indices of the `rows` in each cell."""
        if self.recipe.options.cells == 1:
            return [slice(None)]
        numbered = Rows(np.arange(len(rows.values)), positions=rows.positions)
        return [cell.values for cell in self.recipe.cells(numbered)]


def add_by_item(sums: np.ndarray, owners: np.ndarray, values: np.ndarray) -> None:
    """Add each row of `values` to its item's entry of `sums`. An item's rows lie together."""
    if len(owners):
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        sums[owners[starts]] += np.add.reduceat(values, starts)


def _dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("bf,bf->b", left, right, dtype=np.float64)


def _nonzero(divisors: np.ndarray) -> np.ndarray:
    """Where one is 0, so is whatever it divides."""
    return np.where(divisors == 0, 1, divisors)
