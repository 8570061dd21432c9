"""The kinds of file that fvcli writes. merge.py says how each one's shards are joined.

Nothing here imports NumPy, so --help can.
"""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import NamedTuple

FORMAT_VERSION = 2
# How an output starts until it is whole. No format that fvcli writes can start so.
UNFINISHED = b"\0fvcli: unfinished\n"
MATRIX_FORMATS = ("h5", "npy", "npz", "mat", "csv", "tsv", "libsvm")


class Kind(NamedTuple):
    module: str | None  # under fvcli; None for a kind that needs none
    formats: tuple[str, ...] = ("h5",)  # the first is the default
    infix: str | None = None  # the default output is STEM.INFIX.h5, or with no infix standard output
    shard_of: str | None = None  # the kind that merging gives, if it is another

    @property
    def owner(self) -> ModuleType | None:
        return import_module(f"fvcli.{self.module}") if self.module else None


KINDS = {
    "descriptors": Kind("extract.file", infix="descriptors"),
    "mixture": Kind("mixture.file", infix="gmm"),
    "moments": Kind("fit.shard_file", shard_of="mixture"),
    "estimate": Kind("mle.file", ("json", "h5")),
    "tallies": Kind("mle.shard_file", shard_of="estimate"),
    "vectors": Kind("encode.vectors", (*MATRIX_FORMATS, "safetensors", "fvecs", "hloc"), "fv"),
    "kernel": Kind("search.kernel", MATRIX_FORMATS, "kernel"),
    "neighbours": Kind("search.neighbours", ("h5", "csv", "tsv", "pairs"), "kernel"),
    "classifier": Kind("learn.classifier", infix="classifier"),
    "regressor": Kind("learn.classifier", infix="regressor"),
    "pca": Kind("search.pca_file", infix="pca"),
    "assignments": Kind("assign.file", ("csv", "tsv", "h5")),
    "samples": Kind("mixture.samples_file", ("csv", "tsv", "npy", "h5")),
    "table": Kind(None, ("csv", "tsv")),
    "evaluation": Kind(None, ("txt", "json")),
    "report": Kind(None, ("json",)),
    "picture": Kind(None, ("png", "svg", "pdf")),
}
