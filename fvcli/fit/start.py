"""Where EM starts. All of it works on a uniform sample of the rows, held in memory and cut into batches.

1. k-means cuts the first batch into cells, and a few EM steps follow.
2. Moves take components from where they are little needed to where they are needed most. Of the
   restarts, which repeat these two stages, the best is kept.
3. Sweeps take one EM step on each batch in turn. That does in three passes what a dozen whole steps would.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from fvcli.backends import Backend
from fvcli.backends.rough import rough_scorer
from fvcli.batch import Rows
from fvcli.engine import plan
from fvcli.engine.executor import Executor
from fvcli.fit import kmeans
from fvcli.fit.defaults import Effort
from fvcli.fit.em import Ascent, require_finite
from fvcli.fit.m_step import Maximiser, Step, moments_of, with_prior
from fvcli.fit.moves import Moves, Rivals, Split, best_splits
from fvcli.fit.subsample import Sample
from fvcli.mixture.gaussian import Gaussians
from fvcli.mixture.moments import Moments, total
from fvcli.progress import progress

log = logging.getLogger("fvcli")
Work = TypeVar("Work")
Result = TypeVar("Result")

KMEANS_STEPS = 3
FLOAT32_RANGE = 30  # in the columns' scales: points further out would round away the distances near them
TOLERANCE = 3e-4  # nats a row: a start is polished only far enough to be compared
MARGIN = 1e-3  # by which one must beat another
TRIES = 3  # moves, before a round gives up
RANKING_STEPS = 8  # EM steps cost about as much as ranking the moves
TILE_VALUES = 1 << 19  # of a rows x components matrix, or of the rows of the components being split
MAX_SPLIT_SHARE = 1.5  # a component's split is tried on at most this many times the mean number of rows


class Candidate(NamedTuple):
    step: Step
    merit: float  # nats a row
    cost: int  # EM steps


@dataclass(frozen=True)
class Starter:
    executor: Executor
    backend: Backend
    maximise: Maximiser
    effort: Effort
    sample: Sample

    def best(self, restarts: int, random: np.random.Generator) -> Step:
        if self.effort.components == 1:
            return self._from_cells(np.zeros(len(self.sample.first.values), int))
        best = None
        with progress("start", restarts, "starts") as advance:
            for _ in range(restarts):
                candidate = self._moved(self._polished(self._from_cells(self._kmeans(random))))
                # The margin keeps rounding from choosing between starts that reach one optimum.
                if not best or candidate.merit > best.merit + MARGIN:
                    best = candidate
                advance(1)
            assert best
            return self._swept(best.step)

    def _kmeans(self, random: np.random.Generator) -> np.ndarray:
        """(N,): the cell of each row of the first batch."""
        batch = self.sample.first
        seeds = self.sample.seeds
        centre, scale = kmeans.column_frame(seeds.values)
        points = batch.values - centre
        points /= scale
        seed_points = (seeds.values - centre) / scale
        if not self.backend.double and max(points.max(), -points.min()) < FLOAT32_RANGE:
            points = points.astype(np.float32)
            seed_points = seed_points.astype(np.float32)
        chosen = kmeans.kmeans_plus_plus(
            seed_points, kmeans.weights_of(seeds), self.effort.components, random
        )
        centres = seed_points[chosen]
        tiles = [points[tile] for tile in self._row_tiles()]

        def cells_about(centres: np.ndarray) -> np.ndarray:
            return np.concatenate(list(self._map(partial(kmeans.nearest_centres, centres), tiles)))

        cells = cells_about(centres)
        for _ in range(KMEANS_STEPS - 1):
            centres = kmeans.cell_means(points, kmeans.weights_of(batch), cells, centres)
            cells = cells_about(centres)
        return cells

    def _from_cells(self, cells: np.ndarray) -> Step:
        batch = self.sample.first
        moments = kmeans.cell_moments(batch, cells, self.effort.components, self.maximise.family.full)
        # A cell of one or two rows would start as a spike and stay one. So each gets a row of typical width.
        filled = moments.mass > 0
        typical = np.sort(moments.diagonal[filled] / moments.mass[filled, None], axis=0)[filled.sum() // 2]
        spread = np.diag(typical) if moments.full else typical
        moments.scatter[filled] += np.multiply.outer(
            np.minimum(moments.mass[filled], batch.mean_weight), spread
        )
        return self.maximise(moments)

    def _polished(self, step: Step) -> Candidate:
        """After EM on the first batch."""
        batch = self.sample.first
        summit = Ascent.at(step).climb(
            lambda ascent: self._moments(ascent.trial, batch),
            self.maximise,
            tolerance=max(self.effort.tolerance, TOLERANCE),
            most_steps=self.effort.polish_steps,
        )
        step = self.maximise(summit.moments)
        merit = summit.ascent.history[-1] - _overfit(step.mixture, max(len(batch.values), batch.total))
        cost = len(summit.ascent.history)
        log.debug("start: %.6f a row after %d steps", merit, cost)
        return Candidate(step, merit, cost)

    def _moved(self, best: Candidate) -> Candidate:
        """After rounds of moves, which end when none helps or the effort is spent. One is always tried."""
        if not self._can_move:
            return best
        left = self.effort.start_steps - best.cost
        while True:
            left -= RANKING_STEPS
            proposals = self._moves(best.step.mixture).proposals(self.sample.first.total)
            before = best
            for moments in islice(proposals, TRIES):
                candidate = self._polished(self.maximise(moments))
                left -= candidate.cost
                if candidate.merit > best.merit + MARGIN:
                    best = candidate
                if best is not before or left <= 0:
                    break
            if best is before or left <= 0:
                return best

    def _moves(self, mixture: Gaussians) -> Moves:
        batch = self.sample.first
        scores = rough_scorer(mixture)
        parts = self._map(
            lambda values: Rivals.of(scores(values)), [batch.values[tile] for tile in self._row_tiles()]
        )
        rivals = Rivals(*map(np.concatenate, zip(*parts, strict=True)))
        most_rows = int(MAX_SPLIT_SHARE * len(batch.values) / mixture.components) + 1
        members = kmeans.members_of(rivals.first, mixture.components)
        # Components of like size go together, since they are padded to the longest.
        order = sorted((k for k, own in enumerate(members) if len(own) > 3), key=lambda k: len(members[k]))
        step = max(TILE_VALUES // (most_rows * mixture.dims * (6 if mixture.full else 1)), 1)
        floor = self.maximise.floor(moments_of(mixture.weights, mixture.means, mixture.spreads))

        def split(tile: list[int]) -> dict[int, Split]:
            return best_splits(mixture, floor, {k: batch.take(members[k][:most_rows]) for k in tile})

        found = self._map(split, [order[at : at + step] for at in range(0, len(order), step)])
        return Moves.of(mixture, batch, rivals, {k: one for part in found for k, one in part.items()})

    def _swept(self, step: Step) -> Step:
        """After three sweeps. The first shows the components more truly, so more moves follow it."""
        if len(self.sample.batches) == 1:
            return step
        step, before = self._sweep(step)
        moments = self._moves(step.mixture).together(self.sample.first.total) if self._can_move else None
        moved, after = self._sweep(self.maximise(moments) if moments else step)
        return self._sweep(moved if after > before else step)[0]

    def _sweep(self, step: Step) -> tuple[Step, float]:
        """One step on each batch, and the likelihood of the later batches before their own steps."""
        likelihoods = []
        for batch in self.sample.batches:
            mixture = step.mixture
            moments = self._moments(mixture, batch)
            require_finite(moments)
            likelihoods.append(moments.log_likelihood)
            # A rare component may have no row in this batch. One row's worth of itself keeps it as it is.
            step = self.maximise(with_prior(moments, mixture.means, mixture.spreads, batch.mean_weight))
        return step, sum(likelihoods[len(likelihoods) // 2 :])

    @property
    def _can_move(self) -> bool:
        """Whether a typical component has the rows to tell a real split from a lucky one."""
        rows_per_column = len(self.sample.first.values) / self.effort.components / self.effort.dims
        return rows_per_column >= (2 if self.maximise.family.full else 1 / 8)

    def _moments(self, mixture: Gaussians, batch: Rows) -> Moments:
        scorer = self.backend.scorer(mixture)
        pieces = [
            [batch.take(part)] for part in _even_parts(len(batch.values), plan.piece_rows(mixture.dims))
        ]
        return total(self._map(scorer.moments, pieces))

    def _row_tiles(self) -> list[slice]:
        width = max(self.effort.components, self.effort.dims)
        return _even_parts(len(self.sample.first.values), max(TILE_VALUES // width, 1))

    def _map(self, task: Callable[[Work], Result], works: list[Work]) -> Iterable[Result]:
        """One small task is done sooner than it is handed to a thread."""
        return self.executor.map(task, works) if len(works) > 1 else map(task, works)


def _even_parts(count: int, most: int) -> list[slice]:
    """Equal parts of at most `most`. Several are an even number, so that two threads end together."""
    parts = 1 if count <= most else 2 * -(-count // (2 * most))
    return [slice(start, stop) for start, stop in pairwise(np.arange(parts + 1) * count // parts)]


def _overfit(mixture: Gaussians, rows: float) -> float:
    """By how many nats a row the small components flatter the fit, against what new rows would show.

    A Gaussian with p parameters fitted to n rows flatters by p n / (n - m) nats, where m is 2 more than the
    columns of a covariance (Hurvich and Tsai's correction of AIC). All starts share the p, so it is left out.
    """
    least = 2 + (mixture.dims if mixture.full else 1)
    spare = np.maximum(mixture.weights * rows - least, 1)
    return float(mixture.length / mixture.components * (least / spare).sum() / rows)


def start_bytes(effort: Effort, value_bytes: int) -> int:
    """What a start holds, when each value of its sample takes `value_bytes`."""
    batch_rows = effort.sample_rows // effort.batches
    by_column = (
        value_bytes * (effort.sample_rows + batch_rows)  # the first batch is copied to take the far rows
        + 12 * batch_rows  # k-means' points, in float64 and in float32
        + 40 * effort.seeding_rows  # the seeds in float64, sorted, and as factors of their distances
    )
    return (
        by_column * effort.dims + 16 * effort.sample_rows + 64 * batch_rows
    )  # and places, weights and cells
