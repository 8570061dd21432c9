"""From moments to the next mixture: EM's M step, a longer stride, and MAP adaptation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, cast

import numpy as np

from fvcli.fit.floor import Survey
from fvcli.mixture.base import Mixture
from fvcli.mixture.gaussian import Gaussians
from fvcli.mixture.moments import Moments

# A component is starved under either of these shares: of the lightest row's weight, or of all the weight.
STARVED_ROW = 0.05
STARVED_SHARE = 1e-9
FEW_ROWS_PER_COLUMN = 5
MANY_ROWS_PER_COLUMN = 20
SPLIT_SHIFT = 0.8  # deviations: the mean of half a Gaussian


class Step(NamedTuple):
    mixture: Gaussians
    floored: int = 0  # variances raised to the floor
    revived: int = 0  # starved components


@dataclass(frozen=True)
class MStep:
    family: type[Mixture]
    survey: Survey
    floor_share: float
    takes_momentum: ClassVar[bool] = True

    def __call__(self, moments: Moments) -> Step:
        """The most likely mixture, given the posteriors behind `moments`."""
        least = max(STARVED_ROW * self.survey.lightest, STARVED_SHARE * moments.mass.sum())
        starved = np.flatnonzero(moments.mass < least)
        if len(starved):
            moments = revive(moments, starved, self.floor(moments))
        return self._floored(self.survey.widened(moments, self.floor_share))._replace(revived=len(starved))

    def floor(self, moments: Moments) -> np.ndarray:
        return self.survey.floor(moments, self.floor_share)

    def beyond(self, earlier: Gaussians, later: Gaussians, share: float, weight: float) -> Gaussians:
        """`later`, moved on by that `share` of the way that it came from `earlier`, for rows of `weight`."""
        weights = later.weights * (later.weights / earlier.weights) ** share
        means = later.means + share * (later.means - earlier.means)
        spreads = later.spreads_beyond(earlier.spreads, share)
        return self._floored(moments_of(weights * weight, means, spreads)).mixture

    def _floored(self, moments: Moments) -> Step:
        floor = self.floor(moments)
        if not moments.full:
            return self._estimate(moments, floor)
        # A few rows always lie in a plane, but many rows near one are a real thin cluster. So across the
        # columns, the floor's share falls to its square as a component fills. Each column keeps the whole.
        dims = len(floor)
        rows_per_column = moments.mass / self.survey.lightest / dims
        filled = np.interp(rows_per_column, [FEW_ROWS_PER_COLUMN, MANY_ROWS_PER_COLUMN], [0, 1])
        across = floor * (self.survey.floor(moments, self.floor_share**2) / floor) ** filled[:, None]
        lacking = np.maximum(moments.mass[:, None] * floor - moments.diagonal, 0) * (across < floor)
        if lacking.any():
            moments = replace(moments, scatter=moments.scatter + lacking[:, :, None] * np.eye(dims))
        step = self._estimate(moments, across)
        return step._replace(floored=step.floored + int(np.count_nonzero(lacking)))

    def _estimate(self, moments: Moments, floor: np.ndarray) -> Step:
        mixture, floored = self.family.estimate(moments, floor)
        return Step(cast(Gaussians, mixture), floored)


@dataclass(frozen=True)
class MapStep(MStep):
    """MAP adaptation: each of `prior`'s components counts as `relevance` rows of data."""

    prior: Gaussians
    relevance: float
    means_only: bool
    takes_momentum = False  # the likelihood is not what it maximises, so it could not guard the steps

    def __call__(self, moments: Moments) -> Step:
        weights = self.prior.weights
        spreads = self.prior.spreads
        joint = with_prior(moments, self.prior.means, spreads, self.relevance)
        if not self.means_only:
            trust = moments.mass / joint.mass
            weights = trust * moments.mass / moments.mass.sum() + (1 - trust) * weights
            spreads = joint.per_mass(joint.scatter)
        adapted = moments_of(weights, joint.mean, spreads)
        # The prior's own variances keep these above zero, so no real floor is needed.
        return self._estimate(adapted, floor=1e-12 * adapted.per_mass(adapted.diagonal).min(axis=0))


def moments_of(mass: np.ndarray, means: np.ndarray, spreads: np.ndarray, model: str = "") -> Moments:
    """What `mass` (K,) rows with these means and these variances or covariances would add up to."""
    return Moments(mass, means, (spreads.T * mass).T, model=model)


def with_prior(moments: Moments, means: np.ndarray, spreads: np.ndarray, weight: float) -> Moments:
    """`moments`, as if each component had also seen rows of that `weight`, with these means and spreads."""
    return moments + moments_of(np.full(len(means), float(weight)), means, spreads, moments.model)


def revive(moments: Moments, starved: np.ndarray, floor: np.ndarray) -> Moments:
    """Give each starved component half of the one with the most scatter, split along its widest column."""
    revived = Moments(moments.mass.copy(), moments.mean.copy(), moments.scatter.copy())
    mass, mean, scatter = revived.mass, revived.mean, revived.scatter
    mass[starved] = 0
    scatter[starved] = 0
    for k in starved:
        widths = revived.diagonal / floor
        donor = widths.sum(axis=1).argmax() if widths.any() else mass.argmax()
        column = widths[donor].argmax()
        # The scatter of every column with the chosen one: the others follow it as they are correlated.
        along = scatter[donor, column] if moments.full else scatter[donor] * (np.arange(len(floor)) == column)
        shift = SPLIT_SHIFT * along / (np.sqrt(along[column] * mass[donor]) or 1)
        # The gap between the halves takes over that much of the scatter.
        scatter[donor] -= mass[donor] * (np.outer(shift, shift) if moments.full else shift**2)
        mass[k] = mass[donor] = mass[donor] / 2
        scatter[k] = scatter[donor] = scatter[donor] / 2
        mean[k] = mean[donor] + shift
        mean[donor] -= shift
    return revived
