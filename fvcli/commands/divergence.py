"""divergence: compare two models of the same descriptors."""

from __future__ import annotations

from dataclasses import astuple
from typing import Any

import numpy as np

from fvcli.core.divergence import kullback_leibler, quadratic_form
from fvcli.core.model import Model
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.kinds.model import load_model
from fvcli.output.records import write_json
from fvcli.progress import progress


def divergence(job: Job, first: str, second: str, samples: int = 100_000, seed: int = 0) -> None:
    models = load_model(job.files, first), load_model(job.files, second)
    write_json(job.start(), _compare(*models, samples, seed))


def _compare(first: Model, second: Model, samples: int, seed: int) -> dict[str, Any]:
    p, q = first.mixture, second.mixture
    if p.dims != q.dims:
        raise FvError(
            f"the models have {p.dims} and {q.dims} dimensions", "Compare models of the same descriptors."
        )
    if p.discrete != q.discrete:
        raise FvError(
            "a model of counts and one of real numbers have no divergence", "Compare models of one family."
        )
    if not all(map(np.array_equal, astuple(first.preprocess), astuple(second.preprocess))):
        remedy = "Fit the second from the first with --init, which keeps the preprocessing."
        raise FvError("the models differ in --root, --pca or --positions, so their spaces differ", remedy)
    with progress("divergence", 2 * samples, "points") as advance:
        result = kullback_leibler(p, q, samples, seed, advance)
        return result | {
            "quadratic": None if result["kl"] is None else quadratic_form(p, q, samples, advance)
        }
