"""Expectations under a mixture, by seeded quasi-Monte Carlo."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fvcli.core.mixture import Mixture
from fvcli.core.moments import Rows

BATCH = 2048


def nodes(mixture: Mixture, count: int) -> Iterator[Rows]:
    """About `count` points in batches, whose weights sum to 1.

    Every component gets the same Sobol points, so the result does not depend on the components'
    order or on the data's units. The points are spread wider than the component and weighted back,
    because products of scores have much of their mass in the tails.
    """
    from scipy.special import ndtri
    from scipy.stats import qmc

    exponent = max(int(np.ceil(np.log2(count / mixture.components))), 6)
    uniforms = qmc.Sobol(mixture.dims, seed=0).random_base2(exponent).clip(1e-12, 1 - 1e-12)
    width = 1 + 1 / mixture.dims
    normals = width * ndtri(uniforms, out=uniforms)
    log_weights = np.einsum("nd,nd->n", normals, normals) * (1 / width**2 - 1) / 2
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    for k in range(mixture.components):
        for start in range(0, len(weights), BATCH):
            part = slice(start, start + BATCH)
            yield Rows(mixture.sample(k, normals[part]), mixture.weights[k] * weights[part])
