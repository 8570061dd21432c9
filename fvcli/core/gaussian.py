"""Gaussian mixtures with diagonal, spherical and full covariance."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from fvcli.core.mixture import Mixture
from fvcli.core.moments import Moments

LOG_2PI = float(np.log(2 * np.pi))
SQRT_2 = float(np.sqrt(2))


class Diagonal(Mixture):
    name = "diag"

    def __init__(self, weights: np.ndarray, means: np.ndarray, variances: np.ndarray) -> None:
        super().__init__(weights, means)
        self.variances, self.deviations = variances, np.sqrt(variances)

    @classmethod
    def estimate(cls, moments: Moments, floor: np.ndarray) -> tuple[Mixture, int]:
        variances = moments.per_mass(moments.scatter)
        model = cls(moments.mass / moments.mass.sum(), moments.mean, np.maximum(variances, floor))
        return model, int((variances < floor).sum())

    @cached_property
    def log_peaks(self) -> np.ndarray:
        """(K,): each component's log-density at its mean."""
        return -0.5 * (self.dims * LOG_2PI + np.log(self.variances).sum(axis=1))

    def arrays(self) -> dict[str, np.ndarray]:
        return {"weights": self.weights, "means": self.means, "variances": self.variances}

    def covariance(self, k: int) -> np.ndarray:
        return np.diag(self.variances[k])

    def log_density(self, k: int, values: np.ndarray) -> np.ndarray:
        z = values - self.means[k]
        z /= self.deviations[k]
        return self.log_peaks[k] - 0.5 * np.einsum("nd,nd->n", z, z)

    def log_densities(self, values: np.ndarray) -> np.ndarray:
        return np.stack([self.log_density(k, values) for k in range(self.components)], axis=1)

    def sample(self, k: int, normals: np.ndarray) -> np.ndarray:
        return self.means[k] + normals * self.deviations[k]

    def towards(self, other: Mixture, step: float) -> Mixture:
        assert isinstance(other, Diagonal)
        deviations = self.deviations + step * (other.deviations - self.deviations)
        means = self.means + step * (other.means - self.means)
        return type(self)(self._weights_towards(other, step), means, deviations**2)

    def spread_entries(self, columns: np.ndarray) -> np.ndarray:
        return columns

    def _standard_sums(self, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
        mass, z = moments.mass[..., None], (moments.mean - self.means) / self.deviations
        return mass * z, (moments.scatter / self.variances + mass * (z * z - 1)) / SQRT_2

    def _to_gradient(self, means: np.ndarray, spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return means / self.deviations, spreads * SQRT_2 / self.deviations


class Spherical(Diagonal):
    """Each component's variance is repeated in every dimension."""

    name = "spherical"

    @classmethod
    def estimate(cls, moments: Moments, floor: np.ndarray) -> tuple[Mixture, int]:
        variance = moments.scatter.mean(axis=1) / moments.mass
        variances = np.repeat(np.maximum(variance, floor.min())[:, None], len(floor), axis=1)
        model = cls(moments.mass / moments.mass.sum(), moments.mean, variances)
        return model, int((variance < floor.min()).sum())

    def spread_entries(self, columns: np.ndarray) -> np.ndarray:
        return np.array([columns.all()])

    def _standard_sums(self, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
        means, spreads = super()._standard_sums(moments)
        return means, spreads.sum(axis=-1, keepdims=True) / np.sqrt(self.dims)

    def _to_gradient(self, means: np.ndarray, spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return means / self.deviations, spreads * np.sqrt(2 * self.dims) / self.deviations[:, :1]


class Full(Mixture):
    """The score is by the upper triangle of S^(1/2), the symmetric root of each covariance."""

    name = "full"
    full = True

    def __init__(self, weights: np.ndarray, means: np.ndarray, covariances: np.ndarray) -> None:
        super().__init__(weights, means)
        self.covariances = covariances
        self._upper = np.triu_indices(self.dims)
        self._off_diagonal = np.where(self._upper[0] == self._upper[1], 1, SQRT_2)

    @classmethod
    def estimate(cls, moments: Moments, floor: np.ndarray) -> tuple[Mixture, int]:
        # In units of the floor, the bound is that no eigenvalue falls under 1.
        units = np.outer(np.sqrt(floor), np.sqrt(floor))
        covariances = moments.per_mass(moments.scatter)
        values, vectors = np.linalg.eigh(covariances / units)
        lift = vectors * np.sqrt(np.maximum(1 - values, 0))[:, None, :]
        covariances = covariances + lift @ lift.swapaxes(1, 2) * units
        return cls(moments.mass / moments.mass.sum(), moments.mean, covariances), int((values < 1).sum())

    @cached_property
    def _cholesky(self) -> np.ndarray:
        return np.linalg.cholesky(self.covariances)

    @cached_property
    def inverse_cholesky(self) -> np.ndarray:
        return np.linalg.inv(self._cholesky)

    @cached_property
    def _whitener(self) -> np.ndarray:
        """S^(-1/2), as a rotation of the inverse Cholesky factor: exact whatever the columns' units."""
        left, _, right = np.linalg.svd(self._cholesky)
        return left @ right @ self.inverse_cholesky

    def arrays(self) -> dict[str, np.ndarray]:
        return {"weights": self.weights, "means": self.means, "covariances": self.covariances}

    def covariance(self, k: int) -> np.ndarray:
        return self.covariances[k]

    def log_densities(self, values: np.ndarray) -> np.ndarray:
        densities = np.empty((len(values), self.components))
        for k, inverse in enumerate(self.inverse_cholesky):
            z = (values - self.means[k]) @ inverse.T
            peak = -np.log(self._cholesky[k].diagonal()).sum() - 0.5 * self.dims * LOG_2PI
            densities[:, k] = peak - 0.5 * np.einsum("nd,nd->n", z, z)
        return densities

    def sample(self, k: int, normals: np.ndarray) -> np.ndarray:
        return self.means[k] + normals @ self._cholesky[k].T

    def towards(self, other: Mixture, step: float) -> Mixture:
        assert isinstance(other, Full)
        root = (1 - step) * self._whitener @ self.covariances + step * other._whitener @ other.covariances
        means = self.means + step * (other.means - self.means)
        return Full(self._weights_towards(other, step), means, root @ root.swapaxes(1, 2))

    def spread_entries(self, columns: np.ndarray) -> np.ndarray:
        return columns[self._upper[0]] | columns[self._upper[1]]

    def _standard_sums(self, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
        (row, column), whitener = self._upper, self._whitener
        mass, z = moments.mass[..., None], (whitener @ (moments.mean - self.means)[..., None])[..., 0]
        spreads = mass * (z[..., row] * z[..., column] - (row == column))
        if moments.scatter.any():
            spreads += (whitener @ moments.scatter @ whitener.swapaxes(1, 2))[..., row, column]
        return mass * z, spreads * self._off_diagonal / SQRT_2

    def _to_gradient(self, means: np.ndarray, spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        row, column = self._upper
        excess = np.empty((*means.shape, self.dims))  # the sum of g (z z' - 1)
        excess[..., row, column] = excess[..., column, row] = spreads * SQRT_2 / self._off_diagonal
        slope = self._whitener @ excess
        by_root = (slope[..., row, column] + slope[..., column, row]) * np.where(row == column, 0.5, 1)
        return (self._whitener @ means[..., None])[..., 0], by_root


GAUSSIANS: dict[str, type[Diagonal] | type[Full]] = {"diag": Diagonal, "spherical": Spherical, "full": Full}
