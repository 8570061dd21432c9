"""One way to compute items' vectors: a scorer, and the recipe's finish, with the error that they leave.

A float32 scorer estimates the error of its scores. What that does to a vector depends on the recipe and on
the item: a square root magnifies the error of an entry near zero without limit. So the error is measured on
each finished vector, and whoever calls this module decides whether to compute it again in float64.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from fvcli.backends.scorer import Improvement, Piece, Scorer
from fvcli.batch import Rows
from fvcli.encode.options import PRESETS
from fvcli.encode.recipe import Recipe
from fvcli.engine import plan

SCORE_VALUES = 1 << 20  # of the cells' scores, held at once. A larger pyramid reads its item again.


@dataclass
class Sums:
    """Over some of an item's rows, for each of C cells of its pyramid."""

    scores: np.ndarray  # (C, F)
    errors: np.ndarray  # (C, F), or (C, 0) from a scorer that is not approximate
    weights: np.ndarray  # (C,)
    row_sum: np.ndarray  # (D,) of the weighted rows, if the recipe needs their mean
    weight: float = 0.0  # of all those rows

    def add(self, other: Sums) -> None:
        self.scores = self.scores.astype(np.float64, copy=False)
        self.scores += other.scores
        self.errors += other.errors
        self.weights += other.weights
        self.row_sum += other.row_sum
        self.weight += other.weight


@dataclass(frozen=True)
class Method:
    recipe: Recipe
    scorer: Scorer
    double: bool  # whether rows are prepared in float64

    @cached_property
    def in_float64(self) -> Method:
        return Method(self.recipe, self.scorer.in_float64, double=True)

    @cached_property
    def improvement(self) -> Improvement | None:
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
        varying[list(recipe.row_model.constant)] = 0
        improvement = Improvement(
            varying,
            has_weights="weights" in options.parts,
            has_means="means" in options.parts,
            has_variances="variances" in options.parts,
        )
        if not recipe.mean_share:
            return improvement
        centre, scales = recipe.mean_frame
        return improvement._replace(mean_share=recipe.mean_share, mean_centre=centre, mean_scales=scales)

    def fused(self, spans: list[plan.Span], out: np.ndarray) -> np.ndarray:
        """Encode whole items that make one piece into `out`, by the `improvement`. Returns their errors."""
        assert self.improvement
        edges = [0, *accumulate(span.stop for span in spans)]
        read = []
        place = 0
        for neighbours in plan.neighbours(spans, most_rows=edges[-1]):
            read.append(self._read(neighbours[0], edges[place + len(neighbours)] - edges[place]))
            place += len(neighbours)
        rows = Rows.join(read)
        model = self.recipe.row_model
        if not model.constant and self.scorer.prepares(model.preprocess):
            piece = Piece(rows, np.array(edges), rounded=True, preprocess=model.preprocess)
            return self.scorer.improved(piece, self.improvement, out)
        if self.recipe.row_model.preprocess.projection is None:
            rows = self.recipe.row_model.prepare(rows, self.double)
        else:  # a product's rounding depends on its shape, and a vector must not depend on its neighbours
            items = (rows.take(slice(start, stop)) for start, stop in pairwise(edges))
            rows = Rows.join([self.recipe.row_model.prepare(item, self.double) for item in items])
        piece = Piece(rows, np.array(edges), rounded=self._rounds)
        return self.scorer.improved(piece, self.improvement, out)

    def alone(self, span: plan.Span, vector: np.ndarray) -> float:
        """Encode one whole item into `vector`, by any recipe. Returns its relative error."""
        cells = range(self.recipe.options.cells)
        step = max(SCORE_VALUES // self.recipe.mixture.length, 1)
        lengths = np.zeros(2)
        for start in cells[::step]:
            own = cells[start : start + step]
            sums = self.sums(span, own)
            lengths += self._finish_cells(sums, vector.reshape(len(cells), -1)[start : start + step])
        return self._finish_vector(vector, sums, lengths)

    def finish(self, sums: Sums, vector: np.ndarray) -> float:
        """Write `vector` from the sums of all its item's rows and cells. Returns its relative error."""
        lengths = self._finish_cells(sums, vector.reshape(self.recipe.options.cells, -1))
        return self._finish_vector(vector, sums, lengths)

    @np.errstate(all="ignore")  # what is not finite shows in the vector's error
    def sums(self, span: plan.Span, cells: range) -> Sums:
        """Of the span's rows in those cells. A score is linear in the rows, so pieces add."""
        recipe = self.recipe
        mixture = recipe.mixture
        # One float32 score is as well kept in float32, which is faster to finish. Weights may need the range.
        single = self.scorer.approximate and span.rows <= plan.piece_rows(span.item.dims)
        dtype = np.float32 if single and not span.item.fields.weights else np.float64
        sums = Sums(
            scores=np.zeros((len(cells), mixture.length), dtype),
            errors=np.zeros((len(cells), mixture.length if self.scorer.approximate else 0), dtype),
            weights=np.zeros(len(cells)),
            row_sum=np.zeros(mixture.dims),
        )
        step = max(SCORE_VALUES // mixture.length, 1)
        for part in span.pieces():
            rows = recipe.row_model.prepare(self._read(part, part.rows), self.double)
            sums.weight += rows.total
            if recipe.mean_share:
                sums.row_sum += rows.weighted_sum()
            by_cell = recipe.cells(rows)[cells.start : cells.stop]
            filled = [cell for cell, own in enumerate(by_cell) if len(own.values)]
            share = part.rows / span.item.rows
            for start in range(0, len(filled), step):
                chosen = filled[start : start + step]
                piece = Piece.of([by_cell[cell] for cell in chosen], share=share, rounded=self._rounds)
                scores, errors = self.scorer.scores(piece)
                for place, cell in enumerate(chosen):
                    sums.scores[cell] += scores[place]
                    sums.weights[cell] += by_cell[cell].total
                    if errors is not None:
                        sums.errors[cell] += errors[place]
        return sums

    def _read(self, span: plan.Span, count: int) -> Rows:
        """`count` rows from the span's start."""
        model = self.recipe.row_model
        # An approximate scorer notices a value that is not finite, unless preparing overwrites it. The
        # second try, in float64, then checks the rows and names that value.
        checked = bool(model.constant) or not self.scorer.approximate
        return span.item.read(span.start, span.start + count, model.mixture.discrete, checked=checked)

    @property
    def _rounds(self) -> bool:
        return self.recipe.row_model.preprocess.changes_rows and not self.double

    @np.errstate(all="ignore")
    def _finish_cells(self, sums: Sums, out: np.ndarray) -> np.ndarray:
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
    def _finish_vector(self, vector: np.ndarray, sums: Sums, lengths: np.ndarray) -> float:
        """The steps that span the cells. Returns the relative error, or NaN if the vector is not finite."""
        recipe = self.recipe
        recipe.join_cells(vector)
        if recipe.mean_share and sums.weight:
            recipe.add_mean(vector, sums.row_sum / sums.weight)
        squared_length, squared_error = lengths
        if not (np.isfinite(vector.min()) and np.isfinite(vector.max())):
            return math.nan
        return float(np.sqrt(squared_error / squared_length)) if squared_error else 0.0
