"""The Fisher information beyond its closed form: C = E[f f'] for one row's closed-form vector f."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from fvcli.batch import Rows
from fvcli.encode.recipe import Recipe
from fvcli.engine import plan
from fvcli.engine.executor import Machine
from fvcli.errors import FvError, UsageError
from fvcli.io.read.catalog import Catalog
from fvcli.mixture import quadrature
from fvcli.mixture.base import Mixture
from fvcli.progress import progress

MAX_ENTRIES = 4096  # of a vector whose full information is estimated
TILE_VALUES = 1 << 20  # of scores, held at once
NEGLIGIBLE = 1e-10  # of the largest eigenvalue
log = logging.getLogger("fvcli")
PROMISED_ERROR = 5e-4


def bytes_needed(recipe: Recipe) -> int:
    """The memory that estimating takes. A matrix past the limit is refused."""
    length = recipe.cell_length
    scores = 8 * 8 * max(TILE_VALUES, recipe.model.mixture.length)  # a tile of them, and its temporaries
    if recipe.options.diagonal:
        return scores
    if length > MAX_ENTRIES:
        cause = f"the information would be {length} x {length}; the limit is {MAX_ENTRIES}"
        raise FvError(cause, "Add --diagonal to use its diagonal, or choose fewer --parts.")
    # Two halves, their mean, its eigenvectors and LAPACK's workspace.
    return scores + 7 * 8 * length**2


def node_count(mixture: Mixture) -> int:
    """The quadrature points for the exact information: fewer for long vectors, where each costs more."""
    affordable = min(max(2**27 // mixture.length, 2**16), 2**18)
    held_at_once = 2**22 // mixture.dims  # every component uses the same points
    return min(affordable, held_at_once * mixture.components)


def second_moment(recipe: Recipe, pieces: Iterable[Rows]) -> np.ndarray:
    """The weighted mean of f f' over the rows, (F, F), or its diagonal."""
    mixture = recipe.model.mixture
    length = recipe.cell_length
    diagonal = recipe.options.diagonal
    step = max(TILE_VALUES // mixture.length, 1)
    sums = np.zeros(length if diagonal else (length, length))
    weight = 0.0
    for piece in pieces:
        for start in range(0, len(piece.values), step):
            rows = piece.take(slice(start, start + step))
            scores = recipe.select(mixture.row_scores(rows.values.astype(np.float64)))
            if rows.weights is not None:
                scores *= np.sqrt(rows.weights)[:, None]
            sums += np.einsum("nf,nf->f", scores, scores) if diagonal else scores.T @ scores
        weight += piece.total
    if not weight:
        remedy = "Give --reference some, such as the training set."
        raise FvError("the reference holds no descriptors", remedy)
    return sums / weight


def sampling_error(whitener: np.ndarray, deviation: np.ndarray) -> float:
    """The relative error of a typical whitened vector, when the information C is off by `deviation`.

    Whitened, C is 1 + E with E = W deviation W. Its inverse root is about 1 - E / 2, and that moves a
    vector of random direction by |E| / (2 sqrt(F)).
    """
    relative = whitener @ deviation @ whitener if whitener.ndim == 2 else whitener**2 * deviation
    return float(np.linalg.norm(relative) / (2 * np.sqrt(len(whitener))))


def inverse_root(information: np.ndarray) -> np.ndarray:
    """C^(-1/2), leaving out the directions in which the score does not vary."""
    values, vectors = np.linalg.eigh(information) if information.ndim == 2 else (information, None)
    kept = values > NEGLIGIBLE * values.max()
    roots = np.where(kept, values, np.inf) ** -0.5
    return roots if vectors is None else (vectors * roots) @ vectors.T


def with_information(recipe: Recipe, reference: Catalog | None, machine: Machine) -> Recipe:
    """`recipe`, with the whitener that its options call for, if they call for one."""
    options = recipe.options
    mixture = recipe.model.mixture
    if (options.information == "empirical") != bool(reference):
        remedy = "Give both. Use one reference, such as the training set, for all vectors."
        raise UsageError("--information empirical and --reference go together", remedy)
    if not options.estimated or (mixture.components == 1 and not reference):  # that closed form is exact
        return recipe
    with machine.local.executor(bytes_needed(recipe)):
        return _empirical(recipe, reference) if reference else _exact(recipe)


def _empirical(recipe: Recipe, reference: Catalog) -> Recipe:
    model = recipe.model
    model.check(reference)
    blocks = plan.pooled_blocks(plan.whole(reference.items), model.input_dims)
    pieces = (model.prepare(rows, double=True) for block in blocks for rows in block.pieces())
    with progress("information", reference.rows) as advance:
        whitener = inverse_root(second_moment(recipe, _counted(pieces, advance)))
    return replace(recipe, whitener=whitener, reference=reference.fingerprint(named=False))


def _exact(recipe: Recipe) -> Recipe:
    """By quadrature, in two halves, whose difference shows the error."""
    mixture = recipe.model.mixture
    count = node_count(mixture)
    with progress("information", count) as advance:
        halves = [quadrature.nodes(mixture, count, half) for half in (0, 1)]
        first, second = (second_moment(recipe, _counted(half, advance)) for half in halves)
    whitener = inverse_root((first + second) / 2)
    error = sampling_error(whitener, (first - second) / 2)
    if error > PROMISED_ERROR:
        log.warning("the exact information is sampled, which moves a vector by about %.2g%%", 100 * error)
    return replace(recipe, whitener=whitener)


def _counted(pieces: Iterable[Rows], advance: Callable[[int], object]) -> Iterator[Rows]:
    for rows in pieces:
        yield rows
        advance(len(rows.values))
