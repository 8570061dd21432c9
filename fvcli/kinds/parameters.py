"""A mixture from the arrays of its parameters, as fvcli and other tools store them."""

from __future__ import annotations

import math

import numpy as np

from fvcli.containers.arrays import Container
from fvcli.containers.recorded import numbers
from fvcli.containers.source import DAMAGED
from fvcli.core.gaussian import Diagonal, Full, Spherical
from fvcli.core.mixture import Mixture
from fvcli.core.poisson import Poisson
from fvcli.errors import FvError, listing

MOST_PARAMETERS = 1 << 28
REFIT = "Fit the model again."


def read_mixture(container: Container, inside: str) -> Mixture:
    arrays = container.arrays(inside)

    def parameter(*names: str) -> np.ndarray | None:
        for name in names:
            found = [stored for stored in arrays if stored.key.rpartition("/")[2].lower() == name]
            if len(found) > 1:
                raise FvError(
                    f"it holds several models: {listing(s.key for s in found)}", "Choose: FILE::PATH."
                )
            if found and found[0].size > MOST_PARAMETERS:
                raise FvError(
                    f"its {name} claim {found[0].size} values; the limit is {MOST_PARAMETERS}", DAMAGED
                )
            if found:
                values = numbers(container, found[0].key)
                return np.ascontiguousarray(values.T) if container.matlab else values
        return None

    weights, rates = parameter("weights", "priors"), parameter("rates")
    means, spread = (
        (rates, rates) if rates is not None else (parameter("means"), parameter("variances", "covariances"))
    )
    if weights is None or means is None or spread is None:
        held = listing(stored.key or f"an array {stored.shape}" for stored in arrays)
        cause = f"it is not a model: it needs weights, means and variances, and has {held}"
        raise FvError(cause, "Make a model with fit-gmm or mle.")
    weights = weights.ravel()
    fits = means.ndim == 2 and means.size and len(means) == len(weights)
    if not fits or spread.shape not in (means.shape, (*means.shape, means.shape[1]), weights.shape):
        shapes = f"weights {weights.shape}, means {means.shape} and variances {spread.shape}"
        raise FvError(f"its {shapes} do not fit", "Store K weights and K x D means, or in MATLAB D x K.")
    total = math.fsum(weights)
    if weights.min() <= 0:
        raise FvError(f"component {weights.argmin()} has the weight {weights.min():g}", REFIT)
    if abs(total - 1) > 0.05:
        raise FvError(f"its weights sum to {total:g}, not 1", REFIT)
    weights = weights / total if abs(total - 1) > 1e-12 else weights
    variances = spread.diagonal(axis1=1, axis2=2) if spread.ndim == 3 else spread.reshape(len(means), -1)
    for k, column in np.argwhere(variances < 0)[:1]:
        raise FvError(
            f"component {k} has a negative {'variance' if rates is None else 'rate'} in column {column}",
            REFIT,
        )
    if rates is not None:
        return Poisson(weights, rates)
    if spread.ndim == 3:
        return Full(weights, means, spread)
    spherical = spread.ndim == 1 or container.attributes.get("family") == "spherical"
    return (Spherical if spherical else Diagonal)(
        weights, means, np.broadcast_to(variances, means.shape).copy()
    )
