"""Reading vectors: fvcli's own files, or any matrix with a vector in each row."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fvcli.containers.arrays import Stored
from fvcli.containers.files import Files
from fvcli.containers.formats import read, read_texts
from fvcli.containers.recorded import kind_of, recorded
from fvcli.containers.source import DAMAGED, Source, reading
from fvcli.core.mixture import digest
from fvcli.errors import FvError, listing, located
from fvcli.inputs.arguments import expand
from fvcli.inputs.discover import MOST_ITEMS
from fvcli.inputs.items import all_finite
from fvcli.inputs.labels import Labels
from fvcli.inputs.opening import InputOptions
from fvcli.inputs.selection import select
from fvcli.kinds.joining import join_matrices
from fvcli.output.publish import Output

log = logging.getLogger("fvcli")
BLOCK_VALUES = 1 << 20
NOT_VECTORS = "For descriptors, add -m MODEL; for one matrix among several, give FILE::PATH."


@dataclass(frozen=True)
class Vectors:
    matrix: Stored
    rows: np.ndarray  # the chosen rows of the matrix
    names: list[str]
    labels: list[str] | None = None
    model: str = ""  # the fingerprint, or empty when the file cannot tell
    options: dict[str, Any] | None = None
    sorted_by_name: bool = False
    inputs: str = ""  # the fingerprint of the descriptors, when the vectors were only just made
    groups: list[str] | None = None  # such as patients

    @property
    def file(self) -> str:
        return self.matrix.source.name

    @property
    def length(self) -> int:
        return self.matrix.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("f8" if self.matrix.dtype.itemsize > 4 else "f4")

    def part(self, places: range | list[int]) -> Vectors:
        labels = self.labels and [self.labels[i] for i in places]
        groups = self.groups and [self.groups[i] for i in places]
        names = [self.names[i] for i in places]
        return replace(self, rows=self.rows[places], names=names, labels=labels, groups=groups)

    def choose(self, files: Files, options: InputOptions) -> Vectors:
        with located(self.file):
            places = select(files, self.names, options.select)
        chosen = self.part(places)
        if options.labels:
            labels = Labels.read(files, options.labels, self.names).of(
                self.names, places, self.sorted_by_name
            )
            return replace(chosen, labels=labels)
        return chosen

    def read(self, columns: slice | None = None) -> np.ndarray:
        runs = np.split(self.rows, np.flatnonzero(np.diff(self.rows) != 1) + 1)
        columns = columns or slice(0, self.length)
        with located(self.file):
            parts = [read(self.matrix, (slice(int(run[0]), int(run[-1]) + 1), columns)) for run in runs]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def blocks(self) -> Iterator[np.ndarray]:
        """All the vectors, a few at a time, each checked to be finite."""
        step = max(BLOCK_VALUES // self.length, 1)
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
            raise FvError(
                f"{self.file} comes from model {self.model}, and {file} from another, {model}", remedy
            )
        if self.options and options and self.options != options:
            different = [name for name in options if self.options.get(name) != options[name]]
            raise FvError(f"{self.file} and {file} differ in their options: {listing(different)}", remedy)
        if self.length != length:
            raise FvError(f"{self.file} has vectors of length {self.length}, and {file} of {length}", remedy)

    def fingerprint(self) -> str:
        if self.inputs:  # their own bits may differ between processors
            return self.inputs
        probes = self.part(range(0, len(self.rows), max(len(self.rows) // 16, 1)))
        return digest(self.names, self.labels, probes.read(slice(0, min(self.length, 4096))))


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
        own = None if entry.inside not in ("", "vectors") else container.array("vectors")
        arrays = [own] if own else container.arrays(entry.inside)
        if len(arrays) != 1 or len(arrays[0].shape) != 2 or not arrays[0].size:
            held = listing(f"{stored.key} {stored.shape}".strip() for stored in arrays) or "nothing"
            raise FvError(f"it is not a matrix of vectors; it holds {held}", NOT_VECTORS)
        matrix, (count, length) = arrays[0], arrays[0].shape
        if matrix.problem:
            raise matrix.problem
        if count > MOST_ITEMS:
            raise FvError(f"it has {count} rows, and the limit is {MOST_ITEMS}", NOT_VECTORS)
        names, labels, groups = (
            read_texts(container, key) if own else None for key in ("names", "labels", "groups")
        )
        if any(texts is not None and len(texts) != count for texts in (names, labels, groups)):
            raise FvError(f"its names or labels do not fit its {count} vectors", DAMAGED)
        attrs, options = container.attributes, recorded(container, "options")
    if not kind:
        log.warning("%s: reading its rows as %d vectors of length %d", container.source.name, count, length)
    names = names or [f"{entry.stem}/{i}" for i in range(count)]
    model, in_name_order = attrs.get("model_fingerprint", ""), bool(attrs.get("sorted_by_name"))
    return Vectors(matrix, np.arange(count), names, labels, model, options, in_name_order, groups=groups)


def merge(shards: list[Source], output: Output, memory: int) -> None:
    join_matrices(shards, "vectors", output, memory)
