"""Which items to read, and how."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import click

from fvcli.cli.command import FILE, Given, Group, choice, flag, option
from fvcli.errors import UsageError

if TYPE_CHECKING:
    from fvcli.io.read.opening import InputOptions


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


INPUT = Group(
    "Input",
    [
        option("--layout", "The arrays' axes, such as DN, BDN, BDHW or BD.", metavar="AXES"),
        option(
            "--drop-rows",
            "Drop each item's first rows, such as class tokens.",
            metavar="N",
            type=click.IntRange(0),
        ),
        option(
            "--select",
            "Take only items whose names match, or are listed.",
            metavar="GLOB|@LIST",
            multiple=True,
        ),
        option("--grid", "The grid that each item's rows fill, such as 14x14.", metavar="HxW", type=_grid),
        option(
            "--names",
            "Name items by file stem, by whole path, or from a list.",
            metavar="stem|path|@LIST",
            type=_names,
        ),
        option("--labels", "A name,label table, or one label a line.", metavar="FILE", type=FILE),
        flag("--folder-labels", "Label each item by the folder that it lies in."),
        option("--label-column", "The labels' column, in --labels or else in the input.", metavar="C"),
        option("--name-column", "The label table's column of names, if in doubt.", metavar="C"),
        option("--groups", "The column of groups.  [default: patient_id or case_id]", metavar="COLUMN"),
        flag("--exact-labels", "Take labels that differ only in case as two classes."),
        option("--weights", "Row weights: a dataset, a table's column or a file.", metavar="NAME|FILE"),
        option("--columns", "The columns to read, by name or from 0.", metavar="A,B,4-9"),
        option(
            "--header", "The line of a table's header, or 0 for none.", metavar="LINE", type=click.IntRange(0)
        ),
        option("--on-error", "Stop at a bad item, or record it and go on.", type=choice("stop", "skip")),
    ],
    "reading",
)

# What only a command that uses labels takes. Any command may need --label-column, to set that column aside.
LABELLING = ("labels", "folder_labels", "name_column", "groups", "exact_labels")
# What can be said of vectors too, which have names and labels but no rows.
NAMING = ("select", "label_column", *LABELLING)


def input_options(reading: Given) -> InputOptions:
    from fvcli.io.read.opening import InputOptions

    return InputOptions(**reading)


def require_whole_run(reading: Given, writing: Given) -> None:
    if reading.get("on_error") == "skip" and "shard" in writing:
        cause = "with --on-error skip, every shard would have to check the whole input"
        raise UsageError(cause, "Leave the bad items out with --select or @LIST.")
