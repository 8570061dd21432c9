"""fit-gmm: fit a mixture, or take one shard's part in one step."""

from __future__ import annotations

from collections.abc import Sequence

from fvcli.core.fit_options import FitOptions
from fvcli.core.iteration import announce
from fvcli.engine.job import Job
from fvcli.inputs.opening import InputOptions
from fvcli.kinds.model import load_model, save_model
from fvcli.passes.fit import Fit


def fit_gmm(
    job: Job, inputs: Sequence[str], options: FitOptions, reading: InputOptions, init: str | None = None
) -> None:
    initial = load_model(job.files, init) if init else None
    catalog = job.catalog(inputs, reading, row_labels=True)
    output = job.start(None if job.shard else catalog, options, reading, initial and initial.fingerprint)
    fit = Fit.of(catalog, options, initial, job.machine)
    if job.shard:
        fit.write_step(job.shard, output)
        return
    model = fit.run(job.checkpoint)
    save_model(output, model)
    announce(model)
