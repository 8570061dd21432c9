"""A classifier's file."""

from __future__ import annotations

from fvcli.containers.arrays import Container
from fvcli.containers.recorded import numbers, recorded
from fvcli.containers.source import DAMAGED
from fvcli.core.classifier import Classifier
from fvcli.errors import FvError
from fvcli.output.publish import Output
from fvcli.output.records import attributes, to_json, write_record


def save_classifier(output: Output, classifier: Classifier) -> None:
    attrs = attributes(
        "classifier", classifier.model, classifier.vector_options, report=to_json(classifier.report)
    )
    datasets = {"coefficients": classifier.coefficients, "intercepts": classifier.intercepts}
    write_record(output, attrs, {**datasets, "classes": list(classifier.classes)})


def read_classifier(container: Container) -> Classifier:
    classes = tuple(container.texts("classes") or ())
    coefficients, intercepts = numbers(container, "coefficients"), numbers(container, "intercepts")
    if coefficients.ndim != 2 or not (len(coefficients),) == intercepts.shape == (len(classes),):
        raise FvError("its classes, coefficients and intercepts do not fit", DAMAGED)
    model = container.attributes["model_fingerprint"]
    return Classifier(
        classes,
        coefficients,
        intercepts,
        model,
        recorded(container, "options"),
        recorded(container, "report"),
    )
