"""What is known of each item: its name, its label, its group and so on, as the columns of one table."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fvcli.errors import FvError
from fvcli.io import text
from fvcli.io.arrays import Container
from fvcli.io.containers import read, read_texts
from fvcli.io.source import DAMAGED

Places = Sequence[int] | np.ndarray


class Column(NamedTuple):
    singular: str  # its heading in a text table, and its attribute in hloc's layout
    dtype: type | None = None  # of an array; with None it is a list of texts, in which "" is missing


# By dataset. A column that is declared here is read, selected, merged and written with the rest.
COLUMNS = {
    "names": Column("name"),
    "counts": Column("count", np.int64),  # of descriptors
    "labels": Column("label"),  # a class, a number or a time
    "groups": Column("group"),  # such as patients: a group never stands on both sides of a split
    "events": Column("event"),  # "1" where the label is the time of an event, "0" where that is censored
    "folds": Column("fold"),  # of a given cross-validation
    "folders": Column("folder"),  # where a file holds many items, whose names do not show its folder
    "marks": Column("mark", np.int64),  # a sketch of the full vector, by which a short code knows itself
}


@dataclass(frozen=True)
class ItemTable:
    """The columns of COLUMNS that are known, each with an entry for every item. It always has names."""

    columns: dict[str, Any]

    @classmethod
    def of(cls, names: list[str], **others: Any) -> ItemTable:
        return cls({"names": names}).plus(**others)

    @classmethod
    def read(cls, container: Container, names: list[str], prefix: str = "") -> ItemTable:
        """The datasets that a file has for some items. `names` serve where it has none of its own."""
        columns: dict[str, Any] = {}
        for key, column in COLUMNS.items():
            if column.dtype is None:
                columns[key] = read_texts(container, prefix + key)
            elif (stored := container.array(prefix + key)) and stored.size == len(names):
                columns[key] = read(stored).ravel()
        for key, values in columns.items():
            if values is not None and len(values) != len(names):
                raise FvError(f"its {len(values)} {prefix}{key} do not fit its {len(names)} items", DAMAGED)
        return cls({"names": names}).plus(**columns)

    @classmethod
    def join(cls, tables: Sequence[ItemTable]) -> ItemTable:
        """One after another, with the columns that all of them have."""
        if any(table.get("folders") for table in tables):  # where it is empty, the name shows the folder
            tables = [table.plus(folders=table.get("folders") or [""] * len(table)) for table in tables]
        columns: dict[str, Any] = {}
        for key, column in COLUMNS.items():
            parts = [table.columns[key] for table in tables if key in table.columns]
            if len(parts) == len(tables):
                columns[key] = np.concatenate(parts) if column.dtype else list(chain.from_iterable(parts))
        if "groups" in columns:
            columns["groups"] = spelled_alike(columns["groups"])
        return cls(columns)

    def __len__(self) -> int:
        return len(self.names)

    def get(self, key: str) -> Any:
        return self.columns.get(key)

    @property
    def names(self) -> list[str]:
        return self.columns["names"]

    @property
    def labels(self) -> list[str] | None:
        return self.get("labels")

    @property
    def groups(self) -> list[str] | None:
        return self.get("groups")

    @property
    def is_empty(self) -> np.ndarray:
        """(items,): which are known to have no descriptors."""
        counts = self.get("counts")
        return np.zeros(len(self), bool) if counts is None else counts == 0

    def plus(self, **columns: Any) -> ItemTable:
        """With these columns in place of its own. One that is None changes nothing."""
        given = {key: values for key, values in columns.items() if values is not None}
        assert given.keys() <= COLUMNS.keys()
        merged = self.columns | given
        return ItemTable({key: merged[key] for key in COLUMNS if key in merged})

    def without(self, *keys: str) -> ItemTable:
        return ItemTable({key: values for key, values in self.columns.items() if key not in keys})

    def take(self, places: Places) -> ItemTable:
        return ItemTable({key: take(values, places) for key, values in self.columns.items()})

    def labelled(self) -> list[int]:
        """The places of the items to train on or to score: those that miss no label or event."""
        needed = [self.columns[key] for key in ("labels", "events") if key in self.columns]
        return [i for i, cells in enumerate(zip(*needed, strict=True)) if all(cells)] if self.labels else []

    def datasets(self, prefix: str = "") -> dict[str, Any]:
        """As a file holds them. A kernel has two tables, with the prefixes `row_` and `column_`."""
        return {prefix + key: values for key, values in self.columns.items()}


def take(values: Any, places: Places) -> Any:
    """Some entries of a list or an array."""
    if isinstance(places, range):
        return values[places.start : places.stop : places.step]
    return values[places] if isinstance(values, np.ndarray) else [values[i] for i in places]


def group_key(group: str) -> str:
    """A group as it is compared: P7 is p7, and 007 is 7. To take two groups for one leaks nothing."""
    return re.sub(r"(?<![0-9.])0+(?=[0-9])", "", text.label(group).casefold())


def spelled_alike(cells: Iterable[str], key: Callable[[str], str] = group_key) -> list[str]:
    """Each cell as the first one with the same `key` is spelled."""
    cells = list(cells)
    first: dict[str, str] = {}
    spelling = {cell: first.setdefault(key(cell), cell) for cell in dict.fromkeys(cells)}
    return [spelling[cell] for cell in cells]
