"""Shard files: their marks, checking a set of them, and the moments in those of fit-gmm and mle."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, fields
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fvcli.core.classes import Tally
from fvcli.core.floor import Survey
from fvcli.core.model import Model
from fvcli.core.moments import Moments
from fvcli.core.options import FitOptions, MleOptions
from fvcli.errors import FvError
from fvcli.io.arrays import Container
from fvcli.io.containers import open_container, read
from fvcli.io.models import model_record
from fvcli.io.publish import Output
from fvcli.io.records import Datasets, attributes, to_json, write_record
from fvcli.io.results import numbers
from fvcli.io.source import Source, reading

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


def _flatten(prefix: str, record: Moments | Survey) -> Datasets:
    return {f"{prefix}/{name}": value for name, value in asdict(record).items() if name != "model"}


def _unflatten(container: Container, prefix: str, record: type[Moments | Survey]) -> dict[str, Any]:
    stored = {field.name: container.array(f"{prefix}/{field.name}") for field in fields(record)}
    return {name: read(array)[()] for name, array in stored.items() if array}


def write_step(
    output: Output, job: dict[str, Any], init: Model, options: FitOptions, sums: tuple[Moments, Survey] | None
) -> None:
    """One EM step's sums, beside the model that they belong to, so that merge needs nothing else."""
    attrs, datasets = model_record(
        Model(init.mixture, init.preprocess, init.constant, options=asdict(options))
    )
    if sums:
        datasets |= _flatten("moments", sums[0]) | _flatten("survey", sums[1])
    write_record(output, {**attrs, "fvcli_kind": "moments", **job}, datasets)


def read_step(container: Container, model: Model) -> tuple[Moments, Survey] | None:
    if not container.array("moments/mass"):
        return None
    moments = Moments(**_unflatten(container, "moments", Moments), model=model.mixture.fingerprint)
    return moments, Survey(**_unflatten(container, "survey", Survey))


def write_tallies(
    output: Output, job: dict[str, Any], options: MleOptions, tallies: dict[str, Tally]
) -> None:
    datasets: Datasets = {
        "labels": list(tallies),
        "log_factorials": np.array([t.log_factorials for t in tallies.values()]),
    }
    for name in ("mass", "mean", "scatter"):
        datasets[name] = np.array([getattr(tally.moments, name) for tally in tallies.values()])
    write_record(output, attributes("tallies", "", asdict(options), **job), datasets)


def read_tallies(container: Container) -> dict[str, Tally]:
    columns = (numbers(container, name) for name in ("mass", "mean", "scatter", "log_factorials"))
    return {
        label: Tally(Moments(mass, mean, scatter), float(log_factorials))
        for label, mass, mean, scatter, log_factorials in zip(
            container.texts("labels") or [], *columns, strict=True
        )
    }
