"""The choices that shape a fit, with their defaults. Nothing here imports NumPy, so --help can."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from fvcli.errors import UsageError
from fvcli.options import cli_option, cli_options, require_valid

COVARIANCES = ("diag", "spherical", "full")


@dataclass(frozen=True)
class FitOptions:
    """A field here is an option of fit-gmm and of evaluate's --try, and is recorded in the model.

    An estimator takes it too once its signature has the name. None leaves a choice to the initial model,
    or else to the data: see defaults.py.
    """

    components: int | None = cli_option(
        None,
        "How many.  [default: 64, or fewer for few rows]",
        metavar="K",
        short="-k",
        parameter="n_components",
    )
    covariance: str | None = cli_option(None, "[default: diag]", COVARIANCES, parameter="covariance_type")
    arcsinh: float | None = cli_option(
        None, "First take asinh(x / COFACTOR), as for cytometry or counts.", metavar="COFACTOR"
    )
    root: bool | None = cli_option(None, "L1 norm, then signed square root.  [default: for dense SIFT]")
    pca: int | None = cli_option(
        None,
        "Project on the first D principal axes; 0 for none.  [default: 80 for dense SIFT]",
        metavar="D",
        allows_zero=True,
    )
    whiten: bool = cli_option(False, "Scale those axes to unit variance.")
    positions: bool = cli_option(False, "Append each descriptor's x and y.")
    sample: int | None = cli_option(None, "Fit on a uniform sample of the rows.", metavar="N")
    sample_per_item: int | None = cli_option(None, "First take at most N rows of each item.", metavar="N")
    seed: int = cli_option(
        0, "Of every random choice.  [default: 0]", metavar="N", allows_zero=True, parameter="random_state"
    )
    restarts: int | None = cli_option(
        None, "Keep the best of N starts.  [default: 1 to 8, by size]", metavar="N", parameter="n_init"
    )
    max_iter: int | None = cli_option(None, "[default: 1000]", metavar="N", allows_zero=True)
    tol: float | None = cli_option(
        None, "Stop when a row has this much left to gain.  [default: by size]", metavar="T", allows_zero=True
    )
    floor: float = cli_option(
        1e-3,
        "Least variance, as a share of a typical one.  [default: 0.001]",
        metavar="SHARE",
        maximum=1,
        parameter="variance_floor",
    )
    adapt: float | None = cli_option(
        None, "MAP-adapt --init with this relevance factor, often 16.", metavar="R"
    )
    means_only: bool = cli_option(False, "Adapt only the means.")

    def __post_init__(self) -> None:
        require_valid(self)
        if self.means_only and self.adapt is None:
            raise UsageError("--means-only needs --adapt R")

    def recorded(self) -> dict[str, Any]:
        """As a file holds them. The shards of one job must agree, and those of 0.2 have no `arcsinh`."""
        return {name: value for name, value in asdict(self).items() if value or name != "arcsinh"}


FIT_OPTIONS = cli_options(FitOptions)
