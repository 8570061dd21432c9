"""A diagonal mixture, laid out for the C kernel. kernel.h has the same names, and defines the words."""

from __future__ import annotations

import math

import numpy as np

from fvcli.backends.diagonal import EPSILON, centre_of, near_origin, origin_of, scale_of
from fvcli.mixture.gaussian import Diagonal
from fvcli.mixture.preprocess import Preprocess

PANEL = 16  # as in kernel.h
STEP = 4  # as in kernel.h
UNIT = 32000  # as in kernel.h
DEPTH = 128  # as in kernel_dense.h
CACHE_LINE = 64
LOG2_E = math.log2(math.e)
# Subtracting an origin rounds. The sparse method cancels nothing, so it leaves most columns as they are.
SPARSE_FAR = 4
# A kept pair costs the sparse method about three times what a pair costs the dense one, and its screen
# costs a quarter. So the two are even when a quarter of the pairs are kept.
DENSE_SHARE = 0.25
KEPT_NATS = 16  # a component this far under a row's best is still kept for many such rows
PROBES = 16


def layout_for(mixture: Diagonal, temperature: float, instruction_set: int) -> Layout:
    """For the faster method. The choice depends on the model alone, so no result depends on the blocks."""
    if kept_share(mixture, temperature) >= DENSE_SHARE and near_origin(mixture, temperature):
        return DenseLayout(mixture, temperature, instruction_set)
    return SparseLayout(mixture, temperature, instruction_set)


def kept_share(mixture: Diagonal, temperature: float) -> float:
    """Roughly what share of the pairs would pass the screen, for rows drawn from the mixture.

    Under component k, a row of component j has an expected log-density of
    peak_k - sum of ((mean_j - mean_k)^2 + variance_j) / (2 variance_k), which expands to a product.
    """
    probes = slice(None, None, math.ceil(mixture.components / PROBES))
    means = mixture.means - centre_of(mixture)
    precisions = 1 / mixture.variances
    weighted = means * precisions
    squares = (means[probes] ** 2 + mixture.variances[probes]) @ precisions.T
    distances = squares - 2 * means[probes] @ weighted.T + _dots(means, weighted)
    scores = (mixture.log_peaks - distances / 2) / temperature + np.log(mixture.weights)
    kept = scores > scores.max(axis=1, keepdims=True) - KEPT_NATS
    return float(np.average(kept.mean(axis=1), weights=mixture.weights[probes]))


class Layout:
    """What both methods need. Subclasses give the origin, and the anchors (K, D) as offsets from it."""

    dense: bool
    rounding: float  # of a distance, in units of EPSILON. It grows with the root of the terms in one sum.

    def __init__(
        self,
        mixture: Diagonal,
        temperature: float,
        instruction_set: int,
        origin: np.ndarray,
        anchors: np.ndarray,
    ) -> None:
        self.components = mixture.components
        self.dims = mixture.dims
        self.temperature = temperature
        self.instruction_set = instruction_set
        self.origin = _padded(origin)
        self.anchors = origin.astype(np.float64) + anchors
        self.root_weights = np.sqrt(mixture.weights)
        # A peak is a component's score at its mean. Measuring it from the others' keeps the data's units
        # out of the rounding.
        peaks = mixture.log_peaks / temperature + np.log(mixture.weights)
        self.reference = float(mixture.weights @ peaks)
        self.peaks = _padded((peaks - self.reference) * LOG2_E, fill=-np.inf)
        # What turns sums about the anchors into sums about the means, in deviations.
        means = mixture.means - origin
        inverses = 1 / mixture.deviations
        self.standard = _pairs((anchors - means) * inverses, inverses)
        # How far rounding to float32 moves a component's mean, or a row near it, in its deviations.
        self.blurs = (EPSILON / 2 * _root_mean_squares(means * inverses)).astype(np.float32)
        # Zero does not round. SIFT's flat patches are all zeros, and get a component whose mean is zero.
        from_zero = _root_mean_squares(mixture.means * inverses)
        self.row_blurs = np.minimum(self.blurs, from_zero).astype(np.float32)
        self.first_mean = _padded(means[0])  # every component has this in a column that never varied


class DenseLayout(Layout):
    """score = peak - sum of (a x - b)^2, and the sums are about the origin."""

    dense = True

    def __init__(self, mixture: Diagonal, temperature: float, instruction_set: int) -> None:
        origin = origin_of(mixture).astype(np.float32)
        super().__init__(mixture, temperature, instruction_set, origin, np.zeros_like(mixture.means))
        self.rounding = 2 + math.sqrt(min(mixture.dims, DEPTH)) / 3
        a = math.sqrt(LOG2_E / (2 * temperature)) / mixture.deviations
        b = a * (mixture.means - origin)
        self.panels = _in_panels(np.stack([a, b], axis=2).astype(np.float32))


class SparseLayout(Layout):
    """score = peak - sum of precision (x - anchor)^2, and the sums are about those anchors.

    The screen expands that square. With u = (x - centre) scale, and m and p a component's mean and
    precision in those units,

        score = peak - sum of p m^2  +  (2 m p / balance, -p) . (u balance, u^2)

    The first two terms are the *base*. The first vector, scaled to UNIT, is the component's *coefficients*.
    """

    dense = False
    balance = 2.0  # makes a typical row's linear terms as long as its squares, which tightens the bounds

    def __init__(self, mixture: Diagonal, temperature: float, instruction_set: int) -> None:
        origin = origin_of(mixture, far=SPARSE_FAR).astype(np.float32)
        means = mixture.means - origin
        anchors = means.astype(np.float32)
        super().__init__(mixture, temperature, instruction_set, origin, anchors)
        self.rounding = 2 + math.sqrt(mixture.dims) / 16
        precisions = LOG2_E / (2 * temperature) / mixture.variances
        self.gaussians = _pairs(anchors, precisions)

        centre = (centre_of(mixture) - origin).astype(np.float32)
        scale = scale_of(mixture).astype(np.float32)
        self.centre = _padded(centre)
        self.scale = _padded(scale)
        m = (means - centre) * scale
        p = precisions * scale.astype(np.float64) ** -2
        linear = m * p
        self.bases = _padded(self.peaks[: self.components] - _dots(linear, m), fill=-np.inf)
        linear *= 2 / self.balance
        lengths = np.sqrt(_dots(linear, linear) + _dots(p, p)) / UNIT
        self.lengths = _padded(lengths)
        pairs = np.zeros((self.components, self.dims + -self.dims % STEP, 2), np.int16)
        pairs[:, : self.dims, 0] = np.rint(linear * (1 / lengths[:, None]))
        pairs[:, : self.dims, 1] = np.rint(p * (-1 / lengths[:, None]))
        self.coefficients = _in_panels(pairs.view(np.int32)[:, :, 0])


class Steps:
    """The root and the PCA of a Preprocess, for rows of `input_dims` columns."""

    def __init__(self, preprocess: Preprocess, input_dims: int, instruction_set: int) -> None:
        projection, origin = preprocess.projection, preprocess.origin
        self.preprocess = preprocess
        self.instruction_set = instruction_set
        self.input_dims = input_dims
        self.dims = input_dims if projection is None else len(projection)
        self.root = preprocess.root
        self.centres = origin is not None and origin.any()
        self.origin = None if origin is None else np.ascontiguousarray(origin, np.float64)
        self.projects = projection is not None
        self.axes = None if projection is None else _in_panels(projection.astype(np.float32))


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("kd,kd->k", a, b)


def _root_mean_squares(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(_dots(rows, rows) / rows.shape[1])


def _pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Two arrays (K, D) as (K, 2, D'), in float32."""
    components, dims = first.shape
    result = _aligned((components, 2, dims + -dims % PANEL), np.dtype(np.float32))
    result[:, 0, :dims] = first
    result[:, 1, :dims] = second
    return result


def _padded(array: np.ndarray, fill: float = 0) -> np.ndarray:
    """In float32, with its last axis padded to a multiple of PANEL."""
    *lead, length = array.shape
    result = _aligned((*lead, length + -length % PANEL), np.dtype(np.float32))
    result[..., :length] = array
    result[..., length:] = fill
    return result


def _in_panels(array: np.ndarray) -> np.ndarray:
    """(K, ...) as (K' / PANEL, the rest, PANEL): a vector then holds neighbouring components."""
    count = math.ceil(len(array) / PANEL)
    padded = np.zeros((count * PANEL, array[0].size), array.dtype)
    padded[: len(array)] = array.reshape(len(array), -1)
    panels = _aligned((count, array[0].size, PANEL), array.dtype)
    panels[:] = padded.reshape(count, PANEL, -1).swapaxes(1, 2)
    return panels


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)
