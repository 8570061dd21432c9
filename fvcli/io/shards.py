"""Shard files: their marks, and checking a set of them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from xxhash import xxh3_64

from fvcli.digest import digest
from fvcli.errors import FvError, listing
from fvcli.io.arrays import Container
from fvcli.io.containers import open_container
from fvcli.io.source import DAMAGED, Source, reading
from fvcli.io.stages import Stages, differences
from fvcli.io.write.proof import Receipt
from fvcli.io.write.records import to_json

Found = TypeVar("Found")
MAX_PROBLEMS = 5  # in one message
# Every shard reads this much of all the job's input files, so as to know them from other versions.
SURVEY_BYTES = 1 << 26
MIN_WINDOW_BYTES = 1 << 12
MAX_WINDOWS = 64  # in one file
INPUTS = "input list"
# What all the shards of one job have in common, and the word for each in a message.
IDENTITY = {
    "fvcli_kind": "command",
    "shard_count": "number of shards",
    "model_fingerprint": "model",
    "options": "choice of options",
    "shard_options": "choice of options",
    "shard_inputs": INPUTS,
}


class Shard(NamedTuple):
    """Part `number`, from 0, of a job that is cut into `of` parts."""

    number: int
    of: int
    contents: str = ""  # of the input files, once the job has started

    def attributes(self, inputs: str, **options: Any) -> dict[str, Any]:
        """`options` are those that shape the result and are not recorded in it otherwise."""
        marks = {"shard_index": self.number, "shard_count": self.of, "shard_contents": self.contents}
        return {**marks, "shard_inputs": inputs, "shard_options": to_json(options)}


def survey_inputs(paths: Sequence[str]) -> tuple[str, str]:
    """Two fingerprints of some files: of their contents, and `PLACE:TIMES` of those too large to read whole.

    An edit can fall between the windows that are read of a large file, but it changes the file's time. So
    does a copy, and nodes may stage their inputs, so times count only between shards that read in one place.
    """
    allowance = max(SURVEY_BYTES // max(len(paths), 1), MIN_WINDOW_BYTES)
    windows = min(allowance // MIN_WINDOW_BYTES, MAX_WINDOWS)
    contents = xxh3_64()
    times = {}
    for path in paths:
        # A file that cannot be read is reported by the shard that needs it.
        if not os.path.isfile(path) or not os.access(path, os.R_OK):
            continue
        with reading(path), open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            size = status.st_size
            contents.update(b"%d:" % size)
            length = min(-(-size // windows), allowance // windows)
            for window in range(1, windows + 1):
                contents.update(os.pread(file.fileno(), length, max(size * window // windows - length, 0)))
        if size > length * windows and not path.startswith("/dev/fd/"):
            times[os.path.abspath(path)] = status.st_mtime_ns
    folders = []
    for folder in sorted(set(map(os.path.dirname, times))):
        with suppress(OSError):  # these tell one node's /scratch from another's
            folders.append((os.statvfs(folder).f_fsid, os.stat(folder).st_ino))
    return contents.hexdigest(), f"{digest(list(times), folders)}:{digest(list(times.values()))}"


def unmarked(attrs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attrs.items() if not name.startswith("shard_")}


def complete_set(sources: list[Source]) -> list[Source]:
    """`sources` in the order of their indices, if they are all the shards of one job."""
    marks = [read_from(source, _mark) for source in sources]
    example = _example(marks)
    found: dict[int, Source] = {}
    stale = []
    problems = []
    for mark in marks:
        name, number = mark.source.name, mark.shard.number
        what = mark.difference(example)
        if what == INPUTS and mark.source.modified <= example.source.modified:
            stale.append(mark)
        elif what:
            problems.append(
                f"{name} is a foreign shard {number}: it has another {what} than {example.source.name}"
            )
        elif number in found:
            problems.append(f"shard {number} is repeated: {found[number].name} and {name}")
        else:
            found[number] = mark.source
    count = example.shard.of
    shown = problems[:MAX_PROBLEMS]
    if stale:
        names = listing(mark.source.name for mark in sorted(stale, key=lambda mark: mark.shard))
        shown.append(f"the inputs changed before {example.source.name} was made, so these are stale: {names}")
    if absent := _missing(sorted({*found, *(mark.shard.number for mark in stale)}), count):
        shown.append(f"of {count} shards, these are missing: {absent}")
    if shown:
        raise FvError("\n".join(shown), _remedy(marks, example, _missing(sorted(found), count)))
    return [found[number] for number in range(count)]


class _Mark(NamedTuple):
    source: Source
    shard: Shard
    identity: tuple[Any, ...]  # the values of IDENTITY
    # From its receipt, or empty if that is lost: what its command named as the inputs, and their versions.
    named: str
    place: str
    times: str
    making: dict[str, Any]  # of its rows

    def difference(self, other: _Mark) -> str:
        """The word for the first thing that makes it a shard of another job."""
        if text := differences(self.making, other.making):
            return f"pipeline ({text})"
        for word, ours, theirs in zip(IDENTITY.values(), self.identity, other.identity, strict=True):
            if ours != theirs:
                return word
        rewritten = self.place == other.place and self.times != other.times
        return INPUTS if rewritten or _known_to_differ(self.shard.contents, other.shard.contents) else ""


def _mark(container: Container) -> _Mark:
    attrs = container.attributes
    if "shard_index" not in attrs:
        raise FvError("it is not a shard", "merge takes the files that --shard wrote.")
    if not all(name in attrs for name in IDENTITY):
        raise FvError("it lacks some of a shard's attributes", DAMAGED)
    shard = Shard(attrs["shard_index"], attrs["shard_count"], attrs.get("shard_contents", ""))
    receipt = Receipt.of(container.source.path)
    named, versions = (receipt.inputs, receipt.versions) if receipt else ("", "")
    place, _, times = versions.partition(":")
    return _Mark(
        container.source,
        shard,
        tuple(attrs[name] for name in IDENTITY),
        named,
        place,
        times,
        Stages.of(container).making,
    )


def _example(marks: list[_Mark]) -> _Mark:
    """A shard of the job that is meant: the one that most belong to, unless its inputs have since changed."""
    usual = Counter(mark.identity for mark in marks).most_common(1)[0][0]
    example = _newest([mark for mark in marks if mark.identity == usual])
    newest = _newest(marks)
    changed = newest.difference(example) == INPUTS and not _known_to_differ(newest.named, example.named)
    return newest if changed else example


def _remedy(marks: list[_Mark], example: _Mark, missing: str) -> str:
    if not missing:
        return "Leave the extra files out."
    remedy = f"Run these indices again: {missing}"
    newest = _newest(marks)
    current = sorted({mark.shard.number for mark in marks if not mark.difference(newest)})
    if newest.difference(example) and (others := _missing(current, newest.shard.of)):
        remedy += f"\nBut if the newest, {newest.source.name}, is the right one, run these: {others}"
    return remedy


def _newest(marks: list[_Mark]) -> _Mark:
    return max(marks, key=lambda mark: mark.source.modified)


def _known_to_differ(first: str, second: str) -> bool:
    return bool(first and second) and first != second


def _missing(present: list[int], count: int) -> str:
    """The other indices under `count`, as sbatch --array takes them: 1-3,5,6."""
    words = []
    for before, after in pairwise([-1, *(number for number in present if number < count), count]):
        gap = range(before + 1, after)
        words += [f"{gap[0]}-{gap[-1]}"] if len(gap) > 2 else list(map(str, gap))
    return ",".join(words)


def read_from(source: Source, reader: Callable[[Container], Found]) -> Found:
    with reading(source.name):
        return reader(open_container(source))
