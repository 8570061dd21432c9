"""Training a classifier or a regressor on labelled vectors, or on their kernel when that is smaller."""

from __future__ import annotations

import logging
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from fvcli.batch import Rows
from fvcli.encode.vectors import Vectors
from fvcli.engine.contents import group_marks, training_marks
from fvcli.engine.executor import Executor, Machine, one_blas_thread
from fvcli.errors import FvError, UsageError, located
from fvcli.learn.cross_validation import STRENGTHS, CrossValidation
from fvcli.learn.head import Head
from fvcli.learn.losses import Logistic
from fvcli.learn.marks import piece_bytes, vector_marks
from fvcli.learn.options import HeadOptions
from fvcli.learn.report import figure_words
from fvcli.learn.solver import TILE_VALUES, Dual, Point, Primal, Problem, Space
from fvcli.learn.splits import FOLDS, stratified_folds
from fvcli.learn.targets import Targets, left_out_words, usable_items
from fvcli.mixture.moments import Moments, total
from fvcli.progress import progress
from fvcli.search.products import Product

log = logging.getLogger("fvcli")
EXACT = 1e-12  # the last fit's tolerance
# C times the vectors' variance. Beyond this, or under its inverse, one term of the objective is all rounding.
MAX_STRENGTH = 1e20
MAX_DELICATE_STRENGTH = 1e11  # see `train`
MAX_FLOAT32_STRENGTH = 100


def fit_head(
    vectors: Vectors, regression: bool, options: HeadOptions, machine: Machine, with_figures: bool = True
) -> Head:
    """A head for its own file, from the usable items. It knows them again, and what made their vectors.

    `with_figures` reports and records the score of the folds that chose C.
    """
    if not regression:
        vectors = replace(vectors, table=vectors.table.without("events"))
    with located(vectors.file):
        places, left_out = usable_items(vectors.table)
    vectors = vectors.part(places)
    named, contents = vector_marks(vectors, machine)
    with located(vectors.file):
        targets = Targets.of(vectors.table, regression, contents.copies())
    head = train(vectors, targets, options, machine)
    if not with_figures:
        report = {
            name: value for name, value in head.report.items() if not name.startswith("cross_validated_")
        }
        head = replace(head, report=report)
    _report(head, targets, left_out)
    return replace(
        head,
        training_marks=training_marks(named, contents),
        training_groups=group_marks(vectors.groups or ()),
        stages=vectors.stages,
    )


def _report(head: Head, targets: Targets, left_out: dict[str, int]) -> None:
    held_out = {
        name.removeprefix("cross_validated_"): value
        for name, value in head.report.items()
        if name.startswith("cross_validated_") and value is not None
    }
    checked = f", cross-validated {figure_words(held_out, decimals=1)}" if held_out else ""
    log.info("%s%s: C = %.3g%s", targets.describe(), left_out_words(left_out), head.report["c"], checked)
    if "accuracy" in held_out and not head.report["balanced"]:
        commonest = np.bincount(targets.loss.strata).max() / len(targets.loss)
        if held_out["accuracy"] <= commonest + 1e-9:  # a mean over folds is rounded
            remark = "that is no better than always naming the commonest class, which gets %.1f%%"
            log.warning(remark, 100 * commonest)


def train(vectors: Vectors, targets: Targets, options: HeadOptions, machine: Machine) -> Head:
    loss = targets.loss
    if options.balance:
        if not isinstance(loss, Logistic):
            raise UsageError("--balance is for classes", "Leave it out.")
        loss = loss.balanced()
    folds = 0 if options.c else _fold_count(targets)
    dual = vectors.length > len(loss)
    machine = machine.local
    machine.admit(*_memory(vectors, loss.outputs, dual, machine))

    standard = Standardised.of(vectors, machine)
    c_unit = loss.c_factor / standard.spread**2  # the C that the solver counts as 1
    # A regression keeps errors that no vector explains, and C times those multiplies the kernel's rounding.
    delicate = dual and not loss.class_names
    strength = 0.0
    if options.c:
        strength = _given_strength(options.c, c_unit, MAX_DELICATE_STRENGTH if delicate else MAX_STRENGTH)
    if delicate and strength > MAX_FLOAT32_STRENGTH:
        machine = replace(machine, backend=machine.backend.in_double())
    held, task_bytes = _memory(vectors, loss.outputs, dual, machine)
    machine.admit(held, task_bytes)
    with one_blas_thread():
        space = _dual(standard, machine, held) if dual else _primal(standard)
    report: dict[str, Any] = {"balanced": options.balance}
    with machine.executor(task_bytes, held=held) as executor:
        start = Point.zero(space.size, loss.outputs)
        if folds:
            splits = stratified_folds(targets, folds, np.random.default_rng(options.seed))
            with progress("train", len(STRENGTHS), "values of C") as advance:
                strength, figures, start = CrossValidation(space, loss, splits).choose(executor.map, advance)
            report |= {f"cross_validated_{name}": value for name, value in figures.items()}
        solution = Problem(space, loss, strength).solve(start, EXACT)
        weights = _combine(standard, solution.coefficients, executor) if dual else solution.coefficients.T
        weights /= standard.spread
        coefficients, intercepts = loss.restore(weights, solution.intercepts - weights @ standard.centre)
    report["c"] = options.c or strength * c_unit
    vector_options = vectors.options or {}
    return Head(loss.class_names, coefficients, intercepts, vectors.model, vector_options, report, loss.name)


def _fold_count(targets: Targets) -> int:
    available, words = targets.rarest()
    if available < 2:
        raise FvError(f"{words}, too few to cross-validate", "Give -C, such as -C 100.")
    return min(FOLDS, available)


def _given_strength(c: float, c_unit: float, max_strength: float) -> float:
    least, most = c_unit / MAX_STRENGTH, c_unit * max_strength
    if not least <= c <= most:
        cause = f"-C {c:g} is out of range: for these vectors, it runs from {least:.0e} to {most:.0e}"
        raise UsageError(cause, "Leave it out, and cross-validation chooses it.")
    return c / c_unit


@dataclass(frozen=True, kw_only=True)
class Standardised(Vectors):
    """Vectors less their mean, at a total variance of 1.

    Neither step changes the fit. They free the choice of C from the data's units, and keep what
    all the vectors have in common from using up the digits of a float32 kernel.
    """

    centre: np.ndarray  # (F,)
    spread: float

    @classmethod
    def of(cls, vectors: Vectors, machine: Machine) -> Standardised:
        with machine.executor(piece_bytes(vectors)) as executor:
            moments = total(executor.map(_moments, vectors.parts(vectors.piece_items)))
        spread = float(np.sqrt(moments.scatter.sum() / moments.rows))
        if not spread:
            raise FvError("all the vectors are the same, so nothing can be learnt from them")
        if not np.isfinite(spread):
            raise FvError("the vectors' variance is beyond the range of float64", "Rescale them.")
        plain = {field.name: getattr(vectors, field.name) for field in fields(vectors)}
        return cls(**plain, centre=moments.mean[0].astype(vectors.dtype), spread=spread)

    def read(self, columns: slice | None = None) -> np.ndarray:
        values = super().read(columns) - self.centre[columns or slice(None)]
        values /= self.spread
        return values


def _moments(part: Vectors) -> Moments:
    (values,) = part.pieces()
    return Moments.of_rows(Rows(values), full=False)


def _memory(vectors: Vectors, outputs: int, dual: bool, machine: Machine) -> tuple[int, int]:
    """The bytes that training holds throughout, and those of one of its tasks."""
    count = len(vectors.rows)
    data = (
        count * count * Product(vectors, None, machine).dtype.itemsize if dual else 8 * count * vectors.length
    )
    point = 16 * min(count, vectors.length) * outputs
    result = 16 * vectors.length * outputs  # as it is solved and as it is kept
    curvature = max(4 * outputs, 200) * count  # a classifier's probabilities, or Cox's risk sets
    # Each fold keeps its best and last two solutions. A solver works with about ten points and a few tiles.
    solving = 10 * point + 2 * curvature + 48 * TILE_VALUES
    combining = piece_bytes(vectors) + 2 * result if dual else 0
    return data + (3 * FOLDS + 2) * point + result, max(solving, combining)


def _primal(vectors: Standardised) -> Space:
    values = np.empty((len(vectors.rows), vectors.length))
    for start, piece in zip(range(0, len(values), vectors.piece_items), vectors.pieces(), strict=True):
        values[start : start + len(piece)] = piece
    return Primal(values)


def _dual(vectors: Standardised, machine: Machine, held: int) -> Space:
    return Dual(Product(vectors, None, machine, held=held).in_memory())


def _combine(vectors: Standardised, duals: np.ndarray, executor: Executor) -> np.ndarray:
    """(outputs, F): the sum of the vectors weighted by `duals` (items, outputs)."""
    step = vectors.piece_items
    starts = range(0, len(duals), step)
    parts = zip(vectors.parts(step), (duals[start : start + step] for start in starts), strict=True)
    return total(executor.map(_weighted_sum, parts))


def _weighted_sum(work: tuple[Vectors, np.ndarray]) -> np.ndarray:
    part, duals = work
    return duals.T @ part.read()
