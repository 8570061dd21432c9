"""evaluate: how well recipes classify labelled descriptors, or how well a kernel retrieves."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from fvcli.engine.job import Job
from fvcli.engine.unreadable import drop_unreadable
from fvcli.errors import FvError, UsageError
from fvcli.io.arrays import Container
from fvcli.io.containers import kind_of, open_container
from fvcli.io.read.files import Files
from fvcli.io.read.labels import label_names
from fvcli.io.read.opening import InputOptions
from fvcli.io.read.selection import select
from fvcli.io.source import reading
from fvcli.learn.compare import Candidate, Comparison, summary
from fvcli.learn.cross_validation import FOLDS
from fvcli.learn.options import SplitOptions
from fvcli.learn.report import write_comparison, write_retrieval
from fvcli.learn.splits import Split, Targets
from fvcli.learn.train import targets_of
from fvcli.search.pairs import read_answers
from fvcli.search.retrieval import Rankings, answers_by_label, retrieval_figures

log = logging.getLogger("fvcli")
SHOT_REPEATS = 5


def evaluate_descriptors(
    job: Job,
    inputs: Sequence[str],
    candidates: list[Candidate],
    splitting: SplitOptions,
    options: InputOptions,
) -> None:
    catalog = job.catalog(inputs, options)
    output = job.start()
    catalog.require_unique_names()
    drop_unreadable(catalog, catalog.require(None), job.machine)
    targets = targets_of(catalog.labels, catalog.groups)
    splits, independent, method = _splits(targets, splitting)
    # The bad items are gone, and every split must keep all the others.
    comparison = Comparison(replace(catalog, skipping=False), targets, job.machine, output)
    with _each_message_once():
        figures = comparison.run(candidates, splits)
    results = [
        {
            "recipe": candidate.name,
            **summary(figures[candidate.name], independent),
            "commands": candidate.commands,
        }
        for candidate in candidates
    ]
    groups = f" and {len(targets.members)} groups" if targets.grouped else ""
    data = f"{len(catalog.items)} items in {len(targets.classes)} classes{groups}"
    write_comparison(output, {"results": results, "method": f"{data}, {method}", **catalog.skip_report})


def _splits(targets: Targets, options: SplitOptions) -> tuple[list[Split], int, str]:
    """The splits, how many of them are independent, and the words for them."""
    random = np.random.default_rng(options.seed)
    if options.shots:
        repeats = options.repeats or SHOT_REPEATS
        splits = [targets.shots(options.shots, random) for _ in range(repeats)]
        words = "1 split that trains" if repeats == 1 else f"{repeats} splits that train"
        return splits, repeats, f"{words} on {options.shots} a class"
    label, available = targets.rarest()
    count = options.folds or max(min(FOLDS, available), 2)
    if available < count:
        things = f"{available} {'group' if targets.grouped else 'item'}{'s' * (available > 1)}"
        remedy = "Lower --folds." if available > 1 else "Leave that class out with --select."
        raise FvError(f"class {label!r} has {things}, too few for {count} folds", remedy)
    repeats = options.repeats or 1
    splits = [split for _ in range(repeats) for split in targets.folds(count, random)]
    # A repeat tests the same items again, so it steadies the error's estimate but does not shrink it.
    return splits, count, f"{count} folds" + (f", {repeats} times" if repeats > 1 else "")


@contextmanager
def _each_message_once() -> Iterator[None]:
    """Every split would repeat the same warnings."""
    seen = set()

    def is_new(record: logging.LogRecord) -> bool:
        key = record.msg if record.levelno >= logging.WARNING else record.getMessage()
        new = key not in seen or record.levelno == logging.DEBUG
        seen.add(key)
        return new

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def is_retrieval(files: Files, inputs: Sequence[str]) -> bool:
    """Whether the `inputs` are one kernel, or its neighbours."""
    path = inputs[0]
    if len(inputs) > 1 or os.path.isdir(path) or not (path == "-" or os.path.exists(path)):
        return False
    source = files.find(path)
    try:
        with reading(source.name):
            return kind_of(open_container(source)) in ("kernel", "neighbours")
    except FvError:
        return False  # a table may need the input options; reading it with them reports any fault


def evaluate_retrieval(job: Job, file: str, options: InputOptions, truth: str | None = None) -> None:
    container = job.files.open_whole(file)
    rankings = Rankings.of(container)
    rows = select(job.files, rankings.queries, options.select)
    if truth and (options.labels or options.folder_labels):
        raise UsageError("--truth and the labels both give the right answers", "Leave one out.")
    if truth:
        answers = read_answers(job.files, truth, rankings.queries, rankings.candidates)
    else:
        answers = answers_by_label(*_labels(job.files, container, rankings, options))
    output = job.start()
    job.machine.admit(held=40 * rankings.depth)  # a row, its order and their temporaries
    figures = retrieval_figures(rankings, rows, [answers[row] for row in rows])
    write_retrieval(output, {"results": [{"recipe": container.source.name, **figures}]})


def _labels(files: Files, container: Container, rankings: Rankings, options: InputOptions) -> list[list[str]]:
    """Those of the rows and those of the columns: from the options, or else from the file."""
    names = list(dict.fromkeys(rankings.queries + rankings.candidates))
    # A kernel's rows may be any selection of the items, so labels must go by name and not by position.
    given = label_names(files, options, names, list(range(len(names))), sorted_by_name=True).labels
    if given:
        by_name = dict(zip(names, given, strict=True))
        return [[by_name[name] for name in side] for side in (rankings.queries, rankings.candidates)]
    with reading(container.source.name):
        stored = [container.texts(key) or [] for key in ("row_labels", "column_labels")]
        if list(map(len, stored)) != [len(rankings.queries), len(rankings.candidates)]:
            raise FvError("its items have no labels", "Add --truth PAIRS, --labels FILE or --folder-labels.")
    return stored
