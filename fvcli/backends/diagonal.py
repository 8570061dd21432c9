"""What the fast scorers of diagonal and spherical mixtures share: when float32 will do, and its results."""

from __future__ import annotations

import numpy as np

from fvcli.backends.scorer import ScoreBatch
from fvcli.batch import Rows
from fvcli.mixture.gaussian import Diagonal
from fvcli.mixture.moments import Moments

EPSILON = 2.0**-24  # the most that rounding to float32 changes a number, relatively
# A sum about one origin for all components cancels. It loses as many digits as a component's *reach* has: its
# squared distance from that origin, in its own deviations. Float32 has seven, and an EM step needs four.
FLOAT32_REACH = 1500
# A vector can try float32 further out, because its error is estimated and it is computed again if need be.
CHECKED_REACH = 20_000


def centre_of(mixture: Diagonal) -> np.ndarray:
    """(D,): the mixture's mean."""
    return mixture.weights @ mixture.means


def origin_of(mixture: Diagonal, far: float = 1) -> np.ndarray:
    """(D,): what to take off each row. That is the centre, where it is over `far` deviations from zero.

    Elsewhere centring gains little, and it would turn a rectified column's exact zeros into rounding errors.
    """
    centre = centre_of(mixture)
    spread = np.sqrt(mixture.weights @ (mixture.variances + (mixture.means - centre) ** 2))
    return np.where(np.abs(centre) > far * spread, centre, 0)


def scale_of(mixture: Diagonal) -> np.ndarray:
    """(D,): what brings each column to a variance of 1 within the components."""
    return 1 / np.sqrt(mixture.weights @ mixture.variances)


def in_float32_range(mixture: Diagonal) -> bool:
    """Whether squares in the data's units stay far from overflow and underflow."""
    largest = max(mixture.deviations.max(), np.abs(mixture.means).max() * 1e-10)
    return bool(mixture.deviations.min() > 1e-10 and largest < 1e10)


def near_origin(mixture: Diagonal, temperature: float, reach: float = FLOAT32_REACH) -> bool:
    """Whether float32 can hold every component's sums about the origin, itself rounded to float32."""
    reaches = ((mixture.means - origin_of(mixture).astype(np.float32)) / mixture.deviations) ** 2
    reaches /= max(temperature, 1)  # a component then takes rows that spread as many times more
    # In many dimensions every component lies a deviation or two from the origin in each column.
    return bool(reaches.max() <= reach and reaches.sum(axis=1).max() <= reach + 4 * mixture.dims)


def trustworthy(moments: Moments, mixture: Diagonal, *parts: Rows) -> bool:
    """Whether float32 gave these moments without overflow, and without cancelling their scatter,
    which happens when the rows lie close together and far from their component's mean."""
    scatter = moments.scatter.sum(axis=0)
    if not np.isfinite(moments.log_likelihood + scatter.sum()):
        return False
    moved = moments.mass @ (moments.mean - mixture.means) ** 2
    negligible = 1e-8 * (moments.mass @ mixture.variances)
    doubtful = np.flatnonzero(moved > np.maximum(100 * scatter, negligible))
    if not len(doubtful):
        return True
    # A sparse column is all but silent in many a piece. Its floor is far above what that rounds away.
    silent = sum((rows.values[:, doubtful.tolist()] == 0).sum(0) for rows in parts)
    return bool(np.all(2 * silent > sum(len(rows.values) for rows in parts)))


def has_variance_by_column(mixture: Diagonal) -> bool:
    """False for a spherical mixture, whose score has one variance entry for each component."""
    return mixture.part_sizes["variances"] == mixture.means.size


@np.errstate(over="ignore", invalid="ignore")  # the caller judges what is not finite
def own_entries(mixture: Diagonal, batch: ScoreBatch, entries: np.ndarray) -> np.ndarray:
    """The mixture's scores or errors (S, F), from a diagonal mixture's under weights with a mean of 1."""
    if not has_variance_by_column(mixture):
        shared, variances = np.split(entries, [mixture.components * (1 + mixture.dims)], axis=1)
        summed = variances.reshape(-1, mixture.components, mixture.dims).sum(axis=2, dtype=np.float64)
        entries = np.hstack([shared, summed / np.sqrt(mixture.dims)])
    return entries if batch.rows.weights is None else entries * batch.mean_weights()[:, None]
