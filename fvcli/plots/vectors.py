"""The picture of vectors: their first two principal components, coloured by label."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure

from fvcli.encode.vectors import open_vectors
from fvcli.engine.job import Job
from fvcli.io.read.labels import sort_labels
from fvcli.mixture.axes import leading_axes
from fvcli.plots.request import Request
from fvcli.plots.style import add_legend, colours, swatches
from fvcli.search.products import square_kernel

MAX_VECTORS = 2000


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


def draw_vectors(job: Job, request: Request) -> Figure:
    vectors = open_vectors(job.files, request.file).choose(job.files, request.reading)
    count = len(vectors.rows)
    shown = vectors.part(sorted(np.random.default_rng(0).permutation(count)[:MAX_VECTORS].tolist()))
    points, shares = _principal_components(square_kernel(shown, job.machine))
    return vectors_figure(
        points, shares, shown.labels and [label or "no label" for label in shown.labels], count
    )


def _principal_components(kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first two (N, 2), and each one's share of the variance. This overwrites `kernel` (N, N).

    The kernel of centred vectors X = U S V' is U S^2 U', so its eigenvectors give the components U S
    without the long axes V.
    """
    kernel -= kernel.mean(axis=0)
    kernel -= kernel.mean(axis=1, keepdims=True)
    total = np.trace(kernel)
    variances, directions = leading_axes(np.pad(kernel, (0, 1)), 2)  # one vector alone still gets two axes
    variances = np.maximum(variances, 0)
    return directions[:-1] * np.sqrt(variances), variances / (total or 1)
