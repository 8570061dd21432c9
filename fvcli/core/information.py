"""The Fisher information beyond its closed form: C = E[f f'] for one row's closed-form vector f."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from fvcli.core.mixture import Mixture
from fvcli.core.moments import Rows
from fvcli.core.vectors import Recipe
from fvcli.errors import FvError

MOST_ENTRIES = 4096  # of a vector whose full information is estimated
SLICE_VALUES = 1 << 20
NEGLIGIBLE = 1e-10  # of the largest eigenvalue


def check_size(recipe: Recipe, memory: int) -> None:
    length, remedy = recipe.cell_length, "Add --diagonal to use its diagonal, or choose fewer --parts."
    if recipe.options.diagonal:
        return
    if length > MOST_ENTRIES:
        raise FvError(f"the information would be {length} x {length}; the limit is {MOST_ENTRIES}", remedy)
    needed = 5 * 8 * length**2  # the matrix, its eigenvectors and LAPACK's workspace
    if needed > memory:
        raise FvError(f"a {length} x {length} information needs --memory {-(-needed >> 20)}M", remedy)


def node_count(mixture: Mixture) -> int:
    """The quadrature points for the exact information: fewer for long vectors, where each costs more."""
    return min(max(2**27 // mixture.length, 2**16), 2**18, 2**22 // mixture.dims * mixture.components)


def second_moment(recipe: Recipe, batches: Iterable[Rows]) -> np.ndarray:
    """The weighted mean of f f' over the rows, or its diagonal."""
    mixture, length, diagonal = recipe.model.mixture, recipe.cell_length, recipe.options.diagonal
    step = max(SLICE_VALUES // mixture.length, 1)
    sums, weight = np.zeros(length if diagonal else (length, length)), 0.0
    for batch in batches:
        for start in range(0, len(batch.values), step):
            rows = batch.take(slice(start, start + step))
            scores = recipe.select(mixture.row_scores(rows.values.astype(np.float64)))
            if rows.weights is not None:
                scores *= np.sqrt(rows.weights)[:, None]
            sums += np.einsum("nf,nf->f", scores, scores) if diagonal else scores.T @ scores
        weight += batch.total
    if not weight:
        raise FvError(
            "the reference holds no descriptors", "Give --reference some, such as the training set."
        )
    return sums / weight


def inverse_root(information: np.ndarray) -> np.ndarray:
    """C^(-1/2), leaving out the directions in which the score does not vary."""
    values, vectors = np.linalg.eigh(information) if information.ndim == 2 else (information, None)
    kept = values > NEGLIGIBLE * values.max()
    roots = np.where(kept, values, np.inf) ** -0.5
    return roots if vectors is None else (vectors * roots) @ vectors.T
