"""The descriptors file that extract writes: every item's rows, one item after another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fvcli.errors import FvError
from fvcli.io.arrays import Container
from fvcli.io.containers import recorded
from fvcli.io.kinds import FORMAT_VERSION
from fvcli.io.source import Source
from fvcli.io.write.joining import join, read_result
from fvcli.io.write.matrices import Admit
from fvcli.io.write.publish import Output
from fvcli.io.write.records import to_json
from fvcli.io.write.result import Layout, Result, write_result

MATRICES = ("descriptors", "keypoints", "image_size")
Piece = dict[str, np.ndarray]  # the next rows of some of them


@dataclass(frozen=True)
class Contents:
    """All about the file but the values of its matrices."""

    attributes: dict[str, Any]
    dims: int
    dtype: np.dtype
    counts: list[int]  # each item's rows
    texts: dict[str, list[str]]  # names and the other columns of the items, and the record of those skipped

    @property
    def matrices(self) -> dict[str, tuple[tuple[int, int], np.dtype]]:
        """The shape and type of each."""
        rows = sum(self.counts)
        return {
            "descriptors": ((rows, self.dims), self.dtype),
            "keypoints": ((rows, 2), np.dtype(np.float32)),
            "image_size": ((len(self.counts), 2), np.dtype(np.int32)),
        }

    @property
    def result(self) -> Result:
        datasets = {**self.texts, "offsets": np.cumsum([0, *self.counts], dtype=np.int64)}
        return Result(self.attributes, datasets, {key: Layout(*form) for key, form in self.matrices.items()})


def attributes(origin: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    head = {"fvcli_kind": "descriptors", "format_version": FORMAT_VERSION, "model_fingerprint": ""}
    return {**head, "origin": to_json(origin), "options": to_json(options)}


def describe(container: Container) -> dict[str, Any]:
    result = read_result(container, MATRICES)
    rows, *_, dims = result.streamed["descriptors"].shape
    items = len(result.datasets["names"])
    return {"origin": recorded(container, "origin"), "dimensions": dims, "items": items, "rows": rows}


def merge(shards: list[Source], output: Output, admit: Admit) -> None:
    result, pieces = join(shards, MATRICES)
    if not result.datasets["names"]:
        raise FvError("every image was skipped", "Nothing was written.")
    write_result(output, result, pieces)
