from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

import click

from fvcli.cli.command import COUNT, FILE, Given, Group, argument, command, flag, option, require_unused
from fvcli.cli.extract import IMAGES
from fvcli.cli.options.candidates import Recipes
from fvcli.cli.options.input import LABELS, ROWS, STUDY, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import job_for, output_group, second_output
from fvcli.errors import FvError, UsageError
from fvcli.io.read.options import LabelOptions
from fvcli.learn.options import SplitOptions

if TYPE_CHECKING:
    from fvcli.encode.vectors import Vectors
    from fvcli.engine.job import Job
    from fvcli.io.read.catalog import Catalog
    from fvcli.upstream import Inputs

STUDYING = Group(
    "Recipes and results",
    [
        option(
            "--save",
            "Fit the best line on all the items, and write it as one file.",
            metavar="FILE",
            type=FILE,
        ),
        option(
            "--try tries",
            "Also try these options of fit-gmm, encode and fit-classifier.",
            metavar="'OPTIONS'",
            multiple=True,
        ),
        option(
            "--predictions",
            "Write the best line's prediction for each tested item.",
            metavar="FILE",
            type=FILE,
        ),
        flag("--regression", "The labels are numbers to predict, not classes."),
    ],
    "studying",
)
SPLITS = Group(
    "Splits",
    [
        option("--folds", "Stratified folds.  [default: 5]", metavar="N", type=click.IntRange(2)),
        option(
            "--train",
            "A given split's training side, written as for --select.",
            metavar="ITEMS",
            multiple=True,
        ),
        option("--test", "Its test side.", metavar="ITEMS", multiple=True),
        option("--shots", "Train on N items a class, and test on the rest.", metavar="N", type=COUNT),
        option("--repeats", "Split R times.  [default: 1; with --shots 5]", metavar="R", type=COUNT),
        option("--seed", "Of the splits and the fits.  [default: 0]", metavar="N", type=click.IntRange(0)),
    ],
    "splitting",
)
TRUTH = option("--truth", "The right answers: a line `query answer` for each.", metavar="PAIRS", type=FILE)


@command(
    argument("inputs", "INPUT..."),
    LABELS,
    STUDYING,
    SPLITS,
    STUDY,
    Group("Search", [TRUTH]),
    output_group("evaluation", extra=(flag("--json", "The same as --format json."),)),
    IMAGES,
    ROWS,
    MACHINE,
)
def evaluate(
    inputs: tuple[str, ...],
    truth: str | None,
    studying: Given,
    splitting: Given,
    describing: Given,
    reading: Given,
    writing: Given,
    running: Given,
) -> None:
    """Compare recipes on held-out items, and save the best.

    On labelled images or descriptors, it compares the default vector with mean pooling and with each --try,
    fitting everything again in each split. On vectors or codes, only the last stage is fitted.
    The labels are classes, numbers with --regression, or
    survival times with --event-column or --censored-column. With --truth it compares searches of
    the --train side for the --test side. On a kernel or its --top neighbours, it gives mAP and recall.

    Example:
      fvcli evaluate photos/ --folder-labels --try '-k 256' --save classifier.h5
    """
    from fvcli.encode.vectors import Vectors
    from fvcli.io.read.selection import for_sides
    from fvcli.learn import searching
    from fvcli.learn.evaluate import Outputs, evaluate_search, evaluate_study
    from fvcli.upstream import Inputs

    if writing["json"]:
        writing["format"] = "json"
    options = input_options(reading)
    with job_for("evaluation", writing, running) as job:
        if searching.is_retrieval(job.files, inputs):
            given = studying | splitting | describing | reading
            require_unused(
                "is for descriptors, not for a kernel", given, *(str(own.name) for own in LABELS.options)
            )
            searching.evaluate_retrieval(job, inputs[0], options, truth)
            return
        splits = SplitOptions(**splitting, fold_column=options.fold_column)
        kind = _kind_to_save(truth, studying, splits, options)
        if splits.train:
            options = for_sides(job.files, options, splits.train + splits.test)
            reading |= {"labels": options.labels, "select": options.select}
        recipes = Recipes(inputs, reading, describing, splits.seed, kind)
        tries = studying["tries"]
        if truth:
            candidates = recipes.for_descriptors(searching.TRIES + tries, searching.MEAN)
        else:
            candidates = recipes.for_descriptors(tries)
        saved = second_output(job, kind, studying["save"], "--save") if "save" in studying else None
        table = None
        if "predictions" in studying:
            table = second_output(job, "table", studying["predictions"], "--predictions")
        job.start()  # so that a taken name is refused before any image is read

        items = _open(job, Inputs(inputs, options, describing))
        outputs = Outputs(job.start(), saved, table)
        if isinstance(items, Vectors):
            if truth:
                raise UsageError("vectors have no recipes to compare", "Give evaluate their kernel.")
            candidates = recipes.for_vectors(tries)
        elif truth:
            evaluate_search(job, items, candidates, splits, options, truth, outputs)
            return
        evaluate_study(job, items, candidates, splits, options, kind == "regressor", outputs)


def _kind_to_save(truth: str | None, studying: Given, splits: SplitOptions, options: LabelOptions) -> str:
    """What the best line ends in."""
    regression = studying["regression"] or options.event_column or options.censored_column
    if not truth:
        return "regressor" if regression else "classifier"
    if not splits.train:
        remedy = "Give a kernel as HDF5, or name the references with --train and the queries with --test."
        raise UsageError("--truth goes with one kernel, or with a given split", remedy)
    if regression or "predictions" in studying:
        raise UsageError("--truth scores a search, which predicts no label", "Leave it out, or the other.")
    return "vectors"


def _open(job: Job, source: Inputs) -> Catalog | Vectors:
    from fvcli.encode.vectors import open_vectors

    path, *others = source.arguments
    if source.are_vectors(job.files, widths=[]):
        if others:
            raise UsageError("evaluate takes one file of vectors", "Join them with merge.")
        source.require_only_labels()
        return open_vectors(job.files, path).choose(job.files, source.reading)
    # As descriptors, a lone matrix would be one item, and one item cannot be split.
    if source.reading.labels and not others and source == source.only_labels():
        matrix = None
        with suppress(FvError):
            matrix = open_vectors(job.files, path)
        if matrix and not matrix.apart:
            return matrix.choose(job.files, source.reading)
    return source.descriptors(job)
