"""Joining files that hold a matrix, one under the other."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fvcli.containers.arrays import Container, Stored
from fvcli.containers.formats import open_container, read
from fvcli.containers.source import DAMAGED, Source, reading
from fvcli.errors import FvError
from fvcli.kinds.shards import read_from, unmarked
from fvcli.output.matrices import Sheet, check_fits, export
from fvcli.output.publish import Output
from fvcli.output.records import Datasets
from fvcli.progress import progress

BLOCK_VALUES = 1 << 20
# The datasets beside a matrix, in the order in which an unsharded run writes them.
BY_ROW = (
    "names",
    "counts",
    "labels",
    "groups",
    "skipped_names",
    "skipped_reasons",
    "row_names",
    "row_labels",
)
BY_COLUMN = ("column_names", "column_labels")


def joined_sheet(shards: list[Source], key: str) -> Sheet:
    """All but the values of the matrix `key` of the `shards` together."""
    matrix = read_from(shards[0], lambda container: _matrix(container, key))
    attrs = unmarked(open_container(shards[0]).attributes)
    return Sheet(attrs, matrix.shape[1], matrix.dtype, _datasets(shards))


def join_matrices(shards: list[Source], key: str, output: Output, memory: int) -> None:
    sheet = joined_sheet(shards, key)
    check_fits(output, sheet, memory)
    export(output, sheet, joined_blocks(shards, key, sheet))


def _datasets(shards: list[Source]) -> Datasets:
    def load(container: Container, keys: tuple[str, ...]) -> Datasets:
        found = {
            key: read(counts) if (counts := container.array(key)) else container.texts(key) for key in keys
        }
        return {key: values for key, values in found.items() if values is not None}

    parts = [read_from(source, lambda container: load(container, BY_ROW)) for source in shards]
    joined: Datasets = {}
    for key in BY_ROW:
        if columns := [part[key] for part in parts if key in part]:
            joined[key] = (
                np.concatenate(columns) if key == "counts" else [text for texts in columns for text in texts]
            )
    return joined | read_from(shards[0], lambda container: load(container, BY_COLUMN))


def _matrix(container: Container, key: str) -> Stored:
    matrix, names = container.array(key), container.texts("names" if key == "vectors" else "row_names")
    if not matrix or names is None or len(matrix.shape) != 2 or matrix.shape[0] != len(names):
        raise FvError(f"its `{key}` does not fit its names", DAMAGED)
    return matrix


def joined_blocks(shards: list[Source], key: str, sheet: Sheet) -> Iterator[np.ndarray]:
    step = max(BLOCK_VALUES // sheet.width, 1)
    with progress("merge", len(sheet.names)) as advance:
        for source in shards:
            with reading(source.name):
                matrix = _matrix(open_container(source), key)
                for start in range(0, matrix.shape[0], step):
                    block = read(
                        matrix, (slice(start, min(start + step, matrix.shape[0])), slice(0, sheet.width))
                    )
                    advance(len(block))
                    yield block
