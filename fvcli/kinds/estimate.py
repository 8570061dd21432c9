"""What mle writes: a JSON report, or a model with a component for each class."""

from __future__ import annotations

import logging
from dataclasses import asdict

from fvcli.core.fit_options import MleOptions
from fvcli.core.model import Model
from fvcli.core.tallies import Tally, estimate
from fvcli.errors import FvError
from fvcli.inputs.labels import sort_labels
from fvcli.kinds.model import describe, save_model
from fvcli.output.existing import Existing
from fvcli.output.publish import Output
from fvcli.output.records import write_json

__all__ = ["describe", "write_estimate"]
log = logging.getLogger("fvcli")


def is_earlier(found: Existing) -> bool:
    return found.first_key == "family" and b'\n  "classes": [' in found.head


def write_estimate(tallies: dict[str, Tally], options: MleOptions, output: Output, **notes: object) -> None:
    for label in [label for label, tally in tallies.items() if not tally.count]:
        log.warning("class %r has no weight, and is left out", label)
        del tallies[label]
    if not tallies:
        raise FvError("every row has weight 0", "Check --weights.")
    tallies = {label: tallies[label] for label in sort_labels(tallies)}
    report, mixture = estimate(tallies, options)
    report |= notes
    for entry in report["classes"]:
        if entry.get("singular"):
            log.warning("the covariance of class %r is singular: %s", entry["label"], entry["singular"])
    # The file holds the estimates as arrays, so its report keeps only the summary.
    summary = {name: value for name, value in report.items() if name != "classes"}
    if options.bayes:
        from fvcli.core.bayes import posteriors

        entries, mixture = posteriors(list(tallies.values()), options)
        report["credible"] = options.credible
        for entry, posterior in zip(report["classes"], entries, strict=True):
            entry |= posterior
    if output.format == "json":
        write_json(output, report)
    else:
        save_model(output, Model(mixture, classes=tuple(tallies), report=summary, options=asdict(options)))
