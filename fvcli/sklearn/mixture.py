"""A Gaussian mixture with the interface of scikit-learn's."""

from __future__ import annotations

import os
from copy import copy
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn import mixture as sklearn_mixture
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from fvcli.backends import choose_backend
from fvcli.batch import Rows
from fvcli.engine import plan
from fvcli.errors import FvError
from fvcli.fit.floor import Survey
from fvcli.fit.m_step import MStep
from fvcli.fit.options import FitOptions
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.items import Item
from fvcli.mixture.file import load_model, save_model
from fvcli.mixture.gaussian import GAUSSIANS, Diagonal, Full
from fvcli.mixture.model import Model, criteria
from fvcli.mixture.moments import Moments
from fvcli.sklearn.conventions import (
    Path,
    RandomState,
    fit_model,
    fit_options,
    machine_for,
    model_output,
    reading_files,
)


@dataclass(eq=False, repr=False)
class GaussianMixture(DensityMixin, BaseEstimator):
    """A Gaussian mixture under scikit-learn's names, with `sample_weight` and `partial_fit`.

    Parameters
    ----------
    n_components : int or None
        None takes the default of `fvcli fit-gmm`, which follows the number of rows.
    covariance_type : {"diag", "spherical", "full"}
    tol : float, optional
        Stop when a row has this many nats left to gain. By default it follows the size.
    variance_floor : float
        The least variance, as a share of a typical one. It takes the place of `reg_covar`.
    max_iter : int, optional
        By default 1000.
    n_init : int, optional
        The number of starts, of which the best is kept. By default 1 to 8, by size.
    random_state : int, RandomState or None
        A number gives the model of that `--seed`.
    warm_start : bool
        Start from the last fit.
    n_jobs : int, optional
        The number of threads: None is one, -1 every core and -2 all but one.

    Attributes
    ----------
    weights_, means_, covariances_, precisions_, precisions_cholesky_, converged_, n_iter_
        As in scikit-learn.
    lower_bound_, lower_bounds_
        The mean log-likelihood of a row: at the end, and after each iteration.
    """

    n_components: int | None = 1
    _: KW_ONLY
    covariance_type: str = "diag"
    tol: float | None = None
    variance_floor: float = FitOptions.floor
    max_iter: int | None = None
    n_init: int | None = None
    random_state: RandomState = None
    warm_start: bool = False
    n_jobs: int | None = None

    def fit(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> GaussianMixture:
        init = self.model_ if self.warm_start and hasattr(self, "model_") else None
        rows = self._rows(X, sample_weight, reset=not init)
        catalog = Catalog([Item.in_memory("X", rows.values, rows.weights)])
        self._adopt(fit_model(catalog, fit_options(self), init, machine_for(self.n_jobs)))
        self._adopt_report()
        self._seen: tuple[Moments, Survey] | None = self._sums(rows)  # what partial_fit adds to
        return self

    def partial_fit(
        self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> GaussianMixture:
        """Incremental EM: add this batch's moments to those of the earlier ones, and estimate again.

        The first call is `fit`. Earlier batches keep the posteriors that they had, so shuffle the rows.
        """
        if not hasattr(self, "model_"):
            return self.fit(X, sample_weight=sample_weight)
        moments, survey = self._sums(self._rows(X, sample_weight, reset=False))
        if self._seen:
            moments = self._seen[0] + moments
            survey = self._seen[1] + survey
        step = MStep(type(self.model_.mixture), survey, self.variance_floor)(moments)
        self._adopt(Model(step.mixture))
        self._seen = moments, survey
        return self

    def fit_predict(
        self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> np.ndarray:
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        return self._posteriors(X)[0]

    def predict(self, X: ArrayLike) -> np.ndarray:
        return self.predict_proba(X).argmax(axis=1)

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        return self._posteriors(X)[1]

    def score(self, X: ArrayLike, y: object = None) -> float:
        return float(self.score_samples(X).mean())

    def aic(self, X: ArrayLike) -> float:
        return self._criteria(X)["aic"]

    def bic(self, X: ArrayLike) -> float:
        return self._criteria(X)["bic"]

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Draws, and the component of each."""
        check_is_fitted(self)
        random = check_random_state(self.random_state)
        mixture = self.model_.mixture
        counts = random.multinomial(n_samples, mixture.weights)
        draws = [mixture.sample(k, random.standard_normal((n, mixture.dims))) for k, n in enumerate(counts)]
        return np.concatenate(draws), np.arange(len(counts)).repeat(counts)

    def save(self, path: Path) -> None:
        """Write the model file that the commands take with -m, with the columns' names if X had any."""
        check_is_fitted(self)
        model = replace(self.model_, columns=tuple(getattr(self, "feature_names_in_", ())))
        save_model(model_output(path, model), model)

    @classmethod
    def load(cls, path: Path, **parameters: Any) -> GaussianMixture:
        """From any Gaussian model that -m takes, unless it preprocesses its rows."""
        with reading_files() as files:
            model = load_model(files, os.fspath(path))
        mixture = model.mixture
        if mixture.name not in GAUSSIANS or model.preprocess.changes_rows:
            cause = f"{path}: it is not a plain Gaussian mixture of the data's own columns"
            raise FvError(cause, "Load it with FisherVectorEncoder.")
        own = cls(mixture.components, covariance_type=mixture.name, **parameters)._adopt_fitted(model)
        if model.columns:
            own.feature_names_in_ = np.array(model.columns, object)
        return own

    def to_sklearn(self) -> sklearn_mixture.GaussianMixture:
        check_is_fitted(self)
        other = sklearn_mixture.GaussianMixture(len(self.weights_), covariance_type=self.model_.mixture.name)
        fitted = (
            "weights_",
            "means_",
            "covariances_",
            "precisions_",
            "precisions_cholesky_",
            "n_features_in_",
        )
        for name in (*fitted, "converged_", "n_iter_", "lower_bound_", "lower_bounds_"):
            setattr(other, name, copy(getattr(self, name)))
        return other

    @classmethod
    def from_sklearn(cls, other: sklearn_mixture.GaussianMixture) -> GaussianMixture:
        """A tied covariance becomes a full one, repeated."""
        check_is_fitted(other)
        weights = np.array(other.weights_, np.float64)
        means = np.array(other.means_, np.float64)
        spread = np.array(other.covariances_, np.float64)
        name = other.covariance_type.replace("tied", "full")
        shape = (*means.shape, means.shape[1]) if name == "full" else means.shape
        spread = np.broadcast_to(spread[:, None] if name == "spherical" else spread, shape).copy()
        mixture = GAUSSIANS[name](weights / weights.sum(), means, spread)
        report = {"converged": bool(other.converged_), "iterations": int(other.n_iter_)}
        history = getattr(other, "lower_bounds_", None) or [other.lower_bound_]  # since scikit-learn 1.7
        model = Model(mixture, history=tuple(map(float, history)), report=report)
        return cls(len(weights), covariance_type=name)._adopt_fitted(model)

    def _adopt_fitted(self, model: Model) -> GaussianMixture:
        """Take on a model that was fitted elsewhere."""
        self._adopt(model)
        self._adopt_report()
        self._seen = None
        self.n_features_in_ = model.mixture.dims
        return self

    def _adopt_report(self) -> None:
        model = self.model_
        self.converged_ = model.report.get("converged", True)  # a closed-form estimate reports none
        self.n_iter_ = model.report.get("iterations", 0)
        self.lower_bound_ = model.history[-1] if model.history else -np.inf
        self.lower_bounds_ = list(model.history[-self.n_iter_ :]) if self.n_iter_ else []

    def _adopt(self, model: Model) -> None:
        self.model_: Model = model
        mixture = model.mixture
        self.weights_ = mixture.weights
        self.means_ = mixture.means
        if isinstance(mixture, Full):
            self.covariances_ = mixture.covariances
            self.precisions_cholesky_ = mixture.inverse_cholesky.swapaxes(1, 2)
            self.precisions_ = self.precisions_cholesky_ @ mixture.inverse_cholesky
        elif isinstance(mixture, Diagonal):
            self.covariances_ = mixture.variances if mixture.name == "diag" else mixture.variances[:, 0]
            self.precisions_ = 1 / self.covariances_
            self.precisions_cholesky_ = self.covariances_**-0.5

    def _rows(self, X: ArrayLike, sample_weight: ArrayLike | None, reset: bool) -> Rows:
        values = validate_data(self, X, reset=reset, ensure_min_samples=2 if reset else 1)
        if sample_weight is None:
            return Rows(values)
        return Rows(
            values, _check_sample_weight(sample_weight, values, dtype=np.float64, ensure_non_negative=True)
        )

    def _sums(self, rows: Rows) -> tuple[Moments, Survey]:
        step = plan.piece_rows(rows.values.shape[1])
        scorer = choose_backend().scorer(self.model_.mixture)
        moments = scorer.moments(rows.take(slice(at, at + step)) for at in range(0, len(rows.values), step))
        return replace(moments, model=""), Survey.of(rows)  # unsigned, to add across models

    def _posteriors(self, X: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        check_is_fitted(self)
        return self.model_.mixture.posteriors(self._rows(X, None, reset=False).values)

    def _criteria(self, X: ArrayLike) -> dict[str, float]:
        scores = self.score_samples(X)
        return criteria(float(scores.sum()), self.model_.mixture.length - 1, len(scores))
