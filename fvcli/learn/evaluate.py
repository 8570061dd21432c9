"""evaluate: its splits, its report, and the best line's predictions and pipeline."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fvcli.encode.run import write_vectors
from fvcli.encode.vectors import Vectors
from fvcli.engine.contents import Contents, descriptor_contents
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.engine.unreadable import drop_unreadable
from fvcli.errors import FvError, UsageError
from fvcli.io.item_table import ItemTable
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.files import Files
from fvcli.io.read.options import LabelOptions
from fvcli.io.read.selection import select
from fvcli.io.write.publish import Output
from fvcli.learn.compare import (
    Candidate,
    Comparison,
    Outcome,
    candidate_vectors,
    each_message_once,
    summary,
    take_items,
)
from fvcli.learn.head import save_head
from fvcli.learn.losses import Loss
from fvcli.learn.marks import vector_marks
from fvcli.learn.options import SplitOptions
from fvcli.learn.predict import Predictions
from fvcli.learn.report import write_comparison
from fvcli.learn.searching import compare_searches
from fvcli.learn.splits import (
    FOLDS,
    Split,
    few_shots,
    given_folds,
    require_apart,
    stratified_folds,
    without_copies,
)
from fvcli.learn.targets import Targets, left_out_words, usable_items
from fvcli.mixture.base import softmax

SHOT_REPEATS = 5


class Outputs(NamedTuple):
    report: Output
    saved: Output | None = None  # a head, or the vectors of a search
    predictions: Output | None = None


class Division(NamedTuple):
    splits: list[Split]
    independent: int  # how many of them count towards a standard error
    words: str
    copies: int = 0  # of training items, which a given split would have tested


def evaluate_search(
    job: Job,
    catalog: Catalog,
    candidates: list[Candidate],
    splitting: SplitOptions,
    options: LabelOptions,
    truth: str,
    outputs: Outputs,
) -> None:
    """The training side is the references, and the test side the queries."""
    _drop_bad_items(catalog, job.machine)
    train, test = _given_sides(job.files, catalog, splitting, options)
    best = compare_searches(job, outputs.report, catalog, candidates, train, test, truth, outputs.saved)
    if outputs.saved:
        references = take_items(catalog, train)
        for _, vectors in candidate_vectors(references, references, [best], job.machine, outputs.saved):
            write_vectors(outputs.saved, vectors, job.machine)


def evaluate_study(
    job: Job,
    items: Catalog | Vectors,
    candidates: list[Candidate],
    splitting: SplitOptions,
    options: LabelOptions,
    regression: bool,
    outputs: Outputs,
) -> None:
    """Under --train and --test, other items take no part."""
    machine = job.machine
    skip_report = {}
    if isinstance(items, Catalog):
        _drop_bad_items(items, machine)
        skip_report = items.skip_report
    sides = _given_sides(job.files, items, splitting, options) if splitting.train else None
    table = items.table if regression else items.table.without("events")
    places = np.arange(len(table))
    if sides:
        require_apart(sides, table)
        places = np.union1d(*sides)
    usable, left_out = usable_items(table.take(places))
    places = places[usable]
    table = table.take(places)
    if sides:
        sides = Split(*(np.flatnonzero(np.isin(places, side)) for side in sides))

    items, contents = _with_contents(items, places, machine)
    targets = Targets.of(table, regression, contents.copies())
    if sides or splitting.fold_column:
        division = _given_splits(table, targets, sides, contents)
    else:
        division = _drawn_splits(targets, splitting)
    left_out["copies"] = division.copies

    scores_groups = bool(table.groups) and targets.groups_have_one_class
    comparison = Comparison(items, targets, outputs.report, bool(outputs.predictions), scores_groups)
    with each_message_once():
        outcomes = comparison.run(candidates, division.splits, machine)
        results = [_result(candidate, outcomes[candidate.name], division) for candidate in candidates]
        best = candidates[_best_line(results, targets.loss)]
        method = f"{targets.describe()}, {division.words}{left_out_words(left_out)}"
        report = {"results": results, "method": method, "best": best.name, "left_out": left_out}
        write_comparison(outputs.report, report | skip_report, _closing(best, outputs.saved))
        if outputs.predictions:
            _predictions(table, targets.loss, division.splits, outcomes[best.name]).write(outputs.predictions)
        if outputs.saved:
            save_head(outputs.saved, comparison.fit_all(best, machine))


def _drop_bad_items(catalog: Catalog, machine: Machine) -> None:
    """Under --on-error skip. It comes first, since every recipe and split must have the same items."""
    catalog.require_unique_names()
    drop_unreadable(catalog, catalog.require(None), machine)


def _given_sides(
    files: Files, items: Catalog | Vectors, splitting: SplitOptions, options: LabelOptions
) -> Split:
    names = items.names
    skipped = (
        [entry.name for entry in items.skipped] if isinstance(items, Catalog) else []
    )  # a side may list them
    sides = (
        np.sort(select(files, names + skipped, side, options)) for side in (splitting.train, splitting.test)
    )
    return Split(*(places[places < len(names)] for places in sides))


def _with_contents(
    items: Catalog | Vectors, places: np.ndarray, machine: Machine
) -> tuple[Catalog | Vectors, Contents]:
    """The items at `places`, and the marks by which their copies are known."""
    if isinstance(items, Vectors):
        vectors = items.part(places)
        return vectors, vector_marks(vectors, machine)[1]
    catalog = replace(take_items(items, places), skipping=False)
    return catalog, descriptor_contents(catalog, catalog.require(None), machine)


def _drawn_splits(targets: Targets, options: SplitOptions) -> Division:
    random = np.random.default_rng(options.seed)
    if options.shots:
        if not targets.loss.class_names:
            raise UsageError("--shots counts the items of a class, and a regression has none", "Use --folds.")
        repeats = options.repeats or SHOT_REPEATS
        splits = [few_shots(targets, options.shots, random) for _ in range(repeats)]
        words = "1 split that trains" if repeats == 1 else f"{repeats} splits that train"
        return Division(splits, repeats, f"{words} on {options.shots} a class")
    available, rarest = targets.rarest()
    count = options.folds or max(min(FOLDS, available), 2)
    if available < count:
        remedy = "Lower --folds." if available > 1 else "Add more, or leave a rare class out with --select."
        raise FvError(f"{rarest}, too few for {count} folds", remedy)
    repeats = options.repeats or 1
    splits = [split for _ in range(repeats) for split in stratified_folds(targets, count, random)]
    # A repeat tests the same items again, so it steadies the error's estimate but does not shrink it.
    return Division(splits, count, f"{count} folds" + (f", {repeats} times" if repeats > 1 else ""))


def _given_splits(table: ItemTable, targets: Targets, sides: Split | None, contents: Contents) -> Division:
    given = [sides] if sides else given_folds(table)
    splits = [without_copies(split, contents.certain()) for split in given]
    for split in splits:
        require_apart(split, table)
        available, rarest = targets.take(split.train).rarest()
        if not available:
            remedy = "Change the split, or leave a rare class out with --select."
            raise FvError(f"on the training side of the given split, {rarest}", remedy)
        if not len(split.test):
            cause = "each item on the test side has no label, no descriptors, or a copy on the training side"
            raise FvError(cause, "Change the split.")
    copies = sum(len(before.test) - len(after.test) for before, after in zip(given, splits, strict=True))
    words = f"{len(splits)} given folds"
    if sides:
        words = f"1 given split that trains on {len(splits[0].train)} and tests {len(splits[0].test)}"
    return Division(splits, len(splits), words, copies)


def _result(candidate: Candidate, outcomes: list[Outcome], division: Division) -> dict[str, Any]:
    figures = summary([outcome.figures for outcome in outcomes], division.independent)
    return {"recipe": candidate.name, **figures, "commands": candidate.commands}


def _best_line(results: list[dict[str, Any]], loss: Loss) -> int:
    """A tie goes to the earlier line."""
    figures = [result[loss.best_by] for result in results]
    return int(np.argmax([-np.inf if figure is None else round(figure, 9) for figure in figures]))


def _closing(best: Candidate, head: Output | None) -> str:
    if head:
        return f"The best line ({best.name}), fitted on all the items, goes to {head.target}."
    return f"To fit the best line ({best.name}) on all the items, add --save FILE."


def _predictions(table: ItemTable, loss: Loss, splits: list[Split], outcomes: list[Outcome]) -> Predictions:
    """For each tested item. One that several splits test gets the mean of their probabilities or numbers."""
    sums = np.zeros((len(table), loss.outputs))
    tests = np.zeros(len(table))
    for split, (_, scores) in zip(splits, outcomes, strict=True):
        assert scores is not None
        sums[split.test] += softmax(scores)[0] if loss.class_names else scores
        tests[split.test] += 1
    tested = np.flatnonzero(tests)
    means = sums[tested] / tests[tested, None]
    with np.errstate(divide="ignore"):
        return Predictions(table.take(tested), np.log(means) if loss.class_names else means, loss.class_names)
