"""-o, --format and --force: where a command's result goes, and in what form."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import click

from fvcli.cli.command import FILE, Group, choice, flag, option
from fvcli.cli.shared import Given
from fvcli.errors import UsageError

if TYPE_CHECKING:
    from fvcli.io.publish import Output

MATRIX_FORMATS = ("h5", "npy", "npz", "mat", "csv", "tsv", "libsvm")
# For each kind of result, its formats; the first is the default.
FORMATS = {
    "mixture": ("h5",),
    "classifier": ("h5",),
    "vectors": (*MATRIX_FORMATS, "hloc"),
    "kernel": MATRIX_FORMATS,
    "neighbours": ("h5", "csv", "tsv"),
    "estimate": ("json", "h5"),
    "table": ("csv", "tsv"),
    "report": ("json",),
    "picture": ("png", "svg", "pdf"),
}
SYNONYMS = {"hdf5": "h5", "hdf": "h5", "svm": "libsvm"}
# Suffixes that promise a format, which must not be given to a file of another.
KNOWN = {name for formats in FORMATS.values() for name in formats} | {
    "jpg",
    "jpeg",
    "gif",
    "tif",
    "tiff",
    "xlsx",
}
DEFAULT_NAMES = {
    "mixture": "gmm",
    "vectors": "fv",
    "kernel": "kernel",
    "neighbours": "kernel",
    "classifier": "classifier",
}
SHARD_KINDS = {"mixture": "moments", "estimate": "tallies"}


def output_group(*kinds: str, extra: tuple[click.Option, ...] = (), required: bool = False) -> Group:
    formats = list(dict.fromkeys(name for kind in kinds for name in FORMATS[kind]))
    default = f"STEM.{DEFAULT_NAMES[kinds[0]]}.h5" if kinds[0] in DEFAULT_NAMES else "-"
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


def output_for(writing: Given, kind: str, inputs: tuple[str, ...] = ()) -> Output:
    """The output, with usage errors raised. Its `check` is for later, when the inputs are open."""
    from fvcli.io.publish import Output

    target, sharded = writing.get("output"), "shard" in writing
    if target is None and (sharded or kind in DEFAULT_NAMES):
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
        target = f"{_stem(inputs[0])}.{DEFAULT_NAMES[kind]}.{extension}"
    formats = ("h5",) if sharded else FORMATS[kind]
    asked = writing.get("format") or os.path.splitext(target or "")[1][1:].lower()
    asked = SYNONYMS.get(asked, asked)
    if asked in KNOWN and asked not in formats:
        what = "a shard" if sharded else f"this result ({kind})"
        raise UsageError(f"{what} cannot be written as {asked}", f"Its formats are {', '.join(formats)}.")
    usual = "h5" if "h5" in formats and not Output(target or "-").is_stream else formats[0]
    kind = SHARD_KINDS.get(kind, kind) if sharded else kind
    return Output(target or "-", asked if asked in formats else usual, writing["force"], kind)


def _stem(argument: str) -> str:
    from fvcli.io.arguments import split_path

    path = os.path.abspath(split_path(argument)[0].removeprefix("@"))
    name = os.path.basename(path)
    return name if os.path.isdir(path) else os.path.splitext(name)[0].removesuffix(".fv")


def announce_path(writing: Given, output: Output) -> None:
    """A name that fvcli chose goes to standard output."""
    if "output" not in writing and output.target != "-":
        click.echo(output.target)
