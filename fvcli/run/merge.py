"""merge: the result that one run would have given, from its shards."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from fvcli.core.options import FitOptions, MleOptions
from fvcli.errors import FvError
from fvcli.io.arrays import Container, Stored
from fvcli.io.containers import open_container, read
from fvcli.io.export import Sheet, check_fits, export
from fvcli.io.models import read_model, save_model
from fvcli.io.neighbours import write_neighbours
from fvcli.io.publish import Output
from fvcli.io.records import Datasets
from fvcli.io.results import recorded
from fvcli.io.shards import read_step, read_tallies, unmarked
from fvcli.io.source import DAMAGED, Source, reading
from fvcli.progress import progress
from fvcli.run.iteration import advance, announce, conclude
from fvcli.run.mle import combine, write_estimate

log = logging.getLogger("fvcli")
Result = TypeVar("Result")
BLOCK_VALUES = 1 << 20
# What shards of moments become.
RESULTS = {"moments": "mixture", "tallies": "estimate"}
# The datasets beside a matrix, in the order in which an unsharded run writes them.
BY_ROW = ("names", "counts", "labels", "skipped_names", "skipped_reasons", "row_names", "row_labels")
BY_COLUMN = ("column_names", "column_labels")


def result_kind(shards: list[Source]) -> str:
    kind = open_container(shards[0]).attributes["fvcli_kind"]
    return RESULTS.get(kind, kind)


def merge(shards: list[Source], output: Output, memory: int) -> None:
    """`shards` is a complete set, in order."""
    kind, first = result_kind(shards), open_container(shards[0])
    if kind == "mixture":
        _merge_step(shards, output)
    elif kind == "estimate":
        parts = (_with(source, read_tallies) for source in shards)
        write_estimate(combine(parts), MleOptions(**recorded(first, "options")), output)
    else:
        key = "scores" if kind == "neighbours" else kind
        matrix = _with(shards[0], lambda container: _matrix(container, key))
        sheet = Sheet(unmarked(first.attributes), matrix.shape[1], matrix.dtype, _datasets(shards))
        check_fits(output, sheet, memory)
        if kind == "neighbours":
            bands = zip(_blocks(shards, "scores", sheet), _blocks(shards, "indices", sheet), strict=True)
            write_neighbours(output, sheet, bands)
        else:
            export(output, sheet, _blocks(shards, key, sheet))
    log.info("merged %d shards", len(shards))


def _with(source: Source, reader: Callable[[Container], Result]) -> Result:
    with reading(source.name):
        return reader(open_container(source))


def _merge_step(shards: list[Source], output: Output) -> None:
    init = _with(shards[0], read_model)
    moments, survey = None, None
    for sums in filter(
        None, (_with(source, lambda container: read_step(container, init)) for source in shards)
    ):
        moments, survey = (moments + sums[0], survey + sums[1]) if moments and survey else sums
    assert moments and survey
    survey.check()
    model = conclude(advance(init, moments, survey, FitOptions(**init.options), init), moments, survey, False)
    save_model(output, model)
    announce(model)


def _datasets(shards: list[Source]) -> Datasets:
    def load(container: Container, keys: tuple[str, ...]) -> Datasets:
        found = {
            key: read(counts) if (counts := container.array(key)) else container.texts(key) for key in keys
        }
        return {key: values for key, values in found.items() if values is not None}

    parts = [_with(source, lambda container: load(container, BY_ROW)) for source in shards]
    joined: Datasets = {}
    for key in BY_ROW:
        if columns := [part[key] for part in parts if key in part]:
            joined[key] = (
                np.concatenate(columns) if key == "counts" else [text for texts in columns for text in texts]
            )
    return joined | _with(shards[0], lambda container: load(container, BY_COLUMN))


def _matrix(container: Container, key: str) -> Stored:
    matrix, names = container.array(key), container.texts("names" if key == "vectors" else "row_names")
    if not matrix or names is None or len(matrix.shape) != 2 or matrix.shape[0] != len(names):
        raise FvError(f"its `{key}` does not fit its names", DAMAGED)
    return matrix


def _blocks(shards: list[Source], key: str, sheet: Sheet) -> Iterator[np.ndarray]:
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
