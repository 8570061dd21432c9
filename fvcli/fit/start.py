"""Where EM starts. All of it works on a uniform sample of the rows, held in memory and cut into batches.

1. k-means cuts the first batch into cells, and a short run of EM follows.
2. Split and merge moves take components from where they are little needed to where they are needed most.
   Of the restarts, which repeat these two stages, the best is kept.
3. Sweeps take an EM step on a batch or two at a time. That does in three passes what a dozen whole
   steps would.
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
from fvcli.fit.em import EMState, require_finite, run_em
from fvcli.fit.m_step import MStep, Step, moments_of, with_prior
from fvcli.fit.moves import MIN_SPLIT_ROWS, Members, Moves, Splits, TopTwo, best_splits
from fvcli.fit.subsample import Sample
from fvcli.mixture.gaussian import Gaussians
from fvcli.mixture.moments import Moments, total
from fvcli.progress import progress

log = logging.getLogger("fvcli")
Work = TypeVar("Work")
Result = TypeVar("Result")

KMEANS_STEPS = 3
TOLERANCE = 3e-4  # nats a row: a short run of EM goes only far enough for starts to be compared
MARGIN = 1e-3  # by which one must beat another
TRIES = 3  # moves, before a round gives up
RANKING_STEPS = 8  # EM steps cost about as much as ranking the moves
MIN_SWEEP_STEPS = 4  # twice as many, on half the rows each, end no higher and leave threads waiting more

TILE_VALUES = 1 << 19  # of a rows x components matrix, or of the rows of the components being split
# A step is cut into parts for this many threads, if each part still outweighs handing it over.
MAX_PARTS = 16
MIN_PART_WORK = 3e7  # rows x parameters: about a millisecond
MIN_PART_ROWS = 512  # each part has sums of its own to be added


class Candidate(NamedTuple):
    step: Step
    merit: float  # nats a row
    cost: int  # EM steps


@dataclass(frozen=True)
class Starter:
    """The methods under `best` decide. The last ones touch the rows, and card.py runs those on a GPU."""

    executor: Executor
    backend: Backend
    m_step: MStep
    effort: Effort
    sample: Sample

    def best(self, restarts: int, random: np.random.Generator) -> Step:
        if self.effort.components == 1:
            return self._from_cells(np.zeros(len(self.sample.first.values), int))
        best = None
        with progress("start", restarts, "starts") as advance:
            for _ in range(restarts):
                step = self._kmeans(random)
                candidate = self._short_em(step)
                candidate = self._split_merge(candidate)
                # The margin keeps rounding from choosing between starts that reach one optimum.
                if not best or candidate.merit > best.merit + MARGIN:
                    best = candidate
                advance(1)
            assert best
            return self._sweeps(best.step)

    def _kmeans(self, random: np.random.Generator) -> Step:
        seeds = self.sample.seeds
        centre, scale = kmeans.column_frame(seeds.values)
        points = kmeans.as_points(seeds.values, centre, scale, self.backend.double)
        weights = kmeans.weights_of(seeds)
        chosen = kmeans.kmeans_plus_plus(points, weights, self.effort.components, random, self._map)
        return self._from_cells(self.cells(points[chosen], centre, scale))

    def _from_cells(self, cells: np.ndarray) -> Step:
        batch = self.sample.first
        full = self.m_step.family.full
        parts = [slice(None)] if full else self._tiles()  # a part's full covariances would be too large

        def part_moments(part: slice) -> Moments:
            return kmeans.cell_moments(batch.take(part), cells[part], self.effort.components, full)

        moments = total(self._map(part_moments, parts))
        # A cell of one or two rows would start as a spike and stay one. So each gets a row of typical width.
        filled = moments.mass > 0
        typical = np.sort(moments.diagonal[filled] / moments.mass[filled, None], axis=0)[filled.sum() // 2]
        spread = np.diag(typical) if full else typical
        moments.scatter[filled] += np.multiply.outer(
            np.minimum(moments.mass[filled], batch.mean_weight), spread
        )
        return self.m_step(moments)

    def _short_em(self, step: Step) -> Candidate:
        """A few steps on the first batch."""
        batch = self.sample.first
        result = run_em(
            EMState.at(step),
            lambda state: self.moments(state.trial, slice(1)),
            self.m_step,
            tol=max(self.effort.tolerance, TOLERANCE),
            max_iter=self.effort.short_em_steps,
        )
        step = self.m_step(result.moments)
        merit = result.state.history[-1] - _overfit(step.mixture, max(len(batch.values), batch.total))
        cost = len(result.state.history)
        log.debug("start: %.6f a row after %d steps", merit, cost)
        return Candidate(step, merit, cost)

    def _split_merge(self, best: Candidate) -> Candidate:
        """After rounds of moves, which end when none helps or the effort is spent. One is always tried."""
        if not self._can_move:
            return best
        left = self.effort.start_steps - best.cost
        while True:
            left -= RANKING_STEPS
            proposals = self._moves(best.step.mixture).proposals(self.sample.first.total)
            before = best
            for moments in islice(proposals, TRIES):
                candidate = self._short_em(self.m_step(moments))
                left -= candidate.cost
                if candidate.merit > best.merit + MARGIN:
                    best = candidate
                if best is not before or left <= 0:
                    break
            if best is before or left <= 0:
                return best

    def _moves(self, mixture: Gaussians) -> Moves:
        batch = self.sample.first
        top = self.top_two(mixture)
        members = Members.of(batch, top.first, mixture.components)
        # Components of like size go together, since they are padded to the longest.
        sizes = members.sizes
        order = np.argsort(sizes, kind="stable")[np.count_nonzero(sizes < MIN_SPLIT_ROWS) :]
        floor = self.m_step.floor(moments_of(mixture.weights, mixture.means, mixture.spreads))
        splits = Splits(np.full(mixture.components, -np.inf), np.zeros(members.places.shape))
        for chosen, found in self.splits(mixture, floor, order, members) if len(order) else ():
            splits.gains[chosen] = found.gains
            splits.shares[chosen, : found.shares.shape[1]] = found.shares
        return Moves.of(mixture, batch, top, members, splits)

    def _sweeps(self, step: Step) -> Step:
        """After three sweeps. The first shows the components more truly, so more moves follow it."""
        if len(self.sample.batches) == 1:
            return step
        step, before = self._sweep(step)
        moments = self._moves(step.mixture).together(self.sample.first.total) if self._can_move else None
        moved, after = self._sweep(self.m_step(moments) if moments else step)
        return self._sweep(moved if after > before else step)[0]

    def _sweep(self, step: Step) -> tuple[Step, float]:
        """Steps on the batches in turn, and the likelihood of the later half before their own steps."""
        count = len(self.sample.batches)
        batches = max(count // MIN_SWEEP_STEPS, 1)  # in a step
        later = 0.0
        for first in range(0, count, batches):
            mixture = step.mixture
            moments = self.moments(mixture, slice(first, first + batches))
            require_finite(moments)
            later += moments.log_likelihood * (first >= count // 2)
            # A rare component may have no row in these. One row's worth of itself keeps it as it is.
            one_row = self.sample.batches[first].mean_weight
            step = self.m_step(with_prior(moments, mixture.means, mixture.spreads, one_row))
        return step, later

    @property
    def _can_move(self) -> bool:
        """Whether a typical component has the rows to tell a real split from a lucky one."""
        rows_per_column = len(self.sample.first.values) / self.effort.components / self.effort.dims
        return rows_per_column >= (2 if self.m_step.family.full else 1 / 8)

    def cells(self, centres: np.ndarray, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """(N,): each row's cell after k-means on the first batch, in the frame of `centre` and `scale`."""
        batch = self.sample.first

        def framed(tile: slice) -> Rows:
            rows = batch.take(tile)
            weights = kmeans.weights_of(rows) / batch.mean_weight
            return Rows(kmeans.as_points(rows.values, centre, scale, self.backend.double), weights)

        def assign(centres: np.ndarray, tile: Rows) -> np.ndarray:
            dtype = np.promote_types(tile.values.dtype, seed_dtype)
            return kmeans.nearest_centres(centres.astype(dtype), tile.values)

        def sums(centres: np.ndarray, tile: Rows) -> np.ndarray:
            """With the mass as a last column."""
            cells, weights = assign(centres, tile), kmeans.weights_of(tile)
            own = kmeans.cell_sums(tile.values, weights, cells, len(centres))
            return np.column_stack([own, np.bincount(cells, weights, len(centres))])

        seed_dtype = centres.dtype
        tiles = list(self._map(framed, self._tiles()))
        for _ in range(KMEANS_STEPS - 1):
            summed, mass = np.split(total(self._map(partial(sums, centres), tiles)), [-1], axis=1)
            # An empty cell keeps the centre that it has.
            centres = np.divide(summed, mass, out=centres.astype(np.float64), where=mass > 0)
        return np.concatenate(list(self._map(partial(assign, centres), tiles)))

    def moments(self, mixture: Gaussians, which: slice) -> Moments:
        """The E step, on those of the batches."""
        batches = self.sample.batches[which]
        aimed = -(-self._part_count(sum(len(batch.values) for batch in batches)) // len(batches))
        max_rows = plan.piece_rows(mixture.dims)
        parts = [batch.take(part) for batch in batches for part in _cut(len(batch.values), aimed, max_rows)]
        return self.backend.scorer(mixture).parallel_moments(parts, self._map)

    def top_two(self, mixture: Gaussians) -> TopTwo:
        """Of the first batch."""
        scores, values = rough_scorer(mixture), self.sample.first.values
        parts = self._map(lambda tile: TopTwo.of(scores(values[tile])), self._tiles())
        return TopTwo(*map(np.concatenate, zip(*parts, strict=True)))

    def splits(
        self, mixture: Gaussians, floor: np.ndarray, chosen: np.ndarray, members: Members
    ) -> Iterable[tuple[np.ndarray, Splits]]:
        """The `chosen` components in groups, each with its splits."""
        values = self.sample.first.values
        each = members.places.shape[1] * mixture.dims * (6 if mixture.full else 1)
        parts = _cut(len(chosen), self._part_count(len(values)), max(TILE_VALUES // each, 1))
        groups = [chosen[part] for part in parts]
        found = self._map(lambda own: best_splits(mixture, floor, values, own, members.take(own)), groups)
        return zip(groups, found, strict=True)

    def _tiles(self) -> list[slice]:
        """Of the first batch."""
        rows = len(self.sample.first.values)
        width = max(self.effort.components, self.effort.dims)
        return _cut(rows, self._part_count(rows), max(TILE_VALUES // width, 1))

    def _part_count(self, rows: int) -> int:
        """A power of two, so that the usual numbers of threads end together. It ignores the real number."""
        afforded = min(int(rows * self.effort.row_work / MIN_PART_WORK), rows // MIN_PART_ROWS, MAX_PARTS)
        return 2 ** (max(afforded, 1).bit_length() - 1)

    def _map(self, task: Callable[[Work], Result], works: list[Work]) -> Iterable[Result]:
        """One small task is done sooner than it is handed to a thread."""
        return self.executor.map(task, works) if len(works) > 1 else map(task, works)


def _cut(count: int, aimed: int, max_length: int) -> list[slice]:
    """`aimed` equal parts, or an even number more if one would be longer than `max_length`."""
    parts = min(aimed if count <= aimed * max_length else 2 * -(-count // (2 * max_length)), count)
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
