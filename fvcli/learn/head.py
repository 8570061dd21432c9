"""The last stage of a pipeline: a linear classifier or regressor on vectors, and its file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fvcli.encode.options import with_defaults
from fvcli.errors import FvError
from fvcli.io.arrays import Container
from fvcli.io.containers import kind_of, numbers, recorded
from fvcli.io.source import DAMAGED, reading
from fvcli.io.stages import Stages
from fvcli.io.write.publish import Output
from fvcli.io.write.records import attributes, to_json, write_record
from fvcli.learn.losses import LOSSES
from fvcli.mixture.base import softmax
from fvcli.mixture.file import read_marks

HEAD_KINDS = ("classifier", "regressor")


@dataclass(frozen=True)
class Head:
    """A classifier has an output for each class. A regressor has one output, and no classes."""

    classes: tuple[str, ...]
    coefficients: np.ndarray  # (outputs, F); of two classes, the first has zeros
    intercepts: np.ndarray  # (outputs,)
    model: str  # the fingerprint of the model behind the vectors, or empty if unknown
    vector_options: dict[str, Any]
    report: dict[str, Any]
    loss: str = "logistic"  # its name in LOSSES
    # Hashes by which predict knows what training saw: see marks.py.
    training_marks: frozenset[int] = frozenset()
    training_groups: frozenset[int] = frozenset()
    stages: Stages = field(default_factory=Stages)  # all that made its training vectors

    @property
    def kind(self) -> str:
        return "classifier" if self.classes else "regressor"

    def scores(self, vectors: np.ndarray) -> np.ndarray:
        """(items, outputs), from vectors (items, F)."""
        return vectors @ self.coefficients.T + self.intercepts

    def probabilities(self, vectors: np.ndarray) -> np.ndarray:
        """(items, classes), for a classifier."""
        return softmax(self.scores(vectors))[0]

    def predict(self, vectors: np.ndarray) -> np.ndarray:
        """(items,): the likeliest class, the predicted number, or the log of the relative hazard."""
        scores = self.scores(vectors)
        return np.array(self.classes)[scores.argmax(axis=1)] if self.classes else scores[:, 0]


def save_head(output: Output, head: Head) -> None:
    attrs = attributes(
        head.kind,
        head.model,
        head.vector_options,
        loss=head.loss,
        report=to_json(head.report),
        **head.stages.attributes,
    )
    datasets: dict[str, Any] = {
        "coefficients": head.coefficients,
        "intercepts": head.intercepts,
        "training_marks": np.array(sorted(head.training_marks), np.int64),
    }
    if head.classes:
        datasets["classes"] = list(head.classes)
    if head.training_groups:
        datasets["training_groups"] = np.array(sorted(head.training_groups), np.int64)
    write_record(output, attrs, datasets | head.stages.datasets)


def read_head(container: Container) -> Head:
    with reading(container.source.name):
        classes = tuple(container.texts("classes") or ())
        coefficients = numbers(container, "coefficients")
        intercepts = numbers(container, "intercepts")
        outputs = len(classes) if kind_of(container) == "classifier" else 1
        if coefficients.ndim != 2 or not (len(coefficients),) == intercepts.shape == (outputs,):
            raise FvError("its classes, coefficients and intercepts do not fit", DAMAGED)
        loss = container.attributes.get("loss", "logistic")
        if loss not in LOSSES or (loss == "logistic") != bool(classes):
            raise FvError(f"its loss, {loss!r}, is not one that this fvcli knows for its kind", DAMAGED)
        return Head(
            classes,
            coefficients,
            intercepts,
            model=container.attributes["model_fingerprint"],
            vector_options=with_defaults(recorded(container, "options")),
            report=recorded(container, "report"),
            loss=loss,
            training_marks=read_marks(container, "training_marks"),
            training_groups=read_marks(container, "training_groups"),
            stages=Stages.of(container),
        )
