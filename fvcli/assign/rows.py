"""A block's rows to their components and, under a classifier or a regressor, to their contributions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from fvcli.assign.contributions import TILE_VALUES, Explainer, Totals
from fvcli.assign.file import ROW_COLUMNS, Piece
from fvcli.backends.scorer import Scorer
from fvcli.batch import Rows
from fvcli.encode.vectors import Vectors
from fvcli.engine import plan
from fvcli.engine.executor import Executor, Machine
from fvcli.engine.memory import task_bytes
from fvcli.errors import FvError
from fvcli.io.read.catalog import Catalog
from fvcli.mixture.model import Model
from fvcli.progress import progress

MAX_BLOCK_ROWS = 1 << 16  # a block's result has a line for each
BLOCK_VALUES = 1 << 19  # of the vectors of one block's items
VECTOR_COPIES = 8  # while their scores are shared: as read, the coefficients, their products, and temporaries


def item_groups(catalog: Catalog, model: Model, item_values: int) -> list[list[plan.Block]]:
    """Each block alone, but the blocks of a long item together. A task holds `item_values` for each item."""
    max_rows = min(plan.block_rows(catalog.rows, model.input_dims), MAX_BLOCK_ROWS)
    max_items = min(max(BLOCK_VALUES // item_values, 1), plan.MAX_BLOCK_ITEMS)
    groups: list[list[plan.Block]] = []
    for block in plan.cut(plan.whole(catalog.items), max_rows, max_items):
        if block.spans[0].opens_item:
            groups.append([])
        groups[-1].append(block)
    return groups


def owned_pieces(block: plan.Block, model: Model) -> Iterator[tuple[Rows, np.ndarray]]:
    """The block's rows in pieces, each with the place of every row's span."""
    owners = np.repeat(np.arange(len(block.spans)), [span.rows for span in block.spans])
    start = 0
    for rows in block.pieces(counts=model.mixture.discrete):
        yield rows, owners[start : start + len(rows.values)]
        start += len(rows.values)


def require_finite(log_likelihoods: np.ndarray, block: plan.Block, first_row: int) -> None:
    """`first_row` is the place in the `block` of the first of these rows."""
    finite = np.isfinite(log_likelihoods)
    if not finite.all():
        row = first_row + int(finite.argmin())
        for span in block.spans:
            if row < span.rows:
                cause = f"{span.item.place}: row {span.start + row} is too far from the model for float64"
                raise FvError(cause, "Check its units.")
            row -= span.rows


class Work(NamedTuple):
    block: plan.Block
    # For contributions: the vectors of its items, the codes that the head sees if it sees others, and for
    # part of a long item the totals of all of that item.
    vectors: Vectors | None = None
    codes: Vectors | None = None
    totals: Totals | None = None


@dataclass(frozen=True)
class Assigner:
    model: Model
    scorer: Scorer  # of the fitted mixture, whatever softening the head's vectors have
    double: bool  # whether rows are prepared in float64
    columns: list[str]
    explainer: Explainer | None = None

    def pieces(
        self,
        catalog: Catalog,
        groups: list[list[plan.Block]],
        machine: Machine,
        vectors: Vectors | None = None,
        codes: Vectors | None = None,
    ) -> Iterator[Piece]:
        """The table of the items in these `groups`, in order. An explainer needs their `vectors`."""
        needed = (
            task_bytes(self.model.input_dims, MAX_BLOCK_ROWS * len(self.columns)) + self.scorer.task_bytes
        )
        held = 0
        if explainer := self.explainer:
            vector_values = VECTOR_COPIES * max(BLOCK_VALUES, explainer.recipe.length)
            needed += 8 * (vector_values + 6 * TILE_VALUES) + explainer.scorer.task_bytes
            held = explainer.held_bytes
        with (
            machine.executor(needed, catalog.sources, held=held) as executor,
            progress("assign", sum(block.rows for group in groups for block in group)) as advance,
        ):
            for piece in executor.map(self, self._works(executor, groups, vectors, codes)):
                advance(len(piece["component"]))
                yield piece

    def _works(
        self,
        executor: Executor,
        groups: list[list[plan.Block]],
        vectors: Vectors | None,
        codes: Vectors | None,
    ) -> Iterator[Work]:
        if not vectors:
            yield from (Work(block) for group in groups for block in group)
            return
        # A long item is read twice, and this first pass runs just ahead of the second.
        parts = executor.map(self._totals, (block for group in groups if len(group) > 1 for block in group))
        stops = accumulate(len(group[0].spans) for group in groups)
        for group, stop in zip(groups, stops, strict=True):
            own = range(stop - len(group[0].spans), stop)
            totals = reduce(Totals.plus, (next(parts) for _ in group)) if len(group) > 1 else None
            yield from (Work(block, vectors.part(own), codes and codes.part(own), totals) for block in group)

    @np.errstate(all="ignore")
    def _totals(self, block: plan.Block) -> Totals:
        assert self.explainer
        return self.explainer.totals(owned_pieces(block, self.model), len(block.spans))

    @np.errstate(all="ignore")
    def __call__(self, work: Work) -> Piece:
        block = work.block
        explainer = self.explainer
        table = {name: np.empty(block.rows, ROW_COLUMNS[name]) for name in self.columns}
        if explainer and work.vectors:
            vectors = work.vectors.read()
            seen = work.codes.read() if work.codes else vectors
            rates = explainer.rates(vectors, seen, work.totals or self._totals(block))
            table |= _predictions(explainer, seen, block)
        if "x" in self.columns and block.rows:
            table["x"], table["y"] = np.concatenate([_points(span) for span in block.spans if span.rows]).T
        start = 0
        for rows, owners in owned_pieces(block, self.model):
            lines = slice(start, start + len(owners))
            best = self.scorer.assign(self.model.prepare(rows, self.double).values)
            require_finite(best.log_likelihoods, block, start)
            table["component"][lines], table["posterior"][lines], table["log_likelihood"][lines] = best
            if explainer:
                table["contribution"][lines] = explainer.contributions(rows, owners, rates)
            start = lines.stop
        return table


def _points(span: plan.Span) -> np.ndarray:
    if not span.item.has_positions:
        return np.full((span.rows, 2), np.nan)
    return span.item.points(span.start, span.stop)


def _predictions(explainer: Explainer, seen: np.ndarray, block: plan.Block) -> Piece:
    """For the items that start in the `block`. An empty one has the class -1, and NaN."""
    if not block.spans[0].opens_item:
        return {}
    head = explainer.head
    filled = np.array([span.rows > 0 for span in block.spans])
    if not head.classes:
        return {"prediction": np.where(filled, head.scores(seen)[:, 0], np.nan)}
    classes = explainer.outputs(seen)
    probabilities = head.probabilities(seen)[np.arange(len(seen)), classes]
    return {"class": np.where(filled, classes, -1), "probability": np.where(filled, probabilities, np.nan)}
