from fvcli.cli.command import FILE, Given, Group, argument, command, option, require_unused
from fvcli.cli.options.input import INPUT, LABELLING, input_options, require_whole_run
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import SHARD, job_for, output_group
from fvcli.cli.options.vector import VECTOR, model_option

CONTRIBUTIONS = Group(
    "Contributions",
    [
        option("--classifier", "Share each item's score among its rows.", metavar="FILE", type=FILE),
        option("--class", "The class whose score it is.  [default: the predicted one]", metavar="LABEL"),
        option("--pca", "The PCA that reduced the classifier's vectors, if any.", metavar="FILE", type=FILE),
        *VECTOR.only("reference").options,
    ],
    "asked",
)


@command(
    argument("inputs", "INPUT..."),
    Group("Model", [model_option("From fit-gmm or mle, or an .npz or VLFeat .mat.")]),
    CONTRIBUTIONS,
    INPUT.without(*LABELLING),
    output_group("assignments", extra=(SHARD,)),
    MACHINE,
)
def assign(
    inputs: tuple[str, ...], model: str, asked: Given, reading: Given, writing: Given, running: Given
) -> None:
    """Write each row's component, and what it added to a prediction.

    The table has name, row, component, posterior and log_likelihood, then x and y where the rows have
    positions, and contribution with --classifier. Rows and components count from 0. plot draws it.

    Example:
      fvcli assign slides/ -m slides.gmm.h5 --classifier slides.classifier.h5 -o rows.h5
    """
    from fvcli.assign.run import Question, assign

    require_whole_run(reading, writing)
    question = None
    if "classifier" in asked:
        question = Question(
            asked["classifier"], label=asked.get("class"), pca=asked.get("pca"), reference=asked["reference"]
        )
    else:
        require_unused("goes with --classifier", asked)
    with job_for("assignments", writing, running, inputs) as job:
        assign(job, inputs, model, input_options(reading), question)
