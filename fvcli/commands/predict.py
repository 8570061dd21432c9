"""predict: classes from a classifier or by Bayes' rule, or log-likelihoods under a mixture."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fvcli.backends.scorer import Scorer
from fvcli.containers.recorded import kind_of
from fvcli.core import metrics
from fvcli.core.classifier import Classifier
from fvcli.core.mixture import softmax
from fvcli.core.model import Model
from fvcli.engine import plan
from fvcli.engine.executor import Machine, over_blocks
from fvcli.engine.job import Job
from fvcli.engine.memory import task_bytes
from fvcli.errors import FvError, UsageError, listing
from fvcli.inputs.arguments import split_path
from fvcli.inputs.catalog import Catalog
from fvcli.inputs.labels import sort_labels
from fvcli.inputs.opening import InputOptions
from fvcli.kinds.classifier import read_classifier
from fvcli.kinds.model import load_model
from fvcli.kinds.vectors import Vectors, open_vectors
from fvcli.output.publish import Output
from fvcli.output.spreadsheet import as_text, write_row
from fvcli.passes.classify import marks, probabilities

log = logging.getLogger("fvcli")
MOST_MATRIX_CLASSES = 30


def predict(job: Job, inputs: Sequence[str], model: str, reading: InputOptions) -> None:
    container = job.files.open_whole(split_path(model)[0])
    if kind_of(container) != "classifier":
        mixture = load_model(job.files, model)
        catalog = job.catalog(inputs, reading)
        score_items(catalog, mixture, job.machine, job.start())
        return
    for name in ("layout", "drop_rows", "columns", "weights"):
        if getattr(reading, name):
            raise UsageError(f"--{name.replace('_', '-')} is for descriptors, and a classifier takes vectors")
    classifier = read_classifier(container)
    vectors = [open_vectors(job.files, path).choose(job.files, reading) for path in inputs]
    classify_vectors(vectors, classifier, model, job.machine, job.start())


def classify_vectors(
    files: list[Vectors], classifier: Classifier, name: str, machine: Machine, output: Output
) -> None:
    for vectors in files:
        vectors.require_like(
            name, classifier.coefficients.shape[1], classifier.model, classifier.vector_options
        )
    names = [name for vectors in files for name in vectors.names]
    if repeated := [repr(name) for name, count in Counter(names).items() if count > 1]:
        raise FvError(f"several items are named {listing(repeated)}", "Encode them with --names path.")
    # The probabilities are kept for the AUC.
    machine.admit(held=classifier.coefficients.nbytes + 8 * len(names) * len(classifier.classes))
    chances = np.concatenate([probabilities(classifier, vectors) for vectors in files])
    truth = [label for vectors in files for label in vectors.labels or []]
    _write_classes(output, names, truth if len(truth) == len(names) else None, classifier.classes, chances)
    seen = sum(mark in classifier.training_marks for vectors in files for mark in marks(vectors))
    if seen and truth:
        remark = "%d of these %d items are the classifier's own training items, which flatter its figures"
        log.warning(remark, seen, len(names))


def score_items(catalog: Catalog, model: Model, machine: Machine, output: Output) -> None:
    """An item's rows count as independent draws, all from one class."""
    catalog.require_for(model)
    catalog.require_unique_names()
    if empty := [repr(item.name) for item in catalog.items if not item.rows]:
        log.warning("%d items have no descriptors: %s", len(empty), listing(empty))
    blocks = plan.cut(plan.whole(catalog.items), plan.block_rows(catalog.rows, model.input_dims))
    task = Likelihoods(model, machine.backend.scorer(model.mixture), machine.backend.double)
    sums: list[np.ndarray] = []
    with machine.executor(task_bytes(model.input_dims, 2 * model.mixture.length)) as executor:
        for block, results in zip(blocks, over_blocks(executor, task, blocks, "predict"), strict=True):
            for span, result in zip(block.spans, results, strict=True):
                sums.append(result if span.opens_item else sums.pop() + result)
    likelihoods = np.array(sums)
    for i in np.flatnonzero(~np.isfinite(likelihoods).all(axis=1))[:1]:
        raise FvError(
            f"{catalog.items[i].place}: it is too far from the model for float64", "Check its units."
        )
    if len(model.classes) > 1:
        chances = softmax(likelihoods + np.log(model.mixture.weights))[0]
        _write_classes(output, catalog.names, catalog.labels, model.classes, chances)
        return
    with output.publish() as file:
        write_row(file, output.format, ["name", "count", "log_likelihood"])
        for item, likelihood in zip(catalog.items, likelihoods[:, 0].tolist(), strict=True):
            write_row(file, output.format, [as_text(item.name), item.rows, likelihood])


@dataclass(frozen=True)
class Likelihoods:
    """Each span's log-likelihood: under each class if the model has classes, or else under the mixture."""

    model: Model
    scorer: Scorer
    double: bool

    def __call__(self, block: plan.Block) -> np.ndarray:
        mixture = self.model.mixture
        sums = np.zeros((len(block.spans), len(self.model.classes) or 1))
        for place, pieces in enumerate(block.read(counts=mixture.discrete)):
            for piece in pieces:
                rows = self.model.prepare(piece, self.double)
                if self.model.classes:
                    weights = np.ones(len(rows.values)) if rows.weights is None else rows.weights
                    sums[place] += weights @ mixture.log_densities(rows.values.astype(np.float64))
                else:
                    sums[place] += self.scorer.moments([rows]).log_likelihood
        return sums


def _write_classes(
    output: Output, names: list[str], truth: list[str] | None, classes: tuple[str, ...], chances: np.ndarray
) -> None:
    predicted = [classes[i] for i in chances.argmax(axis=1)]
    with output.publish() as file:
        write_row(file, output.format, ["name", "label", *(f"p_{label}" for label in classes)])
        for name, label, row in zip(names, predicted, chances, strict=True):
            write_row(file, output.format, [as_text(name), as_text(label), *row.tolist()])
    if truth:
        log.info("%s\n%s", _figures(truth, classes, chances), _confusion(truth, predicted, classes))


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


def _confusion(truth: list[str], predicted: list[str], classes: tuple[str, ...]) -> str:
    pairs = Counter(zip(truth, predicted, strict=True))
    lines = []
    if len(classes) > MOST_MATRIX_CLASSES:
        lines.append("confusion, as true label -> predicted label: count")
        lines += [
            f"  {true} -> {guess}: {count}" for (true, guess), count in pairs.most_common() if true != guess
        ]
        return "\n".join(lines)
    rows = [["true \\ predicted", *classes]]
    rows += [[true, *(str(pairs[true, guess]) for guess in classes)] for true in sort_labels(truth)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines.append("confusion matrix:")
    lines += ["  " + "  ".join(map(str.rjust, row, widths)) for row in rows]
    return "\n".join(lines)
