from fvcli.cli.command import argument, command
from fvcli.cli.output import output_for, output_group
from fvcli.cli.shared import MACHINE, Given, machine_for


@command(
    argument("shards", "SHARD..."),
    output_group("vectors", "estimate", required=True),
    MACHINE.only("threads", "memory"),
)
def merge(shards: tuple[str, ...], writing: Given, running: Given) -> None:
    """Join the files that --shard wrote.

    They may come in any order, or as a folder or @LIST. A missing, repeated or foreign shard is
    an error that names the indices to run again.

    Example:
      fvcli merge part-*.h5 -o vectors.h5
    """
    from fvcli.io.arguments import expand
    from fvcli.io.shards import complete_set
    from fvcli.io.source import find
    from fvcli.run import merge as run

    sources = complete_set([find(entry.path) for entry in expand(shards)])
    output = output_for(writing, run.result_kind(sources))
    output.check()
    run.merge(sources, output, machine_for(running).memory)
