"""A model as it is stored and used: preprocessing, a mixture, and how it was fitted."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fvcli.core.mixture import Mixture, digest
from fvcli.core.moments import Rows
from fvcli.core.preprocess import Preprocess
from fvcli.core.softening import Softening


@dataclass(frozen=True)
class Model:
    mixture: Mixture
    preprocess: Preprocess = field(default_factory=Preprocess)
    constant: tuple[int, ...] = ()  # columns that never varied in training
    classes: tuple[str, ...] = ()  # each component's label, when mle made the model
    history: tuple[float, ...] = ()  # the mean log-likelihood of a row, by iteration
    report: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    origin: dict[str, Any] = field(default_factory=dict)  # what made the training descriptors, if known
    columns: tuple[str, ...] = ()  # the names of the training table's columns, if it had any
    softening: Softening | None = None  # what its vectors need under the preset auto

    @cached_property
    def fingerprint(self) -> str:
        steps = self.preprocess
        return digest(
            self.mixture.fingerprint,
            steps.root,
            steps.projection,
            steps.origin,
            steps.positions,
            self.constant,
        )

    @property
    def input_dims(self) -> int:
        projection = self.preprocess.projection
        return (
            self.mixture.dims - 2 * self.preprocess.positions if projection is None else projection.shape[1]
        )

    def settled_options(self) -> dict[str, Any]:
        """The fit options that its shape implies."""
        steps = self.preprocess
        return {
            "components": self.mixture.components,
            "covariance": self.mixture.name,
            "root": steps.root,
            "pca": None if steps.projection is None else len(steps.projection),
            "whiten": bool(self.options.get("whiten")),
            "positions": steps.positions,
        }

    def prepare(self, rows: Rows, double: bool = False) -> Rows:
        """Rows as the mixture takes them.

        The model knows no scale for a column that never varied, so a new value there is set aside.
        """
        rows = self.preprocess.apply(rows, double)
        if not self.constant:
            return rows
        values = rows.values.astype(np.promote_types(rows.values.dtype, "f8" if double else "f4"))
        values[:, self.constant] = self.mixture.means[0, self.constant]
        return rows._replace(values=values)


def criteria(log_likelihood: float, parameters: int, count: float) -> dict[str, float]:
    """Akaike's and Schwarz's criteria; lower is better."""
    return {
        "aic": 2 * parameters - 2 * log_likelihood,
        "bic": float(parameters * np.log(count) - 2 * log_likelihood),
    }
