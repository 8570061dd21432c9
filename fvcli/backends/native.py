"""The native backend: the C kernel, for diagonal and spherical mixtures in float32."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice
from typing import Any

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
from fvcli.backends.layout import PANEL, SPARSE_FAR, Steps, layout_for
from fvcli.backends.products import ProductScorer
from fvcli.backends.scorer import Assignment, FusedOptions, ScoreBatch, Scorer, Scores
from fvcli.batch import Rows
from fvcli.errors import UsageError
from fvcli.mixture.gaussian import Diagonal
from fvcli.mixture.moments import Moments, total
from fvcli.mixture.preprocess import Preprocess

FLOAT32 = np.dtype(np.float32)
TILE = 256  # as in kernel.h
SUMMED_PIECES = 4  # they are held until their moments have been checked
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

    def prepare(self, preprocess: Preprocess, rows: Rows, double: bool = False) -> Rows:
        return _prepare(preprocess, rows, double)

    def details(self) -> dict[str, str]:
        return {"instruction_set": instruction_set()}


class NativeScorer(Scorer):
    mixture: Diagonal
    approximate = True
    pins_constant = True

    def __init__(self, mixture: Diagonal, temperature: float = 1.0) -> None:
        super().__init__(mixture, temperature)
        self.fuses = has_variance_by_column(mixture)
        self.layout = layout_for(mixture, temperature, _set_number())
        self._steps: Steps | None = None  # the last batch's, which the next is likely to need

    def __reduce__(self) -> tuple[type, tuple[Diagonal, float]]:
        """A worker lays the model out again: that is less to send, and suits its own processor."""
        return NativeScorer, (self.mixture, self.temperature)

    @cached_property
    def in_float64(self) -> Scorer:
        return ProductScorer(self.mixture, self.temperature, float32=False)

    @property
    def task_bytes(self) -> int:
        tile = 4 * TILE * (3 * (self.mixture.components + PANEL) + 2 * self.mixture.dims + 2 * PANEL)
        return max(tile + self.layout.standard.nbytes, ProductScorer.bytes_for(self.mixture))

    def prepare(self, preprocess: Preprocess, rows: Rows, double: bool = False) -> Rows:
        return _prepare(preprocess, rows, double)

    def prepares(self, preprocess: Preprocess) -> bool:
        return preprocess.changes_rows and not preprocess.positions

    def moments(self, pieces: Iterable[Rows]) -> Moments:
        """Several pieces at a time, because making moments of their sums holds the GIL."""
        rest = iter(pieces)
        groups = iter(lambda: list(islice(rest, SUMMED_PIECES)), [])
        return total(self.parallel_moments(group, map) for group in groups)

    def piece_moments(self, rows: Rows) -> Moments:
        return self.parallel_moments([rows], map)

    @np.errstate(all="ignore")
    def parallel_moments(self, parts: list[Rows], map: Callable[..., Iterable[Any]]) -> Moments:
        """All the parts' sums are about the same anchors, so they add as they are."""
        mixture = self.mixture
        sums = total(map(self._sums, parts))
        mass, (likelihood,), columns = self._unpacked(sums)
        moments = Moments.about(self.layout.anchors, mass.copy(), columns[:, 0], columns[:, 1])
        moments = mixture.signed(moments, sum(len(rows.values) for rows in parts), likelihood)
        if trustworthy(moments, mixture, *parts):
            return moments
        return total(map(self.in_float64.piece_moments, parts))

    def _sums(self, rows: Rows) -> np.ndarray:
        """The rows' mass, likelihood and sums, in one array."""
        sums = np.empty(self.mixture.components + 1 + 2 * self.mixture.means.size)
        mass, likelihood, columns = self._unpacked(sums)
        values = _values(rows.values)
        bits = _kernel.accumulate(
            self.layout, values, _weights(rows), tolerance=MOMENTS_TOLERANCE, mass=mass, sums=columns
        )
        likelihood[:] = bits * math.log(2) + len(values) * self.layout.reference
        if rows.weights is not None:  # the kernel counts them relative to their mean
            sums *= rows.total / len(values)
        return sums

    def _unpacked(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Views of shapes (K,), (1,) and (K, 2, D)."""
        count = self.mixture.components
        return sums[:count], sums[count : count + 1], sums[count + 1 :].reshape(count, 2, -1)

    def scores(self, batch: ScoreBatch) -> Scores:
        components, dims = self.mixture.means.shape
        values = np.empty((batch.span_count, components * (1 + 2 * dims)), np.float32)
        errors = np.empty_like(values)
        every_entry = FusedOptions(varying=np.ones(dims, np.float32))
        self._encode(batch, every_entry, values, errors, improved=False)
        return Scores(own_entries(self.mixture, batch, values), own_entries(self.mixture, batch, errors))

    def improved(self, batch: ScoreBatch, options: FusedOptions, out: np.ndarray) -> np.ndarray:
        errors = np.empty(batch.span_count, np.float32)
        self._encode(batch, options, out, errors, improved=True)
        return errors

    def _encode(
        self,
        batch: ScoreBatch,
        options: FusedOptions,
        vectors: np.ndarray,
        errors: np.ndarray,
        *,
        improved: bool,
    ) -> None:
        values, steps = self._split_preparing(batch)
        _kernel.encode(
            self.layout,
            values,
            _weights(batch.rows),
            batch.offsets,
            options,
            steps=steps,
            # What the cuts drop from each piece adds up, while the score may grow only as the root.
            tolerance=VECTOR_TOLERANCE * math.sqrt(batch.share),
            rounded=batch.rounded or bool(batch.preprocess) or values.dtype == np.float64,
            improved=improved,
            vectors=vectors,
            errors=errors,
        )

    def _split_preparing(self, batch: ScoreBatch) -> tuple[np.ndarray, Steps | None]:
        """The batch's values after NumPy's part of its preprocessing, and the steps that the kernel takes."""
        preprocess, values = batch.preprocess, batch.rows.values
        if not preprocess:
            return _values(values), None
        if not _kernel_prepares(preprocess, values):
            # Span by span: BLAS rounds by a product's shape, and a vector must not depend on its neighbours.
            return _values(Rows.join([preprocess.apply(rows) for rows in batch.spans()]).values), None
        steps = self._steps
        if not steps or steps.preprocess is not preprocess:
            steps = self._steps = Steps(preprocess, values.shape[1], self.layout.instruction_set)
        return _values(preprocess.after_arcsinh(values, FLOAT32)), steps

    def soft_assign(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.in_float64.soft_assign(values)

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


def _set_number() -> int:
    return _kernel.instruction_sets().index(instruction_set())


def _prepare(preprocess: Preprocess, rows: Rows, double: bool) -> Rows:
    """As `preprocess.apply`, but with the root and the PCA in the kernel if float32 holds them."""
    if not double and _kernel_prepares(preprocess, rows.values):
        steps = Steps(preprocess, rows.values.shape[1], _set_number())
        out = np.empty((len(rows.values), steps.dims), np.float32)
        if _kernel.prepare(steps, _values(preprocess.after_arcsinh(rows.values, FLOAT32)), out=out):
            return Preprocess(positions=preprocess.positions).apply(rows._replace(values=out))
    return preprocess.apply(rows, double)


def _kernel_prepares(preprocess: Preprocess, values: np.ndarray) -> bool:
    """Not if it has nothing to do, or if rounding the values first would lose some of them."""
    return (preprocess.root or preprocess.projection is not None) and np.can_cast(values.dtype, FLOAT32)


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
