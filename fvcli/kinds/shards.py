"""Shard files: their marks, and checking a set of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from fvcli.containers.arrays import Container
from fvcli.containers.formats import open_container
from fvcli.containers.source import Source, reading
from fvcli.errors import FvError
from fvcli.output.records import to_json

Result = TypeVar("Result")
# What all the shards of one job have in common, and the word for each in a message.
IDENTITY = {
    "fvcli_kind": "command",
    "shard_count": "number of shards",
    "model_fingerprint": "model",
    "options": "choice of options",
    "shard_options": "choice of options",
    "shard_inputs": "input list",
}


class Shard(NamedTuple):
    number: int
    of: int

    def attributes(self, inputs: str, **options: Any) -> dict[str, Any]:
        """`options` are those that shape the result and are not recorded in it otherwise."""
        marks = {"shard_index": self.number, "shard_count": self.of}
        return {**marks, "shard_inputs": inputs, "shard_options": to_json(options)}


def unmarked(attrs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attrs.items() if not name.startswith("shard_")}


def complete_set(sources: list[Source]) -> list[Source]:
    """`sources` in the order of their indices, if they are all the shards of one job."""
    marks = []
    for source in sources:
        with reading(source.name):
            attrs = open_container(source).attributes
            if "shard_index" not in attrs:
                raise FvError("it is not a shard", "merge takes the files that --shard wrote.")
            marks.append((attrs["shard_index"], tuple(attrs[name] for name in IDENTITY)))
    job = Counter(identity for _, identity in marks).most_common(1)[0][0]
    example = next(source for source, mark in zip(sources, marks, strict=True) if mark[1] == job)
    count, problems = job[list(IDENTITY).index("shard_count")], []
    found: dict[int, Source] = {}
    for source, (index, identity) in zip(sources, marks, strict=True):
        if identity != job:
            what = next(word for word, a, b in zip(IDENTITY.values(), identity, job, strict=True) if a != b)
            problems.append(
                f"{source.name} is a foreign shard {index}: it has another {what} than {example.name}"
            )
        elif index in found:
            problems.append(f"shard {index} is repeated: {found[index].name} and {source.name}")
        else:
            found[index] = source
    missing = _ranges(sorted(found), count)
    if missing:
        problems.append(f"of {count} shards, these are missing: {missing}")
    if problems:
        shown = "\n".join(problems[:5] + problems[5:][-1:])
        raise FvError(
            shown, f"Run these indices again: {missing}" if missing else "Leave the extra files out."
        )
    return [found[index] for index in range(count)]


def _ranges(present: list[int], count: int) -> str:
    """The other indices under `count`, as sbatch --array takes them."""
    gaps = [(low + 1, high - 1) for low, high in pairwise([-1, *present, count]) if high - low > 1]
    return ",".join(
        f"{low}-{high}" if high - low > 1 else ",".join(map(str, range(low, high + 1))) for low, high in gaps
    )


def read_from(source: Source, reader: Callable[[Container], Result]) -> Result:
    with reading(source.name):
        return reader(open_container(source))
