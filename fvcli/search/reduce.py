"""reduce: vectors as short codes. A file keeps that step as a stage, so that queries can take it too."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from fvcli.encode.codes import ROTATED, STORED_TYPES, Reduction, gain_for, rotation, unit_length
from fvcli.encode.collection import require_no_sibling
from fvcli.encode.vectors import PIECE_VALUES, Vectors, require_format_holds
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError, UsageError, located
from fvcli.io.arrays import Stored
from fvcli.io.containers import read
from fvcli.io.source import DAMAGED, Source
from fvcli.io.stages import Stage, Stages
from fvcli.io.write.matrices import Sheet, check_fits, export
from fvcli.io.write.publish import Output
from fvcli.io.write.records import attributes
from fvcli.io.write.scratch import unnamed_file
from fvcli.mixture.moments import total
from fvcli.progress import progress
from fvcli.search.identity import is_short, marks_of
from fvcli.search.operands import has_values, sides
from fvcli.search.pca_file import Pca

log = logging.getLogger("fvcli")
STAGE = "reduction-"  # and its number, since codes can be reduced again
MAX_ROWS = 512  # of a task that projects: enough to pay for reading the projection once more
MAX_COLUMNS = 2048  # of the vectors and the projection, read at once
MAX_ROUNDING = 0.25  # of a vector's length. Up to 4000 values, int8 cannot cost that much
ReadColumns = Callable[[slice], np.ndarray]  # gives some columns of a few vectors


def reduce(job: Job, vectors: Vectors, pca: Pca | None, type: str, rotate: bool = True) -> None:
    """The `vectors` must be like those of the `pca`. Without one, they only change their type."""
    require_format_holds(job.format, type)
    if pca:
        vectors = replace(vectors, stages=vectors.stages.merged(pca.stages))
    step = _step_for(vectors, pca, type, rotate)
    output = job.start()
    require_no_sibling(output, vectors)
    step = step.holding(vectors.pieces())
    vectors = step.marked(vectors, job.machine)
    reduction = step.reduction

    options = reduction.added_to(vectors.options)
    stages = step.after(vectors.stages)
    attrs = attributes(
        "vectors", vectors.model, options, sorted_by_name=int(vectors.sorted_by_name), **stages.attributes
    )
    sheet = Sheet(attrs, reduction.width, reduction.dtype, vectors.datasets(), stages)
    check_fits(output, sheet, job.machine.admit)
    export(output, sheet, step.all_of(vectors, job.machine))
    size = reduction.width * reduction.dtype.itemsize
    log.info("%d vectors of %d values in %s: %d bytes each", len(vectors.rows), reduction.length, type, size)


def _step_for(vectors: Vectors, pca: Pca | None, type: str, rotate: bool) -> Reduce:
    earlier = vectors.reduction
    if pca:
        reduction = Reduction(pca.fingerprint, type, pca.dims)
        spread = pca.rotated
    elif earlier:  # these codes count as made by the PCA that their vectors came from
        finest_first = list(STORED_TYPES)
        if finest_first.index(type) < finest_first.index(earlier.type):
            cause = f"{vectors.file}: it is in {earlier.type}, and {type} cannot bring back what that lost"
            raise UsageError(
                cause, f"Give --type {earlier.type}, or reduce the vectors that it was made from."
            )
        reduction = Reduction(earlier.pca, type, earlier.length)
        last = vectors.stages.settings(f"{STAGE}{_count(vectors.stages)}")
        spread = earlier.type == "sign" or last.get("spread", False)
    else:
        reduction = Reduction("", type, vectors.length)
        spread = False
    if type == "sign" and reduction.pca and rotate and not spread:
        reduction = reduction._replace(pca=reduction.pca + ROTATED)
        return replace(Reduce.of(reduction, pca), spread=True)
    return replace(Reduce.of(reduction, pca), rotation=None, spread=spread)


def _count(stages: Stages) -> int:
    return sum(name.startswith(STAGE) for name in stages)


@dataclass(frozen=True)
class Reduce:
    """The step from vectors to codes: centre and project, return to unit length, rotate, and round."""

    reduction: Reduction
    mean: np.ndarray | None = None  # (F,)
    projection: Stored | None = None  # (d, F)
    rotation: np.ndarray | None = field(default=None, repr=False)  # (d, d)
    spread: bool = False  # whether the codes' variance is even over their values, so signs need no rotation

    @classmethod
    def of(cls, reduction: Reduction, pca: Pca | None = None) -> Reduce:
        """The step that made codes of this `reduction`, for a file that does not hold it as a stage."""
        return cls(
            reduction,
            mean=pca.mean if pca else None,
            projection=pca.projection if pca else None,
            rotation=rotation(reduction.length).astype("f4") if reduction.rotated else None,
            spread=reduction.rotated or bool(pca and pca.rotated),
        )

    @classmethod
    def from_stage(cls, stage: Stage) -> Reduce:
        """The step that `after` recorded. The stage must be whole."""
        settings = stage.attributes
        if not settings.keys() >= set(Reduction._fields) or str(settings["type"]) not in STORED_TYPES:
            raise FvError("its record of a reduction is not one that this fvcli writes", DAMAGED)
        step = cls.of(Reduction(*(settings[name] for name in Reduction._fields)))
        step = replace(step, rotation=step.rotation if settings.get("rotates") else None)
        if projection := stage.datasets.get("projection"):
            mean = read(stage.datasets["mean"])
            if projection.shape != (step.reduction.length, len(mean)):
                raise FvError("its mean and its projection do not fit", DAMAGED)
            step = replace(step, mean=mean, projection=projection)
        return replace(step, spread=bool(settings.get("spread")))

    def after(self, stages: Stages) -> Stages:
        """The `stages` and this one."""
        settings = self.reduction._asdict() | {"rotates": self.rotation is not None, "spread": self.spread}
        arrays = {"mean": self.mean, "projection": self.projection} if self.projection else {}
        return stages.plus(f"{STAGE}{_count(stages) + 1}", settings, arrays)

    def holding(self, pieces: Iterable[np.ndarray]) -> Reduce:
        """This step, with the gain of int8 that suits the vectors in `pieces`. Codes of any gains mix."""
        if self.reduction.type != "int8" or self.reduction.pca:
            return self  # a leading axis can take nearly all of a vector's length, so its gain is 1
        peak = max(float(np.abs(unit_length(_as_floats(piece))).max()) for piece in pieces)
        return replace(self, reduction=self.reduction._replace(gain=gain_for(peak)))

    def marked(self, vectors: Vectors, machine: Machine) -> Vectors:
        """With marks in their table, if their codes will be too short to tell one item from another."""
        if vectors.reduction or not is_short(self.reduction):
            return vectors
        return replace(vectors, table=vectors.table.plus(marks=marks_of(vectors, machine)))

    def codes(self, vectors: np.ndarray) -> np.ndarray:
        """Of finite `vectors` (items, F) in memory, as a file would store them. Call `holding` first."""
        step = self._task_rows
        blocks = (vectors[start : start + step] for start in range(0, len(vectors), step))
        with threadpool_limits(1):
            units = [self._units(partial(_columns_of, block), block.shape[1]) for block in blocks]
        return self.reduction.to_codes(np.concatenate(units))

    @contextmanager
    def applied(self, vectors: Vectors, machine: Machine, output: Output | None = None) -> Iterator[Vectors]:
        """The codes of `vectors`, in a temporary file: beside the `output`, if there is one."""
        step = self.holding(vectors.pieces())
        reduction = step.reduction
        with unnamed_file(output) if output else tempfile.TemporaryFile() as file:
            for codes in step.all_of(vectors, machine):
                file.write(codes.data)
            file.flush()
            source = Source(vectors.file, f"/dev/fd/{file.fileno()}", file.tell())
            count = len(vectors.rows)
            yield replace(
                step.marked(vectors, machine),
                matrix=Stored(source, "", (count, reduction.width), reduction.dtype, offset=0),
                rows=np.arange(count),
                apart=None,
                options=reduction.added_to(vectors.options),
                stages=step.after(vectors.stages),
            )

    def all_of(self, vectors: Vectors, machine: Machine) -> Iterator[np.ndarray]:
        """The codes of `vectors`, a few at a time."""
        length = self.reduction.length
        rows = self._task_rows
        held = sum(array.nbytes for array in (self.mean, self.rotation) if array is not None)
        operand_bytes = (20 * rows + 12 * length) * min(vectors.length, MAX_COLUMNS) if self.projection else 0
        # The result exists in several stages, some of them in float64.
        with (
            machine.local.executor(operand_bytes + 48 * rows * length, held=held) as executor,
            progress("reduce", len(vectors.rows), "vectors") as advance,
        ):
            for codes in executor.map(self._checked_codes, vectors.parts(rows)):
                advance(len(codes))
                yield codes

    @property
    def _task_rows(self) -> int:
        rows = max(PIECE_VALUES // self.reduction.length, 1)
        return min(rows, MAX_ROWS) if self.projection else rows

    def _checked_codes(self, vectors: Vectors) -> np.ndarray:
        units = self._units(vectors.read, vectors.length)
        if not np.isfinite(units).all():
            vectors.require_finite()
            assert self.projection
            cause = (
                f"{self.projection.source.name}: it gives NaN or infinity for the vectors of {vectors.file}"
            )
            raise FvError(cause, f"Rescale them, if they are huge. Or else: {DAMAGED}")
        codes = self.reduction.to_codes(units)
        if self.reduction.type == "int8":
            rounding = np.linalg.norm(self.reduction.from_codes(codes) - units, axis=1)
            if rounding.max() > MAX_ROUNDING:
                name = vectors.names[rounding.argmax()]
                cause = f"{vectors.file}, item {name!r}: int8 would round much of it away"
                raise FvError(cause, "Give --type float16, or keep fewer values with fit-pca.")
        return codes

    @np.errstate(all="ignore")
    def _units(self, read_columns: ReadColumns, length: int) -> np.ndarray:
        """(items, d): the unit vectors that the codes round, from vectors of that `length`."""
        if self.projection:
            units = unit_length(self._projected(read_columns, length))
        else:
            units = unit_length(_as_floats(read_columns(slice(0, length))))
        return units if self.rotation is None else units @ self.rotation

    def _projected(self, read_columns: ReadColumns, length: int) -> np.ndarray:
        mean, projection = self.mean, self.projection
        assert mean is not None
        assert projection
        in_use: list[np.ndarray] = []

        def term(side: range) -> np.ndarray:
            columns = slice(side.start, side.stop)
            values = _as_floats(read_columns(columns))
            in_use.append(has_values(values))
            centred = np.subtract(values, mean[columns], dtype=values.dtype)
            with located(projection.source.name):
                return centred @ read(projection, (slice(0, projection.shape[0]), columns)).T

        projected = total(map(term, sides(length, MAX_COLUMNS)))
        # An empty item's vector is zeros. Centring would give it a direction, and so neighbours.
        projected[~np.any(in_use, axis=0)] = 0
        return projected


def _as_floats(values: np.ndarray) -> np.ndarray:
    return values.astype("f8" if values.itemsize > 4 else "f4", copy=False)


def _columns_of(values: np.ndarray, columns: slice) -> np.ndarray:
    return values[:, columns]
