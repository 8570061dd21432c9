"""merge: the result that one run would have given, from its shards."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from fvcli.containers.files import Files
from fvcli.containers.formats import open_container
from fvcli.containers.source import Source
from fvcli.engine.job import Job
from fvcli.inputs.arguments import expand
from fvcli.kinds import KINDS
from fvcli.kinds.shards import complete_set

log = logging.getLogger("fvcli")


def open_shards(files: Files, arguments: Sequence[str]) -> list[Source]:
    return complete_set([files.find(entry.path) for entry in expand(files, arguments)])


def result_kind(shards: list[Source]) -> str:
    kind = open_container(shards[0]).attributes["fvcli_kind"]
    return KINDS[kind].shard_of or kind


def merge(job: Job, shards: list[Source]) -> None:
    """`shards` is a complete set, in order."""
    owner = KINDS[open_container(shards[0]).attributes["fvcli_kind"]].owner
    assert owner
    owner.merge(shards, job.start(), job.machine.memory)
    log.info("merged %d shards", len(shards))
