"""The descriptors file that extract writes: every item's rows, one item after another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from fvcli.errors import FvError
from fvcli.io.arrays import Container, Stored
from fvcli.io.containers import open_container, read, recorded
from fvcli.io.kinds import FORMAT_VERSION
from fvcli.io.shards import read_from, unmarked
from fvcli.io.source import DAMAGED, Source, reading
from fvcli.io.write.publish import Output, append
from fvcli.io.write.records import hdf5_writer, to_json
from fvcli.progress import progress

PIECE_VALUES = 1 << 20
TEXTS = ("names", "labels", "groups", "skipped_names", "skipped_reasons")
# The next rows of some of the matrices `descriptors`, `keypoints` and `image_size`.
Piece = dict[str, np.ndarray]


@dataclass(frozen=True)
class Contents:
    """All about the file but the values of its matrices."""

    attributes: dict[str, Any]
    dims: int
    dtype: np.dtype
    counts: list[int]  # each item's rows
    texts: dict[str, list[str]]  # those of TEXTS that it has

    @property
    def matrices(self) -> dict[str, tuple[tuple[int, int], np.dtype]]:
        """The shape and type of each."""
        rows = sum(self.counts)
        return {
            "descriptors": ((rows, self.dims), self.dtype),
            "keypoints": ((rows, 2), np.dtype(np.float32)),
            "image_size": ((len(self.counts), 2), np.dtype(np.int32)),
        }


def attributes(origin: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    head = {"fvcli_kind": "descriptors", "format_version": FORMAT_VERSION, "model_fingerprint": ""}
    return {**head, "origin": to_json(origin), "options": to_json(options)}


def write(output: Output, contents: Contents, pieces: Iterable[Piece]) -> None:
    """Each matrix is one run of bytes, which readers take without HDF5 and its one lock."""
    datasets = {key: contents.texts[key] for key in TEXTS if key in contents.texts}
    offsets = np.cumsum([0, *contents.counts], dtype=np.int64)
    matrices = contents.matrices
    with output.publish() as file:
        with hdf5_writer(file, contents.attributes, {**datasets, "offsets": offsets}) as hdf5:
            places = {key: _reserve(hdf5, key, *form) for key, form in matrices.items()}
        for piece in pieces:
            for key, values in piece.items():
                if values.size:
                    file.seek(places[key])
                    append(file, np.ascontiguousarray(values, matrices[key][1]).data)
                    places[key] = file.tell()


def _reserve(hdf5: h5py.File, key: str, shape: tuple[int, int], dtype: np.dtype) -> int:
    """Make a dataset without writing its values, and return where in the file they go."""
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    dataset = hdf5.create_dataset(key, shape, dtype, dcpl=settings, fill_time="never", track_times=False)
    return dataset.id.get_offset() or 0


def describe(container: Container) -> dict[str, Any]:
    contents = _contents(container)
    return {
        "origin": recorded(container, "origin"),
        "dimensions": contents.dims,
        "items": len(contents.counts),
        "rows": sum(contents.counts),
    }


def merge(shards: list[Source], output: Output, memory: int) -> None:
    parts = [read_from(source, _contents) for source in shards]
    first = parts[0]
    for source, part in zip(shards, parts, strict=True):
        if (part.dims, part.dtype, part.texts.keys()) != (first.dims, first.dtype, first.texts.keys()):
            raise FvError(f"{source.name}: its datasets do not fit those of {shards[0].name}", DAMAGED)
    counts = [count for part in parts for count in part.counts]
    if not counts:
        raise FvError("every image was skipped", "Nothing was written.")
    texts = {key: [text for part in parts for text in part.texts[key]] for key in first.texts}
    whole = Contents(unmarked(first.attributes), first.dims, first.dtype, counts, texts)
    write(output, whole, _pieces(shards, whole))


def _matrix(container: Container, key: str) -> Stored:
    stored = container.array(key)
    if stored is None or len(stored.shape) != 2:
        raise FvError(f"it has no matrix `{key}`", DAMAGED)
    return stored


def _contents(container: Container) -> Contents:
    descriptors = _matrix(container, "descriptors")
    offsets = container.array("offsets")
    counts = np.diff(read(offsets)).tolist() if offsets else []
    texts = {key: found for key in TEXTS if (found := container.texts(key)) is not None}
    contents = Contents(container.attributes, descriptors.shape[1], descriptors.dtype, counts, texts)
    shapes_fit = all(_matrix(container, key).shape == shape for key, (shape, _) in contents.matrices.items())
    if not shapes_fit or len(texts.get("names", ())) != len(counts) or min(counts, default=0) < 0:
        raise FvError("its datasets do not fit its `offsets`", DAMAGED)
    return contents


def _pieces(shards: list[Source], whole: Contents) -> Iterator[Piece]:
    with progress("merge", len(shards), "shards") as advance:
        for source in shards:
            with reading(source.name):
                for key in whole.matrices:
                    matrix = _matrix(open_container(source), key)
                    rows, width = matrix.shape
                    step = max(PIECE_VALUES // width, 1)
                    for start in range(0, rows, step):
                        yield {key: read(matrix, (slice(start, min(start + step, rows)), slice(0, width)))}
            advance(1)
