"""The rows that are drawn under a model, and the names of the model's parts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fvcli.mixture.model import Model
from fvcli.plots.style import Legend, shortened, swatches


class Sample(NamedTuple):
    values: np.ndarray  # (N, D), as the mixture takes them
    weights: np.ndarray | None  # (N,)
    components: np.ndarray  # (N,) whose colour each row gets
    labelled: bool = False  # whether those are the rows' own classes, and not their most probable ones


def column_names(model: Model) -> list[str]:
    """Of the columns that the mixture sees, which preprocessing may have changed."""
    steps = model.preprocess
    if steps.projection is not None:
        names = [f"principal axis {axis + 1}" for axis in range(len(steps.projection))]
    else:
        names = list(map(shortened, model.columns)) or [f"column {i}" for i in range(model.input_dims)]
        names = [f"{name}, rooted" if steps.root else name for name in names]
    return [*names, "x, from the centre", "y, from the centre"] if steps.positions else names


def component_legend(model: Model) -> Legend:
    """The colour of each component's curve, ellipse, bar and points."""
    if len(model.classes) > 1:
        return swatches(dict(enumerate(model.classes)), "classes")
    if model.mixture.components == 1:
        return swatches({0: "model"}, "models")
    return swatches({k: f"component {k}" for k in range(model.mixture.components)}, "components")
