"""Gaussian mixtures with diagonal, spherical and full covariance.

Throughout, g is a row's posterior for a component, and z is the row in that component's standard units.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from fvcli.mixture.base import Mixture
from fvcli.mixture.moments import Moments

LOG_2PI = float(np.log(2 * np.pi))
SQRT_2 = float(np.sqrt(2))
THINNEST = 1e-12  # of a fitted covariance's largest eigenvalue, for each dimension


class Diagonal(Mixture):
    """The score is by the means and the deviations."""

    name = "diag"

    def __init__(self, weights: np.ndarray, means: np.ndarray, variances: np.ndarray) -> None:
        super().__init__(weights, means)
        self.variances = variances  # (K, D)
        self.deviations = np.sqrt(variances)

    @classmethod
    def estimate(cls, moments: Moments, floor: np.ndarray) -> tuple[Mixture, int]:
        variances = moments.per_mass(moments.scatter)
        mixture = cls(moments.mass / moments.mass.sum(), moments.mean, np.maximum(variances, floor))
        return mixture, int((variances < floor).sum())

    @property
    def spreads(self) -> np.ndarray:
        """(K, D): the scatter of a unit of each component's mass."""
        return self.variances

    def spreads_beyond(self, earlier: np.ndarray, share: float) -> np.ndarray:
        """`spreads`, moved on by that `share` of the way that they came from the `earlier` ones.

        The way is measured in logarithms, so the variances stay above zero.
        """
        return self.variances * (self.variances / earlier) ** share

    @cached_property
    def log_peaks(self) -> np.ndarray:
        """(K,): each component's log-density at its mean."""
        return -0.5 * (self.dims * LOG_2PI + np.log(self.variances).sum(axis=1))

    def arrays(self) -> dict[str, np.ndarray]:
        return {"weights": self.weights, "means": self.means, "variances": self.variances}

    def covariance(self, k: int) -> np.ndarray:
        return np.diag(self.variances[k])

    def standardise(self, k: int, values: np.ndarray) -> np.ndarray:
        """z (N, D) under component k."""
        z = values - self.means[k]
        z /= self.deviations[k]
        return z

    def log_density(self, k: int, values: np.ndarray) -> np.ndarray:
        z = self.standardise(k, values)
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
        """The Fisher vector's central formula: the sums over the rows of g z and of g (z^2 - 1) / sqrt(2).

        log p = -log sd - z^2 / 2 + constant, whose slopes are z / sd by the mean and (z^2 - 1) / sd by the
        deviation. Their variances, which are the information, are 1 / sd^2 and 2 / sd^2. Dividing each slope
        by the root of its information leaves z and (z^2 - 1) / sqrt(2).

        The moments are about the rows' own mean. With c for that mean's z, the sum of g z is mass c,
        and the sum of g z^2 is scatter / sd^2 + mass c^2.
        """
        mass = moments.mass[..., None]
        centre = (moments.mean - self.means) / self.deviations
        return mass * centre, (moments.scatter / self.variances + mass * (centre * centre - 1)) / SQRT_2

    def _to_gradient(self, means: np.ndarray, spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return means / self.deviations, spreads * SQRT_2 / self.deviations


class Spherical(Diagonal):
    """Each component's variance is repeated in every dimension."""

    name = "spherical"

    @classmethod
    def estimate(cls, moments: Moments, floor: np.ndarray) -> tuple[Mixture, int]:
        variance = moments.scatter.mean(axis=1) / moments.mass
        least = floor.min()  # one variance serves every column, so the finest column decides
        variances = np.repeat(np.maximum(variance, least)[:, None], len(floor), axis=1)
        mixture = cls(moments.mass / moments.mass.sum(), moments.mean, variances)
        return mixture, int((variance < least).sum())

    def spread_entries(self, columns: np.ndarray) -> np.ndarray:
        return np.array([columns.all()])

    def _standard_sums(self, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
        """The slope by the one deviation is the sum of the D columns' slopes, with D times the variance."""
        means, spreads = super()._standard_sums(moments)
        return means, spreads.sum(axis=-1, keepdims=True) / np.sqrt(self.dims)

    def _to_gradient(self, means: np.ndarray, spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return means / self.deviations, spreads * np.sqrt(2 * self.dims) / self.deviations[:, :1]


class Full(Mixture):
    """The score is by the means and the upper triangle of S^(1/2), the symmetric root of each covariance."""

    name = "full"
    full = True

    def __init__(self, weights: np.ndarray, means: np.ndarray, covariances: np.ndarray) -> None:
        """`covariances` is (K, D, D), or (1, D, D) for one that all components share."""
        super().__init__(weights, means)
        self.distinct_covariances = covariances
        self.covariances = self._for_each(covariances)

    @classmethod
    def estimate(cls, moments: Moments, floor: np.ndarray) -> tuple[Mixture, int]:
        """`floor` may also be (K, D), with a row for each component."""
        covariances = moments.per_mass(moments.scatter)
        covariances += covariances.swapaxes(1, 2)  # products leave the two halves a rounding apart
        covariances /= 2
        floored = 0
        # Nearly all covariances clear the floor, and that is far cheaper to test than to mend.
        if not _positive_definite(covariances, less=floor):
            floored = sum(map(_raise_to_floor, covariances, np.broadcast_to(floor, moments.mean.shape)))
        return cls(moments.mass / moments.mass.sum(), moments.mean, covariances), floored

    @property
    def spreads(self) -> np.ndarray:
        """(K, D, D): the scatter of a unit of each component's mass."""
        return self.covariances

    def spreads_beyond(self, earlier: np.ndarray, share: float) -> np.ndarray:
        """`spreads`, moved on by that `share` of the way that they came from the `earlier` ones.

        The way is measured in Cholesky factors, so no variance turns negative.
        """
        factors = self._cholesky + share * (self._cholesky - np.linalg.cholesky(earlier))
        return factors @ factors.swapaxes(1, 2)

    @cached_property
    def _cholesky(self) -> np.ndarray:
        return self._for_each(np.linalg.cholesky(self.distinct_covariances))

    @cached_property
    def inverse_cholesky(self) -> np.ndarray:
        return self._for_each(np.linalg.inv(self._cholesky[: len(self.distinct_covariances)]))

    @cached_property
    def log_peaks(self) -> np.ndarray:
        """(K,): each component's log-density at its mean."""
        return -0.5 * self.dims * LOG_2PI - np.log(self._cholesky.diagonal(axis1=1, axis2=2)).sum(axis=1)

    @cached_property
    def whitener(self) -> np.ndarray:
        """S^(-1/2), as a rotation of the inverse Cholesky factor: exact whatever the columns' units."""
        whitener = np.empty(self.distinct_covariances.shape)
        for k in range(len(whitener)):
            left, _, right = np.linalg.svd(self._cholesky[k])
            whitener[k] = left @ right @ self.inverse_cholesky[k]
        return self._for_each(whitener)

    def _for_each(self, matrices: np.ndarray) -> np.ndarray:
        """(K, D, D). A shared matrix is repeated as a view, which takes no room."""
        if len(matrices) == self.components:
            return matrices
        return np.broadcast_to(matrices, (self.components, self.dims, self.dims))

    @cached_property
    def _upper(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each entry of the variances part."""
        row, column = np.triu_indices(self.dims)
        return row, column

    @cached_property
    def _off_diagonal(self) -> np.ndarray:
        """An entry off the diagonal stands for two, so it gets sqrt(2) and lengths are kept."""
        row, column = self._upper
        return np.where(row == column, 1, SQRT_2)

    def arrays(self) -> dict[str, np.ndarray]:
        return {"weights": self.weights, "means": self.means, "covariances": self.distinct_covariances}

    def covariance(self, k: int) -> np.ndarray:
        return self.covariances[k]

    def standardise(self, k: int, values: np.ndarray) -> np.ndarray:
        """z (N, D) under component k, up to a rotation."""
        return (values - self.means[k]) @ self.inverse_cholesky[k].T

    def log_density(self, k: int, values: np.ndarray) -> np.ndarray:
        z = self.standardise(k, values)
        return self.log_peaks[k] - 0.5 * np.einsum("nd,nd->n", z, z)

    def log_densities(self, values: np.ndarray) -> np.ndarray:
        if len(self.distinct_covariances) < self.components:
            # One whitening serves them all, and leaves spheres of variance 1.
            spheres = Diagonal(self.weights, self.standardise(0, self.means), np.ones_like(self.means))
            return spheres.log_densities(self.standardise(0, values)) + self.log_peaks - spheres.log_peaks
        return np.stack([self.log_density(k, values) for k in range(self.components)], axis=1)

    def sample(self, k: int, normals: np.ndarray) -> np.ndarray:
        return self.means[k] + normals @ self._cholesky[k].T

    def towards(self, other: Mixture, step: float) -> Mixture:
        assert isinstance(other, Full)
        # S^(-1/2) S is the symmetric root.
        root = (1 - step) * self.whitener @ self.covariances + step * other.whitener @ other.covariances
        means = self.means + step * (other.means - self.means)
        return Full(self._weights_towards(other, step), means, root @ root.swapaxes(1, 2))

    def spread_entries(self, columns: np.ndarray) -> np.ndarray:
        row, column = self._upper
        return columns[row] | columns[column]

    def _standard_sums(self, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
        """As for a diagonal, with z = S^(-1/2) (x - mean) and the matrix z z' - 1 in place of z^2 - 1."""
        row, column = self._upper
        whitener = self.whitener
        mass = moments.mass[..., None]
        centre = (whitener @ (moments.mean - self.means)[..., None])[..., 0]
        spreads = mass * (centre[..., row] * centre[..., column] - (row == column))
        if moments.scatter.any():  # single rows have none
            spreads += (whitener @ moments.scatter @ whitener.swapaxes(1, 2))[..., row, column]
        return mass * centre, spreads * self._off_diagonal / SQRT_2

    def _to_gradient(self, means: np.ndarray, spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """log p = -log det R - |z|^2 / 2 for the root R, whose slope by R is R^-1 (z z' - 1)."""
        row, column = self._upper
        excess = np.empty((*means.shape, self.dims))  # the sum of g (z z' - 1)
        excess[..., row, column] = excess[..., column, row] = spreads * SQRT_2 / self._off_diagonal
        slope = self.whitener @ excess
        # One parameter off the diagonal moves two entries of R.
        by_root = (slope[..., row, column] + slope[..., column, row]) * np.where(row == column, 0.5, 1)
        return (self.whitener @ means[..., None])[..., 0], by_root


def _positive_definite(covariances: np.ndarray, less: np.ndarray) -> bool:
    """Whether `covariances` (..., D, D) have more than the variances `less` (..., D) in every direction."""
    try:
        np.linalg.cholesky(covariances - less[..., None] * np.eye(less.shape[-1]))
    except np.linalg.LinAlgError:
        return False
    return True


def _raise_to_floor(covariance: np.ndarray, floor: np.ndarray) -> int:
    """Mend `covariance` (D, D) in place, and count the directions in which it was under `floor` (D,)."""
    if _positive_definite(covariance, less=floor):
        return 0
    # In units of the floor, the bound is that no eigenvalue falls under 1.
    units = np.outer(np.sqrt(floor), np.sqrt(floor))
    values, vectors = np.linalg.eigh(covariance / units)
    # A direction far thinner than the widest one would be lost in its rounding, and leave no inverse.
    least = max(1, THINNEST * len(floor) * values[-1])
    lift = vectors * np.sqrt(np.maximum(least - values, 0))
    covariance += lift @ lift.T * units
    return int((values < least).sum())


Gaussians = Diagonal | Full
GAUSSIANS: dict[str, type[Gaussians]] = {"diag": Diagonal, "spherical": Spherical, "full": Full}
