"""mAP and recall of a kernel, or of each row's nearest items."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fvcli.errors import FvError
from fvcli.io.arrays import Container, Stored
from fvcli.io.containers import kind_of, read
from fvcli.io.source import DAMAGED, reading
from fvcli.progress import progress

log = logging.getLogger("fvcli")
RECALLS = (1, 5, 10)
NONE = np.empty(0, np.int64)


@dataclass(frozen=True)
class Rankings:
    """The order in which each query, a row, puts the candidates, which are the columns."""

    matrix: Stored  # the kernel, or the neighbours' indices
    whole: bool  # whether it is the kernel
    queries: list[str]
    candidates: list[str]

    @classmethod
    def of(cls, container: Container) -> Rankings:
        with reading(container.source.name):
            whole = kind_of(container) == "kernel"
            matrix = container.array("kernel" if whole else "indices")
            queries = container.texts("row_names") or []
            candidates = container.texts("column_names") or []
            if not matrix or matrix.shape != (len(queries), len(candidates) if whole else matrix.shape[-1]):
                raise FvError("its matrix does not fit its names", DAMAGED)
        return cls(matrix, whole, queries, candidates)

    @property
    def depth(self) -> int:
        return self.matrix.shape[1]

    def orders(self, rows: list[int]) -> Iterator[np.ndarray]:
        """For each of the `rows`, its columns from the best down. Ties go to the earlier, as with --top."""
        for row in rows:
            with reading(self.matrix.source.name):
                values = read(self.matrix, (slice(row, row + 1), slice(0, self.depth)))[0]
                if not np.isfinite(values).all():
                    raise FvError(f"row {row} holds NaN or infinity", DAMAGED)
            yield np.argsort(-values, kind="stable") if self.whole else values


def answers_by_label(query_labels: list[str], candidate_labels: list[str]) -> list[np.ndarray]:
    """For each query, the columns that have its label."""
    columns = defaultdict(list)
    for column, label in enumerate(candidate_labels):
        columns[label].append(column)
    arrays = {label: np.array(own) for label, own in columns.items()}
    return [arrays.get(label, NONE) for label in query_labels]


def retrieval_figures(rankings: Rankings, rows: list[int], answers: list[np.ndarray]) -> dict[str, Any]:
    """Over the queries in `rows`, whose right columns are `answers`. An item is never its own answer."""
    columns = {name: column for column, name in enumerate(rankings.candidates)}
    selves = [columns.get(rankings.queries[row], -1) for row in rows]
    precisions = []
    first_ranks = []
    with progress("evaluate", len(rows), "queries") as advance:
        for order, own, right in zip(rankings.orders(rows), selves, answers, strict=True):
            right = right[right != own]
            if len(right):
                ranks = 1 + np.flatnonzero(np.isin(order[order != own], right))
                precisions.append(average_precision(ranks, len(right)))
                first_ranks.append(ranks[0] if len(ranks) else np.inf)
            advance(1)
    if not precisions:
        remedy = "Check the labels or --truth. Items of one name count as the same item."
        raise FvError("no query has a right answer other than itself", remedy)
    if among := sum(own >= 0 for own in selves):
        log.info("%d queries are among the columns too, by name; none counts as its own answer", among)
    if unanswered := len(rows) - len(precisions):
        log.warning("%d queries have no right answer among the columns, and are left out", unanswered)
    cut_short = rankings.depth < len(columns)
    if cut_short:
        others = rankings.depth - bool(among)
        log.warning(
            "only %d neighbours of a query are there, so an answer past them counts as missed", others
        )
    recall = {
        str(k): None if cut_short and k > rankings.depth else float(np.mean(np.array(first_ranks) <= k))
        for k in RECALLS
    }
    return {"queries": len(precisions), "map": float(np.mean(precisions)), "recall": recall}


def average_precision(ranks: np.ndarray, answers: int) -> float:
    """From the rising ranks, from 1, of the right answers that were found, out of all a query's `answers`.

    It is the mean, over those answers, of the share of right ones down to each. One not found counts 0.
    """
    return float((np.arange(1, len(ranks) + 1) / ranks).sum() / answers)
