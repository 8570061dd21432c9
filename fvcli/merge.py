"""merge: the result that one run would have given, from its shards; or one collection, from whole vectors."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence

from fvcli.encode.collection import collection_pieces, collection_sheet, require_nothing_lost
from fvcli.encode.vectors import read_vectors, require_format_holds
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.io.containers import kind_of, open_container
from fvcli.io.kinds import KINDS
from fvcli.io.read.arguments import expand
from fvcli.io.read.files import Files
from fvcli.io.shards import complete_set, read_from
from fvcli.io.source import Source
from fvcli.io.write.existing import Shape
from fvcli.io.write.matrices import check_fits, check_records_skipped, export

log = logging.getLogger("fvcli")


def open_parts(files: Files, arguments: Sequence[str]) -> list[Source]:
    """All the shards of one job, in the order of their indices. Or whole vectors, in the order given."""
    sources = [files.find(entry.path) for entry in expand(files, arguments)]
    if any(map(_is_shard, sources)):
        return complete_set(sources)
    for source in sources:
        if read_from(source, kind_of) != "vectors":
            remedy = "merge takes the files that --shard wrote, or vectors that record their names and model."
            raise FvError(f"{source.name}: it is not a shard, nor vectors from encode or reduce", remedy)
    return sources


def result_kind(parts: list[Source]) -> str:
    kind = _kind(parts)
    return KINDS[kind].shard_of or kind


def merge(job: Job, parts: list[Source]) -> None:
    """`parts` is what `open_parts` gives."""
    if not _is_shard(parts[0]):
        _merge_whole(job, parts)
        return
    owner = KINDS[_kind(parts)].owner
    assert owner
    owner.merge(parts, job.start(shape=_shape(parts)), job.machine.admit)
    log.info("merged %d shards", len(parts))


def _merge_whole(job: Job, sources: list[Source]) -> None:
    parts = [read_vectors(job.files, open_container(source)) for source in sources]
    if reduction := parts[0].reduction:
        require_format_holds(job.format, reduction.type)
    sheet = collection_sheet(parts)
    if "skipped_names" in sheet.datasets:
        check_records_skipped(job.format)
    # A collection may grow in place: the result is written beside it, and takes its name once it is whole.
    output = job.start(shape=sheet.shape, may_replace_input=True)
    if not output.is_stream and os.path.exists(output.target):
        require_nothing_lost(output, sheet, is_input=job.files.includes(output.target))
    check_fits(output, sheet, job.machine.admit)
    export(output, sheet, collection_pieces(parts))
    log.info("merged %d files into %d vectors", len(parts), len(sheet.names))


def _is_shard(source: Source) -> bool:
    return read_from(source, lambda container: "shard_index" in container.attributes)


def _kind(parts: list[Source]) -> str:
    kind = open_container(parts[0]).attributes["fvcli_kind"]
    if kind not in KINDS or not hasattr(KINDS[kind].owner, "merge"):
        raise FvError(f"{parts[0].name}: this fvcli cannot merge shards of {kind}", "Upgrade fvcli.")
    return kind


def _shape(shards: list[Source]) -> Shape | None:
    """Of the result, if it is a matrix. That is the dataset named after its kind, or the neighbours'."""
    key = "indices" if _kind(shards) == "neighbours" else _kind(shards)
    found = (open_container(source).array(key) for source in shards)
    shapes = [matrix.shape for matrix in found if matrix and len(matrix.shape) == 2]
    return (sum(rows for rows, _ in shapes), shapes[0][1]) if shapes else None
