"""The choices that shape a result, with their defaults. Nothing here imports NumPy, so --help can."""

from __future__ import annotations

import math
import re
from dataclasses import asdict, dataclass, fields, replace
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
    temperature: float | None = None  # None is 1, or what the softening says
    soften: bool = False  # as the model records

    def __post_init__(self) -> None:
        require_choice("information", self.information, INFORMATIONS)
        require_choice("pool", self.pool, POOLS)
        require_choice("norm", self.norm, NORMS)
        if not 0 < self.power < math.inf:
            raise UsageError(f"the power must be above 0, not {self.power}")
        if self.vlad and (self.parts, self.information) != (("means",), "identity"):
            raise UsageError("the vlad preset has no parts or information to choose")
        if self.temperature is not None and not 0 < self.temperature < math.inf:
            raise UsageError(f"the temperature must be above 0, not {self.temperature}")
        if self.temperature not in (None, 1) and (self.vlad or self.estimated):
            raise UsageError("--temperature does not go with vlad, or the exact or empirical information")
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

    def recorded(self) -> dict[str, Any]:
        """As a file holds them. A recipe adds what it made of `soften`."""
        return {
            **{name: value for name, value in asdict(self).items() if name != "soften"},
            "parts": ",".join(self.parts),
            "pyramid": ",".join(f"{down}x{across}" for down, across in self.pyramid),
            "temperature": float(self.temperature or 1),
        }

    @classmethod
    def from_recorded(cls, recorded: dict[str, Any]) -> VectorOptions:
        """The options that give the stored recipe again, under the model that made it."""
        recorded = with_defaults(recorded)
        given = {field.name: recorded.get(field.name) for field in fields(cls)}
        return replace(vector_options(**given), soften=bool(recorded["softening"]))


def with_defaults(recorded: dict[str, Any]) -> dict[str, Any]:
    """A stored recipe, with the default of each option that did not exist when it was written."""
    defaults = {**VectorOptions().recorded(), "reference": "", "softening": ""}
    return defaults | recorded if "parts" in recorded else recorded


# The options that a user can give. The others come only with a preset.
TYPED_OPTIONS = tuple(
    f.name for f in fields(VectorOptions) if f.name not in ("negate_variances", "vlad", "soften")
)
DEFAULT_PRESET = "auto"
PRESETS = {
    "auto": VectorOptions(soften=True),
    "improved": VectorOptions(),
    "plain": VectorOptions(power=1.0, norm="none"),
    "score": VectorOptions(information="identity", pool="sum", power=1.0, norm="none"),
    "vlfeat": VectorOptions(parts=("means", "variances")),
    "skimage": VectorOptions(negate_variances=True),
    "vlad": VectorOptions(("means",), "identity", pool="sum", power=1.0, norm="intra", vlad=True),
}


def vector_options(preset: str | None = None, **given: Any) -> VectorOptions:
    """A preset with the options that are not None on top. `parts` and `pyramid` come as they are typed."""
    require_choice("preset", preset or DEFAULT_PRESET, tuple(PRESETS))
    given = {name: value for name, value in given.items() if value is not None}
    if "information" in given:  # it belongs to the model's true score
        given["soften"] = False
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
    return replace(PRESETS[preset or DEFAULT_PRESET], **given)


@dataclass(frozen=True)
class ClassifierOptions:
    c: float | None = None  # None chooses it by cross-validation
    balance: bool = False
    seed: int = 0


@dataclass(frozen=True)
class SplitOptions:
    """How evaluate divides the items. None leaves a choice to it."""

    folds: int | None = None
    shots: int | None = None
    repeats: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.folds and self.shots:
            raise UsageError("--folds and --shots are two ways to split", "Leave one out.")
