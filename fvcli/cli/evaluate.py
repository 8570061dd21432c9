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
    import numpy as np

    from fvcli.engine.unreadable import drop_unreadable
    from fvcli.io.read.selection import select
    from fvcli.learn import evaluate as learning
    from fvcli.learn.retrieval import evaluate_retrieval, is_retrieval
    from fvcli.learn.splits import Split

    if writing["json"]:
        writing["format"] = "json"
    options = input_options(reading)
    with job_for("evaluation", writing, running) as job:
        if is_retrieval(job.files, inputs):
            naming = [str(declared.name) for declared in LABELS.options]
            require_unused("is for descriptors, not for a kernel", studying | splitting | reading, *naming)
            evaluate_retrieval(job, inputs[0], options, truth)
            return
        if truth:
            raise UsageError("--truth goes with one kernel, or its neighbours", "Give that, as HDF5.")
        splits = SplitOptions(**splitting, fold_column=options.fold_column)
        regression = bool(studying["regression"] or options.event_column or options.censored_column)
        kind = "regressor" if regression else "classifier"
        recipes = Recipes(inputs, reading, splits.seed, kind).for_descriptors(studying["tries"])
        items = job.catalog(inputs, options)
        items.require_unique_names()
        drop_unreadable(items, items.require(None), job.machine)
        sides = None
        if splits.train:
            chosen = (select(job.files, items.names, side, options) for side in (splits.train, splits.test))
            sides = Split(*map(np.sort, chosen))
        head, predictions = (
            second_output(job, own_kind, studying[name]) if name in studying else None
            for name, own_kind in (("save", kind), ("predictions", "table"))
        )
        outputs = learning.Outputs(job.start(), head, predictions)
        learning.evaluate(items, recipes, regression, splits, sides, outputs, job.machine)
