"""What mle writes: a JSON report, a table for a terminal, or a model with a component for each class."""

from __future__ import annotations

import logging
from dataclasses import asdict, dataclass, field
from typing import Any

from fvcli.errors import FvError, UsageError, listing
from fvcli.io.read.labels import sort_labels
from fvcli.io.stages import Stages
from fvcli.io.write.publish import Output
from fvcli.io.write.records import write_json
from fvcli.mixture.file import describe, save_model
from fvcli.mixture.model import Model, value_names
from fvcli.mixture.tables import estimate_table
from fvcli.mle.estimates import FAMILIES, Estimates
from fvcli.mle.options import MleOptions
from fvcli.mle.tallies import Scatter, Tallies

__all__ = ["Provenance", "describe", "estimate_bytes", "require_savable", "write_estimate"]
log = logging.getLogger("fvcli")
WORKING_MATRICES = 6  # of D x D, while one covariance is tested, inverted and given its errors


@dataclass(frozen=True)
class Provenance:
    """What is known of the rows besides their values."""

    columns: tuple[str, ...] = ()
    stages: Stages = field(default_factory=Stages)
    notes: dict[str, Any] = field(default_factory=dict)  # for the report
    # Hashes by which predict knows what training saw.
    training_marks: frozenset[int] = frozenset()
    training_groups: frozenset[int] = frozenset()


def require_savable(options: MleOptions, output: Output) -> None:
    if options.bayes and (options.shrinkage or options.ddof) and output.format != "json":
        raise UsageError(
            "with --bayes the model holds the MAP estimates, which --shrinkage and --ddof do not change",
            "Leave those out. --prior-covariance and --prior-dof shrink a MAP covariance.",
        )


def estimate_bytes(scatter: Scatter, classes: int, dims: int, output: Output) -> int:
    """What the tallies and `write_estimate` hold together."""
    # A model has the tallies' size, and is copied as it is fingerprinted and written.
    copies = 1 if output.format == "json" else 4
    working = 0 if scatter is Scatter.DIAGONALS else WORKING_MATRICES * dims * dims
    return 8 * (copies * scatter.values(classes, dims) + working) + 2048 * classes


def write_estimate(
    tallies: Tallies, options: MleOptions, provenance: Provenance, output: Output, readable: bool = False
) -> None:
    """With `readable`, the report is a table in place of JSON."""
    estimates = _estimates(tallies, options)
    summary = estimates.summary() | provenance.notes
    if output.format != "json":
        model = Model(
            estimates.mixture(),
            classes=tuple(estimates.labels),
            report=summary,  # the file holds the estimates as arrays
            options=asdict(options),
            stages=provenance.stages,
            columns=provenance.columns,
            training_marks=provenance.training_marks,
            training_groups=provenance.training_groups,
        )
        save_model(output, model)
        return
    report = estimates.summary() | {"classes": estimates.entries()} | estimates.common() | provenance.notes
    if provenance.columns:
        report["columns"] = provenance.columns
    if options.bayes:
        report["credible"] = options.credible
    if not readable:
        write_json(output, report)
        return
    classes, dims = estimates.means.shape
    lines = estimate_table(report, value_names(provenance.columns, dims), classes)
    with output.publish() as file:
        file.write("".join(f"{line}\n" for line in lines).encode())


def _estimates(tallies: Tallies, options: MleOptions) -> Estimates:
    weighted = [label for label, tally in tallies.classes.items() if tally.count]
    if not weighted:
        raise FvError("every row has weight 0", "Check --weights.")
    for label in sorted(set(tallies.classes) - set(weighted)):
        log.warning("class %r has no weight, and is left out", label)
    classes = {label: tallies.classes[label] for label in sort_labels(weighted)}
    estimates = FAMILIES[options.family](Tallies(classes, tallies.pooled), options)
    # One message for each cause, since a hundred classes often have the same one.
    singular: dict[str, list[str]] = {}
    for label, cause in zip(estimates.labels, estimates.singularities, strict=True):
        if cause:
            singular.setdefault(cause, []).append(label)
    for cause, labels in singular.items():
        log.warning("the covariance of class %s is singular: %s", listing(map(repr, labels)), cause)
    return estimates
