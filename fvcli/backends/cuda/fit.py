"""A diagonal mixture's moments on the card, by the kernels of kernels.py, where their precision will do."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fvcli.backends.cuda.device import is_card, to_device
from fvcli.backends.diagonal import CHECKED_REACH, centre_of
from fvcli.batch import Rows
from fvcli.mixture.gaussian import LOG_2PI, Diagonal
from fvcli.mixture.moments import Moments

LOG2_E = math.log2(math.e)
MIN_CAPABILITY = (8, 0)  # Triton's own minimum
SEGMENT = 1024  # rows, added in float32 before their sums move to float64
COEFFICIENT_UNIT = 16  # as in kernels.py
# The kernels keep 22 bits of an expanded square, which cancels by a component's reach (see diagonal.py).
MAX_REACH = 2e6  # moves that component's scores by half a nat
MEAN_REACH = 4000  # beyond what the columns alone give: it moves the mean log-likelihood by 0.001


class KernelsFailed(Exception):
    """Triton could not build or start them, as where there is no C compiler for its launcher."""


class Tiles(NamedTuple):
    """The constants with which the kernels are compiled."""

    scoring: dict[str, Any]
    summing: dict[str, Any]
    far: dict[str, Any]

    @classmethod
    def of(cls, components: int, dims: int, rough: bool) -> Tiles:
        # A product takes at least 16 of each.
        score_components = min(max(1 << (components - 1).bit_length(), 16), 128)
        columns = next((width for width in (64, 32) if -dims % width <= dims / 4), 16)  # little padding
        sizes = {"D": dims, "DP": dims + -dims % columns, "KP": components + -components % score_components}
        sums = sizes | {"BD": columns, "SCORE_BK": score_components, "SEGMENT": SEGMENT}
        return cls(
            scoring=sizes | {"BN": 64, "BK": score_components, "BD": min(columns, 32), "ROUGH": rough},
            summing=sums | {"BN": 32, "BK": min(score_components, 64), "ROUGH": rough},
            far=sums | {"BN": 64},
        )


def launch_options(value_bytes: int) -> dict[str, int]:
    """A stage is a tile fetched ahead. Three in float64 would overflow a consumer card's shared memory."""
    return {"num_warps": 4, "num_stages": 3 if value_bytes <= 4 else 2}


def has_kernels(device: str) -> bool:
    """Off a card they run only in Triton's interpreter, for the tests."""
    if not find_spec("triton"):
        return False
    if is_card(device):
        return torch.cuda.get_device_capability(device) >= MIN_CAPABILITY
    return os.environ.get("TRITON_INTERPRET") == "1"


class KernelScorer:
    """Its columns are centred and scaled to unit spread, which keeps them within float16's range."""

    @np.errstate(all="ignore")  # a model that overflows is not `accurate`
    def __init__(self, mixture: Diagonal, device: str, rough: bool = False) -> None:
        self.mixture = mixture
        self._rough = rough
        self._tiles = Tiles.of(mixture.components, mixture.dims, rough)
        self._padded = self._tiles.scoring["KP"], self._tiles.scoring["DP"]
        centre = centre_of(mixture).astype(np.float32)
        scale = (mixture.weights @ (mixture.variances + (mixture.means - centre) ** 2)) ** -0.5
        frame = np.array([centre, scale], np.float32)
        self._centre, self._scale = frame.astype(np.float64)

        # The means and the constants follow the coefficients as rounded, so that the square still cancels.
        coefficients = np.zeros((4, *self._padded), np.float16)
        square = self._round(-LOG2_E / 2 / (mixture.variances * self._scale**2), coefficients[2:])
        variances = -LOG2_E / 2 / square
        linear = self._round(-2 * square * (mixture.means - self._centre) * self._scale, coefficients[:2])
        reaches = (linear / (2 * square)) ** 2 / variances
        peaks = np.log(mixture.weights) - np.log(variances).sum(axis=1) / 2
        reference = mixture.weights @ peaks
        constants = np.full(len(coefficients[0]), -np.inf, np.float32)
        constants[: mixture.components] = LOG2_E * (peaks - reference - reaches.sum(axis=1) / 2)
        # What the scores leave out of a row's log-likelihood.
        self._offset = reference + np.log(self._scale).sum() - mixture.dims * LOG_2PI / 2

        far = np.flatnonzero(reaches.max(axis=1) > CHECKED_REACH)
        self._anchors = np.zeros(mixture.means.shape, np.float32)  # of the sums, in standard units
        self._anchors[far] = (mixture.means[far] - self._centre) * self._scale
        self.accurate = bool(
            reaches.sum(axis=1).max() <= MAX_REACH
            and mixture.weights @ reaches.sum(axis=1) <= MEAN_REACH + 4 * mixture.dims
            and np.isfinite(self._offset)
        )
        self._frame, self._coefficients, self._constants = (
            to_device(array, device) for array in (frame, coefficients, constants)
        )
        self._far = [to_device(array, device) for array in (far, self._anchors)] if len(far) else []

    def _round(self, exact: np.ndarray, halves: np.ndarray) -> np.ndarray:
        """Write `exact` (K, D) to the padded `halves`, and return what the kernels will take it for."""
        high, low = halves[:, : len(exact), : exact.shape[1]]
        high[:] = exact / COEFFICIENT_UNIT
        if not self._rough:
            low[:] = exact / COEFFICIENT_UNIT - high
        return (high.astype(np.float64) + low) * COEFFICIENT_UNIT

    def moments(self, chunks: Iterable[Rows]) -> Moments | None:
        """Of rows and weights on the card, after one wait. None if the rows lie too far from the model."""
        components, dims = self._padded
        summed = self._frame.new_zeros(components * (2 * dims + 1) + 1, dtype=torch.float64)
        count = 0
        for rows in chunks:
            sums, bits = self._sums(rows.values, rows.weights)
            summed[:-1] += sums
            summed[-1] += bits
            count += len(rows.values)
        sums, mass, (bits,) = np.split(summed.cpu().numpy(), [2 * components * dims, -1])
        if not (np.isfinite(sums).all() and np.isfinite(bits)):  # a square overflowed float16
            return None
        mass = mass[: self.mixture.components]
        linear, square = sums.reshape(2, components, dims)[:, : len(mass), : self.mixture.dims]
        standard = Moments.about(self._anchors, mass, linear, square)
        # Rows that lie close together and far from the centre leave no digits for their scatter.
        kept = np.maximum(CHECKED_REACH * standard.scatter.sum(axis=0), 1e-8 * mass.sum())
        if (square.sum(axis=0) > kept).any():
            return None
        moments = Moments(mass, self._centre + standard.mean / self._scale, standard.scatter / self._scale**2)
        return self.mixture.signed(moments, count, bits / LOG2_E + mass.sum() * self._offset)

    def _sums(self, values: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        """In float64: the layout of `sum_kernel`, and the log2 of the rows' likelihood."""
        from fvcli.backends.cuda.kernels import far_kernel, score_kernel, sum_kernel

        scoring, summing, far = self._tiles
        components, dims = self._padded
        count = len(values)
        values = values.contiguous()
        shares = values.new_empty((count, components), dtype=torch.float16 if self._rough else torch.float32)
        tops = self._frame.new_empty((components // scoring["BK"], count))
        totals = self._frame.new_empty(count)
        arrays = values, self._frame, self._coefficients, self._constants, shares, tops, totals
        _launch(score_kernel, math.ceil(count / scoring["BN"]), scoring, *arrays, count)

        factors = tops.sub_(totals).exp2_()
        if weights is not None:
            heaviest = weights.max().clamp_min(torch.finfo(torch.float64).tiny)
            factors *= weights / heaviest  # within float16's range
        sums = self._frame.new_empty((math.ceil(count / SEGMENT), components * (2 * dims + 1)))
        programs = len(sums) * (components // summing["BK"]) * (dims // summing["BD"])
        buffers = values, self._frame, shares, factors, sums
        _launch(sum_kernel, programs, summing, *buffers, count)
        if self._far:
            far_count = len(self._far[0])
            programs = len(sums) * far_count * (dims // far["BD"])
            _launch(far_kernel, programs, far, *buffers, *self._far, count, far_count)
        if weights is None:
            return sums.sum(dim=0, dtype=torch.float64), totals.sum(dtype=torch.float64)
        return sums.sum(dim=0, dtype=torch.float64) * heaviest, weights @ totals.double()


def _launch(kernel: Any, programs: int, constants: dict[str, Any], values: Tensor, *others: Any) -> None:
    try:
        kernel[(programs,)](values, *others, **constants, **launch_options(values.element_size()))
    except Exception as error:  # Triton passes on those of the compiler, the driver and the file system
        raise KernelsFailed(str(error)) from error
