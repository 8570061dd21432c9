"""Each class's maximum-likelihood estimates, from its tally: a subclass for each of mle's families."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from fvcli.batch import Rows
from fvcli.errors import FvError, listing
from fvcli.mixture.base import Mixture
from fvcli.mixture.covariance import (
    Density,
    from_option,
    matrix_of,
    shrunk,
    singularity,
    standard_errors,
    variances_of,
)
from fvcli.mixture.gaussian import GAUSSIANS, Full
from fvcli.mixture.model import criteria
from fvcli.mixture.moments import Moments
from fvcli.mixture.poisson import Poisson, log_factorials
from fvcli.mle import bayes
from fvcli.mle.options import MleOptions
from fvcli.mle.tallies import Scatter, Tallies, Tally

Entry = dict[str, Any]
# Up to this many classes x D x D, each class is given a whole matrix, even if that is shared or diagonal.
MAX_SPELT_OUT_VALUES = 1 << 23


class Estimates(ABC):
    """The classes are numbered k, in the order of the tallies."""

    discrete: ClassVar[bool] = False  # whether the rows must be counts
    own_parameters: int  # of each class
    shared_parameters: int = 0  # of all classes together
    log_likelihoods: list[float | None]  # None where there is none, or where it was not kept apart
    log_likelihood: float | None

    def __init__(self, tallies: Tallies, options: MleOptions) -> None:
        self.options = options
        self.labels = list(tallies.classes)
        self.tallies = list(tallies.classes.values())
        self.counts = np.array([tally.count for tally in self.tallies])
        self.priors = self.counts / self.counts.sum()
        self.means = np.stack([tally.mean for tally in self.tallies])  # (K, D)
        self.singularities: list[str | None] = [None] * len(self.labels)

    @classmethod
    def scatter(cls, options: MleOptions, classes: int, dims: int) -> Scatter:
        return Scatter.DIAGONALS

    @classmethod
    def tally(cls, rows: Rows, scatter: Scatter) -> Tally:
        return Tally(Moments.of_rows(rows, full=scatter is Scatter.MATRICES))

    @abstractmethod
    def mixture(self) -> Mixture:
        """Of the classes, weighted by their priors. With --bayes it holds the MAP estimates."""

    @abstractmethod
    def _estimates(self, k: int) -> Entry:
        """A class's parameters and their standard errors."""

    @abstractmethod
    def _posterior(self, k: int) -> Entry:
        """A class's posterior, MAP estimate and credible intervals."""

    def common(self) -> Entry:
        """The estimates that the report gives once, for all classes."""
        return {}

    def summary(self) -> Entry:
        parameters = len(self.labels) * self.own_parameters + self.shared_parameters
        count = self.counts.sum()
        return {
            "family": self.options.family,
            "n": _plain(count),
            **_fit(self.log_likelihood, parameters, count),
        }

    def entries(self) -> Iterator[Entry]:
        """Each class's part of the report. They come one by one, since each may hold several matrices."""
        parameters = self.own_parameters + self.shared_parameters
        for k, label in enumerate(self.labels):
            entry = {
                "label": label,
                "n": _plain(self.counts[k]),
                "prior": self.priors[k],
                **self._estimates(k),
            }
            entry |= _fit(self.log_likelihoods[k], parameters, self.counts[k])
            yield entry | self._posterior(k) if self.options.bayes else entry

    @cached_property
    def _prior(self) -> bayes.Prior:
        return bayes.Prior.of(self.tallies, self.options)


class PoissonEstimates(Estimates):
    """The rate is the mean count."""

    discrete = True

    def __init__(self, tallies: Tallies, options: MleOptions) -> None:
        super().__init__(tallies, options)
        self.own_parameters = self.means.shape[1]
        # The sum of x log(rate) - rate - log(x!), where x adds up to n times the rate. 0 log 0 is 0.
        by_row = (self.means * np.log(np.where(self.means > 0, self.means, 1)) - self.means).sum(axis=1)
        likelihoods = self.counts * by_row - [tally.log_factorials for tally in self.tallies]
        self.log_likelihoods = likelihoods.tolist()
        self.log_likelihood = float(likelihoods.sum())

    @classmethod
    def tally(cls, rows: Rows, scatter: Scatter) -> Tally:
        terms = log_factorials(rows.values) * (1 if rows.weights is None else rows.weights)
        return Tally(super().tally(rows, scatter).moments, float(terms.sum()))

    def mixture(self) -> Mixture:
        if not self.options.bayes:
            return Poisson(self.priors, self.means)
        return Poisson(
            self.priors, np.stack([self._posterior(k)["map"]["rate"] for k in range(len(self.labels))])
        )

    def _estimates(self, k: int) -> Entry:
        return {"rate": self.means[k], "standard_errors": {"rate": np.sqrt(self.means[k] / self.counts[k])}}

    def _posterior(self, k: int) -> Entry:
        return self._prior.gamma(self.tallies[k])


class GaussianEstimates(Estimates):
    """The mean, and the scatter divided by n less --ddof."""

    def __init__(self, tallies: Tallies, options: MleOptions) -> None:
        super().__init__(tallies, options)
        classes, dims = self.means.shape
        self._spelt_out = classes * dims * dims <= MAX_SPELT_OUT_VALUES
        self._one: np.ndarray | None = None  # the covariance of all classes, if they have one
        self.own_parameters = dims
        spreads = {"diag": dims, "spherical": 1}.get(options.covariance, dims * (dims + 1) // 2)
        if options.known_covariance:
            self._one = matrix_of(from_option(options.known_covariance, dims, "--known-covariance"))
        elif options.covariance == "shared":
            scatter = (
                sum(tally.scatter for tally in self.tallies) if tallies.pooled is None else tallies.pooled
            )
            self._one = self._from_scatter(np.asarray(scatter), range(classes))
            self.shared_parameters = spreads
        else:
            self.own_parameters += spreads
        if self._one is None:
            self._score_each()
        else:
            self._score_together(self._one, tallies.pooled)

    @classmethod
    def scatter(cls, options: MleOptions, classes: int, dims: int) -> Scatter:
        if options.covariance in ("diag", "spherical"):
            return Scatter.DIAGONALS
        # With one covariance, a class's own matrix serves only to give that class's own likelihood.
        has_one = options.covariance == "shared" or options.known_covariance
        return (
            Scatter.POOLED if has_one and classes * dims * dims > MAX_SPELT_OUT_VALUES else Scatter.MATRICES
        )

    def covariance(self, k: int) -> np.ndarray:
        """(D, D), or (D,) if it is diagonal."""
        return self._from_scatter(self.tallies[k].scatter, [k]) if self._one is None else self._one

    def mixture(self) -> Mixture:
        classes = len(self.labels)
        means = self.means
        if self.options.bayes:
            means = np.stack([self._prior.updated_mean(tally)[0] for tally in self.tallies])
        if self._one is not None:
            return Full(
                self.priors, means, np.repeat(self._one[None], classes if self._spelt_out else 1, axis=0)
            )
        spreads = np.empty((classes, *self.tallies[0].scatter.shape))
        for k, tally in enumerate(self.tallies):
            spreads[k] = (
                self._prior.wishart(tally)["map"]["covariance"] if self.options.bayes else self.covariance(k)
            )
        return GAUSSIANS[self.options.covariance](self.priors, means, spreads)

    def common(self) -> Entry:
        if self._one is None or self._spelt_out:
            return {}
        return {"covariance": self._one, "standard_errors": {"covariance": self._errors(self._one, 0)}}

    def _from_scatter(self, scatter: np.ndarray, members: range | list[int]) -> np.ndarray:
        """The covariance of the classes `members`, whose scatter it is."""
        ddof = self.options.ddof
        count = self.counts[members].sum()
        if count <= ddof * len(members):
            labels = listing(self.labels[k] for k in members)
            raise FvError(f"class {labels} has {count:g} rows, too few for --ddof {ddof}", "Lower --ddof.")
        if not np.isfinite(scatter).all():
            raise FvError("the data's variance is beyond the range of float64", "Rescale the data.")
        covariance = scatter / (count - ddof * len(members))
        shrinkage = 1 if self.options.covariance == "spherical" else self.options.shrinkage
        return shrunk(covariance, shrinkage) if shrinkage else covariance

    def _score_each(self) -> None:
        self.log_likelihoods = [None] * len(self.labels)
        for k, tally in enumerate(self.tallies):
            covariance = self.covariance(k)
            self.singularities[k] = singularity(covariance, degrees=tally.count - 1)
            if not self.singularities[k]:
                self.log_likelihoods[k] = Density(covariance).log_likelihood(tally.count, tally.scatter)
        self.log_likelihood = None if any(self.singularities) else sum(filter(None, self.log_likelihoods))

    def _score_together(self, covariance: np.ndarray, pooled: np.ndarray | None) -> None:
        classes = len(self.labels)
        self.log_likelihoods = [None] * classes
        self.log_likelihood = None
        if cause := singularity(covariance, degrees=self.counts.sum() - classes):
            self.singularities = [cause] * classes
            return
        density = Density(covariance)
        if pooled is None:
            self.log_likelihoods = [density.log_likelihood(one.count, one.scatter) for one in self.tallies]
            self.log_likelihood = sum(filter(None, self.log_likelihoods))
        else:
            self.log_likelihood = density.log_likelihood(self.counts.sum(), pooled)
        if not np.isfinite(self.log_likelihood):
            raise FvError("the data's variance is beyond the range of float64", "Rescale the data.")

    def _errors(self, covariance: np.ndarray, k: int) -> np.ndarray | None:
        if self.options.known_covariance:
            return None
        count = self.counts[k] if self._one is None else self.counts.sum()
        # A sphere's one variance rests on all D values of each row.
        return standard_errors(
            covariance, count * (len(covariance) if self.options.covariance == "spherical" else 1)
        )

    def _estimates(self, k: int) -> Entry:
        covariance = self.covariance(k)
        errors = {"mean": np.sqrt(variances_of(covariance) / self.counts[k])}
        entry = {"mean": self.means[k]}
        if self._one is None or self._spelt_out:
            entry["covariance"] = covariance
            errors["covariance"] = self._errors(covariance, k)
        return {
            **self._shown(entry),
            "singular": self.singularities[k],
            "standard_errors": self._shown(errors),
        }

    def _posterior(self, k: int) -> Entry:
        if self._one is None:
            entry = self._prior.wishart(self.tallies[k])
        else:
            entry = self._prior.normal(self.tallies[k], self._one, with_covariances=self._spelt_out)
        return {name: self._shown(part) for name, part in entry.items()}

    def _shown(self, entry: Entry) -> Entry:
        """With each diagonal covariance as a matrix or, where that would be too much, named as variances."""
        shown = {}
        for name, value in entry.items():
            if name not in ("covariance", "scale") or value is None or value.ndim == 2:
                shown[name] = value
            elif self._spelt_out:
                shown[name] = matrix_of(value)
            else:
                shown[name.replace("covariance", "variances")] = value
        return shown


FAMILIES: dict[str, type[Estimates]] = {"gaussian": GaussianEstimates, "poisson": PoissonEstimates}


def _plain(count: float) -> float:
    return int(count) if float(count).is_integer() else float(count)


def _fit(log_likelihood: float | None, parameters: int, count: float) -> Entry:
    known = (
        {"aic": None, "bic": None} if log_likelihood is None else criteria(log_likelihood, parameters, count)
    )
    return {"log_likelihood": log_likelihood, "parameters": parameters, **known}
