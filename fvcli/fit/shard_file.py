"""A shard of one EM step: the moments of its blocks, beside the model that gave them."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from fvcli.fit.floor import Survey
from fvcli.fit.report import after_one_step, announce
from fvcli.io.arrays import Container
from fvcli.io.containers import read
from fvcli.io.shards import read_from
from fvcli.io.source import Source
from fvcli.io.write.matrices import Admit
from fvcli.io.write.publish import Output
from fvcli.io.write.records import Datasets, write_record
from fvcli.mixture.file import model_record, read_model, save_model
from fvcli.mixture.model import Model
from fvcli.mixture.moments import Moments

Sums = tuple[Moments, Survey]
MODEL_COPIES = 8  # the model, the running sum, one shard's moments, the next model, and their temporaries


def write_step(output: Output, job: dict[str, Any], init: Model, sums: Sums | None) -> None:
    """`init` has the fit's options, so merge needs nothing else. A shard with no block has no sums."""
    attrs, datasets = model_record(init)
    if sums:
        moments, survey = sums
        datasets |= _flatten("moments", moments) | _flatten("survey", survey)
    write_record(output, {**attrs, "fvcli_kind": "moments", **job}, datasets)


def read_step(container: Container, model: Model) -> Sums | None:
    if not container.array("moments/mass"):
        return None
    moments = Moments(**_unflatten(container, "moments", Moments), model=model.mixture.fingerprint)
    return moments, Survey(**_unflatten(container, "survey", Survey))


def merge(shards: list[Source], output: Output, admit: Admit) -> None:
    init = read_from(shards[0], read_model)
    admit(MODEL_COPIES * sum(array.nbytes for array in init.mixture.arrays().values()))
    parts = filter(None, (read_from(source, lambda found: read_step(found, init)) for source in shards))
    moments, survey = next(parts)
    for more_moments, more_survey in parts:
        moments += more_moments
        survey += more_survey
    survey.check()
    model = after_one_step(init, moments, survey)
    save_model(output, model)
    announce(model)


def _flatten(prefix: str, record: Moments | Survey) -> Datasets:
    names = [field.name for field in fields(record) if field.name != "model"]
    return {f"{prefix}/{name}": getattr(record, name) for name in names}


def _unflatten(container: Container, prefix: str, record: type[Moments | Survey]) -> dict[str, Any]:
    stored = {field.name: container.array(f"{prefix}/{field.name}") for field in fields(record)}
    return {name: read(array)[()] for name, array in stored.items() if array}
