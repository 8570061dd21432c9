"""Vectors as hloc keeps them: an HDF5 group for each item, which holds `global_descriptor`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import h5py
import numpy as np

from fvcli.errors import FvError
from fvcli.io.arrays import Stored
from fvcli.io.item_table import COLUMNS, Column, ItemTable
from fvcli.io.source import Source
from fvcli.io.write.hloc import HLOC_DATASET

ENDING = f"/{HLOC_DATASET}"


class Hloc(NamedTuple):
    arrays: list[Stored]  # each (F,)
    table: ItemTable
    in_written_order: bool  # or else in the order of their names

    @property
    def matrix(self) -> Stored:
        """The shape and the type that the arrays would have as one. It cannot be read."""
        first = self.arrays[0]
        return replace(first, shape=(len(self.arrays), first.size), offset=None)


def find_hloc(source: Source, arrays: list[Stored]) -> Hloc | None:
    """The vectors among a file's `arrays`, if it has that layout."""
    found = {stored.key.removesuffix(ENDING): stored for stored in arrays if stored.key.endswith(ENDING)}
    if not found:
        return None
    first = next(iter(found.values()))
    for stored in arrays:
        if stored.problem:
            raise stored.problem
        if stored.key.rpartition("/")[0] not in found:
            raise FvError(f"`{stored.key}` belongs to no item with a `{HLOC_DATASET}`", "Extract it again.")
    for stored in found.values():
        if stored.shape != (first.size,) or stored.dtype != first.dtype:
            cause = f"`{stored.key}` is not a vector of {first.size} values in {first.dtype}"
            raise FvError(cause, "Make all the items' vectors in one way.")
    with source.open() as stream, h5py.File(stream, "r") as file:
        notes = {name: dict(file[name].attrs) for name in found}
    in_written_order = _all_have(notes.values(), "index")
    names = sorted(found, key=lambda name: notes[name]["index"]) if in_written_order else list(found)
    in_order = [notes[name] for name in names]
    columns = {
        key: _column(in_order, column)
        for key, column in COLUMNS.items()
        if key != "names" and _all_have(in_order, column.singular)
    }
    return Hloc([found[name] for name in names], ItemTable.of(names, **columns), in_written_order)


def _column(notes: list[dict[str, Any]], column: Column) -> list[str] | np.ndarray:
    values = [note[column.singular] for note in notes]
    return np.array(values, column.dtype) if column.dtype else list(map(str, values))


def _all_have(notes: Iterable[dict[str, Any]], key: str) -> bool:
    return all(key in note for note in notes)
