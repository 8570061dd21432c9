"""Random choices: uniform samples of rows, and the k-means cells that EM starts from."""

from __future__ import annotations

import numpy as np

from fvcli.batch import Rows
from fvcli.mixture.moments import Moments


def weights_of(rows: Rows) -> np.ndarray:
    return np.ones(len(rows.values)) if rows.weights is None else rows.weights


def distinct(rows: Rows) -> Rows:
    """Each different row once, in float64 and in the order given, with the total weight of its copies."""
    if rows.weights is not None:
        rows = rows.take(rows.weights > 0)
    values = np.add(rows.values, 0.0, dtype=np.float64, order="C")  # adding zero turns -0.0 into 0.0
    as_bytes = values.view(f"V{values.shape[1] * 8}")[:, 0]
    _, first, copies = np.unique(as_bytes, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return Rows(values[first[order]], np.bincount(copies, rows.weights, len(first))[order].astype(np.float64))


def column_frame(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median (D,) and scale (D,), in which k-means measures its distances.

    The scale is the range less the widest tenth of the gaps between values. So it follows the data's units,
    and unlike a standard deviation it is swollen neither by outliers nor by the space between clusters.
    """
    ordered = np.sort(np.ascontiguousarray(values.T), axis=1)
    gaps = np.sort(np.diff(ordered, axis=1), axis=1)
    kept = gaps.shape[1] - np.count_nonzero(gaps, axis=1) // 10
    scales = np.sum(gaps, axis=1, where=np.arange(gaps.shape[1]) < kept[:, None])
    medians = ordered[:, len(values) // 2]
    for_constant = np.where(medians == 0, scales.max() or 1, np.abs(medians))
    return medians, np.where(scales > 0, scales, for_constant)


def kmeans_plus_plus(
    points: np.ndarray, weights: np.ndarray, count: int, random: np.random.Generator
) -> list[int]:
    """The places of `count` of the distinct `points`. Each is the best of a few drawn by squared distance."""
    lengths = np.einsum("nd,nd->n", points, points)
    # |a - b|^2 = (-2a, |a|^2, 1) . (b, 1, |b|^2), so one product gives a few points' distances to all.
    ones = np.ones_like(lengths)
    left = np.column_stack([-2 * points, lengths, ones])
    right = np.vstack([points.T, ones, lengths])
    least = np.finfo(points.dtype).eps * (lengths + 1e-10)  # rounding must not rule a point out
    trials = 2 + int(np.log(count))
    weights = np.maximum(weights / weights.max(), 1e-15).astype(points.dtype)
    nearest = np.full_like(lengths, np.inf)
    chosen: list[int] = []
    for _ in range(count):
        chances = np.cumsum(weights * nearest if chosen else weights, dtype=np.float64)
        drawn = chances.searchsorted(random.random(trials if chosen else 1) * chances[-1], side="right")
        distances = np.minimum(left[drawn] @ right, nearest)
        best = (distances @ weights).argmin()
        chosen.append(int(drawn[best]))
        nearest = np.maximum(distances[best], least)
        weights[drawn[best]] = 0
    return chosen


def nearest_centres(centres: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(N,). The nearest centre c has the greatest x . c - |c|^2 / 2."""
    closeness = points @ centres.T
    closeness -= np.einsum("kd,kd->k", centres, centres) / 2
    return closeness.argmax(axis=1)


def members_of(cells: np.ndarray, count: int) -> list[np.ndarray]:
    """For each of `count` cells, the places of its rows in rising order. `cells` (N,) has each row's."""
    return np.split(np.argsort(cells, kind="stable"), np.cumsum(np.bincount(cells, minlength=count))[:-1])


def cell_means(points: np.ndarray, weights: np.ndarray, cells: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """k-means' next centres (K, D). An empty cell keeps the one that it has."""
    means = centres.copy()
    for k, members in enumerate(members_of(cells, len(centres))):
        if len(members):
            shares = weights[members] / weights[members].sum()
            means[k] = shares.astype(points.dtype) @ points[members]
    return means


def cell_moments(rows: Rows, cells: np.ndarray, count: int, full: bool) -> Moments:
    """The moments of `rows` when each belongs wholly to its cell."""
    dims = rows.values.shape[1]
    weights = weights_of(rows)
    mass = np.bincount(cells, weights, count)
    mean = np.zeros((count, dims))
    scatter = np.zeros((count, dims, dims) if full else (count, dims))
    for k, members in enumerate(members_of(cells, count)):
        if len(members):
            offsets = rows.values[members].astype(np.float64)
            own = weights[members]
            mean[k] = own / mass[k] @ offsets
            offsets -= mean[k]
            scatter[k] = offsets.T * own @ offsets if full else own @ offsets**2
    return Moments(mass, mean, scatter)
