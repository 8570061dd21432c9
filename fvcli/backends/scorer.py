"""What a backend offers: the moments, the scores and the assignments of rows under one mixture."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fvcli.batch import Batch, Rows
from fvcli.mixture.base import Mixture
from fvcli.mixture.moments import Moments, total
from fvcli.mixture.preprocess import Preprocess

TILE_VALUES = 1 << 19  # posteriors held at once


class ScoreBatch(NamedTuple):
    """A batch as a scorer takes it. Each of its S spans has at least one row, and gets a score of its own."""

    rows: Rows
    offsets: np.ndarray  # (S + 1,) int64
    share: float = 1.0  # of its item's rows, for a span that is only part of an item
    rounded: bool = False  # whether the rows are the result of float32 arithmetic
    preprocess: Preprocess | None = None  # what is still to be done to the rows, if the scorer `prepares` it

    @classmethod
    def of(cls, spans: list[Rows], *, share: float = 1.0, rounded: bool = False) -> ScoreBatch:
        return cls(*Batch.of(spans), share, rounded)

    @property
    def span_count(self) -> int:
        return len(self.offsets) - 1

    def spans(self) -> Iterator[Rows]:
        return Batch(self.rows, self.offsets).items()

    def mean_weights(self) -> np.ndarray:
        """(S,): what to divide each span's weights by, to bring them within float32's range."""
        return np.array([rows.mean_weight for rows in self.spans()])


class Scores(NamedTuple):
    values: np.ndarray  # (S, F): for each span, the sum over its rows of I^(-1/2) U
    errors: np.ndarray | None = None  # (S, F): each entry's likely error, from an approximate scorer


class FusedOptions(NamedTuple):
    """The recipes that a scorer may finish itself: the signed square root of some parts, at unit length."""

    varying: np.ndarray  # (D,) float32: 0 for a column whose entries are to be 0, or else 1
    has_weights: bool = True
    has_means: bool = True
    has_variances: bool = True
    # With a share, the item's mean is mixed in as `Recipe.add_mean` does it, from these two (D,) arrays.
    mean_share: float = 0.0
    mean_centre: np.ndarray | None = None
    mean_scales: np.ndarray | None = None


class Assignment(NamedTuple):
    """For each of N rows."""

    components: np.ndarray  # the most likely one, and the first of any that tie
    posteriors: np.ndarray  # of that component
    log_likelihoods: np.ndarray  # under the whole mixture


class Scorer:
    """The family's own formulas in float64, for any model. A subclass speeds up what it can."""

    # Whether its scores may have errors that matter. If so it estimates them, and a row that is not finite
    # makes that estimate NaN. The caller then decides whether to turn to `in_float64`.
    approximate = False
    fuses = False  # whether it offers `improved`
    pins_constant = False  # whether `improved` itself sets aside the values in columns that are not `varying`

    def __init__(self, mixture: Mixture, temperature: float = 1.0) -> None:
        self.mixture = mixture
        self.temperature = temperature

    @property
    def in_float64(self) -> Scorer:
        """A scorer of the same model that is not approximate."""
        return self

    @property
    def task_bytes(self) -> int:
        """What one call holds at most, beside its rows and its result."""
        # The posteriors and the float64 moments, each with their temporaries.
        return 8 * (6 * TILE_VALUES + 8 * self.mixture.length)

    def prepare(self, preprocess: Preprocess, rows: Rows, double: bool = False) -> Rows:
        """The rows after `preprocess`."""
        return preprocess.apply(rows, double)

    def prepares(self, preprocess: Preprocess) -> bool:
        """Whether `scores` and `improved` take raw rows, and apply `preprocess` as they go."""
        return False

    def moments(self, pieces: Iterable[Rows]) -> Moments:
        """The moments of all the pieces together."""
        return total(self.piece_moments(rows) for rows in pieces)

    def parallel_moments(self, parts: list[Rows], map: Callable[..., Iterable[Any]]) -> Moments:
        """The moments of all the `parts`, each of which is a task for `map`."""
        return total(map(self.piece_moments, parts))

    def piece_moments(self, rows: Rows) -> Moments:
        tiles = self._tiles(len(rows.values))
        return total(self.mixture.moments(rows.take(tile), self.temperature) for tile in tiles)

    def scores(self, batch: ScoreBatch) -> Scores:
        return Scores(np.stack([self.piece_score(rows) for rows in batch.spans()]))

    def piece_score(self, rows: Rows) -> np.ndarray:
        """(F,): one span's score, for a scorer that keeps the default `scores`."""
        return self.mixture.score(self.piece_moments(rows))

    def improved(self, batch: ScoreBatch, options: FusedOptions, out: np.ndarray) -> np.ndarray:
        """Write each span's improved vector to `out` (S, length), and return their relative errors (S,)."""
        raise NotImplementedError

    def posteriors(self, values: np.ndarray) -> np.ndarray:
        """(N, K) in float64, of rows (N, D). The caller keeps N x K small."""
        return self.soft_assign(values)[0]

    def soft_assign(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those posteriors, and the rows' log-likelihoods (N,)."""
        return self.mixture.posteriors(values, self.temperature)

    def assign(self, values: np.ndarray) -> Assignment:
        """Of rows (N, D) that are all finite."""
        assignment = Assignment(np.empty(len(values), np.int64), np.empty(len(values)), np.empty(len(values)))
        for tile in self._tiles(len(values)):
            posteriors, likelihoods = self.soft_assign(values[tile])
            assignment.components[tile] = posteriors.argmax(axis=1)
            assignment.posteriors[tile] = posteriors.max(axis=1)
            assignment.log_likelihoods[tile] = likelihoods
        return assignment

    def _tiles(self, count: int) -> Iterator[slice]:
        step = max(TILE_VALUES // self.mixture.components, 1)
        return (slice(start, start + step) for start in range(0, count, step))
