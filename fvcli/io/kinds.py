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

FORMAT_VERSION = 2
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
    "pca": Kind("search.pca_file", infix="pca"),
    "assignments": Kind("assign.file", ("csv", "tsv", "h5")),
    "samples": Kind("mixture.samples_file", ("csv", "tsv", "npy", "h5")),
    "table": Kind("learn.predict", ("csv", "tsv")),
    "evaluation": Kind("learn.report", ("txt", "json")),
    "report": Kind("mixture.report_file", ("json",)),
    "picture": Kind("plots.file", ("png", "svg", "pdf")),
}
