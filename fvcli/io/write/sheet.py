"""A Sheet: all about a matrix that is to be written, but its values."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fvcli.errors import FvError
from fvcli.io.item_table import COLUMNS, ItemTable
from fvcli.io.source import DAMAGED
from fvcli.io.stages import Stages
from fvcli.io.write.records import Datasets, to_json
from fvcli.io.write.result import Layout, Result

# The columns that users give their items, unlike those that fvcli works out.
GIVEN_COLUMNS = [key for key, column in COLUMNS.items() if not column.dtype and key != "folders"]
Pieces = Iterable[np.ndarray]  # the values, a few whole rows at a time


@dataclass(frozen=True)
class Sheet:
    """A Result with one matrix, which has a row for each item. That goes in many formats besides HDF5."""

    attributes: dict[str, Any]
    width: int
    dtype: np.dtype
    datasets: Datasets
    stages: Stages = field(default_factory=Stages)  # their arrays; `attributes` describes them

    @classmethod
    def of(cls, result: Result, key: str) -> Sheet:
        shape, dtype = result.streamed[key]
        if len(shape) != 2:
            raise FvError(f"the shards' `{key}` is not a matrix", DAMAGED)
        return cls(result.attributes, shape[1], dtype, result.datasets, result.stages)

    @property
    def result(self) -> Result:
        return Result(
            self.attributes, self.datasets, {self.kind: Layout(self.shape, self.dtype)}, self.stages
        )

    @property
    def kind(self) -> str:
        return self.attributes["fvcli_kind"]

    @property
    def attributes_json(self) -> str:
        return to_json(dict(sorted(self.attributes.items())))

    @property
    def table(self) -> ItemTable:
        """Of its rows. Where the columns are items too, the datasets say which side they describe."""
        prefix = "row_" if "row_names" in self.datasets else ""
        return ItemTable(
            {key: self.datasets[prefix + key] for key in COLUMNS if prefix + key in self.datasets}
        )

    @property
    def names(self) -> list[str]:
        return self.table.names

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.names), self.width

    @property
    def nbytes(self) -> int:
        return len(self.names) * self.width * self.dtype.itemsize
