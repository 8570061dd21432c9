"""fit-pca, and the file that it writes for reduce."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from fvcli.digest import digest
from fvcli.encode.options import with_defaults
from fvcli.encode.vectors import Vectors
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.io.arrays import Container, Stored
from fvcli.io.containers import kind_of, numbers, recorded
from fvcli.io.read.files import Files
from fvcli.io.source import DAMAGED, reading
from fvcli.io.stages import Stages
from fvcli.io.write.records import attributes, to_json
from fvcli.io.write.result import Layout, Result, write_result
from fvcli.io.write.scratch import scratch_for
from fvcli.search.pca import Centred, leading_eigenvectors, projection_tiles, projection_weights

log = logging.getLogger("fvcli")


@dataclass(frozen=True)
class Pca:
    """It reduces a vector v to projection @ (v - mean)."""

    fingerprint: str
    mean: np.ndarray  # (F,)
    projection: Stored  # (d, F): it can be larger than the memory, so it stays in the file
    rotated: bool
    model: str  # these two are those of the vectors that it was fitted on
    vector_options: dict[str, Any]
    stages: Stages

    @property
    def file(self) -> str:
        return self.projection.source.name

    @property
    def dims(self) -> int:
        return self.projection.shape[0]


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
        stages=Stages.of(container),
    )


def describe(container: Container) -> dict[str, Any]:
    pca = _read_pca(container)
    return {"pca_fingerprint": pca.fingerprint, "input_length": len(pca.mean), "dimensions": pca.dims}


def fit_pca(job: Job, vectors: Vectors, dims: int, *, whiten: float = 0.0, rotate: bool = False) -> None:
    """Each axis is divided by its deviation to the power `whiten`: 0 is no whitening, and 1 is in full."""
    if (empty := vectors.table.is_empty).any():  # their zeros would make an axis of their own
        vectors = vectors.part(np.flatnonzero(~empty).tolist())
    _require_enough(vectors, dims)
    output = job.start()
    machine = job.machine.local
    centred = Centred.of(vectors, machine)
    eigenvalues, eigenvectors = leading_eigenvectors(centred, dims, machine)
    weights = projection_weights(centred, eigenvalues, eigenvectors, machine, whiten=whiten, rotate=rotate)

    count = len(vectors.rows)
    kept = float(min(eigenvalues.sum() / centred.scatter, 1))
    attrs = attributes(
        "pca",
        vectors.model,
        vectors.options or {},
        pca_fingerprint=digest(vectors.reduction, centred.mean, eigenvalues, weights),
        report=to_json({"vectors": count, "variance_kept": kept, "whiten": whiten, "rotated": rotate}),
    )
    datasets = {"mean": centred.mean, "variances": eigenvalues / (count - 1)}
    layouts = {"projection": Layout((dims, vectors.length), np.dtype("f4"))}
    with scratch_for(output, vectors.length, np.dtype("f4")) as scratch:
        for column, tile in projection_tiles(centred, weights, machine):
            scratch.write(0, column, tile)
        pieces = ({"projection": rows} for rows in scratch.pieces(dims))
        write_result(output, Result(attrs, datasets, layouts, vectors.stages), pieces)
    remark = "%d axes keep %.1f%% of the variance of %d vectors of length %d"
    log.info(remark, dims, 100 * kept, count, vectors.length)


def _require_enough(vectors: Vectors, dims: int) -> None:
    count = len(vectors.rows)
    if count < 2:
        raise FvError(f"{vectors.file}: one vector has no principal axes", "Fit on more vectors.")
    if dims > vectors.length:
        cause = f"{vectors.file}: its vectors have only {vectors.length} values, and -d is {dims}"
        raise FvError(cause, f"Give -d {min(vectors.length, count - 1)} or less.")
    if dims >= count:  # taking away their mean costs one
        cause = f"{vectors.file}: {count} vectors have at most {count - 1} axes, and -d is {dims}"
        raise FvError(cause, f"Give -d {count - 1} or less, or fit on more vectors.")
