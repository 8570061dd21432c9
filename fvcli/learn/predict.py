"""predict: classes from a classifier or by Bayes' rule, or log-likelihoods under a mixture."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields

import numpy as np

from fvcli.encode.vectors import open_vectors
from fvcli.engine.job import Job
from fvcli.errors import FvError, UsageError, listing
from fvcli.io.containers import kind_of
from fvcli.io.read.arguments import split_path
from fvcli.io.read.labels import LabelOptions, sort_labels
from fvcli.io.read.opening import InputOptions
from fvcli.io.write.existing import Existing
from fvcli.io.write.publish import Output
from fvcli.io.write.readable import aligned
from fvcli.io.write.spreadsheet import as_text, write_row
from fvcli.learn import metrics
from fvcli.learn.classifier import Classifier, read_classifier
from fvcli.learn.likelihoods import item_likelihoods
from fvcli.learn.train import marks, probabilities
from fvcli.mixture.base import softmax
from fvcli.mixture.file import load_model
from fvcli.mixture.model import Model

log = logging.getLogger("fvcli")
MOST_MATRIX_CLASSES = 30


def predict(job: Job, inputs: Sequence[str], model: str, reading: InputOptions) -> None:
    container = job.files.open_whole(split_path(model)[0])
    if kind_of(container) == "classifier":
        _classify_vectors(job, inputs, read_classifier(container), model, reading)
    else:
        _score_items(job, inputs, load_model(job.files, model), reading)


def _classify_vectors(
    job: Job, inputs: Sequence[str], classifier: Classifier, classifier_file: str, reading: InputOptions
) -> None:
    naming = {"select", *(field.name for field in fields(LabelOptions))}
    for field in fields(reading):
        if field.name not in naming and getattr(reading, field.name) != field.default:
            option = f"--{field.name.replace('_', '-')}"
            raise UsageError(f"{option} is for descriptors, and a classifier takes vectors")
    files = [open_vectors(job.files, path).choose(job.files, reading) for path in inputs]
    output = job.start()
    length = classifier.coefficients.shape[1]
    for vectors in files:
        vectors.require_like(
            classifier_file, length, classifier.model, classifier.vector_options, classifier.stages
        )
    names = [name for vectors in files for name in vectors.names]
    if repeated := [repr(name) for name, count in Counter(names).items() if count > 1]:
        raise FvError(f"several items are named {listing(repeated)}", "Encode them with --names path.")
    # The probabilities are kept for the AUC, and exist twice while they are joined.
    job.machine.admit(held=classifier.coefficients.nbytes + 16 * len(names) * len(classifier.classes))
    chances = np.concatenate([probabilities(classifier, vectors) for vectors in files])
    write_classes(output, names, classifier.classes, chances)

    truth = [label for vectors in files for label in vectors.labels or []]
    if len(truth) < len(names):
        return
    _report(truth, classifier.classes, chances)
    if seen := sum(mark in classifier.training_marks for vectors in files for mark in marks(vectors)):
        remark = "%d of these %d items are the classifier's own training items, which flatter its figures"
        log.warning(remark, seen, len(names))


def _score_items(job: Job, inputs: Sequence[str], model: Model, reading: InputOptions) -> None:
    catalog = job.catalog(inputs, reading)
    output = job.start()
    model.check(catalog)
    catalog.require_unique_names()
    if empty := [repr(item.name) for item in catalog.items if not item.rows]:
        log.warning("%d items have no descriptors: %s", len(empty), listing(empty))
    likelihoods = item_likelihoods(catalog, model, job.machine)
    if len(model.classes) < 2:
        write_likelihoods(output, catalog.names, [item.rows for item in catalog.items], likelihoods[:, 0])
        return
    chances = softmax(likelihoods + np.log(model.mixture.weights))[0]  # Bayes' rule
    write_classes(output, catalog.names, model.classes, chances)
    if catalog.labels:
        _report(catalog.labels, model.classes, chances)


def _report(truth: list[str], classes: tuple[str, ...], chances: np.ndarray) -> None:
    predicted = [classes[i] for i in chances.argmax(axis=1)]
    log.info("%s", "\n".join([_figures(truth, classes, chances), *_confusion(truth, predicted, classes)]))


def _figures(truth: list[str], classes: tuple[str, ...], chances: np.ndarray) -> str:
    # A label that the model does not know gets a number after its classes, and is never predicted.
    numbers = {label: i for i, label in enumerate(dict.fromkeys([*classes, *truth]))}
    targets = np.array([numbers[label] for label in truth])
    accuracy = metrics.accuracy(targets, chances)
    figures = [
        f"accuracy {accuracy:.2%} ({round(accuracy * len(truth))} of {len(truth)})",
        f"balanced accuracy {metrics.balanced_accuracy(targets, chances):.2%}",
    ]
    if (area := metrics.auc(targets, chances)) is not None:
        figures.append(f"AUC {area:.4f}")
    return ", ".join(figures)


def _confusion(truth: list[str], predicted: list[str], classes: tuple[str, ...]) -> list[str]:
    pairs = Counter(zip(truth, predicted, strict=True))
    if len(classes) > MOST_MATRIX_CLASSES:
        wrong = [f"  {true} -> {guess}: {n}" for (true, guess), n in pairs.most_common() if true != guess]
        return ["confusion, as true label -> predicted label: count", *wrong]
    rows = [["true \\ predicted", *classes]]
    rows += [[true, *(str(pairs[true, guess]) for guess in classes)] for true in sort_labels(truth)]
    return ["confusion matrix:", *(f"  {line}" for line in aligned(rows))]


def is_earlier(found: Existing) -> bool:
    """A table of labels also starts `name,label`, but it has no probabilities after them."""
    header = found.header
    if header[:2] == ["name", "label"]:
        return len(header) > 2 and all(title.startswith("p_") for title in header[2:])
    return header == ["name", "count", "log_likelihood"]


def write_classes(output: Output, names: list[str], classes: tuple[str, ...], chances: np.ndarray) -> None:
    """Each item's likeliest class, and its `chances` (items, classes) of each."""
    with output.publish() as file:
        write_row(file, output.format, ["name", "label", *(f"p_{label}" for label in classes)])
        for name, row in zip(names, chances, strict=True):
            write_row(file, output.format, [as_text(name), as_text(classes[row.argmax()]), *row.tolist()])


def write_likelihoods(output: Output, names: list[str], counts: list[int], likelihoods: np.ndarray) -> None:
    with output.publish() as file:
        write_row(file, output.format, ["name", "count", "log_likelihood"])
        for name, count, likelihood in zip(names, counts, likelihoods.tolist(), strict=True):
            write_row(file, output.format, [as_text(name), count, likelihood])
