"""evaluate for search: how well a kernel retrieves, or which recipe finds the queries' answers best."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fvcli.encode.vectors import Vectors
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError, UsageError
from fvcli.io.containers import kind_of, open_container
from fvcli.io.item_table import ItemTable, spelled_alike
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.files import Files
from fvcli.io.read.options import LabelOptions
from fvcli.io.read.selection import choose_items
from fvcli.io.source import reading
from fvcli.io.write.publish import Output
from fvcli.io.write.readable import aligned
from fvcli.io.write.records import write_json
from fvcli.learn.compare import Candidate, candidate_vectors, each_message_once, take_items
from fvcli.learn.report import write_lines
from fvcli.learn.targets import joined_groups
from fvcli.search.operands import MAX_SIDE, sides
from fvcli.search.pairs import read_answers
from fvcli.search.products import Product
from fvcli.search.rankings import Rankings
from fvcli.search.scoring import Ranking, Search, answers_by_label

log = logging.getLogger("fvcli")
# The mean row, centred and at unit length, so that its scores are cosines.
MEAN = "-k 1 --no-root --pca 0 --preset vlad"
TRIES = ("--preset improved", "--preset vlad")  # each wins some searches, and they share the default's fit
MAX_SCORES = 1 << 23  # that are held at once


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


def evaluate_retrieval(job: Job, file: str, options: LabelOptions, truth: str | None = None) -> None:
    """The right answers are the pairs in `truth`, or else the items with a query's label."""
    if truth and (options.folder_labels or options.label_column):
        raise UsageError("--truth and the labels both give the right answers", "Leave one out.")
    container = job.files.open_whole(file)
    rankings = Rankings.of(container)
    places, queries = choose_items(job.files, rankings.queries, options)
    queries = queries.take(np.argsort(places))
    places = sorted(places)
    _, candidates = choose_items(job.files, rankings.candidates, replace(options, select=()))
    if truth:
        listed = read_answers(job.files, truth, rankings.queries.names, candidates.names)
        answers = [listed[place] for place in places]
    elif queries.labels and candidates.labels:
        answers = answers_by_label(queries.labels, candidates.labels)
        if rankings.copies:
            row_copies, column_copies = rankings.copies
            queries, candidates = _with_copies_grouped(
                queries, candidates, [*row_copies[places], *column_copies]
            )
    else:
        cause = f"{container.source.name}: its items have no labels"
        raise FvError(cause, "Add --truth PAIRS, --labels FILE or --folder-labels.")
    output = job.start()
    job.machine.admit(held=80 * rankings.width)  # a row, its order and their temporaries
    search = Search(queries, candidates, answers, rankings.selves[places], rankings.top)
    result = {"recipe": container.source.name, **search.figures(rankings.of_rows(places))}
    if output.format == "json":
        write_json(output, {"results": [result]})
    else:
        write_lines(output, _table("queries", [result]))


def _with_copies_grouped(
    queries: ItemTable, candidates: ItemTable, copies: list[int]
) -> tuple[ItemTable, ItemTable]:
    """Copies join one group, as in a study. `copies` has a number for each query, and then each candidate."""
    log.info(
        "%d queries have a copy among the columns; it counts as no answer",
        np.count_nonzero(copies[: len(queries)]),
    )
    groups = spelled_alike(
        group for side in (queries, candidates) for group in side.groups or [""] * len(side)
    )
    numbers = joined_groups(groups, copies)
    joined = [
        str(number) if group or copy else ""
        for number, group, copy in zip(numbers, groups, copies, strict=True)
    ]
    return queries.plus(groups=joined[: len(queries)]), candidates.plus(groups=joined[len(queries) :])


def compare_searches(
    job: Job,
    output: Output,
    catalog: Catalog,
    candidates: list[Candidate],
    train: np.ndarray,
    test: np.ndarray,
    truth: str,
    saved: Output | None = None,
) -> Candidate:
    """Fit each recipe on the references, the items `train`, and search them for `test`. Returns the best."""
    references, queries = catalog.table.take(train), catalog.table.take(test)
    answers = read_answers(job.files, truth, queries.names, references.names)
    columns = np.full(len(catalog.items), -1)
    columns[train] = np.arange(len(train))
    search = Search(queries, references, answers, selves=columns[test])
    training = take_items(catalog, train)
    figures = {}
    with each_message_once():
        for candidate, vectors in candidate_vectors(catalog, training, candidates, job.machine, output):
            rankings = _rankings(vectors.part(test), vectors.part(train), job.machine)
            figures[candidate.name] = search.figures(rankings)

    def merit(candidate: Candidate) -> tuple[float, float]:
        """Most searches act on their first answer. A tie goes to the mAP, and then to the earlier line."""
        found = figures[candidate.name]
        return round(found["recall"]["1"], 9), round(found["map"], 9)

    best = max(candidates, key=merit)
    results = [{"recipe": each.name, **figures[each.name], "commands": each.commands} for each in candidates]
    method = f"{results[0]['queries']} queries among {len(train)} references"
    if output.format == "json":
        write_json(output, {"results": results, "method": method, **catalog.skip_report})
    else:
        advice = f"To make the vectors of the references by the best line ({best.name}), add --save FILE."
        if saved:
            advice = f"The vectors of the references by the best line ({best.name}) go to {saved.target}."
        write_lines(output, [*_table("recipe", results), "", f"For {method}.", advice])
    return best


def _rankings(queries: Vectors, references: Vectors, machine: Machine) -> Iterator[Ranking]:
    count = len(references.rows)
    columns = np.arange(count)
    for side in sides(len(queries.rows), min(max(MAX_SCORES // count, 1), MAX_SIDE)):
        product = Product(queries.part(side), references, machine, held=8 * len(side) * count)
        yield from (Ranking(row, columns, whole=True) for row in product.in_memory())


def _table(first: str, results: list[dict[str, Any]]) -> list[str]:
    """A line for each result, which starts with its entry `first`."""
    rows = [[first, "mAP", *(f"recall at {k}" for k in results[0]["recall"])]]
    for result in results:
        figures = [result["map"], *result["recall"].values()]
        rows.append([str(result[first]), *("-" if figure is None else f"{figure:.1%}" for figure in figures)])
    return aligned(rows)
