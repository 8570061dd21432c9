"""-o, --format and --force: where a command's result goes, and in what form."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from fvcli.cli.command import FILE, Given, Group, choice, flag, option, shard
from fvcli.cli.options.machine import machine_for
from fvcli.cli.signals import ending_on_signals
from fvcli.errors import UsageError
from fvcli.io.kinds import KINDS
from fvcli.io.read.options import split_path

if TYPE_CHECKING:
    from fvcli.engine.job import Job
    from fvcli.io.read.files import Files
    from fvcli.io.write.publish import Output

SYNONYMS = {"hdf5": "h5", "hdf": "h5", "svm": "libsvm", "svmlight": "libsvm"}
SUFFIX_OF = {"hloc": "h5", "pairs": "txt"}  # the formats that are not named after their suffix
TEXT_SUFFIXES = ("txt", "text")
# Suffixes that promise a format which fvcli does not write.
FOREIGN_SUFFIXES = """
    pt pth ckpt pkl pickle joblib onnx keras gguf tfrecord faiss bvecs ivecs fbin ark scp htk
    parquet pq feather arrow ipc orc avro zarr nc h5ad lmdb db sqlite sqlite3 rds rda rdata jld jld2 mtx arff
    xls xlsx ods jsonl ndjson yaml yml toml xml html htm md tex doc docx
    jpg jpeg gif tif tiff bmp webp eps ps wav fits
    gz bz2 xz zst lz4 zip tar tgz 7z
"""
PROMISING = {*FOREIGN_SUFFIXES.split(), *(name for kind in KINDS.values() for name in kind.formats)}

SHARD = option("--shard", "Do part I of N, from 0; merge joins the parts.", metavar="I/N", type=shard)
RESUME = flag("--resume", "Keep checkpoints, and carry on from the last one.")


def output_group(
    *kinds: str, extra: tuple[click.Option, ...] = (), required: bool = False, infix: str | None = None
) -> Group:
    """The options of a command that writes one of these `kinds`, usually the first.

    An `infix` takes the place of the kind's own in the default name, here and in `job_for`.
    """
    formats = list(dict.fromkeys(name for kind in kinds for name in KINDS[kind].formats))
    accepted = [*formats, "hdf5"] if "h5" in formats else formats
    infix = infix or KINDS[kinds[0]].infix
    default = f"STEM.{infix}.h5" if infix else "-"
    help = "A file, or - for standard output." + ("" if required else f"  [default: {default}]")
    options = [option("-o --output", help, metavar="FILE", type=FILE, required=required)]
    if len(formats) > 1:
        help = f"{', '.join(formats)}.  [default: by suffix]"
        options.append(option("--format", help, metavar="NAME", type=choice(*accepted)))
    options.append(flag("--force", "Replace any file of that name but an input, and keep no copy."))
    return Group("Output", [*options, *extra], "writing")


@contextmanager
def job_for(
    kind: str,
    writing: Given,
    running: Given,
    inputs: tuple[str, ...] = (),
    files: Files | None = None,
    infix: str | None = None,
) -> Iterator[Job]:
    """The job that writes a result of this `kind`. The `inputs` give the output its default name."""
    from fvcli.engine.job import Job
    from fvcli.io.shards import Shard

    target = writing.get("output") or _default_target(writing, infix or KINDS[kind].infix, inputs)
    output = _output_for(writing, kind, target, inputs)
    part = Shard(*writing["shard"]) if "shard" in writing else None
    job = Job(output, machine_for(running), shard=part, resume=writing.get("resume", False), files=files)
    with ending_on_signals(job.abandon), job:
        yield job
    if "output" not in writing and output.target != "-":
        click.echo(output.target)  # a script needs the name that fvcli chose


def second_output(job: Job, kind: str, target: str, option: str) -> Output:
    """For an `option` such as --save. The suffix alone picks the format."""
    format = _format(None, target, f"{option} {target} ({kind})", KINDS[kind].formats)
    return job.add_output(target, kind, format, option)


def _output_for(writing: Given, kind: str, target: str, inputs: tuple[str, ...]) -> Output:
    from fvcli.io.write.publish import Output

    if "shard" in writing:
        format = _format(writing, target, "a shard", ("h5",))
        kind = next((name for name, other in KINDS.items() if other.shard_of == kind), kind)
    else:
        format = _format(writing, target, f"this result ({kind})", KINDS[kind].formats)
    return Output(
        target,
        format,
        force=writing["force"],
        kind=kind,
        inputs=_inputs_fingerprint(inputs, target),
        # train/feat.h5 and test/feat.h5 have one default name, and the user has chosen to replace neither.
        same_inputs_only="output" not in writing,
    )


def _inputs_fingerprint(inputs: tuple[str, ...], target: str) -> str:
    """Of their paths and the choice among their items. It stays the same if the whole project is moved."""
    from fvcli.digest import digest

    folder = os.path.dirname(os.path.realpath(target))
    places = []
    for path, inside in map(split_path, inputs):
        parent, name = os.path.split(os.path.abspath(path.removeprefix("@")))
        places.append((os.path.relpath(os.path.realpath(parent), folder), name, inside))
    context = click.get_current_context(silent=True)
    given = context.params if context else {}
    return digest(sorted(places), [given.get(name) or () for name in ("select", "select_columns")])


def _default_target(writing: Given, infix: str | None, inputs: tuple[str, ...]) -> str:
    """STEM.INFIX.SUFFIX in the current folder, or standard output for a kind with no infix."""
    if not infix and "shard" not in writing:
        return "-"
    path = split_path(inputs[0])[0].removeprefix("@") if len(inputs) == 1 else "-"
    if "shard" in writing or path == "-" or path.startswith("/dev/fd/"):
        cause = "with several inputs, standard input or --shard, the output needs a name"
        raise UsageError(cause, "Add -o FILE.")
    name = os.path.basename(os.path.abspath(path))
    stem = name if os.path.isdir(path) else os.path.splitext(name)[0].removesuffix(".fv")
    format = writing.get("format", "h5")
    return f"{stem}.{infix}.{(SYNONYMS | SUFFIX_OF).get(format, format)}"


def _format(writing: Given | None, target: str, what: str, formats: tuple[str, ...]) -> str:
    """The one of `formats` that --format names, or else that the suffix promises, or else the usual one."""
    from fvcli.io.write.publish import TEXT_FORMATS, Output

    asked = (writing or {}).get("format") or os.path.splitext(target)[1][1:].lower()
    asked = SYNONYMS.get(asked, asked)
    if asked in formats:
        return asked
    if asked in TEXT_SUFFIXES:
        # Any text would do, so the result must have one obvious form as text.
        for format in ("pairs", formats[0]):
            if format in formats and format in TEXT_FORMATS:
                return format
    if asked in PROMISING or asked in TEXT_SUFFIXES:
        other_way = "" if writing is None else ", or give it with --format"
        remedy = f"Its formats are {', '.join(formats)}. Use one as the suffix{other_way}."
        raise UsageError(f"{what} cannot be written as {asked}", remedy)
    return "h5" if "h5" in formats and not Output(target).is_stream else formats[0]
