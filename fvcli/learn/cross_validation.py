"""Choosing the penalty by cross-validation, for vectors with mean 0 and a total variance of 1."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fvcli.learn.losses import Figures, Loss
from fvcli.learn.solver import Point, Problem, Space
from fvcli.learn.splits import Split

STRENGTHS = 10.0 ** np.arange(-2, 6)  # the values of C to try
ROUGH = 1e-3  # a tolerance that is enough to rank the values of C
MIN_GAIN = 1e-3  # nats an item: a larger C must gain this much to be worth the longer fit


class FoldFit(NamedTuple):
    """A fold's fit at one C."""

    point: Point
    loss: float  # of its held-out items, summed


class Choice(NamedTuple):
    strength: float
    figures: Figures  # on the held-out items
    start: Point  # near the solution on all the items


@dataclass(frozen=True)
class CrossValidation:
    space: Space
    loss: Loss
    splits: list[Split]

    def choose(self, run: Callable[..., Iterator[FoldFit]], advance: Callable[[int], object]) -> Choice:
        """The C with the least held-out loss. `run` maps a function over a list, perhaps in threads."""
        count = len(self.loss)
        points = [Point.zero(self.space.size, self.loss.outputs)] * len(self.splits)
        least_loss = np.inf
        for strength in STRENGTHS[count / self.loss.outputs * STRENGTHS >= self.loss.min_pull]:
            # Each fold starts from its solution at the last C.
            fits = list(run(partial(self._fit, strength), list(zip(self.splits, points, strict=True))))
            advance(1)
            points = [fit.point for fit in fits]
            loss = sum(fit.loss for fit in fits) / count
            if loss > least_loss + self.loss.max_rise:  # the loss falls and then rises, so the best is behind
                break
            if loss <= least_loss - MIN_GAIN:
                least_loss, best_strength, best_points = loss, float(strength), points
        return Choice(best_strength, self._figures(best_points), _mean(best_points))

    def _fit(self, strength: float, fold: tuple[Split, Point]) -> FoldFit:
        split, start = fold
        problem = Problem(self.space, self._only(split.train), strength)
        point = problem.solve(start, ROUGH)
        held_out = self._only(split.test)
        return FoldFit(point, sum(held_out.value(items, scores) for items, scores in problem.scores(point)))

    def _only(self, items: np.ndarray) -> Loss:
        weights = np.zeros(len(self.loss))
        weights[items] = self.loss.weights[items]
        return replace(self.loss, weights=weights)

    def _figures(self, points: list[Point]) -> Figures:
        """The loss's first figure: its mean over the folds, by their sizes."""
        values = []
        sizes = []
        for split, point in zip(self.splits, points, strict=True):
            scores = self.space.scores(point.image, split.test) + point.intercepts
            name, value = self.loss.take(split.test).headline(scores)
            if value is not None:
                values.append(value)
                sizes.append(len(split.test))
        return {name: float(np.average(values, weights=sizes)) if values else None}


def _mean(points: list[Point]) -> Point:
    mean = Point.zero(*points[0].coefficients.shape)
    for point in points:
        mean = mean.plus(1 / len(points), point)
    return mean
