"""Kullback-Leibler divergence between two models, and its second-order approximation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import astuple
from typing import Any

import numpy as np

from fvcli.batch import Rows
from fvcli.errors import FvError, listing
from fvcli.mixture.base import Mixture
from fvcli.mixture.gaussian import Diagonal
from fvcli.mixture.model import Model
from fvcli.mixture.moments import Moments, total
from fvcli.mixture.quadrature import nodes

Advance = Callable[[int], object]  # is told of the points done
LogDensity = Callable[[np.ndarray], np.ndarray]  # (N,) of rows (N, D), in float64
DensityOf = Callable[[Mixture], LogDensity]  # a backend has a faster one than the family's own formulas
PIECE_ROWS = 2048
STEP = 1e-5  # of the way from one model to the other, for a slope by central differences


def kullback_leibler(
    first: Mixture, second: Mixture, samples: int, seed: int, density_of: DensityOf, advance: Advance
) -> dict[str, Any]:
    """KL(first || second) in nats a row. None stands for infinity."""
    if first.discrete and (first.means[:, ~second.means.any(axis=0)] > 0).any():
        return {"kl": None, "standard_error": 0.0, "method": "closed form"}  # counts that `second` rules out
    if first.components == second.components == 1:
        # Rounding can leave the divergence of equal models just under zero.
        return {
            "kl": max(_closed_forms(first).divergence(first, second), 0.0),
            "standard_error": 0.0,
            "method": "closed form",
        }
    random = np.random.default_rng(seed)
    count = samples // 2
    mean = 0.0
    variance = 0.0
    p, q = density_of(first), density_of(second)
    for source in (first, second):
        terms = total(_terms(p, q, values, advance) for values in _draws(source, count, random))
        mean += terms.mean.item() / 2
        variance += terms.scatter.item() / (count - 1) / count / 4
    return {"kl": mean, "standard_error": variance**0.5, "method": "monte carlo"}


def _draws(mixture: Mixture, count: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    for k, share in enumerate(random.multinomial(count, mixture.weights)):
        for start in range(0, share, PIECE_ROWS):
            yield mixture.sample(k, random.standard_normal((min(PIECE_ROWS, share - start), mixture.dims)))


def _terms(p: LogDensity, q: LogDensity, values: np.ndarray, advance: Advance) -> Moments:
    """The moments of (p log(p / q) - p + q) / m at `values`, where m = (p + q) / 2.

    Its mean under m is the divergence. Unlike log(p / q) it is never negative, and it shrinks with the
    square of the models' distance, so near models get a small error too.
    """
    log_ratio = p(values) - q(values)
    lean = np.tanh(log_ratio / 2)  # (p - q) / (p + q)
    advance(len(values))
    return Moments.of_rows(Rows(((1 + lean) * log_ratio - 2 * lean)[:, None]), full=False)


def quadratic_form(
    first: Mixture, second: Mixture, samples: int, density_of: DensityOf, advance: Advance
) -> float | None:
    """d' I d / 2 with the information of `first`, or None for models of different shapes.

    d' I d is the mean square of d' U, the slope of the log-density along d. No matrix is needed.
    """
    if type(first) is not type(second) or first.components != second.components:
        return None
    if first.components == 1:
        return _closed_forms(first).quadratic(first, second)
    ahead = density_of(first.towards(second, STEP))
    behind = density_of(first.towards(second, -STEP))
    mean_square = 0.0
    for values, weights, _ in nodes(first, samples):
        slope = (ahead(values) - behind(values)) / (2 * STEP)
        mean_square += float(slope**2 @ np.asarray(weights))
        advance(len(values))
    return mean_square / 2


class _Gaussian:
    """The closed forms for one component."""

    @staticmethod
    def divergence(first: Mixture, second: Mixture) -> float:
        """(tr(S2^-1 S1) - D + gap' S2^-1 gap - log det(S2^-1 S1)) / 2, through the Cholesky factors."""
        gap = first.means[0] - second.means[0]
        if isinstance(first, Diagonal) and isinstance(second, Diagonal):
            ratio = diagonal = first.deviations[0] / second.deviations[0]
            gap = gap / second.deviations[0]
        else:
            factor = np.linalg.cholesky(second.covariance(0))
            ratio = np.linalg.solve(factor, np.linalg.cholesky(first.covariance(0)))
            diagonal = ratio.diagonal()
            gap = np.linalg.solve(factor, gap)
        return float(((ratio**2).sum() - first.dims + gap @ gap) / 2 - np.log(diagonal).sum())

    @staticmethod
    def quadratic(first: Mixture, second: Mixture) -> float:
        """(gap' S^-1 gap + tr((S^-1 dS)^2) / 2) / 2, where dS is the slope of the covariance along d."""
        gap = second.means[0] - first.means[0]
        if isinstance(first, Diagonal) and isinstance(second, Diagonal):
            gap = gap / first.deviations[0]
            change = 2 * (second.deviations[0] / first.deviations[0] - 1)
        else:
            # The covariance is a square of parameters, so a central difference is exact at any step.
            slope = first.towards(second, 0.5).covariance(0) - first.towards(second, -0.5).covariance(0)
            factor = np.linalg.cholesky(first.covariance(0))
            change = np.linalg.solve(factor, np.linalg.solve(factor, slope).T)
            gap = np.linalg.solve(factor, gap)
        return float(gap @ gap + (change**2).sum() / 2) / 2


class _Poisson:
    """The same for counts."""

    @staticmethod
    def divergence(first: Mixture, second: Mixture) -> float:
        from scipy.special import kl_div

        return float(kl_div(first.means, second.means).sum())

    @staticmethod
    def quadratic(first: Mixture, second: Mixture) -> float:
        """A rate's information is 1 / rate. A rate of 0 has no score."""
        seen = first.means > 0
        return float(((second.means - first.means)[seen] ** 2 / first.means[seen]).sum() / 2)


def _closed_forms(mixture: Mixture) -> type[_Gaussian | _Poisson]:
    return _Poisson if mixture.discrete else _Gaussian


def divergence_bytes(first: Mixture, second: Mixture, samples: int) -> int:
    """What `kullback_leibler` and `quadratic_form` hold."""
    components = max(first.components, second.components)
    dims = first.dims
    model = components * dims * (dims if first.full or second.full else 1)
    # Four models, each with its factors and their temporaries; and a piece's rows and densities with theirs.
    values = 20 * model + 4 * PIECE_ROWS * (dims + components)
    if components > 1:
        values += 2 * 2 * samples // components * dims  # the nodes, rounded up to a power of 2, and a copy
    return 8 * values


def require_one_space(first: Model, second: Model) -> None:
    if first.mixture.dims != second.mixture.dims:
        cause = f"the models have {first.mixture.dims} and {second.mixture.dims} dimensions"
        raise FvError(cause, "Compare models of the same descriptors.")
    if first.mixture.discrete != second.mixture.discrete:
        cause = "a model of counts and one of real numbers have no divergence"
        raise FvError(cause, "Compare models of one family.")
    if not all(map(np.array_equal, astuple(first.preprocess), astuple(second.preprocess))):
        remedy = "Fit the second from the first with --init, which keeps the preprocessing."
        raise FvError(
            "the models differ in --arcsinh, --root, --pca or --positions, so their spaces differ", remedy
        )
    if first.columns != second.columns and set(first.columns) & set(second.columns):
        cause = f"the models have the columns {listing(first.columns)} and {listing(second.columns)}"
        raise FvError(cause, "Fit both with the same --columns, or the second from the first with --init.")
