"""Expectations under a mixture, by seeded quasi-Monte Carlo."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fvcli.batch import Rows
from fvcli.mixture.base import Mixture

PIECE_POINTS = 2048


def nodes(mixture: Mixture, count: int, half: int | None = None) -> Iterator[Rows]:
    """About `count` points in pieces, whose weights sum to 1; or only `half` 0 or 1 of them.

    Every component gets the same Sobol points, so the result does not depend on the components'
    order or on the data's units. The points are spread wider than the component and weighted back,
    because products of scores have much of their mass in the tails.
    """
    from scipy.special import ndtri
    from scipy.stats import qmc

    exponent = max(int(np.ceil(np.log2(count / mixture.components))), 6)
    uniforms = qmc.Sobol(mixture.dims, seed=0).random_base2(exponent).clip(1e-12, 1 - 1e-12)
    if half is not None:  # each half of a Sobol sequence is as even as the whole
        uniforms = np.split(uniforms, 2)[half]
    width = 1 + 1 / mixture.dims
    normals = width * ndtri(uniforms, out=uniforms)
    # The log of the true density over the wider one, but for a constant.
    log_weights = np.einsum("nd,nd->n", normals, normals) * (1 / width**2 - 1) / 2
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    for k in range(mixture.components):
        for start in range(0, len(weights), PIECE_POINTS):
            part = slice(start, start + PIECE_POINTS)
            yield Rows(mixture.sample(k, normals[part]), mixture.weights[k] * weights[part])
