"""fit-classifier: logistic regression on the vectors, or on their kernel when that is smaller."""

from __future__ import annotations

import logging

import numpy as np
from threadpoolctl import threadpool_limits

from fvcli.core.classifier import FOLDS, STRENGTHS, Classifier, fit_logistic, kernel_features
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.inputs.labels import sort_labels
from fvcli.inputs.opening import InputOptions
from fvcli.kinds.classifier import save_classifier
from fvcli.kinds.vectors import Vectors, open_vectors
from fvcli.passes.products import square_kernel
from fvcli.progress import progress

log = logging.getLogger("fvcli")


def fit_classifier(job: Job, file: str, reading: InputOptions, c: float | None = None, seed: int = 0) -> None:
    vectors = open_vectors(job.files, file).choose(job.files, reading)
    output = job.start()
    save_classifier(output, _fit(vectors, c, seed, job.machine))


def _fit(vectors: Vectors, c: float | None, seed: int, machine: Machine) -> Classifier:
    if not vectors.labels:
        raise FvError(f"{vectors.file}: its vectors have no labels", "Add --labels FILE.")
    classes = sort_labels(vectors.labels)
    if len(classes) < 2:
        raise FvError(
            f"{vectors.file}: every item has the label {classes[0]!r}", "A classifier needs two classes."
        )
    numbers = {label: i for i, label in enumerate(classes)}
    targets, count = np.array([numbers[label] for label in vectors.labels]), len(vectors.rows)
    primal_bytes, dual_bytes = 16 * count * vectors.length, 40 * count * count
    if min(primal_bytes, dual_bytes) > machine.memory:
        needed = -(-min(primal_bytes, dual_bytes) >> 20)
        cause = f"{count} vectors of length {vectors.length} need --memory {needed}M"
        raise FvError(cause, "Raise --memory, or write them for LIBLINEAR with encode --format libsvm.")
    import sklearn.linear_model  # noqa: F401 (loads SciPy's own BLAS, so that the limit below holds it too)

    with (
        threadpool_limits(1),
        progress("classifier", 1 if c else FOLDS * len(STRENGTHS) + 1, "fits") as advance,
    ):
        if primal_bytes <= dual_bytes:
            features = np.concatenate(list(vectors.blocks()), dtype=np.float64)
            coefficients, intercepts, report = fit_logistic(features, targets, c, seed, advance)
        else:
            features, lengths = kernel_features(square_kernel(vectors, machine))
            reduced, intercepts, report = fit_logistic(features.copy(), targets, c, seed, advance)
            duals, coefficients, start = (
                (reduced / lengths) @ features.T,
                np.zeros((len(classes), vectors.length)),
                0,
            )
            for block in vectors.blocks():
                coefficients += duals[:, start : start + len(block)] @ block
                start += len(block)
    held_out = report.get("cross_validated_accuracy")
    checked = "" if held_out is None else f", cross-validated accuracy {held_out:.1%}"
    log.info("%d classes from %d vectors: C = %.3g%s", len(classes), count, report["c"], checked)
    return Classifier(tuple(classes), coefficients, intercepts, vectors.model, vectors.options or {}, report)
