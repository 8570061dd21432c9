"""Reading vectors: fvcli's own files, hloc's, or any matrix with a vector in each row."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fvcli.containers.arrays import Container, Stored
from fvcli.containers.files import Files
from fvcli.containers.formats import read, read_texts
from fvcli.containers.recorded import kind_of, recorded
from fvcli.containers.source import DAMAGED, Source, reading
from fvcli.core.mixture import digest
from fvcli.core.options import with_defaults
from fvcli.errors import FvError, listing, located
from fvcli.inputs.arguments import Entry, expand
from fvcli.inputs.catalog import Catalog, printable
from fvcli.inputs.discover import MOST_ITEMS
from fvcli.inputs.items import all_finite
from fvcli.inputs.labels import label_names
from fvcli.inputs.opening import InputOptions
from fvcli.inputs.selection import select
from fvcli.kinds.hloc import find_hloc
from fvcli.kinds.joining import join_matrices
from fvcli.output.existing import Existing
from fvcli.output.matrices import Admit
from fvcli.output.publish import Output
from fvcli.output.records import Datasets

log = logging.getLogger("fvcli")
PIECE_VALUES = 1 << 20
PROBED_ROWS = 16
PROBED_COLUMNS = 4096
NOT_VECTORS = "For descriptors, add -m MODEL; for one matrix among several, give FILE::PATH."


@dataclass(frozen=True)
class Vectors:
    """Some rows of a stored matrix, and what is known of them. It holds no values, so it is cheap to send."""

    matrix: Stored  # (items, F)
    rows: np.ndarray  # the chosen rows of the matrix; each list below has an entry for each of them
    names: list[str]
    labels: list[str] | None = None
    model: str = ""  # the fingerprint, or empty when the file cannot tell
    options: dict[str, Any] | None = None
    sorted_by_name: bool = False
    inputs: str = ""  # the fingerprint of the descriptors, when the vectors were only just made
    groups: list[str] | None = None  # such as patients
    apart: list[Stored] | None = None  # each (F,), where the file has an array for each item and no matrix

    @property
    def file(self) -> str:
        return self.matrix.source.name

    @property
    def length(self) -> int:
        return self.matrix.shape[1]

    @property
    def dtype(self) -> np.dtype:
        """The type to compute in."""
        return np.dtype("f8" if self.matrix.dtype.itemsize > 4 else "f4")

    def part(self, places: range | list[int]) -> Vectors:
        return replace(
            self,
            rows=self.rows[places],
            names=[self.names[i] for i in places],
            labels=self.labels and [self.labels[i] for i in places],
            groups=self.groups and [self.groups[i] for i in places],
            apart=self.apart and [self.apart[i] for i in places],
        )

    def choose(self, files: Files, options: InputOptions) -> Vectors:
        """Apply --select. Labels and groups that the options give take the place of the stored ones."""
        with located(self.file):
            places = select(files, self.names, options.select)
        chosen = self.part(places)
        given = label_names(files, options, self.names, places, self.sorted_by_name)
        return replace(chosen, labels=given.labels or chosen.labels, groups=given.groups or chosen.groups)

    def read(self, columns: slice | None = None) -> np.ndarray:
        """(rows, columns), in the stored type."""
        columns = columns or slice(0, self.length)
        with located(self.file):
            if self.apart:
                return np.stack([read(vector, (columns,)) for vector in self.apart])
            runs = np.split(self.rows, np.flatnonzero(np.diff(self.rows) != 1) + 1)
            parts = [read(self.matrix, (slice(int(run[0]), int(run[-1]) + 1), columns)) for run in runs]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def blocks(self) -> Iterator[np.ndarray]:
        """All the vectors, a few at a time, each checked to be finite."""
        step = max(PIECE_VALUES // self.length, 1)
        for start in range(0, len(self.rows), step):
            part = self.part(range(start, min(start + step, len(self.rows))))
            values = part.read()
            if not all_finite(values):
                i = np.flatnonzero(~np.isfinite(values).all(axis=1))[0]
                cause = f"{self.file}, item {part.names[i]!r}: row {part.rows[i]} holds NaN or infinity"
                raise FvError(cause, "Mend that vector, or leave it out with --select.")
            yield values

    def require_like(self, file: str, length: int, model: str, options: dict[str, Any] | None) -> None:
        """Refuse to mix these vectors with those behind `file`."""
        remedy = "Encode both with the same model and options."
        if self.model and model and self.model != model:
            cause = f"{self.file} comes from model {self.model}, and {file} from another, {model}"
            raise FvError(cause, remedy)
        if self.options and options and self.options != options:
            different = [
                name for name in self.options | options if self.options.get(name) != options.get(name)
            ]
            raise FvError(f"{self.file} and {file} differ in their options: {listing(different)}", remedy)
        if self.length != length:
            raise FvError(f"{self.file} has vectors of length {self.length}, and {file} of {length}", remedy)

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
    container = files.open_whole(entry.path)
    with reading(container.source.name):
        kind = kind_of(container)
        if kind not in (None, "vectors"):
            raise FvError(f"it is a {kind} file, not vectors", "Make vectors with encode.")
        vectors = _find(container, entry)
        files.find_linked(container)
        options = with_defaults(recorded(container, "options"))
    if not kind:
        log.warning("%s: reading its rows as %d vectors of length %d", vectors.file, *vectors.matrix.shape)
    return replace(vectors, model=container.attributes.get("model_fingerprint", ""), options=options)


def _find(container: Container, entry: Entry) -> Vectors:
    """The array called `vectors`; or else hloc's array for each item; or else the file's only matrix."""
    in_name_order = bool(container.attributes.get("sorted_by_name"))
    if entry.inside in ("", "vectors") and (matrix := container.array("vectors")):
        rows = _rows(matrix)
        names, labels, groups = (read_texts(container, key) for key in ("names", "labels", "groups"))
        if any(texts is not None and len(texts) != len(rows) for texts in (names, labels, groups)):
            raise FvError(f"its names or labels do not fit its {len(rows)} vectors", DAMAGED)
        names = names or [f"{entry.stem}/{row}" for row in rows]
        return Vectors(matrix, rows, names, labels=labels, groups=groups, sorted_by_name=in_name_order)
    arrays = container.arrays(entry.inside)
    if hloc := find_hloc(container.source, arrays):
        return Vectors(
            hloc.matrix,
            _rows(hloc.matrix),
            hloc.names,
            labels=hloc.labels,
            groups=hloc.groups,
            sorted_by_name=in_name_order or not hloc.in_written_order,
            apart=hloc.arrays,
        )
    if len(arrays) != 1:
        raise _not_a_matrix(arrays)
    rows = _rows(arrays[0])
    return Vectors(arrays[0], rows, [f"{entry.stem}/{row}" for row in rows], sorted_by_name=in_name_order)


def _rows(matrix: Stored) -> np.ndarray:
    """The numbers of its rows, if it can be read as vectors."""
    if matrix.problem:
        raise matrix.problem
    if len(matrix.shape) != 2 or not matrix.size:
        raise _not_a_matrix([matrix])
    if matrix.shape[0] > MOST_ITEMS:
        raise FvError(f"it has {matrix.shape[0]} rows, and the limit is {MOST_ITEMS}", NOT_VECTORS)
    return np.arange(matrix.shape[0])


def _not_a_matrix(arrays: list[Stored]) -> FvError:
    held = listing(f"{stored.key} {stored.shape}".strip() for stored in arrays) or "nothing"
    return FvError(f"it is not a matrix of vectors; it holds {held}", NOT_VECTORS)


def skipped_datasets(catalogs: Sequence[Catalog]) -> Datasets:
    """The record of the items that have no vectors, under --on-error skip."""
    if not any(catalog.skipping for catalog in catalogs):
        return {}
    # A kernel's rows and columns may have met the same item.
    pairs = dict.fromkeys(
        (entry.name, entry.error.cause) for catalog in catalogs for entry in catalog.skipped
    )
    return {
        "skipped_names": [printable(name) for name, _ in pairs],
        "skipped_reasons": [printable(cause) for _, cause in pairs],
    }


def is_earlier(found: Existing) -> bool:
    return found.value_columns[:1] == ["v0"] or found.libsvm_start == 1 or found.is_expected_matrix


def merge(shards: list[Source], output: Output, admit: Admit) -> None:
    join_matrices(shards, "vectors", output, admit)
