"""The choices that shape a vector, with their defaults. Nothing here imports NumPy, so --help can."""

from __future__ import annotations

import math
import re
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from fvcli.errors import UsageError
from fvcli.options import cli_option, require_choice, type_name

PARTS = ("weights", "means", "variances")
INFORMATIONS = ("closed-form", "identity", "exact", "empirical")
POOLS = ("mean", "sum")
NORMS = ("l2", "intra", "none")
MAX_PYRAMID_CELLS = 256


@dataclass(frozen=True)
class VectorOptions:
    """Declare a new option here, apply it in `Recipe.finish_cell`, and name it in `FisherVectorEncoder`.

    Stored recipes get its default, which must therefore give the vectors that there were without it.
    """

    parts: tuple[str, ...] = cli_option(PARTS, "Any of weights,means,variances.", metavar="LIST")
    information: str = cli_option("closed-form", "The Fisher information to divide by.", INFORMATIONS)
    diagonal: bool = cli_option(False, "Use only the diagonal of the exact or empirical one.")
    # None is 1, or what the softening says.
    temperature: float | None = cli_option(None, "Posteriors follow w p(x)^(1/T).", metavar="T")
    pool: str = cli_option("mean", "Average or add over an item's rows.", POOLS)
    power: float = cli_option(0.5, "Signed power; 0.5 is the square root, 1 is none.", metavar="P")
    norm: str = cli_option("l2", "intra: each component, then the whole.", NORMS)
    # The rows and columns of each level.
    pyramid: tuple[tuple[int, int], ...] = cli_option(
        ((1, 1),), "Spatial cells as ROWSxCOLUMNS, such as 1x1,3x1.", metavar="LEVELS"
    )
    # These come only with a preset.
    negate_variances: bool = False
    vlad: bool = False
    mean: bool = False  # the rows' plain mean, for which the model is not used
    soften: bool = False  # as the model records

    def __post_init__(self) -> None:
        for name, declared in CLI_OPTIONS.items():
            value = getattr(self, name)
            if declared.metadata["choices"]:
                require_choice(name, value, declared.metadata["choices"])
            if type_name(declared) == "float" and value is not None and not 0 < value < math.inf:
                raise UsageError(f"the {name} must be above 0, not {value}")
        if self.sums_offsets and (self.parts, self.information) != (("means",), "identity"):
            preset = "vlad" if self.vlad else "mean"
            raise UsageError(f"the {preset} preset has no parts or information to choose")
        if self.temperature not in (None, 1) and (self.sums_offsets or self.estimated):
            cause = "--temperature does not go with vlad, mean, or the exact or empirical information"
            raise UsageError(cause)
        if self.diagonal and not self.estimated:
            raise UsageError("--diagonal goes with --information exact or empirical")
        if self.cells > MAX_PYRAMID_CELLS:
            raise UsageError(f"the pyramid has {self.cells} cells, and the limit is {MAX_PYRAMID_CELLS}")

    @property
    def estimated(self) -> bool:
        return self.information in ("exact", "empirical")

    @property
    def sums_offsets(self) -> bool:
        """Whether it adds up each row's offset from its nearest centre. The mean has one centre, at zero."""
        return self.vlad or self.mean

    @property
    def cells(self) -> int:
        return sum(rows * columns for rows, columns in self.pyramid)

    def overridden(self, **given: Any) -> VectorOptions:
        """With the options that are not None on top. `parts` and `pyramid` come as they are typed."""
        given = {name: value for name, value in given.items() if value is not None}
        if "information" in given:  # it belongs to the model's true score
            given["soften"] = False
        if "parts" in given:
            given["parts"] = _parts(given["parts"])
        if "pyramid" in given:
            given["pyramid"] = _pyramid(given["pyramid"])
        return replace(self, **given)

    def typed(self) -> dict[str, Any]:
        """The fewest arguments from which `vector_options` makes these."""

        def changes(preset: str) -> dict[str, Any]:
            own = self.recorded()
            return {
                name: own[name]
                for name in CLI_OPTIONS
                if getattr(self, name) != getattr(PRESETS[preset], name)
            }

        # Some fields come only with a preset, so it must have those already.
        hidden = [declared.name for declared in fields(self) if declared.name not in CLI_OPTIONS]
        fitting = [
            name
            for name, base in PRESETS.items()
            if all(getattr(base, key) == getattr(self, key) for key in hidden)
        ]
        preset = min(fitting, key=lambda name: len(changes(name)))
        return {"preset": preset, **changes(preset)}

    def recorded(self) -> dict[str, Any]:
        """As a file holds them. A recipe adds what it made of `soften`."""
        # `mean` stands only where it is set, so the other recipes keep the records that they always had.
        unrecorded = ("soften",) if self.mean else ("soften", "mean")
        return {
            **{name: value for name, value in asdict(self).items() if name not in unrecorded},
            "parts": ",".join(self.parts),
            "pyramid": ",".join(f"{down}x{across}" for down, across in self.pyramid),
            "temperature": float(self.temperature or 1),
        }

    @classmethod
    def from_recorded(cls, recorded: dict[str, Any]) -> VectorOptions:
        """The options that give the stored recipe again, under the model that made it."""
        recorded = with_defaults(recorded)
        given = {declared.name: recorded.get(declared.name) for declared in fields(cls)}
        return replace(vector_options(**given), soften=bool(recorded["softening"]))


def with_defaults(recorded: dict[str, Any]) -> dict[str, Any]:
    """A stored recipe, with the default of each option that did not exist when it was written."""
    defaults = {**VectorOptions().recorded(), "reference": "", "softening": ""}
    return defaults | recorded if "parts" in recorded else recorded


CLI_OPTIONS = {declared.name: declared for declared in fields(VectorOptions) if declared.metadata}
DEFAULT_PRESET = "auto"
PRESETS = {
    "auto": VectorOptions(soften=True),
    "improved": VectorOptions(),
    "plain": VectorOptions(power=1.0, norm="none"),
    "score": VectorOptions(information="identity", pool="sum", power=1.0, norm="none"),
    "vlfeat": VectorOptions(parts=("means", "variances")),
    "skimage": VectorOptions(negate_variances=True),
    "vlad": VectorOptions(("means",), "identity", pool="sum", power=1.0, norm="intra", vlad=True),
    "mean": VectorOptions(("means",), "identity", power=1.0, norm="none", mean=True),
}


def vector_options(preset: str | None = None, **given: Any) -> VectorOptions:
    """A preset, with options as they are typed on top."""
    require_choice("preset", preset or DEFAULT_PRESET, tuple(PRESETS))
    return PRESETS[preset or DEFAULT_PRESET].overridden(**given)


def _parts(text: str) -> tuple[str, ...]:
    """In the vector's own order, however they were typed."""
    asked = text.lower().replace(",", " ").split()
    for part in asked or [""]:
        require_choice("a part", part, PARTS)
    return tuple(part for part in PARTS if part in asked)


def _pyramid(text: str) -> tuple[tuple[int, int], ...]:
    levels = []
    for level in text.split(","):
        match = re.fullmatch(r"\s*([1-9]\d*)[xX]([1-9]\d*)\s*", level)
        if not match:
            raise UsageError(f"the pyramid {text!r} is not a list of ROWSxCOLUMNS, such as 1x1,3x1")
        levels.append((int(match[1]), int(match[2])))
    return tuple(levels)
