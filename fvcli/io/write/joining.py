"""Joining files that hold a matrix, one under the other."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import numpy as np

from fvcli.errors import FvError
from fvcli.io.arrays import Container, Stored
from fvcli.io.containers import open_container, read
from fvcli.io.shards import read_from, unmarked
from fvcli.io.source import DAMAGED, Source, reading
from fvcli.io.stages import Stages
from fvcli.io.write.matrices import Admit, Sheet, check_fits, check_records_skipped, export
from fvcli.io.write.publish import Output
from fvcli.io.write.records import Datasets
from fvcli.progress import progress

PIECE_VALUES = 1 << 20
# The datasets beside a matrix, in the order in which an unsharded run writes them. Each shard has its own
# part of most of them, but every shard has all the columns.
BY_ROW = ("names", "counts", "labels", "groups", "row_names", "row_labels", "row_groups")
BY_COLUMN = ("column_names", "column_labels", "column_groups")
SKIPPED = ("skipped_names", "skipped_reasons")


def join_matrices(shards: list[Source], key: str, output: Output, admit: Admit) -> None:
    sheet = joined_sheet(shards, key)
    if sheet.datasets.get("skipped_names"):
        check_records_skipped(output.format)
    check_fits(output, sheet, admit)
    export(output, sheet, joined_pieces(shards, key, sheet))


def joined_sheet(shards: list[Source], key: str) -> Sheet:
    """All but the values of the matrix `key` of the `shards` together."""
    first = read_from(shards[0], lambda container: _matrix(container, key))
    attrs = unmarked(open_container(shards[0]).attributes)
    datasets = _joined(shards, BY_ROW) | _joined(shards[:1], BY_COLUMN) | _joined(shards, SKIPPED)
    return Sheet(attrs, first.shape[1], first.dtype, datasets, read_from(shards[0], Stages.of))


def joined_pieces(shards: list[Source], key: str, sheet: Sheet) -> Iterator[np.ndarray]:
    step = max(PIECE_VALUES // sheet.width, 1)
    with progress("merge", len(sheet.names)) as advance:
        for source in shards:
            with reading(source.name):
                matrix = _matrix(open_container(source), key)
                count = matrix.shape[0]
                for start in range(0, count, step):
                    piece = read(matrix, (slice(start, min(start + step, count)), slice(0, sheet.width)))
                    advance(len(piece))
                    yield piece


def _joined(shards: list[Source], keys: tuple[str, ...]) -> Datasets:
    """Those of the datasets `keys` that the shards have, each end to end."""

    def load(container: Container) -> Datasets:
        found = {
            key: read(array) if (array := container.array(key)) else container.texts(key) for key in keys
        }
        return {key: values for key, values in found.items() if values is not None}

    loaded = [read_from(source, load) for source in shards]
    joined: Datasets = {}
    for key in keys:
        if parts := [datasets[key] for datasets in loaded if key in datasets]:
            joined[key] = list(chain(*parts)) if isinstance(parts[0], list) else np.concatenate(parts)
    return joined


def _matrix(container: Container, key: str) -> Stored:
    matrix = container.array(key)
    names = container.texts("names" if key == "vectors" else "row_names")
    if not matrix or names is None or len(matrix.shape) != 2 or matrix.shape[0] != len(names):
        raise FvError(f"its `{key}` does not fit its names", DAMAGED)
    return matrix
