"""Writing vectors and kernels, a piece at a time, in each output format."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from fvcli.errors import FvError, UsageError
from fvcli.io.write.draft import Draft
from fvcli.io.write.hloc import require_distinct_paths, write_hloc
from fvcli.io.write.marks import MAT_TITLE, npy_header
from fvcli.io.write.publish import Output
from fvcli.io.write.records import to_json
from fvcli.io.write.result import write_hdf5
from fvcli.io.write.sheet import Pieces, Sheet
from fvcli.io.write.text_matrices import class_numbers, write_csv, write_libsvm

__all__ = ["Admit", "Sheet", "check_fits", "check_records_skipped", "export"]
Admit = Callable[[int], object]  # takes the bytes that a step will hold, and refuses if there is no room
MAX_MAT_BYTES = 2**31 - 1
MAT_TITLE_BYTES = 116
MAX_SAFETENSORS_HEADER = 100_000_000  # bytes: the reference reader refuses more


def check_records_skipped(format: str) -> None:
    """For --on-error skip, which must never drop an item without a trace."""
    if format not in ("h5", "npz", "mat", "safetensors", "hloc"):
        cause = f"--on-error skip must record what it skips, and {format} has no room for that"
        raise UsageError(cause, "Write HDF5, or another format that holds names.")


def check_fits(output: Output, sheet: Sheet, admit: Admit) -> None:
    """Refuse before the work what the format could not hold after it."""
    match output.format:
        case "mat" if sheet.nbytes > MAX_MAT_BYTES:
            cause = f"{output.target}: a .mat holds up to 2 GB, and this is {sheet.nbytes >> 20} MB"
            raise FvError(cause, "Write HDF5, which MATLAB reads with h5read.")
        case "mat":
            admit(2 * sheet.nbytes)  # SciPy takes the matrix whole, and copies it
        case "fvecs" if not np.can_cast(sheet.dtype, np.float32):
            cause = f"{output.target}: .fvecs holds float32, and these values are {sheet.dtype}"
            raise FvError(cause, "Write .npy or .safetensors.")
        case "safetensors" if len(_safetensors_header(sheet)) > MAX_SAFETENSORS_HEADER:
            raise FvError(f"{output.target}: the names are too many for its header", "Write HDF5.")
        case "libsvm":
            class_numbers(sheet.table.labels or [])
        case "hloc":
            require_distinct_paths(sheet.names, output.target)


def export(output: Output, sheet: Sheet, pieces: Pieces) -> None:
    """The pieces are written in the background, so their maker must not reuse their memory."""
    # In the order of their names, so that a merge gives the bytes of a whole run.
    sheet = replace(sheet, datasets=dict(sorted(sheet.datasets.items())))
    with output.publish() as draft:
        WRITERS[output.format](draft, sheet, (np.ascontiguousarray(piece, sheet.dtype) for piece in pieces))


def _hdf5(file: Draft, sheet: Sheet, pieces: Pieces) -> None:
    write_hdf5(file, sheet.result, ({sheet.kind: piece} for piece in pieces))


def _npy(file: Draft, sheet: Sheet, pieces: Pieces) -> None:
    file.write(npy_header(sheet.kind, sheet.shape, sheet.dtype))
    file.append_all(pieces)


def _npz(file: Draft, sheet: Sheet, pieces: Pieces) -> None:
    with zipfile.ZipFile(file, "w") as archive:

        def member(name: str) -> IO[bytes]:
            return archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True)  # dated 1980, always

        with member(sheet.kind) as matrix:
            matrix.write(npy_header(sheet.kind, sheet.shape, sheet.dtype))
            for piece in pieces:
                matrix.write(piece.ravel().view(np.uint8).data)
        for name, values in {**sheet.datasets, "fvcli": [sheet.attributes_json]}.items():
            with member(name) as other:
                npy_format.write_array(other, np.array(values, str if isinstance(values, list) else None))


def _mat(file: Draft, sheet: Sheet, pieces: Pieces) -> None:
    from scipy.io import savemat

    matrix = np.empty(sheet.shape, sheet.dtype, order="F")
    for i, row in enumerate(chain.from_iterable(pieces)):
        matrix[i] = row
    # An array of objects becomes a cell array of strings.
    others = {
        name: np.array(values, object) if isinstance(values, list) else values
        for name, values in sheet.datasets.items()
    }
    savemat(file, {sheet.kind: matrix, **others, "fvcli": sheet.attributes_json}, oned_as="column")
    file.seek(0)
    file.write(MAT_TITLE.ljust(MAT_TITLE_BYTES))  # in place of a line with the date


def _fvecs(file: Draft, sheet: Sheet, pieces: Pieces) -> None:
    """Each row is its length as an int32, and then its values."""
    stream = file.stream()
    for piece in pieces:
        rows = np.empty((len(piece), 1 + sheet.width), "<f4")
        rows.view("<i4")[:, 0] = sheet.width
        rows[:, 1:] = piece
        stream.append(rows)


def _safetensors(file: Draft, sheet: Sheet, pieces: Pieces) -> None:
    header = _safetensors_header(sheet)
    file.write(len(header).to_bytes(8, "little") + header)
    file.append_all(chain(_tensors(sheet).values(), pieces))


def _tensors(sheet: Sheet) -> dict[str, np.ndarray]:
    """The numeric datasets. The widest types go first, so that each lies aligned."""
    arrays = {name: values for name, values in sheet.datasets.items() if isinstance(values, np.ndarray)}
    return {
        name: np.ascontiguousarray(arrays[name])
        for name in sorted(arrays, key=lambda name: -arrays[name].itemsize)
    }


def _safetensors_header(sheet: Sheet) -> bytes:
    """JSON that places each tensor. The format has no text but its metadata, whose values are strings."""
    texts = {name: to_json(values) for name, values in sheet.datasets.items() if isinstance(values, list)}
    header: dict[str, Any] = {
        "__metadata__": {"fvcli_kind": sheet.kind, "fvcli": sheet.attributes_json, **texts}
    }
    layouts = [(name, array.dtype, array.shape, array.nbytes) for name, array in _tensors(sheet).items()]
    start = 0
    for name, dtype, shape, size in [*layouts, (sheet.kind, sheet.dtype, sheet.shape, sheet.nbytes)]:
        code = f"{dtype.kind.upper()}{8 * dtype.itemsize}"  # such as F32 or I64
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, start + size]}
        start += size
    text = json.dumps(header).encode()
    return text + b" " * (-len(text) % 8)


WRITERS: dict[str, Callable[[Draft, Sheet, Pieces], None]] = {
    "h5": _hdf5,
    "npy": _npy,
    "npz": _npz,
    "mat": _mat,
    "safetensors": _safetensors,
    "fvecs": _fvecs,
    "hloc": write_hloc,
    "csv": partial(write_csv, "csv"),
    "tsv": partial(write_csv, "tsv"),
    "libsvm": write_libsvm,
}
