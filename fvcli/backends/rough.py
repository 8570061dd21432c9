"""Every row's score under every component, quickly and roughly: enough to rank a fit's moves by."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fvcli.backends.full import FullScorer, full_scorer
from fvcli.mixture.gaussian import Diagonal, Gaussians

FLOAT32_REACH = 1e5  # squared deviations from the centre, at which float32 is off by about 0.01 nat


def rough_scorer(mixture: Gaussians) -> Callable[[np.ndarray], np.ndarray]:
    """From rows (N, D) to log(weight x density) (N, K), but for a constant."""
    if isinstance(mixture, Diagonal):
        return _diagonal_scorer(mixture)
    scorer = full_scorer(mixture)
    if isinstance(scorer, FullScorer):
        return scorer.rough_scores
    return lambda values: mixture.log_densities(values) + np.log(mixture.weights)


def _diagonal_scorer(mixture: Diagonal) -> Callable[[np.ndarray], np.ndarray]:
    """The square is expanded into one product on (u, u^2, 1), with u in the heaviest component's units."""
    centre = mixture.means[mixture.weights.argmax()]
    scale = mixture.deviations[mixture.weights.argmax()]
    means = (mixture.means - centre) / scale
    precisions = (scale / mixture.deviations) ** 2
    reaches = (means**2 * precisions).sum(axis=1)
    constants = np.log(mixture.weights) + mixture.log_peaks - reaches / 2
    coefficients = np.column_stack([means * precisions, -precisions / 2, constants]).T
    is_near = max(reaches.max(), precisions.max() ** 0.5) < FLOAT32_REACH
    rounded = coefficients.astype(np.float32) if is_near else coefficients

    def scores(values: np.ndarray) -> np.ndarray:
        u = values - centre
        u /= scale
        own = rounded if max(u.max(), -u.min()) < FLOAT32_REACH else coefficients
        u = u.astype(own.dtype, copy=False)
        return np.hstack([u, u * u, np.ones_like(u[:, :1])]) @ own

    return scores
