"""The choices that shape a result, with their defaults. Nothing here imports NumPy, so --help can."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from fvcli.errors import UsageError

PARTS = ("weights", "means", "variances")
INFORMATIONS = ("closed-form", "identity", "exact", "empirical")
POOLS = ("mean", "sum")
NORMS = ("l2", "intra", "none")
COVARIANCES = ("diag", "spherical", "full")
BACKENDS = ("auto", "native", "numpy", "cuda")
PRECISIONS = ("auto", "double")
MOST_PYRAMID_CELLS = 256


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}, which is not one of {', '.join(choices)}")


@dataclass(frozen=True)
class VectorOptions:
    parts: tuple[str, ...] = PARTS
    information: str = "closed-form"
    diagonal: bool = False  # of the exact or empirical information
    pool: str = "mean"
    power: float = 0.5
    norm: str = "l2"
    pyramid: tuple[tuple[int, int], ...] = ((1, 1),)  # rows and columns of each level
    negate_variances: bool = False
    vlad: bool = False

    def __post_init__(self) -> None:
        require_choice("information", self.information, INFORMATIONS)
        require_choice("pool", self.pool, POOLS)
        require_choice("norm", self.norm, NORMS)
        if not 0 < self.power < math.inf:
            raise UsageError(f"the power must be above 0, not {self.power}")
        if self.vlad and (self.parts, self.information) != (("means",), "identity"):
            raise UsageError("the vlad preset has no parts or information to choose")
        if self.diagonal and not self.estimated:
            raise UsageError("--diagonal goes with --information exact or empirical")
        if self.cells > MOST_PYRAMID_CELLS:
            raise UsageError(f"the pyramid has {self.cells} cells, and the limit is {MOST_PYRAMID_CELLS}")

    @property
    def estimated(self) -> bool:
        return self.information in ("exact", "empirical")

    @property
    def cells(self) -> int:
        return sum(rows * columns for rows, columns in self.pyramid)


PRESETS = {
    "improved": VectorOptions(),
    "plain": VectorOptions(power=1.0, norm="none"),
    "score": VectorOptions(information="identity", pool="sum", power=1.0, norm="none"),
    "vlfeat": VectorOptions(parts=("means", "variances")),
    "skimage": VectorOptions(negate_variances=True),
    "vlad": VectorOptions(("means",), "identity", pool="sum", power=1.0, norm="intra", vlad=True),
}


def vector_options(preset: str | None = None, **given: Any) -> VectorOptions:
    """A preset with the options that are not None on top. `parts` and `pyramid` come as they are typed."""
    require_choice("preset", preset or "improved", tuple(PRESETS))
    given = {name: value for name, value in given.items() if value is not None}
    if "parts" in given:
        asked = given["parts"].lower().replace(",", " ").split()
        for part in asked or [""]:
            require_choice("a part", part, PARTS)
        given["parts"] = tuple(part for part in PARTS if part in asked)
    if "pyramid" in given:
        levels = [
            re.fullmatch(r"\s*([1-9]\d*)[xX]([1-9]\d*)\s*", text) for text in given["pyramid"].split(",")
        ]
        if not all(levels):
            raise UsageError(
                f"the pyramid {given['pyramid']!r} is not a list of ROWSxCOLUMNS, such as 1x1,3x1"
            )
        given["pyramid"] = tuple((int(level[1]), int(level[2])) for level in levels if level)
    return replace(PRESETS[preset or "improved"], **given)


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
    tol: float | None = None
    floor: float = 1e-3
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
