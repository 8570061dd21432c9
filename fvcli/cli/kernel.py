from contextlib import ExitStack

from fvcli.cli.command import COUNT, Group, argument, command, option
from fvcli.cli.output import announce_path, output_for, output_group
from fvcli.cli.shared import (
    INPUT,
    MACHINE,
    SHARD,
    VECTOR,
    Given,
    catalog_for,
    encoder_for,
    machine_for,
    model_option,
    require_unused,
)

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
    INPUT.without("on_error"),
    output_group("kernel", extra=(SHARD,)),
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

    Example:
      fvcli kernel descriptors.fv.h5 --select 'test/*' --select-columns 'train/*' -o test.libsvm
    """
    from fvcli.io.shards import Shard
    from fvcli.io.vectors import open_vectors
    from fvcli.run.kernel import encoded, write_kernel
    from fvcli.run.tiles import Product

    output = output_for(writing, "neighbours" if top else "kernel", tuple(filter(None, (rows, columns_from))))
    machine, sides = machine_for(running), [(rows, reading["select"])]
    if columns_from or select_columns:
        sides.append((columns_from or rows, select_columns))
    with ExitStack() as stack:
        if model:
            encoder = encoder_for(model, vector, reading, machine)
            catalogs = [catalog_for((path,), {**reading, "select": select}) for path, select in sides]
            output.check()
            for catalog in catalogs:
                encoder.check(catalog)
            vectors = [
                stack.enter_context(encoded(catalog, encoder, machine, output)) for catalog in catalogs
            ]
            machine = machine.local  # no worker can see these vectors
        else:
            require_unused("needs descriptors and -m MODEL", vector | reading, "select", "labels")
            vectors = [open_vectors(path).choose(select, reading.get("labels")) for path, select in sides]
            output.check()
        product = Product(vectors[0], vectors[1] if len(vectors) > 1 else None, machine)
        write_kernel(product, output, top, Shard(*writing["shard"]) if "shard" in writing else None)
    announce_path(writing, output)
