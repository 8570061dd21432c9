"""A shard of mle: each class's tally over its blocks."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np

from fvcli.containers.arrays import Container
from fvcli.containers.formats import open_container
from fvcli.containers.recorded import numbers, recorded
from fvcli.containers.source import Source
from fvcli.core.fit_options import MleOptions
from fvcli.core.moments import Moments
from fvcli.core.tallies import Tally, combine
from fvcli.kinds.estimate import write_estimate
from fvcli.kinds.shards import read_from
from fvcli.output.publish import Output
from fvcli.output.records import Datasets, attributes, write_record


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


def merge(shards: list[Source], output: Output, memory: int) -> None:
    options = MleOptions(**recorded(open_container(shards[0]), "options"))
    write_estimate(combine(read_from(source, read_tallies) for source in shards), options, output)
