"""A kernel's file."""

from __future__ import annotations

from fvcli.containers.source import Source
from fvcli.kinds.joining import join_matrices
from fvcli.output.publish import Output


def merge(shards: list[Source], output: Output, memory: int) -> None:
    join_matrices(shards, "kernel", output, memory)
