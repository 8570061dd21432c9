from fvcli.cli.command import COUNT, Given, Group, argument, command, option, require_unused
from fvcli.cli.options.input import INPUT, NAMING, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import SHARD, job_for, output_group
from fvcli.cli.options.vector import VECTOR, model_option, recipe_options
from fvcli.errors import UsageError

KERNEL = [
    model_option("Take descriptors, and encode them first.", required=False),
    option("--top", "Write only each row's N nearest items, with their scores.", metavar="N", type=COUNT),
    option(
        "--select-columns",
        "As --select, which chooses the rows, for the columns.",
        metavar="GLOB|@LIST",
        multiple=True,
    ),
]


@command(
    argument("rows", "VECTORS"),
    argument("columns_from", "[VECTORS2]"),
    Group("Kernel", KERNEL),
    VECTOR._replace(title="Vector, with -m"),
    INPUT,
    output_group("kernel", "neighbours", extra=(SHARD,)),
    MACHINE,
)
def kernel(
    rows: str,
    columns_from: str | None,
    model: str | None,
    top: int | None,
    select_columns: tuple[str, ...],
    vector: Given,
    reading: Given,
    writing: Given,
    running: Given,
) -> None:
    """Compute the Fisher kernel of every pair of items.

    It is the dot product of their vectors.
    Rows come from the first file and columns from the second, or from the first again.
    With --top, --format pairs writes what hloc and COLMAP read, and never pairs an item with itself.

    Example:
      fvcli kernel descriptors.fv.h5 --select 'test/*' --select-columns 'train/*' -o test.libsvm
    """
    from fvcli.search.kernel import kernel

    if not model:
        require_unused("needs descriptors and -m MODEL", vector | reading, *NAMING)
    if writing.get("format") == "pairs" and not top:
        raise UsageError("--format pairs lists each row's nearest items", "Say how many with --top N.")
    inputs = tuple(filter(None, (rows, columns_from)))
    with job_for("neighbours" if top else "kernel", writing, running, inputs) as job:
        kernel(
            job,
            rows,
            columns_from,
            input_options(reading),
            select_columns=select_columns,
            top=top,
            model=model,
            options=recipe_options(vector),
            reference=vector["reference"],
        )
