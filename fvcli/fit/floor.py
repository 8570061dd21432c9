"""The variance floor, and the survey of the columns that it rests on.

Without a floor the likelihood has no maximum: a component can shrink onto one row, or onto tied values, and
gain without bound. A floor must stop such spikes, follow each column's units, and spare real tight clusters.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fvcli.batch import Rows
from fvcli.errors import FvError
from fvcli.mixture.moments import Moments

# A random probe of each piece is sorted, to see how the columns' values lie.
PROBE_VALUES = 8192
MIN_PROBE_ROWS = 128
SAME_VALUE = 1e-15  # numbers this close, for their size, differ only by float64's rounding
MIN_ROW_SHARE = 1e-15  # of all the weight
FLAG_SHARE = 0.01  # of a two-valued column's variance
PILE_SHARE = 0.01  # of the pooled variance of a column with a pile
PILE_ROWS = 0.25  # the share of the rows that make a pile, if they have one value
FEW_ROWS = 5
RAREST_CROWD = 0.01  # with the default floor, a tight cluster of about this share of the rows keeps its width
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
    piled: np.ndarray | float = 0.0  # the weight of the pieces in which many rows share one value

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")  # `check` reports values that large or that small
    def of(cls, rows: Rows, probe: bool = True) -> Survey:
        """With no `probe`, it has only the extremes and the weights."""
        if rows.weights is not None:
            rows = rows.take(rows.weights > 0)
        count, dims = rows.values.shape
        nothing = np.full(dims, np.inf)
        if not count:
            return cls(low=nothing, high=-nothing, step=nothing, weight=0.0, lightest=np.inf)
        values = rows.values.astype(np.promote_types(rows.values.dtype, "f4"), copy=False)
        low, high = values.min(axis=0).astype(np.float64), values.max(axis=0).astype(np.float64)
        weight, lightest = rows.total, 1.0 if rows.weights is None else float(rows.weights.min())
        if not probe:
            return cls(low, high, nothing, weight, lightest)
        # Evenly spaced rows would miss a column that repeats with their period, as positions do.
        size = min(max(PROBE_VALUES // dims, MIN_PROBE_ROWS), count)
        places = np.random.default_rng(0).choice(count, size, replace=False)
        ordered = np.sort(values[places], axis=0).astype(np.float64)
        step = _gaps(ordered).min(axis=0, initial=np.inf)
        return cls(
            low, high, step, weight, lightest, weight * _peak_density(ordered), weight * _has_pile(ordered)
        )

    def with_probes_of(self, part: Survey) -> Survey:
        """As if all its rows lay as those of `part` do."""
        scale = self.weight / (part.weight or 1)
        return replace(self, step=part.step, crowding=part.crowding * scale, piled=part.piled * scale)

    def __add__(self, other: Survey) -> Survey:
        return Survey(
            low=np.minimum(self.low, other.low),
            high=np.maximum(self.high, other.high),
            step=np.minimum(self.step, other.step),
            weight=self.weight + other.weight,
            lightest=min(self.lightest, other.lightest),
            crowding=self.crowding + other.crowding,
            piled=self.piled + other.piled,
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
        # A column that is nearly always one value has less variance in all than its rounding allows a
        # component, and a single component should find it as it is.
        for_ties = np.minimum(self._rounding_variance, whole)
        # A column of two values is a flag and not a rounded measurement. Its two groups may stand apart.
        for_ties = np.where(self._is_flag, FLAG_SHARE * whole, for_ties)
        # A column that is often exactly zero, as a network's activations are, invites a spike on that pile.
        for_ties = np.maximum(for_ties, PILE_SHARE * pooled * self.piled / self.weight)
        floor = np.maximum(share * self._typical(pooled), for_ties)
        constant = self.constant
        if not constant.any():
            return floor
        # A constant column has no scale. It takes its value's square or, at zero, the others' mean variance.
        at_zero = 1 if constant.all() else whole[~constant].mean()
        return np.where(constant, np.where(self.low == 0, at_zero, self.low**2), floor)

    def widened(self, moments: Moments, share: float) -> Moments:
        """`moments`, with a width for each component that has too few rows to show its own.

        Among sparse columns, one odd row can hold a component. In the columns where that row is active, the
        floor reflects only the others' zeros. So it gets a `share` of its squared distance from the middle.
        """
        lack = np.clip((FEW_ROWS - moments.mass / self.lightest) / (FEW_ROWS - 1), 0, 1)  # 1 for a single row
        if not (lack.any() and np.any(self.piled)):
            return moments
        offsets = moments.mean - moments.mass @ moments.mean / moments.mass.sum()
        added = (share * lack * moments.mass)[:, None] * offsets**2 * (self.piled / self.weight)
        if moments.full:
            added = added[:, :, None] * np.eye(len(self.low))
        return replace(moments, scatter=moments.scatter + added)

    @cached_property
    def _least_whole(self) -> np.ndarray:
        """The variance that the two rows with a column's extremes give it on their own."""
        return (self.high - self.low) ** 2 / 2 * max(self.lightest / self.weight, MIN_ROW_SHARE)

    @np.errstate(divide="ignore", over="ignore")
    def _typical(self, pooled: np.ndarray) -> np.ndarray:
        """`pooled`, lowered where a wide cluster or an outlier has swollen it beyond a tight cluster's."""
        # The squared width that the column would have if it were all as crowded as its thickest part.
        crowded = np.minimum((self.weight / np.asarray(self.crowding)) ** 2, pooled)
        # That part holds only some of the rows, and is the narrower for it. The more it stands out, the
        # rarer it is allowed to be.
        return crowded * np.maximum(crowded / np.where(pooled > 0, pooled, 1), RAREST_CROWD)

    @cached_property
    def _is_flag(self) -> np.ndarray:
        return self.step > (self.high - self.low) * 0.75

    @cached_property
    def _rounding_variance(self) -> np.ndarray:
        """The least at which a component gives no rounded value a probability above 1.

        That probability is the step times the density, which peaks at 1 / sqrt(2 pi variance). The variance
        of the rounding itself, step^2 / 12, would still let a spike gain a third of a nat on each tied row.
        """
        widths = self.high - self.low
        return np.clip(self.step, np.finfo(np.float64).eps * widths, widths) ** 2 / (2 * np.pi)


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


def _has_pile(ordered: np.ndarray) -> np.ndarray:
    """(D,): whether a sorted column (N, D) has one value in PILE_ROWS of its rows, and in several."""
    lag = max(int(PILE_ROWS * len(ordered)), 4)
    return (ordered[lag:] == ordered[:-lag]).any(axis=0)
