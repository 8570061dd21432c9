"""Where EM starts: k-means++, k-means and cheap EM steps, all on a uniform sample of the rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fvcli.backends import Backend
from fvcli.core.em import Maximiser, Step
from fvcli.core.gaussian import Diagonal, Full
from fvcli.core.mixture import Mixture
from fvcli.core.moments import Moments, Rows, total
from fvcli.core.seeding import column_scales, distinct, kmeans_plus_plus
from fvcli.engine import plan
from fvcli.engine.executor import Executor
from fvcli.errors import FvError
from fvcli.progress import progress

SAMPLE_ROWS_PER_COMPONENT, LEAST_SAMPLE_ROWS, MOST_SAMPLE_VALUES = 400, 20_000, 1 << 23
SEEDING_ROWS_PER_COMPONENT, LEAST_SEEDING_ROWS = 16, 2048
KMEANS_STEPS, EM_STEPS, EM_TOLERANCE = 8, 20, 1e-4
HARDNESS = 10  # k-means is EM with equal weights and one variance, this many times too small


@dataclass(frozen=True)
class Starter:
    executor: Executor
    backend: Backend
    prepare: Callable[[Rows, bool], Rows]
    maximise: Maximiser
    components: int

    def best(self, spans: list[plan.Span], restarts: int, random: np.random.Generator) -> Step:
        """The most likely of `restarts` starts."""
        sample = self._sample(spans, random)
        count = max(SEEDING_ROWS_PER_COMPONENT * self.components, LEAST_SEEDING_ROWS)
        seeds = distinct(sample.take(slice(count)))
        if len(seeds.values) < self.components:
            sample = seeds = self._enough_distinct(seeds, spans)
        # When the sample is all the data, the steps on it belong to the fit proper, which records them.
        whole = len(sample.values) == sum(span.rows for span in spans)
        steps = 1 if whole and restarts == 1 else EM_STEPS
        best: tuple[float, Step] | None = None
        with progress("start", restarts * (KMEANS_STEPS + steps), "steps") as advance:
            for _ in range(restarts):
                first, last, likelihood = self._em(
                    sample, self._kmeans(sample, seeds, random, advance), steps, advance
                )
                # The margin keeps rounding from choosing between starts that reach one optimum.
                if not best or likelihood > best[0] + EM_TOLERANCE:
                    best = likelihood, first if whole else last
        assert best
        return best[1]

    def _read(self, block: plan.Block) -> list[Rows]:
        return [self.prepare(rows, self.backend.double) for rows in block.batches()]

    def _sample(self, spans: list[plan.Span], random: np.random.Generator) -> Rows:
        dims = len(self.maximise.survey.low)
        count = max(SAMPLE_ROWS_PER_COMPONENT * self.components, LEAST_SAMPLE_ROWS)
        count = max(min(count, MOST_SAMPLE_VALUES // dims), 2 * self.components)
        blocks = plan.pooled_blocks(
            plan.sample(spans, count, random), next(s.item.dims for s in spans if s.rows)
        )
        rows = Rows.join([rows for batches in self.executor.map(self._read, blocks) for rows in batches])
        return rows.take(random.permutation(len(rows.values)))

    def _enough_distinct(self, seeds: Rows, spans: list[plan.Span]) -> Rows:
        """`seeds`, and more from the whole data if nearly all its rows are copies of a few."""
        pieces = (piece for span in spans for piece in span.pieces())
        while len(seeds.values) < self.components:
            piece = next(pieces, None)
            if piece is None:
                cause = f"too few distinct rows: {len(seeds.values)}, for {self.components} components"
                raise FvError(cause, "Lower -k, or give more data.")
            seeds = distinct(Rows.join([seeds, distinct(self.prepare(piece.read(), self.backend.double))]))
        return seeds

    def _moments(self, mixture: Mixture, sample: Rows) -> Moments:
        scorer, step = self.backend.scorer(mixture), plan.piece_rows(mixture.dims)
        batches = [[sample.take(slice(at, at + step))] for at in range(0, len(sample.values), step)]
        return total(
            self.executor.map(scorer.moments, batches) if len(batches) > 1 else map(scorer.moments, batches)
        )

    def _kmeans(
        self, sample: Rows, seeds: Rows, random: np.random.Generator, advance: Callable[[int], object]
    ) -> Mixture:
        assert seeds.weights is not None
        k, diagonal = self.components, replace(self.maximise, family=Diagonal)
        scales = column_scales(seeds.values)
        means = seeds.values[kmeans_plus_plus(seeds.values / scales, seeds.weights, k, random)]
        spread = 1 / HARDNESS  # the variance within clusters, in those scales
        for _ in range(KMEANS_STEPS):
            variances = np.tile(scales**2 * spread / HARDNESS, (k, 1))
            moments = self._moments(Diagonal(np.full(k, 1 / k), means, variances), sample)
            mixture = diagonal(moments).mixture
            means, spread = (
                mixture.means,
                max((moments.scatter / scales**2).sum(axis=0).mean() / sample.total, 1e-4),
            )
            advance(1)
        return mixture

    def _em(
        self, sample: Rows, mixture: Mixture, steps: int, advance: Callable[[int], object]
    ) -> tuple[Step, Step, float]:
        """The first and the last of at most `steps` steps, and the likelihood reached."""
        if self.maximise.family.full:
            covariances = np.stack([mixture.covariance(k) for k in range(mixture.components)])
            mixture = Full(mixture.weights, mixture.means, covariances)
        first, likelihood = None, -np.inf
        for _ in range(steps):
            moments = self._moments(mixture, sample)
            step, before, likelihood = (
                self.maximise(moments),
                likelihood,
                moments.log_likelihood / sample.total,
            )
            first, mixture = first or step, step.mixture
            advance(1)
            if abs(likelihood - before) < EM_TOLERANCE:
                break
        return first or step, step, likelihood
