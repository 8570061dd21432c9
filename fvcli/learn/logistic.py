"""Multinomial logistic regression by Newton's method, on vectors or on their kernel.

It minimises  |W|^2 / 2 + C sum_i weight_i (-log p_i[class_i]),  where p_i = softmax(x_i W + b).
Each Newton step is solved by conjugate gradients, which need only products with the data.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fvcli.mixture.base import softmax

TILE_VALUES = 1 << 18  # class scores held at once
MOST_STEPS = 100
MOST_CONJUGATE_STEPS = 500
MOST_HALVINGS = 30


class Space(ABC):
    """A way to write W (F, classes) as coefficients (size, classes)."""

    size: int
    count: int  # of the items

    @abstractmethod
    def image(self, coefficients: np.ndarray) -> np.ndarray:
        """The array whose entrywise product with another W's coefficients sums to <W, that W>."""

    @abstractmethod
    def scores(self, image: np.ndarray, items: slice) -> np.ndarray:
        """(items, classes): x W for these items."""

    @abstractmethod
    def add(self, coefficients: np.ndarray, items: slice, factors: np.ndarray) -> None:
        """Add X' factors to W, where X holds these items' vectors."""


class Primal(Space):
    """The coefficients are W itself. This suits many short vectors."""

    def __init__(self, vectors: np.ndarray) -> None:
        self.vectors = vectors
        self.count, self.size = vectors.shape

    def image(self, coefficients: np.ndarray) -> np.ndarray:
        return coefficients

    def scores(self, image: np.ndarray, items: slice) -> np.ndarray:
        return self.vectors[items] @ image

    def add(self, coefficients: np.ndarray, items: slice, factors: np.ndarray) -> None:
        coefficients += self.vectors[items].T @ factors


class Dual(Space):
    """W = X' A. The solution is always such a sum of the vectors, so only their kernel X X' is needed."""

    def __init__(self, kernel: np.ndarray) -> None:
        self.kernel = kernel
        self.count = self.size = len(kernel)

    def image(self, coefficients: np.ndarray) -> np.ndarray:
        return (self.kernel @ coefficients.astype(self.kernel.dtype)).astype(np.float64)

    def scores(self, image: np.ndarray, items: slice) -> np.ndarray:
        return image[items]

    def add(self, coefficients: np.ndarray, items: slice, factors: np.ndarray) -> None:
        coefficients[items] += factors


@dataclass(frozen=True)
class Point:
    """A pair (W, b), or a direction among them. The image travels along, since it is costly to make."""

    coefficients: np.ndarray  # (size, classes)
    image: np.ndarray  # (size, classes)
    intercepts: np.ndarray  # (classes,)

    @classmethod
    def zero(cls, size: int, classes: int) -> Point:
        return cls(np.zeros((size, classes)), np.zeros((size, classes)), np.zeros(classes))

    def plus(self, factor: float, other: Point) -> Point:
        return Point(
            self.coefficients + factor * other.coefficients,
            self.image + factor * other.image,
            self.intercepts + factor * other.intercepts,
        )

    def dot(self, other: Point) -> float:
        return float(np.vdot(self.coefficients, other.image) + self.intercepts @ other.intercepts)


def tiles_of_scores(space: Space, point: Point) -> Iterator[tuple[slice, np.ndarray]]:
    """x W + b for every item, a tile at a time."""
    step = max(TILE_VALUES // len(point.intercepts), 1)
    for start in range(0, space.count, step):
        items = slice(start, start + step)
        yield items, space.scores(point.image, items) + point.intercepts


@dataclass(frozen=True)
class Problem:
    space: Space
    targets: np.ndarray  # (items,) each one's class
    costs: np.ndarray  # (items,) C times each one's weight; 0 for an item that is held out

    def solve(self, start: Point, tolerance: float) -> Point:
        """The minimum, to where a step promises less than `tolerance` of the objective."""
        point = start
        objective = self._objective(point)
        for _ in range(MOST_STEPS):
            gradient, chances = self._gradient(point)
            step = self._newton_step(gradient, chances, objective)
            promised = -gradient.dot(step)
            for halvings in range(MOST_HALVINGS):
                length = 0.5**halvings
                trial = point.plus(length, step)
                reached = self._objective(trial)
                if reached <= objective - 1e-4 * length * promised:  # Armijo's rule
                    break
            else:
                return point  # only rounding is left to gain
            point = trial
            objective = reached
            if promised <= tolerance * objective:
                break
        return point

    def _objective(self, point: Point) -> float:
        total = np.vdot(point.coefficients, point.image) / 2
        for items, scores in tiles_of_scores(self.space, point):
            own = scores[np.arange(len(scores)), self.targets[items]]
            total += self.costs[items] @ (softmax(scores)[1] - own)
        return float(total)

    def _gradient(self, point: Point) -> tuple[Point, np.ndarray]:
        """W + X' cost (p - y), and the probabilities p (items, classes)."""
        # They shape only the Newton steps, not the minimum, so float32 is enough.
        chances = np.empty((self.space.count, len(point.intercepts)), np.float32)

        def errors() -> Iterator[tuple[slice, np.ndarray]]:
            for items, scores in tiles_of_scores(self.space, point):
                excess = softmax(scores)[0]
                chances[items] = excess
                excess[np.arange(len(excess)), self.targets[items]] -= 1
                yield items, excess

        return self._gather(point, errors()), chances

    def _curvature(self, direction: Point, chances: np.ndarray) -> Point:
        """The Hessian times a direction V: V + X' cost (diag(p) - p p') X V."""

        def changes() -> Iterator[tuple[slice, np.ndarray]]:
            for items, scores in tiles_of_scores(self.space, direction):
                p = chances[items].astype(np.float64)
                # Dividing by the sum of p undoes its rounding, which could make the curvature negative.
                scores -= (np.einsum("nc,nc->n", p, scores) / np.einsum("nc->n", p))[:, None]
                yield items, p * scores

        return self._gather(direction, changes())

    def _gather(self, point: Point, by_item: Iterator[tuple[slice, np.ndarray]]) -> Point:
        """The W of `point` plus X' cost factors. The intercepts, with no penalty, get only the factors."""
        coefficients = point.coefficients.copy()
        intercepts = np.zeros_like(point.intercepts)
        for items, factors in by_item:
            factors *= self.costs[items, None]
            self.space.add(coefficients, items, factors)
            intercepts += factors.sum(axis=0)
        # Adding one number to every intercept changes nothing, so rounding must not push that way.
        return Point(coefficients, self.space.image(coefficients), intercepts - intercepts.mean())

    def _newton_step(self, gradient: Point, chances: np.ndarray, objective: float) -> Point:
        """Solve Hessian step = -gradient: roughly while the minimum is far, and finely near it."""
        step = Point.zero(*gradient.coefficients.shape)
        residual = direction = step.plus(-1, gradient)
        squared = residual.dot(residual)
        # Cut the residual's length to a tenth. The Hessian is at least 1, so the residual hides a gain of
        # at most its square: where that could be much of the objective, cut it further.
        enough = 0.01 * min(abs(squared), objective)
        for _ in range(MOST_CONJUGATE_STEPS):
            if squared <= enough:
                break
            bent = self._curvature(direction, chances)
            curvature = direction.dot(bent)
            if curvature <= 0:  # a rounded kernel can be slightly indefinite
                break
            step = step.plus(squared / curvature, direction)
            residual = residual.plus(-squared / curvature, bent)
            before = squared
            squared = residual.dot(residual)
            direction = residual.plus(squared / before, direction)
        return step
