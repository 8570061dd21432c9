"""reduce: vectors as short codes."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fvcli.encode.codes import STORED_TYPES, Reduction, gain_for, unit_length
from fvcli.encode.vectors import PIECE_VALUES, Vectors, open_vectors, require_format_holds
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError, UsageError, located
from fvcli.io.containers import read
from fvcli.io.read.opening import InputOptions
from fvcli.io.source import DAMAGED
from fvcli.io.stages import Stages
from fvcli.io.write.matrices import Sheet, check_fits, export
from fvcli.io.write.records import attributes
from fvcli.mixture.moments import total
from fvcli.progress import progress
from fvcli.search.pca_file import Pca, load_pca
from fvcli.search.products import sides

log = logging.getLogger("fvcli")
MOST_ROWS = 512  # of a task that projects: enough to pay for reading the projection once more
MOST_COLUMNS = 2048  # of the vectors and the projection, read at once
MOST_ROUNDING = 0.25  # of a vector's length. Up to 4000 values, int8 cannot cost that much


def reduce(
    job: Job, file: str, reading: InputOptions, *, model: str | None = None, type: str = "float32"
) -> None:
    """`model` is a file from fit-pca. Without one, the vectors only change their type."""
    require_format_holds(job.format, type)
    vectors = open_vectors(job.files, file).choose(job.files, reading)
    pca = load_pca(job.files, model) if model else None
    if pca:
        vectors.require_like(pca.file, len(pca.mean), pca.model, pca.vector_options, pca.stages)
        if type == "sign" and not pca.rotated:
            log.warning("the signs of principal axes search poorly: fit %s again with --rotate", pca.file)
    reduction = Reduction(pca.fingerprint, type, pca.dims) if pca else _retyped(vectors, type)
    # Earlier codes may be more or fewer. But a bare matrix as wide as these vectors may well be an input.
    output = job.start(shape=(len(vectors.rows) if not pca else None, reduction.width))

    if type == "int8" and not reduction.pca:  # a leading axis can take nearly all of a vector's length
        peak = max(
            float(np.abs(unit_length(piece.astype(vectors.dtype))).max()) for piece in vectors.pieces()
        )
        reduction = reduction._replace(gain=gain_for(peak))

    options = reduction.added_to(vectors.options)
    stages = Reduce(pca, reduction).after(vectors.stages.merged(pca.stages) if pca else vectors.stages)
    attrs = attributes(
        "vectors", vectors.model, options, sorted_by_name=int(vectors.sorted_by_name), **stages.attributes
    )
    sheet = Sheet(attrs, reduction.width, reduction.dtype, vectors.datasets(), stages)
    check_fits(output, sheet, job.machine.admit)
    export(output, sheet, Reduce(pca, reduction).all_of(vectors, job.machine.local))
    size = reduction.width * reduction.dtype.itemsize
    log.info("%d vectors of %d values in %s: %d bytes each", len(vectors.rows), reduction.length, type, size)


def _retyped(vectors: Vectors, type: str) -> Reduction:
    """With no PCA of their own, codes count as made by the one that their vectors came from."""
    earlier = vectors.reduction
    if not earlier:
        return Reduction("", type, vectors.length)
    finest_first = list(STORED_TYPES)
    if finest_first.index(type) < finest_first.index(earlier.type):
        cause = f"{vectors.file}: it is in {earlier.type}, and {type} cannot bring back what that lost"
        raise UsageError(cause, f"Give --type {earlier.type}, or reduce the vectors that it was made from.")
    return Reduction(earlier.pca, type, earlier.length)


@dataclass(frozen=True)
class Reduce:
    """The task that turns a few vectors into codes."""

    pca: Pca | None
    reduction: Reduction

    def after(self, stages: Stages) -> Stages:
        """The `stages` and this one. Codes can be reduced again, so these stages are numbered."""
        number = 1 + sum(name.startswith("reduction-") for name in stages)
        arrays = {"mean": self.pca.mean, "projection": self.pca.projection} if self.pca else {}
        return stages.plus(f"reduction-{number}", self.reduction._asdict(), arrays)

    def all_of(self, vectors: Vectors, machine: Machine) -> Iterator[np.ndarray]:
        length = self.reduction.length
        rows = max(PIECE_VALUES // length, 1)
        held = 0
        operand_bytes = 0
        if self.pca:
            rows = min(rows, MOST_ROWS)
            held = self.pca.mean.nbytes
            operand_bytes = (20 * rows + 12 * length) * min(vectors.length, MOST_COLUMNS)
        # The result exists in several stages, some of them in float64.
        with (
            machine.executor(operand_bytes + 48 * rows * length, held=held) as executor,
            progress("reduce", len(vectors.rows), "vectors") as advance,
        ):
            for codes in executor.map(self, vectors.parts(rows)):
                advance(len(codes))
                yield codes

    @np.errstate(all="ignore")
    def __call__(self, vectors: Vectors) -> np.ndarray:
        values = _project(vectors, self.pca) if self.pca else vectors.read().astype(vectors.dtype, copy=False)
        if not np.isfinite(values).all():
            vectors.require_finite()
            assert self.pca
            cause = f"{self.pca.file}: it gives NaN or infinity for the vectors of {vectors.file}"
            raise FvError(cause, f"Rescale them, if they are huge. Or else: {DAMAGED}")
        units = unit_length(values)
        codes = self.reduction.to_codes(units)
        if self.reduction.type == "int8":
            rounding = np.linalg.norm(self.reduction.from_codes(codes) - units, axis=1)
            for i in np.flatnonzero(rounding > MOST_ROUNDING)[:1]:
                cause = f"{vectors.file}, item {vectors.names[i]!r}: int8 would round much of it away"
                raise FvError(cause, "Give --type float16, or keep fewer values with fit-pca.")
        return codes


def _project(vectors: Vectors, pca: Pca) -> np.ndarray:
    """(items, d)."""

    def term(side: range) -> np.ndarray:
        columns = slice(side.start, side.stop)
        centred = np.subtract(vectors.read(columns), pca.mean[columns], dtype=vectors.dtype)
        with located(pca.file):
            return centred @ read(pca.projection, (slice(0, pca.dims), columns)).T

    return total(map(term, sides(vectors.length, MOST_COLUMNS)))
