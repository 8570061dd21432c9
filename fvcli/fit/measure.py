"""What a fit measures beside its mixture: the principal axes of the rows, and the softening."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from fvcli.batch import Rows
from fvcli.engine import plan
from fvcli.engine.executor import Machine, over_blocks
from fvcli.engine.memory import task_bytes
from fvcli.errors import FvError
from fvcli.fit.options import FitOptions
from fvcli.io.read.catalog import Catalog
from fvcli.mixture.model import Model
from fvcli.mixture.moments import Moments, total
from fvcli.mixture.preprocess import Preprocess, principal_axes
from fvcli.mixture.softening import Softening

MAX_DIMS = 8192
# How many D x D matrices exist at once: in the running sum, in a task and its queue, and in LAPACK's solver.
SUM_MATRICES = 2
TASK_MATRICES = 4
SOLVER_MATRICES = 6
MAX_ITEMS = 128
MAX_ROWS, MAX_VALUES = 8192, 1 << 22  # of the whole sample


def fit_preprocess(
    catalog: Catalog, blocks: list[plan.Block], dims: int, options: FitOptions, machine: Machine
) -> Preprocess:
    steps = Preprocess(bool(options.root), arcsinh=options.arcsinh)
    if options.pca:
        if not options.pca <= dims <= MAX_DIMS:
            cause = f"--pca takes data of {options.pca} to {MAX_DIMS} dimensions, and this has {dims}"
            raise FvError(cause, "Change --pca, or check --layout.")
        matrix = 8 * dims * dims
        machine.admit(SOLVER_MATRICES * matrix)
        needed = task_bytes(dims, 0) + TASK_MATRICES * matrix
        with machine.executor(needed, catalog.sources, held=SUM_MATRICES * matrix) as executor:
            moments = total(over_blocks(executor, partial(_covariance, steps), blocks, "PCA"))
            if not (moments.mass[0] and np.isfinite(moments.scatter).all()):
                raise FvError("the data has no finite covariance", "Check its scale, and any --weights.")
            # Inside the executor, BLAS has one thread, and so gives the same bytes on any machine.
            projection, origin = principal_axes(moments, options.pca, options.whiten)
        steps = replace(steps, projection=projection, origin=origin)
    return replace(steps, positions=options.positions)


def _covariance(steps: Preprocess, block: plan.Block) -> Moments:
    return total(Moments.of_rows(steps.apply(rows, double=True), full=True) for rows in block.pieces())


def with_softening(model: Model, catalog: Catalog, seed: int) -> Model:
    """It rests on the data and the preprocessing alone, so every shard and every K finds the same."""
    random = np.random.default_rng([seed, 2])
    items = [item for item in catalog.items if item.rows]
    chosen = np.sort(random.permutation(len(items))[:MAX_ITEMS])
    rows_each = max(min(MAX_ROWS, MAX_VALUES // model.input_dims) // len(chosen), 2)
    samples = []
    for place in chosen:
        (span,) = plan.sample(plan.whole([items[place]]), rows_each, random)
        rows = Rows.join([model.prepare(piece.read(), double=True) for piece in span.pieces()])
        counted = rows.values if rows.weights is None else rows.values[rows.weights > 0]
        samples.append(counted.astype(np.float64))
    if not any(map(len, samples)):
        return model
    return replace(model, softening=Softening.measure(samples, model.constant))
