"""A classifier's score for one class, as a linear function of an item's vector."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fvcli.core.classifier import Classifier
from fvcli.core.codes import Reduction, unit_length


class Verdict(NamedTuple):
    """A class, and its score less the intercept: `coefficients . vector + rest`."""

    number: int
    probability: float
    coefficients: np.ndarray  # (length,)
    rest: float = 0.0  # what no entry of the vector accounts for


class Projection(NamedTuple):
    """A PCA, which takes a vector v to `axes @ (v - mean)`."""

    mean: np.ndarray  # (length,)
    axes: np.ndarray  # (dimensions, length) float32


@dataclass(frozen=True)
class Judge:
    classifier: Classifier
    number: int | None = None  # of the class; None takes each item's predicted one
    projection: Projection | None = None  # if the classifier's vectors were reduced by one

    @property
    def nbytes(self) -> int:
        return self.classifier.coefficients.nbytes + (self.projection.axes.nbytes if self.projection else 0)

    def verdict(self, vector: np.ndarray) -> Verdict:
        """From the `vector` as encode gives it."""
        reduction = Reduction.of(self.classifier.vector_options)
        return self._of_reduced(vector, reduction) if reduction else self._as_it_is(vector)

    def _as_it_is(self, vector: np.ndarray) -> Verdict:
        probabilities = self.classifier.probabilities(vector[None])[0]
        number = int(probabilities.argmax()) if self.number is None else self.number
        coefficients = self.classifier.coefficients[number]
        if len(probabilities) == 2:
            # Only the difference of two scores means anything, and the first is stored as zero.
            coefficients = coefficients - self.classifier.coefficients[1 - number]
        return Verdict(number, float(probabilities[number]), coefficients)

    def _of_reduced(self, vector: np.ndarray, reduction: Reduction) -> Verdict:
        """The classifier sees a code, which is the projection times a factor, plus what rounding adds.

        The factor and the projection carry its coefficients back to the vector. The PCA's mean and the
        rounding are the rest.
        """
        projection = self.projection
        projected = projection.axes @ (vector - projection.mean).astype("f4") if projection else vector
        # The range of int8 was set by other vectors, and this one may pass it.
        unit = unit_length(projected[None]).clip(-1 / reduction.gain, 1 / reduction.gain)
        seen = reduction.from_codes(reduction.to_codes(unit))[0]
        found = self._as_it_is(seen)
        factor = seen @ projected / (projected @ projected or 1)
        coefficients = factor * found.coefficients
        if projection:
            coefficients = (coefficients.astype("f4") @ projection.axes).astype("f8")
        return found._replace(
            coefficients=coefficients, rest=found.coefficients @ seen - coefficients @ vector
        )
