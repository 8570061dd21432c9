"""The variance floor, which follows each column's units."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fvcli.core.moments import Moments, Rows
from fvcli.errors import FvError

PROBE_ROWS = 128  # of each batch, sorted to find the columns' resolution
RESOLUTION_SHARE = 0.01
LEAST_ROW_SHARE = 1e-15  # of all the weight


@dataclass(frozen=True)
class Survey:
    """Each column's least and greatest value, and the smallest step seen between two of its values."""

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray
    weight: float  # of all the rows
    lightest: float  # the least weight above 0

    @classmethod
    def of(cls, rows: Rows) -> Survey:
        values = rows.values if rows.weights is None else rows.values[rows.weights > 0]
        if not len(values):
            nothing = np.full(values.shape[1], np.inf)
            return cls(nothing, -nothing, nothing, 0.0, np.inf)
        values = values.astype(np.promote_types(values.dtype, "f4"), copy=False)
        probe = np.sort(values[:: max(len(values) // PROBE_ROWS, 1)].astype(np.float64), axis=0)
        steps = np.diff(probe, axis=0)
        step = np.where(steps > 0, steps, np.inf).min(axis=0, initial=np.inf)
        low, high = values.min(axis=0).astype(np.float64), values.max(axis=0).astype(np.float64)
        lightest = 1.0 if rows.weights is None else float(rows.weights[rows.weights > 0].min())
        return cls(low, high, step, rows.total, lightest)

    def __add__(self, other: Survey) -> Survey:
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        weight, lightest = self.weight + other.weight, min(self.lightest, other.lightest)
        return Survey(low, high, np.minimum(self.step, other.step), weight, lightest)

    @property
    def constant(self) -> np.ndarray:
        return self.low == self.high

    def check(self) -> None:
        if not self.weight:
            raise FvError("every row has weight 0", "Check --weights.")
        widths = np.where(self.constant, np.abs(self.low), self.high / 2 - self.low / 2)
        for column in np.flatnonzero((widths > 1e100) | ((widths > 0) & (widths < 1e-100)))[:1]:
            raise FvError(f"column {column} is too large or too small to square", "Rescale the data.")

    def floor(self, moments: Moments, share: float) -> np.ndarray:
        """(D,): `share` of the pooled within-component variance.

        Tight clusters far apart have a small pooled variance, and keep their own. But components that
        split a binary column drive it to zero, so the floor is also a share of the column's squared
        resolution (or of its whole variance, if that is less). A constant column has neither: it
        takes its value's square or, at zero, the other columns' mean variance.
        """
        weights, constant = moments.mass / moments.mass.sum(), self.constant
        pooled = moments.diagonal.sum(axis=0) / moments.mass.sum()
        whole = pooled + weights @ (moments.mean - weights @ moments.mean) ** 2
        # The moments may be those of a sample, which can miss the few rows where a column is active.
        # The two rows that hold its extremes give it this much variance on their own.
        widths = self.high - self.low
        whole = np.maximum(whole, widths**2 / 2 * max(self.lightest / self.weight, LEAST_ROW_SHARE))
        step = np.maximum(self.step, np.finfo(np.float64).eps * widths)
        floor = np.maximum(share * pooled, RESOLUTION_SHARE * np.minimum(step**2, whole))
        at_zero = 1 if constant.all() else whole[~constant].mean()
        return np.where(constant, np.where(self.low == 0, at_zero, self.low**2), floor)
