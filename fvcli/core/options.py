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
