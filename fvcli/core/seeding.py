"""Random choices: uniform samples of rows, and the k-means++ centres that EM starts from."""

from __future__ import annotations

import numpy as np

from fvcli.core.moments import Rows


def sample_indices(population: int, count: int, random: np.random.Generator) -> np.ndarray:
    """`count` different indices in rising order, in memory that follows the count."""
    if population <= 3 * count:
        return np.sort(random.permutation(population)[:count])
    chosen = np.empty(0, np.int64)
    while len(chosen) < count:
        chosen = np.sort(np.concatenate([chosen, random.integers(population, size=count - len(chosen))]))
        chosen = chosen[np.diff(chosen, prepend=-1) > 0]
    return chosen


def distinct(rows: Rows) -> Rows:
    """Each different row once, in float64 and in the order given, with the total weight of its copies."""
    if rows.weights is not None:
        rows = rows.take(rows.weights > 0)
    values = np.add(rows.values, 0.0, dtype=np.float64, order="C")  # adding zero turns -0.0 into 0.0
    as_bytes = values.view(f"V{values.shape[1] * 8}")[:, 0]
    _, first, copies = np.unique(as_bytes, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return Rows(values[first[order]], np.bincount(copies, rows.weights, len(first))[order].astype(np.float64))


def kmeans_plus_plus(
    points: np.ndarray, weights: np.ndarray, count: int, random: np.random.Generator
) -> list[int]:
    """The places of `count` of the distinct `points`. Each is the best of a few drawn by squared distance."""
    points = points - points.mean(axis=0)
    lengths, trials = np.einsum("nd,nd->n", points, points), 2 + int(np.log(count))
    least = 1e-14 * lengths.max() or 1  # the products' rounding must not rule a point out
    weights, nearest = weights.copy(), np.full(len(points), np.inf)
    chosen: list[int] = []
    for _ in range(count):
        chances = np.cumsum(weights * nearest if chosen else weights)
        drawn = chances.searchsorted(random.random(trials if chosen else 1) * chances[-1], side="right")
        distances = (-2 * points[drawn]) @ points.T
        distances += lengths
        distances += lengths[drawn, None]
        np.minimum(distances, nearest, out=distances)
        best = (distances @ weights).argmin()
        chosen.append(int(drawn[best]))
        nearest, weights[drawn[best]] = np.maximum(distances[best], least), 0
    return chosen


def column_scales(values: np.ndarray) -> np.ndarray:
    """(D,): each column's range, less the widest tenth of the gaps between its values.

    Distances in these units do not depend on the data's, and unlike the standard deviation
    they leave clusters that lie far apart far apart.
    """
    gaps = np.sort(np.diff(np.sort(np.ascontiguousarray(values.T), axis=1), axis=1), axis=1)
    kept = gaps.shape[1] - np.count_nonzero(gaps, axis=1) // 10
    scales = np.array([column[:count].sum() for column, count in zip(gaps, kept, strict=True)])
    return np.where(scales > 0, scales, np.where(values[0] == 0, scales.max() or 1, np.abs(values[0])))
