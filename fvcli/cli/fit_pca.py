from fvcli.cli.command import COUNT, Given, Group, Real, argument, command, flag, option
from fvcli.cli.extract import STORED_IMAGES
from fvcli.cli.options.input import LABELS, ROWS, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import job_for, output_group
from fvcli.cli.options.vector import model_option

PCA = [
    option("-d --dims", "The number of axes to keep.", metavar="DIMS", type=COUNT, required=True),
    option(
        "--whiten",
        "Divide each axis by its deviation to this power: 1 whitens in full.",
        metavar="P",
        type=Real(0, 1),
        default=0,
    ),
    flag("--rotate", "Spread the variance evenly over the values of every type of code."),
    model_option("For images or descriptors, which are encoded first.", required=False),
]


@command(
    argument("vectors", "INPUT"),
    Group("PCA", PCA),
    output_group("pca"),
    LABELS,
    STORED_IMAGES,
    ROWS.without("on_error"),
    MACHINE.only("backend", "threads", "memory"),
)
def fit_pca(
    vectors: str,
    dims: int,
    whiten: float,
    rotate: bool,
    model: str | None,
    describing: Given,
    reading: Given,
    writing: Given,
    running: Given,
) -> None:
    """Find the principal axes of vectors, for reduce.

    Example:
      fvcli fit-pca descriptors.fv.h5 -d 64 --select 'train/*'
    """
    from fvcli.pipeline import Pipeline
    from fvcli.search.pca_file import fit_pca
    from fvcli.upstream import Inputs

    with job_for("pca", writing, running, (vectors,)) as job:
        pipeline = Pipeline.load(job.files, model) if model else Pipeline("")
        (opened,) = pipeline.vectors(job, Inputs([vectors], input_options(reading), describing))
        fit_pca(job, opened, dims, whiten=whiten, rotate=rotate)
