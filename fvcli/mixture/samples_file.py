"""Rows drawn from a model, written a piece at a time."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import h5py
import numpy as np

from fvcli.errors import UsageError
from fvcli.io.write.existing import Existing
from fvcli.io.write.marks import npy_header
from fvcli.io.write.publish import Output
from fvcli.io.write.records import attributes, hdf5_writer
from fvcli.io.write.spreadsheet import SEPARATORS, as_text, joined, write_row

# A table of draws has the header of the user's own data. Only the way that its numbers are written tells it
# from that data: each has a sign, and all but counts have 17 digits.
REAL = "{:+.16e}"
COUNT = "{:+d}"
OURS = re.compile(r"[-+]\d\.\d{16}e[-+]\d+|\+\d+")


@dataclass(frozen=True)
class Samples:
    """All about the rows but their values."""

    rows: int
    columns: list[str]
    dtype: np.dtype
    labels: list[str] | None  # of the components, if each row's is to be written
    model: str  # its fingerprint
    options: dict[str, Any]


class Draws(NamedTuple):
    values: np.ndarray  # (N, D)
    components: np.ndarray  # (N,)


def is_earlier(found: Existing) -> bool:
    if len(found.lines) < 2:
        return False
    cells = found.lines[1][:-1] if found.header[-1:] == ["label"] else found.lines[1]
    return bool(cells) and all(map(OURS.fullmatch, cells))


def write_samples(output: Output, samples: Samples, pieces: Iterable[Draws]) -> None:
    if samples.labels and output.format == "npy":
        raise UsageError("an .npy has no place for --with-labels", "Write CSV or HDF5.")
    with output.publish() as file:
        if output.format == "h5":
            _hdf5(file, samples, pieces)
        elif output.format == "npy":
            file.write(npy_header("samples", (samples.rows, len(samples.columns)), samples.dtype))
            file.writelines(piece.values.astype(samples.dtype).tobytes() for piece in pieces)
        else:
            _table(file, output.format, samples, pieces)


def _hdf5(file: IO[bytes], samples: Samples, pieces: Iterable[Draws]) -> None:
    attrs = attributes("samples", samples.model, samples.options)
    with hdf5_writer(file, attrs, {"columns": samples.columns}) as hdf5:
        shape = samples.rows, len(samples.columns)
        values = hdf5.create_dataset("descriptors", shape, samples.dtype, track_times=False)
        if samples.labels:
            labels = hdf5.create_dataset("labels", samples.rows, h5py.string_dtype(), track_times=False)
        start = 0
        for piece in pieces:
            stop = start + len(piece.values)
            values[start:stop] = piece.values
            if samples.labels:
                labels[start:stop] = [samples.labels[k] for k in piece.components]
            start = stop


def _table(file: IO[bytes], format: str, samples: Samples, pieces: Iterable[Draws]) -> None:
    write_row(file, format, [*map(as_text, samples.columns), *["label"] * bool(samples.labels)])
    separator = SEPARATORS[format]
    template = separator.join([REAL if samples.dtype.kind == "f" else COUNT] * len(samples.columns))
    endings = [separator + joined(format, [as_text(label)]) for label in samples.labels or ()]
    for piece in pieces:
        for row, k in zip(piece.values.astype(samples.dtype), piece.components, strict=True):
            file.write(f"{template.format(*row.tolist())}{endings[k] if endings else ''}\n".encode())
