"""The one writer of large results: a Result says what is coming, and then it comes in pieces."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import h5py
import numpy as np

from fvcli.io.stages import Stages
from fvcli.io.write.draft import Draft
from fvcli.io.write.publish import Output
from fvcli.io.write.records import Datasets, hdf5_writer

Piece = Mapping[str, np.ndarray]  # the next rows of some of the streamed arrays


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Result:
    """All about a file but the values of its large arrays."""

    attributes: dict[str, Any]
    datasets: Datasets  # those that are at hand
    streamed: dict[str, Layout]
    stages: Stages = field(default_factory=Stages)


def write_result(output: Output, result: Result, pieces: Iterable[Piece]) -> None:
    """As HDF5. The pieces are written in the background, so their maker must not reuse their memory."""
    with output.publish() as draft:
        write_hdf5(draft, result, pieces)


def write_temporary(file: IO[bytes], result: Result, pieces: Iterable[Piece], threads: int = 1) -> None:
    """As HDF5, into an empty file that only this job will read."""
    with Draft(file.fileno(), threads) as draft:
        write_hdf5(draft, result, pieces)
        draft.finish()


def write_hdf5(draft: Draft, result: Result, pieces: Iterable[Piece]) -> None:
    # In the order of their names, so that a merge gives the bytes of a whole run.
    datasets = dict(sorted(result.datasets.items())) | result.stages.datasets
    with hdf5_writer(draft, result.stages.attributes | result.attributes, datasets) as hdf5:
        starts = {key: _reserve(hdf5, key, layout) for key, layout in sorted(result.streamed.items())}
    streams = {key: draft.stream(start) for key, start in starts.items()}
    for piece in pieces:
        for key, values in piece.items():
            streams[key].append(np.asarray(values, result.streamed[key].dtype))
    for key, layout in result.streamed.items():
        # Rows that never came would read as zeros.
        assert streams[key].position - starts[key] == layout.nbytes, (
            f"`{key}` is not the size that was declared"
        )


def _reserve(hdf5: h5py.File, key: str, layout: Layout) -> int:
    """Make room for a dataset as one run of bytes, and return its offset in the file.

    It is filled, and later read, without HDF5, whose one lock would let only one thread work.
    """
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    dataset = hdf5.create_dataset(key, *layout, dcpl=settings, fill_time="never", track_times=False)
    return dataset.id.get_offset() or 0  # an empty one has no offset
