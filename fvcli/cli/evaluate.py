import click

from fvcli.cli.command import COUNT, FILE, Given, Group, argument, command, flag, option, require_unused
from fvcli.cli.options.candidates import candidates
from fvcli.cli.options.input import INPUT, NAMING, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import job_for, output_group
from fvcli.errors import UsageError
from fvcli.learn.options import SplitOptions

TRY = option(
    "--try tries",
    "Also try these options of fit-gmm, encode and fit-classifier.",
    metavar="'OPTIONS'",
    multiple=True,
)
SPLITS = Group(
    "Descriptors",
    [
        TRY,
        option("--folds", "Stratified folds.  [default: 5]", metavar="N", type=click.IntRange(2)),
        option("--shots", "Train on N items a class instead, and test on the rest.", metavar="N", type=COUNT),
        option("--repeats", "Split R times.  [default: 1; with --shots 5]", metavar="R", type=COUNT),
        option("--seed", "Of the splits and the fits.  [default: 0]", metavar="N", type=click.IntRange(0)),
    ],
    "splitting",
)
TRUTH = option("--truth", "The right answers: a line `query answer` for each.", metavar="PAIRS", type=FILE)


@command(
    argument("inputs", "INPUT..."),
    SPLITS,
    Group("Kernel", [TRUTH]),
    INPUT,
    output_group("evaluation", extra=(flag("--json", "The same as --format json."),)),
    MACHINE,
)
def evaluate(
    inputs: tuple[str, ...],
    truth: str | None,
    splitting: Given,
    reading: Given,
    writing: Given,
    running: Given,
) -> None:
    """Measure how well vectors classify, or a kernel retrieves.

    On labelled descriptors, it compares the default vector with mean pooling and with each --try,
    fitting everything again in each split. On a kernel or its --top neighbours, it gives mAP and
    recall, from the labels or from --truth.

    Example:
      fvcli evaluate images.descriptors.h5 --folder-labels --try '--root --pca 64'
    """
    from fvcli.learn.evaluate import evaluate_descriptors, evaluate_retrieval, is_retrieval

    if writing["json"]:
        writing["format"] = "json"
    with job_for("evaluation", writing, running) as job:
        if is_retrieval(job.files, inputs):
            require_unused("is for descriptors, not for a kernel", splitting | reading, *NAMING)
            evaluate_retrieval(job, inputs[0], input_options(reading), truth)
        elif truth:
            raise UsageError("--truth goes with one kernel, or its neighbours", "Give that, as HDF5.")
        else:
            tries = splitting.pop("tries")
            splits = SplitOptions(**splitting)
            recipes = candidates(tries, inputs, reading, splits.seed)
            evaluate_descriptors(job, inputs, recipes, splits, input_options(reading))
