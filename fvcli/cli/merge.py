from fvcli.cli.command import Given, argument, command
from fvcli.cli.options.input import LABELS
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import job_for, output_group


@command(
    argument("parts", "FILE..."),
    output_group("vectors", "estimate", "neighbours", required=True),
    LABELS.only("exact_labels"),
    MACHINE.only("threads", "memory"),
)
def merge(parts: tuple[str, ...], writing: Given, reading: Given, running: Given) -> None:
    """Join the files that --shard wrote, or whole files of vectors.

    Shards may come in any order, or as a folder or @LIST. A missing, repeated, stale or foreign
    shard is an error that names the indices to run again.

    Whole files must share a model, options and any reduction, and no name may come twice. The
    output may be one of them, which then grows.

    Example:
      fvcli merge part-*.h5 -o vectors.h5
      fvcli merge collection.h5 new.h5 -o collection.h5
    """
    from fvcli.io.read.files import Files
    from fvcli.io.read.options import LabelOptions
    from fvcli.merge import merge, open_parts, result_kind

    files = Files()
    sources = open_parts(files, parts)
    with job_for(result_kind(sources), writing, running, parts, files=files) as job:
        merge(job, sources, LabelOptions(**reading))
