"""A Sheet: all about a matrix that is to be written, but its values."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fvcli.io.stages import Stages
from fvcli.io.write.records import Datasets, to_json

Pieces = Iterable[np.ndarray]  # the values, a few whole rows at a time


@dataclass(frozen=True)
class Sheet:
    attributes: dict[str, Any]
    width: int
    dtype: np.dtype
    datasets: Datasets
    stages: Stages = field(default_factory=Stages)  # their arrays; `attributes` describes them

    @property
    def kind(self) -> str:
        return self.attributes["fvcli_kind"]

    @property
    def attributes_json(self) -> str:
        return to_json(dict(sorted(self.attributes.items())))

    @property
    def names(self) -> list[str]:
        return self.datasets[f"{self._row_prefix}names"]

    @property
    def labels(self) -> list[str] | None:
        return self.datasets.get(f"{self._row_prefix}labels")

    @property
    def groups(self) -> list[str] | None:
        return self.datasets.get(f"{self._row_prefix}groups")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.names), self.width

    @property
    def nbytes(self) -> int:
        return len(self.names) * self.width * self.dtype.itemsize

    @property
    def _row_prefix(self) -> str:
        """Where the columns are items too, the datasets say which side they describe."""
        return "row_" if "row_names" in self.datasets else ""
