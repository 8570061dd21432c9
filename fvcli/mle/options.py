"""The choices of mle, with their defaults. Nothing here imports NumPy, so --help can."""

from __future__ import annotations

from dataclasses import dataclass

from fvcli.errors import UsageError


@dataclass(frozen=True)
class MleOptions:
    """A matrix option is one variance, D variances, or D x D values row by row."""

    family: str = "gaussian"
    covariance: str = "full"
    known_covariance: tuple[float, ...] | None = None
    ddof: int = 0
    shrinkage: float = 0.0
    bayes: bool = False
    prior_mean: tuple[float, ...] | None = None
    prior_count: float = 1.0
    prior_covariance: tuple[float, ...] | None = None
    prior_dof: float | None = None
    credible: float = 0.95

    def __post_init__(self) -> None:
        estimated = self.covariance != "full" or self.ddof or self.shrinkage
        wishart = self.prior_covariance or self.prior_dof
        if self.family == "poisson" and (estimated or wishart or self.known_covariance):
            raise UsageError("a Poisson model has no covariance", "Leave out the options that describe one.")
        if self.known_covariance and (estimated or wishart):
            raise UsageError("a known covariance is not estimated", "Leave out the other covariance options.")
        if self.bayes and self.covariance in ("spherical", "shared"):
            raise UsageError("--bayes takes a full, diagonal or known covariance")
        if not self.bayes and (wishart or self.prior_mean or self.prior_count != 1):
            raise UsageError("the --prior options need --bayes")
