"""Shard files: their marks, and checking a set of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from fvcli.errors import FvError
from fvcli.io.arrays import Container
from fvcli.io.containers import open_container
from fvcli.io.source import DAMAGED, Source, reading
from fvcli.io.write.records import to_json

Result = TypeVar("Result")
MOST_PROBLEMS = 5  # in one message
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
    """Part `number`, from 0, of a job that is cut into `of` parts."""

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
    marks = [read_from(source, _mark) for source in sources]
    # The job is the one that most of the files belong to.
    job = Counter(mark.identity for mark in marks).most_common(1)[0][0]
    example = next(mark for mark in marks if mark.identity == job)
    found: dict[int, Source] = {}
    problems = []
    for source, shard, identity in marks:
        if identity != job:
            differences = zip(IDENTITY.values(), identity, job, strict=True)
            what = next(word for word, theirs, ours in differences if theirs != ours)
            reason = f"it has another {what} than {example.source.name}"
            problems.append(f"{source.name} is a foreign shard {shard.number}: {reason}")
        elif shard.number in found:
            problems.append(f"shard {shard.number} is repeated: {found[shard.number].name} and {source.name}")
        else:
            found[shard.number] = source
    count = example.shard.of
    shown = problems[:MOST_PROBLEMS]
    if missing := _missing(sorted(found), count):
        shown.append(f"of {count} shards, these are missing: {missing}")
    if shown:
        remedy = f"Run these indices again: {missing}" if missing else "Leave the extra files out."
        raise FvError("\n".join(shown), remedy)
    return [found[number] for number in range(count)]


class _Mark(NamedTuple):
    source: Source
    shard: Shard
    identity: tuple[Any, ...]  # the values of IDENTITY


def _mark(container: Container) -> _Mark:
    attrs = container.attributes
    if "shard_index" not in attrs:
        raise FvError("it is not a shard", "merge takes the files that --shard wrote.")
    if not all(name in attrs for name in IDENTITY):
        raise FvError("it lacks some of a shard's attributes", DAMAGED)
    shard = Shard(attrs["shard_index"], attrs["shard_count"])
    return _Mark(container.source, shard, tuple(attrs[name] for name in IDENTITY))


def _missing(present: list[int], count: int) -> str:
    """The other indices under `count`, as sbatch --array takes them: 1-3,5,6."""
    words = []
    for before, after in pairwise([-1, *present, count]):
        gap = range(before + 1, after)
        words += [f"{gap[0]}-{gap[-1]}"] if len(gap) > 2 else list(map(str, gap))
    return ",".join(words)


def read_from(source: Source, reader: Callable[[Container], Result]) -> Result:
    with reading(source.name):
        return reader(open_container(source))
