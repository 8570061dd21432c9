"""The kinds of file that fvcli writes. merge.py says how each one's shards are joined.

Nothing here imports NumPy, so --help can.
"""

from __future__ import annotations

from typing import NamedTuple

FORMAT_VERSION = 2
# How an output starts until it is whole. No format that fvcli writes can start so.
UNFINISHED = b"\0fvcli: unfinished\n"
MATRIX_FORMATS = ("h5", "npy", "npz", "mat", "csv", "tsv", "libsvm")


class Kind(NamedTuple):
    formats: tuple[str, ...] = ("h5",)  # the first is the default
    infix: str | None = None  # the default output is STEM.INFIX.h5, or with no infix standard output
    shard_of: str | None = None  # the kind that merging gives, if it is another


KINDS = {
    "descriptors": Kind(infix="descriptors"),
    "mixture": Kind(infix="gmm"),
    "moments": Kind(shard_of="mixture"),
    "estimate": Kind(("json", "h5")),
    "tallies": Kind(shard_of="estimate"),
    "vectors": Kind((*MATRIX_FORMATS, "safetensors", "fvecs", "hloc"), "fv"),
    "kernel": Kind(MATRIX_FORMATS, "kernel"),
    "neighbours": Kind(("h5", "csv", "tsv", "pairs"), "kernel"),
    "classifier": Kind(infix="classifier"),
    "regressor": Kind(infix="regressor"),
    "pca": Kind(infix="pca"),
    "assignments": Kind(("csv", "tsv", "h5")),
    "samples": Kind(("csv", "tsv", "npy", "h5")),
    "table": Kind(("csv", "tsv")),
    "evaluation": Kind(("txt", "json")),
    "report": Kind(("json",)),
    "picture": Kind(("png", "svg", "pdf")),
}
