"""Which items to read, and how."""

from __future__ import annotations

import re
from dataclasses import Field, fields

import click

from fvcli.cli.command import FILE, Given, Group
from fvcli.cli.options.declared import declared_option
from fvcli.errors import UsageError
from fvcli.io.read.options import InputOptions, LabelOptions


def _grid(text: str) -> tuple[int, int]:
    sides = re.fullmatch(r"([1-9]\d{0,8})x([1-9]\d{0,8})", text.strip().lower())
    if not sides:
        raise click.BadParameter(f"{text!r} is not a height and a width, such as 14x14")
    return int(sides[1]), int(sides[2])


def _names(text: str) -> str:
    if text.lower() in ("stem", "path"):
        return text.lower()
    if not text.startswith("@"):
        raise click.BadParameter(f"{text!r} is not stem, path or @LIST")
    return text


def _key(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise click.BadParameter(f"{text!r} is not a regular expression: {error}") from error
    return text


FROM_ZERO = click.IntRange(0)
PARSERS = {
    "labels": FILE,
    "grid": _grid,
    "names": _names,
    "key": _key,
    "drop_rows": FROM_ZERO,
    "header": FROM_ZERO,
}


def _declared(field: Field) -> click.Option:
    parser = {"type": PARSERS[field.name]} if field.name in PARSERS else {}
    return declared_option(field, multiple=field.default == (), **parser)


_ALL = Group("", list(map(_declared, fields(InputOptions))), "reading")
_OF_ITEMS = [field.name for field in fields(LabelOptions)]
_OF_STUDIES = ("event_column", "censored_column", "fold_column")

LABELS = _ALL.only(*_OF_ITEMS).without(*_OF_STUDIES)._replace(title="Items and labels")
STUDY = _ALL.only(*_OF_STUDIES)._replace(title="Survival and folds")
ROWS = _ALL.without(*_OF_ITEMS)._replace(title="Reading rows", brief=True)


def input_options(reading: Given) -> InputOptions:
    return InputOptions(**reading)


def require_whole_run(reading: Given, writing: Given) -> None:
    if reading.get("on_error") == "skip" and "shard" in writing:
        cause = "with --on-error skip, every shard would have to check the whole input"
        raise UsageError(cause, "Leave the bad items out with --select or @LIST.")
