"""Which items to read, and how."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from fvcli.cli.command import FILE, Given, Group, choice, option
from fvcli.errors import UsageError

if TYPE_CHECKING:
    from fvcli.inputs.opening import InputOptions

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
        option("--names", "Name items by file stem, or by whole path.", type=choice("stem", "path")),
        option("--labels", "A name,label table, or one label a line.", metavar="FILE", type=FILE),
        option("--weights", "Row weights: a dataset, a table's column or a file.", metavar="NAME|FILE"),
        option("--columns", "A table's columns, by name or from 0.", metavar="A,B"),
        option("--label-column", "The table's column of labels.", metavar="C"),
        option("--on-error", "Stop at a bad item, or record it and go on.", type=choice("stop", "skip")),
    ],
    "reading",
)

# What can be said of vectors too, which have names and labels but no rows.
NAMING = ("select", "labels")


def input_options(reading: Given) -> InputOptions:
    from fvcli.inputs.opening import InputOptions

    return InputOptions(**reading)


def require_whole_run(reading: Given, writing: Given) -> None:
    if reading.get("on_error") == "skip" and "shard" in writing:
        cause = "with --on-error skip, every shard would have to check the whole input"
        raise UsageError(cause, "Leave the bad items out with --select or @LIST.")
