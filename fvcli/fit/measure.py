"""What a fit measures beside its mixture: the principal axes of the rows, and the softening."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain, islice

import numpy as np

from fvcli.batch import Rows
from fvcli.engine import plan
from fvcli.engine.executor import Executor, one_blas_thread
from fvcli.errors import FvError
from fvcli.fit.options import FitOptions
from fvcli.fit.passes import Passes
from fvcli.io.read.catalog import Catalog
from fvcli.mixture.model import Model
from fvcli.mixture.preprocess import Preprocess, principal_axes
from fvcli.mixture.softening import Softening

MAX_PCA_DIMS = 8192
SOLVER_MATRICES = 6  # of D x D, in LAPACK's eigenvalue solver
# The axes come from a sample of this many rows, or of so many for each column if that is more.
PCA_ROWS = 1 << 18
PCA_ROWS_PER_COLUMN = 256

# The sample on which the softening is measured.
MAX_ITEMS = 128
MAX_ROWS, MAX_VALUES = 8192, 1 << 22
TASK_ROWS = 512


def fit_preprocess(passes: Passes, options: FitOptions) -> Preprocess:
    steps = Preprocess(bool(options.root), arcsinh=options.arcsinh)
    if options.pca:
        dims = passes.input_dims
        if not options.pca <= dims <= MAX_PCA_DIMS:
            cause = f"--pca takes data of {options.pca} to {MAX_PCA_DIMS} dimensions, and this has {dims}"
            raise FvError(cause, "Change --pca, or check --layout.")
        passes.machine.admit(SOLVER_MATRICES * 8 * dims * dims)
        count = max(PCA_ROWS, PCA_ROWS_PER_COLUMN * dims)
        if any(span.item.fields.weights for span in passes.spans):  # a sample could miss the rows that count
            count = sum(span.rows for span in passes.spans)
        moments = passes.covariance(steps, count, np.random.default_rng([options.seed, 3]))
        if not (moments.mass[0] and np.isfinite(moments.scatter).all()):
            raise FvError("the data has no finite covariance", "Check its scale, and any --weights.")
        with one_blas_thread():
            projection, origin = principal_axes(moments, options.pca, options.whiten)
        steps = replace(steps, projection=projection, origin=origin)
    return replace(steps, positions=options.positions)


def with_softening(model: Model, catalog: Catalog, seed: int, executor: Executor) -> Model:
    """It rests on the data and the preprocessing alone, so every shard and every K finds the same."""
    random = np.random.default_rng([seed, 2])
    items = [item for item in catalog.items if item.rows]
    chosen = np.sort(random.permutation(len(items))[:MAX_ITEMS])
    rows_each = max(min(MAX_ROWS, MAX_VALUES // model.input_dims) // len(chosen), 2)
    spans = [plan.sample(plan.whole([items[place]]), rows_each, random)[0] for place in chosen]

    def read(span: plan.Span) -> np.ndarray:
        rows = Rows.join([model.prepare(piece.read(), double=True) for piece in span.pieces()])
        counted = rows.values if rows.weights is None else rows.values[rows.weights > 0]
        return counted.astype(np.float64)

    parts = [list(span.parts(TASK_ROWS)) for span in spans]
    found = executor.map(read, chain.from_iterable(parts))
    samples = [np.concatenate(list(islice(found, len(own)))) for own in parts]
    if not any(map(len, samples)):
        return model
    return replace(model, softening=Softening.measure(samples, model.constant))
