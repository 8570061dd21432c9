"""Sharing an item's class score among its rows.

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

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fvcli.batch import Rows
from fvcli.encode.codes import Reduction, unit_length
from fvcli.encode.recipe import Recipe
from fvcli.learn.classifier import Classifier

LEAST_MASS = 0.01  # rows: the rows of a component with less get only that fraction of its part


class Verdict(NamedTuple):
    """A class, and its score less the intercept: `coefficients . vector + rest`."""

    number: int
    probability: float
    coefficients: np.ndarray  # (length,)
    rest: float = 0.0  # what no entry of the vector accounts for


class Projection(NamedTuple):
    """A PCA, which takes a vector v to `axes @ (v - mean)`."""

    mean: np.ndarray  # (length,)
    axes: np.ndarray  # (dimensions, length) float32


@dataclass(frozen=True)
class Judge:
    classifier: Classifier
    number: int | None = None  # of the class; None takes each item's predicted one
    projection: Projection | None = None  # if the classifier's vectors were reduced by one

    @property
    def nbytes(self) -> int:
        return self.classifier.coefficients.nbytes + (self.projection.axes.nbytes if self.projection else 0)

    def verdict(self, vector: np.ndarray) -> Verdict:
        """From the `vector` as encode gives it."""
        reduction = Reduction.of(self.classifier.vector_options)
        return self._of_reduced(vector, reduction) if reduction else self._as_it_is(vector)

    def _as_it_is(self, vector: np.ndarray) -> Verdict:
        probabilities = self.classifier.probabilities(vector[None])[0]
        number = int(probabilities.argmax()) if self.number is None else self.number
        coefficients = self.classifier.coefficients[number]
        if len(probabilities) == 2:
            # Only the difference of two scores means anything, and the first is stored as zero.
            coefficients = coefficients - self.classifier.coefficients[1 - number]
        return Verdict(number, float(probabilities[number]), coefficients)

    def _of_reduced(self, vector: np.ndarray, reduction: Reduction) -> Verdict:
        """The classifier sees a code, which is the projection times a factor, plus what rounding adds.

        The factor and the projection carry its coefficients back to the vector. The PCA's mean and the
        rounding are the rest.
        """
        projection = self.projection
        projected = projection.axes @ (vector - projection.mean).astype("f4") if projection else vector
        # The range of int8 was set by other vectors, and this one may pass it.
        unit = unit_length(projected[None]).clip(-1 / reduction.gain, 1 / reduction.gain)
        seen = reduction.from_codes(reduction.to_codes(unit))[0]
        found = self._as_it_is(seen)
        factor = seen @ projected / (projected @ projected or 1)
        coefficients = factor * found.coefficients
        if projection:
            coefficients = (coefficients.astype("f4") @ projection.axes).astype("f8")
        return found._replace(
            coefficients=coefficients, rest=found.coefficients @ seen - coefficients @ vector
        )


@dataclass(frozen=True)
class Sums:
    """All that contributions depend on, added over some rows of an item. Each row counts by its weight."""

    scores: np.ndarray  # (cells, F)
    masses: np.ndarray  # (cells, K) the posteriors
    values: np.ndarray  # (D,) the prepared rows
    weight: float = 0.0
    rows: int = 0

    @classmethod
    def zeros(cls, recipe: Recipe) -> Sums:
        mixture = recipe.mixture
        cells = recipe.options.cells
        return cls(
            np.zeros((cells, mixture.length)), np.zeros((cells, mixture.components)), np.zeros(mixture.dims)
        )

    def __add__(self, other: Sums) -> Sums:
        return Sums(
            self.scores + other.scores,
            self.masses + other.masses,
            self.values + other.values,
            weight=self.weight + other.weight,
            rows=self.rows + other.rows,
        )

    @property
    def totals(self) -> np.ndarray:
        """(cells,): the weight in each. A row's posteriors add up to 1."""
        return self.masses.sum(axis=1)


class Rates(NamedTuple):
    """A row of weight 1 contributes `posteriors . by_component` in each of its cells, and its mean's term."""

    by_component: np.ndarray  # (cells, K)
    slopes: np.ndarray  # (D,) times the row
    each: float  # what every row gets besides


def explain(recipe: Recipe, sums: Sums, judge: Judge) -> tuple[Verdict, Rates]:
    """From the `sums` over a whole item."""
    plain = np.concatenate(list(map(recipe.finish_cell, sums.scores, sums.totals)))
    recipe.join_cells(plain)
    if not (recipe.mean_share and sums.weight):
        found = judge.verdict(plain)
        by_component = _component_rates(recipe, sums, found.coefficients * plain)
        return found, Rates(by_component, np.zeros_like(sums.values), each=found.rest / (sums.weight or 1))

    # The vector is (plain + the mean's terms) / length, so both are judged by coefficients / length.
    mean = sums.values / sums.weight
    vector = plain.copy()
    length = recipe.add_mean(vector, mean)
    found = judge.verdict(vector)
    coefficients = found.coefficients / length
    slopes = recipe.mean_slopes(coefficients, mean) / sums.weight
    centre, _ = recipe.mean_frame
    by_component = _component_rates(recipe, sums, coefficients * plain)
    return found, Rates(by_component, slopes, each=found.rest / sums.weight - slopes @ centre)


def _component_rates(recipe: Recipe, sums: Sums, products: np.ndarray) -> np.ndarray:
    """(cells, K): each component's part of the `products` (length,), for each unit of its mass."""
    weights = recipe.mixture.weights
    least = LEAST_MASS * sums.weight / max(sums.rows, 1)
    rates = np.zeros_like(sums.masses)
    for cell, own in enumerate(products.reshape(len(rates), -1)):
        masses = sums.masses[cell]
        total = masses.sum()
        if not total:
            continue
        parts = np.bincount(recipe.owners, own)
        if "weights" in recipe.options.parts:  # they come first, one for each component
            parts -= np.where(masses < total * weights, own[: len(weights)], 0)
        rates[cell] = parts / np.maximum(masses, least)
        # Posteriors add up to 1, so what is added to every rate goes to the rows evenly.
        unshared = own.sum() - rates[cell] @ masses
        rates[cell] += unshared / total
    return rates


def cell_members(recipe: Recipe, rows: Rows) -> list[np.ndarray]:
    """The indices of the `rows` in each cell."""
    numbered = Rows(np.arange(len(rows.values)), positions=rows.positions)
    return [cell.values for cell in recipe.cells(numbered)]
