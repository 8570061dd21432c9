"""The choices that shape a fit, with their defaults. Nothing here imports NumPy, so --help can."""

from __future__ import annotations

from dataclasses import dataclass

from fvcli.errors import UsageError
from fvcli.options import require_choice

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
