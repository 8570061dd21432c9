"""Mixtures of independent Poisson counts. The rates are the means, and there is no variances part."""

from __future__ import annotations

import numpy as np

from fvcli.mixture.base import Mixture
from fvcli.mixture.moments import Moments


def log_factorials(values: np.ndarray) -> np.ndarray:
    """(N,): the sum of log(x!) along each row."""
    from scipy.special import gammaln

    return gammaln(np.asarray(values, np.float64) + 1).sum(axis=1)


class Poisson(Mixture):
    name = "poisson"
    discrete = True

    def __init__(self, weights: np.ndarray, means: np.ndarray) -> None:
        super().__init__(weights, means)
        # A count where the rate is 0 is as unlikely as float64 can say, and has no score.
        self.log_rates = np.log(np.maximum(means, np.finfo(np.float64).tiny))
        self._precisions = np.divide(1, np.sqrt(means), out=np.zeros_like(means), where=means > 0)

    @classmethod
    def estimate(cls, moments: Moments, floor: np.ndarray) -> tuple[Mixture, int]:
        return cls(moments.mass / moments.mass.sum(), moments.mean), 0

    def arrays(self) -> dict[str, np.ndarray]:
        return {"weights": self.weights, "rates": self.means}

    def covariance(self, k: int) -> np.ndarray:
        return np.diag(self.means[k])

    def log_densities(self, values: np.ndarray) -> np.ndarray:
        return values @ self.log_rates.T - self.means.sum(axis=1) - log_factorials(values)[:, None]

    def sample(self, k: int, normals: np.ndarray) -> np.ndarray:
        from scipy.special import ndtr
        from scipy.stats import poisson

        # Through the normal's quantiles, so that quasi-random points stay even. ppf(1) would be infinite.
        return poisson.ppf(ndtr(normals.clip(-7, 7)), self.means[k])

    def towards(self, other: Mixture, step: float) -> Mixture:
        rates = np.maximum(self.means + step * (other.means - self.means), 0)
        return Poisson(self._weights_towards(other, step), rates)

    def spread_entries(self, columns: np.ndarray) -> np.ndarray:
        return columns[:0]

    def _standard_sums(self, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
        """log p = x log(rate) - rate + constant has the slope (x - rate) / rate, of variance 1 / rate."""
        means = moments.mass[..., None] * (moments.mean - self.means) * self._precisions
        return means, means[..., :0]

    def _to_gradient(self, means: np.ndarray, spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return means * self._precisions, spreads
