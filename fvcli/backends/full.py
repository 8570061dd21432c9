"""Full covariances as two matrix products.

Let u be a row, centred and whitened by the mixture's pooled covariance, and v = (u, 1). A component's
log-density is a quadratic form in v, so it is linear in the row's *terms*, the products v_i v_j with i <= j:

    scores (K, N) = coefficients (K, T) @ terms (T, N)
    sums (K, T)   = posteriors (K, N) @ terms' (N, T)

The sums of g v v' hold each component's mass, mean and scatter. The form cancels, and loses as many digits as
its entries have in front of the point. That size is the component's *reach*, and it decides the precision.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from fvcli.backends.scorer import Scorer
from fvcli.batch import Rows
from fvcli.mixture.gaussian import Full
from fvcli.mixture.moments import Moments

# The reaches up to which float32, float64, and float64 under --precision double, are used.
FLOAT32_REACH = 1e4  # for each column: the D^2 entries' roundings are independent, and mostly cancel
FLOAT64_REACH = 1e9
DOUBLE_PRECISION_REACH = 1e4
# The terms cost as much to build as a few components cost to score directly, and must fit in a cache.
DIMS_PER_COMPONENT = 12
MAX_DIMS = 160
# Terms and scores held at once. float32 gains more from fewer, longer calls than from a level-2 cache.
TILE_VALUES = {np.float32: 1 << 19, np.float64: 1 << 17}
MIN_TILE_ROWS = 128
MAX_TILE_ROWS = 4096
# Log-posteriors are raised to these, which keeps subnormal numbers out of the products.
LOWEST_FLOAT32_SCORE = -60
LOWEST_FLOAT64_SCORE = -300


def full_scorer(mixture: Full, temperature: float = 1.0, *, double: bool = False) -> Scorer:
    """The faster of the products and the family's own formulas."""
    if mixture.dims > min(DIMS_PER_COMPONENT * mixture.components, MAX_DIMS):
        return Scorer(mixture, temperature)
    return FullScorer(mixture, temperature, float32=not double, double=double)


class FullScorer(Scorer):
    mixture: Full

    def __init__(self, mixture: Full, temperature: float, *, float32: bool, double: bool) -> None:
        super().__init__(mixture, temperature)
        self._upper = np.triu_indices(mixture.dims + 1)
        self._centre = mixture.weights @ mixture.means
        self._colour = np.linalg.cholesky(np.tensordot(mixture.weights, mixture.covariances, axes=1))
        self._whiten = np.linalg.inv(self._colour)
        coefficients, reaches = self._expand()
        # A component beyond reach is scored by the direct formula instead.
        near = reaches <= (DOUBLE_PRECISION_REACH if double else FLOAT64_REACH)
        self._direct = np.flatnonzero(~near)
        self._dtype = (
            np.float32 if float32 and (reaches[near] <= FLOAT32_REACH * mixture.dims).all() else np.float64
        )
        self._coefficients = np.where(near[:, None], coefficients, 0).astype(self._dtype)
        # The exponential is taken after the cancelling is over, so float32 holds it well.
        self._exp_dtype = np.float64 if double else np.float32
        self._lowest = LOWEST_FLOAT64_SCORE if double else LOWEST_FLOAT32_SCORE

    @np.errstate(over="ignore", invalid="ignore")  # such a component is beyond reach
    def _expand(self) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients (K, T) and the reaches (K,)."""
        mixture = self.mixture
        # With L a component's Cholesky factor, z = L^-1 (x - mean) = A v, and the form is v' A'A v.
        shift = mixture.inverse_cholesky @ (self._centre - mixture.means)[:, :, None]
        factors = np.concatenate([mixture.inverse_cholesky @ self._colour, shift], axis=2)
        forms = factors.swapaxes(1, 2) @ factors
        row, column = self._upper
        coefficients = forms[:, row, column] * np.where(row == column, -0.5, -1)
        coefficients[:, -1] += mixture.log_peaks - mixture.log_peaks.max()
        coefficients /= self.temperature
        coefficients[:, -1] += np.log(mixture.weights)
        # The size of v's entries at a typical row of each component.
        means = (mixture.means - self._centre) @ self._whiten.T
        variances = ((self._whiten @ mixture.covariances) * self._whiten).sum(axis=2)
        sizes = np.column_stack([np.sqrt(means**2 + variances), np.ones(mixture.components)])
        return coefficients, np.einsum("ki,kij,kj->k", sizes, np.abs(forms), sizes)

    @cached_property
    def _in_float64(self) -> FullScorer:
        if self._dtype is np.float64:
            return self
        return FullScorer(self.mixture, self.temperature, float32=False, double=False)

    def piece_score(self, rows: Rows) -> np.ndarray:
        # A score is the small difference between the moments and the model, and the signed root magnifies
        # its errors. That needs float64 where an EM step does not.
        return self.mixture.score(self._in_float64.piece_moments(rows))

    def piece_moments(self, rows: Rows) -> Moments:
        if moments := self._by_products(rows):
            return moments
        if self._dtype is np.float32:
            return self._in_float64.piece_moments(rows)
        return super().piece_moments(rows)

    @np.errstate(all="ignore")
    def rough_scores(self, values: np.ndarray) -> np.ndarray:
        """(N, K): log(weight x density), but for a constant, and with no check for overflow."""
        return np.concatenate([scores.T for _, _, scores in self._scored_tiles(values)])

    def _scored_tiles(self, values: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Each tile's place, terms (T, N) and scores (K, N). The next tile overwrites the terms.

        Rows run along the last axis, so that the softmax works on long contiguous runs.
        """
        mixture = self.mixture
        components, width = self._coefficients.shape
        step = int(np.clip(TILE_VALUES[self._dtype] // (width + components), MIN_TILE_ROWS, MAX_TILE_ROWS))
        room = np.empty(width * min(step, len(values)), self._dtype)
        for start in range(0, len(values), step):
            tile = slice(start, start + step)
            terms = self._terms(values[tile], room)
            scores = self._coefficients @ terms
            for k in self._direct.tolist():
                density = mixture.log_density(k, values[tile]) - mixture.log_peaks.max()
                scores[k] = density / self.temperature + np.log(mixture.weights[k])
            yield tile, terms, scores

    @np.errstate(all="ignore")
    def _by_products(self, rows: Rows) -> Moments | None:
        """None if the products overflow."""
        mixture = self.mixture
        count = len(rows.values)
        unit = rows.mean_weight
        sums = np.zeros(self._coefficients.shape)
        direct_posteriors = np.empty((count, len(self._direct)))
        likelihood = 0.0
        for tile, terms, scores in self._scored_tiles(rows.values):
            weights = 1 if rows.weights is None else rows.weights[tile] / unit
            best = scores.max(axis=0)
            scores -= best
            powers: np.ndarray = scores.astype(self._exp_dtype, copy=False)
            np.exp(np.maximum(powers, self._lowest, out=powers), out=powers)
            # A tight component far away would magnify what the raising added.
            powers[self._direct] *= powers[self._direct] > np.exp(self._lowest + 1)
            posteriors: np.ndarray = powers.astype(self._dtype, copy=False)
            totals = posteriors.sum(axis=0)
            likelihood += (weights * (best + np.log(totals, dtype=np.float64))).sum()
            posteriors *= (weights / totals).astype(self._dtype)
            sums += posteriors @ terms.T
            direct_posteriors[tile] = posteriors[self._direct].T
        if not np.isfinite(likelihood + sums.sum()):
            return None
        moments = self._moments_from(sums)
        if len(self._direct):
            direct = Moments.of(rows.values, direct_posteriors, full=True)
            moments.mass[self._direct] = direct.mass
            moments.mean[self._direct] = direct.mean
            moments.scatter[self._direct] = direct.scatter
        likelihood += count * mixture.log_peaks.max() / self.temperature
        return mixture.signed(moments, count, likelihood).scaled(unit)

    def _terms(self, values: np.ndarray, room: np.ndarray) -> np.ndarray:
        """(T, N), written into `room`: the upper triangle of v v', row by row."""
        count, dims = values.shape
        v = np.ones((dims + 1, count), self._dtype)
        v[:dims] = self._whiten @ (values.T - self._centre[:, None])
        terms = room[: self._coefficients.shape[1] * count].reshape(-1, count)
        start = 0
        for i in range(dims + 1):
            stop = start + dims + 1 - i
            np.multiply(v[i:], v[i], out=terms[start:stop])
            start = stop
        return terms

    def _moments_from(self, sums: np.ndarray) -> Moments:
        """In the data's units, from each component's sum of g v v' (K, T)."""
        dims = self.mixture.dims
        row, column = self._upper
        products = np.empty((len(sums), dims + 1, dims + 1))
        products[:, row, column] = products[:, column, row] = sums
        mass = sums[:, -1].copy()
        first = products[:, :dims, dims]
        mean = first / np.where(mass > 0, mass, 1)[:, None]
        scatter = products[:, :dims, :dims] - first[:, :, None] * mean[:, None, :]
        return Moments(mass, self._centre + mean @ self._colour.T, self._colour @ scatter @ self._colour.T)
