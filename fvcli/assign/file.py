"""What assign writes: a table with a line for each row of each item."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np

from fvcli.errors import FvError
from fvcli.io.arrays import Container, Stored
from fvcli.io.containers import open_container, read
from fvcli.io.shards import read_from, unmarked
from fvcli.io.source import DAMAGED, Source, reading
from fvcli.io.write.existing import Existing
from fvcli.io.write.matrices import Admit
from fvcli.io.write.publish import Output
from fvcli.io.write.records import hdf5_writer, reserve
from fvcli.io.write.spreadsheet import SEPARATORS, as_text, joined, write_row

# In the table's order. The first three are always there.
ROW_COLUMNS = {
    "component": "i4",
    "posterior": "f8",
    "log_likelihood": "f8",
    "x": "f8",
    "y": "f8",
    "contribution": "f8",
}
ITEM_COLUMNS = {"class": "i4", "probability": "f8"}  # they come with contributions, and only HDF5 has them
HEADER = ["name", "row", "component", "posterior", "log_likelihood"]
SKIPPED = ("skipped_names", "skipped_reasons")
PIECE_ROWS = 1 << 13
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

    @property
    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *self.counts], dtype=np.int64)

    @property
    def layout(self) -> dict[str, tuple[int, str]]:
        """The length and the type of each column."""
        rows = sum(self.counts)
        of_rows = {name: (rows, ROW_COLUMNS[name]) for name in self.columns}
        of_items = {name: (len(self.names), dtype) for name, dtype in ITEM_COLUMNS.items()}
        return of_rows | of_items if self.classes else of_rows


def write(output: Output, contents: Contents, pieces: Iterable[Piece]) -> None:
    with output.publish() as file:
        if output.format == "h5":
            _write_hdf5(file, contents, pieces)
        else:
            _write_text(file, output.format, contents, pieces)


def _write_hdf5(file: IO[bytes], contents: Contents, pieces: Iterable[Piece]) -> None:
    datasets: dict[str, Any] = {"names": contents.names, "offsets": contents.offsets, **contents.skipped}
    if contents.frames is not None:
        datasets["frames"] = contents.frames
    if contents.classes:
        datasets["classes"] = contents.classes
    with hdf5_writer(file, contents.attributes, datasets) as hdf5:
        places = {
            name: reserve(hdf5, name, (length,), np.dtype(dtype))
            for name, (length, dtype) in contents.layout.items()
        }
    types = ROW_COLUMNS | ITEM_COLUMNS
    for piece in pieces:
        for name, values in piece.items():
            file.seek(places[name])
            places[name] += file.write(np.ascontiguousarray(values, types[name]).data)


def _write_text(file: IO[bytes], format: str, contents: Contents, pieces: Iterable[Piece]) -> None:
    write_row(file, format, ["name", "row", *contents.columns])
    # Nine digits are all that float32 holds.
    real = "%r" if contents.attributes["precision"] == "float64" else "%.9g"
    line = SEPARATORS[format].join(["%s", "%d", "%d", *[real] * (len(contents.columns) - 1)]) + "\n"
    names = np.array([joined(format, [as_text(name)]) for name in contents.names], object)
    offsets = contents.offsets
    written = 0
    for piece in pieces:
        for start in range(0, len(piece["component"]), PIECE_ROWS):
            values = [piece[name][start : start + PIECE_ROWS].tolist() for name in contents.columns]
            lines = written + np.arange(len(values[0]))
            items = np.searchsorted(offsets, lines, side="right") - 1
            cells = zip(names[items], (lines - offsets[items]).tolist(), *values, strict=True)
            file.write("".join(map(line.__mod__, cells)).encode())
            written += len(lines)


def is_earlier(found: Existing) -> bool:
    """A table to which the user has added a column is theirs."""
    header = found.header
    return header[: len(HEADER)] == HEADER and set(header[2:]) <= set(ROW_COLUMNS)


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
    )
    items = len(contents.counts)
    fits = all(column(container, name).shape == (length,) for name, (length, _) in contents.layout.items())
    frames_fit = not frames or frames.shape == (items, 2, 2)
    if not (fits and frames_fit) or len(contents.names) != items or min(contents.counts, default=0) < 0:
        raise FvError("its datasets do not fit its `offsets`", DAMAGED)
    return contents


def column(container: Container, name: str) -> Stored:
    stored = container.array(name)
    if stored is None:
        raise FvError(f"it has no `{name}`", DAMAGED)
    return stored


def merge(shards: list[Source], output: Output, admit: Admit) -> None:
    parts = [read_from(source, read_contents) for source in shards]
    first = parts[0]
    for source, part in zip(shards, parts, strict=True):
        if (part.columns, part.classes) != (first.columns, first.classes):
            raise FvError(f"{source.name}: its datasets do not fit those of {shards[0].name}", DAMAGED)
    frames = [part.frames for part in parts if part.frames is not None]
    whole = replace(
        first,
        attributes=unmarked(first.attributes),
        names=[name for part in parts for name in part.names],
        counts=[count for part in parts for count in part.counts],
        frames=np.concatenate(frames) if frames else None,
    )
    write(output, whole, (piece for pair in zip(shards, parts, strict=True) for piece in _pieces(*pair)))


def _pieces(source: Source, contents: Contents) -> Iterator[Piece]:
    layout = contents.layout
    longest = max(length for length, _ in layout.values())
    with reading(source.name):
        container = open_container(source)
        for start in range(0, longest, PIECE_ROWS):
            yield {
                name: read(
                    column(container, name), (slice(min(start, length), min(start + PIECE_ROWS, length)),)
                )
                for name, (length, _) in layout.items()
            }
