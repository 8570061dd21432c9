"""Logistic regression on Fisher vectors, which is kernel logistic regression with the Fisher kernel."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fvcli.core.mixture import softmax


@dataclass(frozen=True)
class Classifier:
    classes: tuple[str, ...]
    coefficients: np.ndarray  # (classes, F); of two classes, the first has zeros
    intercepts: np.ndarray  # (classes,)
    model: str  # the fingerprint of the model behind the vectors, or empty if unknown
    vector_options: dict[str, Any]
    report: dict[str, Any]
    training_marks: frozenset[int] = field(default_factory=frozenset)  # see `passes.classify.marks`

    def probabilities(self, vectors: np.ndarray) -> np.ndarray:
        """(items, classes), from vectors (items, F)."""
        return softmax(vectors @ self.coefficients.T + self.intercepts)[0]
