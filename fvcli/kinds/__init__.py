"""The kinds of file that fvcli writes. Each has a line here, and a module that owns it.

A kind's module writes and reads it. It may also have:

    describe(container)             what info shows
    merge(sources, output, admit)   joins its shards
    is_earlier(found)               whether a file that records no kind, such as a CSV, could be an earlier
                                    output of this kind, and so may be replaced

Nothing here imports NumPy, so --help can.
"""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import NamedTuple

MATRIX_FORMATS = ("h5", "npy", "npz", "mat", "csv", "tsv", "libsvm")


class Kind(NamedTuple):
    module: str | None  # under fvcli.kinds; None for a kind that needs none
    formats: tuple[str, ...] = ("h5",)  # the first is the default
    infix: str | None = None  # the default output is STEM.INFIX.h5, or with no infix standard output
    shard_of: str | None = None  # the kind that merging gives, if it is another

    @property
    def owner(self) -> ModuleType | None:
        return import_module(f"fvcli.kinds.{self.module}") if self.module else None


KINDS = {
    "descriptors": Kind("descriptors", infix="descriptors"),
    "mixture": Kind("model", infix="gmm"),
    "moments": Kind("moments", shard_of="mixture"),
    "estimate": Kind("estimate", ("json", "h5")),
    "tallies": Kind("tallies", shard_of="estimate"),
    "vectors": Kind("vectors", (*MATRIX_FORMATS, "safetensors", "fvecs", "hloc"), "fv"),
    "kernel": Kind("kernel", MATRIX_FORMATS, "kernel"),
    "neighbours": Kind("neighbours", ("h5", "csv", "tsv", "pairs"), "kernel"),
    "classifier": Kind("classifier", infix="classifier"),
    "pca": Kind("pca", infix="pca"),
    "assignments": Kind("assignments", ("csv", "tsv", "h5")),
    "samples": Kind("samples", ("csv", "tsv", "npy", "h5")),
    "table": Kind("table", ("csv", "tsv")),
    "evaluation": Kind("evaluation", ("txt", "json")),
    "report": Kind("report", ("json",)),
    "picture": Kind("picture", ("png", "svg", "pdf")),
}
