"""Conjugate Bayesian estimates. Every prior is worth `prior_count` rows at `prior_mean`."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import stats

from fvcli.core.fit_options import MleOptions
from fvcli.core.gaussian import GAUSSIANS
from fvcli.core.mixture import Mixture
from fvcli.core.moments import total
from fvcli.core.poisson import Poisson
from fvcli.core.tallies import Tally, as_matrix
from fvcli.errors import FvError


def posteriors(tallies: list[Tally], options: MleOptions) -> tuple[list[dict[str, Any]], Mixture]:
    """Each class's posterior, MAP estimate and credible intervals, and the model of the MAP estimates.

    What the options leave open is taken from all classes together, so that it follows the data's units.
    """
    pooled = Tally(total(tally.moments for tally in tallies))
    dims = len(pooled.mean)
    if options.prior_mean and len(options.prior_mean) not in (1, dims):
        raise FvError(
            f"--prior-mean has {len(options.prior_mean)} values for {dims} columns", f"Give 1 or {dims}."
        )
    mean = np.broadcast_to(options.prior_mean or pooled.mean, dims)
    tails = np.array([1 - options.credible, 1 + options.credible]) / 2
    priors = np.array([tally.count for tally in tallies]) / pooled.count
    if options.family == "poisson":
        entries = [_gamma(tally, mean, options.prior_count, tails) for tally in tallies]
        return entries, Poisson(priors, np.stack([entry["map"]["rate"] for entry in entries]))
    if options.known_covariance:
        known = as_matrix(options.known_covariance, dims, "--known-covariance")
        entries = [_normal(tally, mean, options.prior_count, known, tails) for tally in tallies]
    else:
        guess = np.diag(pooled.scatter.diagonal() / pooled.count)
        if options.prior_covariance:
            guess = as_matrix(options.prior_covariance, dims, "--prior-covariance")
        elif not guess.diagonal().all():
            raise FvError("a constant column gives the prior no scale", "Give --prior-covariance.")
        entries = [_normal_inverse_wishart(tally, mean, guess, options, tails) for tally in tallies]
    family = GAUSSIANS[options.covariance]
    means, covariances = (
        np.stack([entry["map"][key] for entry in entries]) for key in ("mean", "covariance")
    )
    return entries, family(
        priors, means, covariances if family.full else covariances.diagonal(axis1=1, axis2=2)
    )


def _gamma(tally: Tally, mean: np.ndarray, prior_count: float, tails: np.ndarray) -> dict[str, Any]:
    if (mean <= 0).any():
        raise FvError("a gamma prior needs a mean above 0 in every column", "Give such a --prior-mean.")
    shape, rate = prior_count * mean + tally.count * tally.mean, prior_count + tally.count
    return {
        "posterior": {"distribution": "gamma", "shape": shape, "rate": rate},
        "map": {"rate": np.maximum(shape - 1, 0) / rate},
        "credible_intervals": {"rate": stats.gamma.ppf(tails, shape[:, None]) / rate},
    }


def _updated_mean(tally: Tally, mean: np.ndarray, prior_count: float) -> tuple[np.ndarray, float]:
    count = prior_count + tally.count
    return tally.mean + (mean - tally.mean) * prior_count / count, count


def _normal(
    tally: Tally, mean: np.ndarray, prior_count: float, known: np.ndarray, tails: np.ndarray
) -> dict[str, Any]:
    centre, count = _updated_mean(tally, mean, prior_count)
    widths = np.outer(np.sqrt(known.diagonal() / count), stats.norm.ppf(tails))
    return {
        "posterior": {"distribution": "normal", "mean": centre, "covariance": known / count},
        "map": {"mean": centre, "covariance": known},
        "credible_intervals": {"mean": centre[:, None] + widths},
    }


def _normal_inverse_wishart(
    tally: Tally, mean: np.ndarray, guess: np.ndarray, options: MleOptions, tails: np.ndarray
) -> dict[str, Any]:
    """The prior's covariance has mean `guess`. A diagonal model is one such prior for each column."""
    full = options.covariance == "full"
    dims = len(mean) if full else 1
    prior_dof = options.prior_dof or dims + 2
    if prior_dof <= dims + 1:
        raise FvError(f"--prior-dof must be above {dims + 1} for the prior to have a mean", "Raise it.")
    centre, count = _updated_mean(tally, mean, options.prior_count)
    gap, dof = tally.mean - mean, prior_dof + tally.count
    scale = guess * (prior_dof - dims - 1) + tally.scatter
    scale += np.outer(gap, gap) * options.prior_count * tally.count / count
    scale = scale if full else np.diag(scale.diagonal())
    # Alone, each mean has a Student distribution and each variance an inverse gamma.
    own_dof = dof - dims + 1
    widths = np.outer(np.sqrt(scale.diagonal() / (count * own_dof)), stats.t.ppf(tails, own_dof))
    variances = np.outer(scale.diagonal() / 2, stats.invgamma.ppf(tails, own_dof / 2))
    posterior = {"distribution": "normal-inverse-wishart", "mean": centre, "count": count, "dof": dof}
    return {
        "posterior": {**posterior, "scale": scale},
        "map": {"mean": centre, "covariance": scale / (dof + dims + 2)},
        "credible_intervals": {"mean": centre[:, None] + widths, "variance": variances},
    }
