"""The command-line option of a field that `cli_option` declared."""

from __future__ import annotations

from dataclasses import Field
from typing import Any

import click

from fvcli.cli.command import Real, choice, flag, option
from fvcli.options import type_name


def declared_option(declared: Field, **overrides: Any) -> click.Option:
    """It has no default of its own, so that the field's stands, or a preset's, or a stored one."""
    about = declared.metadata
    word = declared.name.replace("_", "-")
    if declared.type == "bool":
        return flag(f"--{word}", about["help"])
    if declared.type == "bool | None":
        return option(f"--{word}/--no-{word}", about["help"], default=None)
    settings = {"help": about["help"], "metavar": about["metavar"], "type": _parser(declared)}
    return option(f"{about['short']} --{word}", **settings | overrides)


def _parser(declared: Field) -> click.ParamType:
    about = declared.metadata
    if about["choices"]:
        return choice(*about["choices"])
    if type_name(declared) == "int":
        return click.IntRange(0 if about["allows_zero"] else 1, about["maximum"])
    if type_name(declared) == "float":
        return Real(0, about["maximum"], min_open=not about["allows_zero"])
    return click.STRING
