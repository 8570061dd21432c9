"""Moments by class, and the maximum-likelihood estimates that follow from them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fvcli.core.fit_options import MleOptions
from fvcli.core.gaussian import GAUSSIANS, LOG_2PI
from fvcli.core.mixture import Mixture
from fvcli.core.model import criteria
from fvcli.core.moments import Moments, Rows
from fvcli.core.poisson import Poisson, log_factorials
from fvcli.errors import FvError, listing

SINGULAR = 1e-13  # the least eigenvalue of a correlation matrix, per dimension, that counts as above zero


@dataclass(frozen=True)
class Tally:
    """One class's moments, and for counts the sum of log(x!) that their likelihood needs."""

    moments: Moments
    log_factorials: float = 0.0

    @classmethod
    def of(cls, rows: Rows, options: MleOptions) -> Tally:
        if options.family == "gaussian":
            return cls(Moments.of_rows(rows, full=options.covariance in ("full", "shared")))
        terms = log_factorials(rows.values) * (1 if rows.weights is None else rows.weights)
        return cls(Moments.of_rows(rows, full=False), float(terms.sum()))

    def __add__(self, other: Tally) -> Tally:
        return Tally(self.moments + other.moments, self.log_factorials + other.log_factorials)

    @property
    def count(self) -> float:
        return float(self.moments.mass[0])

    @property
    def mean(self) -> np.ndarray:
        return self.moments.mean[0]

    @property
    def scatter(self) -> np.ndarray:
        """(D, D), with zeros where only the diagonal was kept."""
        return self.moments.scatter[0] if self.moments.full else np.diag(self.moments.scatter[0])


def combine(parts: Iterable[dict[str, Tally]]) -> dict[str, Tally]:
    tallies: dict[str, Tally] = {}
    for part in parts:
        for label, tally in part.items():
            tallies[label] = tallies[label] + tally if label in tallies else tally
    return tallies


def as_matrix(values: tuple[float, ...], dims: int, option: str) -> np.ndarray:
    """A covariance from one variance, D variances or D x D values."""
    if len(values) not in (1, dims, dims * dims):
        raise FvError(
            f"{option} has {len(values)} values, and the data has {dims} columns",
            f"Give 1 variance, {dims} variances or the {dims * dims} values of the matrix.",
        )
    matrix = np.reshape(values, (dims, dims)) if len(values) == dims * dims else np.eye(dims) * values
    if not np.allclose(matrix, matrix.T, atol=0) or singularity(matrix):
        raise FvError(f"{option} is not symmetric and positive definite", "Check its values.")
    return matrix


def singularity(covariance: np.ndarray, degrees: float = np.inf) -> str | None:
    """Why `covariance`, which rests on `degrees` independent rows, has no inverse; None if it has one."""
    variances, dims = covariance.diagonal(), len(covariance)
    if (variances <= 0).any():
        return (
            "too few rows" if degrees < 1 else f"constant columns: {listing(np.flatnonzero(variances <= 0))}"
        )
    deviations = np.sqrt(variances)
    if np.linalg.eigvalsh(covariance / np.outer(deviations, deviations))[0] > SINGULAR * dims:
        return None
    return f"too few rows for {dims} columns" if degrees < dims else "some columns are combinations of others"


def estimate(tallies: dict[str, Tally], options: MleOptions) -> tuple[dict[str, Any], Mixture]:
    """mle's report and its model. The classes keep the order of `tallies`."""
    counts = np.array([tally.count for tally in tallies.values()])
    priors, means = counts / counts.sum(), np.stack([tally.mean for tally in tallies.values()])
    mixture: Mixture
    if options.family == "poisson":
        classes, shared, mixture = [_poisson(tally) for tally in tallies.values()], 0, Poisson(priors, means)
    else:
        classes, shared = _gaussians(tallies, options)
        covariances = [entry["covariance"] for entry in classes]
        family = GAUSSIANS.get(options.covariance, GAUSSIANS["full"])
        mixture = family(priors, means, np.stack([c if family.full else c.diagonal() for c in covariances]))
    entries = [
        {"label": label, "n": _plain(count), "prior": prior, **entry, **_fit(entry, count)}
        for label, count, prior, entry in zip(tallies, counts, priors, classes, strict=True)
    ]
    likelihoods = [entry["log_likelihood"] for entry in classes]
    whole = {
        "log_likelihood": None if None in likelihoods else sum(likelihoods),
        "parameters": sum(entry["parameters"] - shared for entry in classes) + shared,
    }
    summary = {"n": _plain(counts.sum()), **whole, **_fit(whole, counts.sum())}
    return {"family": options.family, **summary, "classes": entries}, mixture


def _plain(count: float) -> float:
    return int(count) if float(count).is_integer() else float(count)


def _fit(entry: dict[str, Any], count: float) -> dict[str, Any]:
    if entry["log_likelihood"] is None:
        return {"aic": None, "bic": None}
    return criteria(entry["log_likelihood"], entry["parameters"], count)


def _poisson(tally: Tally) -> dict[str, Any]:
    rate = tally.mean
    likelihood = (
        tally.count * (rate @ np.log(np.where(rate > 0, rate, 1)) - rate.sum()) - tally.log_factorials
    )
    errors = {"rate": np.sqrt(rate / tally.count)}
    return {"rate": rate, "standard_errors": errors, "log_likelihood": likelihood, "parameters": len(rate)}


def _gaussians(tallies: dict[str, Tally], options: MleOptions) -> tuple[list[dict[str, Any]], int]:
    """Each class's entry, and how many of its parameters all classes share."""
    dims = len(next(iter(tallies.values())).mean)
    if options.known_covariance:
        known = as_matrix(options.known_covariance, dims, "--known-covariance")
        return [_gaussian(tally, known, None, 0, np.inf) for tally in tallies.values()], 0
    spreads = {"diag": dims, "spherical": 1}.get(options.covariance, dims * (dims + 1) // 2)
    shared = options.covariance == "shared"
    entries = []
    for labels in [list(tallies)] if shared else [[label] for label in tallies]:
        group = [tallies[label] for label in labels]
        count = sum(tally.count for tally in group)
        if count <= options.ddof * len(group):
            cause = f"class {listing(labels)} has {count:g} rows, too few for --ddof {options.ddof}"
            raise FvError(cause, "Lower --ddof.")
        covariance = np.sum([tally.scatter for tally in group], axis=0) / (count - options.ddof * len(group))
        shrinkage = 1 if options.covariance == "spherical" else options.shrinkage
        if shrinkage:
            covariance = (1 - shrinkage) * covariance + shrinkage * covariance.diagonal().mean() * np.eye(
                dims
            )
        errors = _covariance_errors(covariance, count, options.covariance)
        entries += [_gaussian(tally, covariance, errors, spreads, count - len(group)) for tally in group]
    return entries, spreads * shared


def _covariance_errors(covariance: np.ndarray, count: float, structure: str) -> np.ndarray:
    """From the inverse information: Var(S_ij) = (S_ii S_jj + S_ij^2) / n."""
    if structure in ("diag", "spherical"):
        return covariance * np.sqrt(2 / count / (len(covariance) if structure == "spherical" else 1))
    deviations = np.sqrt(covariance.diagonal())
    return np.hypot(np.outer(deviations, deviations), covariance) / np.sqrt(count)


def _gaussian(
    tally: Tally, covariance: np.ndarray, errors: np.ndarray | None, spreads: int, degrees: float
) -> dict[str, Any]:
    if not np.isfinite(covariance).all():
        raise FvError("the data's variance is beyond the range of float64", "Rescale the data.")
    dims, singular, likelihood = len(covariance), singularity(covariance, degrees), None
    if not singular:
        deviations = np.sqrt(covariance.diagonal())
        units = np.outer(deviations, deviations)
        log_volume = np.linalg.slogdet(covariance / units)[1] + 2 * np.log(deviations).sum()
        distance = np.linalg.solve(covariance / units, tally.scatter / units).trace()
        likelihood = -(tally.count * (dims * LOG_2PI + log_volume) + distance) / 2
    return {
        "mean": tally.mean,
        "covariance": covariance,
        "singular": singular,
        "standard_errors": {"mean": np.sqrt(covariance.diagonal() / tally.count), "covariance": errors},
        "log_likelihood": likelihood,
        "parameters": dims + spreads,
    }
