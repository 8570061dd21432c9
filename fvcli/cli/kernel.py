from fvcli.cli.command import COUNT, Given, Group, argument, command, option
from fvcli.cli.extract import STORED_IMAGES
from fvcli.cli.options.input import LABELS, ROWS, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import SHARD, job_for, output_group
from fvcli.cli.options.vector import VECTOR, model_option, typed_options
from fvcli.errors import UsageError

KERNEL = [
    option("--top", "Write only each row's N nearest items, with their scores.", metavar="N", type=COUNT),
    option(
        "--select-columns",
        "As --select, which chooses the rows, for the columns.",
        metavar="GLOB|@LIST",
        multiple=True,
    ),
    model_option("For images or descriptors, if neither input holds its model.", required=False),
]


@command(
    argument("rows", "INPUT"),
    argument("columns_from", "[INPUT2]"),
    Group("Kernel", KERNEL),
    output_group("kernel", "neighbours", extra=(SHARD,)),
    LABELS,
    VECTOR,
    STORED_IMAGES,
    ROWS,
    MACHINE,
)
def kernel(
    rows: str,
    columns_from: str | None,
    model: str | None,
    top: int | None,
    select_columns: tuple[str, ...],
    vector: Given,
    describing: Given,
    reading: Given,
    writing: Given,
    running: Given,
) -> None:
    """Find each item's nearest others, or the Fisher kernel of every pair.

    A score is the dot product of two vectors. Rows come from INPUT, and columns from INPUT2 or from INPUT
    again. Each may be images, descriptors, vectors or codes, and goes through the steps that the other holds.
    With --top and two inputs, it prints a table unless -o names a file. --format pairs writes
    what hloc and COLMAP read, and never pairs an item with itself.

    Example:
      fvcli kernel photo.jpg codes.h5 --top 5
    """
    from dataclasses import replace

    from fvcli.io.write.matrices import check_records_skipped
    from fvcli.pipeline import open_operands
    from fvcli.search.kernel import kernel
    from fvcli.upstream import Inputs

    if writing.get("format") == "pairs" and not top:
        raise UsageError("--format pairs lists each row's nearest items", "Say how many with --top N.")
    source = Inputs([rows], input_options(reading), describing)
    sides = [source]
    if columns_from or select_columns:
        sides.append(
            Inputs([columns_from or rows], replace(source.reading, select=select_columns), describing)
        )
    inputs = tuple(filter(None, (rows, columns_from)))
    has_default_name = len(inputs) == 1 and rows != "-" and not rows.startswith("/dev/fd/")
    needs_file = "shard" in writing or writing.get("format") in ("h5", "hdf5")
    if top and not (has_default_name or needs_file or "output" in writing):
        writing = {"output": "-", "format": "csv"} | writing
    with job_for("neighbours" if top else "kernel", writing, running, inputs) as job:
        if source.reading.on_error == "skip":
            check_records_skipped(job.format)
        reference = source.for_reference(vector["reference"])
        kernel(job, open_operands(job, sides, model, typed_options(vector), reference), top)
