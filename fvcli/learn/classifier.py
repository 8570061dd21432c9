"""Logistic regression on Fisher vectors, which is kernel logistic regression with the Fisher kernel."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fvcli.encode.options import with_defaults
from fvcli.errors import FvError
from fvcli.io.arrays import Container
from fvcli.io.containers import numbers, read, recorded
from fvcli.io.source import DAMAGED, reading
from fvcli.io.stages import Stages
from fvcli.io.write.publish import Output
from fvcli.io.write.records import attributes, to_json, write_record
from fvcli.mixture.base import softmax


@dataclass(frozen=True)
class Classifier:
    classes: tuple[str, ...]
    coefficients: np.ndarray  # (classes, F); of two classes, the first has zeros
    intercepts: np.ndarray  # (classes,)
    model: str  # the fingerprint of the model behind the vectors, or empty if unknown
    vector_options: dict[str, Any]
    report: dict[str, Any]
    training_marks: frozenset[int] = field(default_factory=frozenset)  # see `marks` in train.py
    stages: Stages = field(default_factory=Stages)  # all that made its training vectors

    def probabilities(self, vectors: np.ndarray) -> np.ndarray:
        """(items, classes), from vectors (items, F)."""
        return softmax(vectors @ self.coefficients.T + self.intercepts)[0]


def save_classifier(output: Output, classifier: Classifier) -> None:
    report = to_json(classifier.report)
    attrs = attributes(
        "classifier",
        classifier.model,
        classifier.vector_options,
        report=report,
        **classifier.stages.attributes,
    )
    datasets = {
        "coefficients": classifier.coefficients,
        "intercepts": classifier.intercepts,
        "classes": list(classifier.classes),
        "training_marks": np.array(sorted(classifier.training_marks), np.int64),
    }
    write_record(output, attrs, datasets | classifier.stages.datasets)


def read_classifier(container: Container) -> Classifier:
    with reading(container.source.name):
        classes = tuple(container.texts("classes") or ())
        coefficients = numbers(container, "coefficients")
        intercepts = numbers(container, "intercepts")
        if coefficients.ndim != 2 or not (len(coefficients),) == intercepts.shape == (len(classes),):
            raise FvError("its classes, coefficients and intercepts do not fit", DAMAGED)
        marks = container.array("training_marks")
        return Classifier(
            classes,
            coefficients,
            intercepts,
            model=container.attributes["model_fingerprint"],
            vector_options=with_defaults(recorded(container, "options")),
            report=recorded(container, "report"),
            training_marks=frozenset(read(marks).tolist() if marks else ()),
            stages=Stages.of(container),
        )
