"""The native backend: the C kernel, for diagonal and spherical mixtures in float32."""

from __future__ import annotations

import math
import os
from functools import cached_property

import numpy as np

import fvcli.backends._kernel as _kernel
from fvcli.backends.base import Backend
from fvcli.backends.diagonal import (
    has_variance_by_column,
    in_float32_range,
    origin_of,
    own_entries,
    trustworthy,
)
from fvcli.backends.layout import PANEL, SPARSE_FAR, layout_for
from fvcli.backends.products import ProductScorer
from fvcli.backends.scorer import Assignment, FusedOptions, ScoreBatch, Scorer, Scores
from fvcli.batch import Rows
from fvcli.errors import UsageError
from fvcli.mixture.gaussian import Diagonal
from fvcli.mixture.moments import Moments

TILE = 256  # as in kernel.h
# The relative error that the kernel's cuts aim at, in an improved vector. An EM step takes no square root,
# and its rows' offsets do not cancel, so its moments come out far better than its looser figure.
VECTOR_TOLERANCE = 1e-4
MOMENTS_TOLERANCE = 4e-4
# Rounding a mean to float32 moves a score by 2^-25 times the length of mean / deviation.
LONGEST_MEAN = 2000
FARTHEST_BITS = 2**15  # times 2^-24, a thousandth of a nat


def instruction_set() -> str:
    """The best that this processor has, unless FVCLI_ISA names another."""
    usable = _kernel.instruction_sets()
    chosen = os.environ.get("FVCLI_ISA") or usable[0]
    if chosen not in usable:
        raise UsageError(f"FVCLI_ISA is {chosen}, but this processor runs only {', '.join(usable)}")
    return chosen


class NativeBackend(Backend):
    """Other families, and work that needs float64, go through NumPy."""

    name = "native"

    def diagonal_scorer(self, mixture: Diagonal, temperature: float) -> Scorer:
        if self.double or not in_float32_range(mixture):
            return super().diagonal_scorer(mixture, temperature)
        standard_means = (mixture.means - origin_of(mixture, far=SPARSE_FAR)) / mixture.deviations
        if np.linalg.norm(standard_means, axis=1).max() > LONGEST_MEAN:
            return ProductScorer(mixture, temperature, float32=False)
        return NativeScorer(mixture, temperature)

    def details(self) -> dict[str, str]:
        return {"instruction_set": instruction_set()}


class NativeScorer(Scorer):
    mixture: Diagonal
    approximate = True

    def __init__(self, mixture: Diagonal, temperature: float = 1.0) -> None:
        super().__init__(mixture, temperature)
        self.fuses = has_variance_by_column(mixture)
        self.layout = layout_for(mixture, temperature, _kernel.instruction_sets().index(instruction_set()))

    def __reduce__(self) -> tuple[type, tuple[Diagonal, float]]:
        """A worker lays the model out again: that is less to send, and suits its own processor."""
        return NativeScorer, (self.mixture, self.temperature)

    @cached_property
    def in_float64(self) -> Scorer:
        return ProductScorer(self.mixture, self.temperature, float32=False)

    @property
    def task_bytes(self) -> int:
        tile = 4 * TILE * (3 * (self.mixture.components + PANEL) + self.mixture.dims + 2 * PANEL)
        return max(tile + self.layout.standard.nbytes, ProductScorer.bytes_for(self.mixture))

    def piece_moments(self, rows: Rows) -> Moments:
        mixture = self.mixture
        count = len(rows.values)
        mass = np.empty(mixture.components)
        sums = np.empty((mixture.components, 2, mixture.dims))
        bits = _kernel.accumulate(
            self.layout,
            _values(rows.values),
            _weights(rows),
            tolerance=MOMENTS_TOLERANCE,
            mass=mass,
            sums=sums,
        )
        with np.errstate(all="ignore"):
            moments = Moments.about(self.layout.anchors, mass, sums[:, 0], sums[:, 1])
            moments = mixture.signed(moments, count, bits * math.log(2) + count * self.layout.reference)
            if not trustworthy(moments, mixture, rows):
                return self.in_float64.piece_moments(rows)
        return moments if rows.weights is None else moments.scaled(rows.total / count)

    def scores(self, piece: ScoreBatch) -> Scores:
        components, dims = self.mixture.means.shape
        values = np.empty((piece.span_count, components * (1 + 2 * dims)), np.float32)
        errors = np.empty_like(values)
        every_entry = FusedOptions(varying=np.ones(dims, np.float32))
        self._encode(piece, every_entry, values, errors, improved=False)
        return Scores(own_entries(self.mixture, piece, values), own_entries(self.mixture, piece, errors))

    def improved(self, piece: ScoreBatch, improvement: FusedOptions, out: np.ndarray) -> np.ndarray:
        errors = np.empty(piece.span_count, np.float32)
        self._encode(piece, improvement, out, errors, improved=True)
        return errors

    def _encode(
        self,
        piece: ScoreBatch,
        improvement: FusedOptions,
        vectors: np.ndarray,
        errors: np.ndarray,
        *,
        improved: bool,
    ) -> None:
        values = _values(piece.rows.values)
        _kernel.encode(
            self.layout,
            values,
            _weights(piece.rows),
            piece.offsets,
            improvement,
            # What the cuts drop from each piece adds up, while the score may grow only as the root.
            tolerance=VECTOR_TOLERANCE * math.sqrt(piece.share),
            rounded=piece.rounded or values.dtype == np.float64,
            improved=improved,
            vectors=vectors,
            errors=errors,
        )

    def posteriors(self, values: np.ndarray) -> np.ndarray:
        return self.in_float64.posteriors(values)

    def assign(self, values: np.ndarray) -> Assignment:
        components = np.empty(len(values), np.int64)
        posteriors = np.empty(len(values))
        bits = np.empty(len(values))
        _kernel.assign(
            self.layout, _values(values), components=components, posteriors=posteriors, likelihoods=bits
        )
        assignment = Assignment(components, posteriors, bits * math.log(2) + self.layout.reference)
        # A row far from every component has scores too large for float32 to tell apart.
        far = ~(np.abs(bits) * self.layout.rounding < FARTHEST_BITS)
        if far.any():
            for found, better in zip(assignment, self.in_float64.assign(values[far]), strict=True):
                found[far] = better
        return assignment


def _values(values: np.ndarray) -> np.ndarray:
    """In a type that the kernel takes, and that holds them."""
    letter = values.dtype.char
    if letter not in "fdeB":
        letter = "f" if np.can_cast(values.dtype, np.float32) else "d"
    values = np.ascontiguousarray(values, letter)
    # The view drops a spelled-out byte order, such as h5py gives, which the kernel would not recognise.
    return (values if values.flags.aligned else values.copy()).view(letter)


def _weights(rows: Rows) -> np.ndarray | None:
    return None if rows.weights is None else np.ascontiguousarray(rows.weights, np.float64)
