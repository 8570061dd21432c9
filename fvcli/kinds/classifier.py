"""A classifier's file."""

from __future__ import annotations

import numpy as np

from fvcli.containers.arrays import Container
from fvcli.containers.formats import read
from fvcli.containers.recorded import numbers, recorded
from fvcli.containers.source import DAMAGED, reading
from fvcli.core.classifier import Classifier
from fvcli.core.options import with_defaults
from fvcli.errors import FvError
from fvcli.output.publish import Output
from fvcli.output.records import attributes, to_json, write_record


def save_classifier(output: Output, classifier: Classifier) -> None:
    report = to_json(classifier.report)
    attrs = attributes("classifier", classifier.model, classifier.vector_options, report=report)
    datasets = {
        "coefficients": classifier.coefficients,
        "intercepts": classifier.intercepts,
        "classes": list(classifier.classes),
        "training_marks": np.array(sorted(classifier.training_marks), np.int64),
    }
    write_record(output, attrs, datasets)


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
        )
