"""The rows that a fit's start works on: a uniform sample, and the outliers that it would miss."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from fvcli.batch import Rows
from fvcli.engine import plan
from fvcli.errors import FvError
from fvcli.fit.defaults import Effort
from fvcli.fit.floor import Survey
from fvcli.fit.kmeans import distinct, weights_of
from fvcli.fit.passes import Passes

Prepare = Callable[[Rows], Rows]
FAR = 2.0  # a row is far when it lies this many times a batch's range from the middle of that range
MAX_FAR_ROWS = 64


@dataclass(frozen=True)
class Sample:
    """Rows of weight above 0, prepared for the mixture."""

    batches: list[Rows]  # each a uniform sample, in random order. The first begins with the far rows.
    seeds: Rows  # distinct rows of the first batch, at least one for each component

    @property
    def first(self) -> Rows:
        return self.batches[0]


@dataclass(frozen=True)
class Sampler:
    passes: Passes
    effort: Effort
    survey: Survey
    dtype: np.dtype  # that holds the prepared rows

    def draw(self, random: np.random.Generator) -> Sample:
        first, *others = self._batches(random)
        if len(first.values):
            first = self._with_far_rows(first)
        seeds = distinct(first.take(slice(self.effort.seeding_rows)))
        if len(seeds.values) < self.effort.components:
            seeds = self._enough_distinct(seeds)
            return Sample([seeds], seeds)
        # Where most rows have weight 0, a batch may be left with too few to steer by.
        return Sample(
            [first, *(rows for rows in others if 2 * len(rows.values) > self.effort.batch_rows)], seeds
        )

    def _batches(self, random: np.random.Generator) -> list[Rows]:
        count = self.effort.sample_rows
        # Only preprocessing can carry float32 rows beyond float32's range.
        huge = np.abs([self.survey.low, self.survey.high]).max() > np.finfo(np.float32).max
        values = np.empty((count, self.effort.dims), np.float64 if huge else self.dtype)
        weights = self.passes.sample(count, random, values)
        parts = zip(*(np.array_split(array, self.effort.batches) for array in (values, weights)), strict=True)
        if (weights == 1).all():
            return [Rows(part) for part, _ in parts]
        return [Rows(part, own) if own.all() else Rows(part, own).take(own > 0) for part, own in parts]

    def _with_far_rows(self, batch: Rows) -> Rows:
        """One wild cell among a million rows can swell a whole component, so the start must know of it."""
        fence = Fence.around(batch)
        if not fence.is_crossed(self.survey):
            return batch
        far = fence.farthest(self.passes.map(partial(_far_rows, fence, self.passes.prepare), "outliers"))
        # Each row of the batch stands for many, and each of these only for itself.
        far = Rows(far.values, weights_of(far) * batch.total / self.survey.weight)
        return Rows.join([far, Rows(batch.values, weights_of(batch))])

    def _enough_distinct(self, seeds: Rows) -> Rows:
        """`seeds`, and more from the whole data, when nearly all its rows are copies of a few."""
        wanted = self.effort.components
        for piece in (piece for span in self.passes.spans for piece in span.pieces()):
            seeds = distinct(Rows.join([seeds, distinct(self.passes.prepare(piece.read()))]))
            if len(seeds.values) >= wanted:
                return seeds
        cause = f"too few distinct rows: {len(seeds.values)}, for {wanted} components"
        raise FvError(cause, "Lower -k, or give more data.")


@dataclass(frozen=True)
class Fence:
    """Finds the rows that lie far outside a batch's range. The arrays are (D,)."""

    middle: np.ndarray
    widths: np.ndarray  # infinite where the batch is constant, and gives no scale

    @classmethod
    def around(cls, batch: Rows) -> Fence:
        low = batch.values.min(axis=0).astype(np.float64)
        high = batch.values.max(axis=0).astype(np.float64)
        return cls((low + high) / 2, np.where(high > low, high - low, np.inf))

    def is_crossed(self, survey: Survey) -> bool:
        return bool(self._distances(np.stack([survey.low, survey.high])).max() > FAR)

    def farthest(self, pieces: Iterable[Rows]) -> Rows:
        """The far rows of weight above 0, or the farthest of them, each with its weight."""
        kept: list[Rows] = []
        for piece in pieces:
            weights = weights_of(piece)
            far = (self._distances(piece.values) > FAR) & (weights > 0)
            joined = Rows.join([*kept, Rows(piece.values[far], weights[far])])
            kept = [joined.take(np.argsort(-self._distances(joined.values), kind="stable")[:MAX_FAR_ROWS])]
        return kept[0]

    def _distances(self, values: np.ndarray) -> np.ndarray:
        offsets = values - self.middle
        offsets /= self.widths
        return np.abs(offsets, out=offsets).max(axis=1)


def _far_rows(fence: Fence, prepare: Prepare, block: plan.Block) -> Rows:
    return fence.farthest(map(prepare, block.pieces()))
