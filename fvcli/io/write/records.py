"""Writing fvcli's own records: HDF5 files of attributes and datasets, and JSON."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from fvcli.io.arrays import Stored
from fvcli.io.containers import read
from fvcli.io.kinds import FORMAT_VERSION
from fvcli.io.write.draft import Draft
from fvcli.io.write.publish import Output

PIECE_BYTES = 1 << 22
Datasets = dict[str, Any]  # arrays, lists of strings, or arrays that are still in another file


def to_json(value: Any) -> str:
    return json.dumps(value, allow_nan=False, default=lambda array: array.tolist())


def attributes(kind: str, model: str, options: dict[str, Any], **more: Any) -> dict[str, Any]:
    """What every file says of itself. `model` is a fingerprint, or empty.

    The options are sorted, so that the bytes do not depend on the way by which they came.
    """
    head = {"fvcli_kind": kind, "format_version": FORMAT_VERSION, "model_fingerprint": model}
    return {**head, "options": to_json(dict(sorted(options.items()))), **more}


class _Forgiving:
    """A draft as HDF5 sees it. Its first error is kept for later: HDF5 cannot close after a failed write.

    HDF5 seeks before each of its many small writes, so this goes past the draft's buffer.
    """

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._position = 0
        self.error: OSError | None = None

    def seek(self, position: int, whence: int = os.SEEK_SET) -> None:
        self._position = position + (os.fstat(self._draft.fileno()).st_size if whence == os.SEEK_END else 0)

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        self._draft.raw.seek(self._position)
        data = bytearray(size)
        self._forgive(self._draft.raw.readinto, data)
        return bytes(data)

    def write(self, data: Any) -> None:
        self._forgive(self._draft.write_at, self._position, memoryview(data).cast("B"))

    def truncate(self, size: int) -> None:
        self._forgive(os.ftruncate, self._draft.fileno(), size)

    def flush(self) -> None:
        pass

    def _forgive(self, action: Callable[..., object], *arguments: object) -> None:
        try:
            action(*arguments)
        except OSError as error:
            self.error = self.error or error


@contextmanager
def hdf5_writer(draft: Draft, attrs: dict[str, Any], datasets: Datasets) -> Iterator[h5py.File]:
    """An HDF5 file with these in it, open for more. It holds no dates, so its bytes repeat."""
    forgiving = _Forgiving(draft)
    try:
        # The 1.8 format has checksums and large attributes, and every reader knows it.
        with h5py.File(forgiving, "w", libver=("v108", "v108")) as hdf5:
            hdf5.attrs.update(sorted(attrs.items()))
            for name, values in datasets.items():
                _add_dataset(hdf5, name, values)
            yield hdf5
    finally:
        if forgiving.error:
            raise forgiving.error


def _add_dataset(hdf5: h5py.File, name: str, values: Any) -> None:
    if not isinstance(values, Stored):
        dtype = h5py.string_dtype() if isinstance(values, list) else None
        hdf5.create_dataset(name, data=np.array(values, dtype), track_times=False)
        return
    # A PCA's projection can be larger than the memory.
    dataset = hdf5.create_dataset(name, values.shape, values.dtype, track_times=False)
    step = max(PIECE_BYTES // max(values.dtype.itemsize * math.prod(values.shape[1:]), 1), 1)
    for start in range(0, values.shape[0], step):
        rows = slice(start, min(start + step, values.shape[0]))
        dataset[rows] = read(values, (rows, *values.whole[1:]))


def write_record(output: Output, attrs: dict[str, Any], datasets: Datasets) -> None:
    with output.publish() as file, hdf5_writer(file, attrs, datasets):
        pass


def write_json(output: Output, value: Any) -> None:
    """Indented, with each list of numbers on one line.

    It goes out a line at a time, since a matrix as Python's floats and text takes many times its own room.
    An iterator is written as a list, so its entries need not all exist at once.
    """
    with output.publish() as file:
        for text in _indented(value, margin="\n"):
            file.write(text.encode())
        file.write(b"\n")


def _indented(value: Any, margin: str) -> Iterator[str]:
    """`margin` is the line break and the indent of the line that `value` starts on."""
    entries: Iterable[tuple[str, Any]]
    if isinstance(value, dict):
        brackets = "{}"
        entries = ((f"{json.dumps(str(key))}: ", entry) for key, entry in value.items())
    elif _is_nested(value):
        brackets = "[]"
        entries = (("", entry) for entry in value)
    else:
        yield to_json(value)
        return
    inner = margin + "  "
    yield brackets[0]
    comma = ""
    for key, entry in entries:
        yield f"{comma}{inner}{key}"
        yield from _indented(entry, inner)
        comma = ","
    yield (margin if comma else "") + brackets[1]


def _is_nested(value: Any) -> bool:
    """Whether it is a list of more than numbers or words."""
    if isinstance(value, np.ndarray):
        return value.ndim > 1
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], dict | list | tuple | np.ndarray)
    return isinstance(value, Iterator)
