"""The two spaces of a model: that of the data, and that of its mixture, after root, PCA and positions."""

from __future__ import annotations

import numpy as np

from fvcli.core.model import Model

POSITIONS = ["x", "y"]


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
    return np.hstack([descriptors, positions + 0.5])  # the mixture has them about the middle of the image
