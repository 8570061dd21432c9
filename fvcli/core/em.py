"""From moments to the next mixture: EM's M step, and MAP adaptation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fvcli.core.floor import Survey
from fvcli.core.mixture import Mixture
from fvcli.core.moments import Moments

# A component is starved under this share of the lightest row's weight, or of all the weight.
STARVED_ROW, STARVED_SHARE = 0.05, 1e-9
SPLIT_SHIFT = 0.8  # deviations: the mean of half a Gaussian


class Step(NamedTuple):
    mixture: Mixture
    floored: int = 0
    revived: int = 0


@dataclass(frozen=True)
class Maximiser:
    family: type[Mixture]
    survey: Survey
    floor_share: float

    def __call__(self, moments: Moments) -> Step:
        floor = self.survey.floor(moments, self.floor_share)
        least = max(STARVED_ROW * self.survey.lightest, STARVED_SHARE * moments.mass.sum())
        starved = np.flatnonzero(moments.mass < least)
        moments = revive(moments, starved, floor) if len(starved) else moments
        return Step(*self.family.estimate(moments, floor), len(starved))

    def adapt(self, moments: Moments, prior: Mixture, relevance: float, means_only: bool) -> Step:
        """MAP adaptation: each of `prior`'s components counts as `relevance` rows of data."""
        covariances = (prior.covariance(k) for k in range(prior.components))
        spread = np.stack([c if prior.full else c.diagonal().copy() for c in covariances])
        counts = np.full(prior.components, float(relevance))
        joint = moments + Moments(counts, prior.means, relevance * spread, model=moments.model)
        weights = prior.weights
        if not means_only:
            trust = moments.mass / joint.mass
            weights = trust * moments.mass / moments.mass.sum() + (1 - trust) * weights
            spread = joint.per_mass(joint.scatter)
        # The prior's own variances keep these above zero, so no floor is needed.
        tiny = 1e-12 * np.min(spread.diagonal(axis1=1, axis2=2) if prior.full else spread, axis=0)
        return Step(*self.family.estimate(Moments(weights, joint.mean, (spread.T * weights).T), tiny))


def revive(moments: Moments, starved: np.ndarray, floor: np.ndarray) -> Moments:
    """Give each starved component half of the one with the most scatter, split along its widest column."""
    mass, mean, scatter = moments.mass.copy(), moments.mean.copy(), moments.scatter.copy()
    revived = Moments(mass, mean, scatter)
    mass[starved], scatter[starved] = 0, 0
    for k in starved:
        widths = revived.diagonal / floor
        donor = widths.sum(axis=1).argmax() if widths.any() else mass.argmax()
        column = widths[donor].argmax()
        along = scatter[donor, column] if moments.full else scatter[donor] * (np.arange(len(floor)) == column)
        shift = SPLIT_SHIFT * along / (np.sqrt(along[column] * mass[donor]) or 1)
        scatter[donor] -= mass[donor] * (np.outer(shift, shift) if moments.full else shift**2)
        mass[k] = mass[donor] = mass[donor] / 2
        scatter[k] = scatter[donor] = scatter[donor] / 2
        mean[k], mean[donor] = mean[donor] + shift, mean[donor] - shift
    return revived
