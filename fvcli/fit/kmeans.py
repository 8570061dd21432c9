"""The k-means cells that EM starts from."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from fvcli.batch import Rows
from fvcli.mixture.moments import Moments

FLOAT32_RANGE = 30  # in the columns' scales: points further out would round away the distances near them
# k-means++ draws the candidates for several centres at once, which makes its products long and parallel.
# A round adds at most this share to the centres, so the odds of the draw change little within it.
ROUND_SHARE = 0.25
MAX_ROUND_VALUES = 1 << 20  # distances
TASK_CENTRES = 4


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


def as_points(values: np.ndarray, centre: np.ndarray, scale: np.ndarray, double: bool) -> np.ndarray:
    """Rows (N, D) in the units of `column_frame`."""
    points = values - centre
    points /= scale
    is_near = max(points.max(), -points.min()) < FLOAT32_RANGE
    return points.astype(np.float32) if is_near and not double else points


def kmeans_plus_plus(
    points: np.ndarray,
    weights: np.ndarray,
    count: int,
    random: np.random.Generator,
    map: Callable[..., Iterable[np.ndarray]] = map,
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
    nearest = np.full_like(lengths, np.inf)  # each point's squared distance from the chosen ones
    chosen: list[int] = []
    while len(chosen) < count:
        room = min(int(ROUND_SHARE * len(chosen)), MAX_ROUND_VALUES // (trials * len(points)))
        shape = max(min(room, count - len(chosen)), 1), trials if chosen else 1
        odds = weights * nearest if chosen else weights.copy()
        edges = np.cumsum(odds, dtype=np.float64)
        drawn = edges.searchsorted(random.random(shape) * edges[-1], side="right")
        tasks = np.array_split(drawn, max(len(drawn) // TASK_CENTRES, 1))
        found = (own for part in map(partial(_distances, left, right), tasks) for own in part)
        for candidates, distances in zip(drawn, found, strict=True):
            np.minimum(distances, nearest, out=distances)
            best = (distances @ weights).argmin()
            place = candidates[best]
            # An earlier centre of this round may already cover the cluster that they were drawn from.
            if 2 * weights[place] * nearest[place] > odds[place]:
                chosen.append(int(place))
                nearest = np.maximum(distances[best], least)
                weights[place] = 0
    return chosen


def _distances(left: np.ndarray, right: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    return (left[drawn.ravel()] @ right).reshape(*drawn.shape, -1)


def nearest_centres(centres: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(N,). The nearest centre c has the greatest x . c - |c|^2 / 2."""
    closeness = points @ centres.T
    closeness -= np.einsum("kd,kd->k", centres, centres) / 2
    return closeness.argmax(axis=1)


def members_of(cells: np.ndarray, count: int) -> list[np.ndarray]:
    """For each of `count` cells, the places of its rows in rising order. `cells` (N,) has each row's."""
    return np.split(np.argsort(cells, kind="stable"), np.cumsum(np.bincount(cells, minlength=count))[:-1])


def cell_sums(values: np.ndarray, weights: np.ndarray, cells: np.ndarray, count: int) -> np.ndarray:
    """(count, D): the weighted sum of the rows (N, D) in each cell."""
    order = np.argsort(cells, kind="stable")
    sizes = np.bincount(cells, minlength=count)
    starts = np.cumsum(sizes) - sizes
    sums = np.zeros((count, values.shape[1]))
    sums[sizes > 0] = np.add.reduceat(values[order] * weights[order, None], starts[sizes > 0])
    return sums


def cell_moments(rows: Rows, cells: np.ndarray, count: int, full: bool) -> Moments:
    """The moments of `rows` when each belongs wholly to its cell."""
    weights = weights_of(rows)
    mass = np.bincount(cells, weights, count)
    mean = cell_sums(rows.values, weights, cells, count) / np.where(mass > 0, mass, 1)[:, None]
    offsets = rows.values - mean[cells]
    if not full:
        return Moments(mass, mean, cell_sums(offsets**2, weights, cells, count))
    offsets *= np.sqrt(weights)[:, None]
    members = (offsets[places] for places in members_of(cells, count))
    return Moments(mass, mean, np.array([own.T @ own for own in members]))
