"""A diagonal mixture as a matrix product: log(weight x density) = coefficients . (u, u^2, 1).

Here u is a row, centred and scaled. The expanded square cancels, and loses as many digits as the
component's squared distance from the centre, in its own deviations, has. So each component goes to
the cheapest tier that holds it: float32, float64, or the direct formula.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fvcli.core.gaussian import Diagonal
from fvcli.core.moments import Moments

# The squared distances up to which a tier is used.
FLOAT32_REACH, FLOAT64_REACH, DOUBLE_PRECISION_REACH = 1500, 1e9, 1e4
FLOAT32_COLUMN_REACH = 150  # in any one column, for the sake of its variance


@dataclass(frozen=True)
class Expansion:
    centre: np.ndarray  # (D,)
    scale: np.ndarray  # (D,)
    order: np.ndarray  # (K,) the components, tier by tier
    single: np.ndarray  # (K32, 2D + 1) float32 coefficients
    double: np.ndarray  # (K64, 2D + 1) float64 coefficients

    @classmethod
    def of(cls, mixture: Diagonal, temperature: float = 1.0, *, float32: bool, precise: bool) -> Expansion:
        centre = mixture.weights @ mixture.means
        scale = 1 / np.sqrt(mixture.weights @ mixture.variances)
        means, precisions = (mixture.means - centre) * scale, 1 / (mixture.variances * scale**2)
        by_column = means * means * precisions
        distances = by_column.sum(axis=1)
        constants = mixture.log_peaks - distances / 2
        coefficients = np.column_stack([means * precisions, -precisions / 2, constants]) / temperature
        coefficients[:, -1] += np.log(mixture.weights)
        reach = DOUBLE_PRECISION_REACH if precise else FLOAT64_REACH
        near = (distances <= FLOAT32_REACH) & (by_column.max(axis=1) <= FLOAT32_COLUMN_REACH)
        tier = np.where(distances > reach, 2, np.where(float32 & near, 0, 1))
        order = np.argsort(tier, kind="stable")
        return cls(centre, scale, order, coefficients[tier == 0].astype(np.float32), coefficients[tier == 1])

    @property
    def direct(self) -> np.ndarray:
        return self.order[len(self.single) + len(self.double) :]

    def moments(self, sums: np.ndarray, direct: Moments) -> Moments:
        """From the expanded components' sums of g (u, u^2, 1), and the direct components' moments."""
        first, second = np.split(sums[:, :-1], 2, axis=1)
        expanded = Moments.about(self.centre, sums[:, -1], first / self.scale, second / self.scale**2)
        back = np.argsort(self.order)
        pairs = [
            (expanded.mass, direct.mass),
            (expanded.mean, direct.mean),
            (expanded.scatter, direct.scatter),
        ]
        mass, mean, scatter = (np.concatenate(pair)[back] for pair in pairs)
        return Moments(mass, mean, scatter)
