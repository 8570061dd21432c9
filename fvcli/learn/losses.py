"""What there is to learn of some items, and what a wrong score costs: classes, numbers or survival times.

A new loss is one class here, and its name in LOSSES.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np

from fvcli.errors import FvError, listing
from fvcli.io.read.labels import sort_labels
from fvcli.io.write.spreadsheet import is_number
from fvcli.learn import metrics
from fvcli.mixture.base import softmax

FEW_CLASSES = 10  # up to this many different numbers may well be grades or codes
MAX_NUMBER = 1e100  # so that its square is finite
Figures = dict[str, float | None]
Hessian = Callable[[np.ndarray], np.ndarray]  # its product with a change of the scores
SomeLoss = TypeVar("SomeLoss", bound="Loss")


@dataclass(frozen=True)
class Loss(ABC):
    """Each array in it has an entry for each item. Scores are (items, outputs)."""

    weights: np.ndarray  # 0 for an item that is held out

    name: ClassVar[str]
    figure_names: ClassVar[tuple[str, ...]]
    best_by: ClassVar[str]  # the figure that ranks evaluate's lines
    separable: ClassVar[bool] = True  # whether it is a sum over items, which can be taken a tile at a time
    shift_invariant: ClassVar[bool] = True  # whether adding one number to all scores changes nothing
    # The search for C starts where C times the items for each output reaches `min_pull`, since under that
    # all the scores are nearly 0. It ends where the held-out loss an item is `max_rise` above the least.
    min_pull: ClassVar[float] = 1
    max_rise: ClassVar[float] = 0.01

    @classmethod
    @abstractmethod
    def of(cls, labels: list[str], events: np.ndarray | None = None, classes: tuple[str, ...] = ()) -> Loss:
        """From the items' labels, of which none is missing. `classes` are those that a head already has."""

    @abstractmethod
    def check(self) -> None:
        """Refuse labels from which nothing can be learnt."""

    @abstractmethod
    def describe(self) -> str:
        """For a message, such as `40 items in 2 classes`."""

    @abstractmethod
    def value(self, items: slice, scores: np.ndarray) -> float: ...

    @abstractmethod
    def derivatives(self, items: slice, scores: np.ndarray) -> tuple[np.ndarray, Hessian]:
        """The first and second derivatives of `value` by the scores."""

    @abstractmethod
    def figures(self, scores: np.ndarray) -> Figures:
        """How good a head's scores are."""

    def headline(self, scores: np.ndarray) -> tuple[str, float | None]:
        """The figure that training reports, from the solver's scores."""
        return self.best_by, self.figures(scores)[self.best_by]

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def outputs(self) -> int:
        return 1

    @property
    def class_names(self) -> tuple[str, ...]:
        return ()

    @property
    def strata(self) -> np.ndarray:
        """(items,) from 0: the kinds of item that folds share out evenly."""
        return np.zeros(len(self), int)

    @property
    def needed_strata(self) -> dict[int, str]:
        """Those that every fold must hold, with their names."""
        return {0: "the study"}

    @property
    def c_factor(self) -> float:
        """C as other libraries count it, over C as the solver does."""
        return 1

    def restore(self, coefficients: np.ndarray, intercepts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A head's coefficients (outputs, F) and intercepts, from the solver's."""
        return coefficients, intercepts

    def take(self: SomeLoss, items: np.ndarray) -> SomeLoss:
        held = {field.name: getattr(self, field.name) for field in fields(self)}
        taken: dict[str, Any] = {key: own[items] for key, own in held.items() if isinstance(own, np.ndarray)}
        return replace(self, **taken)


@dataclass(frozen=True)
class Logistic(Loss):
    """-log p[class], where p = softmax(scores)."""

    numbers: np.ndarray  # each item's place in `classes`
    classes: tuple[str, ...]

    name = "logistic"
    figure_names = ("accuracy", "balanced_accuracy", "auc")
    best_by = "balanced_accuracy"  # plain accuracy rewards ignoring a rare class
    min_pull = 10
    max_rise = -1e-3  # classes that can be separated gain a little for ever, at ever longer fits

    @classmethod
    def of(cls, labels: list[str], events: np.ndarray | None = None, classes: tuple[str, ...] = ()) -> Loss:
        # A label that a head does not know comes after its classes, and is never predicted.
        classes = tuple(dict.fromkeys([*classes, *sort_labels(labels)]))
        places = {label: place for place, label in enumerate(classes)}
        return cls(np.ones(len(labels)), np.array([places[label] for label in labels]), classes)

    def check(self) -> None:
        if len(self.classes) < 2:
            raise FvError(f"every item has the label {self.classes[0]!r}", "A classifier needs two classes.")
        if _look_continuous(Counter(self.classes[number] for number in self.numbers)):
            examples = f"{len(self.classes)} different numbers, such as {listing(self.classes, 3)}"
            remedy = "Use fit-regressor or evaluate --regression. If they are classes, give them names."
            raise FvError(f"the labels look continuous: {examples}", remedy)

    def describe(self) -> str:
        return f"{len(self)} items in {len(self.classes)} classes"

    def balanced(self) -> Logistic:
        """With the same total weight for every class, and a mean weight of 1."""
        sizes = np.bincount(self.numbers)
        return replace(self, weights=len(self) / self.outputs / sizes[self.numbers])

    def value(self, items: slice, scores: np.ndarray) -> float:
        own = scores[np.arange(len(scores)), self.numbers[items]]
        return float(self.weights[items] @ (softmax(scores)[1] - own))

    def derivatives(self, items: slice, scores: np.ndarray) -> tuple[np.ndarray, Hessian]:
        """p - y, and diag(p) - p p'."""
        weights = self.weights[items, None]
        excess = softmax(scores)[0]
        # They shape only the Newton steps, not the minimum, so float32 is enough.
        probabilities = excess.astype(np.float32)
        excess[np.arange(len(excess)), self.numbers[items]] -= 1
        excess *= weights

        def hessian(change: np.ndarray) -> np.ndarray:
            p = probabilities.astype(np.float64)
            # Dividing by the sum of p undoes its rounding, which could make the curvature negative.
            mean = np.einsum("nc,nc->n", p, change) / np.einsum("nc->n", p)
            p *= change - mean[:, None]
            p *= weights
            return p

        return excess, hessian

    def figures(self, scores: np.ndarray) -> Figures:
        probabilities = softmax(scores)[0]
        return {
            "accuracy": metrics.accuracy(self.numbers, probabilities),
            "balanced_accuracy": metrics.balanced_accuracy(self.numbers, probabilities),
            "auc": metrics.auc(self.numbers, probabilities),
        }

    def headline(self, scores: np.ndarray) -> tuple[str, float | None]:
        return "accuracy", metrics.accuracy(self.numbers, scores)

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes

    @property
    def strata(self) -> np.ndarray:
        return self.numbers

    @property
    def needed_strata(self) -> dict[int, str]:
        return {number: f"class {label!r}" for number, label in enumerate(self.classes)}

    @property
    def c_factor(self) -> float:
        """For two classes, LIBLINEAR and scikit-learn penalise one vector w.

        The solver has w / 2 and -w / 2, whose squares are half that.
        """
        return 2 if self.outputs == 2 else 1

    def restore(self, coefficients: np.ndarray, intercepts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.outputs == 2:  # then the second class's score is the log-odds
            return coefficients - coefficients[0], intercepts - intercepts[0]
        return coefficients, intercepts


@dataclass(frozen=True)
class Squared(Loss):
    """(score - y)^2 / 2, which makes ridge regression with alpha = 1 / C.

    The solver sees y at mean 0 and variance 1. That changes neither the fit nor the meaning of C, and it
    frees the tolerances from y's units.
    """

    values: np.ndarray
    centre: float
    spread: float

    name = "squared"
    figure_names = ("r2", "spearman", "rmse")
    best_by = "r2"
    shift_invariant = False

    @classmethod
    def of(cls, labels: list[str], events: np.ndarray | None = None, classes: tuple[str, ...] = ()) -> Loss:
        values = _as_numbers(labels)
        return cls(np.ones(len(values)), values, float(values.mean()), float(values.std()))

    def check(self) -> None:
        if not np.ptp(self.values):
            raise FvError(f"every item has the label {self.values[0]:g}", "Choose another --label-column.")

    def describe(self) -> str:
        return f"{len(self)} items"

    def value(self, items: slice, scores: np.ndarray) -> float:
        return float(self.weights[items] @ self._errors(items, scores)[:, 0] ** 2) / 2

    def derivatives(self, items: slice, scores: np.ndarray) -> tuple[np.ndarray, Hessian]:
        weights = self.weights[items, None]
        return weights * self._errors(items, scores), lambda change: weights * change

    def figures(self, scores: np.ndarray) -> Figures:
        return {
            "r2": metrics.r2(self.values, scores[:, 0]),
            "spearman": metrics.spearman(self.values, scores[:, 0]),
            "rmse": metrics.rmse(self.values, scores[:, 0]),
        }

    def headline(self, scores: np.ndarray) -> tuple[str, float | None]:
        return super().headline(scores * self.spread + self.centre)

    def restore(self, coefficients: np.ndarray, intercepts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return coefficients * self.spread, intercepts * self.spread + self.centre

    def _errors(self, items: slice, scores: np.ndarray) -> np.ndarray:
        return scores - (self.values[items, None] - self.centre) / self.spread


@dataclass(frozen=True)
class Cox(Loss):
    """Minus the log of Cox's partial likelihood: the sum over events of  log(D) - score.

    A score is the log of a relative hazard, and D sums the hazards of those still at risk: see RiskSets.
    A weight is 0 or 1.
    """

    times: np.ndarray
    events: np.ndarray  # false where the time is censored

    name = "cox"
    figure_names = ("c_index",)
    best_by = "c_index"
    separable = False

    @classmethod
    def of(cls, labels: list[str], events: np.ndarray | None = None, classes: tuple[str, ...] = ()) -> Loss:
        times = _as_numbers(labels)
        if (times < 0).any():
            raise FvError(f"a survival time is negative: {times.min():g}", "Mend it, or leave it blank.")
        return cls(np.ones(len(times)), times, np.asarray(events, bool))

    def check(self) -> None:
        if not self.events.any():
            raise FvError(
                "every time is censored", "Check which of --event-column and --censored-column fits."
            )
        if not np.ptp(self.times):
            raise FvError(f"every item has the time {self.times[0]:g}", "Choose another --label-column.")

    def describe(self) -> str:
        return f"{len(self)} items with {self.events.sum()} events"

    def value(self, items: slice, scores: np.ndarray) -> float:
        risks = self._risk_sets
        own = scores[risks.order, 0]
        return float((risks.over_items(own) - own[risks.events]).sum())

    def derivatives(self, items: slice, scores: np.ndarray) -> tuple[np.ndarray, Hessian]:
        """With P[event, item] the item's share of the event's D:  P'1 - event,  and  diag(P'1) - P'P."""
        risks = self._risk_sets
        own = scores[risks.order, 0]
        log_totals = risks.over_items(own)
        expected = np.exp(own + risks.over_events(-log_totals))
        gradient = np.zeros_like(scores)
        gradient[risks.order, 0] = expected
        gradient[risks.order[risks.events], 0] -= 1

        def hessian(change: np.ndarray) -> np.ndarray:
            moves = change[risks.order, 0]
            moves -= moves.min()  # a shift changes nothing, and this one gives the moves logs
            with np.errstate(divide="ignore"):
                log_means = risks.over_items(own + np.log(moves)) - log_totals
            product = np.zeros_like(change)
            product[risks.order, 0] = expected * moves - np.exp(
                own + risks.over_events(log_means - log_totals)
            )
            return product

        return gradient, hessian

    def figures(self, scores: np.ndarray) -> Figures:
        return {"c_index": metrics.c_index(self.times, self.events, scores[:, 0])}

    @property
    def strata(self) -> np.ndarray:
        return self.events.astype(int)

    @property
    def needed_strata(self) -> dict[int, str]:
        return {1: "the uncensored part of the study"}

    @cached_property
    def _risk_sets(self) -> RiskSets:
        return RiskSets(self.times, self.events, np.flatnonzero(self.weights))


class RiskSets:
    """Who is at risk at each event, as a matrix A (events, items) that is never built.

    An item counts 1 at every event that it outlives, or at whose time it is censored. Where d events tie,
    their order is unknown. Efron's rule then counts each of their items 1 - l / d at the l-th of them.

    In order of time, both products with A are running sums. They are taken in logs, since hazards can span
    more than a float's range.
    """

    def __init__(self, times: np.ndarray, events: np.ndarray, items: np.ndarray) -> None:
        self.order = items[np.lexsort((~events[items], times[items]))]  # of a tie, the events come first
        self.events = np.flatnonzero(events[self.order])  # their places in that order
        event_times = times[self.order[self.events]]
        _, self._firsts, self._ties, sizes = np.unique(
            event_times, return_index=True, return_inverse=True, return_counts=True
        )
        ranks = np.arange(len(self.events)) - self._firsts[self._ties]
        self._log_shares = np.log1p(-ranks / sizes[self._ties])
        # For each event, the first item after its tie. For each item, the events in ties before it.
        self._survivors = (self.events[self._firsts] + sizes)[self._ties]
        self._outlived = np.searchsorted(self._survivors, np.arange(len(self.order)), "right")

    def over_items(self, logs: np.ndarray) -> np.ndarray:
        """(events,): log(A exp(logs))."""
        later = np.append(np.logaddexp.accumulate(logs[::-1])[::-1], -np.inf)
        tied = np.logaddexp.reduceat(logs[self.events], self._firsts)
        return np.logaddexp(later[self._survivors], self._log_shares + tied[self._ties])

    def over_events(self, logs: np.ndarray) -> np.ndarray:
        """(items,): log(A' exp(logs))."""
        sums = np.append(-np.inf, np.logaddexp.accumulate(logs))[self._outlived]
        tied = np.logaddexp.reduceat(self._log_shares + logs, self._firsts)
        sums[self.events] = np.logaddexp(sums[self.events], tied[self._ties])
        return sums


LOSSES: dict[str, type[Loss]] = {"logistic": Logistic, "squared": Squared, "cox": Cox}


def _as_numbers(labels: list[str]) -> np.ndarray:
    if words := [repr(label) for label in dict.fromkeys(labels) if not is_number(label)]:
        remedy = "Write them plainly, as 1234.5, or name another --label-column."
        raise FvError(f"a regressor needs numbers, and the labels include {listing(words, 3)}", remedy)
    values = np.array([float(label) for label in labels])
    if abs(values).max() > MAX_NUMBER:
        raise FvError(
            f"the label {labels[abs(values).argmax()]} is beyond {MAX_NUMBER:g}", "Rescale the labels."
        )
    return values


def _look_continuous(counts: Counter[str]) -> bool:
    """Whether labels are measurements, such as ages or doses, and not the numbers of classes."""
    if not all(map(is_number, counts)):
        return False
    values = sorted(map(float, counts))
    if not all(value.is_integer() for value in values):
        return len(counts) > FEW_CLASSES or 2 * len(counts) > counts.total()
    numbering = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    return len(counts) > FEW_CLASSES and not numbering and min(counts.values()) == 1
