"""A diagonal mixture as two matrix products.

Let u = (x - origin) scale, and call (u, u^2, 1) a row's *terms*. Expanding the square in a Gaussian gives

    scores (K, N)    = coefficients (K, 2D + 1) @ terms' (2D + 1, N)
    sums (K, 2D + 1) = posteriors (K, N) @ terms (N, 2D + 1)

The expansion cancels by a component's reach (see diagonal.py). So float32 serves only when all components
are near the origin, and one that is too far even for float64 is computed *directly*, from its own mean.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from fvcli.backends.diagonal import (
    EPSILON,
    has_variance_by_column,
    near_origin,
    origin_of,
    own_entries,
    scale_of,
    trustworthy,
)
from fvcli.backends.scorer import FusedOptions, ScoreBatch, Scorer, Scores
from fvcli.batch import Rows
from fvcli.encode.options import PARTS
from fvcli.mixture.gaussian import Diagonal
from fvcli.mixture.moments import Moments

HELD_VALUES = 1 << 18  # terms, posteriors and sums at once: about a level-2 cache
FLOAT64_REACH = 1e7  # leaves nine digits
DOUBLE_PRECISION_REACH = 1e4  # leaves twelve, for --precision double
MAX_TILE_ROWS = 512  # summed in the working type before the sums move to float64
SUM_ROUNDING = 8 * EPSILON  # of such a sum, relative to the sum of its terms' sizes
# Log-posteriors are raised to these, which keeps subnormal numbers out of the products.
LOWEST_FLOAT32_SCORE = -45
LOWEST_FLOAT64_SCORE = -600


class SpanSums(NamedTuple):
    """For each of S spans, in float64, under weights with a mean of 1."""

    terms: np.ndarray  # (S, K, 2D + 1): of g times the terms
    unsure: np.ndarray  # (S, K): of g (1 - g), which is how far a posterior moves with its score
    log_likelihood: np.ndarray  # (S,), less the reference


class ProductScorer(Scorer):
    mixture: Diagonal

    @np.errstate(over="ignore", invalid="ignore")  # such a component is computed directly
    def __init__(
        self,
        mixture: Diagonal,
        temperature: float = 1.0,
        *,
        float32: bool,
        reach: float = FLOAT64_REACH,
    ) -> None:
        super().__init__(mixture, temperature)
        self.approximate = float32
        self._holds_moments = not float32 or near_origin(mixture, temperature)
        self._dtype: type = np.float32 if float32 else np.float64
        self._lowest = LOWEST_FLOAT32_SCORE if float32 else LOWEST_FLOAT64_SCORE
        origin = origin_of(mixture).astype(self._dtype)
        scale = scale_of(mixture).astype(self._dtype)

        # A row's offset from a mean, in deviations, is z = u stretch + shift.
        stretches = 1 / (mixture.deviations * scale)
        shifts = (origin - mixture.means) / mixture.deviations
        reaches = (shifts * shifts).sum(axis=1)
        direct = ~(reaches <= reach) & (not float32)
        stretches[direct] = 1  # such a component sums z itself
        shifts[direct] = 0
        reaches[direct] = 0
        self._direct = np.flatnonzero(direct).tolist()
        self.fuses = has_variance_by_column(mixture) and not self._direct
        self._anchors = np.where(direct[:, None], mixture.means, origin)
        self._units = stretches * mixture.deviations  # of what is summed

        # score = peak - sum of z^2 / 2T. Measuring the peaks from their mean keeps the data's units out of
        # the rounding.
        peaks = mixture.log_peaks / temperature + np.log(mixture.weights)
        self._reference = float(mixture.weights @ peaks)
        peaks -= self._reference
        constants = peaks - reaches / (2 * temperature)
        linear = -stretches * shifts / temperature
        square = -stretches * stretches / (2 * temperature)

        self._origin = self._working(origin)
        self._scale = self._working(scale)
        self._stretches = self._working(stretches)
        self._shifts = self._working(shifts)
        self._peaks = self._working(peaks)
        self._coefficients = self._working(np.column_stack([linear, square, constants]))
        self._root_weights = np.sqrt(mixture.weights)
        self._direct_means = self._working(mixture.means[direct])
        self._direct_deviations = self._working(mixture.deviations[direct])

    @cached_property
    def in_float64(self) -> Scorer:
        if not self.approximate:
            return self
        return ProductScorer(self.mixture, self.temperature, float32=False)

    @staticmethod
    def bytes_for(mixture: Diagonal) -> int:
        """A tile and a span's sums in float64, with their temporaries."""
        tile = _max_tile_rows(mixture) * (mixture.components + 2 * mixture.dims)
        return 8 * (3 * max(tile, HELD_VALUES) + 6 * mixture.components * (1 + 2 * mixture.dims))

    @property
    def task_bytes(self) -> int:
        return self.bytes_for(self.mixture)

    @np.errstate(all="ignore")
    def piece_moments(self, rows: Rows) -> Moments:
        if not self._holds_moments:
            return self.in_float64.piece_moments(rows)
        count = len(rows.values)
        ((_, sums),) = self._sums(ScoreBatch.of([rows]))
        terms = sums.terms[0]
        first, second = np.split(terms[:, :-1], 2, axis=1)
        moments = Moments.about(self._anchors, terms[:, -1], first * self._units, second * self._units**2)
        likelihood = float(sums.log_likelihood[0]) + count * self._reference
        moments = self.mixture.signed(moments, count, likelihood)
        if self.approximate and not trustworthy(moments, self.mixture, rows):
            return self.in_float64.piece_moments(rows)
        return moments.scaled(rows.total / count)

    @np.errstate(all="ignore")
    def scores(self, batch: ScoreBatch) -> Scores:
        components, dims = self.mixture.means.shape
        dtype = np.float32 if self.approximate else np.float64
        values = np.empty((batch.span_count, components * (1 + 2 * dims)), dtype)
        errors = np.empty_like(values)
        for spans, sums in self._sums(batch):
            entries, own_errors = self._standardise(sums, batch.rounded)
            values[spans] = self._joined(entries)
            if self.approximate:
                errors[spans] = self._joined(own_errors)
        values = own_entries(self.mixture, batch, values)
        return Scores(values, own_entries(self.mixture, batch, errors) if self.approximate else None)

    @np.errstate(all="ignore")
    def improved(self, batch: ScoreBatch, options: FusedOptions, out: np.ndarray) -> np.ndarray:
        relative_errors = np.empty(batch.span_count)
        varying = options.varying
        wanted = [options.has_weights, options.has_means, options.has_variances]
        for spans, sums in self._sums(batch):
            entries, errors = self._standardise(sums, batch.rounded)
            roots = {}
            squared_length, squared_error = np.zeros((2, len(spans)))
            for part, own, error in compress(zip(PARTS, entries, errors, strict=True), wanted):
                counted = 1 if part == "weights" else varying
                sizes = abs(own)
                sizes *= counted
                squared_length += sizes.sum(axis=(1, 2), dtype=np.float64)
                if self.approximate:
                    # The root of s moves by error / (2 sqrt|s|), or by sqrt(error) if s is under its error.
                    error *= counted
                    squares = error * (error / (3 * sizes + error + 1e-30))
                    squared_error += squares.sum(axis=(1, 2), dtype=np.float64)
                roots[part] = np.copysign(np.sqrt(sizes), own)
            scale = _inverse_root(squared_length)
            if options.mean_share:
                copies = self._mean_copies(sums, options)
                roots["means"] += copies * self._working(np.sqrt(squared_length))[:, None, None]
                by_part = [(part * part).sum(axis=(1, 2), dtype=np.float64) for part in roots.values()]
                scale = _inverse_root(np.sum(by_part, axis=0))
            vectors = self._joined(list(roots.values()))
            vectors *= self._working(scale)[:, None]
            out[spans] = vectors
            relative = np.where(np.isfinite(squared_length), squared_error**0.5 * scale, math.nan)
            relative_errors[spans] = relative
        return relative_errors

    def _mean_copies(self, sums: SpanSums, options: FusedOptions) -> np.ndarray:
        """(S, K, D): what `Recipe.add_mean` adds to the means part of a unit vector."""
        pooled = sums.terms.sum(axis=1)  # a row's posteriors sum to 1
        mean = (
            pooled[:, : self.mixture.dims] / np.clip(pooled[:, -1:], 1e-300, None) / self._scale
            + self._origin
        )
        direction = (mean - options.mean_centre) * options.mean_scales
        length = math.sqrt(options.mean_share / (1 - options.mean_share))
        direction *= length * _inverse_root((direction * direction).sum(axis=1, keepdims=True))
        return self._working(direction)[:, None, :] * self._working(self._root_weights)[:, None]

    @np.errstate(all="ignore")
    def soft_assign(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.approximate:  # one product, where nothing would tell of its errors
            return self.in_float64.soft_assign(values)
        posteriors = np.empty((self.mixture.components, len(values)))
        likelihoods = np.empty(len(values))
        step = max(HELD_VALUES // (self.mixture.components + 2 * self.mixture.dims), 32)
        for start in range(0, len(values), step):
            tile = slice(start, start + step)
            posteriors[:, tile], likelihoods[tile] = self._posteriors(values[tile], self._terms(values[tile]))
        return posteriors.T, likelihoods + self._reference

    def _sums(self, batch: ScoreBatch) -> Iterator[tuple[list[int], SpanSums]]:
        """The sums of the batch's spans, some at a time, with those spans' places.

        Spans of about one length are padded to one shape (tiles, height), and multiplied together. That
        shape depends on the span alone, so its sums do not depend on its neighbours.
        """
        components, dims = self.mixture.means.shape
        lengths = np.diff(batch.offsets)
        values = batch.rows.values
        weights = np.ones(len(values))
        if batch.rows.weights is not None:
            weights = batch.rows.weights / batch.mean_weights().repeat(lengths)
        by_shape = defaultdict(list)
        for span, length in enumerate(lengths.tolist()):
            by_shape[_padded_shape(length, _max_tile_rows(self.mixture))].append(span)
        for (tiles, height), alike in by_shape.items():
            tile_values = height * (components + 2 * dims) + components * 2 * dims
            tiles_at_once = max(HELD_VALUES // tile_values, 1)
            spans_at_once = max(tiles_at_once // tiles, 1)
            for start in range(0, len(alike), spans_at_once):
                spans = alike[start : start + spans_at_once]
                # The padding repeats a span's last row, with no weight.
                last = batch.offsets[1:][spans, None, None] - 1
                wanted = batch.offsets[spans, None, None] + np.arange(tiles * height).reshape(tiles, height)
                rows = np.minimum(wanted, last)
                own_weights = weights[rows] * (wanted <= last)
                yield spans, self._add_tiles(values, rows, own_weights, tiles_at_once)

    def _add_tiles(self, values: np.ndarray, rows: np.ndarray, weights: np.ndarray, step: int) -> SpanSums:
        """Over the `rows` (S, tiles, height) of `values` and their `weights`, `step` tiles at a time."""
        dims = self.mixture.dims
        spans, components = len(rows), self.mixture.components
        sums = np.zeros((spans, components, 2 * dims + 1))
        unsure: np.ndarray = np.zeros((spans, components), self._dtype)
        likelihood = np.zeros(spans)
        for start in range(0, rows.shape[1], step):
            own_values = values[rows[:, start : start + step]]
            own_weights = weights[:, start : start + step]
            terms = self._terms(own_values)
            posteriors, likelihoods = self._posteriors(own_values, terms)
            weighted = posteriors * self._working(own_weights)[:, :, None, :]
            tile_sums = weighted @ terms
            for place, k in enumerate(self._direct):
                z = self._direct_offsets(own_values, place)
                # So far away, z would magnify what raising the lowest scores added.
                g = (weighted[:, :, k] * (posteriors[:, :, k] > math.exp(self._lowest + 1)))[..., None]
                tile_sums[:, :, k, :dims] = (g * z).sum(axis=2)
                tile_sums[:, :, k, dims:-1] = (g * z * z).sum(axis=2)
            sums += tile_sums.sum(axis=1, dtype=np.float64)
            likelihood += (own_weights * likelihoods).sum(axis=(1, 2))
            if self.approximate:
                posteriors -= 1
                unsure -= (weighted[..., None, :] @ posteriors[..., None]).sum(axis=(1, 3, 4))
        return SpanSums(sums, unsure, likelihood)

    def _terms(self, values: np.ndarray) -> np.ndarray:
        """(..., N, 2D + 1), from rows (..., N, D) of any type."""
        dims = self.mixture.dims
        u = self._working(values - self._origin)
        u *= self._scale
        terms = np.empty((*values.shape[:-1], 2 * dims + 1), self._dtype)
        terms[..., :dims] = u
        u *= u
        terms[..., dims:-1] = u
        terms[..., -1] = 1
        return terms

    def _direct_offsets(self, values: np.ndarray, place: int) -> np.ndarray:
        return (values - self._direct_means[place]) / self._direct_deviations[place]

    def _posteriors(self, values: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(..., K, N), and the rows' log-likelihoods (..., N) in float64, less the reference."""
        # Rows run along the last axis, so that the softmax works on long contiguous runs.
        scores = self._coefficients @ terms.swapaxes(-1, -2)
        for place, k in enumerate(self._direct):
            z = self._direct_offsets(values, place)
            scores[..., k, :] = self._peaks[k] - (z * z).sum(axis=-1) / (2 * self.temperature)
        best = np.amax(scores, axis=-2, keepdims=True)
        scores -= best
        np.exp(np.clip(scores, self._lowest, 0, out=scores), out=scores)
        totals = scores.sum(axis=-2, keepdims=True)
        scores *= 1 / totals
        return scores, (best + np.log(np.asarray(totals, dtype=np.float64)))[..., 0, :]

    def _standardise(self, sums: SpanSums, rounded: bool) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """For each part, its entries (S, K, 1 or D) of the score, and in float32 their likely errors.

        kernel_finish.h explains the formulas. Here the terms that cancel are also in the posteriors' scores.
        """
        dims = self.mixture.dims
        root = self._root_weights
        mass = sums.terms[:, :, -1]
        total = mass.sum(axis=1, keepdims=True)
        terms = self._working(sums.terms)
        y = terms[:, :, :dims] * self._stretches
        y_squared = terms[:, :, dims:-1] * self._stretches * self._stretches
        z = y + terms[:, :, -1:] * self._shifts
        z_squared = y_squared + self._shifts * (y + z)
        scale = self._working(1 / root[:, None])
        entries = [
            self._working(mass / root - total * root)[:, :, None],
            z * scale,
            (z_squared - terms[:, :, -1:]) * (scale * math.sqrt(0.5)),
        ]
        if not self.approximate:
            return entries, [np.empty(0)] * len(PARTS)

        mass = terms[:, :, -1:]
        per_mass = 1 / np.clip(mass, 1e-30, None)
        about_mean = abs(z_squared)
        handled = y_squared + mass * self._shifts * self._shifts
        distance = handled.sum(axis=2, keepdims=True) * per_mass / (2 * self.temperature)
        score_error = EPSILON * (4 + (1 + math.sqrt(dims) / 4) * (abs(self._peaks[:, None]) + distance))
        moved = self._working(sums.unsure)[:, :, None] * score_error
        moved += self._working(total)[:, :, None] * math.exp(self._lowest)
        blurred = self._blurs * mass if rounded else 0
        offsets = np.sqrt(about_mean * per_mass)  # a typical |z|
        errors = [
            moved + SUM_ROUNDING * mass,
            moved * offsets + SUM_ROUNDING * np.sqrt(mass * handled) + blurred,
            moved * (offsets * offsets + 1) + SUM_ROUNDING * (handled + mass) + 2 * blurred * offsets,
        ]
        return entries, [error * scale for error in errors]

    @cached_property
    def _blurs(self) -> np.ndarray:
        """(K, D): how far rounding to float32 moves a row near a component's mean, in its deviations."""
        blurs = EPSILON / 2 * np.abs(self.mixture.means) / self.mixture.deviations
        return blurs.astype(np.float32)

    def _working(self, array: np.ndarray) -> np.ndarray:
        return np.asarray(array, dtype=self._dtype)

    def _joined(self, parts: list[np.ndarray]) -> np.ndarray:
        """(S, length), from parts (S, K, ...)."""
        return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)


def _inverse_root(squares: np.ndarray) -> np.ndarray:
    """1 / sqrt(squares), but zeros stay as they are."""
    return np.where(squares > 0, squares**-0.5, squares)


def _max_tile_rows(mixture: Diagonal) -> int:
    return min(max(HELD_VALUES // (2 * mixture.components), 64), MAX_TILE_ROWS)


def _padded_shape(rows: int, max_height: int) -> tuple[int, int]:
    """Tiles and a height that hold `rows`. The height is rounded up a little, so that few shapes occur."""
    tiles = math.ceil(rows / max_height)
    height = math.ceil(rows / tiles)
    grain = 1 << max(height.bit_length() - 4, 0)
    return tiles, grain * math.ceil(height / grain)
