"""Choosing the number of components by BIC."""

from __future__ import annotations

import logging
from dataclasses import replace

from fvcli.engine.executor import Machine
from fvcli.fit.options import FitOptions
from fvcli.fit.run import Fit
from fvcli.io.read.catalog import Catalog
from fvcli.io.write.readable import aligned
from fvcli.mixture.model import Model

log = logging.getLogger("fvcli")
CRITERIA = ("parameters", "log_likelihood", "aic", "bic", "converged")


def best_by_bic(catalog: Catalog, options: FitOptions, sizes: range, machine: Machine) -> Model:
    """Fit each number of components, show the table, and keep the model with the lowest BIC."""
    # The largest comes first: if any size is refused, it is that one.
    largest = Fit.of(catalog, replace(options, components=sizes[-1]), None, machine)
    best = largest.run()
    table = [_criteria(best)]
    for size in reversed(sizes[:-1]):
        smaller = replace(options, components=size)
        model = Fit.on(catalog, largest.spans, largest.input_dims, smaller, machine).run(like=best)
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
