"""A model as it is stored and used: preprocessing, a mixture, and how it was fitted."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fvcli.batch import Rows
from fvcli.digest import digest
from fvcli.io.read.catalog import Catalog
from fvcli.io.stages import Stages
from fvcli.mixture.base import Mixture
from fvcli.mixture.preprocess import Preprocess
from fvcli.mixture.softening import Softening

POSITIONS = ["x", "y"]


@dataclass(frozen=True)
class Model:
    mixture: Mixture
    preprocess: Preprocess = field(default_factory=Preprocess)
    constant: tuple[int, ...] = ()  # columns that never varied in training
    classes: tuple[str, ...] = ()  # each component's label, when mle made the model
    history: tuple[float, ...] = ()  # the mean log-likelihood of a row, by iteration
    report: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    stages: Stages = field(default_factory=Stages)  # what made the training rows, if known
    columns: tuple[str, ...] = ()  # the names of the training table's columns, if it had any
    softening: Softening | None = None  # what its vectors need under the preset auto
    # Hashes by which predict knows what mle's classes were estimated from: see learn/marks.py.
    training_marks: frozenset[int] = frozenset()
    training_groups: frozenset[int] = frozenset()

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
            *([steps.arcsinh] if steps.arcsinh else []),  # other models keep their fingerprints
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
            "arcsinh": steps.arcsinh,
        }

    def check(self, catalog: Catalog, positions: bool = False) -> None:
        """Check that it can take these descriptors, and measure their positions if they are needed."""
        if self.stages.origin:
            origin = {"extractor": self.stages.origin}
            catalog.require_extracted_like(origin, "the model's training descriptors")
            if not catalog.stages.origin:  # whoever gives them to this model vouches for them
                catalog.stages = Stages(extractor=self.stages["extractor"], **catalog.stages)
        catalog.match_columns(self.columns)
        if self.columns and catalog.columns and "reading" in self.stages:
            # Their names prove that these are the model's columns, however --columns was typed.
            columns = {"columns": self.stages.settings("reading")["columns"]}
            catalog.stages = catalog.stages.plus("reading", catalog.stages.settings("reading") | columns)
        catalog.require(self.input_dims, positions or self.preprocess.positions)

    def prepare(self, rows: Rows, double: bool = False) -> Rows:
        """Rows as the mixture takes them."""
        return self.with_constants(self.preprocess.apply(rows, double), double)

    def with_constants(self, rows: Rows, double: bool = False) -> Rows:
        """The model knows no scale for a column that never varied, so a new value there is set aside."""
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


def value_names(columns: tuple[str, ...], dims: int) -> list[str]:
    """The table's own names, or else v0, v1, and so on."""
    return list(columns) or [f"v{column}" for column in range(dims)]


def data_columns(model: Model) -> list[str]:
    return value_names(model.columns, model.input_dims) + POSITIONS * model.preprocess.positions


def mixture_columns(model: Model) -> list[str]:
    steps = model.preprocess
    names = value_names(model.columns, model.input_dims)
    if steps.projection is not None:
        names = [f"pc{axis + 1}" for axis in range(len(steps.projection))]
    elif steps.root:
        names = [f"root_{name}" for name in names]
    return names + POSITIONS * steps.positions


def lossy_steps(model: Model) -> list[str]:
    """The options that cannot be undone: --root drops each row's length, and --pca its other axes."""
    projection = model.preprocess.projection
    drops_axes = projection is not None and len(projection) < model.input_dims
    return ["--root"] * model.preprocess.root + ["--pca"] * drops_axes


def to_data_space(model: Model, values: np.ndarray) -> np.ndarray:
    """Rows of the mixture's space, as the data had them, for a model with no lossy steps."""
    steps = model.preprocess
    descriptors, positions = np.split(values, [model.input_dims], axis=1)
    if steps.projection is not None:
        # The axes are at right angles, so the inverse is the transpose, with any whitening undone twice.
        inverse = steps.projection / (steps.projection**2).sum(axis=1, keepdims=True)
        descriptors = descriptors @ inverse + steps.origin
    if steps.arcsinh:
        descriptors = steps.arcsinh * np.sinh(descriptors)
    return np.hstack([descriptors, positions + 0.5])  # the mixture has them about the middle of the image
