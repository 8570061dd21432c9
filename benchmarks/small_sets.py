"""Small tables that trouble EM, each with the mixture that a user would ask for."""

import csv
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn import datasets

Random = np.random.Generator


class SmallSet(NamedTuple):
    name: str
    components: int
    covariance: str
    rows: np.ndarray  # (N, D), in random order


def blobs(
    random: Random, count: int, centres: object, deviations: object = 1, shares: object = None
) -> np.ndarray:
    centres = np.array(centres, float).reshape(len(centres), -1)
    shares = np.ones(len(centres)) if shares is None else np.array(shares, float)
    which = random.choice(len(centres), count, p=shares / shares.sum())
    return random.normal(centres[which], np.broadcast_to(deviations, len(centres))[which, None])


def tilted(random: Random, count: int, components: int, dims: int, spread: float) -> np.ndarray:
    """Clusters with random full covariances."""
    which = random.integers(components, size=count)
    factors = random.normal(size=(components, dims, dims)) / dims**0.5
    centres = random.normal(0, spread, (components, dims))
    return centres[which] + np.einsum("nij,nj->ni", factors[which], random.normal(size=(count, dims)))


def with_code(random: Random, rows: np.ndarray, cells: int) -> np.ndarray:
    """With that many cells replaced by a code for a missing value."""
    rows[random.integers(len(rows), size=cells), 0] = -9999
    return rows


def with_noise(random: Random, rows: np.ndarray, columns: int) -> np.ndarray:
    return np.column_stack([rows, random.normal(size=(len(rows), columns))])


def with_clutter(random: Random, rows: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([rows, random.uniform(-50, 50, (count, rows.shape[1]))])


SQUARE = [(0, 0), (8, 0), (0, 8), (8, 8)]
CORNERS = [(0, 0, 0), (5, 0, 0), (0, 5, 0), (0, 0, 5)]
GRID = np.mgrid[:5, :5].reshape(2, -1).T * 5
RECIPES: dict[str, tuple[int, str, Callable[[Random], np.ndarray]]] = {
    "unequal sizes": (4, "diag", lambda r: blobs(r, 4000, SQUARE, shares=[80, 15, 4, 1])),
    "unequal widths": (3, "diag", lambda r: blobs(r, 3000, [0, 200, -300], [0.01, 0.02, 30])),
    "a rare cluster": (3, "full", lambda r: blobs(r, 40_000, [(0, 0), (4, 0), (9, 9)], shares=[500, 500, 1])),
    "overlapping": (2, "full", lambda r: blobs(r, 20_000, [(0, 0), (1.5, 0.5)], shares=[3, 1])),
    "one inside another": (3, "diag", lambda r: blobs(r, 6000, [(0, 0), (0, 0), (1, 1)], [5, 1, 0.2])),
    "a grid of 25": (25, "diag", lambda r: blobs(r, 5000, GRID)),
    "40 clusters, D = 16": (40, "diag", lambda r: blobs(r, 10_000, r.normal(0, 3, (40, 16)))),
    "tilted, D = 6": (8, "full", lambda r: tilted(r, 6000, 8, 6, spread=1.5)),
    "spheres, D = 10": (
        6,
        "spherical",
        lambda r: blobs(r, 4000, r.normal(0, 2, (6, 10)), r.uniform(0.5, 2, 6)),
    ),
    "30 columns of noise": (4, "diag", lambda r: with_noise(r, blobs(r, 4000, SQUARE), 30)),
    "mixed units": (4, "full", lambda r: blobs(r, 3000, CORNERS) * [1000, 1, 0.1]),
    "no clusters": (5, "diag", lambda r: r.normal(size=(2000, 4))),
    "two moons": (8, "full", lambda r: datasets.make_moons(3000, noise=0.08, random_state=r.integers(99))[0]),
    "log-normal": (8, "diag", lambda r: r.lognormal(0, 2, (10_000, 3))),
    "Pareto": (8, "diag", lambda r: r.pareto(1.5, (10_000, 2))),
    "Student's t clusters": (6, "full", lambda r: blobs(r, 8000, SQUARE, 0) + r.standard_t(3, (8000, 2))),
    "a missing-value code": (5, "diag", lambda r: with_code(r, blobs(r, 20_000, CORNERS, 0.1), cells=12)),
    "uniform clutter": (5, "full", lambda r: with_clutter(r, blobs(r, 4000, SQUARE), 80)),
    "repeated rows": (4, "diag", lambda r: blobs(r, 600, CORNERS).repeat(5, axis=0)),
    "counts": (3, "diag", lambda r: r.poisson(r.uniform(5, 60, (3, 5))[r.integers(3, size=4000)])),
    "rounded to integers": (4, "full", lambda r: blobs(r, 4000, SQUARE, 1.5).round()),
    "ratings from 1 to 5": (4, "diag", lambda r: blobs(r, 3000, [[2] * 4, [4] * 4]).round().clip(1, 5)),
    "iris": (3, "full", lambda r: datasets.load_iris().data),
    "wine": (3, "diag", lambda r: datasets.load_wine().data),
    "breast cancer": (4, "diag", lambda r: datasets.load_breast_cancer().data),
}


def small_sets(seed: int, tables: Path | None) -> Iterator[SmallSet]:
    """`tables` is a folder with Old Faithful and the horse kicks, as in Rdatasets, less the row names."""
    recipes = dict(RECIPES)
    if tables:
        faithful, kicks = (_numbers(tables / f"{name}.csv") for name in ("faithful", "horse_kicks"))
        recipes["Old Faithful"] = (2, "full", lambda r: faithful)
        recipes["horse kicks"] = (2, "diag", lambda r: kicks[:, :1].repeat(kicks[:, 1].astype(int), axis=0))
    for place, (name, (components, covariance, recipe)) in enumerate(recipes.items()):
        random = np.random.default_rng([seed, place])
        yield SmallSet(name, components, covariance, random.permutation(recipe(random).astype(float)))


def _numbers(path: Path) -> np.ndarray:
    with open(path, newline="") as file:
        return np.array(list(csv.reader(file))[1:], float)
