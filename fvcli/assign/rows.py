"""Rows to their components and, under a classifier, to their contributions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fvcli.assign.contributions import Rates
from fvcli.assign.explain import Explained, Explainer
from fvcli.assign.file import ROW_COLUMNS, Piece
from fvcli.backends.scorer import Scorer
from fvcli.batch import Rows
from fvcli.engine import plan
from fvcli.engine.executor import Machine
from fvcli.engine.memory import task_bytes
from fvcli.errors import FvError
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.items import Item
from fvcli.mixture.model import Model
from fvcli.progress import progress

MOST_BLOCK_ROWS = 1 << 16  # a block's result has a line for each


class Work(NamedTuple):
    block: plan.Block
    explained: list[Explained] | None = None  # for each span's item


@dataclass(frozen=True)
class Assigner:
    model: Model
    scorer: Scorer  # of the fitted mixture, whatever softening the classifier's vectors have
    double: bool  # whether rows are prepared in float64
    columns: list[str]
    explainer: Explainer | None = None

    def pieces(self, catalog: Catalog, items: list[Item], machine: Machine) -> Iterator[Piece]:
        """The table of these `items`, in order."""
        explainer = self.explainer
        dims = self.model.input_dims
        most_rows = min(plan.block_rows(catalog.rows, dims), MOST_BLOCK_ROWS)
        most_items = explainer.most_block_items if explainer else plan.MOST_BLOCK_ITEMS
        blocks = plan.cut(plan.whole(items), most_rows, most_items)

        needed = task_bytes(dims, most_rows * len(self.columns)) + self.scorer.task_bytes
        needed += explainer.task_bytes if explainer else 0
        held = explainer.held_bytes if explainer else 0
        with (
            machine.executor(needed, catalog.sources, held=held) as executor,
            progress("assign", sum(item.rows for item in items)) as advance,
        ):
            # An item is read twice, and the first pass runs just ahead of the second.
            works = (
                map(Work, blocks, explainer.explained(executor, blocks)) if explainer else map(Work, blocks)
            )
            for piece in executor.map(self, works):
                advance(len(piece["component"]))
                yield piece

    def __call__(self, work: Work) -> Piece:
        spans = work.block.spans
        table = {name: np.empty(work.block.rows, ROW_COLUMNS[name]) for name in self.columns}
        filled = 0
        for place, pieces in enumerate(work.block.read(counts=self.model.mixture.discrete)):
            rates = work.explained[place].rates if work.explained else None
            for span, rows in zip(spans[place].pieces(), pieces, strict=True):
                for name, values in self._columns(span, rows, rates).items():
                    table[name][filled : filled + span.rows] = values
                filled += span.rows
        if work.explained:
            opened = [item for item, span in zip(work.explained, spans, strict=True) if span.opens_item]
            table["class"] = np.array([item.number for item in opened], int)
            table["probability"] = np.array([item.probability for item in opened])
        return table

    @np.errstate(all="ignore")
    def _columns(self, span: plan.Span, rows: Rows, rates: Rates | None) -> Piece:
        best = self.scorer.assign(self.model.prepare(rows, self.double).values)
        for row in np.flatnonzero(~np.isfinite(best.log_likelihoods))[:1]:
            cause = f"{span.item.place}: row {span.start + row} is too far from the model for float64"
            raise FvError(cause, "Check its units.")
        columns = {
            "component": best.components,
            "posterior": best.posteriors,
            "log_likelihood": best.log_likelihoods,
        }
        if "x" in self.columns:
            known = span.item.has_positions
            points = span.item.points(span.start, span.stop) if known else np.full((span.rows, 2), np.nan)
            columns["x"], columns["y"] = points.T
        if self.explainer and rates:
            columns["contribution"] = self.explainer.contributions(rows, rates)
        return columns
