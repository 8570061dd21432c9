"""Rows drawn from a model, written a piece at a time."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import h5py
import numpy as np

from fvcli.errors import FvError, UsageError
from fvcli.io.write.marks import npy_header
from fvcli.io.write.publish import Output
from fvcli.io.write.records import attributes
from fvcli.io.write.result import Layout, Result, write_result
from fvcli.io.write.tables import text_cells, write_table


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


def write_samples(output: Output, samples: Samples, pieces: Iterable[Draws]) -> None:
    if samples.labels and output.format == "npy":
        raise UsageError("an .npy has no place for --with-labels", "Write CSV or HDF5.")
    layout = Layout((samples.rows, len(samples.columns)), samples.dtype)
    _require_room(output, layout)
    pieces = (Draws(np.asarray(values, samples.dtype), components) for values, components in pieces)
    if output.format == "h5":
        _write_hdf5(output, samples, layout, pieces)
    elif output.format == "npy":
        with output.publish() as draft:
            draft.write(npy_header("samples", *layout))
            draft.append_all(piece.values for piece in pieces)
    elif samples.labels:
        labels = text_cells(output.format, samples.labels)
        lines = ([values, labels[components]] for values, components in pieces)
        write_table(output, [*samples.columns, "label"], lines)
    else:
        write_table(output, samples.columns, ([piece.values] for piece in pieces))


def _require_room(output: Output, layout: Layout) -> None:
    """A slip in -n would otherwise fill the disk before it failed."""
    rows, columns = layout.shape
    least = layout.nbytes if output.format in ("h5", "npy") else 2 * rows * columns  # a digit and a comma
    with output.writing():
        free = shutil.disk_usage(output.folder).free
    if 0 < free < least:  # some file systems do not tell
        cause = f"{rows} rows take more than the {free >> 20} MB that are free in {output.folder}"
        raise FvError(cause, "Give a smaller -n.")


def _write_hdf5(output: Output, samples: Samples, layout: Layout, pieces: Iterable[Draws]) -> None:
    streamed = {"descriptors": layout}
    labels = np.array([label.encode() for label in samples.labels or ()])  # one length for all
    if samples.labels:
        streamed["labels"] = Layout((samples.rows,), h5py.string_dtype(length=labels.itemsize))
    result = Result(
        attributes("samples", samples.model, samples.options), {"columns": samples.columns}, streamed
    )
    write_result(
        output,
        result,
        (
            {"descriptors": values, "labels": labels[components]}
            if samples.labels
            else {"descriptors": values}
            for values, components in pieces
        ),
    )
