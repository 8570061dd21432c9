"""Estimating the exact or the empirical information, by which a recipe then whitens its scores."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from fvcli.core import information, quadrature
from fvcli.core.moments import Rows
from fvcli.core.vectors import Recipe
from fvcli.engine import plan
from fvcli.engine.executor import Machine
from fvcli.errors import UsageError
from fvcli.inputs.catalog import Catalog
from fvcli.progress import progress

log = logging.getLogger("fvcli")
PROMISED_ERROR = 5e-4


def with_information(recipe: Recipe, reference: Catalog | None, machine: Machine) -> Recipe:
    """`recipe`, with the whitener that its options call for, if they call for one."""
    options = recipe.options
    mixture = recipe.model.mixture
    if (options.information == "empirical") != bool(reference):
        remedy = "Give both. Use one reference, such as the training set, for all vectors."
        raise UsageError("--information empirical and --reference go together", remedy)
    if not options.estimated or (mixture.components == 1 and not reference):  # that closed form is exact
        return recipe
    with machine.local.executor(information.bytes_needed(recipe)):
        return _empirical(recipe, reference) if reference else _exact(recipe)


def _empirical(recipe: Recipe, reference: Catalog) -> Recipe:
    model = recipe.model
    reference.require_for(model)
    blocks = plan.pooled_blocks(plan.whole(reference.items), model.input_dims)
    pieces = (model.prepare(rows, double=True) for block in blocks for rows in block.pieces())
    with progress("information", reference.rows) as advance:
        whitener = information.inverse_root(information.second_moment(recipe, _counted(pieces, advance)))
    return replace(recipe, whitener=whitener, reference=reference.fingerprint(named=False))


def _exact(recipe: Recipe) -> Recipe:
    """By quadrature, in two halves, whose difference shows the error."""
    mixture = recipe.model.mixture
    count = information.node_count(mixture)
    with progress("information", count) as advance:
        halves = [quadrature.nodes(mixture, count, half) for half in (0, 1)]
        first, second = (information.second_moment(recipe, _counted(half, advance)) for half in halves)
    whitener = information.inverse_root((first + second) / 2)
    error = information.sampling_error(whitener, (first - second) / 2)
    if error > PROMISED_ERROR:
        log.warning("the exact information is sampled, which moves a vector by about %.2g%%", 100 * error)
    return replace(recipe, whitener=whitener)


def _counted(pieces: Iterable[Rows], advance: Callable[[int], object]) -> Iterator[Rows]:
    for rows in pieces:
        yield rows
        advance(len(rows.values))
