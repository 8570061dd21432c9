import click

from fvcli.cli.command import COUNT, FILE, Given, Group, argument, command, flag, option, require_unused
from fvcli.cli.options.candidates import Recipes
from fvcli.cli.options.input import LABELS, ROWS, STUDY, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import job_for, output_group, second_output
from fvcli.errors import UsageError
from fvcli.learn.options import SplitOptions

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
    ROWS,
    output_group("evaluation", extra=(flag("--json", "The same as --format json."),)),
    MACHINE,
)
def evaluate(
    inputs: tuple[str, ...],
    truth: str | None,
    studying: Given,
    splitting: Given,
    reading: Given,
    writing: Given,
    running: Given,
) -> None:
    """Compare recipes on held-out items, and save the best.

    On labelled items, it compares the default vector with mean pooling and with each --try,
    fitting everything again in each split. The labels are classes, numbers with --regression, or
    survival times with --event-column or --censored-column. With --truth it compares searches of
    the --train side for the --test side. On a kernel or its --top neighbours, it gives mAP and recall.

    Example:
      fvcli evaluate photos/ --folder-labels --try '-k 256' --save classifier.h5
    """
    from fvcli.io.read.selection import for_sides
    from fvcli.learn import searching
    from fvcli.learn.evaluate import Outputs, evaluate_search, evaluate_study

    if writing["json"]:
        writing["format"] = "json"
    options = input_options(reading)
    with job_for("evaluation", writing, running) as job:
        if searching.is_retrieval(job.files, inputs):
            require_unused(
                "is for descriptors, not for a kernel",
                studying | splitting | reading,
                *(str(own.name) for own in LABELS.options),
            )
            searching.evaluate_retrieval(job, inputs[0], options, truth)
            return
        splits = SplitOptions(**splitting, fold_column=options.fold_column)
        if truth and not splits.train:
            remedy = "Give a kernel as HDF5, or name the references with --train and the queries with --test."
            raise UsageError("--truth goes with one kernel, or with a given split", remedy)
        regression = bool(studying["regression"] or options.event_column or options.censored_column)
        if truth and (regression or "predictions" in studying):
            raise UsageError(
                "--truth scores a search, which predicts no label", "Leave it out, or the other."
            )
        if splits.train:
            options = for_sides(job.files, options, splits.train + splits.test)
            reading |= {"labels": options.labels, "select": options.select}

        kind = None if truth else "regressor" if regression else "classifier"
        recipes = Recipes(inputs, reading, splits.seed, kind)
        tries = studying["tries"]
        if truth:
            candidates = recipes.for_descriptors(searching.TRIES + tries, searching.MEAN)
        else:
            candidates = recipes.for_descriptors(tries)
        saved = second_output(job, kind or "vectors", studying["save"]) if "save" in studying else None
        table = second_output(job, "table", studying["predictions"]) if "predictions" in studying else None
        items = job.catalog(inputs, options)
        outputs = Outputs(job.start(), saved, table)
        if truth:
            evaluate_search(job, items, candidates, splits, options, truth, outputs)
        else:
            evaluate_study(job, items, candidates, splits, options, regression, outputs)
