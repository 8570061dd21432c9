"""VLAD: each row goes wholly to its nearest mean, and its offset from that mean is summed."""

from __future__ import annotations

import numpy as np

from fvcli.backends.scorer import TILE_VALUES, Scorer
from fvcli.batch import Rows
from fvcli.mixture.base import Mixture


class VladScorer(Scorer):
    """Puts the sums where the means part of a score goes, and leaves the rest zero."""

    def __init__(self, mixture: Mixture) -> None:
        super().__init__(mixture)
        # The nearest mean m has the highest x . m - m . m / 2. Centring keeps that from cancelling.
        self._centre = mixture.means.mean(axis=0)
        self._centred = mixture.means - self._centre
        self._half_squares = (self._centred**2).sum(axis=1) / 2

    @property
    def task_bytes(self) -> int:
        return 8 * (TILE_VALUES + self.mixture.means.size + 2 * self.mixture.length)

    def piece_score(self, rows: Rows) -> np.ndarray:
        means = self.mixture.means
        components, dims = means.shape
        score = np.zeros(self.mixture.length)
        if components == 1 and not means.any():  # the plain mean, whose offsets are the rows themselves
            score[1 : 1 + dims] = rows.weighted_sum()
            return score
        tiles = self._tiles(len(rows.values))
        nearest = np.concatenate([self._nearest(rows.values[tile]) for tile in tiles])
        offsets = rows.values - means[nearest]
        if rows.weights is not None:
            offsets *= rows.weights[:, None]
        entries = nearest[:, None] * dims + np.arange(dims)
        score[components : components + means.size] = np.bincount(
            entries.ravel(), offsets.ravel(), means.size
        )
        return score

    def posteriors(self, values: np.ndarray) -> np.ndarray:
        return (self._nearest(values)[:, None] == np.arange(self.mixture.components)).astype(np.float64)

    def _nearest(self, values: np.ndarray) -> np.ndarray:
        closeness = (values - self._centre) @ self._centred.T
        closeness -= self._half_squares
        return closeness.argmax(axis=1)
