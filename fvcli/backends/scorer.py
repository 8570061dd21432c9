"""What a backend offers: the moments and the scores of rows under one mixture."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from fvcli.core.gaussian import Diagonal
from fvcli.core.mixture import Mixture
from fvcli.core.moments import Moments, Rows, total
from fvcli.core.vectors import residual_sums

SLICE_VALUES = 1 << 21  # posteriors held at once


class Scorer:
    """The family's own formulas in float64, for any model. The backends speed up the diagonal case."""

    def __init__(self, mixture: Mixture, temperature: float = 1.0) -> None:
        self.mixture = mixture
        self.temperature = temperature

    def moments(self, batches: Iterable[Rows]) -> Moments:
        """The moments of all the batches together."""
        return total(self.batch_moments(rows) for rows in batches)

    def scores(self, pieces: Iterable[Rows]) -> Iterator[np.ndarray]:
        """For each piece, the sum over its rows of I^(-1/2) U."""
        return map(self.piece_score, pieces)

    def batch_moments(self, rows: Rows) -> Moments:
        step = max(SLICE_VALUES // self.mixture.components, 1)
        starts = range(0, len(rows.values), step)
        return total(self.mixture.moments(rows.take(slice(at, at + step)), self.temperature) for at in starts)

    def piece_score(self, rows: Rows) -> np.ndarray:
        return self.mixture.score(self.batch_moments(rows))

    def improve(self, score: np.ndarray, out: np.ndarray) -> bool:
        """Write the signed square root of `score` at unit length, if there is a fused way to do it."""
        return False


class VladScorer(Scorer):
    """Puts VLAD's residual sums where the means part of a score goes."""

    def piece_score(self, rows: Rows) -> np.ndarray:
        score, means = np.zeros(self.mixture.length), self.mixture.means
        score[len(means) :][: means.size] = residual_sums(means, rows).ravel()
        return score


def in_float32_range(mixture: Diagonal) -> bool:
    """Whether squares in the data's units stay far from overflow and underflow."""
    return bool(mixture.deviations.min() > 1e-10 and mixture.deviations.max() < 1e10)


def trustworthy(moments: Moments, mixture: Diagonal) -> bool:
    """Whether float32 gave these moments without overflow, and without cancelling their scatter,
    which happens when the rows lie close together and far from their component's mean."""
    scatter = moments.scatter.sum(axis=0)
    if not np.isfinite(moments.log_likelihood + scatter.sum()):
        return False
    moved = moments.mass @ (moments.mean - mixture.means) ** 2
    return bool((moved <= np.maximum(100 * scatter, 1e-8 * (moments.mass @ mixture.variances))).all())
