"""predict: a head's answers, classes by Bayes' rule, or log-likelihoods; and how good the answers are."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from fvcli.encode.vectors import Vectors
from fvcli.engine.contents import SHORT, Contents, group_mark, item_marks
from fvcli.engine.executor import Machine
from fvcli.errors import FvError, listing
from fvcli.fit.outliers import far_names, warn_of_far_items
from fvcli.io.item_table import ItemTable
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.labels import require_distinct, sort_labels
from fvcli.io.read.options import NONE, LabelOptions
from fvcli.io.write.publish import Output
from fvcli.io.write.readable import aligned
from fvcli.io.write.tables import Column, write_table
from fvcli.learn.head import Head
from fvcli.learn.likelihoods import item_likelihoods
from fvcli.learn.losses import LOSSES, Figures
from fvcli.learn.marks import piece_bytes, vector_marks
from fvcli.learn.report import figure_words
from fvcli.learn.targets import events_of, left_out_words
from fvcli.mixture.base import softmax
from fvcli.mixture.model import Model
from fvcli.progress import progress

log = logging.getLogger("fvcli")
MAX_MATRIX_CLASSES = 30


@dataclass(frozen=True)
class Predictions:
    table: ItemTable
    scores: np.ndarray  # (items, outputs); NaN for an item with no descriptors, which gets no answer
    classes: tuple[str, ...]
    loss: str = "logistic"
    seen: np.ndarray | None = None  # (items,) whether training saw the item, a copy of it, or its group
    trained_by_group: bool = False

    @property
    def answered(self) -> np.ndarray:
        return ~np.isnan(self.scores[:, 0])

    @property
    def missing_option(self) -> str:
        """What gives the true answers, where there are no figures."""
        lacks_events = self.loss == "cox" and self.table.labels and not self.table.get("events")
        return "--event-column or --censored-column" if lacks_events else "--labels FILE"

    def write(self, output: Output) -> None:
        """Each item's likeliest class and its probability of each, or else its number."""
        titles = ["label", *(f"p_{label}" for label in self.classes)] if self.classes else ["prediction"]
        write_table(output, ["name", *titles], self._runs(len(titles)))

    def _runs(self, width: int) -> Iterator[list[Column]]:
        """Runs of lines that have answers, and of lines that are blank after the name."""
        answered = self.answered
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(answered)) + 1, len(answered)]):
            names, scores = self.table.names[start:stop], self.scores[start:stop]
            if not answered[start]:
                yield [names, *[[""] * len(names)] * width]
            elif self.classes:
                yield [names, [self.classes[best] for best in scores.argmax(axis=1)], softmax(scores)[0]]
            else:
                yield [names, scores]

    def figures(self, options: LabelOptions) -> dict[str, Any] | None:
        """How good they are, which also goes to the log. None if the true answers are not known."""
        table = self.table if self.loss == "cox" else self.table.without("events")
        places = np.array(table.labelled(), int)
        if not len(places):
            return None
        if self.loss == "cox" and not table.get("events"):
            log.warning("the c-index needs --event-column or --censored-column")
            return None
        left_out = {"unlabelled": len(table) - len(places), "empty": int(np.sum(~self.answered[places]))}
        places = places[self.answered[places]]
        if self.classes and (unknown := sorted(set(table.labels or []) - {"", *self.classes})):
            require_distinct([*self.classes, *unknown], options)  # or `Cat` would count against `cat`
        if self.trained_by_group and not table.groups and options.groups != NONE:
            risk = "so the figures may count a group that it saw. Give their column with --groups"
            log.warning("training had groups and these items have none, %s", risk)
        fair = self._unseen(places)
        left_out["seen"] = len(places) - len(fair)
        counts = {"items": len(fair), "left_out": left_out}
        if not len(fair):
            log.warning("no item is left to score%s", left_out_words(left_out))
            return dict.fromkeys(LOSSES[self.loss].figure_names) | counts

        scored = table.take(fair)
        truth = scored.labels or []
        figures = LOSSES[self.loss].of(truth, events_of(scored), self.classes).figures(self.scores[fair])
        self._report(figures, truth, self.scores[fair], left_out_words(left_out))
        return figures | counts

    def _report(self, figures: Figures, truth: list[str], scores: np.ndarray, left_out: str) -> None:
        if not self.classes:
            log.info("%s on %d items%s", figure_words(figures, decimals=2), len(truth), left_out)
            return
        predicted = [self.classes[best] for best in scores.argmax(axis=1)]
        right = sum(true == guess for true, guess in zip(truth, predicted, strict=True))
        accuracy = f"accuracy {right / len(truth):.2%} ({right} of {len(truth)})"
        others = figure_words(figures | {"accuracy": None}, decimals=2)
        log.info(
            "%s", "\n".join([f"{accuracy}, {others}{left_out}", *_confusion(truth, predicted, self.classes)])
        )

    def _unseen(self, places: np.ndarray) -> np.ndarray:
        """Those of the `places` that make a fair test."""
        if self.seen is None or not self.seen[places].any():
            return places
        seen = places[self.seen[places]]
        groups = {self.table.groups[place] for place in seen} - {""} if self.table.groups else set()
        if groups:
            log.warning(
                "the figures leave out %d items of %d groups that training saw", len(seen), len(groups)
            )
        elif len(seen) < len(places):
            which = f"{len(seen)} of these {len(places)} items are training items or copies of them"
            log.warning("%s, and the figures leave them out", which)
        else:  # nobody takes this for a test, and it shows whether training could fit them
            log.warning("all are training items, so the figures show the fit and are no test")
            return places
        return places[~self.seen[places]]


def predict_with_head(head: Head, files: list[Vectors], machine: Machine) -> Predictions:
    """For vectors that are known to be like the head's own."""
    table = ItemTable.join([vectors.table for vectors in files])
    if repeated := [repr(name) for name, count in Counter(table.names).items() if count > 1]:
        raise FvError(f"several items are named {listing(repeated)}", "Encode them with --names path.")
    # The scores exist as they come, as they are joined, and as probabilities.
    held = head.coefficients.nbytes + 32 * len(table) * len(head.intercepts)
    scores = np.concatenate([head_scores(head, vectors, machine, held) for vectors in files])
    seen = None
    if table.labels:
        seen = np.concatenate([_seen(head, own.table, *vector_marks(own, machine)) for own in files])
    predictions = Predictions(table, scores, head.classes, head.loss, seen, bool(head.training_groups))
    _warn_of_empty(table.names, ~predictions.answered)
    return predictions


def head_scores(head: Head, vectors: Vectors, machine: Machine, held: int = 0) -> np.ndarray:
    """(items, outputs), with NaN for an empty item."""
    step = vectors.piece_items
    task_bytes = piece_bytes(vectors) + 32 * min(step, len(vectors.rows)) * len(head.intercepts)
    parts = []
    with (
        machine.local.executor(task_bytes, held=held) as executor,
        progress("predict", len(vectors.rows), "vectors") as advance,
    ):
        for scores in executor.map(partial(_part_scores, head), vectors.parts(step)):
            parts.append(scores)
            advance(len(scores))
    return np.concatenate(parts)


def _part_scores(head: Head, part: Vectors) -> np.ndarray:
    (values,) = part.pieces()
    scores = head.scores(values)
    # In a format with no counts, an empty item is known by its zeros. A short vector may be zero by chance.
    by_zeros = part.counts is None and part.length >= SHORT
    scores[~values.any(axis=1) if by_zeros else part.table.is_empty] = np.nan
    return scores


def _seen(trained: Head | Model, table: ItemTable, named: list[int], contents: Contents) -> np.ndarray:
    groups = table.groups or [""] * len(named)
    seen_groups = {group for group in set(groups) if group and group_mark(group) in trained.training_groups}
    return np.array(
        [
            group in seen_groups or not trained.training_marks.isdisjoint(marks)
            for group, *marks in zip(groups, named, contents.certain(), strict=True)
        ]
    )


def predict_with_classes(model: Model, catalog: Catalog, machine: Machine) -> Predictions:
    """By Bayes' rule, under the classes that mle fitted."""
    table = catalog.table
    scores = _likelihoods(model, catalog, machine) + np.log(model.mixture.weights)
    scores[table.is_empty] = np.nan
    seen = np.zeros(len(table), bool)
    if table.labels and (model.training_marks or model.training_groups):
        places = np.flatnonzero(~table.is_empty)
        marks = item_marks(catalog, [catalog.items[place] for place in places], machine)
        seen[places] = _seen(model, table.take(places), *marks)
    return Predictions(table, scores, model.classes, seen=seen, trained_by_group=bool(model.training_groups))


def write_likelihoods(output: Output, model: Model, catalog: Catalog, machine: Machine) -> None:
    likelihoods = _likelihoods(model, catalog, machine)[:, 0]
    columns: list[Column] = [catalog.names, catalog.table.get("counts"), likelihoods]
    write_table(output, ["name", "count", "log_likelihood"], [columns])


def _likelihoods(model: Model, catalog: Catalog, machine: Machine) -> np.ndarray:
    model.check(catalog)
    catalog.require_unique_names()
    warn_of_far_items(far_names(model, catalog.items))
    _warn_of_empty(catalog.names, [not item.rows for item in catalog.items])
    return item_likelihoods(catalog, model, machine)


def _warn_of_empty(names: list[str], empty: Iterable[bool]) -> None:
    if listed := [repr(name) for name, own in zip(names, empty, strict=True) if own]:
        log.warning("%d items have no descriptors, and get no prediction: %s", len(listed), listing(listed))


def _confusion(truth: list[str], predicted: list[str], classes: tuple[str, ...]) -> list[str]:
    pairs = Counter(zip(truth, predicted, strict=True))
    if len(classes) > MAX_MATRIX_CLASSES:
        wrong = [f"  {true} -> {guess}: {n}" for (true, guess), n in pairs.most_common() if true != guess]
        return ["confusion, as true label -> predicted label: count", *wrong]
    rows = [["true \\ predicted", *classes]]
    rows += [[true, *(str(pairs[true, guess]) for guess in classes)] for true in sort_labels(truth)]
    return ["confusion matrix:", *(f"  {line}" for line in aligned(rows))]
