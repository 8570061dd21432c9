"""The model and the recipe of a vector."""

from __future__ import annotations

import click

from fvcli.cli.command import FILE, Given, Group, choice, option
from fvcli.cli.options.declared import declared_option
from fvcli.encode import options as choices

PRESET = option(
    "--preset",
    "The recipe. Each other vector option overrides it.  [default: auto]",
    type=choice(*choices.PRESETS),
)
REFERENCE = option(
    "--reference", "Descriptors for the empirical information.", metavar="INPUT", multiple=True, type=FILE
)
VECTOR = Group(
    "Vector", [PRESET, *map(declared_option, choices.CLI_OPTIONS.values()), REFERENCE], "vector", brief=True
)


def model_option(help: str, required: bool = True) -> click.Option:
    return option("-m --model", help, metavar="MODEL", type=FILE, required=required)


def typed_options(vector: Given) -> Given:
    """The options of the recipe that the user gave. A flag that is left out reads as False."""
    choices.vector_options(
        parts=vector.get("parts"), pyramid=vector.get("pyramid")
    )  # a slip is refused at once
    return {name: value for name, value in vector.items() if name != "reference" and value is not False}
