"""mAP and recall of a search.

The order of tied scores means nothing, so each figure is its mean over all the orders that the ties allow.
A query's own item is no answer, and nor is any item of its group.
"""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fvcli.errors import FvError
from fvcli.io.item_table import ItemTable, group_key
from fvcli.progress import progress

log = logging.getLogger("fvcli")
RECALLS = (1, 5, 10)
TIED = 4  # roundings: scores this close are equal, since a sum's last digit follows its place in a tile
MAX_UNDECIDED = 0.01  # of the queries. If lists that are too short leave more in doubt, there is no figure
NONE = np.empty(0, np.int64)


class Ranking(NamedTuple):
    """One query's scores with some of the columns: all of them, or its nearest."""

    scores: np.ndarray
    columns: np.ndarray
    whole: bool  # whether no column that it could find is missing
    spare: bool = False  # whether its last score is there only to show where the ties before it end


def answers_by_label(query_labels: Sequence[str], candidate_labels: Sequence[str]) -> list[np.ndarray]:
    """For each query, the columns that have its label. A missing label matches nothing."""
    columns = defaultdict(list)
    for column, label in enumerate(candidate_labels):
        columns[label].append(column)
    arrays = {label: np.array(own) for label, own in columns.items() if label}
    return [arrays.get(label, NONE) for label in query_labels]


@dataclass
class Search:
    """What scoring needs to know of the queries and of the columns."""

    queries: ItemTable
    candidates: ItemTable
    answers: list[np.ndarray]  # for each query, its right columns, rising
    selves: np.ndarray  # for each query, its own column or -1
    top: int | None = None  # the ranks past this do not count
    _own_answers: dict[tuple[int, int], int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        numbers: dict[str, int] = {}

        def numbered(table: ItemTable, missing: int) -> np.ndarray:
            groups = table.groups or [""] * len(table)
            known = {g: numbers.setdefault(group_key(g), len(numbers)) for g in dict.fromkeys(groups) if g}
            return np.array([known.get(group, missing) for group in groups])

        # A missing group is never another's.
        self._query_groups = numbered(self.queries, -1)
        self._groups = numbered(self.candidates, -2)
        self._empty_queries = _empty(self.queries)
        self._empty = _empty(self.candidates)

    def figures(self, rankings: Iterable[Ranking]) -> dict[str, Any]:
        """From each query's ranking."""
        scored = []
        with progress("evaluate", len(self.queries), "queries") as advance:
            for row, ranking in enumerate(rankings):
                if count := self._count_answers(row):
                    scored.append(self._score(row, ranking, count))
                advance(1)
        if not scored:
            remedy = "Check the labels or --truth. A query's copy, or an item of its group, is no answer."
            raise FvError("no query has a right answer other than itself", remedy)
        self._remark(len(scored))
        precisions, recalls, depths = map(np.array, zip(*scored, strict=True))
        recall = {str(k): self._recall(k, recalls[:, i], depths) for i, k in enumerate(RECALLS)}
        return {"queries": len(scored), "map": float(precisions.mean()), "recall": recall}

    def _remark(self, answered: int) -> None:
        if among := np.count_nonzero(self.selves >= 0):
            log.info("%d queries are among the columns too; none counts as its own answer", among)
        if grouped := np.count_nonzero(np.isin(self._query_groups, self._groups)):
            log.info("%d queries have their own group among the columns; it counts as no answer", grouped)
        if unanswered := len(self.queries) - answered:
            log.warning("%d queries have no right answer among the columns, and are left out", unanswered)
        if self.top:
            log.info("mAP is over the %d nearest items, so an answer past them counts as missed", self.top)

    def _recall(self, k: int, recalls: np.ndarray, depths: np.ndarray) -> float | None:
        if self.top and k > self.top:
            return None
        if undecided := np.count_nonzero((depths < k) & (recalls < 1)):
            too_many = undecided > MAX_UNDECIDED * len(recalls)
            remark = (
                "recall at %d: the lists of %d queries end too soon, in ties or in their own items, so %s"
            )
            outcome = "it is unknown. Give kernel a larger --top" if too_many else "those count as missed"
            log.warning(remark, k, undecided, outcome)
            if too_many:
                return None
        return float(recalls.mean())

    def _count_answers(self, row: int) -> int:
        answers = self.answers[row]
        group = int(self._query_groups[row])
        key = (id(answers), group)  # the queries of one label share their array
        if key not in self._own_answers:
            self._own_answers[key] = int(np.count_nonzero(self._groups[answers] == group))
        own = self.selves[row : row + 1]
        itself = own[0] >= 0 and self._groups[own[0]] != group and _among(own, answers)[0]
        return len(answers) - self._own_answers[key] - int(itself)

    def _score(self, row: int, ranking: Ranking, count: int) -> tuple[float, list[float], float]:
        """A query's average precision, its recalls, and how many of its ranks are known."""
        scores, columns, whole, spare = ranking
        if self._empty_queries[row] or not scores.any():  # zeros are all that an empty item scores
            return 0.0, [0.0] * len(RECALLS), math.inf
        margin = TIED * np.finfo(scores.dtype).eps * np.abs(scores).max()
        kept = (columns != self.selves[row]) & (self._groups[columns] != self._query_groups[row])
        kept &= ~self._empty[columns]
        if not whole:
            # The list may have ended within a tie, and then which of it got in is an accident of the order.
            last = scores <= scores[-1] + margin
            kept &= ~last if spare or last.sum() > 1 else True
        scores, columns = scores[kept], columns[kept]
        ties = Ties.of(scores, scores[_among(columns, self.answers[row])], margin)
        precision = ties.precisions(self.top or len(scores)).sum() / count
        return float(precision), [ties.recall(k) for k in RECALLS], math.inf if whole else len(scores)


def _empty(table: ItemTable) -> np.ndarray:
    counts = table.get("counts")
    return np.zeros(len(table), bool) if counts is None else counts == 0


def _among(columns: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """np.isin, in a time that does not grow with the `answers`."""
    if not len(answers):
        return np.zeros(len(columns), bool)
    return answers.take(answers.searchsorted(columns), mode="clip") == columns


class Ties(NamedTuple):
    """For each right answer that a query found, from the best down, the items that share its score."""

    above: np.ndarray  # how many items score higher
    tied: np.ndarray  # how many score the same, with itself
    right_above: np.ndarray  # and how many of each are right
    right_tied: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, right: np.ndarray, margin: float) -> Ties:
        costs, own = np.sort(-scores), np.sort(-right)
        counts = []
        for rising in (costs, own):
            above = rising.searchsorted(own - margin)
            counts += [above, rising.searchsorted(own + margin, side="right") - above]
        return cls(*counts)

    def precisions(self, depth: int) -> np.ndarray:
        """For each answer, the expected share of right ones down to it. Past `depth` that counts 0.

        It is as likely to have any place j in its tie. Then its rank is above + j, and a share `others` of
        the j - 1 before it are right. The sum over j of (right_above + 1 + (j - 1) others) / (above + j) is
        a multiple of the places plus a multiple of a harmonic sum.
        """
        from scipy.special import digamma

        above, tied, right_above, right_tied = self
        places = np.minimum(tied, np.maximum(depth - above, 0))
        others = (right_tied - 1) / np.maximum(tied - 1, 1)
        harmonic = digamma(above + places + 1) - digamma(above + 1)
        return (others * places + (right_above + 1 - others * (above + 1)) * harmonic) / tied

    def recall(self, k: int) -> float:
        """The chance that a right answer is among the first `k`."""
        if not len(self.above):
            return 0.0
        above, tied, _, right = (int(column[0]) for column in self)
        drawn = min(max(k - above, 0), tied)
        return 1 - math.comb(tied - right, drawn) / math.comb(tied, drawn)
