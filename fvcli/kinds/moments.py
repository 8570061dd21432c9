"""A shard of one EM step: the moments of its blocks, beside the model that gave them."""

from __future__ import annotations

from dataclasses import asdict, fields
from typing import Any

from fvcli.containers.arrays import Container
from fvcli.containers.formats import read
from fvcli.containers.source import Source
from fvcli.core.fit_options import FitOptions
from fvcli.core.floor import Survey
from fvcli.core.iteration import advance, announce, conclude
from fvcli.core.model import Model
from fvcli.core.moments import Moments
from fvcli.kinds.model import model_record, read_model, save_model
from fvcli.kinds.shards import read_from
from fvcli.output.publish import Output
from fvcli.output.records import Datasets, write_record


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


def merge(shards: list[Source], output: Output, memory: int) -> None:
    init = read_from(shards[0], read_model)
    moments, survey = None, None
    for sums in filter(
        None, (read_from(source, lambda container: read_step(container, init)) for source in shards)
    ):
        moments, survey = (moments + sums[0], survey + sums[1]) if moments and survey else sums
    assert moments and survey
    survey.check()
    model = conclude(advance(init, moments, survey, FitOptions(**init.options), init), moments, survey, False)
    save_model(output, model)
    announce(model)
