"""The native backend: lays a diagonal mixture out for the C kernel, and calls it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from functools import cached_property

import numpy as np

from fvcli.backends import Backend, _kernel
from fvcli.backends.blas import BlasScorer
from fvcli.backends.scorer import Scorer, in_float32_range, trustworthy
from fvcli.core.gaussian import Diagonal
from fvcli.core.moments import Moments, Rows
from fvcli.errors import UsageError

PANEL, UNIT = 16, 32000  # as in kernel.c
BALANCE = 2.0  # makes a typical row's linear terms as long as its squares, which tightens the screen
CUT = -14.5  # costs an improved vector about 1e-4
LOG2_E = float(np.log2(np.e))
# Rounding a mean to float32 moves the scores by an amount that grows with the length of mean / sd.
FLOAT32_REACH = 2000
NOTHING = np.empty(0, np.float32)


def instruction_set() -> str:
    """The best that this processor has, unless FVCLI_ISA names another."""
    usable = _kernel.instruction_sets()
    chosen = os.environ.get("FVCLI_ISA") or usable[0]
    if chosen not in usable:
        raise UsageError(f"FVCLI_ISA is {chosen}, but this processor runs only {', '.join(usable)}")
    return chosen


class NativeBackend(Backend):
    """The kernel is float32. Work that needs float64 goes through NumPy."""

    name = "native"

    def diagonal_scorer(self, mixture: Diagonal, temperature: float) -> Scorer:
        if self.double or temperature != 1 or not in_float32_range(mixture):
            return super().diagonal_scorer(mixture, temperature)
        if np.linalg.norm(mixture.means / mixture.deviations, axis=1).max() > FLOAT32_REACH:
            return BlasScorer(mixture, float32=False)
        return NativeScorer(mixture)

    def details(self) -> dict[str, str]:
        return {"instruction_set": instruction_set()}


class NativeScorer(Scorer):
    mixture: Diagonal

    def __init__(self, mixture: Diagonal) -> None:
        super().__init__(mixture)
        k, dims = mixture.means.shape
        self._instructions = _kernel.instruction_sets().index(instruction_set())
        # Scores are kept relative to the highest peak, which keeps the data's units out of the rounding.
        peaks = mixture.log_peaks + np.log(mixture.weights)
        self._highest = peaks.max()
        self._peaks = ((peaks - self._highest) * LOG2_E).astype(np.float32)
        self._coefficients, self._screen = _screen(mixture, self._peaks)
        self._gaussians = _aligned((k, 2, _padded(dims)), np.float32)
        self._gaussians[:, 0, :dims], self._gaussians[:, 1, :dims] = (
            mixture.means,
            LOG2_E / 2 / mixture.variances,
        )
        self._anchors = self._gaussians[:, 0, :dims].astype(np.float64)
        parts = [np.sqrt(mixture.weights), self._anchors - mixture.means, 1 / mixture.deviations]
        self._factors = np.concatenate([part.ravel() for part in parts])

    def __reduce__(self) -> tuple[type, tuple[Diagonal]]:
        """A worker lays the model out again: that is less to send, and keeps the arrays aligned."""
        return NativeScorer, (self.mixture,)

    @cached_property
    def _in_float64(self) -> Scorer:
        return BlasScorer(self.mixture, float32=False)

    def batch_moments(self, rows: Rows) -> Moments:
        dims, count = self.mixture.dims, len(rows.values)
        likelihood, mass, sums = self._accumulate(rows, NOTHING)
        with np.errstate(all="ignore"):
            moments = Moments.about(self._anchors, mass, sums[:, 0, :dims], sums[:, 1, :dims])
            moments = self.mixture.signed(moments, count, likelihood + count * self._highest)
            if not trustworthy(moments, self.mixture):
                return self._in_float64.batch_moments(rows)
        return moments if rows.weights is None else moments.scaled(rows.total / count)

    def piece_score(self, rows: Rows) -> np.ndarray:
        score = np.empty(self.mixture.length, np.float32)
        likelihood, _, _ = self._accumulate(rows, score)
        if not math.isfinite(likelihood):
            return self._in_float64.piece_score(rows)
        return score if rows.weights is None else score * np.float64(rows.total / len(rows.values))

    def improve(self, score: np.ndarray, out: np.ndarray) -> bool:
        if not score.dtype == out.dtype == np.float32:
            return False
        _kernel.improve(self._instructions, score, out)
        return True

    @np.errstate(over="ignore")
    def _accumulate(self, rows: Rows, score: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The kernel's sums, with the weights scaled to a mean of 1. Fills `score` unless it is empty.

        The likelihood is not finite if a row or the score is not.
        """
        values, weights = rows.values, NOTHING
        values = np.require(values, values.dtype.char if values.dtype.char in "eB" else "f", ["C", "A"])
        if rows.weights is not None:
            weights = (rows.weights / rows.mean_weight).astype(np.float32)
        k, dims = self._anchors.shape
        mass, sums = np.empty(_padded(k)), _aligned((k, 2, _padded(dims)), np.float64, np.empty)
        # With few components a lower cut is nearly free, and an EM step's variances gain from it.
        cut = CUT if len(score) else min(CUT, math.log2(k) - 23)
        likelihood = _kernel.accumulate(
            self._instructions, k, dims, BALANCE, cut,
            self._coefficients, self._screen, self._peaks, self._gaussians, self._factors,
            values.dtype.char, values, weights, mass, sums, score,
        )  # fmt: skip
        return likelihood, mass[:k], sums


def _screen(mixture: Diagonal, peaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `coefficients` and `screen` of kernel.c."""
    k, dims = mixture.means.shape
    centre = (mixture.weights @ mixture.means).astype(np.float32)
    scale = (1 / np.sqrt(mixture.weights @ mixture.variances)).astype(np.float32)
    means = (mixture.means - centre) * scale
    precisions = LOG2_E / 2 / (mixture.deviations * scale) ** 2
    linear = 2 / BALANCE * means * precisions
    lengths = np.sqrt((linear * linear + precisions * precisions).sum(axis=1, keepdims=True)) / UNIT
    pairs = np.zeros((_padded(k), dims, 2), np.int16)
    pairs[:k, :, 0], pairs[:k, :, 1] = np.rint(linear / lengths), np.rint(-precisions / lengths)
    coefficients = _aligned((_padded(k) // PANEL, dims, PANEL), np.int32)
    coefficients[:] = pairs.view(np.int32).reshape(-1, PANEL, dims).swapaxes(1, 2)
    by_component, by_column = np.zeros((2, _padded(k))), np.zeros((2, _padded(dims)))
    by_component[0, k:] = -np.inf
    by_component[:, :k] = peaks - (means * means * precisions).sum(axis=1), lengths[:, 0]
    by_column[:, :dims] = centre, scale
    return coefficients, np.concatenate([by_component.ravel(), by_column.ravel()], dtype=np.float32)


def _padded(size: int) -> int:
    return size + -size % PANEL


def _aligned(shape: tuple[int, ...], dtype: type, make: Callable[..., np.ndarray] = np.zeros) -> np.ndarray:
    """An array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = make(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
