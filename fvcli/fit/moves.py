"""Moves that EM cannot make: taking a component from where it is little needed to where it is needed most.

EM only nudges components, so two that share one cluster stay there while another straddles two. A move
removes one component and splits another. This module estimates, on a sample, what each removal costs and what
each split gains. That only ranks the moves: whoever makes one runs EM, and keeps it if the fit is better.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fvcli.batch import Rows
from fvcli.fit.kmeans import weights_of
from fvcli.fit.m_step import moments_of, with_prior
from fvcli.mixture.gaussian import Diagonal, Gaussians
from fvcli.mixture.moments import Moments

Array = Any  # NumPy's, or on a card PyTorch's

MIN_SPLIT_ROWS = 4
MAX_SPLIT_SHARE = 1.5  # a component's split is tried on at most this many times the mean number of rows
MAX_DEVIATIONS = 1e4  # whose fourth power float32 can still add up
POWER_STEPS = 3
SPLIT_STEPS = 4
PRIOR_ROWS = 2  # of its parent's shape, given to each half so that a few rows make no spike
# A removal costs less than its estimate, which leaves the neighbours where they are.
COST_SHARE = 0.5


class TopTwo(NamedTuple):
    """For each row (N,), its two most probable components, and the log of the odds between them."""

    first: np.ndarray
    second: np.ndarray
    margin: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray) -> TopTwo:
        """From log(weight x density) (N, K), which it overwrites."""
        rows = np.arange(len(scores))
        first = scores.argmax(axis=1)
        best = scores[rows, first]
        scores[rows, first] = -np.inf
        second = scores.argmax(axis=1)
        return cls(first, second, best - scores[rows, second])


class Members(NamedTuple):
    """Up to N of the rows that each of B components has most of. The rest of a line is padding."""

    places: np.ndarray  # (B, N), in the sample
    weights: np.ndarray  # (B, N), with a mean of 1 over a component's rows, and 0 in the padding

    @classmethod
    def of(cls, sample: Rows, owners: np.ndarray, count: int) -> Members:
        """For all `count` components. `owners` has each row's."""
        sizes = np.bincount(owners, minlength=count)
        starts = np.cumsum(sizes) - sizes
        ranks = np.arange(min(int(MAX_SPLIT_SHARE * len(owners) / count) + 1, sizes.max()))
        present = ranks < sizes[:, None]
        # NumPy sorts short integers by counting.
        order = np.argsort(owners.astype(np.min_scalar_type(count)), kind="stable")
        places = order[np.minimum(starts[:, None] + ranks * present, len(order) - 1)]
        weights = weights_of(sample)[places] * present
        totals = weights.sum(axis=1, keepdims=True)
        return cls(places, weights * present.sum(axis=1, keepdims=True) / np.where(totals > 0, totals, 1))

    @property
    def sizes(self) -> np.ndarray:
        return np.count_nonzero(self.weights, axis=1)

    def take(self, components: np.ndarray) -> Members:
        """With no more padding than these need."""
        length = np.flatnonzero(self.weights[components].any(axis=0))[-1] + 1
        return Members(self.places[components, :length], self.weights[components, :length])


class Splits(NamedTuple):
    """The best way found to make two of each of B components."""

    gains: np.ndarray  # (B,) nats, over all its members
    shares: np.ndarray  # (B, N): each member's posterior for the first half


def best_splits(
    mixture: Gaussians, floor: np.ndarray, values: np.ndarray, chosen: np.ndarray, members: Members
) -> Splits:
    """For each `chosen` component, two Gaussians fitted to its `members` among the rows `values`."""
    offsets = values[members.places] - mixture.means[chosen, None]
    weights = members.weights[:, None].astype(np.float32)
    if isinstance(mixture, Diagonal):
        z = _bounded(offsets / mixture.deviations[chosen, None])
        least = np.minimum(floor / mixture.variances[chosen], 1).astype(np.float32)
        return Splits(*fit_halves(np, DiagonalHalves(np, z, least), z, weights))
    whiteners = mixture.inverse_cholesky[chosen]
    z = _bounded(offsets @ whiteners.swapaxes(1, 2))
    halves = _FullHalves(z, whiteners * floor @ whiteners.swapaxes(1, 2))
    # Whitening hides a component's long axis, which standard units column by column still show.
    factors = np.linalg.inv(whiteners)
    correlate = factors / np.linalg.norm(factors, axis=2, keepdims=True)
    return Splits(*fit_halves(np, halves, z @ correlate.swapaxes(1, 2).astype(np.float32), weights))


def _bounded(z: np.ndarray) -> np.ndarray:
    return z.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS, out=z).astype(np.float32)


def fit_halves(xp: Any, halves: DiagonalHalves | _FullHalves, by_column: Array, weights: Array) -> Array:
    """The fields of `Splits`, by a few EM steps from each of three first guesses.

    The B components are worked together, each in its own standard units. `by_column` (B, N, D) has their
    rows, with `weights` (B, 1, N). `xp` is NumPy, or on a card PyTorch.
    """
    shares = xp.asarray(_guesses(xp, halves.z, by_column, weights), dtype=xp.float32)
    for _ in range(SPLIT_STEPS):
        scores = halves.scores(xp.concatenate([shares, 1 - shares], axis=1) * weights)
        first, second = scores[:, :3], scores[:, 3:]
        shares = (1 + xp.tanh((first - second) / 2)) / 2  # the logistic function
    gains = ((xp.logaddexp(first, second) - halves.scores(weights)) * weights).sum(axis=2)
    return xp.amax(gains, axis=1), shares[list(range(len(shares))), gains.argmax(axis=1)]


def _guesses(xp: Any, z: Array, by_column: Array, weights: Array) -> Array:
    """(B, 3, N): three ways to cut each component's rows in two."""
    shares = weights / weights.sum(axis=2, keepdims=True)
    y = by_column - shares @ by_column

    # Across its long axis, found by power iteration from the first row.
    along = y[:, :1] @ y.swapaxes(1, 2)
    for _ in range(POWER_STEPS):
        axis = (along * shares) @ y
        along = axis / (xp.amax(abs(axis), axis=2, keepdims=True) + 1e-30) @ y.swapaxes(1, 2)

    # Across its most two-humped column. Kurtosis less squared skewness is 3 for a normal, 1 for two points.
    squares = y * y
    powers = squares, squares * y, squares * squares
    second, third, fourth = (xp.asarray((shares @ power)[:, 0], dtype=xp.float64) for power in powers)
    varies = second > 1e-6
    second = xp.where(varies, second, 1)
    humped = xp.where(varies, fourth / second**2 - third * third / second**3, np.inf).argmin(axis=1)
    across = y.swapaxes(1, 2)[list(range(len(y))), humped][:, None]

    # Into a core and a halo, for heavy tails and outliers.
    radii = xp.einsum("bnd,bnd->bn", z, z)[:, None]
    outside = radii - (radii * shares).sum(axis=2, keepdims=True)
    return xp.concatenate([along, across, outside], axis=1) > 0


class DiagonalHalves:
    """Fits diagonal Gaussians to rows z (B, N, D), with the variances `floor` (B, D) added."""

    def __init__(self, xp: Any, z: Array, floor: Array) -> None:
        self.z = z
        self._xp = xp
        self._terms = xp.concatenate([z, z * z], axis=2)
        self._floor = floor[:, None]

    def scores(self, posteriors: Array) -> Array:
        """(B, H, N): the log of mass x density, under the H Gaussians that these posteriors give."""
        xp, dims = self._xp, self.z.shape[2]
        mass = posteriors.sum(axis=2, keepdims=True) + 1e-6
        totals = posteriors @ self._terms
        sums, squares = totals[..., :dims], totals[..., dims:]
        means = sums / mass
        variances = ((squares - sums * means).clip(0) + PRIOR_ROWS) / (mass + PRIOR_ROWS) + self._floor
        constants = xp.log(mass) - (xp.log(variances) + means**2 / variances).sum(axis=2, keepdims=True) / 2
        coefficients = xp.concatenate([means / variances, -0.5 / variances], axis=2)
        return coefficients @ self._terms.swapaxes(1, 2) + constants


class _FullHalves:
    """The same for full covariances, with `floor` (B, D, D)."""

    def __init__(self, z: np.ndarray, floor: np.ndarray) -> None:
        self.z = z
        self._columns = np.ascontiguousarray(z.swapaxes(1, 2)[:, None], np.float64)  # (B, 1, D, N)
        self._floor = floor[:, None]

    def scores(self, posteriors: np.ndarray) -> np.ndarray:
        g = posteriors[:, :, None].astype(np.float64)  # (B, H, 1, N)
        mass = g.sum(axis=3, keepdims=True) + 1e-6
        offsets = self._columns - self._columns @ g.swapaxes(2, 3) / mass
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
    sample: Rows
    members: Members
    shares: np.ndarray  # as in Splits

    @classmethod
    def of(cls, mixture: Gaussians, sample: Rows, top: TopTwo, members: Members, splits: Splits) -> Moves:
        """`splits` has a gain of minus infinity for a component that was not tried."""
        count = mixture.components
        shares = weights_of(sample) / sample.total
        # Without a component, a row keeps the part 1 - g of its density. The others share the freed weight,
        # which wins back about that weight.
        margin = top.margin.astype(np.float64)
        costs = np.bincount(top.first, shares * np.logaddexp(0, margin), count)
        costs += np.bincount(top.second, shares * np.logaddexp(0, -margin), count)
        costs -= mixture.weights
        heirs = np.arange(count)
        pairs, rows = np.unique(top.first * count + top.second, return_counts=True)
        owners, seconds = np.divmod(pairs[np.argsort(-rows, kind="stable")], count)
        owners, commonest = np.unique(owners, return_index=True)
        heirs[owners] = seconds[commonest]
        # Each parameter that a split adds gains half a nat by chance alone.
        gains = (splits.gains - mixture.length / count / 2) / np.maximum(members.sizes, 1) * mixture.weights
        return cls(mixture, costs, heirs, gains, sample, members, splits.shares)

    def proposals(self, weight: float) -> Iterator[Moments]:
        """The moments of changed mixtures, for rows of that total `weight`, the most promising first.

        All the moves that look worth making come together, and then single moves.
        """
        worthwhile = self._worthwhile()
        if len(worthwhile) > 1:
            yield self._made(worthwhile, weight)
        cheapest = np.argsort(self.costs, kind="stable")[:4]
        richest = [k for k in np.argsort(-self.gains, kind="stable")[:4] if self.gains[k] > -np.inf]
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
        removed, split = np.transpose(moves)
        weights = mixture.weights.copy()
        means = mixture.means.copy()
        spreads = mixture.spreads.copy()
        # The halves lie close to their parent's mean, so sums about it lose nothing.
        offsets = self.sample.values[self.members.places[split]] - mixture.means[split, None]
        row_weights = self.members.weights[split]
        for places, shares in ((removed, self.shares[split]), (split, 1 - self.shares[split])):
            g = (shares * row_weights)[:, None]  # (moves, 1, N)
            mass = g.sum(axis=(1, 2))
            shifts = (g @ offsets)[:, 0] / np.where(mass > 0, mass, 1)[:, None]
            if mixture.full:
                squares = (offsets.swapaxes(1, 2) * g) @ offsets
                scatter = squares - mass[:, None, None] * shifts[:, :, None] * shifts[:, None]
            else:
                scatter = (g @ offsets**2)[:, 0] - mass[:, None] * shifts**2
            # Each half also has one row's worth of its parent, so that a few rows make no spike.
            half = with_prior(Moments(mass, shifts, scatter), 0 * shifts, mixture.spreads[split], 1)
            weights[places] = mixture.weights[split] * half.mass / (row_weights.sum(axis=1) + 2)
            means[places] = mixture.means[split] + half.mean
            spreads[places] = half.per_mass(half.scatter)
        return moments_of(weights * weight, means, spreads)
