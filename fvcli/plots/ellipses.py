"""A panel of two directions: each component's ellipse, over the data's points."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse

from fvcli.mixture.model import Model
from fvcli.plots.sample import Sample, column_names
from fvcli.plots.style import COLOURS, colour, colours

DEVIATIONS = 2


class Plane(NamedTuple):
    origin: np.ndarray  # (D,)
    directions: np.ndarray  # (D, 2)
    names: list[str]

    def project(self, values: np.ndarray) -> np.ndarray:
        return (values - self.origin) @ self.directions


def draw_ellipses(axes: Axes, model: Model, sample: Sample | None) -> None:
    mixture = model.mixture
    plane = _plane(model)
    title = "Ellipses at two deviations"
    if sample:
        x, y = plane.project(sample.values).T
        size = 12 if len(x) < 1000 else 2
        axes.scatter(x, y, s=size, c=colours(sample.components), linewidths=0, rasterized=True)
        if mixture.components > 1:
            part = "class" if model.classes else "component"
            title += f",\npoints by {'their' if sample.labelled else 'most probable'} {part}"
    line = 1 if mixture.components <= COLOURS else 0.3  # many would hide the points
    for k, centre in enumerate(plane.project(mixture.means)):
        variances, directions = np.linalg.eigh(plane.directions.T @ mixture.covariance(k) @ plane.directions)
        width, height = 2 * DEVIATIONS * np.sqrt(np.maximum(variances, 0))
        angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
        strength = 0.4 + 0.6 * mixture.weights[k] / mixture.weights.max()
        axes.add_patch(
            Ellipse(
                centre,
                width,
                height,
                angle=angle,
                fill=False,
                linewidth=line,
                color=colour(k),
                alpha=strength,
            )
        )
    axes.autoscale_view()
    axes.set(title=title, xlabel=plane.names[0], ylabel=plane.names[1])


def _plane(model: Model) -> Plane:
    """Two columns where their names mean something, and otherwise the mixture's two principal axes."""
    mixture = model.mixture
    centre = mixture.weights @ mixture.means
    offsets = mixture.means - centre
    between = offsets.T * mixture.weights @ offsets  # (D, D)
    whole = between + sum(weight * mixture.covariance(k) for k, weight in enumerate(mixture.weights))

    if mixture.dims == 2 or (model.columns and model.preprocess.projection is None):
        # The components differ most where they explain the largest share of a column's variance.
        explained = between.diagonal() / np.where(whole.diagonal() > 0, whole.diagonal(), 1)
        columns = np.sort(np.argsort(-explained.round(6), kind="stable")[:2])
        names = column_names(model)
        return Plane(np.zeros(mixture.dims), np.eye(mixture.dims)[:, columns], [names[i] for i in columns])
    widest_first = np.linalg.eigh(whole)[1][:, ::-1]
    return Plane(centre, widest_first[:, :2], ["first principal axis", "second principal axis"])
