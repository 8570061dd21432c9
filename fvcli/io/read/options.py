"""Which items to read, with what labels, and how. Nothing here imports NumPy, so --help can."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from fvcli.errors import UsageError
from fvcli.options import cli_option

WEIGHTS_FILE = "a file"
# What overrides a default or a stored option with nothing.
NONE = "none"
ALL_COLUMNS = "all"
SETTLED = ""  # in place of --groups C, once the input itself has been found to hold C


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """What can be said of images, descriptors and vectors alike. A column is a name, or a number from 0."""

    folder_labels: bool = cli_option(False, "Label each item by the folder that it lies in.")
    labels: tuple[str, ...] = cli_option(
        (), "A table of names and labels, or a label a line.", metavar="FILE"
    )
    label_column: str | None = cli_option(
        None, "The labels' column, in --labels or else in the input.", metavar="C"
    )
    select: tuple[str, ...] = cli_option(
        (), "Take only these items: GLOB, @FILE, @FILE::COLUMN or COLUMN=VALUE.", metavar="ITEMS"
    )
    groups: str | None = cli_option(
        None, "The column of groups, which no split parts.  [default: the patients']", metavar="C|none"
    )
    key: str | None = cli_option(None, "The part of an item's name that the table lists.", metavar="REGEX")
    name_column: str | None = cli_option(None, "The label table's column of names, if in doubt.", metavar="C")
    exact_labels: bool = cli_option(False, "Cat and cat are two classes, and NA is one too.")
    event_column: str | None = cli_option(
        None, "Survival: 1 where the label is an event's time.", metavar="C"
    )
    censored_column: str | None = cli_option(None, "Survival: 1 where that time is censored.", metavar="C")
    fold_column: str | None = cli_option(None, "The column of given folds.", metavar="C")

    def __post_init__(self) -> None:
        if self.event_column and self.censored_column:
            raise UsageError("--event-column and --censored-column both give the events", "Leave one out.")

    @property
    def roles(self) -> dict[str, str]:
        """The columns that were named, by what they hold."""
        named = {
            "labels": self.label_column,
            "groups": None if self.groups == NONE else self.groups,
            "events": self.event_column,
            "censored": self.censored_column,
            "folds": self.fold_column,
        }
        return {role: column for role, column in named.items() if column}

    @property
    def filter_columns(self) -> list[str]:
        """The COLUMN of each --select COLUMN=VALUE."""
        return [word.partition("=")[0].strip() for word in self.select if "=" in word and word[0] != "@"]


@dataclass(frozen=True, kw_only=True)
class InputOptions(LabelOptions):
    """And what can be said of rows of descriptors."""

    item_column: str | None = cli_option(
        None, "Rows with one value in this column are one item.", metavar="C"
    )
    columns: str | None = cli_option(None, "The columns to read, by name or from 0.", metavar="A,B,4-9|all")
    layout: str | None = cli_option(None, "The arrays' axes, such as DN, BDN, BDHW or BD.", metavar="AXES")
    drop_rows: int | None = cli_option(
        None, "Drop each item's first rows, such as class tokens.", metavar="N"
    )
    grid: tuple[int, int] | None = cli_option(
        None, "The grid that each item's rows fill, such as 14x14.", metavar="HxW"
    )
    weights: str | None = cli_option(
        None, "Row weights: a dataset, a table's column or a file.", metavar="NAME|FILE|none"
    )
    names: str = cli_option(
        "stem", "Name items by file stem, by whole path, or from a list.", metavar="stem|path|@LIST"
    )
    header: int | None = cli_option(None, "The line of a table's header, or 0 for none.", metavar="LINE")
    on_error: str = cli_option("stop", "Stop at a bad item, or record it and go on.", ("stop", "skip"))

    @property
    def chosen_columns(self) -> str | None:
        return None if self.columns == ALL_COLUMNS else self.columns

    @property
    def column_list(self) -> tuple[str, ...]:
        return tuple(name.strip() for name in self.chosen_columns.split(",")) if self.chosen_columns else ()

    @property
    def chosen_weights(self) -> str | None:
        return None if self.weights == NONE else self.weights

    @property
    def stage(self) -> dict[str, Any]:
        """The options that decide which numbers are rows, as a file records them."""
        weights = self.chosen_weights
        return {
            "drop_rows": self.drop_rows or 0,
            "columns": self.chosen_columns,
            # A file of weights belongs to these items alone, so its name would say nothing of others.
            "weights": WEIGHTS_FILE if weights and names_a_file(weights) else weights,
            "grid": self.grid and list(self.grid),
        }

    def for_other_items(self) -> InputOptions:
        """For another input in the same form, such as a reference: none of what concerns these items."""
        return InputOptions(
            item_column=self.item_column,
            layout=self.layout,
            drop_rows=self.drop_rows,
            grid=self.grid,
            columns=self.columns,
            header=self.header,
            label_column=None if self.labels else self.label_column,
            groups=None if self.labels else self.groups,
            event_column=None if self.labels else self.event_column,
            censored_column=None if self.labels else self.censored_column,
            fold_column=None if self.labels else self.fold_column,
            exact_labels=True,
        )


def split_path(argument: str) -> tuple[str, str]:
    """FILE and PATH from FILE::PATH."""
    path, _, inside = (argument, "", "") if os.path.lexists(argument) else argument.partition("::")
    return path, inside.strip("/")


def names_a_file(name: str) -> bool:
    return (name == "-" or os.path.exists(split_path(name)[0])) and not os.path.isdir(name)
