"""A mixture from the arrays of its parameters, as fvcli and other tools store them."""

from __future__ import annotations

import math

import numpy as np

from fvcli.containers.arrays import Container, Stored
from fvcli.containers.recorded import numbers
from fvcli.containers.source import DAMAGED
from fvcli.core.gaussian import Diagonal, Full, Spherical
from fvcli.core.mixture import Mixture
from fvcli.core.poisson import Poisson
from fvcli.errors import FvError, listing
from fvcli.inputs.discover import MEANS, VARIANCES, WEIGHTS

MOST_PARAMETERS = 1 << 28
REFIT = "Fit the model again."


def read_mixture(container: Container, inside: str, centres: bool = False) -> Mixture:
    """With `centres`, a lone (K, D) matrix will do. It is for VLAD, which uses only the means."""
    arrays = container.arrays(inside)
    if centres and len(arrays) == 1 and len(arrays[0].shape) == 2 and arrays[0].size:
        points = _values(container, arrays[0])
        return Diagonal(np.full(len(points), 1 / len(points)), points, np.ones_like(points))
    weights = _parameter(container, arrays, WEIGHTS)
    rates = _parameter(container, arrays, ("rates",))
    means = _parameter(container, arrays, MEANS) if rates is None else rates
    spread = _spread(container, arrays) if rates is None else rates
    if weights is None or means is None or spread is None:
        cause = f"it is not a model: it needs weights, means and variances, and has {listing(arrays)}"
        raise FvError(cause, "Make a model with fit-gmm or mle. Bare centres serve for --preset vlad.")
    weights = _shares(weights.ravel())
    fits = means.ndim == 2 and means.size and len(means) == len(weights)
    # Diagonal, full, one full covariance for all, or spherical.
    square = means.shape[1:] * 2
    if not fits or spread.shape not in (means.shape, (len(means), *square), (1, *square), weights.shape):
        shapes = f"weights {weights.shape}, means {means.shape} and variances {spread.shape}"
        raise FvError(f"its {shapes} do not fit", "Store K weights and K x D means, or in MATLAB D x K.")
    variances = spread.diagonal(axis1=1, axis2=2) if spread.ndim == 3 else spread.reshape(len(means), -1)
    for k, column in np.argwhere(variances < 0)[:1]:
        what = "variance" if rates is None else "rate"
        raise FvError(f"component {k} has a negative {what} in column {column}", REFIT)
    if rates is not None:
        return Poisson(weights, rates)
    if spread.ndim == 3:
        return Full(weights, means, spread)
    family = Spherical if spread.ndim == 1 or container.attributes.get("family") == "spherical" else Diagonal
    return family(weights, means, np.broadcast_to(variances, means.shape).copy())


def _parameter(container: Container, arrays: list[Stored], names: tuple[str, ...]) -> np.ndarray | None:
    """The array with the first of `names` that the file has, in whatever group."""
    for name in names:
        found = [stored for stored in arrays if stored.key.rpartition("/")[2].lower() == name]
        if len(found) > 1:
            raise FvError(f"it holds several models: {listing(s.key for s in found)}", "Choose: FILE::PATH.")
        if found:
            return _values(container, found[0])
    return None


def _values(container: Container, stored: Stored) -> np.ndarray:
    """With the components on the first axis. MATLAB has them on the last."""
    if stored.size > MOST_PARAMETERS:
        raise FvError(f"{stored} claims {stored.size} values; the limit is {MOST_PARAMETERS}", DAMAGED)
    values = numbers(container, stored.key)
    return np.ascontiguousarray(values.T) if container.matlab else values


def _spread(container: Container, arrays: list[Stored]) -> np.ndarray | None:
    """Variances or covariances, from whichever form the file has."""
    # The MSR Identity Toolbox calls its variances sigma. Outside MATLAB, that could as well be deviations.
    spread = _parameter(container, arrays, (*VARIANCES, "sigma") if container.matlab else VARIANCES)
    inverses = _parameter(container, arrays, ("invcov",)) if spread is None else None  # SIDEKIT's
    if inverses is None:
        return spread
    square = inverses.ndim == 3 and inverses.shape[1] == inverses.shape[2]
    least = (np.linalg.eigvalsh(inverses) if square else inverses).min(initial=1)
    if least < np.finfo(np.float64).tiny:
        raise FvError("its invcov is not positive definite", REFIT)
    return np.linalg.inv(inverses) if square else 1 / inverses


def _shares(weights: np.ndarray) -> np.ndarray:
    """The weights, made to sum to 1 where another tool has rounded them."""
    for k in np.flatnonzero(weights <= 0)[:1]:
        raise FvError(f"component {k} has the weight {weights[k]:g}", REFIT)
    total = math.fsum(weights) if weights.max(initial=0) < 1e100 else math.inf
    if abs(total - 1) > 0.05:
        raise FvError(f"its weights sum to {total:g}, not 1", REFIT)
    return weights / total if abs(total - 1) > 1e-12 else weights  # fvcli's own keep their bits
