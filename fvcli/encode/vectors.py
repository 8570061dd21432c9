"""Reading vectors: fvcli's own files, hloc's, or any matrix with a vector in each row."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from fvcli.digest import digest
from fvcli.encode.codes import STORED_TYPES, Reduction, gain_of, recipe_of, require_same_reduction
from fvcli.encode.hloc import find_hloc
from fvcli.encode.options import with_defaults
from fvcli.errors import FvError, UsageError, listing, located
from fvcli.io.arrays import Container, Stored
from fvcli.io.cells import cleaned, patient_columns
from fvcli.io.containers import kind_of, read, read_coded, recorded
from fvcli.io.formats.table import Table
from fvcli.io.item_table import ItemTable, Places, take
from fvcli.io.read.arguments import expand
from fvcli.io.read.discover import MAX_ITEMS
from fvcli.io.read.files import Files
from fvcli.io.read.items import all_finite
from fvcli.io.read.labels import whole_groups
from fvcli.io.read.options import LabelOptions
from fvcli.io.read.selection import choose_items
from fvcli.io.read.skipping import SKIPPED
from fvcli.io.source import DAMAGED, reading
from fvcli.io.stages import Stages
from fvcli.io.write.marks import NPY_HEADER_BYTES, npy_kind
from fvcli.io.write.records import Datasets

log = logging.getLogger("fvcli")
PIECE_VALUES = 1 << 20
PROBED_ROWS = 16
PROBED_COLUMNS = 4096
FORMATS_OF_CODES = {
    "float16": ("h5", "npy", "npz", "safetensors", "hloc", "fvecs", "csv", "tsv", "libsvm"),
    "int8": ("h5", "npy", "npz", "safetensors", "mat", "hloc"),
    "sign": ("h5", "npy", "npz", "safetensors", "mat"),
}
NOT_VECTORS = "Encode descriptors first, with a model. For one matrix among several, give FILE::PATH."


@dataclass(frozen=True)
class Vectors:
    """Some rows of a stored matrix, and what is known of them. It holds no values, so it is cheap to send."""

    matrix: Stored  # (items, F), or the codes that reduce made
    rows: np.ndarray  # the chosen rows of the matrix
    table: ItemTable  # with an entry for each of those
    model: str = ""  # the fingerprint, or empty when the file cannot tell
    options: dict[str, Any] | None = None
    sorted_by_name: bool = False
    inputs: str = ""  # the fingerprint of the descriptors, when the vectors were only just made
    apart: list[Stored] | None = None  # each (F,), where the file has an array for each item and no matrix
    stages: Stages = field(default_factory=Stages)  # all that made them
    skipped: Datasets = field(default_factory=dict)  # the record of the items that have no vectors

    @property
    def names(self) -> list[str]:
        return self.table.names

    @property
    def labels(self) -> list[str] | None:
        return self.table.labels

    @property
    def groups(self) -> list[str] | None:
        return self.table.groups

    @property
    def counts(self) -> np.ndarray | None:
        return self.table.get("counts")

    @property
    def file(self) -> str:
        return self.matrix.source.name

    @property
    def reduction(self) -> Reduction | None:
        return Reduction.of(self.options)

    @property
    def length(self) -> int:
        return self.reduction.length if self.reduction else self.matrix.shape[1]

    @property
    def dtype(self) -> np.dtype:
        """The type to compute in."""
        return np.dtype("f8" if self.matrix.dtype.itemsize > 4 else "f4")

    def part(self, places: Places) -> Vectors:
        apart = self.apart and take(self.apart, places)
        return replace(self, rows=take(self.rows, places), table=self.table.take(places), apart=apart)

    def parts(self, most_rows: int) -> Iterator[Vectors]:
        """All the rows, in order."""
        for start in range(0, len(self.rows), most_rows):
            yield self.part(range(start, min(start + most_rows, len(self.rows))))

    def choose(self, files: Files, options: LabelOptions) -> Vectors:
        """Apply --select. Labels and groups that the options give take the place of the stored ones."""
        places, table = choose_items(files, self.table, options, self.sorted_by_name)
        return replace(self.part(places), table=table)

    def read(self, columns: slice | None = None) -> np.ndarray:
        """(rows, columns). Codes come as the unit vectors that they stand for, and others as stored."""
        columns = columns or slice(0, self.length)
        reduction = self.reduction
        if not reduction:
            return self.read_stored(columns)
        if reduction.type != "sign":
            return reduction.from_codes(self.read_stored(columns))
        first_byte, skipped_bits = divmod(columns.start, 8)
        codes = self.read_stored(slice(first_byte, math.ceil(columns.stop / 8)))
        values = reduction.from_codes(codes)
        return values[:, skipped_bits : skipped_bits + columns.stop - columns.start]

    def read_stored(self, columns: slice | None = None) -> np.ndarray:
        """Some columns of the matrix, just as the file has them."""
        columns = columns or slice(0, self.matrix.shape[1])
        with located(self.file):
            if self.apart:
                return np.stack([read(vector, (columns,)) for vector in self.apart])
            runs = np.split(self.rows, np.flatnonzero(np.diff(self.rows) != 1) + 1)
            parts = [read(self.matrix, (slice(int(run[0]), int(run[-1]) + 1), columns)) for run in runs]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    @property
    def piece_items(self) -> int:
        """So many vectors are read at once."""
        return max(PIECE_VALUES // self.length, 1)

    def pieces(self) -> Iterator[np.ndarray]:
        """All the vectors, a few at a time, each checked to be finite."""
        for part in self.parts(self.piece_items):
            values = part.read()
            if not all_finite(values):
                i = np.flatnonzero(~np.isfinite(values).all(axis=1))[0]
                cause = f"{self.file}, item {part.names[i]!r}: row {part.rows[i]} holds NaN or infinity"
                raise FvError(cause, "Mend that vector, or leave it out with --select.")
            yield values

    def require_finite(self) -> None:
        """For a result that is not finite: name the vector that is to blame, if one is."""
        for _ in self.pieces():
            pass

    def require_like(
        self, file: str, length: int, model: str, options: dict[str, Any] | None, stages: Stages
    ) -> None:
        """Refuse to mix these vectors with those behind `file`, as far as both can tell."""
        remedy = "Encode both with the same model and options."
        if self.model and model and self.model != model:
            cause = f"{self.file} comes from model {self.model}, and {file} from another, {model}"
            raise FvError(cause, remedy)
        self.stages.require_like(stages, f"{self.file} and {file}")
        ours = recipe_of(self.options)
        theirs = recipe_of(options)
        if ours and theirs and ours != theirs:
            different = [
                f"{name} ({ours.get(name)!r} and {theirs.get(name)!r})"
                for name in ours | theirs
                if ours.get(name) != theirs.get(name)
            ]
            raise FvError(f"{self.file} and {file} differ in their options: {listing(different)}", remedy)
        if self.options and options:
            require_same_reduction(self.reduction, Reduction.of(options), f"{self.file} and {file}")
        if self.length != length:
            raise FvError(f"{self.file} has vectors of length {self.length}, and {file} of {length}", remedy)

    def datasets(self) -> Datasets:
        """What a file of these vectors holds beside them."""
        return self.table.datasets() | self.skipped

    def fingerprint(self) -> str:
        """Of the names, the labels and a few values: what the shards of one kernel must share."""
        if self.inputs:  # their own bits may differ between processors
            return self.inputs
        probes = self.part(range(0, len(self.rows), max(len(self.rows) // PROBED_ROWS, 1)))
        return digest(self.names, self.labels, probes.read(slice(0, min(self.length, PROBED_COLUMNS))))


def open_vectors(files: Files, argument: str) -> Vectors:
    entries = list(expand(files, [argument]))
    if len(entries) != 1 or entries[0].in_folder:
        raise FvError(f"{argument}: vectors come in one file", NOT_VECTORS)
    entry = entries[0]
    return read_vectors(files, files.open_whole(entry.path), entry.inside, entry.stem)


def read_vectors(files: Files, container: Container, inside: str = "", stem: str = "") -> Vectors:
    """Those at the path `inside` the file. Rows that have no names are called `stem`/0, `stem`/1..."""
    with reading(container.source.name):
        kind = kind_of(container)
        if kind not in (None, "vectors"):
            raise FvError(f"it is a {kind} file, not vectors", "Make vectors with encode.")
        vectors = _find(container, inside, stem)
        files.find_linked(container)
        options = with_defaults(recorded(container, "options")) if kind else _npy_options(vectors)
        vectors = replace(
            vectors,
            model=container.attributes.get("model_fingerprint", ""),
            options=options,
            stages=Stages.of(container),
            skipped={key: texts for key in SKIPPED if (texts := container.texts(key)) is not None},
        )
        _require_fitting_codes(vectors)
        if not kind and not vectors.apart:
            vectors = replace(vectors, table=_as_others_write_it(container, vectors))
    if not kind:
        remark = "%s: reading its rows as %d vectors of length %d"
        log.warning(remark, vectors.file, len(vectors.rows), vectors.length)
    return vectors


def _as_others_write_it(container: Container, vectors: Vectors) -> ItemTable:
    """In another program's file, a label may be NA, and the groups may be called patient_id."""
    table = vectors.table
    neighbours = list(container.neighbours(vectors.matrix.key).items())
    named = [container.entry(neighbours[at][1]) for at in patient_columns(title for title, _ in neighbours)]
    candidates = [container.roles.get("patients")] if isinstance(container, Table) else named
    patients = next((stored for stored in candidates if stored and stored.size == len(table)), None)
    groups = table.groups or (patients and read_coded(patients).cells())
    return table.plus(
        labels=table.labels and cleaned("labels", table.labels),
        groups=whole_groups(cleaned("groups", groups), table.names) if groups else None,
    )


def _npy_options(vectors: Vectors) -> dict[str, Any]:
    """An .npy records no reduction. But if it has fvcli's mark, its type says which codes it holds."""
    matrix = vectors.matrix
    type = next((name for name, dtype in STORED_TYPES.items() if dtype == matrix.dtype), "float32")
    with matrix.source.open() as file:
        head = file.read(NPY_HEADER_BYTES["vectors"])
    if type == "float32" or not head.startswith(MAGIC_PREFIX) or npy_kind(head) != "vectors":
        return {}
    length = matrix.shape[1] * (8 if type == "sign" else 1)
    gain = 1
    if type == "int8":  # the first codes that are not all zeros tell it
        pieces = (part.read_stored() for part in vectors.parts(PROBED_ROWS))
        gain = next((gain_of(codes) for codes in pieces if codes.any()), 1)
    return Reduction(pca=None, type=type, length=length, gain=gain).added_to({})


def _require_fitting_codes(vectors: Vectors) -> None:
    if not vectors.options or "reduction" not in vectors.options:
        return
    record = vectors.options["reduction"]
    if not isinstance(record, dict) or set(record) != set(Reduction._fields):
        raise FvError("its record of a reduction is not one that this fvcli writes", DAMAGED)
    reduction = Reduction(**record)
    stored = (vectors.matrix.dtype, vectors.matrix.shape[1])
    counts = (reduction.length, reduction.gain)
    known = str(reduction.type) in STORED_TYPES and all(isinstance(n, int) and n > 0 for n in counts)
    if not known or stored != (reduction.dtype, reduction.width):
        raise FvError(f"its matrix does not hold {reduction}, as it claims", DAMAGED)


def _find(container: Container, inside: str, stem: str) -> Vectors:
    """The array called `vectors`; or else hloc's array for each item; or else the file's only matrix."""
    in_name_order = bool(container.attributes.get("sorted_by_name"))
    if inside in ("", "vectors") and (matrix := container.array("vectors")):
        rows = _rows(matrix)
        table = ItemTable.read(container, _numbered(stem, len(rows)))
        return Vectors(matrix, rows, table, sorted_by_name=in_name_order)
    arrays = container.arrays(inside)
    if hloc := find_hloc(container.source, arrays):
        in_name_order |= not hloc.in_written_order
        rows = _rows(hloc.matrix)
        return Vectors(hloc.matrix, rows, hloc.table, sorted_by_name=in_name_order, apart=hloc.arrays)
    if len(arrays) != 1:
        raise _not_a_matrix(arrays)
    rows = _rows(arrays[0])
    return Vectors(arrays[0], rows, ItemTable.of(_numbered(stem, len(rows))), sorted_by_name=in_name_order)


def _numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}/{row}" for row in range(count)]


def _rows(matrix: Stored) -> np.ndarray:
    """The numbers of its rows, if it can be read as vectors."""
    if matrix.problem:
        raise matrix.problem
    if len(matrix.shape) != 2 or not matrix.size:
        raise _not_a_matrix([matrix])
    if matrix.shape[0] > MAX_ITEMS:
        raise FvError(f"it has {matrix.shape[0]} rows, and the limit is {MAX_ITEMS}", NOT_VECTORS)
    return np.arange(matrix.shape[0])


def _not_a_matrix(arrays: list[Stored]) -> FvError:
    held = listing(f"{stored.key} {stored.shape}".strip() for stored in arrays) or "nothing"
    return FvError(f"it is not a matrix of vectors; it holds {held}", NOT_VECTORS)


def require_format_holds(format: str, type: str) -> None:
    """Refuse a format in which codes of this `type` could not be told from other numbers."""
    formats = FORMATS_OF_CODES.get(type)
    if formats and format not in formats:
        raise UsageError(f"{format} cannot hold {type} codes", f"Write one of {', '.join(formats)}.")
