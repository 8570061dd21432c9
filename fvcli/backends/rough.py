"""Every row's score under every component, quickly and roughly: enough to rank a fit's moves by."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from fvcli.backends.full import FullScorer, full_scorer
from fvcli.mixture.gaussian import Diagonal, Gaussians

FLOAT32_REACH = 1e5  # squared deviations from the centre, at which float32 is off by about 0.01 nat


def rough_scorer(mixture: Gaussians) -> Callable[[np.ndarray], np.ndarray]:
    """From rows (N, D) to log(weight x density) (N, K), but for a constant."""
    if isinstance(mixture, Diagonal):
        return partial(_diagonal_scores, mixture)
    scorer = full_scorer(mixture)
    if isinstance(scorer, FullScorer):
        return scorer.rough_scores
    return lambda values: mixture.log_densities(values) + np.log(mixture.weights)


def _diagonal_scores(mixture: Diagonal, values: np.ndarray) -> np.ndarray:
    """The square is expanded into one product on (u, u^2), where u is in the heaviest component's units."""
    centre = mixture.means[mixture.weights.argmax()]
    scale = mixture.deviations[mixture.weights.argmax()]
    means = (mixture.means - centre) / scale
    precisions = (scale / mixture.deviations) ** 2
    reaches = (means**2 * precisions).sum(axis=1)
    u = (values - centre) / scale
    small = max(reaches.max(), precisions.max() ** 0.5, np.abs(u).max()) < FLOAT32_REACH
    dtype: type = np.float32 if small else np.float64
    terms: np.ndarray = np.concatenate([u, u * u], axis=1, dtype=dtype)
    scores = terms @ np.concatenate([means * precisions, -precisions / 2], axis=1, dtype=dtype).T
    scores += (np.log(mixture.weights) + mixture.log_peaks - reaches / 2).astype(dtype)
    return scores
