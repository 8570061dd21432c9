"""The scikit-learn face: thin estimators over the same code as the command line."""

from __future__ import annotations

import os
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn import mixture as sklearn_mixture
from sklearn.base import BaseEstimator, DensityMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from fvcli.backends import choose_backend
from fvcli.containers.files import Files
from fvcli.containers.formats import close_all
from fvcli.core.em import Maximiser
from fvcli.core.fit_options import FitOptions
from fvcli.core.floor import Survey
from fvcli.core.gaussian import GAUSSIANS, Diagonal, Full
from fvcli.core.model import Model, criteria
from fvcli.core.moments import Moments, Rows
from fvcli.core.options import vector_options
from fvcli.engine import plan
from fvcli.engine.executor import Machine
from fvcli.engine.limits import default_threads
from fvcli.errors import FvError
from fvcli.inputs.catalog import Catalog
from fvcli.inputs.items import Item
from fvcli.kinds.model import load_model, save_model
from fvcli.output.publish import Output
from fvcli.passes.fit import Fit
from fvcli.passes.vectorize import Encoder

RandomState = int | np.random.RandomState | None


def _seed(random_state: RandomState) -> int:
    """A number is the command line's --seed."""
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


def _machine(n_jobs: int | None, backend: str = "auto", precision: str = "auto") -> Machine:
    return Machine(
        n_jobs if n_jobs and n_jobs > 0 else default_threads(), backend=choose_backend(backend, precision)
    )


class FisherVectorEncoder(TransformerMixin, BaseEstimator):
    """Turns a list of (N, D) arrays into one Fisher vector each.

    The parameters are the options of `fvcli fit-gmm` and `fvcli encode`; None leaves one to its
    default or to the preset. The empirical information comes from the descriptors given to `fit`.
    A pyramid or positions take feature maps, each (H, W, D).
    """

    def __init__(
        self,
        n_components: int = 64,
        *,
        covariance_type: str = "diag",
        root: bool = False,
        pca: int | None = None,
        whiten: bool = False,
        positions: bool = False,
        sample: int | None = None,
        sample_per_item: int | None = None,
        n_init: int | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        variance_floor: float = FitOptions.floor,
        random_state: RandomState = 0,
        preset: str = "improved",
        parts: str | Sequence[str] | None = None,
        information: str | None = None,
        diagonal: bool = False,
        pool: str | None = None,
        power: float | None = None,
        norm: str | None = None,
        pyramid: str | None = None,
        backend: str = "auto",
        precision: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.n_components, self.covariance_type = n_components, covariance_type
        self.root, self.pca, self.whiten, self.positions = root, pca, whiten, positions
        self.sample, self.sample_per_item = sample, sample_per_item
        self.n_init, self.max_iter, self.tol = n_init, max_iter, tol
        self.variance_floor, self.random_state = variance_floor, random_state
        self.preset, self.parts, self.information, self.diagonal = preset, parts, information, diagonal
        self.pool, self.power, self.norm, self.pyramid = pool, power, norm, pyramid
        self.backend, self.precision, self.n_jobs = backend, precision, n_jobs

    def fit(self, X: Sequence[ArrayLike], y: object = None) -> FisherVectorEncoder:
        options = FitOptions(
            self.n_components, self.covariance_type, self.root, self.pca, self.whiten, self.positions,
            self.sample, self.sample_per_item, _seed(self.random_state), self.n_init, self.max_iter, self.tol,
            self.variance_floor,
        )  # fmt: skip
        self.model_ = Fit.of(self._catalog(X), options, None, self._machine()).run()
        self._whitened: Encoder | None = None
        if self.information in ("exact", "empirical"):
            self._encoder(self._catalog(X) if self.information == "empirical" else None)
        return self

    def transform(self, X: Sequence[ArrayLike]) -> np.ndarray:
        check_is_fitted(self)
        catalog, encoder = self._catalog(X), self._encoder()
        encoder.check(catalog)
        blocks = encoder.blocks(catalog, catalog.items)
        return np.concatenate([vectors for _, vectors in encoder.vectors(catalog, blocks, self._machine())])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file that `fvcli encode -m` takes. It does not hold the vector options."""
        check_is_fitted(self)
        output = Output(os.fspath(path), kind="estimate" if self.model_.classes else "mixture")
        output.check_replaceable()
        save_model(output, self.model_)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **parameters: Any) -> FisherVectorEncoder:
        """An encoder for any model that `fvcli encode -m` takes; `parameters` are the vector options."""
        model = load_model(Files(), os.fspath(path))
        close_all()  # so that the caller can open the file too
        settled = model.settled_options()
        encoder = cls(
            settled.pop("components"), covariance_type=settled.pop("covariance"), **settled, **parameters
        )
        encoder.model_, encoder._whitened = model, None
        return encoder

    def _machine(self) -> Machine:
        return _machine(self.n_jobs, self.backend, self.precision)

    def _encoder(self, reference: Catalog | None = None) -> Encoder:
        parts = self.parts if self.parts is None or isinstance(self.parts, str) else ",".join(self.parts)
        given = {
            name: getattr(self, name)
            for name in ("information", "diagonal", "pool", "power", "norm", "pyramid")
        }
        options = vector_options(self.preset, parts=parts, **given)
        if self._whitened and self._whitened.recipe.options == options:
            return self._whitened
        encoder = Encoder.of(self.model_, options, self._machine(), reference)
        if options.estimated:  # it is costly to make, and may rest on the training descriptors
            self._whitened = encoder
        return encoder

    @staticmethod
    def _catalog(X: Sequence[ArrayLike]) -> Catalog:
        if isinstance(X, np.ndarray) and X.ndim == 2:
            raise FvError("X is one 2-D array", "Give a list with an (N, D) array for each item.")
        # OpenCV gives None for an image with no keypoints.
        return Catalog([Item.in_memory(str(i), np.asarray([] if x is None else x)) for i, x in enumerate(X)])


class GaussianMixture(DensityMixin, BaseEstimator):
    """A Gaussian mixture under scikit-learn's names, with `sample_weight` and `partial_fit`.

    `covariance_type` is diag, spherical or full. In place of `reg_covar` it has `variance_floor`, a
    share of the pooled variance. None leaves `tol`, `max_iter` and `n_init` to `fvcli fit-gmm`'s defaults.
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "diag",
        tol: float | None = None,
        variance_floor: float = FitOptions.floor,
        max_iter: int | None = None,
        n_init: int | None = None,
        random_state: RandomState = None,
        warm_start: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self.n_components, self.covariance_type = n_components, covariance_type
        self.tol, self.variance_floor, self.max_iter, self.n_init = tol, variance_floor, max_iter, n_init
        self.random_state, self.warm_start, self.n_jobs = random_state, warm_start, n_jobs

    def fit(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> GaussianMixture:
        init = self.model_ if self.warm_start and hasattr(self, "model_") else None
        rows = self._rows(X, sample_weight, reset=not init)
        options = FitOptions(
            self.n_components, self.covariance_type, seed=_seed(self.random_state), restarts=self.n_init,
            max_iter=self.max_iter, tol=self.tol, floor=self.variance_floor,
        )  # fmt: skip
        catalog = Catalog([Item.in_memory("X", rows.values, rows.weights)])
        model = Fit.of(catalog, options, init, _machine(self.n_jobs)).run()
        self._adopt(model)
        self._seen: tuple[Moments, Survey] | None = self._sums(rows)
        self.converged_, self.n_iter_ = model.report["converged"], model.report["iterations"]
        self.lower_bound_ = model.history[-1]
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
            moments, survey = self._seen[0] + moments, self._seen[1] + survey
        step = Maximiser(type(self.model_.mixture), survey, self.variance_floor)(moments)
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
        random, mixture = check_random_state(self.random_state), self.model_.mixture
        counts = random.multinomial(n_samples, mixture.weights)
        draws = [mixture.sample(k, random.standard_normal((n, mixture.dims))) for k, n in enumerate(counts)]
        return np.concatenate(draws), np.arange(len(counts)).repeat(counts)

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
        for name in (*fitted, "converged_", "n_iter_", "lower_bound_"):
            setattr(other, name, copy(getattr(self, name)))
        return other

    @classmethod
    def from_sklearn(cls, other: sklearn_mixture.GaussianMixture) -> GaussianMixture:
        """A tied covariance becomes a full one, repeated."""
        check_is_fitted(other)
        weights, means, spread = (
            np.array(a, np.float64) for a in (other.weights_, other.means_, other.covariances_)
        )
        name = other.covariance_type.replace("tied", "full")
        shape = (*means.shape, means.shape[1]) if name == "full" else means.shape
        spread = np.broadcast_to(spread[:, None] if name == "spherical" else spread, shape).copy()
        own = cls(len(weights), covariance_type=name)
        own._adopt(Model(GAUSSIANS[name](weights / weights.sum(), means, spread)))
        own._seen, own.n_features_in_ = None, means.shape[1]
        own.converged_, own.n_iter_, own.lower_bound_ = other.converged_, other.n_iter_, other.lower_bound_
        return own

    def _adopt(self, model: Model) -> None:
        self.model_: Model = model
        mixture = model.mixture
        self.weights_, self.means_ = mixture.weights, mixture.means
        if isinstance(mixture, Full):
            self.covariances_ = mixture.covariances
            self.precisions_cholesky_ = mixture.inverse_cholesky.swapaxes(1, 2)
            self.precisions_ = self.precisions_cholesky_ @ mixture.inverse_cholesky
        elif isinstance(mixture, Diagonal):
            self.covariances_ = mixture.variances if mixture.name == "diag" else mixture.variances[:, 0]
            self.precisions_, self.precisions_cholesky_ = 1 / self.covariances_, self.covariances_**-0.5

    def _rows(self, X: ArrayLike, sample_weight: ArrayLike | None, reset: bool) -> Rows:
        values = validate_data(self, X, reset=reset, ensure_min_samples=2 if reset else 1)
        if sample_weight is None:
            return Rows(values)
        return Rows(
            values, _check_sample_weight(sample_weight, values, dtype=np.float64, ensure_non_negative=True)
        )

    def _sums(self, rows: Rows) -> tuple[Moments, Survey]:
        step, scorer = plan.piece_rows(rows.values.shape[1]), choose_backend().scorer(self.model_.mixture)
        moments = scorer.moments(rows.take(slice(at, at + step)) for at in range(0, len(rows.values), step))
        return replace(moments, model=""), Survey.of(rows)  # unsigned, to add across models

    def _posteriors(self, X: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        check_is_fitted(self)
        return self.model_.mixture.posteriors(self._rows(X, None, reset=False).values)

    def _criteria(self, X: ArrayLike) -> dict[str, float]:
        scores = self.score_samples(X)
        return criteria(float(scores.sum()), self.model_.mixture.length - 1, len(scores))
