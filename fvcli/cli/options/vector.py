"""The model and the recipe of a vector."""

from __future__ import annotations

import click

from fvcli.cli.command import FILE, POSITIVE, Given, Group, choice, flag, option
from fvcli.encode import options as choices
from fvcli.options import type_name


def _declared(name: str) -> click.Option:
    """The option for a field of VectorOptions. It has no default, so that the preset's stands."""
    declared = choices.CLI_OPTIONS[name]
    names = f"--{name.replace('_', '-')}"
    about = declared.metadata
    if type_name(declared) == "bool":
        return flag(names, about["help"])
    if about["choices"]:
        return option(names, about["help"], type=choice(*about["choices"]))
    parsed = {"float": POSITIVE, "int": int}.get(type_name(declared), str)
    return option(names, about["help"], metavar=about["metavar"], type=parsed)


PRESET = option(
    "--preset", "Sets the options below; each overrides it.  [default: auto]", type=choice(*choices.PRESETS)
)
REFERENCE = option(
    "--reference", "Descriptors for the empirical information.", metavar="INPUT", multiple=True, type=FILE
)
VECTOR = Group("Vector", [PRESET, *map(_declared, choices.CLI_OPTIONS), REFERENCE], "vector")


def model_option(help: str, required: bool = True) -> click.Option:
    return option("-m --model", help, metavar="MODEL", type=FILE, required=required)


def recipe_options(vector: Given) -> choices.VectorOptions:
    # A flag that is left out reads as False, and must not override the preset.
    given = {name: value for name, value in vector.items() if name != "reference" and value is not False}
    return choices.vector_options(**given)
