"""The picture of vectors: their first two principal components, coloured by label."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure

from fvcli.inputs.labels import sort_labels
from fvcli.plots.style import add_legend, colours, swatches


def vectors_figure(points: np.ndarray, shares: np.ndarray, labels: list[str] | None, count: int) -> Figure:
    """`points` (N, 2) are some of `count` vectors, on two axes that hold these `shares` of the variance."""
    figure = Figure((7, 5), layout="constrained")
    axes = figure.subplots()
    classes = dict(enumerate(sort_labels(labels or [])))
    number_of = {label: number for number, label in classes.items()}
    numbers = np.array([number_of[label] for label in labels] if labels else [0] * len(points))
    axes.scatter(points[:, 0], points[:, 1], s=16, c=colours(numbers), linewidths=0)
    if labels:
        add_legend(figure, swatches(classes, "classes"))
    axes.set(
        title=f"{count} vectors" if count == len(points) else f"{len(points)} of {count} vectors",
        xlabel=f"first principal axis ({shares[0]:.1%} of the variance)",
        ylabel=f"second principal axis ({shares[1]:.1%})",
    )
    return figure
