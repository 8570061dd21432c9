"""fit-gmm: fit a mixture, choose among several sizes, or take one shard's part in one step."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from fvcli.engine.job import Job
from fvcli.errors import UsageError
from fvcli.fit.options import FitOptions
from fvcli.fit.report import announce
from fvcli.fit.run import Fit
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.opening import InputOptions
from fvcli.io.write.readable import aligned
from fvcli.mixture.file import load_model, save_model
from fvcli.mixture.model import Model

log = logging.getLogger("fvcli")
CRITERIA = ("parameters", "log_likelihood", "aic", "bic", "converged")


def fit_gmm(
    job: Job,
    inputs: Sequence[str],
    options: FitOptions,
    reading: InputOptions,
    init: str | None = None,
    sizes: range | None = None,
) -> None:
    """With `sizes`, it fits each number of components, and keeps the model with the lowest BIC."""
    if sizes and (init or job.shard):
        raise UsageError("a range for -k does not go with --init or --shard", "Give one number.")
    initial = load_model(job.files, init) if init else None
    catalog = job.catalog(inputs, reading, row_labels=True)
    # Only a whole fit of one size has a state to save, so the job refuses --resume for the others.
    resumable = None if job.shard or sizes else catalog
    output = job.start(resumable, options, reading, initial and initial.fingerprint)
    if job.shard:
        Fit.of(catalog, options, initial, job.machine).write_step(job.shard, output)
        return
    if sizes:
        model = _best_by_bic(job, catalog, options, sizes)
    else:
        model = Fit.of(catalog, options, initial, job.machine).run(job.checkpoint)
    save_model(output, model)
    announce(model)


def _best_by_bic(job: Job, catalog: Catalog, options: FitOptions, sizes: range) -> Model:
    # The largest comes first: if any size is refused, it is that one.
    largest = Fit.of(catalog, replace(options, components=sizes[-1]), None, job.machine)
    best = largest.run()
    table = [_criteria(best)]
    for size in reversed(sizes[:-1]):
        fit = Fit.on(
            catalog, largest.spans, largest.input_dims, replace(options, components=size), job.machine
        )
        model = fit.run(like=best)
        table.insert(0, _criteria(model))
        if model.report["bic"] <= best.report["bic"]:
            best = model
    _show(table, best.mixture.components)
    if best.mixture.components == sizes[-1]:
        log.warning("the lowest BIC is at the top of the range, so a larger -k may be better still")
    by_size = {str(row["components"]): row["bic"] for row in table}
    return replace(best, report=best.report | {"bic_by_components": by_size})


def _criteria(model: Model) -> dict[str, float]:
    return {"components": model.mixture.components, **{name: model.report[name] for name in CRITERIA}}


def _show(table: list[dict[str, float]], chosen: int) -> None:
    lines = [["K", "parameters", "log-likelihood", "AIC", "BIC", ""]]
    for row in table:
        remarks = ["best"] * (row["components"] == chosen) + ["not converged"] * (not row["converged"])
        figures = [f"{row[name]:.1f}" for name in ("log_likelihood", "aic", "bic")]
        lines.append([str(row["components"]), str(row["parameters"]), *figures, ", ".join(remarks)])
    for line in aligned(lines):
        log.info("%s", line)
