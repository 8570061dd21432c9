"""One covariance and what follows from it. It is a matrix (D, D), or only its variances (D,) if diagonal."""

from __future__ import annotations

import numpy as np

from fvcli.errors import FvError, listing

SINGULAR = 1e-13  # the least eigenvalue of a correlation matrix, per dimension, that counts as above zero


def variances_of(covariance: np.ndarray) -> np.ndarray:
    return covariance.diagonal() if covariance.ndim == 2 else covariance


def matrix_of(covariance: np.ndarray) -> np.ndarray:
    return covariance if covariance.ndim == 2 else np.diag(covariance)


def from_option(values: tuple[float, ...], dims: int, option: str) -> np.ndarray:
    """From one variance, D variances or D x D values."""
    if len(values) not in (1, dims, dims * dims):
        raise FvError(
            f"{option} has {len(values)} values, and the data has {dims} columns",
            f"Give 1 variance, {dims} variances or the {dims * dims} values of the matrix.",
        )
    covariance = np.reshape(values, (dims, dims)) if len(values) > dims else np.full(dims, values, float)
    if not np.allclose(covariance, covariance.T, atol=0) or singularity(covariance):
        raise FvError(f"{option} is not symmetric and positive definite", "Check its values.")
    return covariance


def shrunk(covariance: np.ndarray, share: float) -> np.ndarray:
    """With that `share` of it moved to the sphere of the same total variance."""
    sphere = np.full(len(covariance), share * variances_of(covariance).mean())
    return (1 - share) * covariance + (np.diag(sphere) if covariance.ndim == 2 else sphere)


def singularity(covariance: np.ndarray, degrees: float = np.inf) -> str | None:
    """Why `covariance`, which rests on `degrees` independent rows, has no inverse; None if it has one."""
    dims = len(covariance)
    constant = np.flatnonzero(variances_of(covariance) <= 0)
    if len(constant):
        return "too few rows" if degrees < 1 else f"constant columns: {listing(constant)}"
    if covariance.ndim == 1:
        return None
    # Correlations have no units. They have a Cholesky factor just when all their eigenvalues are above zero.
    correlations = covariance / _units(covariance)
    correlations[np.diag_indices(dims)] -= SINGULAR * dims
    try:
        np.linalg.cholesky(correlations)
    except np.linalg.LinAlgError:
        return (
            f"too few rows for {dims} columns"
            if degrees < dims
            else "some columns are combinations of others"
        )
    return None


class Density:
    """The Gaussian with a covariance S that is not singular."""

    def __init__(self, covariance: np.ndarray) -> None:
        log_determinant = np.log(variances_of(covariance)).sum()
        if covariance.ndim == 1:
            self._precision = 1 / covariance
        else:
            # Through the correlations, so that the columns' units cost no digits.
            correlations = covariance / _units(covariance)
            log_determinant += np.linalg.slogdet(correlations)[1]
            self._precision = np.linalg.inv(correlations)
            self._precision /= _units(covariance)
        self._log_peak = -(len(covariance) * np.log(2 * np.pi) + log_determinant) / 2

    def log_likelihood(self, count: float, scatter: np.ndarray) -> float:
        """Of rows with that `scatter` about the mean. Their squared distances add up to tr(S^-1 scatter)."""
        if self._precision.ndim == 1:
            scatter = variances_of(scatter)
        return float(count * self._log_peak - np.vdot(self._precision, scatter) / 2)


def standard_errors(covariance: np.ndarray, count: float) -> np.ndarray:
    """Of its entries, from the inverse information: Var(S_ij) = (S_ii S_jj + S_ij^2) / n."""
    if covariance.ndim == 1:
        return covariance * np.sqrt(2 / count)
    return np.hypot(_units(covariance), covariance) / np.sqrt(count)


def _units(covariance: np.ndarray) -> np.ndarray:
    deviations = np.sqrt(covariance.diagonal())
    return np.outer(deviations, deviations)
