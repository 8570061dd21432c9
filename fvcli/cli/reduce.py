from fvcli.cli.command import FILE, Given, Group, argument, choice, command, flag, option
from fvcli.cli.options.input import LABELS, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import job_for, output_group

CODES = [
    option("-m --model", "From fit-pca.  [default: keep every value]", metavar="PCA", type=FILE),
    option(
        "--type",
        "Of each value; sign is one bit.",
        type=choice("float32", "float16", "int8", "sign"),
        default="float32",
    ),
    flag("--no-rotate", "Take the signs of the PCA's own axes, to match older codes. They search poorly."),
]


@command(
    argument("vectors", "VECTORS"),
    Group("Codes", CODES),
    LABELS,
    output_group("vectors", infix="reduced"),
    MACHINE.only("threads", "memory"),
)
def reduce(
    vectors: str,
    model: str | None,
    type: str,
    no_rotate: bool,
    reading: Given,
    writing: Given,
    running: Given,
) -> None:
    """Turn vectors into short codes of unit length.

    With -m they are centred and projected first. Whatever reads vectors reads the codes too.

    Example:
      fvcli reduce descriptors.fv.h5 -m descriptors.pca.h5 --type int8
    """
    from fvcli.encode.vectors import open_vectors
    from fvcli.search.pca_file import load_pca
    from fvcli.search.reduce import reduce

    with job_for("vectors", writing, running, (vectors,), infix="reduced") as job:
        opened = open_vectors(job.files, vectors).choose(job.files, input_options(reading))
        reduce(job, opened, load_pca(job.files, model) if model else None, type, rotate=not no_rotate)
