"""Training a classifier on labelled vectors, or on their kernel when that is smaller."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from hashlib import blake2b
from typing import Any

import numpy as np

from fvcli.batch import Rows
from fvcli.encode.vectors import Vectors, open_vectors
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError, listing, located
from fvcli.io.read.labels import sort_labels
from fvcli.io.read.opening import InputOptions
from fvcli.io.write.spreadsheet import is_number
from fvcli.learn.classifier import Classifier, save_classifier
from fvcli.learn.cross_validation import FOLDS, STRENGTHS, CrossValidation
from fvcli.learn.logistic import TILE_VALUES, Dual, Point, Primal, Problem, Space
from fvcli.learn.options import ClassifierOptions
from fvcli.learn.splits import Targets
from fvcli.mixture.moments import Moments, total
from fvcli.progress import progress
from fvcli.search.products import Product, sides

EXACT = 1e-12  # the last fit's tolerance
FEW_CLASSES = 10  # up to this many different numbers may well be grades or codes
MARK_VALUES = 256
log = logging.getLogger("fvcli")


def targets_of(labels: list[str] | None, groups: list[str] | None) -> Targets:
    if not labels:
        raise FvError("the items have no labels", "Add --labels FILE or --folder-labels.")
    classes = sort_labels(labels)
    if len(classes) < 2:
        raise FvError(f"every item has the label {classes[0]!r}", "A classifier needs two classes.")
    if _continuous(labels):
        cause = f"the labels look continuous: {len(classes)} different numbers, such as {listing(classes, 3)}"
        raise FvError(cause, "fvcli classifies. Put them in ranges or, if they are classes, give them names.")
    return Targets.of(classes, labels, groups)


def _continuous(labels: list[str]) -> bool:
    """Whether the labels are measurements, such as ages or doses, and not the numbers of classes."""
    counts = Counter(labels)
    if not all(map(is_number, counts)):
        return False
    values = sorted(map(float, counts))
    if not all(value.is_integer() for value in values):
        return len(counts) > FEW_CLASSES or 2 * len(counts) > len(labels)
    numbering = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    return len(counts) > FEW_CLASSES and not numbering and min(counts.values()) == 1


def marks(vectors: Vectors) -> list[int]:
    """A hash of each item's name and some of its values, by which predict knows a training item."""
    stride = max(vectors.length // MARK_VALUES, 1)
    samples = (row[::stride].astype("<f8") for piece in vectors.pieces() for row in piece)
    return [
        int.from_bytes(blake2b(name.encode() + sample.tobytes(), digest_size=8).digest(), "little") >> 1
        for name, sample in zip(vectors.names, samples, strict=True)
    ]


def probabilities(classifier: Classifier, vectors: Vectors) -> np.ndarray:
    """(items, classes)."""
    parts = []
    with progress("predict", len(vectors.names), "vectors") as advance:
        for piece in vectors.pieces():
            parts.append(classifier.probabilities(piece))
            advance(len(piece))
    return np.concatenate(parts)


@dataclass(frozen=True, kw_only=True)
class Standardised(Vectors):
    """Vectors less their mean, at a total variance of 1.

    Neither step changes the classifier. They free the choice of C from the data's units, and keep what
    all the vectors have in common from using up the digits of a float32 kernel.
    """

    centre: np.ndarray  # (F,)
    spread: float

    @classmethod
    def of(cls, vectors: Vectors) -> Standardised:
        moments = total(Moments.of_rows(Rows(piece), full=False) for piece in vectors.pieces())
        spread = float(np.sqrt(moments.scatter.sum() / moments.rows))
        if not spread:
            raise FvError("all the vectors are the same, so they cannot tell classes apart")
        if not np.isfinite(spread):
            raise FvError("the vectors' variance is beyond the range of float64", "Rescale them.")
        plain = {field.name: getattr(vectors, field.name) for field in fields(vectors)}
        return cls(**plain, centre=moments.mean[0].astype(vectors.dtype), spread=spread)

    def read(self, columns: slice | None = None) -> np.ndarray:
        values = super().read(columns) - self.centre[columns or slice(None)]
        values /= self.spread
        return values

    def placed_pieces(self) -> Iterator[tuple[slice, np.ndarray]]:
        start = 0
        for piece in self.pieces():
            yield slice(start, start + len(piece)), piece
            start += len(piece)


def train(vectors: Vectors, targets: Targets, options: ClassifierOptions, machine: Machine) -> Classifier:
    folds = 0 if options.c else _fold_count(targets)
    count = len(targets.numbers)
    dual = vectors.length > count
    held, task_bytes = _memory(vectors, len(targets.classes), dual)
    machine = machine.local
    machine.admit(held, task_bytes)

    standard = Standardised.of(vectors)
    space = _dual(standard, machine, held) if dual else _primal(standard)
    class_sizes = np.bincount(targets.numbers, minlength=len(targets.classes))
    balanced = count / len(class_sizes) / class_sizes[targets.numbers]
    weights = balanced if options.balance else np.ones(count)
    report: dict[str, Any] = {"balanced": options.balance}
    with machine.executor(task_bytes, held=held) as executor:
        if options.c:
            strength = options.c * standard.spread**2 / _two_class_factor(targets)
            start = Point.zero(space.size, len(class_sizes))
        else:
            splits = targets.folds(folds, np.random.default_rng(options.seed))
            with progress("classifier", len(STRENGTHS), "values of C") as advance:
                validation = CrossValidation(space, targets.numbers, weights, splits)
                strength, report["cross_validated_accuracy"], start = validation.choose(executor.map, advance)
        solution = Problem(space, targets.numbers, strength * weights).solve(start, EXACT)
        coefficients = _combine(standard, solution.coefficients) if dual else solution.coefficients.T
        coefficients /= standard.spread
        intercepts = solution.intercepts - coefficients @ standard.centre
    if len(targets.classes) == 2:  # then the second class's score is the log-odds
        coefficients = coefficients - coefficients[0]
        intercepts = intercepts - intercepts[0]
    report["c"] = options.c or strength / standard.spread**2 * _two_class_factor(targets)
    return Classifier(targets.classes, coefficients, intercepts, vectors.model, vectors.options or {}, report)


def _two_class_factor(targets: Targets) -> int:
    """C as LIBLINEAR and scikit-learn count it, over C as the solver does.

    For two classes they penalise one vector w. The solver has w / 2 and -w / 2, whose squares are half that.
    """
    return 2 if len(targets.classes) == 2 else 1


def _fold_count(targets: Targets) -> int:
    label, groups = targets.rarest()
    if groups < 2:
        cause = f"class {label!r} has only one {'group' if targets.grouped else 'item'}"
        raise FvError(f"{cause}, too few to cross-validate", "Give -C, such as -C 100.")
    return min(FOLDS, groups)


def _memory(vectors: Vectors, classes: int, dual: bool) -> tuple[int, int]:
    """The bytes that training holds throughout, and those of one fold's solver."""
    count = len(vectors.rows)
    data = count * count * vectors.dtype.itemsize if dual else 8 * count * vectors.length
    point = 16 * min(count, vectors.length) * classes
    result = 16 * vectors.length * classes  # and one piece's part of it
    probabilities = 4 * count * classes
    # Each fold keeps its last two solutions. A solver works with about ten points, and a few tiles.
    return data + (2 * FOLDS + 2) * point + result, 10 * point + 2 * probabilities + 48 * TILE_VALUES


def _primal(vectors: Standardised) -> Space:
    values = np.empty((len(vectors.rows), vectors.length))
    for items, piece in vectors.placed_pieces():
        values[items] = piece
    return Primal(values)


def _dual(vectors: Standardised, machine: Machine, held: int) -> Space:
    count = len(vectors.rows)
    kernel = np.empty((count, count), vectors.dtype)
    for (rows, columns), values in Product(vectors, None, machine, held=held).symmetric_tiles(sides(count)):
        kernel[rows.start : rows.stop, columns.start : columns.stop] = values
    return Dual(kernel)


def _combine(vectors: Standardised, duals: np.ndarray) -> np.ndarray:
    """(classes, F): the solution, which is the sum of the vectors weighted by `duals` (items, classes)."""
    coefficients = np.zeros((duals.shape[1], vectors.length))
    for items, piece in vectors.placed_pieces():
        coefficients += duals[items].T @ piece
    return coefficients


def fit_classifier(job: Job, file: str, options: ClassifierOptions, reading: InputOptions) -> None:
    vectors = open_vectors(job.files, file).choose(job.files, reading)
    output = job.start()
    with located(vectors.file):
        targets = targets_of(vectors.labels, vectors.groups)
    classifier = train(vectors, targets, options, job.machine)
    save_classifier(
        output, replace(classifier, training_marks=frozenset(marks(vectors)), stages=vectors.stages)
    )

    count = len(vectors.names)
    held_out = classifier.report.get("cross_validated_accuracy")
    groups = f" in {len(set(vectors.groups))} groups" if vectors.groups else ""
    checked = "" if held_out is None else f", cross-validated accuracy {held_out:.1%}"
    summary = f"{len(classifier.classes)} classes from {count} vectors{groups}"
    log.info("%s: C = %.3g%s", summary, classifier.report["c"], checked)
    commonest = max(Counter(vectors.labels).values()) / count
    if held_out is not None and held_out <= commonest and not options.balance:
        log.warning(
            "that is no better than always naming the commonest class, which gets %.1f%%", 100 * commonest
        )
