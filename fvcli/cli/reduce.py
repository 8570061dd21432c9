from fvcli.cli.command import FILE, Given, Group, argument, choice, command, flag, option
from fvcli.cli.extract import STORED_IMAGES
from fvcli.cli.options.input import LABELS, ROWS, input_options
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
    argument("vectors", "INPUT"),
    Group("Codes", CODES),
    output_group("vectors", infix="reduced"),
    LABELS,
    STORED_IMAGES,
    ROWS,
    MACHINE.only("backend", "threads", "memory"),
)
def reduce(
    vectors: str,
    model: str | None,
    type: str,
    no_rotate: bool,
    describing: Given,
    reading: Given,
    writing: Given,
    running: Given,
) -> None:
    """Turn vectors into short codes of unit length.

    With -m they are centred and projected first, and INPUT may also be images or descriptors.
    Whatever reads vectors reads the codes too.

    Example:
      fvcli reduce descriptors.fv.h5 -m descriptors.pca.h5 --type int8
    """
    from fvcli.io.write.matrices import check_records_skipped
    from fvcli.pipeline import Pipeline
    from fvcli.search.pca_file import load_pca
    from fvcli.search.reduce import reduce
    from fvcli.upstream import Inputs

    source = Inputs([vectors], input_options(reading), describing)
    with job_for("vectors", writing, running, (vectors,), infix="reduced") as job:
        if source.reading.on_error == "skip":
            check_records_skipped(job.format)
        pca = load_pca(job.files, model) if model else None
        pipeline = Pipeline.load(job.files, model) if model else Pipeline("")
        (opened,) = pipeline.vectors(job, source)
        reduce(job, opened, pca, type, rotate=not no_rotate)
