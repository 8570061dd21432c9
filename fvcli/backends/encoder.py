"""From batches of raw rows to vectors, on the CPU. A backend that does it otherwise subclasses this.

A float32 scorer estimates the error of its scores. What that does to a vector depends on the recipe and on
the item: a square root magnifies the error of an entry near zero without limit. So the error is measured on
each finished vector, and whoever calls this module decides whether to compute it again in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fvcli.backends.scorer import FusedOptions, ScoreBatch, Scorer
from fvcli.batch import Batch, Rows, piece_rows
from fvcli.encode.options import PRESETS
from fvcli.encode.recipe import Recipe

SCORE_VALUES = 1 << 20  # of the cells' scores, held at once. A larger pyramid reads its item again.
BATCH_BYTES = 8 << 20  # of rows, as they are stored
BATCH_ROWS = 1 << 16
RESULT_VALUES = 1 << 20  # of vectors, from one batch, unless a single vector is longer


class BatchLimits(NamedTuple):
    """How much a backend takes at once."""

    rows: int
    items: int
    item_rows: int  # a longer item goes into no batch
    piece_rows: int  # but is given in pieces of this many rows


@dataclass
class CellSums:
    """Over some of an item's rows, for each of C cells of its pyramid."""

    scores: np.ndarray  # (C, F)
    errors: np.ndarray  # (C, F), or (C, 0) from a scorer that is not approximate
    weights: np.ndarray  # (C,)
    row_sum: np.ndarray  # (D,) of the weighted rows, if the recipe needs their mean
    weight: float = 0.0  # of all those rows

    def add(self, other: CellSums) -> None:
        self.scores = self.scores.astype(np.float64, copy=False)
        self.scores += other.scores
        self.errors += other.errors
        self.weights += other.weights
        self.row_sum += other.row_sum
        self.weight += other.weight


@dataclass(frozen=True)
class BatchEncoder:
    recipe: Recipe
    scorer: Scorer
    double: bool  # whether rows are prepared in float64
    # Whether the last bits of a vector depend on the other items in its batch. If so, each block is one
    # batch, and every shard computes the same batches.
    depends_on_batch = False

    @cached_property
    def in_float64(self) -> BatchEncoder:
        if self.double:
            return self
        return BatchEncoder(self.recipe, self.scorer.in_float64, double=True)

    @property
    def needs_finite_rows(self) -> bool:
        """Whether a batch must be checked first. If not, a value that is not finite makes the error NaN."""
        overwrites = bool(self.recipe.row_model.constant) and (not self.fused or self._prepares_first)
        return overwrites or not self.scorer.approximate

    def limits(self, itemsize: int) -> BatchLimits:
        """For values of `itemsize` bytes. Each batch holds the GIL for a while, so it is large."""
        dims = self.recipe.model.input_dims
        piece = piece_rows(dims)
        items = max(RESULT_VALUES // self.recipe.length, 1)
        if not self.fused or self._prepares_first:  # NumPy then makes wider copies of the rows
            return BatchLimits(2 * piece, items, item_rows=piece, piece_rows=piece)
        rows = min(BATCH_BYTES // (dims * itemsize), BATCH_ROWS)
        return BatchLimits(rows, items, item_rows=rows, piece_rows=piece)

    def task_bytes(self, rows: int, itemsize: int) -> int:
        """What a thread holds for a batch of that many `rows`, or for an item's piece, beside the vectors."""
        recipe = self.recipe
        model = recipe.row_model
        # One item's piece exists as read, as prepared and in its cells, at most in float64.
        dims = max(model.input_dims, recipe.mixture.dims)
        piece = 3 * 8 * piece_rows(dims) * dims
        # A batch exists as read, and perhaps as it was stored. Each row may have a weight and a position.
        batch = rows * (2 * dims * itemsize + 64)
        if not self.fused:
            piece += batch // 2
        elif self._prepares_first:
            batch += 2 * rows * dims * (8 if self.double else 4)
        # Some cells' sums and the scores added to them, each with errors; and one cell as it is finished.
        score = recipe.mixture.length
        sums = 4 * min(recipe.options.cells * score, max(SCORE_VALUES, score)) + 4 * score
        return max(piece, batch) + 8 * sums + self.scorer.task_bytes

    def buffer(self, rows: int, dtype: np.dtype, reads: int) -> np.ndarray | None:
        """Room (rows, D) to be filled by that many `reads`, or None if one read's own array will do."""
        return np.empty((rows, self.recipe.model.input_dims), dtype) if reads > 1 else None

    def encode(self, batch: Batch, out: np.ndarray) -> np.ndarray:
        """Write the vectors of a batch within the `limits` to `out` (items, length).

        Returns their relative errors, which are NaN for a vector that is not finite.
        """
        filled = batch.offsets[1:] > batch.offsets[:-1]
        if not filled.all():  # an empty item gets zeros
            errors = np.zeros(batch.size)
            out[~filled] = 0
            if filled.any():
                vectors = out[filled]
                errors[filled] = self.encode(Batch(batch.rows, np.unique(batch.offsets)), vectors)
                out[filled] = vectors
            return errors
        if self.fused:
            return self.scorer.improved(self._score_batch(batch), self.fused, out)
        errors = np.empty(batch.size)
        for place, rows in enumerate(batch.items()):
            errors[place] = self.encode_item([rows].copy, len(rows.values), out[place])
        return errors

    def encode_item(self, pieces: Callable[[], Iterable[Rows]], item_rows: int, vector: np.ndarray) -> float:
        """Encode an item of any length, whose rows each call of `pieces` gives. Returns its error."""
        cells = range(self.recipe.options.cells)
        step = max(SCORE_VALUES // self.recipe.mixture.length, 1)
        lengths = np.zeros(2)
        for start in cells[::step]:
            sums = self.sums(pieces(), item_rows, cells[start : start + step])
            lengths += self._finish_cells(sums, vector.reshape(len(cells), -1)[start : start + step])
        return self._finish_vector(vector, sums, lengths)

    def finish(self, sums: CellSums, vector: np.ndarray) -> float:
        """Write `vector` from the sums of all its item's rows and cells. Returns its relative error."""
        lengths = self._finish_cells(sums, vector.reshape(self.recipe.options.cells, -1))
        return self._finish_vector(vector, sums, lengths)

    @np.errstate(all="ignore")  # what is not finite shows in the vector's error
    def sums(self, pieces: Iterable[Rows], item_rows: int, cells: range) -> CellSums:
        """In those cells, over some pieces of an item. A score is linear in the rows, so pieces add."""
        sums = None
        step = max(SCORE_VALUES // self.recipe.mixture.length, 1)
        for piece in pieces:
            rows = self._prepare(piece)
            share = len(rows.values) / item_rows
            # One float32 score is as well kept in float32, which is faster to finish. Weights need the range.
            single = self.scorer.approximate and share == 1 and rows.weights is None
            sums = sums or self._no_sums(len(cells), np.float32 if single else np.float64)
            sums.weight += rows.total
            if self.recipe.mean_share:
                sums.row_sum += rows.weighted_sum()
            by_cell = self.recipe.cells(rows)[cells.start : cells.stop]
            filled = [cell for cell, own in enumerate(by_cell) if len(own.values)]
            for start in range(0, len(filled), step):
                chosen = filled[start : start + step]
                batch = ScoreBatch.of([by_cell[cell] for cell in chosen], share=share, rounded=self._rounds)
                scores, errors = self.scorer.scores(batch)
                for place, cell in enumerate(chosen):
                    sums.scores[cell] += scores[place]
                    sums.weights[cell] += by_cell[cell].total
                    if errors is not None:
                        sums.errors[cell] += errors[place]
        return sums or self._no_sums(len(cells))

    @cached_property
    def fused(self) -> FusedOptions | None:
        """The recipe in the form in which the scorer finishes it itself, if it can."""
        recipe = self.recipe
        options = recipe.options
        # Every other option must be the preset's, so one that is added later cannot be passed over.
        fusable = replace(
            PRESETS["improved"], parts=options.parts, temperature=options.temperature, soften=options.soften
        )
        if options != fusable or not self.scorer.fuses:
            return None
        varying = np.ones(recipe.mixture.dims, np.float32)
        varying[list(recipe.model.constant)] = 0
        fused = FusedOptions(
            varying,
            has_weights="weights" in options.parts,
            has_means="means" in options.parts,
            has_variances="variances" in options.parts,
        )
        if not recipe.mean_share:
            return fused
        centre, scales = recipe.mean_frame
        return fused._replace(mean_share=recipe.mean_share, mean_centre=centre, mean_scales=scales)

    @cached_property
    def _prepares_first(self) -> bool:
        """Whether the rows need work that the scorer does not do as it goes."""
        model = self.recipe.row_model
        steps = model.preprocess
        if model.constant and not self.scorer.pins_constant:
            return True
        return steps.changes_rows and not self.scorer.prepares(steps)

    def _score_batch(self, batch: Batch) -> ScoreBatch:
        steps = self.recipe.row_model.preprocess
        if not self._prepares_first:
            return ScoreBatch(*batch, rounded=self._rounds, preprocess=steps if steps.changes_rows else None)
        if steps.projection is None:
            rows = self._prepare(batch.rows)
        else:  # a product's rounding depends on its shape, and a vector must not depend on its neighbours
            rows = Rows.join([self._prepare(rows) for rows in batch.items()])
        return ScoreBatch(rows, batch.offsets, rounded=self._rounds)

    def _prepare(self, rows: Rows) -> Rows:
        """As `Model.prepare`, but by the scorer's own means."""
        model = self.recipe.row_model
        return model.with_constants(self.scorer.prepare(model.preprocess, rows, self.double), self.double)

    @property
    def _rounds(self) -> bool:
        return self.recipe.row_model.preprocess.changes_rows and not self.double

    def _no_sums(self, cells: int, dtype: type = np.float64) -> CellSums:
        mixture = self.recipe.mixture
        return CellSums(
            scores=np.zeros((cells, mixture.length), dtype),
            errors=np.zeros((cells, mixture.length if self.scorer.approximate else 0), dtype),
            weights=np.zeros(cells),
            row_sum=np.zeros(mixture.dims),
        )

    @np.errstate(all="ignore")
    def _finish_cells(self, sums: CellSums, out: np.ndarray) -> np.ndarray:
        """Write the cells' vectors to `out` (C, cell length). Returns their squared length and error.

        The error is found by finishing again, with every entry of the score moved towards zero by its own
        error. That is the direction in which a root is steepest, and it serves any recipe.
        """
        lengths = np.zeros(2)
        for cell, vector in enumerate(out):
            score = sums.scores[cell]
            weight = sums.weights[cell]
            vector[:] = self.recipe.finish_cell(score, weight)
            lengths[0] += np.einsum("f,f->", vector, vector, dtype=np.float64)
            if self.scorer.approximate and weight:
                moved = score - np.copysign(sums.errors[cell], score)
                change = self.recipe.finish_cell(moved, weight) - vector
                lengths[1] += np.einsum("f,f->", change, change, dtype=np.float64)
        return lengths

    @np.errstate(all="ignore")
    def _finish_vector(self, vector: np.ndarray, sums: CellSums, lengths: np.ndarray) -> float:
        """The steps that span the cells. Returns the relative error, or NaN if the vector is not finite."""
        recipe = self.recipe
        recipe.join_cells(vector)
        if recipe.mean_share and sums.weight:
            recipe.add_mean(vector, sums.row_sum / sums.weight)
        squared_length, squared_error = lengths
        if not (np.isfinite(vector.min()) and np.isfinite(vector.max())):
            return math.nan
        return float(np.sqrt(squared_error / squared_length)) if squared_error else 0.0
