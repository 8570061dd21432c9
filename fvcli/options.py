"""Declaring an option once, as a field of a dataclass. Nothing here imports NumPy, so --help can."""

from __future__ import annotations

import math
from dataclasses import Field, field, fields
from typing import Any

from fvcli.errors import UsageError

BACKENDS = ("auto", "native", "numpy", "cuda")
PRECISIONS = ("auto", "double")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}, which is not one of {', '.join(choices)}")


def cli_option(
    default: Any,
    help: str,
    choices: tuple[str, ...] = (),
    metavar: str | None = None,
    *,
    short: str = "",
    allows_zero: bool = False,
    maximum: float | None = None,
    parameter: str = "",
) -> Any:
    """A field that is also an option of the commands.

    Its annotation gives the option's type: `int` a whole number above 0, `float` any number above 0,
    `bool` a flag, `bool | None` a flag that has a --no- form, and anything else text. Each may allow None.
    `short` is a second name such as -k. `parameter` is scikit-learn's name for it, where that differs.
    """
    about = {"help": help, "choices": choices, "metavar": metavar, "short": short, "parameter": parameter}
    return field(default=default, metadata=about | {"allows_zero": allows_zero, "maximum": maximum})


def cli_options(options: Any) -> dict[str, Field]:
    """The fields of a dataclass that `cli_option` declared, by name."""
    return {declared.name: declared for declared in fields(options) if declared.metadata}


def type_name(declared: Field) -> str:
    return str(declared.type).removesuffix(" | None")


def require_valid(options: Any) -> None:
    """Check a dataclass against its declarations, for values that no command line has checked."""
    for name, declared in cli_options(options).items():
        value, about = getattr(options, name), declared.metadata
        if value is None:
            continue
        if about["choices"]:
            require_choice(name, value, about["choices"])
        elif type_name(declared) in ("int", "float"):
            if not (0 < value < math.inf or (value == 0 and about["allows_zero"])):
                bound = "0 or more" if about["allows_zero"] else "above 0"
                raise UsageError(f"{name} must be {bound}, not {value}")
            if about["maximum"] is not None and value > about["maximum"]:
                raise UsageError(f"{name} must be at most {about['maximum']}, not {value}")
