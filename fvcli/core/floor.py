"""The variance floor, and the survey of the columns that it rests on.

Without a floor the likelihood has no maximum: a component can shrink onto one row, or onto tied values, and
gain without bound. A floor must stop such spikes, follow each column's units, and spare real tight clusters.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fvcli.core.moments import Moments, Rows
from fvcli.errors import FvError

# A random probe of each piece is sorted, to see how the columns' values lie.
PROBE_VALUES = 8192
LEAST_PROBE_ROWS = 128
SAME_VALUE = 1e-15  # numbers this close, for their size, differ only by float64's rounding
LEAST_ROW_SHARE = 1e-15  # of all the weight
SQUARABLE = 1e100  # a width between this and its inverse can be squared and summed


@dataclass(frozen=True)
class Survey:
    """What one pass has seen of each column. The arrays are (D,)."""

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray  # the least seen between two values: the resolution, if the column was rounded
    weight: float  # of all the rows
    lightest: float  # the least weight above 0
    # The weight per unit of the column where its values lie thickest, ties apart. 0 if that is unknown.
    crowding: np.ndarray | float = 0.0

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")  # `check` reports values that large or that small
    def of(cls, rows: Rows) -> Survey:
        if rows.weights is not None:
            rows = rows.take(rows.weights > 0)
        count, dims = rows.values.shape
        if not count:
            nothing = np.full(dims, np.inf)
            return cls(low=nothing, high=-nothing, step=nothing, weight=0.0, lightest=np.inf)
        values = rows.values.astype(np.promote_types(rows.values.dtype, "f4"), copy=False)
        # Evenly spaced rows would miss a column that repeats with their period, as positions do.
        size = min(max(PROBE_VALUES // dims, LEAST_PROBE_ROWS), count)
        probe = values[np.random.default_rng(0).choice(count, size, replace=False)]
        ordered = np.sort(probe, axis=0).astype(np.float64)
        return cls(
            low=values.min(axis=0).astype(np.float64),
            high=values.max(axis=0).astype(np.float64),
            step=_gaps(ordered).min(axis=0, initial=np.inf),
            weight=rows.total,
            lightest=1.0 if rows.weights is None else float(rows.weights.min()),
            crowding=rows.total * _peak_density(ordered),
        )

    def __add__(self, other: Survey) -> Survey:
        return Survey(
            low=np.minimum(self.low, other.low),
            high=np.maximum(self.high, other.high),
            step=np.minimum(self.step, other.step),
            weight=self.weight + other.weight,
            lightest=min(self.lightest, other.lightest),
            crowding=self.crowding + other.crowding,
        )

    @property
    def constant(self) -> np.ndarray:
        return self.low == self.high

    def check(self) -> None:
        if not self.weight:
            raise FvError("every row has weight 0", "Check --weights.")
        widths = np.where(self.constant, np.abs(self.low), self.high / 2 - self.low / 2)
        beyond = (widths > SQUARABLE) | ((widths > 0) & (widths < 1 / SQUARABLE))
        if beyond.any():
            raise FvError(
                f"column {beyond.argmax()} is too large or too small to square", "Rescale the data."
            )

    def floor(self, moments: Moments, share: float) -> np.ndarray:
        """(D,): the least variance that a component may have. It is always above zero."""
        mass = moments.mass.sum()
        weights = moments.mass / mass
        pooled = moments.diagonal.sum(axis=0) / mass  # within components
        # The moments may be those of a sample, which can miss the few rows where a column is active.
        whole = np.maximum(pooled + weights @ (moments.mean - weights @ moments.mean) ** 2, self._least_whole)
        # One wide cluster or one outlier can swell the pooled variance, and must not floor a tight cluster.
        typical = np.minimum(pooled, self._crowded_variance)
        # A column that is nearly always one value has less than its rounding's variance in all, and one
        # component should find it as it is.
        floor = np.maximum(share * typical, np.minimum(self._rounding_variance, whole))
        constant = self.constant
        if not constant.any():
            return floor
        # A constant column has no scale. It takes its value's square or, at zero, the others' mean variance.
        at_zero = 1 if constant.all() else whole[~constant].mean()
        return np.where(constant, np.where(self.low == 0, at_zero, self.low**2), floor)

    @cached_property
    def _least_whole(self) -> np.ndarray:
        """The variance that the two rows with a column's extremes give it on their own."""
        return (self.high - self.low) ** 2 / 2 * max(self.lightest / self.weight, LEAST_ROW_SHARE)

    @cached_property
    @np.errstate(divide="ignore", over="ignore")
    def _crowded_variance(self) -> np.ndarray:
        """The squared width that a column would have if it were all as crowded as its tightest cluster."""
        return (self.weight / np.asarray(self.crowding)) ** 2

    @cached_property
    def _rounding_variance(self) -> np.ndarray:
        """Rounding to a step hides a uniform error, whose variance is step^2 / 12."""
        widths = self.high - self.low
        return np.clip(self.step, np.finfo(np.float64).eps * widths, widths) ** 2 / 12


def _gaps(ordered: np.ndarray) -> np.ndarray:
    """(N - 1, D): from each value of sorted columns to the next. A tie counts as infinite."""
    gaps = np.diff(ordered, axis=0)
    return np.where(gaps > SAME_VALUE * np.abs(ordered[1:]), gaps, np.inf)


def _peak_density(ordered: np.ndarray) -> np.ndarray:
    """(D,): the greatest share of the rows per unit length, over windows of the sorted columns (N, D).

    A window is four strides of rows, and counts only if the values rise in each stride. So a pile of tied
    values is no crowd, while longer strides see through the ties of rounded or repeated rows.
    """
    peak = np.zeros(ordered.shape[1])
    stride = 2
    while 4 * stride < len(ordered):
        gaps = _gaps(ordered[::stride])
        windows = gaps[:-3] + gaps[1:-2] + gaps[2:-1] + gaps[3:]
        peak = np.maximum(peak, 4 * stride / len(ordered) / windows.min(axis=0))
        stride *= 4
    return peak
