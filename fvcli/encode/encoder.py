"""Items to vectors, a block at a time, within the promised error and the declared memory."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from fvcli.backends.vlad import VladScorer
from fvcli.encode.information import with_information
from fvcli.encode.method import SCORE_VALUES, Method, Sums
from fvcli.encode.options import VectorOptions
from fvcli.encode.recipe import Recipe
from fvcli.engine import plan
from fvcli.engine.executor import Executor, Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError, listing
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.items import Item
from fvcli.io.read.opening import InputOptions
from fvcli.mixture.file import load_model
from fvcli.mixture.model import Model
from fvcli.progress import progress

log = logging.getLogger("fvcli")
# A vector whose estimated relative error is over this is computed again in float64. It is half the promise.
MOST_ERROR = 2.5e-4
BLOCK_VALUES = 1 << 20  # of vectors, in one block's result, unless a single vector is longer
KEPT_BYTES = 24 << 20
HEAVY_BYTES = 32 << 20  # a result larger than this is not computed before there is room to write it


@dataclass
class Encoded:
    """A block's result: its items' vectors or, from part of a long item, that part's sums."""

    vectors: np.ndarray | None = None
    sums: Sums | None = None
    failures: dict[int, FvError] = field(default_factory=dict)  # by place in the block


class Needs(NamedTuple):
    """A job's memory, in bytes."""

    held: int
    task: int
    heavy: bool  # whether results must not wait


@dataclass(frozen=True)
class Encoder:
    method: Method
    dtype: np.dtype  # of the vectors

    @classmethod
    def of(
        cls, model: Model, options: VectorOptions, machine: Machine, reference: Catalog | None = None
    ) -> Encoder:
        return cls.for_recipe(with_information(Recipe(model, options), reference, machine), machine)

    @classmethod
    def for_recipe(cls, recipe: Recipe, machine: Machine) -> Encoder:
        """From a recipe that already has its whitener, if it needs one."""
        backend = machine.backend
        dtype = np.dtype("f8" if backend.double else "f4")
        if recipe.options.sums_offsets:
            return cls(Method(recipe, VladScorer(recipe.mixture), backend.double), dtype)
        if _magnifies_errors(recipe):
            backend = backend.in_double()
        scorer = backend.scorer(recipe.mixture, recipe.temperature)
        return cls(Method(recipe, scorer, double=not scorer.approximate), dtype)

    @property
    def recipe(self) -> Recipe:
        return self.method.recipe

    @property
    def options(self) -> dict[str, Any]:
        """As they are recorded in a file."""
        return self.recipe.recorded

    def check(self, catalog: Catalog) -> None:
        pyramid = any(level != (1, 1) for level in self.recipe.options.pyramid)
        self.recipe.model.check(catalog, positions=pyramid)
        catalog.require_unique_names()
        empty = [repr(item.name) for item in catalog.items if not item.rows]
        if empty:
            log.warning(
                "%d items have no descriptors, and get vectors of zeros: %s", len(empty), listing(empty)
            )

    def blocks(self, catalog: Catalog, items: list[Item]) -> list[plan.Block]:
        """Long items are cut at places that depend on the whole catalog, so a shard cuts them the same."""
        recipe = self.recipe
        dims = recipe.model.input_dims
        # Part of an item sends back all its sums, so it should have read several times as much.
        piece = plan.piece_rows(dims)
        worth_a_part = piece * math.ceil(4 * recipe.options.cells * recipe.mixture.length / (piece * dims))
        most_rows = max(plan.block_rows(catalog.rows, dims), worth_a_part)
        most_items = min(max(BLOCK_VALUES // recipe.length, 1), plan.MOST_BLOCK_ITEMS)
        return plan.cut(plan.whole(items), most_rows, most_items)

    def vectors(
        self, catalog: Catalog, blocks: list[plan.Block], machine: Machine
    ) -> Iterator[tuple[int, np.ndarray]]:
        """The vectors in order, some at a time, with the number of the block that completed them."""
        needs = self._needs(blocks)
        # glibc hands freed memory back once it is twice the largest array freed so far. A piece's arrays pass
        # that, so each piece would fault its pages in again. Freeing one larger array, untouched, stops it.
        np.empty(KEPT_BYTES, np.uint8)
        # An executor keeps results waiting for their turn. Heavy ones go to it a few at a time instead.
        wave = machine.admit(needs.held, needs.task) if needs.heavy else max(len(blocks), 1)
        with (
            machine.executor(needs.task, catalog.sources, held=needs.held) as executor,
            progress("encode", sum(block.rows for block in blocks)) as advance,
        ):
            results = _in_waves(executor, self, blocks, wave, advance)
            for together in _by_item(blocks):
                if _is_part(together[0]):
                    result = self._long_item(together[0].spans[0].item, islice(results, len(together)))
                    if result is None:
                        precise = replace(self, method=self.method.in_float64)
                        again = _in_waves(executor, precise, together, wave)
                        result = precise._long_item(together[0].spans[0].item, again)
                else:
                    result = next(results)
                assert result and result.vectors is not None
                block = together[-1]
                for place, error in result.failures.items():
                    catalog.reject(block.spans[place].item.name, error)
                if result.failures:
                    result.vectors = np.delete(result.vectors, list(result.failures), axis=0)
                yield block.number, result.vectors

    def __call__(self, block: plan.Block) -> Encoded:
        """One task."""
        if _is_part(block):
            try:
                return Encoded(sums=self.method.sums(block.spans[0], range(self.recipe.options.cells)))
            except FvError as error:
                return Encoded(failures={0: error})
        vectors = np.empty((len(block.spans), self.recipe.length), self.dtype)
        failures = {}
        errors = self._first_try(block.spans, vectors).tolist()
        for place, span in enumerate(block.spans):
            if errors[place] <= MOST_ERROR:
                continue
            try:
                if math.isnan(self.method.in_float64.alone(span, vectors[place])):
                    failures[place] = self._overflow(span.item)
            except FvError as error:
                failures[place] = error
        return Encoded(vectors, failures=failures)

    def _first_try(self, spans: list[plan.Span], vectors: np.ndarray) -> np.ndarray:
        """Fill `vectors`, and return their errors. An item that cannot be read has NaN."""
        method = self.method
        errors = np.full(len(spans), np.nan)
        dims = self.recipe.model.input_dims
        for places in _pieces(spans, dims) if method.improvement else _one_by_one(spans):
            own = spans[places]
            try:
                if not own[0].rows:
                    vectors[places] = 0
                    errors[places] = 0
                elif method.improvement and own[0].rows <= plan.piece_rows(dims):
                    errors[places] = method.fused(own, vectors[places])
                else:
                    errors[places] = method.alone(own[0], vectors[places.start])
            except FvError:
                if len(own) > 1:  # the sound ones must get the same bytes as anywhere else
                    for place in range(places.start, places.stop):
                        alone = slice(place, place + 1)
                        errors[alone] = self._first_try(spans[alone], vectors[alone])
        return errors

    def _long_item(self, item: Item, parts: Iterator[Encoded]) -> Encoded | None:
        """Its vector, from the results of its blocks. None if it must be computed again in float64."""
        whole = next(parts)
        for part in parts:
            whole.failures = whole.failures or part.failures
            if whole.sums and part.sums:
                whole.sums.add(part.sums)
        vectors = np.empty((1, self.recipe.length), self.dtype)
        if whole.failures or not whole.sums:
            return Encoded(vectors, failures=whole.failures)
        error = self.method.finish(whole.sums, vectors[0])
        if self.method.scorer.approximate and not error <= MOST_ERROR:
            return None
        return Encoded(vectors, failures={0: self._overflow(item)} if math.isnan(error) else {})

    def _overflow(self, item: Item) -> FvError:
        cause = f"{item.place}: it is so far from the model that its vector overflows {self.dtype}"
        return FvError(cause, "Check its units, or try --precision double.")

    def _needs(self, blocks: list[plan.Block]) -> Needs:
        recipe = self.recipe
        score = recipe.mixture.length
        all_scores = recipe.options.cells * score
        most_items = max((len(block.spans) for block in blocks), default=0)
        result = most_items * recipe.length * self.dtype.itemsize
        held = result  # the one being written
        if any(map(_is_part, blocks)):
            part = 2 * 8 * all_scores  # scores and their errors
            held += 2 * part + result  # a long item's sums so far, its last part, and its vector
            result = max(result, part)
        heavy = result > HEAVY_BYTES
        # One item's piece exists as read, as prepared and in its cells, at most in float64.
        dims = max(recipe.model.input_dims, recipe.mixture.dims)
        piece = 3 * 8 * plan.piece_rows(dims) * dims
        if self.method.improvement:
            # Short items exist as read and as joined, and may be prepared. Each row may have a weight.
            arrays = (block.spans[0].item.fields.descriptors.array for block in blocks)
            per_value = 2 * max((array.dtype.itemsize for array in arrays), default=0)
            if recipe.model.constant or recipe.model.preprocess.changes_rows:
                per_value += 2 * (8 if self.method.double else 4)
            most_rows = min(max((block.rows for block in blocks), default=0), _joined_rows(dims))
            piece = max(piece, most_rows * (dims * per_value + 64))
        # Some cells' sums and the scores added to them, each with errors; and one cell as it is finished.
        sums = 4 * min(all_scores, max(SCORE_VALUES, score)) + 4 * score
        work = piece + 8 * sums + self.method.scorer.task_bytes
        return Needs(held, task=work + result * (1 if heavy else 3), heavy=heavy)


def open_encoder(
    job: Job, model: str, options: VectorOptions, reference: Sequence[str], reading: InputOptions
) -> Encoder:
    """From the files that a command names. The `reference` has the inputs' axes, and none of their names."""
    axes = reading.for_other_items()
    catalog = job.catalog(reference, axes, row_labels=True) if reference else None
    return Encoder.of(load_model(job.files, model, centres=options.vlad), options, job.machine, catalog)


def _magnifies_errors(recipe: Recipe) -> bool:
    """Whether float32 would miss the promise for nearly every item, so that it is not worth a try."""
    options = recipe.options
    # Without the weights part, a component that the item barely touches is all error, and is scaled up to 1.
    scales_components = options.norm == "intra" and "weights" not in options.parts
    # A posterior of 2^-29 is left out. Its square root is 4e-5, but its cube root is 1e-3.
    return recipe.whitener is not None or scales_components or options.power < 0.5


def _is_part(block: plan.Block) -> bool:
    """Whether it holds only part of an item."""
    span = block.spans[0]
    return span.rows < span.item.rows


def _by_item(blocks: list[plan.Block]) -> Iterator[list[plan.Block]]:
    """Each block alone, but the blocks of a long item together."""
    together = []
    for block in blocks:
        together.append(block)
        if block.spans[-1].closes_item:
            yield together
            together = []


def _joined_rows(dims: int) -> int:
    """The most rows in a piece of short items. Each piece holds the GIL for a while, so it is large."""
    return min(2 * plan.PIECE_VALUES // dims, 4 * plan.PIECE_ROWS)


def _pieces(spans: list[plan.Span], dims: int) -> Iterator[slice]:
    """The places of whole items: short ones that together make a piece, and any other alone."""
    longest = plan.piece_rows(dims)
    start = 0
    room = 0
    dtype = None  # joining rows of two types would change one of them
    for place, span in enumerate(spans):
        item = span.item
        short = 0 < item.rows <= longest
        own_dtype = item.fields.descriptors.array.dtype
        if not (short and item.rows <= room and own_dtype == dtype):
            if place:
                yield slice(start, place)
            start = place
            room = _joined_rows(dims) if short else 0
            dtype = own_dtype
        room -= item.rows
    yield slice(start, len(spans))


def _one_by_one(spans: list[plan.Span]) -> Iterator[slice]:
    return (slice(place, place + 1) for place in range(len(spans)))


def _in_waves(
    executor: Executor,
    encoder: Encoder,
    blocks: list[plan.Block],
    wave: int,
    advance: Callable[[int], object] = lambda rows: None,
) -> Iterator[Encoded]:
    """Each block's result, with no more than `wave` blocks handed to the executor at once."""
    for start in range(0, len(blocks), wave):
        own = blocks[start : start + wave]
        for block, result in zip(own, executor.map(encoder, own), strict=True):
            advance(block.rows)
            yield result
