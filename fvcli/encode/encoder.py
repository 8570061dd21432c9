"""Items to vectors, a block at a time, within the promised error and the declared memory."""

from __future__ import annotations

import logging
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, groupby, islice
from typing import Any, NamedTuple

import numpy as np

from fvcli.backends.encoder import BatchEncoder, BatchLimits, CellSums
from fvcli.backends.scorer import Scorer
from fvcli.batch import Batch, Rows
from fvcli.encode.information import with_information
from fvcli.encode.options import VectorOptions
from fvcli.encode.recipe import Recipe
from fvcli.engine import plan
from fvcli.engine.executor import Executor, Machine
from fvcli.errors import FvError, listing
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.items import Item
from fvcli.io.source import MachineError
from fvcli.mixture.model import Model
from fvcli.progress import progress

log = logging.getLogger("fvcli")
# A vector whose estimated relative error is over this is computed again in float64. It is half the promise.
MAX_ERROR = 2.5e-4
KEPT_BYTES = 24 << 20
HEAVY_BYTES = 32 << 20  # a result larger than this is not computed before there is room to write it


@dataclass
class Encoded:
    """A block's result: its items' vectors or, from part of a long item, that part's sums."""

    vectors: np.ndarray | None = None
    sums: CellSums | None = None
    failures: dict[int, FvError] = field(default_factory=dict)  # by place in the block


class SharedBlock(plan.Block):
    """The items of one shard, from a block that also holds another shard's."""

    whole: plan.Block
    first: int  # the place of its own first item there


class Needs(NamedTuple):
    """A job's memory, in bytes."""

    held: int
    task: int
    heavy: bool  # whether results must not wait


@dataclass(frozen=True)
class Encoder:
    batches: BatchEncoder
    dtype: np.dtype  # of the vectors
    checks_rows: bool = False  # in a long item's second try, which must name a value that is not finite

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
        return cls(backend.encoder(recipe), dtype)

    @property
    def recipe(self) -> Recipe:
        return self.batches.recipe

    @property
    def exact_scorer(self) -> Scorer:
        """What gives the recipe's posteriors and scores in float64."""
        return self.batches.in_float64.scorer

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
        if self.batches.depends_on_batch:
            limits = self.batches.limits(_widest_type(catalog.items))
            return _within(plan.cut(plan.whole(catalog.items), limits.rows, limits.items), items)
        recipe = self.recipe
        dims = recipe.model.input_dims
        # Part of an item sends back all its sums, so it should have read several times as much.
        piece = plan.piece_rows(dims)
        worth_a_part = piece * math.ceil(4 * recipe.options.cells * recipe.mixture.length / (piece * dims))
        part_rows = max(plan.block_rows(catalog.rows, dims), worth_a_part)
        max_rows = plan.block_rows(sum(item.rows for item in items), dims)
        max_items = min(self.batches.limits(8).items, plan.MAX_BLOCK_ITEMS)

        blocks = []
        for are_short, alike in groupby(items, lambda item: item.rows <= max_rows):
            if are_short:
                blocks += plan.cut(plan.whole(list(alike)), max_rows, max_items)
                continue
            for item in alike:  # one that the backend takes whole is not cut
                whole = item.rows <= self.batches.limits(item.dtype.itemsize).item_rows
                blocks += plan.cut(plan.whole([item]), item.rows if whole else part_rows)
        return [block._replace(number=number) for number, block in enumerate(blocks)]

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
                    item = together[0].spans[0].item
                    result = self._long_item(item, islice(results, len(together)), last_try=False)
                    if result is None:
                        precise = replace(self, batches=self.batches.in_float64, checks_rows=True)
                        again = _in_waves(executor, precise, together, wave)
                        result = precise._long_item(item, again, last_try=True)
                else:
                    result = next(results)
                assert result and result.vectors is not None
                block = together[-1]
                for place, error in result.failures.items():
                    catalog.reject(block.spans[place].item.name, error)
                if result.failures:
                    result.vectors = np.delete(result.vectors, list(result.failures), axis=0)
                yield block.number, result.vectors

    def encode_batch(self, batch: Batch, names: Sequence[str] = ()) -> np.ndarray:
        """(items, length): the vectors of whole items in memory. The `names` are for an error's message."""
        vectors = np.empty((batch.size, self.recipe.length), self.dtype)
        errors = np.empty(batch.size)
        lengths = np.diff(batch.offsets).tolist()
        limits = self.batches.limits(batch.rows.values.itemsize)

        def encode_item(batches: BatchEncoder, place: int) -> float:
            pieces = partial(batch.take(place, place + 1).rows.pieces, limits.piece_rows)
            return batches.encode_item(pieces, lengths[place], vectors[place])

        for places in _batch_places(lengths, limits):
            if lengths[places.start] > limits.item_rows:
                errors[places] = encode_item(self.batches, places.start)
            else:
                errors[places] = self.batches.encode(batch.take(places.start, places.stop), vectors[places])
        for place in np.flatnonzero(~(errors <= MAX_ERROR)).tolist():
            if math.isnan(encode_item(self.batches.in_float64, place)):
                name = repr(names[place]) if names else place
                cause = f"item {name}: its descriptors are not finite, or its vector overflows {self.dtype}"
                raise FvError(cause, "Check its values and their units.")
        return vectors

    def batch_bytes(self, rows: int) -> int:
        """What `encode_batch` holds for one item of that many rows in float32, with its vector."""
        work = self.batches.task_bytes(min(rows, self.batches.limits(4).rows), 4)
        return work + self.recipe.length * self.dtype.itemsize

    def __call__(self, block: plan.Block) -> Encoded:
        """One task."""
        if isinstance(block, SharedBlock):
            whole = self(block.whole)
            assert whole.vectors is not None
            own = range(block.first, block.first + len(block.spans))
            failures = {place - own.start: error for place, error in whole.failures.items() if place in own}
            return Encoded(whole.vectors[own.start : own.stop], failures=failures)
        if _is_part(block):
            span = block.spans[0]
            cells = range(self.recipe.options.cells)
            try:
                pieces = self._pieces(span, checked=self.checks_rows or self.batches.needs_finite_rows)
                return Encoded(sums=self.batches.sums(pieces, span.item.rows, cells))
            except FvError as error:
                return Encoded(failures={0: error})
        vectors = np.empty((len(block.spans), self.recipe.length), self.dtype)
        failures = {}
        errors = self._first_try(block.spans, vectors)
        for place in np.flatnonzero(~(errors <= MAX_ERROR)).tolist():
            span = block.spans[place]
            pieces_again = partial(self._pieces, span, checked=True)  # this names a value that is not finite
            try:
                if math.isnan(self.batches.in_float64.encode_item(pieces_again, span.rows, vectors[place])):
                    failures[place] = self._overflow(span.item)
            except FvError as error:
                failures[place] = error
        return Encoded(vectors, failures=failures)

    def _first_try(self, spans: list[plan.Span], vectors: np.ndarray) -> np.ndarray:
        """Fill `vectors`, and return their errors. An item that cannot be read has NaN."""
        errors = np.full(len(spans), np.nan)
        checked = self.batches.needs_finite_rows
        lengths = [span.stop for span in spans]
        for dtype, same_type in _by_type(spans):  # joining rows of two types would change one of them
            limits = self.batches.limits(dtype.itemsize)
            for places in _batch_places(lengths[same_type], limits, same_type.start):
                own = spans[places]
                try:
                    if own[0].rows > limits.item_rows:
                        pieces = partial(self._pieces, own[0], checked)
                        errors[places] = self.batches.encode_item(pieces, own[0].rows, vectors[places.start])
                    else:
                        batch = self._read(own, lengths[places], dtype, checked)
                        errors[places] = self.batches.encode(batch, vectors[places])
                except MachineError:
                    raise
                except FvError:
                    if len(own) > 1:  # the sound ones must get the same bytes as anywhere else
                        for place in range(places.start, places.stop):
                            alone = slice(place, place + 1)
                            errors[alone] = self._first_try(spans[alone], vectors[alone])
        return errors

    def _read(self, spans: list[plan.Span], lengths: list[int], dtype: np.dtype, checked: bool) -> Batch:
        """Whole items, in the backend's buffer. Those that lie end to end in a file take one read."""
        offsets = [0, *accumulate(lengths)]
        count = offsets[-1]
        if not count:
            return Batch(Rows(np.empty((0, self.recipe.model.input_dims), np.float32)), np.array(offsets))
        reads = plan.neighbours(spans, count)
        buffer = self.batches.buffer(count, dtype, len(reads))
        discrete = self.recipe.mixture.discrete
        parts = []
        place = 0
        for neighbours in reads:
            start, stop = offsets[place], offsets[place + len(neighbours)]
            place += len(neighbours)
            if stop > start:
                out = None if buffer is None else buffer[start:stop]
                parts.append(neighbours[0].item.read(0, stop - start, discrete, checked, out))
        return Batch(Rows.join(parts, buffer), np.array(offsets))

    def _pieces(self, span: plan.Span, checked: bool) -> Iterator[Rows]:
        """Part of an item, or all of it. Each piece may overwrite the one before."""
        item = span.item
        dtype = item.dtype
        checked = checked or bool(self.recipe.row_model.constant)  # preparing overwrites those columns
        for part in span.parts(self.batches.limits(dtype.itemsize).piece_rows):
            out = self.batches.buffer(part.rows, dtype, reads=1)
            yield item.read(part.start, part.stop, self.recipe.mixture.discrete, checked, out)

    def _long_item(self, item: Item, parts: Iterator[Encoded], last_try: bool) -> Encoded | None:
        """Its vector, from the results of its blocks. None if it must be computed again in float64."""
        whole = next(parts)
        for part in parts:
            whole.failures = whole.failures or part.failures
            if whole.sums and part.sums:
                whole.sums.add(part.sums)
        vectors = np.empty((1, self.recipe.length), self.dtype)
        if whole.failures or not whole.sums:
            return Encoded(vectors, failures=whole.failures)
        error = self.batches.finish(whole.sums, vectors[0])
        if not (error <= MAX_ERROR or last_try):
            return None
        return Encoded(vectors, failures={0: self._overflow(item)} if math.isnan(error) else {})

    def _overflow(self, item: Item) -> FvError:
        cause = f"{item.place}: it is so far from the model that its vector overflows {self.dtype}"
        return FvError(cause, "Check its units, or try --precision double.")

    def _needs(self, blocks: list[plan.Block]) -> Needs:
        recipe = self.recipe
        wholes = [block.whole if isinstance(block, SharedBlock) else block for block in blocks]
        max_items = max((len(block.spans) for block in wholes), default=0)
        result = max_items * recipe.length * self.dtype.itemsize
        held = result  # the one being written
        if any(map(_is_part, blocks)):
            part = 2 * 8 * recipe.options.cells * recipe.mixture.length  # scores and their errors
            held += 2 * part + result  # a long item's sums so far, its last part, and its vector
            result = max(result, part)
        heavy = result > HEAVY_BYTES
        itemsize = _widest_type(block.spans[0].item for block in wholes)
        rows = min(max((block.rows for block in wholes), default=0), self.batches.limits(itemsize).rows)
        work = self.batches.task_bytes(rows, itemsize)
        return Needs(held, task=work + result * (1 if heavy else 3), heavy=heavy)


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


def _within(blocks: list[plan.Block], items: list[Item]) -> list[plan.Block]:
    """What a catalog's `blocks` hold of `items`, which follow each other in it."""
    wanted = set(map(id, items))
    found: list[plan.Block] = []
    for block in blocks:
        places = [place for place, span in enumerate(block.spans) if id(span.item) in wanted]
        if len(places) == len(block.spans):
            found.append(plan.Block(len(found), block.spans))
        elif places:
            shared = SharedBlock(len(found), block.spans[places[0] : places[-1] + 1])
            shared.whole = block
            shared.first = places[0]
            found.append(shared)
    return found


def _widest_type(items: Iterable[Item]) -> int:
    """The most bytes that one of their values takes in memory."""
    by_array = {id(item.fields): item for item in items if item.rows}
    return max((item.dtype.itemsize for item in by_array.values()), default=1)


def _by_type(spans: list[plan.Span]) -> Iterator[tuple[np.dtype, slice]]:
    """Each run of spans whose values have one type. An empty item goes with any."""
    start = 0
    fields = dtype = None
    for place, span in enumerate(spans):
        item = span.item
        if item.fields is not fields and item.rows:
            fields = item.fields
            own = item.dtype
            if dtype is not None and own != dtype:
                yield dtype, slice(start, place)
                start = place
            dtype = own
    yield np.dtype("f4") if dtype is None else dtype, slice(start, len(spans))


def _batch_places(lengths: list[int], limits: BatchLimits, first: int = 0) -> Iterator[slice]:
    """The places, counted from `first`, of short items that make a batch, and of each long item alone."""
    # Plain Python: between kernel calls the caches are cold, and each small NumPy call holds the GIL long.
    long = [place for place, length in enumerate(lengths) if length > limits.item_rows]
    offsets = [0, *accumulate(lengths)]
    start = 0
    for next_long in [*long, len(lengths)]:
        while start < next_long:
            fitting = bisect_right(offsets, offsets[start] + limits.rows) - 1
            stop = min(fitting, start + limits.items, next_long)
            yield slice(first + start, first + stop)
            start = stop
        if start < len(lengths):
            yield slice(first + start, first + start + 1)
            start += 1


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
