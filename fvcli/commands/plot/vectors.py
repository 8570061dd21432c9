"""Vectors, by the principal components of a sample of them."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure

from fvcli.commands.plot.request import Request
from fvcli.engine.job import Job
from fvcli.kinds.vectors import open_vectors
from fvcli.passes.products import square_kernel
from fvcli.plots.vectors import vectors_figure

MOST_VECTORS = 2000


def draw_vectors(job: Job, request: Request) -> Figure:
    vectors = open_vectors(job.files, request.file).choose(job.files, request.reading)
    count = len(vectors.rows)
    shown = vectors.part(sorted(np.random.default_rng(0).permutation(count)[:MOST_VECTORS].tolist()))
    points, shares = _principal_components(square_kernel(shown, job.machine))
    return vectors_figure(points, shares, shown.labels, count)


def _principal_components(kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first two (N, 2), and each one's share of the variance. This overwrites `kernel` (N, N).

    The kernel of centred vectors X = U S V' is U S^2 U', so its eigenvectors give the components U S
    without the long axes V.
    """
    kernel -= kernel.mean(axis=0)
    kernel -= kernel.mean(axis=1, keepdims=True)
    variances, directions = np.linalg.eigh(np.pad(kernel, (0, 1)))  # one vector alone still gets two axes
    variances = np.maximum(variances[::-1], 0)
    directions = directions[:-1, ::-1]
    return directions[:, :2] * np.sqrt(variances[:2]), variances[:2] / (variances.sum() or 1)
