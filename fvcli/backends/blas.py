"""The numpy backend: cache-sized blocks of matrix products, which run anywhere."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from fvcli.backends.expansion import Expansion
from fvcli.backends.scorer import Scorer, trustworthy
from fvcli.core.gaussian import Diagonal
from fvcli.core.moments import Moments, Rows

SLICE_VALUES = 1 << 17  # posteriors held at once: about a level-2 cache
MOST_SLICE_ROWS = 512  # summed in float32 before the sums move to float64
# Log-posteriors are raised to these, which keeps subnormal numbers out of the products.
LOWEST_FLOAT32_SCORE, LOWEST_FLOAT64_SCORE = -45, -300


class BlasScorer(Scorer):
    mixture: Diagonal

    def __init__(
        self, mixture: Diagonal, temperature: float = 1.0, *, float32: bool, precise: bool = False
    ) -> None:
        super().__init__(mixture, temperature)
        self.expansion = Expansion.of(mixture, temperature, float32=float32, precise=precise)

    @cached_property
    def _in_float64(self) -> Scorer:
        return BlasScorer(self.mixture, self.temperature, float32=False)

    def batch_moments(self, rows: Rows) -> Moments:
        moments = self._moments(rows)
        if len(self.expansion.single) and not trustworthy(moments, self.mixture):
            return self._in_float64.batch_moments(rows)
        return moments

    @np.errstate(all="ignore")
    def _moments(self, rows: Rows) -> Moments:
        mixture, expansion, count = self.mixture, self.expansion, len(rows.values)
        single, double, direct = expansion.single, expansion.double, expansion.direct
        dims, split, expanded = mixture.dims, len(single), len(single) + len(double)
        dtype, lowest = ("f4", LOWEST_FLOAT32_SCORE) if split else ("f8", LOWEST_FLOAT64_SCORE)
        step = min(max(SLICE_VALUES // mixture.components, 32), MOST_SLICE_ROWS, count)
        # Rows run along the last axis, so that the softmax works on long contiguous runs.
        all_terms, all_scores = np.ones((2 * dims + 1, step)), np.empty((mixture.components, step), dtype)
        sums, direct_posteriors = np.zeros((expanded, 2 * dims + 1)), np.empty((count, len(direct)))
        likelihood, unit = 0.0, rows.mean_weight
        for start in range(0, count, step):
            part = slice(start, start + step)
            values, weights = rows.values[part], 1 if rows.weights is None else rows.weights[part] / unit
            terms, scores = all_terms[:, : len(values)], all_scores[:, : len(values)]
            terms[:dims] = values.T
            terms[:dims] -= expansion.centre[:, None]
            terms[:dims] *= expansion.scale[:, None]
            np.square(terms[:dims], out=terms[dims:-1])
            rounded = terms.astype(dtype, copy=False)
            np.matmul(single, rounded, out=scores[:split])
            scores[split:expanded] = double @ terms
            for row, k in enumerate(direct, expanded):
                scores[row] = mixture.log_density(k, values) / self.temperature + np.log(mixture.weights[k])
            best = scores.max(axis=0)
            scores -= best
            np.exp(scores.clip(lowest, 0, out=scores), out=scores)
            # A tight component far away would magnify what the raising added.
            scores[split:] *= scores[split:] > np.exp(lowest + 1)
            totals = scores.sum(axis=0)
            likelihood += (weights * (best + np.log(totals, dtype=np.float64))).sum()
            scores *= (weights / totals).astype(dtype)
            sums[:split] += scores[:split] @ rounded.T
            sums[split:] += scores[split:expanded] @ terms.T
            direct_posteriors[part] = scores[expanded:].T
        moments = expansion.moments(sums, Moments.of(rows.values, direct_posteriors, full=False))
        return mixture.signed(moments, count, likelihood).scaled(unit)
