"""Moves that EM cannot make: taking a component from where it is little needed to where it is needed most.

EM only nudges components, so two that share one cluster stay there while another straddles two. A move
removes one component and splits another. This module estimates, on a sample, what each removal costs and what
each split gains. That only ranks the moves: whoever makes one runs EM, and keeps it if the fit is better.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fvcli.batch import Rows
from fvcli.fit.kmeans import weights_of
from fvcli.fit.m_step import moments_of, with_prior
from fvcli.mixture.gaussian import Diagonal, Gaussians
from fvcli.mixture.moments import Moments

POWER_STEPS = 3
SPLIT_STEPS = 4
PRIOR_ROWS = 2  # of its parent's shape, given to each half so that a few rows make no spike
# A removal costs less than its estimate, which leaves the neighbours where they are.
COST_SHARE = 0.5


class Rivals(NamedTuple):
    """For each row (N,), its two most probable components, and the log of the odds between them."""

    first: np.ndarray
    second: np.ndarray
    margin: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray) -> Rivals:
        """From log(weight x density) (N, K), which it overwrites."""
        rows = np.arange(len(scores))
        first = scores.argmax(axis=1)
        best = scores[rows, first]
        scores[rows, first] = -np.inf
        second = scores.argmax(axis=1)
        return cls(first, second, best - scores[rows, second])


class Split(NamedTuple):
    """The best way found to make two components of one."""

    gain: float  # nats a row of the component
    rows: Rows  # those that it was found on
    posteriors: np.ndarray  # (N, 2)


def best_splits(mixture: Gaussians, floor: np.ndarray, owned: dict[int, Rows]) -> dict[int, Split]:
    """For each component in `owned`, two Gaussians fitted to its rows, from each of three first guesses.

    The B components are worked together, in their own standard units, padded to N rows with weights of 0.
    """
    length = max(len(rows.values) for rows in owned.values())
    z = np.zeros((len(owned), length, mixture.dims), np.float32)
    weights = np.zeros((len(owned), 1, length), np.float32)
    for place, (k, rows) in enumerate(owned.items()):
        z[place, : len(rows.values)] = mixture.standardise(k, rows.values).clip(-1e4, 1e4)
        weights[place, 0, : len(rows.values)] = weights_of(rows) / rows.mean_weight
    chosen = list(owned)
    halves: _DiagonalHalves | _FullHalves
    if isinstance(mixture, Diagonal):
        halves = _DiagonalHalves(z, np.minimum(floor / mixture.variances[chosen], 1))
        by_column = z
    else:
        whiteners = mixture.inverse_cholesky[chosen]
        halves = _FullHalves(z, whiteners * floor @ whiteners.swapaxes(1, 2))
        # Whitening hides a component's long axis, which standard units column by column still show.
        factors = np.linalg.inv(whiteners)
        correlate = factors / np.linalg.norm(factors, axis=2, keepdims=True)
        by_column = z @ correlate.swapaxes(1, 2).astype(np.float32)

    shares = _guesses(z, by_column, weights).astype(np.float32)  # (B, 3, N): each row's in the first half
    for _ in range(SPLIT_STEPS):
        scores = halves.scores(np.concatenate([shares, 1 - shares], axis=1) * weights)
        first, second = np.split(scores, 2, axis=1)
        shares = (1 + np.tanh((first - second) / 2)) / 2  # the logistic function
    gains = ((np.logaddexp(first, second) - halves.scores(weights)) * weights).sum(axis=2)
    splits = {}
    for place, (k, rows) in enumerate(owned.items()):
        best = gains[place].argmax()
        share = shares[place, best, : len(rows.values)].astype(np.float64)
        # Each parameter that a split adds gains half a nat by chance alone.
        gain = (gains[place, best] - mixture.length / mixture.components / 2) / len(share)
        splits[k] = Split(float(gain), rows, np.column_stack([share, 1 - share]))
    return splits


def _guesses(z: np.ndarray, by_column: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(B, 3, N): three ways to cut each component's rows in two."""
    shares = weights / weights.sum(axis=2, keepdims=True)
    y = by_column - shares @ by_column

    # Across its long axis, found by power iteration from the first row.
    along = y[:, :1] @ y.swapaxes(1, 2)
    for _ in range(POWER_STEPS):
        axis = (along * shares) @ y
        along = axis / (np.abs(axis).max(axis=2, keepdims=True) + 1e-30) @ y.swapaxes(1, 2)

    # Across its most two-humped column. Kurtosis less squared skewness is 3 for a normal, 1 for two points.
    squares = y * y
    second, third, fourth = ((shares @ (squares * power)).astype(np.float64) for power in (1, y, squares))
    varies = second > 1e-6
    second = np.where(varies, second, 1)
    humped = np.where(varies, fourth / second**2 - third**2 / second**3, np.inf).argmin(axis=2)
    across = np.take_along_axis(y, humped[:, :, None], axis=2).swapaxes(1, 2)

    # Into a core and a halo, for heavy tails and outliers.
    radii = np.einsum("bnd,bnd->bn", z, z)[:, None]
    outside = radii - (radii * shares).sum(axis=2, keepdims=True)
    return np.concatenate([along, across, outside], axis=1) > 0


class _DiagonalHalves:
    """Fits diagonal Gaussians to rows z (B, N, D), with the variances `floor` (B, D) added."""

    def __init__(self, z: np.ndarray, floor: np.ndarray) -> None:
        self._terms = np.concatenate([z, z * z], axis=2)
        self._floor = floor[:, None].astype(np.float32)

    def scores(self, posteriors: np.ndarray) -> np.ndarray:
        """(B, H, N): the log of mass x density, under the H Gaussians that these posteriors give."""
        mass = posteriors.sum(axis=2, keepdims=True) + 1e-6
        sums, squares = np.split(posteriors @ self._terms, 2, axis=2)
        means = sums / mass
        variances = (np.maximum(squares - sums * means, 0) + PRIOR_ROWS) / (mass + PRIOR_ROWS) + self._floor
        constants = np.log(mass) - (np.log(variances) + means**2 / variances).sum(axis=2, keepdims=True) / 2
        coefficients = np.concatenate([means / variances, -0.5 / variances], axis=2)
        return coefficients @ self._terms.swapaxes(1, 2) + constants


class _FullHalves:
    """The same for full covariances, with `floor` (B, D, D)."""

    def __init__(self, z: np.ndarray, floor: np.ndarray) -> None:
        self._z = np.ascontiguousarray(z.swapaxes(1, 2)[:, None], np.float64)  # (B, 1, D, N)
        self._floor = floor[:, None]

    def scores(self, posteriors: np.ndarray) -> np.ndarray:
        g = posteriors[:, :, None].astype(np.float64)  # (B, H, 1, N)
        mass = g.sum(axis=3, keepdims=True) + 1e-6
        offsets = self._z - self._z @ g.swapaxes(2, 3) / mass
        scatter = (offsets * g) @ offsets.swapaxes(2, 3) + PRIOR_ROWS * np.eye(offsets.shape[2])
        factors = np.linalg.cholesky(scatter / (mass + PRIOR_ROWS) + self._floor)
        standard = np.linalg.inv(factors) @ offsets
        log_volumes = np.log(factors.diagonal(axis1=2, axis2=3)).sum(axis=2, keepdims=True)
        return np.log(mass[:, :, 0]) - log_volumes - np.einsum("bhdn,bhdn->bhn", standard, standard) / 2


@dataclass(frozen=True)
class Moves:
    """What could be done to `mixture`. Costs and gains (K,) are in nats a row of the whole sample."""

    mixture: Gaussians
    costs: np.ndarray
    heirs: np.ndarray  # (K,) the component that would take most of each one's rows
    gains: np.ndarray
    splits: dict[int, Split]

    @classmethod
    def of(cls, mixture: Gaussians, sample: Rows, rivals: Rivals, splits: dict[int, Split]) -> Moves:
        count = mixture.components
        shares = weights_of(sample) / sample.total
        # Without a component, a row keeps the part 1 - g of its density. The others share the freed weight,
        # which wins back about that weight.
        margin = rivals.margin.astype(np.float64)
        costs = np.bincount(rivals.first, shares * np.logaddexp(0, margin), count)
        costs += np.bincount(rivals.second, shares * np.logaddexp(0, -margin), count)
        costs -= mixture.weights
        heirs = np.arange(count)
        pairs, rows = np.unique(rivals.first * count + rivals.second, return_counts=True)
        for pair in pairs[np.argsort(rows, kind="stable")]:  # the commonest comes last
            heirs[pair // count] = pair % count
        gains = np.full(count, -np.inf)
        for k, split in splits.items():
            gains[k] = split.gain * mixture.weights[k]
        return cls(mixture, costs, heirs, gains, splits)

    def proposals(self, weight: float) -> Iterator[Moments]:
        """The moments of changed mixtures, for rows of that total `weight`, the most promising first.

        All the moves that look worth making come together, and then single moves.
        """
        worthwhile = self._worthwhile()
        if len(worthwhile) > 1:
            yield self._made(worthwhile, weight)
        cheapest = np.argsort(self.costs, kind="stable")[:4]
        richest = [k for k in np.argsort(-self.gains, kind="stable")[:4] if k in self.splits]
        singles = [(removed, split) for removed in cheapest for split in richest if removed != split]
        for move in sorted(singles, key=lambda move: self._loss(*move)):
            yield self._made([move], weight)

    def together(self, weight: float) -> Moments | None:
        """Only the first of `proposals`, and only if some move looks worth making."""
        worthwhile = self._worthwhile()
        return self._made(worthwhile, weight) if worthwhile else None

    def _loss(self, removed: int, split: int) -> float:
        return COST_SHARE * self.costs[removed] - self.gains[split]

    def _worthwhile(self) -> list[tuple[int, int]]:
        """Pairs of a component to remove and one to split, none of which upsets another's estimates."""
        moves: list[tuple[int, int]] = []
        touched: set[int] = set()
        gone: set[int] = set()
        cheapest = iter(np.argsort(self.costs, kind="stable"))
        for split in np.argsort(-self.gains, kind="stable"):
            if split in gone:
                continue
            touched.add(split)
            removed = next((k for k in cheapest if k not in touched and self.heirs[k] not in gone), None)
            if removed is None or self._loss(removed, split) >= 0:
                break
            moves.append((removed, split))
            gone.add(removed)
            touched.add(self.heirs[removed])
        return moves

    def _made(self, moves: list[tuple[int, int]], weight: float) -> Moments:
        mixture = self.mixture
        weights = mixture.weights.copy()
        means = mixture.means.copy()
        spreads = mixture.spreads.copy()
        for removed, split in moves:
            _, rows, posteriors = self.splits[split]
            halves = Moments.of(rows.values, posteriors * weights_of(rows)[:, None], mixture.full)
            parent = mixture.spreads[[split, split]]
            centres = np.where(halves.mass[:, None] > 0, halves.mean, mixture.means[split])
            halves = with_prior(halves, centres, parent, rows.mean_weight)
            places = [removed, split]
            weights[places] = mixture.weights[split] * halves.mass / halves.mass.sum()
            means[places] = halves.mean
            spreads[places] = halves.per_mass(halves.scatter)
        return moments_of(weights * weight, means, spreads)
