"""Joining whole files of vectors into one collection, and keeping a collection from being lost."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

import h5py
import numpy as np

from fvcli.encode.codes import Reduction, recipe_of
from fvcli.encode.vectors import Vectors, read_vectors
from fvcli.errors import FvError, listing
from fvcli.io.containers import kind_of, open_container
from fvcli.io.formats.hdf5 import Hdf5
from fvcli.io.item_table import COLUMNS, ItemTable
from fvcli.io.read.files import Files, Version
from fvcli.io.read.labels import require_distinct
from fvcli.io.read.options import LabelOptions
from fvcli.io.read.skipping import SKIPPED
from fvcli.io.source import Source, reading
from fvcli.io.stages import Stages
from fvcli.io.text import composed
from fvcli.io.write.joining import skipped_pairs
from fvcli.io.write.marks import recorded_kind
from fvcli.io.write.matrices import Sheet
from fvcli.io.write.proof import Receipt
from fvcli.io.write.publish import Output
from fvcli.io.write.records import Datasets, attributes
from fvcli.io.write.sheet import GIVEN_COLUMNS
from fvcli.progress import progress

ELSEWHERE = "Write the result under another name."
NAMED_FORMATS = ("h5", "npz", "mat", "safetensors", "hloc")  # those that hold names, and the model


def collection_sheet(parts: list[Vectors], labelling: LabelOptions) -> Sheet:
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
    return Sheet(attrs, first.matrix.shape[1], dtype, _joined_datasets(parts, labelling), stages)


def collection_pieces(parts: list[Vectors]) -> Iterator[np.ndarray]:
    reduction = _common_reduction(parts)
    with progress("merge", sum(len(part.rows) for part in parts), "vectors") as advance:
        for part in parts:
            for few in part.parts(part.piece_items):
                if reduction and reduction != part.reduction:
                    yield reduction.to_codes(few.read())
                else:
                    yield few.read_stored()
                advance(len(few.rows))


def _common_reduction(parts: list[Vectors]) -> Reduction | None:
    """They can differ only in the gain of int8, and the least gain holds them all."""
    reductions = filter(None, (part.reduction for part in parts))
    return min(reductions, key=lambda reduction: reduction.gain, default=None)


def losing_nothing(output: Output, names: list[str], is_input: bool = False) -> Output:
    """The `output` of a merge, guarded so that it replaces no file which holds more than the result does.

    The shell makes `merge -o *.h5`, with the output's name forgotten, into just such a command.
    """
    if output.is_stream or (output.force and not is_input):
        return output
    output = _noticing_other_writers(output)
    held = _held_vectors(output) if output.is_taken else None
    if not held or not kind_of(open_container(held.matrix.source)):  # an .npy has no names to compare
        if is_input:  # such as an @LIST
            raise FvError(f"{output.target}: the output is one of the inputs", "Choose another name with -o.")
        return output
    if is_input:
        _require_same_layout(output, held)
        return replace(output, require_superset=partial(_require_superset, output.target))
    kept = set(names)
    lost = [repr(name) for name in held.names if name not in kept]
    # Where some items have left the inputs, the same merge may run again without them.
    if lost and (len(lost) == len(held.names) or output.is_taken_by_other_inputs):
        cause = (
            f"{output.target}: it holds {len(lost)} vectors that the result would lack: {listing(lost, 3)}"
        )
        raise FvError(cause, "To add to it, merge it with whole files. To replace it, add --force.")
    return replace(output, same_inputs_only=bool(lost))


def _noticing_other_writers(output: Output) -> Output:
    """What is known now of the file that has its name holds only while that stays as it is."""

    def version() -> Version | None:
        return Version.of(os.stat(output.target)) if os.path.exists(output.target) else None

    def last_check() -> None:
        if version() != before:
            cause = f"{output.target}: another program wrote it while this merge ran"
            raise FvError(cause, "Nothing was replaced. Run the merge again.")
        if output.last_check:
            output.last_check()

    before = version()
    return replace(output, last_check=last_check)


def require_no_sibling(output: Output, vectors: Vectors) -> None:
    """Refuse to replace vectors that are like the input, unless they were made from it.

    The shell makes `reduce -o d/*.fv`, with the output's name forgotten, into just such a command.
    """
    if output.force or not output.is_taken or not (held := _held_vectors(output)):
        return
    alike = _form(held) == _form(vectors)
    receipt = Receipt.of(output.target)
    if alike and (receipt.inputs != output.inputs if receipt else held.names != vectors.names):
        raise FvError(
            f"{output.target}: it holds vectors like those of {vectors.file}, not their codes",
            output.rename_or_force,
        )


def _form(vectors: Vectors) -> tuple[object, ...]:
    return vectors.matrix.shape[1], vectors.matrix.dtype, _making(vectors)


def _held_vectors(output: Output) -> Vectors | None:
    """Those that fvcli wrote under the output's name."""
    if recorded_kind(output.target) != "vectors":
        return None
    files = Files()  # not the job's, since looking at the file does not make it an input
    with reading(output.target):
        container = open_container(files.find(output.target))
    return read_vectors(files, container, stem=os.path.basename(output.target))


def _require_same_layout(output: Output, held: Vectors) -> None:
    """For a file that grows in place."""
    if output.format not in NAMED_FORMATS:
        raise FvError(f"{output.target}: as {output.format} it would lose its names or its model", ELSEWHERE)
    if held.apart and output.format != "hloc":
        raise FvError(f"{output.target}: it is in hloc's layout, which it would lose", "Add --format hloc.")


def _require_superset(old: str, new: str) -> None:
    """For a file that grows in place, and to which someone may have added."""
    derived = COLUMNS.keys() - GIVEN_COLUMNS  # the result has these only if every part does
    may_go = {*SKIPPED, *derived, *(COLUMNS[key].singular for key in derived)}
    lost = [entry for entry in _inventory(old) - _inventory(new) if entry[-1] not in may_go]
    if lost:
        shown = listing(sorted(" of ".join(reversed(entry)) for entry in lost))
        raise FvError(f"{old}: it also holds {shown}, which it would lose", ELSEWHERE)


def _inventory(path: str) -> set[tuple[str, ...]]:
    """Everything that has a name in a file: (path,), or in HDF5 also (path, attribute)."""
    with reading(path):
        container = open_container(Source.at(path))
        if not isinstance(container, Hdf5):
            return {(stored.key,) for stored in container.contents()}
        file = container.file
        entries: set[tuple[str, ...]] = {(name,) for name in file.attrs}

        def note(key: str, link: object) -> None:
            entries.add((key,))
            if isinstance(link, h5py.HardLink):
                entries.update((key, name) for name in file[key].attrs)

        file.visititems_links(note)
        return entries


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


def _joined_datasets(parts: list[Vectors], labelling: LabelOptions) -> Datasets:
    for key in GIVEN_COLUMNS:
        having = [part.file for part in parts if key in part.table.columns]
        lacking = [part.file for part in parts if key not in part.table.columns]
        if having and lacking:
            cause = f"{having[0]} has {key}, and {lacking[0]} has none"
            raise FvError(cause, f"Make {lacking[0]} again with --labels, so that every item has them.")
    table = ItemTable.join([part.table for part in parts])
    require_distinct(table.labels or (), labelling)
    return table.datasets() | _still_skipped([part.datasets() for part in parts], table.names)


def _still_skipped(each: list[Datasets], names: list[str]) -> Datasets:
    """The record of skipped items, less those that another file brings."""
    reasons: dict[str, str] = {}
    for datasets in each:
        reasons.update(skipped_pairs(datasets))
    for name in names:
        reasons.pop(name, None)
    return dict(zip(SKIPPED, (list(reasons), list(reasons.values())), strict=True)) if reasons else {}
