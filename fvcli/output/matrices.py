"""Writing vectors and kernels, a block of rows at a time, in each output format."""

from __future__ import annotations

import logging
import math
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Any

import h5py
import numpy as np
from numpy.lib import format as npy_format

from fvcli.core.mixture import digest
from fvcli.errors import FvError, listing
from fvcli.output.publish import Output, append
from fvcli.output.records import Datasets, hdf5_writer, to_json
from fvcli.output.spreadsheet import as_text, is_number, write_row

log = logging.getLogger("fvcli")
Blocks = Iterable[np.ndarray]
MOST_MAT_BYTES = 2**31 - 1


@dataclass(frozen=True)
class Sheet:
    """All about a matrix but its values."""

    attributes: dict[str, Any]
    width: int
    dtype: np.dtype
    datasets: Datasets

    @property
    def kind(self) -> str:
        return self.attributes["fvcli_kind"]

    @property
    def attributes_json(self) -> str:
        return to_json(dict(sorted(self.attributes.items())))

    @property
    def row_prefix(self) -> str:
        return "" if self.kind == "vectors" else "row_"

    @property
    def names(self) -> list[str]:
        return self.datasets[f"{self.row_prefix}names"]

    @property
    def labels(self) -> list[str] | None:
        return self.datasets.get(f"{self.row_prefix}labels")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.names), self.width


def check_fits(output: Output, sheet: Sheet, memory: int) -> None:
    """Refuse before the work what the format could not hold after it."""
    size = math.prod(sheet.shape) * sheet.dtype.itemsize
    if output.format == "mat" and (size > MOST_MAT_BYTES or 2 * size > memory):
        cause = f"{output.target}: .mat is built in memory, up to 2 GB, and this is {size >> 20} MB"
        raise FvError(cause, "Write HDF5, which MATLAB reads with h5read, or raise --memory.")
    if output.format == "hloc":
        groups = ["/".join(part for part in name.split("/") if part not in ("", ".")) for name in sheet.names]
        if len(set(groups) - {""}) < len(groups):
            raise FvError(f"{output.target}: some names are the same as HDF5 paths", "Rename those items.")


def export(output: Output, sheet: Sheet, blocks: Blocks) -> None:
    with output.publish() as file:
        WRITERS[output.format](file, sheet, (np.ascontiguousarray(block, sheet.dtype) for block in blocks))


def _hdf5(file: IO[bytes], sheet: Sheet, blocks: Blocks) -> None:
    # HDF5 only reserves the room. Filling it directly keeps its one lock free for the readers.
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    settings.set_obj_track_times(False)
    with hdf5_writer(file, sheet.attributes, sheet.datasets) as hdf5:
        space, dtype = h5py.h5s.create_simple(sheet.shape), h5py.h5t.py_create(sheet.dtype)
        offset = h5py.h5d.create(hdf5.id, sheet.kind.encode(), dtype, space, settings).get_offset()
    file.seek(offset or 0)
    for block in blocks:
        append(file, block.data)


def _npy_header(file: IO[bytes], sheet: Sheet) -> None:
    npy_format.write_array_header_1_0(
        file, {"descr": sheet.dtype.str, "fortran_order": False, "shape": sheet.shape}
    )


def _npy(file: IO[bytes], sheet: Sheet, blocks: Blocks) -> None:
    _npy_header(file, sheet)
    for block in blocks:
        append(file, block.data)


def _npz(file: IO[bytes], sheet: Sheet, blocks: Blocks) -> None:
    with zipfile.ZipFile(file, "w") as archive:

        def member(name: str) -> IO[bytes]:
            return archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True)  # dated 1980, always

        with member(sheet.kind) as matrix:
            _npy_header(matrix, sheet)
            for block in blocks:
                matrix.write(block.tobytes())
        for name, values in {**sheet.datasets, "fvcli": [sheet.attributes_json]}.items():
            with member(name) as other:
                npy_format.write_array(other, np.array(values, str if isinstance(values, list) else None))


def _mat(file: IO[bytes], sheet: Sheet, blocks: Blocks) -> None:
    from scipy.io import savemat

    matrix = np.empty(sheet.shape, sheet.dtype, order="F")
    for i, row in enumerate(chain.from_iterable(blocks)):
        matrix[i] = row
    others = {name: np.array(v, object) if isinstance(v, list) else v for name, v in sheet.datasets.items()}
    savemat(file, {sheet.kind: matrix, **others, "fvcli": sheet.attributes_json}, oned_as="column")
    file.seek(0)
    file.write(b"MATLAB 5.0 MAT-file, written by fvcli".ljust(116))  # in place of a line with the date


def _hloc(file: IO[bytes], sheet: Sheet, blocks: Blocks) -> None:
    # hloc takes the parent of every dataset for an image, so everything else is an attribute.
    skipped = {name: to_json(values) for name, values in sheet.datasets.items() if name.startswith("skipped")}
    with hdf5_writer(file, {**sheet.attributes, **skipped}, {}) as hdf5:
        for i, row in enumerate(chain.from_iterable(blocks)):
            group = hdf5.require_group(sheet.names[i])
            group.create_dataset("global_descriptor", data=row, track_times=False)
            group.attrs["count"] = sheet.datasets["counts"][i]
            if sheet.labels:
                group.attrs["label"] = sheet.labels[i]


def _numbers(sheet: Sheet, blocks: Blocks) -> Iterator[list[str]]:
    """Each row as text that reads back to the same values."""
    digits = "{:.9g}" if sheet.dtype == np.float32 else "{!r}"
    for row in chain.from_iterable(blocks):
        normal = np.where(np.abs(row) < np.finfo(np.float64).tiny, 0, row)  # LIBSVM rejects subnormals
        yield list(map(digits.format, normal.tolist()))


def _table(format: str, file: IO[bytes], sheet: Sheet, blocks: Blocks) -> None:
    columns = sheet.datasets.get("column_names") or [f"v{i}" for i in range(sheet.width)]
    texts = [sheet.names, sheet.labels] if sheet.labels else [sheet.names]
    write_row(file, format, [*["name", "label"][: len(texts)], *map(as_text, columns)])
    for i, numbers in enumerate(_numbers(sheet, blocks)):
        write_row(file, format, [*(as_text(column[i]) for column in texts), *numbers])


def class_numbers(labels: list[str]) -> dict[str, str]:
    """Numbers stay. Text gets a number from its own letters, so that separate runs always agree."""
    classes = sorted(set(labels))
    table = {name: name if is_number(name) else str(int(digest(name), 16) % 10**9) for name in classes}
    if len(set(map(float, table.values()))) < len(table):
        raise FvError(f"two of the labels {listing(classes)} are the same number to LIBSVM", "Rename one.")
    return table


def _libsvm(file: IO[bytes], sheet: Sheet, blocks: Blocks) -> None:
    labels = sheet.labels or ["0"] * len(sheet.names)
    table = class_numbers(labels)
    if any(name != number for name, number in table.items()):
        log.warning("LIBSVM labels: %s", ", ".join(f"{name} = {number}" for name, number in table.items()))
    for i, (label, numbers) in enumerate(zip(labels, _numbers(sheet, blocks), strict=True), 1):
        # A precomputed kernel's values are found by position, so zeros are written too.
        serial = f" 0:{i}" if sheet.kind == "kernel" else ""
        pairs = "".join(f" {j}:{value}" for j, value in enumerate(numbers, 1))
        file.write(f"{table[label]}{serial}{pairs}\n".encode())


WRITERS: dict[str, Callable[[IO[bytes], Sheet, Blocks], None]] = {
    "h5": _hdf5, "npy": _npy, "npz": _npz, "mat": _mat, "hloc": _hloc,
    "csv": partial(_table, "csv"), "tsv": partial(_table, "tsv"), "libsvm": _libsvm,
}  # fmt: skip
