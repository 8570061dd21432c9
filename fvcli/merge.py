"""merge: the result that one run would have given, from its shards; or one collection, from whole vectors."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from fvcli.assign import file as assignments
from fvcli.encode.collection import collection_pieces, collection_sheet, losing_nothing
from fvcli.encode.vectors import read_vectors, require_format_holds
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.extract import file as descriptors
from fvcli.fit import shard_file as moments
from fvcli.io.containers import kind_of, open_container
from fvcli.io.kinds import KINDS
from fvcli.io.read.arguments import expand
from fvcli.io.read.files import Files
from fvcli.io.read.options import LabelOptions
from fvcli.io.shards import complete_set, read_from
from fvcli.io.source import Source
from fvcli.io.write.joining import join
from fvcli.io.write.matrices import Admit, check_fits, check_records_skipped, export
from fvcli.io.write.publish import Output
from fvcli.io.write.sheet import Pieces, Sheet
from fvcli.mle import shard_file as tallies
from fvcli.search import neighbours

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


def merge(job: Job, parts: list[Source], labelling: LabelOptions) -> None:
    """`parts` is what `open_parts` gives."""
    if _is_shard(parts[0]):
        MERGERS[_kind(parts)](parts, job.start(), job.machine.admit)
        log.info("merged %d shards", len(parts))
    else:
        _merge_whole(job, parts, labelling)


def _merge_matrix(shards: list[Source], output: Output, admit: Admit) -> None:
    kind = _kind(shards)
    result, pieces = join(shards, [kind])
    sheet = Sheet.of(result, kind)
    if kind == "vectors":
        output = losing_nothing(output, sheet.names)
    _export(output, sheet, (piece[kind] for piece in pieces), admit)


def _merge_whole(job: Job, sources: list[Source], labelling: LabelOptions) -> None:
    parts = [read_vectors(job.files, open_container(source)) for source in sources]
    if reduction := parts[0].reduction:
        require_format_holds(job.format, reduction.type)
    sheet = collection_sheet(parts, labelling)
    # A collection may grow in place: the result is written beside it, and takes its name once it is whole.
    output = job.start(may_replace_input=True)
    output = losing_nothing(
        output, sheet.names, is_input=output.is_taken and job.files.includes(output.target)
    )
    _export(output, sheet, collection_pieces(parts), job.machine.admit)
    log.info("merged %d files into %d vectors", len(parts), len(sheet.names))


def _export(output: Output, sheet: Sheet, pieces: Pieces, admit: Admit) -> None:
    if sheet.datasets.get("skipped_names"):
        check_records_skipped(output.format)
    check_fits(output, sheet, admit)
    export(output, sheet, pieces)


# By the kind of the shards. The last two add their shards up, and the others set them end to end.
MERGERS: dict[str, Callable[[list[Source], Output, Admit], None]] = {
    "vectors": _merge_matrix,
    "kernel": _merge_matrix,
    "neighbours": neighbours.merge,
    "descriptors": descriptors.merge,
    "assignments": assignments.merge,
    "moments": moments.merge,
    "tallies": tallies.merge,
}


def _is_shard(source: Source) -> bool:
    return read_from(source, lambda container: "shard_index" in container.attributes)


def _kind(parts: list[Source]) -> str:
    kind = open_container(parts[0]).attributes["fvcli_kind"]
    if kind not in MERGERS:
        raise FvError(f"{parts[0].name}: this fvcli cannot merge shards of {kind}", "Upgrade fvcli.")
    return kind
