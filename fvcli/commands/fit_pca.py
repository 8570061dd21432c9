"""fit-pca: the principal axes of vectors, for reduce."""

from __future__ import annotations

import logging

import numpy as np

from fvcli.core.mixture import digest
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.inputs.opening import InputOptions
from fvcli.kinds.pca import save_pca
from fvcli.kinds.vectors import Vectors, open_vectors
from fvcli.output.records import attributes, to_json
from fvcli.output.scratch import scratch_for
from fvcli.passes.pca import Centred, leading_eigenvectors, projection_tiles, projection_weights

log = logging.getLogger("fvcli")


def fit_pca(
    job: Job, file: str, dims: int, reading: InputOptions, *, whiten: float = 0.0, rotate: bool = False
) -> None:
    """Each axis is divided by its deviation to the power `whiten`: 0 is no whitening, and 1 is in full."""
    vectors = open_vectors(job.files, file).choose(job.files, reading)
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
    with scratch_for(output, vectors.length, np.dtype("f4")) as scratch:
        for column, tile in projection_tiles(centred, weights, machine):
            scratch.write(0, column, tile)
        save_pca(output, attrs, datasets, scratch.pieces(dims))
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
