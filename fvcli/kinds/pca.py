"""The file that fit-pca writes, and reduce reads."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fvcli.containers.arrays import Container, Stored
from fvcli.containers.files import Files
from fvcli.containers.recorded import kind_of, numbers, recorded
from fvcli.containers.source import DAMAGED, reading
from fvcli.core.options import with_defaults
from fvcli.errors import FvError
from fvcli.output.publish import Output
from fvcli.output.records import Datasets, hdf5_writer


@dataclass(frozen=True)
class Pca:
    """It reduces a vector v to projection @ (v - mean)."""

    fingerprint: str
    mean: np.ndarray  # (F,)
    projection: Stored  # (d, F): it can be larger than the memory, so it stays in the file
    rotated: bool
    model: str  # these two are those of the vectors that it was fitted on
    vector_options: dict[str, Any]

    @property
    def file(self) -> str:
        return self.projection.source.name

    @property
    def dims(self) -> int:
        return self.projection.shape[0]


def save_pca(
    output: Output, attrs: dict[str, Any], datasets: Datasets, projection: Iterable[np.ndarray]
) -> None:
    """The `datasets` are the mean and the variances. The `projection` comes a few rows at a time."""
    shape = (len(datasets["variances"]), len(datasets["mean"]))
    with output.publish() as file, hdf5_writer(file, attrs, datasets) as hdf5:
        stored = hdf5.create_dataset("projection", shape, np.float32, track_times=False)
        start = 0
        for piece in projection:
            stored[start : start + len(piece)] = piece
            start += len(piece)


def load_pca(files: Files, path: str) -> Pca:
    container = files.open_whole(path)
    with reading(container.source.name):
        kind = kind_of(container)
        if kind != "pca":
            cause = f"it is a {kind} file, not a PCA" if kind else "it is not a PCA of fvcli's"
            raise FvError(cause, "Make one from vectors with fit-pca.")
        return _read_pca(container)


def _read_pca(container: Container) -> Pca:
    mean = numbers(container, "mean")
    projection = container.array("projection")
    if not projection or not projection.size or mean.ndim != 1 or projection.shape[1:] != mean.shape:
        raise FvError("its mean and its projection do not fit", DAMAGED)
    attrs = container.attributes
    if not {"pca_fingerprint", "model_fingerprint"} <= attrs.keys():
        raise FvError("it lacks its fingerprints", DAMAGED)
    return Pca(
        attrs["pca_fingerprint"],
        mean,
        projection,
        rotated=bool(recorded(container, "report").get("rotated")),
        model=attrs["model_fingerprint"],
        vector_options=with_defaults(recorded(container, "options")),
    )


def describe(container: Container) -> dict[str, Any]:
    pca = _read_pca(container)
    return {"pca_fingerprint": pca.fingerprint, "input_length": len(pca.mean), "dimensions": pca.dims}
