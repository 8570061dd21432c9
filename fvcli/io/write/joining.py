"""The one merge: shards of any kind are read back as Results, and joined into the Result of a whole run."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

import numpy as np

from fvcli.errors import FvError
from fvcli.io.arrays import Container
from fvcli.io.containers import open_container, read
from fvcli.io.read.skipping import SKIPPED
from fvcli.io.shards import read_from, unmarked
from fvcli.io.source import DAMAGED, Source, reading
from fvcli.io.stages import GROUP, Stages
from fvcli.io.write.records import Datasets
from fvcli.io.write.result import Layout, Piece, Result
from fvcli.progress import progress

PIECE_VALUES = 1 << 20
SHARED = ("column_", "classes")  # every shard has the whole of the datasets whose names start so


def join(shards: list[Source], streamed: Collection[str]) -> tuple[Result, Iterator[Piece]]:
    """`streamed` names the large arrays that the shards may have. The first must be there."""
    parts = [read_from(source, lambda container: read_result(container, streamed)) for source in shards]
    for source, part in zip(shards, parts, strict=True):
        if not _are_alike(part, parts[0]):
            raise FvError(f"{source.name}: its datasets do not fit those of {shards[0].name}", DAMAGED)
    layouts = {
        key: Layout((sum(part.streamed[key].shape[0] for part in parts), *row.shape), row.dtype)
        for key, row in _row_layouts(parts[0]).items()
    }
    fullest = max(parts, key=lambda part: len(part.stages))  # an earlier release recorded fewer
    whole = Result(unmarked(fullest.attributes), _joined_datasets(parts), layouts, fullest.stages)
    return whole, _pieces(shards, parts)


def read_result(container: Container, streamed: Collection[str]) -> Result:
    """The reverse of `write_result`."""
    datasets: Datasets = {}
    layouts: dict[str, Layout] = {}
    for stored in container.contents():
        if stored.key in streamed:
            layouts[stored.key] = Layout(stored.shape, stored.dtype)
        elif not stored.key.startswith(f"{GROUP}/"):
            datasets[stored.key] = read(stored) if stored.may_be_numbers else container.texts(stored.key)
    if (main := next(iter(streamed))) not in layouts:
        raise FvError(f"it has no `{main}`", DAMAGED)
    _require_fitting(datasets, layouts)
    stages = Stages.of(container) if GROUP in container.attributes else Stages()
    return Result(container.attributes, datasets, layouts, stages)


def skipped_pairs(datasets: Datasets) -> Iterator[tuple[str, str]]:
    return zip(*(datasets.get(key, []) for key in SKIPPED), strict=False)


def _require_fitting(datasets: Datasets, layouts: dict[str, Layout]) -> None:
    """Each array has an entry for every item, or for every row where `offsets` cuts rows into items."""
    names = datasets.get("row_names", datasets.get("names"))
    if not isinstance(names, list):
        raise FvError("it has no names", DAMAGED)
    items = rows = len(names)
    if (offsets := datasets.get("offsets")) is not None:
        if np.shape(offsets) != (items + 1,) or offsets[0] != 0 or (np.diff(offsets) < 0).any():
            raise FvError("its `offsets` do not fit its names", DAMAGED)
        rows = offsets[-1]
    for key, layout in layouts.items():
        if layout.shape[:1] not in ((items,), (rows,)):
            raise FvError(f"its `{key}` does not fit its names", DAMAGED)
    for key, values in datasets.items():
        length = (len(values),) if isinstance(values, list) else values.shape[:1]
        if not key.startswith((*SHARED, *SKIPPED, "offsets")) and length != (items,):
            raise FvError(f"its `{key}` does not fit its names", DAMAGED)


def _are_alike(first: Result, second: Result) -> bool:
    """A later release may record more of each item. The whole then has only what every shard has."""
    same_release = first.attributes.get("format_version") == second.attributes.get("format_version")
    unmatched = (first.datasets.keys() ^ second.datasets.keys()) - set(SKIPPED)
    return _row_layouts(first) == _row_layouts(second) and not (same_release and unmatched)


def _row_layouts(result: Result) -> dict[str, Layout]:
    return {key: Layout(layout.shape[1:], layout.dtype) for key, layout in result.streamed.items()}


def _joined_datasets(parts: list[Result]) -> Datasets:
    each = [part.datasets for part in parts]
    common = [key for key in each[0] if key not in SKIPPED and all(key in datasets for datasets in each)]
    joined = {key: _joined(key, [datasets[key] for datasets in each]) for key in common}
    if any(SKIPPED[0] in datasets for datasets in each):
        # Several shards may have met the same bad item.
        pairs = dict.fromkeys(chain.from_iterable(map(skipped_pairs, each)))
        joined |= {key: [pair[place] for pair in pairs] for place, key in enumerate(SKIPPED)}
    return joined


def _joined(key: str, parts: list[Any]) -> Any:
    if key.startswith(SHARED):
        return parts[0]
    if key == "offsets":
        return np.cumsum(np.concatenate([[0], *map(np.diff, parts)]), dtype=np.int64)
    return list(chain.from_iterable(parts)) if isinstance(parts[0], list) else np.concatenate(parts)


def _pieces(shards: list[Source], parts: list[Result]) -> Iterator[Piece]:
    """Each has the same rows of every array, which is what a table needs."""
    widest = max(math.prod(layout.shape[1:]) for layout in parts[0].streamed.values())
    step = max(PIECE_VALUES // max(widest, 1), 1)
    with progress("merge", len(shards), "shards") as advance:
        for source, part in zip(shards, parts, strict=True):
            with reading(source.name):
                container = open_container(source)
                arrays = [stored for key in part.streamed if (stored := container.array(key))]
                for start in range(0, max(stored.shape[0] for stored in arrays), step):
                    piece = {}
                    for stored in arrays:
                        rows = slice(min(start, stored.shape[0]), min(start + step, stored.shape[0]))
                        piece[stored.key] = read(stored, (rows, *stored.whole[1:]))
                    yield piece
            advance(1)
