"""fit-classifier: logistic regression on labelled vectors."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import replace

from fvcli.core.options import ClassifierOptions
from fvcli.engine.job import Job
from fvcli.errors import located
from fvcli.inputs.opening import InputOptions
from fvcli.kinds.classifier import save_classifier
from fvcli.kinds.vectors import open_vectors
from fvcli.passes.classify import marks, targets_of, train

log = logging.getLogger("fvcli")


def fit_classifier(job: Job, file: str, options: ClassifierOptions, reading: InputOptions) -> None:
    vectors = open_vectors(job.files, file).choose(job.files, reading)
    output = job.start()
    with located(vectors.file):
        targets = targets_of(vectors.labels, vectors.groups)
    classifier = train(vectors, targets, options, job.machine)
    save_classifier(output, replace(classifier, training_marks=frozenset(marks(vectors))))

    count = len(vectors.names)
    held_out = classifier.report.get("cross_validated_accuracy")
    groups = f" in {len(set(vectors.groups))} groups" if vectors.groups else ""
    checked = "" if held_out is None else f", cross-validated accuracy {held_out:.1%}"
    summary = f"{len(classifier.classes)} classes from {count} vectors{groups}"
    log.info("%s: C = %.3g%s", summary, classifier.report["c"], checked)
    commonest = max(Counter(vectors.labels).values()) / count
    if held_out is not None and held_out <= commonest and not options.balance:
        log.warning(
            "that is no better than always naming the commonest class, which gets %.1f%%", 100 * commonest
        )
