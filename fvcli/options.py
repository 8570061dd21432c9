"""Declaring an option once, as a field of a dataclass. Nothing here imports NumPy, so --help can."""

from __future__ import annotations

from dataclasses import Field, field
from typing import Any

from fvcli.errors import UsageError

BACKENDS = ("auto", "native", "numpy", "cuda")
PRECISIONS = ("auto", "double")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}, which is not one of {', '.join(choices)}")


def cli_option(default: Any, help: str, choices: tuple[str, ...] = (), metavar: str | None = None) -> Any:
    """A field that is also an option of the commands.

    Its annotation gives the option's type: `bool` a flag, `int` a whole number, `float` a number above 0,
    and anything else text. Each may allow None.
    """
    return field(default=default, metadata={"help": help, "choices": choices, "metavar": metavar})


def type_name(declared: Field) -> str:
    return str(declared.type).removesuffix(" | None")
