"""The choices that shape a fit, with their defaults. Nothing here imports NumPy, so --help can."""

from __future__ import annotations

from dataclasses import dataclass

from fvcli.core.options import require_choice
from fvcli.errors import UsageError

COVARIANCES = ("diag", "spherical", "full")


@dataclass(frozen=True)
class FitOptions:
    """None leaves a choice to the initial model, or to the size of the problem."""

    components: int | None = None
    covariance: str | None = None
    root: bool = False
    pca: int | None = None
    whiten: bool = False
    positions: bool = False
    sample: int | None = None
    sample_per_item: int | None = None
    seed: int = 0
    restarts: int | None = None
    max_iter: int | None = None
    tol: float | None = None  # nats a row, still to be gained
    floor: float = 1e-3  # a share of a typical variance; see floor.py
    adapt: float | None = None  # the relevance factor
    means_only: bool = False

    def __post_init__(self) -> None:
        require_choice("covariance", self.covariance or "diag", COVARIANCES)
        for name in ("components", "pca", "sample", "sample_per_item", "restarts", "floor", "adapt"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise UsageError(f"{name} must be above 0, not {getattr(self, name)}")
        if self.whiten and not self.pca:
            raise UsageError("--whiten needs --pca D")
        if self.means_only and self.adapt is None:
            raise UsageError("--means-only needs --adapt R")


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
