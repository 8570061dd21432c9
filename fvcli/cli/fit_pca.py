from fvcli.cli.command import COUNT, Given, Group, Real, argument, command, flag, option
from fvcli.cli.options.input import LABELS, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import job_for, output_group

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
]


@command(
    argument("vectors", "VECTORS"),
    Group("PCA", PCA),
    LABELS,
    output_group("pca"),
    MACHINE.only("backend", "threads", "memory"),
)
def fit_pca(
    vectors: str, dims: int, whiten: float, rotate: bool, reading: Given, writing: Given, running: Given
) -> None:
    """Find the principal axes of vectors, for reduce.

    Example:
      fvcli fit-pca descriptors.fv.h5 -d 64 --select 'train/*'
    """
    from fvcli.encode.vectors import open_vectors
    from fvcli.search.pca_file import fit_pca

    with job_for("pca", writing, running, (vectors,)) as job:
        opened = open_vectors(job.files, vectors).choose(job.files, input_options(reading))
        fit_pca(job, opened, dims, whiten=whiten, rotate=rotate)
