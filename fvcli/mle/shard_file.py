"""A shard of mle: each class's tally over its blocks."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from fvcli.io.arrays import Container
from fvcli.io.containers import numbers, recorded
from fvcli.io.shards import read_from
from fvcli.io.source import Source
from fvcli.io.stages import Stages
from fvcli.io.write.matrices import Admit
from fvcli.io.write.publish import Output
from fvcli.io.write.records import Datasets, attributes, write_record
from fvcli.mixture.file import read_marks
from fvcli.mixture.moments import Moments
from fvcli.mle.file import Provenance, estimate_bytes, require_savable, write_estimate
from fvcli.mle.options import MleOptions
from fvcli.mle.tallies import Scatter, Tallies, Tally

MOMENTS = ("mass", "mean", "scatter")
SEEN = ("training_marks", "training_groups")


def write_tallies(
    output: Output, job: dict[str, Any], options: MleOptions, provenance: Provenance, tallies: Tallies
) -> None:
    classes = tallies.classes.values()
    datasets: Datasets = {
        "labels": list(tallies.classes),
        "log_factorials": np.array([tally.log_factorials for tally in classes]),
    }
    for name in MOMENTS:
        datasets[name] = np.array([getattr(tally.moments, name) for tally in classes])
    if tallies.pooled is not None:
        datasets["pooled_scatter"] = tallies.pooled
    if provenance.columns:
        datasets["columns"] = list(provenance.columns)
    for key in SEEN:
        if marks := getattr(provenance, key):
            datasets[key] = np.array(sorted(marks), np.int64)
    write_record(
        output, attributes("tallies", "", asdict(options), **job, **provenance.stages.attributes), datasets
    )


def read_tallies(container: Container) -> Tallies:
    labels = container.texts("labels") or []
    arrays = [numbers(container, name) for name in (*MOMENTS, "log_factorials")]
    classes = {
        label: Tally(Moments(mass, mean, scatter), float(log_factorials))
        for label, mass, mean, scatter, log_factorials in zip(labels, *arrays, strict=True)
    }
    return Tallies(
        classes, numbers(container, "pooled_scatter") if container.array("pooled_scatter") else None
    )


def merge(shards: list[Source], output: Output, admit: Admit) -> None:
    options = read_from(shards[0], lambda container: MleOptions(**recorded(container, "options")))
    require_savable(options, output)
    labels = {label for source in shards for label in read_from(source, _labels)}
    for scatter, dims in {shape for source in shards for shape in read_from(source, _shape)}:
        one_shard = 16 * scatter.values(len(labels), dims)  # as it is read, and as it is added
        admit(estimate_bytes(scatter, len(labels), dims, output) + one_shard)
    tallies = Tallies.total(read_from(source, read_tallies) for source in shards)
    parts = [read_from(source, _provenance) for source in shards]
    provenance = replace(
        parts[0],
        training_marks=frozenset().union(*(part.training_marks for part in parts)),
        training_groups=frozenset().union(*(part.training_groups for part in parts)),
    )
    write_estimate(tallies, options, provenance, output)


def _labels(container: Container) -> list[str]:
    return container.texts("labels") or []


def _shape(container: Container) -> list[tuple[Scatter, int]]:
    """How much scatter it keeps, and of how many columns. A shard that had no block says nothing."""
    stored = container.array("scatter")  # (classes, 1, D) or (classes, 1, D, D)
    if not stored or len(stored.shape) < 3:
        return []
    if container.array("pooled_scatter"):
        return [(Scatter.POOLED, stored.shape[2])]
    return [(Scatter.MATRICES if len(stored.shape) == 4 else Scatter.DIAGONALS, stored.shape[2])]


def _provenance(container: Container) -> Provenance:
    marks, groups = (read_marks(container, key) for key in SEEN)
    columns = tuple(container.texts("columns") or ())
    return Provenance(columns, Stages.of(container), training_marks=marks, training_groups=groups)
