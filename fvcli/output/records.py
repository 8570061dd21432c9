"""Writing fvcli's own HDF5 files: their attributes and their datasets."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import h5py
import numpy as np

from fvcli.output.publish import Output

FORMAT_VERSION = 1
Datasets = dict[str, Any]  # arrays, or lists of strings


def to_json(value: Any) -> str:
    return json.dumps(value, allow_nan=False, default=lambda array: array.tolist())


def attributes(kind: str, model: str, options: dict[str, Any], **more: Any) -> dict[str, Any]:
    head = {"fvcli_kind": kind, "format_version": FORMAT_VERSION, "model_fingerprint": model}
    return {**head, "options": to_json(options), **more}


class _Forgiving:
    """A file whose first error is kept for later: HDF5 cannot close cleanly after a failed write."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            try:
                return getattr(self._file, name)(*arguments)
            except OSError as error:
                self.error = self.error or error
                return 0

        return call


@contextmanager
def hdf5_writer(file: IO[bytes], attrs: dict[str, Any], datasets: Datasets) -> Iterator[h5py.File]:
    forgiving = _Forgiving(file)
    try:
        # The 1.8 format has checksums and large attributes, and every reader knows it.
        with h5py.File(forgiving, "w", libver=("v108", "v108")) as hdf5:
            hdf5.attrs.update(sorted(attrs.items()))
            for name, values in datasets.items():
                dtype = h5py.string_dtype() if isinstance(values, list) else None
                hdf5.create_dataset(name, data=np.array(values, dtype), track_times=False)
            yield hdf5
    finally:
        if forgiving.error:
            raise forgiving.error


def write_record(output: Output, attrs: dict[str, Any], datasets: Datasets) -> None:
    with output.publish() as file, hdf5_writer(file, attrs, datasets):
        pass


def write_json(output: Output, value: Any) -> None:
    """Indented, with each list of numbers on one line."""
    with output.publish() as file:
        file.write(_indented(json.loads(to_json(value)), "\n").encode() + b"\n")


def _indented(value: Any, margin: str) -> str:
    inner = margin + "  "
    if isinstance(value, dict) and value:
        lines = (f"{inner}{json.dumps(key)}: {_indented(part, inner)}" for key, part in value.items())
        return "{" + ",".join(lines) + margin + "}"
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return "[" + ",".join(inner + _indented(part, inner) for part in value) + margin + "]"
    return json.dumps(value)
