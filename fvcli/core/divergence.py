"""Kullback-Leibler divergence between two models, and its second-order approximation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fvcli.core.mixture import Mixture
from fvcli.core.quadrature import BATCH, nodes

Advance = Callable[[int], object]  # is told of the points done


def kullback_leibler(
    first: Mixture, second: Mixture, samples: int, seed: int, advance: Advance
) -> dict[str, Any]:
    """KL(first || second) in nats a row. None stands for infinity."""
    if first.discrete and (first.means[:, ~second.means.any(axis=0)] > 0).any():
        return {"kl": None, "standard_error": 0.0, "method": "closed form"}
    if first.components == second.components == 1:
        exact = _poisson if first.discrete else _gaussian
        return {"kl": max(exact(first, second), 0.0), "standard_error": 0.0, "method": "closed form"}
    random = np.random.default_rng(seed)
    halves = [_terms(source, first, second, samples // 2, random, advance) for source in (first, second)]
    return {
        "kl": float(sum(half.mean() for half in halves) / 2),
        "standard_error": float(np.sqrt(sum(half.var(ddof=1) / len(half) for half in halves)) / 2),
        "method": "monte carlo",
    }


def _gaussian(first: Mixture, second: Mixture) -> float:
    own, other = (np.linalg.cholesky(model.covariance(0)) for model in (first, second))
    ratio, gap = np.linalg.solve(other, own), np.linalg.solve(other, first.means[0] - second.means[0])
    return float(((ratio**2).sum() - first.dims + gap @ gap) / 2 - np.log(ratio.diagonal()).sum())


def _poisson(first: Mixture, second: Mixture) -> float:
    from scipy.special import kl_div

    return float(kl_div(first.means, second.means).sum())


def _terms(
    source: Mixture, p: Mixture, q: Mixture, count: int, random: np.random.Generator, advance: Advance
) -> np.ndarray:
    """(p log(p / q) - p + q) / m at draws from `source`, where m = (p + q) / 2.

    Its mean under m is the divergence. Unlike log(p / q) it is never negative, and it shrinks with the
    square of the models' distance, so near models get a small error too.
    """
    terms = []
    for k, share in enumerate(random.multinomial(count, source.weights)):
        for start in range(0, share, BATCH):
            values = source.sample(k, random.standard_normal((min(BATCH, share - start), source.dims)))
            log_ratio = p.posteriors(values)[1] - q.posteriors(values)[1]
            lean = np.tanh(log_ratio / 2)  # (p - q) / (p + q)
            terms.append((1 + lean) * log_ratio - 2 * lean)
            advance(len(values))
    return np.concatenate(terms)


def quadratic_form(first: Mixture, second: Mixture, samples: int, advance: Advance) -> float | None:
    """d' I d / 2 with the information of `first`, or None for models of different shapes.

    d' I d is the mean square of d' U, the slope of the log-density along d. No matrix is needed.
    """
    if type(first) is not type(second) or first.components != second.components:
        return None
    step = 1e-5
    ahead, behind, total = first.towards(second, step), first.towards(second, -step), 0.0
    for values, weights, _ in nodes(first, samples):
        slope = (ahead.posteriors(values)[1] - behind.posteriors(values)[1]) / (2 * step)
        total += float(slope**2 @ np.asarray(weights))
        advance(len(values))
    return total / 2
