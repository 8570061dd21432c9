"""evaluate on a kernel."""

from __future__ import annotations

import os
from collections.abc import Sequence

from fvcli.engine.job import Job
from fvcli.errors import FvError, UsageError
from fvcli.io.arrays import Container
from fvcli.io.containers import kind_of, open_container
from fvcli.io.read.files import Files
from fvcli.io.read.labels import label_names
from fvcli.io.read.opening import InputOptions
from fvcli.io.read.selection import select
from fvcli.io.source import reading
from fvcli.learn.report import write_retrieval
from fvcli.search.pairs import read_answers
from fvcli.search.retrieval import Rankings, answers_by_label, retrieval_figures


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
