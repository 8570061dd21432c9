"""A model's parameters, and mle's report, as tables for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from fvcli.io.write.readable import aligned, harmless
from fvcli.mixture.covariance import variances_of
from fvcli.mixture.gaussian import Diagonal
from fvcli.mixture.model import Model, mixture_columns

Figures = dict[str, np.ndarray]  # a title, and a number for each of the data's columns
MAX_LINES = 120  # about; what is left out is counted
MAX_COLUMNS = 16
MAX_MATRIX_COLUMNS = 6  # beyond this, a covariance matrix is too wide, and only its diagonal is shown


def model_table(model: Model) -> list[str]:
    """The lines that show each component's weight, mean and spread."""
    mixture = model.mixture
    names = mixture_columns(model)

    def parts() -> Iterator[list[str]]:
        for k in range(mixture.components):
            which = f"class {model.classes[k]}" if model.classes else f"component {k}"
            title = f"{which}: weight {mixture.weights[k]:.4g}"
            if mixture.discrete:
                yield _part(title, names, {"rate": mixture.means[k]})
                continue
            covariance = mixture.variances[k] if isinstance(mixture, Diagonal) else mixture.covariance(k)
            figures = {"mean": mixture.means[k], "deviation": np.sqrt(variances_of(covariance))}
            yield _part(title, names, figures, covariance)

    kind = "classes" if model.classes else "components"
    return _joined(parts(), mixture.components, len(names), kind, "The file holds them all.")


def estimate_table(report: dict[str, Any], names: list[str], classes: int) -> list[str]:
    """The lines that show mle's `report`, whose entries for that many `classes` may be an iterator."""
    parts = (_class_part(entry, report, names) for entry in report["classes"])
    lines = _joined(parts, classes, len(names), "classes", "The JSON holds them all: add --format json.")
    summary = f"{report['n']:.10g} rows, {report['parameters']} parameters"
    if report["log_likelihood"] is not None:
        summary += ", log-likelihood {log_likelihood:.3f}, AIC {aic:.1f}, BIC {bic:.1f}".format_map(report)
    return [*lines, "", summary]


def _class_part(entry: dict[str, Any], report: dict[str, Any], names: list[str]) -> list[str]:
    title = f"class {entry['label']}: {entry['n']:.10g} rows, prior {entry['prior']:.4g}"
    centre = "rate" if "rate" in entry else "mean"
    figures = {centre: entry[centre], "std. error": entry["standard_errors"][centre]}
    if "map" in entry:
        low, high = entry["credible_intervals"][centre].T
        figures |= {
            f"MAP {centre}": entry["map"][centre],
            f"{100 * report['credible']:g}% from": low,
            "to": high,
        }
    covariance = entry.get("covariance", entry.get("variances", report.get("covariance")))
    if covariance is not None:
        figures["deviation"] = np.sqrt(variances_of(covariance))
    return _part(title, names, figures, covariance)


def _part(title: str, names: list[str], figures: Figures, covariance: np.ndarray | None = None) -> list[str]:
    """One component: a line for each of the data's columns, and then its covariances if it has any."""
    shown = names[:MAX_COLUMNS]
    # A mean far from zero needs more digits than its deviation does, to show the same detail.
    scales = figures.get("deviation", np.zeros(len(names)))
    rows = [
        [name, *(_number(values[i], scales[i]) for values in figures.values())]
        for i, name in enumerate(shown)
    ]
    lines = aligned([["column", *figures], *rows])
    is_matrix = covariance is not None and covariance.ndim == 2 and len(names) <= MAX_MATRIX_COLUMNS
    if covariance is not None and is_matrix and np.triu(covariance, 1).any():
        rows = [[name, *map(_number, row)] for name, row in zip(names, covariance, strict=True)]
        lines += ["", *aligned([["covariance", *names], *rows])]
    return [harmless(title), *(f"  {line}".rstrip() for line in lines)]


def _number(value: float, scale: float = 0) -> str:
    """Five digits, and more where those would not reach a hundredth of `scale`."""
    digits = 5
    if abs(value) > scale > 0:
        digits = int(np.clip(np.log10(abs(value)) - np.log10(scale) + 4, digits, 15))
    return f"{value:.{digits}g}"


def _joined(parts: Iterable[list[str]], count: int, dims: int, kind: str, remedy: str) -> list[str]:
    lines: list[str] = []
    shown = min(count, MAX_LINES // (min(dims, MAX_COLUMNS) + 3))
    for part in islice(parts, shown):
        lines += [*part, ""]
    left_out = [f"{count - shown} more {kind}"] * (count > shown)
    left_out += [f"{dims - MAX_COLUMNS} more columns"] * (dims > MAX_COLUMNS)
    return [*lines, f"Not shown: {' and '.join(left_out)}. {remedy}"] if left_out else lines[:-1]
