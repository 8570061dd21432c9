"""What assign writes: a table with a line for each row of each item."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise, starmap
from typing import Any

import numpy as np

from fvcli.errors import FvError
from fvcli.io.arrays import Container, Stored
from fvcli.io.containers import read
from fvcli.io.read.skipping import SKIPPED
from fvcli.io.shards import read_from
from fvcli.io.source import DAMAGED, Source, reading
from fvcli.io.write.joining import join
from fvcli.io.write.matrices import Admit
from fvcli.io.write.publish import Output
from fvcli.io.write.records import Datasets
from fvcli.io.write.result import Layout, Result, write_result
from fvcli.io.write.spreadsheet import SEPARATORS, as_text
from fvcli.io.write.tables import Column, text_cells, write_table

# In the table's order. The first three are always there.
ROW_COLUMNS = {
    "component": "i4",
    "posterior": "f8",
    "log_likelihood": "f8",
    "x": "f8",
    "y": "f8",
    "contribution": "f8",
}
# Only HDF5 has these. The first two come from a classifier, and the last from a regressor.
ITEM_COLUMNS = {"class": "i4", "probability": "f8", "prediction": "f8"}
HEADER = ["name", "row", "component", "posterior", "log_likelihood"]
MAX_EXACT_FLOAT32 = 1 << 24  # beyond it float32 cannot hold a position, so such lines get nine digits
Piece = dict[str, np.ndarray]  # the next values of some columns


@dataclass(frozen=True)
class Contents:
    """All about the table but its values."""

    attributes: dict[str, Any]
    names: list[str]
    counts: list[int]  # each item's rows
    columns: list[str]  # those of ROW_COLUMNS that it has
    # (items, 2, 2): the corner and the size of the image or the grid that holds each item's positions.
    frames: np.ndarray | None = None  # NaN where the input does not say
    classes: list[str] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=dict)
    item_columns: list[str] = field(default_factory=list)  # those of ITEM_COLUMNS that it has

    @property
    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *self.counts], dtype=np.int64)

    @property
    def result(self) -> Result:
        datasets: Datasets = {"names": self.names, "offsets": self.offsets, **self.skipped}
        if self.frames is not None:
            datasets["frames"] = self.frames
        if self.classes:
            datasets["classes"] = self.classes
        rows = sum(self.counts)
        layouts = {name: Layout((rows,), np.dtype(ROW_COLUMNS[name])) for name in self.columns}
        for name in self.item_columns:
            layouts[name] = Layout((len(self.names),), np.dtype(ITEM_COLUMNS[name]))
        return Result(self.attributes, datasets, layouts)


def write(output: Output, contents: Contents, pieces: Iterable[Piece]) -> None:
    _write(output, contents.result, pieces)


def merge(shards: list[Source], output: Output, admit: Admit) -> None:
    for source in shards:
        read_from(source, read_contents)  # which checks it
    _write(output, *join(shards, ROW_COLUMNS | ITEM_COLUMNS))


def _write(output: Output, result: Result, pieces: Iterable[Mapping[str, np.ndarray]]) -> None:
    if output.format == "h5":
        write_result(output, result, pieces)
        return
    columns = [name for name in ROW_COLUMNS if name in result.streamed]
    write_table(output, ["name", "row", *columns], _lines(output.format, result, columns[1:], pieces))


def _lines(
    format: str, result: Result, reals: list[str], pieces: Iterable[Mapping[str, np.ndarray]]
) -> Iterator[list[Column]]:
    names = text_cells(format, result.datasets["names"])
    offsets = result.datasets["offsets"]
    precision = result.attributes["precision"]  # more digits than were computed would only be noise
    start = 0
    for piece in pieces:
        lines = start + np.arange(len(piece["component"]))
        start += len(lines)
        items = np.searchsorted(offsets, lines, side="right") - 1
        values = np.column_stack([piece[name] for name in reals])
        whole = np.column_stack([lines - offsets[items], piece["component"]])
        large = (np.abs(values) >= MAX_EXACT_FLOAT32).any(axis=1) & (precision == "float32")
        edges = np.flatnonzero(np.diff(large, prepend=~large[:1], append=~large[-1:]))
        for run in starmap(slice, pairwise(edges)):
            if large[run.start]:
                cells = list(np.char.mod(b"%.9g", values[run].T).astype(object))
            else:
                cells = [values[run].astype(precision)]
            yield [names[items[run]], whole[run], *cells]


def text_separator(source: Source) -> str:
    """That of a table which assign wrote as text, or nothing for any other file."""
    with reading(source.name), source.open() as file:
        head = file.read(len(",".join(HEADER)))
    return next(
        (separator for separator in SEPARATORS.values() if head == separator.join(HEADER).encode()), ""
    )


def as_given(cell: str) -> str:
    """The name that `as_text` made into this `cell`."""
    return cell[1:] if cell.startswith("'") and as_text(cell[1:]) == cell else cell


def describe(container: Container) -> dict[str, Any]:
    contents = read_contents(container)
    return {"items": len(contents.names), "rows": sum(contents.counts)}


def read_contents(container: Container) -> Contents:
    offsets = container.array("offsets")
    frames = container.array("frames")
    contents = Contents(
        container.attributes,
        names=container.texts("names") or [],
        counts=np.diff(read(offsets)).tolist() if offsets else [],
        columns=[name for name in ROW_COLUMNS if container.array(name) or name in HEADER],
        frames=read(frames) if frames else None,
        classes=container.texts("classes") or [],
        skipped={key: texts for key in SKIPPED if (texts := container.texts(key)) is not None},
        item_columns=[name for name in ITEM_COLUMNS if container.array(name)],
    )
    items = len(contents.counts)
    fits = all(
        column(container, name).shape == shape for name, (shape, _) in contents.result.streamed.items()
    )
    frames_fit = not frames or frames.shape == (items, 2, 2)
    if not (fits and frames_fit) or len(contents.names) != items or min(contents.counts, default=0) < 0:
        raise FvError("its datasets do not fit its `offsets`", DAMAGED)
    return contents


def column(container: Container, name: str) -> Stored:
    stored = container.array(name)
    if stored is None:
        raise FvError(f"it has no `{name}`", DAMAGED)
    return stored
