from fvcli.cli.command import COUNT, Given, Group, argument, command, option, require_unused
from fvcli.cli.options.input import LABELS, ROWS, input_options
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
    LABELS,
    ROWS,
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
    from contextlib import ExitStack
    from dataclasses import replace

    from fvcli.encode.encoder import open_encoder
    from fvcli.encode.run import encoded
    from fvcli.encode.vectors import open_vectors
    from fvcli.io.read.skipping import skipped_datasets
    from fvcli.io.write.matrices import check_records_skipped
    from fvcli.search.kernel import kernel

    if not model:
        require_unused(
            "needs descriptors and -m MODEL", vector | reading, *(str(each.name) for each in LABELS.options)
        )
    if writing.get("format") == "pairs" and not top:
        raise UsageError("--format pairs lists each row's nearest items", "Say how many with --top N.")
    inputs = tuple(filter(None, (rows, columns_from)))
    options = input_options(reading)
    operands = [(rows, options)]
    if columns_from or select_columns:
        operands.append((columns_from or rows, replace(options, select=select_columns)))
    with job_for("neighbours" if top else "kernel", writing, running, inputs) as job, ExitStack() as stack:
        if not model:
            opened = {path: open_vectors(job.files, path) for path in dict.fromkeys(inputs)}
            sides = [opened[path].choose(job.files, how) for path, how in operands]
            job.depend_on([side.matrix.source.path for side in sides])
            kernel(job, job.start(), *sides, top=top)
            return
        if options.on_error == "skip":
            check_records_skipped(job.format)
        encoder = open_encoder(job, model, recipe_options(vector), vector["reference"], options)
        catalogs = [job.catalog([path], how) for path, how in operands]
        for catalog in catalogs:
            encoder.check(catalog)
        output = job.start()
        sides = [stack.enter_context(encoded(catalog, encoder, job.machine, output)) for catalog in catalogs]
        if job.shard and job.shard.number:
            for catalog in catalogs:
                catalog.skipped = []  # every shard has found these, and the first records them
        kernel(job, output, *sides, top=top, skipped=skipped_datasets(catalogs))
