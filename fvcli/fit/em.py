"""EM with momentum, and the rule that says when it is near the maximum.

Where components overlap, EM creeps along one direction for hundreds of steps. So each step goes past EM's own
result, by a share of the way that it came from the result before. That share grows as in Nesterov's method,
which turns n creeping steps into about sqrt(n). If the likelihood then falls, the trial is thrown away, and
EM's own result, which cannot be worse, is scored in its place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fvcli.errors import FvError
from fvcli.fit.m_step import MStep, Step
from fvcli.mixture.gaussian import Gaussians
from fvcli.mixture.moments import Moments

PARTS = ("weights", "means", "spreads")  # what a mixture is made from
WINDOWS = 6  # the gain is judged over a sixth of the steps, so that momentum's swings average out
ROUNDING = 1e-13  # of a log-likelihood


@dataclass(frozen=True)
class EMState:
    """All that the next step depends on."""

    trial: Gaussians  # to be scored next
    plain: Gaussians  # EM's own latest result, which `trial` is unless it has momentum
    streak: int = 0  # steps since the momentum last started from rest
    history: tuple[float, ...] = ()  # the log-likelihood of a row, under each model that was kept
    floored: int = 0  # variances, in `plain`
    revived: int = 0  # components, in all
    last_revival: int = 0  # the place in `history` of the model that it gave

    @classmethod
    def at(cls, step: Step) -> EMState:
        return cls(step.mixture, step.mixture, floored=step.floored, revived=step.revived)

    @classmethod
    def restored(
        cls, family: type[Gaussians], state: dict[str, Any], arrays: dict[str, np.ndarray]
    ) -> EMState:
        trial, plain = (
            family(*(arrays[f"{which}/{part}"] for part in PARTS)) for which in ("trial", "plain")
        )
        return replace(cls(trial, plain, **state), history=tuple(state["history"]))

    def saved(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Its plain values and its arrays, for `restored`."""
        state = dict(vars(self))
        mixtures = {which: state.pop(which) for which in ("trial", "plain")}
        arrays = {f"{which}/{part}": getattr(one, part) for which, one in mixtures.items() for part in PARTS}
        return state, arrays

    @property
    def has_momentum(self) -> bool:
        """It takes two of EM's results to have a direction."""
        return self.streak > 1

    def after(self, moments: Moments, m_step: MStep) -> EMState:
        """The next state, from the `moments` of the rows under this one's trial."""
        step = m_step(moments)
        following = replace(
            self, trial=step.mixture, plain=step.mixture, streak=self.streak + 1, floored=step.floored
        )
        if step.revived:
            revived = self.revived + step.revived
            return replace(following, streak=1, revived=revived, last_revival=len(self.history))
        if not m_step.takes_momentum:
            return replace(following, streak=0)
        if not following.has_momentum:
            return following
        share = (self.streak + 2) / (self.streak + 5)  # a half at first, and then towards 1
        return replace(following, trial=m_step.beyond(self.plain, step.mixture, share, moments.mass.sum()))


@dataclass(frozen=True)
class EMResult:
    """The fitted mixture is the last state's trial, and `moments` are the rows' under it."""

    state: EMState
    moments: Moments
    converged: bool

    def rescored(self, moments: Moments) -> EMResult:
        """With more exact `moments` under the same mixture."""
        history = (*self.state.history[:-1], row_likelihood(moments))
        return EMResult(replace(self.state, history=history), moments, self.converged)


def run_em(
    state: EMState,
    e_step: Callable[[EMState], Moments],
    m_step: MStep,
    *,
    tol: float,
    max_iter: int,
    may_stop: Callable[[EMState], bool] = lambda state: True,
) -> EMResult:
    """Step until under `tol` nats a row are still to come. `e_step` gives the moments of a trial."""
    while True:
        moments = e_step(state)
        likelihood = row_likelihood(moments)
        if state.has_momentum and not likelihood >= state.history[-1]:
            state = replace(state, trial=state.plain, streak=1)
            continue
        require_finite(moments)
        state = replace(state, history=(*state.history, likelihood))
        converged = gain_to_come(state.history[state.last_revival :]) < tol and may_stop(state)
        if converged or len(state.history) > max_iter:
            return EMResult(state, moments, converged)
        state = state.after(moments, m_step)


def row_likelihood(moments: Moments) -> float:
    return float(moments.log_likelihood / moments.mass.sum())


def require_finite(moments: Moments) -> None:
    if not np.isfinite(moments.log_likelihood):
        raise FvError("some rows are too far from the model for float64", "Rescale the data.")


def gain_to_come(history: Sequence[float]) -> float:
    """How much further the likelihood would rise, judged from the last two windows of steps.

    Gains that shrink by a ratio r from one window to the next add up to gain r / (1 - r). A quick fall can
    hide a slow one behind it, so the answer is never less than the last window's gain.
    """
    window = max(len(history) // WINDOWS, 1)
    if len(history) <= window:
        return np.inf
    gain = history[-1] - history[-1 - window]
    if gain <= ROUNDING * abs(history[-1]):
        return abs(gain)
    # The first step mostly clears away the start's noise, so its gain says nothing of the rate.
    before = history[-1 - window] - history[-1 - 2 * window] if len(history) > 2 * window + 1 else 0
    if before <= gain:
        return np.inf  # it is gathering speed, as it does when it leaves a saddle
    return gain * max(gain / (before - gain), 1)
