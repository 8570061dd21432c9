"""What every model family offers. A single Gaussian or Poisson is a mixture of one component."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from fvcli.batch import Rows
from fvcli.digest import digest
from fvcli.mixture.moments import Moments


def softmax(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row of `scores` (N, K) as probabilities, and the log of its total (N,)."""
    # Measuring from the best keeps the exponentials from overflowing, and one of them from underflowing.
    best = scores.max(axis=1, keepdims=True)
    shares = np.exp(scores - best)
    sums = shares.sum(axis=1, keepdims=True)
    return shares / sums, (best + np.log(sums))[:, 0]


class Mixture(ABC):
    """K weighted components in D dimensions.

    Its *score* U is the gradient of the log-likelihood by its parameters, in three parts: weights, means
    and variances. The weights enter through their logits, so that they stay positive and sum to 1.
    """

    name: ClassVar[str]
    full: ClassVar[bool] = False  # whether its moments need the whole scatter matrix
    discrete: ClassVar[bool] = False  # whether it describes counts

    def __init__(self, weights: np.ndarray, means: np.ndarray) -> None:
        self.weights = weights  # (K,)
        self.means = means  # (K, D)
        self.components, self.dims = means.shape

    @classmethod
    @abstractmethod
    def estimate(cls, moments: Moments, floor: np.ndarray) -> tuple[Mixture, int]:
        """The most likely model with no variance under `floor` (D,), and how many were raised to it."""

    @abstractmethod
    def arrays(self) -> dict[str, np.ndarray]:
        """The parameters, under the names that they have in a file."""

    @abstractmethod
    def covariance(self, k: int) -> np.ndarray:
        """(D, D)."""

    @abstractmethod
    def log_densities(self, values: np.ndarray) -> np.ndarray:
        """(N, K): each row's log-density under each component."""

    @abstractmethod
    def sample(self, k: int, normals: np.ndarray) -> np.ndarray:
        """Turn standard normal rows (N, D) into draws from component k."""

    @abstractmethod
    def towards(self, other: Mixture, step: float) -> Mixture:
        """The model at theta + step (theta_other - theta), in the parameters of the score."""

    @abstractmethod
    def spread_entries(self, columns: np.ndarray) -> np.ndarray:
        """Which of a component's entries in the variances part involve the marked `columns` (D,)."""

    @abstractmethod
    def _standard_sums(self, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
        """The means part (..., K, D) and the variances part (..., K, V), before dividing by sqrt(w)."""

    @abstractmethod
    def _to_gradient(self, means: np.ndarray, spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those two parts as derivatives by the parameters."""

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.name, *self.arrays().values())

    @cached_property
    def part_sizes(self) -> dict[str, int]:
        """How many entries each part of the score has, in their order."""
        k = self.components
        spreads = len(self.spread_entries(np.zeros(self.dims, bool)))  # V, of one component
        return {"weights": k, "means": k * self.dims, "variances": k * spreads}

    @property
    def length(self) -> int:
        """Of the whole score. One fewer parameters are free, since the weights sum to 1."""
        return sum(self.part_sizes.values())

    def posteriors(self, values: np.ndarray, temperature: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Each row's posteriors (N, K), which follow w p(x)^(1/T), and the log of that total (N,).

        At a temperature of 1 the second is the row's log-likelihood.
        """
        densities = self.log_densities(np.asarray(values, np.float64))
        return softmax(densities / temperature + np.log(self.weights))

    def moments(self, rows: Rows, temperature: float = 1.0) -> Moments:
        """The E step: each component's moments, with every row shared out by its posteriors."""
        posteriors, likelihoods = self.posteriors(rows.values, temperature)
        if rows.weights is not None:
            posteriors *= rows.weights[:, None]
            likelihoods *= rows.weights
        moments = Moments.of(rows.values, posteriors, full=self.full)
        return self.signed(moments, rows=len(posteriors), log_likelihood=likelihoods.sum())

    def signed(self, moments: Moments, rows: int, log_likelihood: float) -> Moments:
        """`moments`, marked as those of that many rows under this model."""
        return replace(moments, rows=rows, log_likelihood=float(log_likelihood), model=self.fingerprint)

    def score(self, moments: Moments) -> np.ndarray:
        """The score under the closed-form information, summed over the rows: I^(-1/2) U, (..., F).

        If every row belonged to one component alone, I would be diagonal, and component k's share of it
        would be w_k times that of a lone Gaussian or Poisson. So each part is divided by sqrt(w_k). By its
        logit, a weight's derivative is the mass that the component got less the mass that it expected.
        """
        root = np.sqrt(self.weights)
        expected_mass = moments.mass.sum(axis=-1, keepdims=True) * self.weights
        weights = (moments.mass - expected_mass) / root
        means, spreads = self._standard_sums(moments)
        return self._join(weights, means / root[:, None], spreads / root[:, None])

    def row_scores(self, values: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        """(N, F): the score of each row alone."""
        # One row's moments are its posteriors, itself and no scatter. The rows go along a leading axis.
        posteriors, _ = self.posteriors(values, temperature)
        no_scatter = np.zeros((1,) * (4 if self.full else 3))
        return self.score(Moments(mass=posteriors, mean=values[:, None, :], scatter=no_scatter))

    def gradient(self, score: np.ndarray) -> np.ndarray:
        """U itself, from I^(-1/2) U (..., F)."""
        k = self.components
        root = np.sqrt(self.weights)
        weights, means, spreads = np.split(score, [k, k + k * self.dims], axis=-1)

        def by_component(part: np.ndarray) -> np.ndarray:
            return part.reshape(*part.shape[:-1], k, part.shape[-1] // k) * root[:, None]

        return self._join(weights * root, *self._to_gradient(by_component(means), by_component(spreads)))

    def _weights_towards(self, other: Mixture, step: float) -> np.ndarray:
        """A straight step in the logits."""
        weights = self.weights * (other.weights / self.weights) ** step
        return weights / weights.sum()

    @staticmethod
    def _join(weights: np.ndarray, means: np.ndarray, spreads: np.ndarray) -> np.ndarray:
        """(..., F), from (..., K), (..., K, D) and (..., K, V). V may be 0."""
        flat = (part.reshape(*part.shape[:-2], part.shape[-2] * part.shape[-1]) for part in (means, spreads))
        return np.concatenate([weights, *flat], axis=-1)
