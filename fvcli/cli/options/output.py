"""-o, --format and --force: where a command's result goes, and in what form."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from fvcli.cli.command import FILE, Given, Group, choice, flag, option, shard
from fvcli.cli.options.machine import machine_for
from fvcli.errors import UsageError
from fvcli.kinds import KINDS

if TYPE_CHECKING:
    from fvcli.containers.files import Files
    from fvcli.engine.job import Job
    from fvcli.output.publish import Output

SYNONYMS = {"hdf5": "h5", "hdf": "h5", "svm": "libsvm"}
# Suffixes that promise a format, which must not be given to a file of another.
KNOWN = {name for kind in KINDS.values() for name in kind.formats} | {
    "jpg",
    "jpeg",
    "gif",
    "tif",
    "tiff",
    "xlsx",
}
SHARD = option("--shard", "Do part I of N, from 0; merge joins the parts.", metavar="I/N", type=shard)
RESUME = flag("--resume", "Keep checkpoints, and carry on from the last one.")


def output_group(*kinds: str, extra: tuple[click.Option, ...] = (), required: bool = False) -> Group:
    formats = list(dict.fromkeys(name for kind in kinds for name in KINDS[kind].formats))
    infix = KINDS[kinds[0]].infix
    default = f"STEM.{infix}.h5" if infix else "-"
    help = "A file, or - for standard output." + ("" if required else f"  [default: {default}]")
    options = [
        option("-o --output", help, metavar="FILE", type=FILE, required=required),
        option(
            "--format",
            f"{', '.join(formats)}.  [default: by suffix]",
            metavar="NAME",
            type=choice(*formats, *(["hdf5"] * ("h5" in formats))),
        ),
        flag("--force", "Replace an HDF5 file of another kind."),
    ]
    return Group("Output", [*options, *extra], "writing")


def _output_for(writing: Given, kind: str, inputs: tuple[str, ...] = ()) -> Output:
    from fvcli.output.publish import Output

    target, sharded = writing.get("output"), "shard" in writing
    if target is None and (sharded or KINDS[kind].infix):
        if (
            sharded
            or len(inputs) != 1
            or inputs[0].partition("::")[0] in ("-", "@-")
            or inputs[0].startswith("/dev/fd/")
        ):
            raise UsageError(
                "with several inputs, standard input or --shard, the output needs a name", "Add -o FILE."
            )
        extension = writing.get("format", "h5").replace("hdf5", "h5").replace("hloc", "h5")
        target = f"{_stem(inputs[0])}.{KINDS[kind].infix}.{extension}"
    formats = ("h5",) if sharded else KINDS[kind].formats
    asked = writing.get("format") or os.path.splitext(target or "")[1][1:].lower()
    asked = SYNONYMS.get(asked, asked)
    if asked in KNOWN and asked not in formats:
        what = "a shard" if sharded else f"this result ({kind})"
        raise UsageError(f"{what} cannot be written as {asked}", f"Its formats are {', '.join(formats)}.")
    usual = "h5" if "h5" in formats and not Output(target or "-").is_stream else formats[0]
    if sharded:
        kind = next((name for name, other in KINDS.items() if other.shard_of == kind), kind)
    return Output(target or "-", asked if asked in formats else usual, writing["force"], kind)


def _stem(argument: str) -> str:
    from fvcli.inputs.arguments import split_path

    path = os.path.abspath(split_path(argument)[0].removeprefix("@"))
    name = os.path.basename(path)
    return name if os.path.isdir(path) else os.path.splitext(name)[0].removesuffix(".fv")


@contextmanager
def job_for(
    kind: str, writing: Given, running: Given, inputs: tuple[str, ...] = (), files: Files | None = None
) -> Iterator[Job]:
    """The job that writes a result of this `kind`. The `inputs` give the output its default name."""
    from fvcli.engine.job import Job
    from fvcli.kinds.shards import Shard

    output = _output_for(writing, kind, inputs)
    part = Shard(*writing["shard"]) if "shard" in writing else None
    with Job(output, machine_for(running), part, writing.get("resume", False), files) as job:
        yield job
    if "output" not in writing and output.target != "-":
        click.echo(output.target)  # a script needs the name that fvcli chose
