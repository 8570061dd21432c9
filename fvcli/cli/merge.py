from fvcli.cli.command import Given, argument, command
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import job_for, output_group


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
    from fvcli.commands.merge import merge, open_shards, result_kind
    from fvcli.containers.files import Files

    files = Files()
    sources = open_shards(files, shards)
    with job_for(result_kind(sources), writing, running, files=files) as job:
        merge(job, sources)
