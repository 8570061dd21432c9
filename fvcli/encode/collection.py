"""Joining whole files of vectors into one collection."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from itertools import chain

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from fvcli.encode.codes import Reduction, recipe_of
from fvcli.encode.vectors import PIECE_VALUES, Vectors, read_vectors
from fvcli.errors import FvError, listing
from fvcli.io.arrays import Container
from fvcli.io.containers import open_container
from fvcli.io.read.files import Files
from fvcli.io.source import reading
from fvcli.io.stages import Stages
from fvcli.io.text import composed
from fvcli.io.write.existing import Existing
from fvcli.io.write.joining import SKIPPED
from fvcli.io.write.matrices import Sheet
from fvcli.io.write.publish import Output
from fvcli.io.write.records import Datasets, attributes
from fvcli.progress import progress

NAMED_FORMATS = ("h5", "npz", "mat", "safetensors", "hloc")  # those that hold names, and the model


def collection_sheet(parts: list[Vectors]) -> Sheet:
    """All but the values of the `parts`, one under the other, if they belong together."""
    first = parts[0]
    stages = reduce(Stages.merged, (part.stages for part in parts))
    for part in parts:
        _require_same_making(first, part, stages)
    _require_new_names(parts)
    sorted_by_name = any(part.sorted_by_name for part in parts)
    reduction = _common_reduction(parts)
    options = reduction.added_to(first.options) if reduction else first.options or {}
    attrs = attributes(
        "vectors", first.model, options, sorted_by_name=int(sorted_by_name), **stages.attributes
    )
    dtype = np.result_type(*(part.matrix.dtype for part in parts))
    return Sheet(attrs, first.matrix.shape[1], dtype, _joined_datasets(parts), stages)


def collection_pieces(parts: list[Vectors]) -> Iterator[np.ndarray]:
    reduction = _common_reduction(parts)
    with progress("merge", sum(len(part.rows) for part in parts), "vectors") as advance:
        for part in parts:
            for few in part.parts(max(PIECE_VALUES // part.length, 1)):
                if reduction and reduction != part.reduction:
                    yield reduction.to_codes(few.read())
                else:
                    yield few.read_stored()
                advance(len(few.rows))


def _common_reduction(parts: list[Vectors]) -> Reduction | None:
    """They can differ only in the gain of int8, and the least gain holds them all."""
    reductions = filter(None, (part.reduction for part in parts))
    return min(reductions, key=lambda reduction: reduction.gain, default=None)


def require_nothing_lost(output: Output, sheet: Sheet, is_input: bool) -> None:
    """Refuse to replace a file with a collection that lacks some of what it holds.

    The shell makes `merge -o *.h5`, with the output's name forgotten, into just such a command.
    """
    if output.force and not is_input:
        return
    found = Existing(output.target)
    if found.kind != "vectors" or found.head.startswith(MAGIC_PREFIX):  # an .npy has no names to compare
        if is_input:  # such as an @LIST
            raise FvError(f"{output.target}: the output is one of the inputs", "Choose another name with -o.")
        return
    files = Files()  # not the job's, since looking at the file does not make it an input
    with reading(output.target):
        container = open_container(files.find(output.target))
    held = read_vectors(files, container)
    kept = set(sheet.names)
    if lost := [repr(name) for name in held.names if name not in kept]:
        cause = (
            f"{output.target}: it holds {len(lost)} vectors that the result would lack: {listing(lost, 3)}"
        )
        raise FvError(cause, "To add to it, give it as an input too. To replace it, add --force.")
    if is_input:
        _require_same_layout(output, container, held)


def _require_same_layout(output: Output, container: Container, held: Vectors) -> None:
    """For a file that grows in place."""
    remedy = "Write the result under another name."
    if output.format not in NAMED_FORMATS:
        raise FvError(f"{output.target}: as {output.format} it would lose its names or its model", remedy)
    if held.apart and output.format != "hloc":
        raise FvError(f"{output.target}: it is in hloc's layout, which it would lose", "Add --format hloc.")
    own = {"vectors", "counts", *(stored.key for stored in held.apart or ()), *held.stages.datasets}
    if others := [stored.key for stored in container.arrays() if stored.key not in own]:
        raise FvError(f"{output.target}: it also holds {listing(others)}, which it would lose", remedy)


def _require_same_making(first: Vectors, other: Vectors, stages: Stages) -> None:
    other.require_like(first.file, first.length, first.model, first.options, stages)
    # That passes what one of them cannot tell. But the collection would claim it for all of its vectors.
    if _making(first) != _making(other):
        cause = f"{first.file} and {other.file} do not record the same model and options"
        raise FvError(cause, "Make both from vectors that encode wrote as HDF5.")


def _making(vectors: Vectors) -> tuple[object, ...]:
    return vectors.model, recipe_of(vectors.options), vectors.reduction and vectors.reduction._replace(gain=1)


def _require_new_names(parts: list[Vectors]) -> None:
    files: dict[str, str] = {}  # in which each name came first
    for part in parts:
        repeated = []
        for name in map(composed, part.names):
            if name in files:
                repeated.append(name)
            files.setdefault(name, part.file)
        if repeated:
            shown = listing(map(repr, repeated), most=3)
            cause = f"{part.file}: {len(repeated)} of its names are already in {files[repeated[0]]}: {shown}"
            raise FvError(cause, "Encode only the new items, with --select, or give them other names.")


def _joined_datasets(parts: list[Vectors]) -> Datasets:
    each = [part.datasets() for part in parts]
    joined: Datasets = {"names": list(chain.from_iterable(part.names for part in parts))}
    if all("counts" in datasets for datasets in each):
        joined["counts"] = np.concatenate([datasets["counts"] for datasets in each])
    for key in ("labels", "groups"):
        having = [part.file for part, datasets in zip(parts, each, strict=True) if key in datasets]
        lacking = [part.file for part, datasets in zip(parts, each, strict=True) if key not in datasets]
        if having and lacking:
            cause = f"{having[0]} has {key}, and {lacking[0]} has none"
            raise FvError(cause, f"Make {lacking[0]} again with --labels, so that every item has them.")
        if having:
            joined[key] = list(chain.from_iterable(datasets[key] for datasets in each))
    return joined | _still_skipped(each, joined["names"])


def _still_skipped(each: list[Datasets], names: list[str]) -> Datasets:
    """The record of skipped items, less those that another file brings."""
    reasons: dict[str, str] = {}
    for datasets in each:
        reasons.update(zip(*(datasets.get(key, []) for key in SKIPPED), strict=False))
    for name in names:
        reasons.pop(name, None)
    return dict(zip(SKIPPED, (list(reasons), list(reasons.values())), strict=True)) if reasons else {}
