"""Conjugate Bayesian estimates: a class's posterior, its MAP estimate, and credible intervals.

SciPy's distributions take long to import, so each method fetches them when it runs.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fvcli.errors import FvError
from fvcli.mixture.covariance import from_option, matrix_of, variances_of
from fvcli.mixture.moments import Moments, total
from fvcli.mle.options import MleOptions
from fvcli.mle.tallies import Tally

Posterior = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Prior:
    """It is worth `options.prior_count` rows at `mean`."""

    options: MleOptions
    mean: np.ndarray  # (D,)
    data_variances: np.ndarray  # (D,) of all classes together

    @classmethod
    def of(cls, tallies: list[Tally], options: MleOptions) -> Prior:
        """What the options leave open is taken from all classes together, so it follows the data's units."""
        parts = (tally.moments for tally in tallies)
        whole = Tally(total(Moments(part.mass, part.mean, part.diagonal) for part in parts))
        dims = len(whole.mean)
        if options.prior_mean and len(options.prior_mean) not in (1, dims):
            cause = f"--prior-mean has {len(options.prior_mean)} values for {dims} columns"
            raise FvError(cause, f"Give 1 or {dims}.")
        return cls(
            options, np.broadcast_to(options.prior_mean or whole.mean, dims), whole.scatter / whole.count
        )

    def updated_mean(self, tally: Tally) -> tuple[np.ndarray, float]:
        """The mean of the prior's rows and the class's together, and how many they are."""
        count = self.options.prior_count + tally.count
        return tally.mean + (self.mean - tally.mean) * self.options.prior_count / count, count

    def gamma(self, tally: Tally) -> Posterior:
        """For Poisson rates. The shape adds up the counts, and the rate adds up the rows."""
        from scipy import stats

        if (self.mean <= 0).any():
            raise FvError("a gamma prior needs a mean above 0 in every column", "Give such a --prior-mean.")
        shape = self.options.prior_count * self.mean + tally.count * tally.mean
        rate = self.options.prior_count + tally.count
        return {
            "posterior": {"distribution": "gamma", "shape": shape, "rate": rate},
            "map": {"rate": np.maximum(shape - 1, 0) / rate},
            "credible_intervals": {"rate": stats.gamma.ppf(self._tails, shape[:, None]) / rate},
        }

    def normal(self, tally: Tally, known: np.ndarray, with_covariances: bool) -> Posterior:
        """For a mean, under the `known` covariance (D, D)."""
        from scipy import stats

        centre, count = self.updated_mean(tally)
        widths = np.outer(np.sqrt(known.diagonal() / count), stats.norm.ppf(self._tails))
        result: Posterior = {
            "posterior": {"distribution": "normal", "mean": centre, "count": count},
            "map": {"mean": centre},
            "credible_intervals": {"mean": centre[:, None] + widths},
        }
        if with_covariances:
            result["posterior"]["covariance"] = known / count
            result["map"]["covariance"] = known
        return result

    def wishart(self, tally: Tally) -> Posterior:
        """For a mean and a covariance. A diagonal model has one such prior for each column."""
        from scipy import stats

        full = tally.moments.full
        dims = len(self.mean) if full else 1
        prior_dof = self.options.prior_dof or dims + 2
        if prior_dof <= dims + 1:
            raise FvError(f"--prior-dof must be above {dims + 1} for the prior to have a mean", "Raise it.")
        centre, count = self.updated_mean(tally)
        dof = prior_dof + tally.count
        # An inverse Wishart's mean is its scale over dof - D - 1. The scale gains the class's own scatter,
        # and that between its rows and the prior's.
        gap = tally.mean - self.mean
        scale = (matrix_of if full else variances_of)(self._covariance) * (
            prior_dof - dims - 1
        ) + tally.scatter
        scale += (np.outer(gap, gap) if full else gap * gap) * self.options.prior_count * tally.count / count
        # Alone, each mean has a Student distribution and each variance an inverse gamma.
        own_dof = dof - dims + 1
        widths = np.outer(np.sqrt(variances_of(scale) / (count * own_dof)), stats.t.ppf(self._tails, own_dof))
        variances = np.outer(variances_of(scale) / 2, stats.invgamma.ppf(self._tails, own_dof / 2))
        posterior = {"distribution": "normal-inverse-wishart", "mean": centre, "count": count, "dof": dof}
        return {
            "posterior": {**posterior, "scale": scale},
            "map": {"mean": centre, "covariance": scale / (dof + dims + 2)},
            "credible_intervals": {"mean": centre[:, None] + widths, "variance": variances},
        }

    @cached_property
    def _covariance(self) -> np.ndarray:
        """The mean of the prior on a covariance."""
        if self.options.prior_covariance:
            return from_option(self.options.prior_covariance, len(self.mean), "--prior-covariance")
        if not self.data_variances.all():
            raise FvError("a constant column gives the prior no scale", "Give --prior-covariance.")
        return self.data_variances

    @property
    def _tails(self) -> np.ndarray:
        return np.array([1 - self.options.credible, 1 + self.options.credible]) / 2
