"""merge: the result that one run would have given, from its shards."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from fvcli.containers.files import Files
from fvcli.containers.formats import open_container
from fvcli.containers.source import Source
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.inputs.arguments import expand
from fvcli.kinds import KINDS
from fvcli.kinds.shards import complete_set
from fvcli.output.existing import Shape

log = logging.getLogger("fvcli")


def open_shards(files: Files, arguments: Sequence[str]) -> list[Source]:
    return complete_set([files.find(entry.path) for entry in expand(files, arguments)])


def result_kind(shards: list[Source]) -> str:
    kind = _kind(shards)
    return KINDS[kind].shard_of or kind


def merge(job: Job, shards: list[Source]) -> None:
    """`shards` is a complete set, in order."""
    owner = KINDS[_kind(shards)].owner
    assert owner
    owner.merge(shards, job.start(shape=_shape(shards)), job.machine.admit)
    log.info("merged %d shards", len(shards))


def _kind(shards: list[Source]) -> str:
    kind = open_container(shards[0]).attributes["fvcli_kind"]
    if kind not in KINDS or not hasattr(KINDS[kind].owner, "merge"):
        raise FvError(f"{shards[0].name}: this fvcli cannot merge shards of {kind}", "Upgrade fvcli.")
    return kind


def _shape(shards: list[Source]) -> Shape | None:
    """Of the result, if it is a matrix. That is the dataset named after its kind."""
    found = (open_container(source).array(_kind(shards)) for source in shards)
    shapes = [matrix.shape for matrix in found if matrix and len(matrix.shape) == 2]
    return (sum(rows for rows, _ in shapes), shapes[0][1]) if shapes else None
