"""Choosing logistic regression's C by cross-validation, for vectors with mean 0 and a total variance of 1."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fvcli.learn.logistic import Point, Problem, Space, tiles_of_scores
from fvcli.learn.splits import Split
from fvcli.mixture.base import softmax

FOLDS = 5
STRENGTHS = 10.0 ** np.arange(-2, 6)  # the values of C to try
# A class pulls on the solution with C times its items. Under this pull every probability is nearly flat.
LEAST_PULL = 10
ROUGH = 1e-3  # a tolerance that is enough to rank the values of C
LEAST_GAIN = 1e-3  # nats an item: a larger C must gain this much to be worth the longer fit


class Trial(NamedTuple):
    """A fold's fit at one C."""

    point: Point
    loss: float  # the weighted -log p of its held-out items, summed
    right: int  # how many of them it gets right


class Choice(NamedTuple):
    strength: float
    accuracy: float
    start: Point  # near the solution on all the items


@dataclass(frozen=True)
class CrossValidation:
    space: Space
    targets: np.ndarray  # (items,) each one's class
    weights: np.ndarray  # (items,) with mean 1
    splits: list[Split]

    def choose(self, run: Callable[..., Iterator[Trial]], advance: Callable[[int], object]) -> Choice:
        """The C with the least held-out log loss. `run` maps a function over a list, perhaps in threads."""
        classes = int(self.targets.max()) + 1
        count = len(self.targets)
        points = [Point.zero(self.space.size, classes)] * len(self.splits)
        least_loss = np.inf
        for strength in STRENGTHS[count / classes * STRENGTHS >= LEAST_PULL]:
            # Each fold starts from its solution at the last C.
            trials = list(run(partial(self._try, strength), list(zip(self.splits, points, strict=True))))
            advance(1)
            loss = sum(trial.loss for trial in trials) / count
            if loss > least_loss - LEAST_GAIN:  # the loss falls and then rises, so the best is behind
                break
            least_loss = loss
            points = [trial.point for trial in trials]
            best = Choice(float(strength), sum(trial.right for trial in trials) / count, _mean(points))
        return best

    def _try(self, strength: float, fold: tuple[Split, Point]) -> Trial:
        split, start = fold
        costs = strength * self.weights
        costs[split.test] = 0
        point = Problem(self.space, self.targets, costs).solve(start, ROUGH)
        loss = 0.0
        right = 0
        for items, scores in tiles_of_scores(self.space, point):
            held_out = costs[items] == 0
            scores = scores[held_out]
            truth = self.targets[items][held_out]
            losses = softmax(scores)[1] - scores[np.arange(len(truth)), truth]
            loss += float(self.weights[items][held_out] @ losses)
            right += int((scores.argmax(axis=1) == truth).sum())
        return Trial(point, loss, right)


def _mean(points: list[Point]) -> Point:
    mean = Point.zero(*points[0].coefficients.shape)
    for point in points:
        mean = mean.plus(1 / len(points), point)
    return mean
