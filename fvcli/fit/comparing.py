"""divergence: compare two models of the same descriptors."""

from __future__ import annotations

from dataclasses import astuple

import numpy as np

from fvcli.engine.job import Job
from fvcli.errors import FvError, listing
from fvcli.io.write.records import write_json
from fvcli.mixture.divergence import divergence_bytes, kullback_leibler, quadratic_form
from fvcli.mixture.file import load_model
from fvcli.mixture.model import Model
from fvcli.progress import progress


def divergence(job: Job, first: str, second: str, samples: int = 100_000, seed: int = 0) -> None:
    models = load_model(job.files, first), load_model(job.files, second)
    output = job.start()
    _require_one_space(*models)
    p, q = (model.mixture for model in models)
    job.machine.admit(divergence_bytes(p, q, samples))
    with progress("divergence", 2 * samples, "points") as advance:
        result = kullback_leibler(p, q, samples, seed, advance)
        result["quadratic"] = None if result["kl"] is None else quadratic_form(p, q, samples, advance)
    write_json(output, result)


def _require_one_space(first: Model, second: Model) -> None:
    if first.mixture.dims != second.mixture.dims:
        cause = f"the models have {first.mixture.dims} and {second.mixture.dims} dimensions"
        raise FvError(cause, "Compare models of the same descriptors.")
    if first.mixture.discrete != second.mixture.discrete:
        cause = "a model of counts and one of real numbers have no divergence"
        raise FvError(cause, "Compare models of one family.")
    if not all(map(np.array_equal, astuple(first.preprocess), astuple(second.preprocess))):
        remedy = "Fit the second from the first with --init, which keeps the preprocessing."
        raise FvError(
            "the models differ in --arcsinh, --root, --pca or --positions, so their spaces differ", remedy
        )
    if first.columns != second.columns and set(first.columns) & set(second.columns):
        cause = f"the models have the columns {listing(first.columns)} and {listing(second.columns)}"
        raise FvError(cause, "Fit both with the same --columns, or the second from the first with --init.")
