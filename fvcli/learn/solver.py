"""One solver for every loss: Newton's method, on vectors or on their kernel.

It minimises  |W|^2 / 2 + C loss(X W + b).
Each Newton step is solved by conjugate gradients, which need only products with the data.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from fvcli.learn.losses import Hessian, Loss

TILE_VALUES = 1 << 18  # scores held at once
MAX_STEPS = 100
MAX_CONJUGATE_STEPS = 500
MAX_HALVINGS = 30
MAX_PRECONDITIONED_LENGTH = 512  # the principal axes of longer vectors cost more than they save


class Space(ABC):
    """A way to write W (F, outputs) as coefficients (size, outputs)."""

    size: int
    count: int  # of the items

    @abstractmethod
    def image(self, coefficients: np.ndarray) -> np.ndarray:
        """The array whose entrywise product with another W's coefficients sums to <W, that W>."""

    @abstractmethod
    def scores(self, image: np.ndarray, items: slice | np.ndarray) -> np.ndarray:
        """(items, outputs): x W for these items."""

    @abstractmethod
    def add(self, coefficients: np.ndarray, items: slice, factors: np.ndarray) -> None:
        """Add X' factors to W, where X holds these items' vectors."""

    def precondition(self, residual: Point, curvature: float) -> Point:
        """Nearly the inverse Hessian times `residual`, if each item had this `curvature`; or no change."""
        return residual


class Primal(Space):
    """The coefficients are W itself. This suits many short vectors."""

    def __init__(self, vectors: np.ndarray) -> None:
        self.vectors = vectors
        self.count, self.size = vectors.shape
        self._axes = np.linalg.eigh(vectors.T @ vectors) if self.size <= MAX_PRECONDITIONED_LENGTH else None

    def image(self, coefficients: np.ndarray) -> np.ndarray:
        return coefficients

    def scores(self, image: np.ndarray, items: slice | np.ndarray) -> np.ndarray:
        return self.vectors[items] @ image

    def add(self, coefficients: np.ndarray, items: slice, factors: np.ndarray) -> None:
        coefficients += self.vectors[items].T @ factors

    def precondition(self, residual: Point, curvature: float) -> Point:
        """That Hessian is 1 + curvature X'X, which is diagonal on the principal axes.

        A table's columns may differ in scale by thousands, and plain conjugate gradients then crawl.
        """
        if self._axes is None:
            return residual
        scatters, axes = self._axes
        coefficients = axes @ (axes.T @ residual.coefficients / (1 + curvature * abs(scatters[:, None])))
        return Point(coefficients, coefficients, residual.intercepts / (1 + curvature * self.count))


class Dual(Space):
    """W = X' A. The solution is always such a sum of the vectors, so only their kernel X X' is needed."""

    def __init__(self, kernel: np.ndarray) -> None:
        self.kernel = kernel
        self.count = self.size = len(kernel)

    def image(self, coefficients: np.ndarray) -> np.ndarray:
        return (self.kernel @ coefficients.astype(self.kernel.dtype)).astype(np.float64)

    def scores(self, image: np.ndarray, items: slice | np.ndarray) -> np.ndarray:
        return image[items]

    def add(self, coefficients: np.ndarray, items: slice, factors: np.ndarray) -> None:
        coefficients[items] += factors


@dataclass(frozen=True)
class Point:
    """A pair (W, b), or a direction among them. The image travels along, since it is costly to make."""

    coefficients: np.ndarray  # (size, outputs)
    image: np.ndarray  # (size, outputs)
    intercepts: np.ndarray  # (outputs,)

    @classmethod
    def zero(cls, size: int, outputs: int) -> Point:
        return cls(np.zeros((size, outputs)), np.zeros((size, outputs)), np.zeros(outputs))

    def plus(self, factor: float, other: Point) -> Point:
        return Point(
            self.coefficients + factor * other.coefficients,
            self.image + factor * other.image,
            self.intercepts + factor * other.intercepts,
        )

    def dot(self, other: Point) -> float:
        return float(np.vdot(self.coefficients, other.image) + self.intercepts @ other.intercepts)


@dataclass(frozen=True)
class Problem:
    space: Space
    loss: Loss
    strength: float  # C

    def solve(self, start: Point, tolerance: float) -> Point:
        """The minimum, to where a step promises less than `tolerance` of the objective."""
        point = start
        objective = self._objective(point)
        for _ in range(MAX_STEPS):
            gradient, hessians = self._derivatives(point)
            step = self._newton_step(gradient, hessians, objective)
            promised = -gradient.dot(step)
            for halvings in range(MAX_HALVINGS):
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

    def scores(self, point: Point) -> Iterator[tuple[slice, np.ndarray]]:
        """x W + b for every item, a tile at a time."""
        for items in self._tiles():
            yield items, self.space.scores(point.image, items) + point.intercepts

    def _tiles(self) -> list[slice]:
        count = self.space.count
        step = max(TILE_VALUES // self.loss.outputs, 1) if self.loss.separable else count
        return [slice(start, min(start + step, count)) for start in range(0, count, step)]

    def _objective(self, point: Point) -> float:
        loss = sum(self.loss.value(items, scores) for items, scores in self.scores(point))
        return float(np.vdot(point.coefficients, point.image) / 2 + self.strength * loss)

    def _derivatives(self, point: Point) -> tuple[Point, list[Hessian]]:
        """The gradient W + C X' loss', and the loss's Hessian for each tile."""
        hessians = []

        def gradients() -> Iterator[tuple[slice, np.ndarray]]:
            for items, scores in self.scores(point):
                gradient, hessian = self.loss.derivatives(items, scores)
                hessians.append(hessian)
                yield items, gradient

        return self._gather(point, gradients()), hessians

    def _curvature(self, direction: Point, hessians: list[Hessian]) -> Point:
        """The Hessian times a direction V: V + C X' loss'' X V."""
        tiles = zip(self.scores(direction), hessians, strict=True)
        return self._gather(direction, ((items, hessian(change)) for (items, change), hessian in tiles))

    def _gather(self, point: Point, by_item: Iterable[tuple[slice, np.ndarray]]) -> Point:
        """The W of `point` plus C X' factors. The intercepts, with no penalty, get only the factors."""
        coefficients = point.coefficients.copy()
        intercepts = np.zeros_like(point.intercepts)
        for items, factors in by_item:
            factors *= self.strength
            self.space.add(coefficients, items, factors)
            intercepts += factors.sum(axis=0)
        if self.loss.shift_invariant:  # nothing holds the intercepts' mean, so rounding must not push it
            intercepts -= intercepts.mean()
        return Point(coefficients, self.space.image(coefficients), intercepts)

    def _newton_step(self, gradient: Point, hessians: list[Hessian], objective: float) -> Point:
        """Solve Hessian step = -gradient: roughly while the minimum is far, and finely near it."""
        step = Point.zero(*gradient.coefficients.shape)
        residual = step.plus(-1, gradient)
        # Cut the residual's length to a tenth. The Hessian is at least 1, so the residual hides a gain of
        # at most its square: where that could be much of the objective, cut it further.
        enough = 0.01 * min(abs(residual.dot(residual)), objective)
        typical = self._typical_curvature(hessians)
        direction = eased = self.space.precondition(residual, typical)
        product = residual.dot(eased)
        for _ in range(MAX_CONJUGATE_STEPS):
            if residual.dot(residual) <= enough:
                break
            bent = self._curvature(direction, hessians)
            curvature = direction.dot(bent)
            if curvature <= 0:  # a rounded kernel can be slightly indefinite
                break
            step = step.plus(product / curvature, direction)
            residual = residual.plus(-product / curvature, bent)
            eased = self.space.precondition(residual, typical)
            before, product = product, residual.dot(eased)
            direction = eased.plus(product / before, direction)
        return step

    def _typical_curvature(self, hessians: list[Hessian]) -> float:
        """C times the mean of the Hessian's diagonal, by its product with a fixed pattern of signs."""
        random = np.random.default_rng(0)
        total = 0.0
        for items, hessian in zip(self._tiles(), hessians, strict=True):
            signs = np.sign(random.random((items.stop - items.start, self.loss.outputs)) - 0.5)
            total += np.vdot(signs, hessian(signs))
        return self.strength * max(total, 0) / (self.space.count * self.loss.outputs)
