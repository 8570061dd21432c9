from fvcli.cli.command import FILE, Given, Group, argument, command, flag, option, require_unused
from fvcli.cli.extract import STORED_IMAGES
from fvcli.cli.options.input import LABELS, ROWS, input_options, require_whole_run
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import SHARD, job_for, output_group
from fvcli.cli.options.vector import VECTOR, model_option

MODEL = [
    model_option("A model, or any later file. A classifier or a regressor gives contributions."),
    option(
        "--class label", "The class whose score is shared.  [default: the predicted one]", metavar="LABEL"
    ),
    flag("--per-item", "Write a line for each item, with its components' shares."),
]
APART = Group(
    "Stages in other files",
    [
        option("--classifier", "That classifier, with its model as -m.", metavar="FILE", type=FILE),
        option("--pca", "The PCA that reduced its vectors, if any.", metavar="FILE", type=FILE),
        *VECTOR.only("reference").options,
    ],
    "apart",
    brief=True,
)


@command(
    argument("inputs", "INPUT..."),
    Group("Model", MODEL),
    output_group("assignments", extra=(SHARD,)),
    LABELS,
    STORED_IMAGES,
    ROWS,
    APART,
    MACHINE,
)
def assign(
    inputs: tuple[str, ...],
    model: str,
    label: str | None,
    per_item: bool,
    apart: Given,
    describing: Given,
    reading: Given,
    writing: Given,
    running: Given,
) -> None:
    """Write each row's component, and what it added to a prediction.

    The table has name, row, component, posterior, log_likelihood, any x and y, and any contribution.

    Example:
      fvcli assign photo.jpg -m classifier.h5 -o rows.h5
    """
    from fvcli.assign.per_item import write_per_item
    from fvcli.assign.run import assign
    from fvcli.io.write.matrices import check_records_skipped
    from fvcli.pipeline import Pipeline
    from fvcli.upstream import Inputs

    require_whole_run(reading, writing)
    about_head = apart | {"class": label}
    if per_item:
        require_unused("does not go with --per-item", about_head | {"shard": writing.get("shard")})
    source = Inputs(inputs, input_options(reading), describing)
    with job_for("table" if per_item else "assignments", writing, running, inputs) as job:
        if source.reading.on_error == "skip":
            check_records_skipped(job.format)
        pipeline = Pipeline.load(job.files, model)
        if per_item:
            catalog = source.descriptors(job, pipeline.rows, row_labels=True)
            write_per_item(job.start(), catalog, pipeline.required_model(), job.machine)
            return
        if "classifier" in apart:
            named = Pipeline.load(job.files, apart["classifier"])
            pipeline = named.require_head().with_model(pipeline)
        if not pipeline.head:
            require_unused("goes with a classifier", about_head)
        elif "pca" in apart:
            pipeline = pipeline.with_pca(job.files, apart["pca"])
        assign(job, source, pipeline, label, source.for_reference(apart["reference"]))
