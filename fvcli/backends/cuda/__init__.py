"""The cuda backend: batched PyTorch products. FVCLI_TORCH_DEVICE=cpu runs the same code with no card."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fvcli.backends.base import Backend
from fvcli.backends.cuda.device import choose_device, using
from fvcli.backends.products import Array, Arrays
from fvcli.backends.scorer import Assignment, Scorer
from fvcli.batch import Rows
from fvcli.mixture.base import Mixture
from fvcli.mixture.gaussian import Diagonal, Full
from fvcli.mixture.moments import Moments, total
from fvcli.mixture.poisson import Poisson

# From rows (N, D) to each one's log-density under each component (N, K), in float64.
LogDensities = Callable[[torch.Tensor], torch.Tensor]


class Tensors(Arrays):
    library = torch

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.on_card = self.device.type == "cuda"
        # A card needs long products to fill it, and has the memory. The host's is counted as NumPy's.
        self.held_values = 1 << 24 if self.on_card else Arrays.held_values

    def put(self, array: Array) -> Array:
        if isinstance(array, torch.Tensor):
            return array
        # PyTorch lacks arithmetic on most of NumPy's integers.
        dtype = array.dtype if array.dtype.char in "Befd" else np.float64
        return torch.from_numpy(np.require(array, dtype, ["C", "W", "A"])).to(self.device)

    def put_indices(self, indices: np.ndarray) -> Array:
        return torch.from_numpy(indices).to(self.device)

    def get(self, array: Array) -> np.ndarray:
        return array.cpu().numpy()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return torch.empty(shape, dtype=dtype, device=self.device)


@dataclass(frozen=True)
class CudaBackend(Backend):
    device: str = "cuda"
    name = "cuda"
    runs_on_workers = False

    @classmethod
    def found(cls, double: bool) -> CudaBackend:
        return cls(double, choose_device())

    @property
    def arrays(self) -> Tensors:
        return Tensors(self.device)

    def scorer(self, mixture: Mixture, temperature: float = 1.0) -> Scorer:
        if isinstance(mixture, Diagonal):
            return self.diagonal_scorer(mixture, temperature)
        return DirectScorer(mixture, temperature, self.arrays)

    def dot_products(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
        arrays = self.arrays
        first = arrays.put(left)
        second = first if right is left else arrays.put(right)
        with using(self.device):
            out[:] = arrays.get(first @ second.T)

    def details(self) -> dict[str, str]:
        return {"device": torch.cuda.get_device_name(self.device) if self.arrays.on_card else self.device}

    def cache_room(self, memory: int) -> int:
        return torch.cuda.mem_get_info(self.device)[0] // 2 if self.arrays.on_card else memory

    def keep(self, rows: Rows) -> Rows:
        return Rows(self.arrays.put(rows.values), rows.weights)


class DirectScorer(Scorer):
    """Full covariances and Poisson counts, by their own formulas in float64, all components at once."""

    def __init__(self, mixture: Mixture, temperature: float, arrays: Tensors) -> None:
        super().__init__(mixture, temperature)
        self._arrays = arrays
        self._log_densities = LOG_DENSITIES[mixture.name](mixture, arrays)
        self._log_weights = arrays.put(np.log(mixture.weights))
        # A tile holds every row's offset from every mean.
        self._tile_rows = max(arrays.held_values // mixture.means.size, 16)

    def piece_moments(self, rows: Rows) -> Moments:
        values = self._arrays.put(rows.values)
        weights = self._arrays.put(np.ones(len(values)) if rows.weights is None else rows.weights)
        tiles = zip(values.split(self._tile_rows), weights.split(self._tile_rows), strict=True)
        return total(self._tile_moments(own.double(), own_weights) for own, own_weights in tiles)

    def _tile_moments(self, values: torch.Tensor, weights: torch.Tensor) -> Moments:
        """By two passes, like `Moments.of`."""
        posteriors, likelihoods = self._posteriors(values)
        g = (posteriors * weights[:, None]).T  # (K, N)
        mass = g.sum(dim=1)
        # Measuring from one of the rows makes a constant column's scatter exactly zero.
        origins = values[g.argmax(dim=1)]
        offsets = values - origins[:, None]  # (K, N, D)
        shifts = (g[:, None] @ offsets)[:, 0] / torch.where(mass > 0, mass, 1)[:, None]
        offsets -= shifts[:, None]
        offsets *= g.sqrt()[:, :, None]
        scatter = offsets.mT @ offsets if self.mixture.full else (offsets * offsets).sum(dim=1)
        get = self._arrays.get
        moments = Moments(get(mass), get(origins + shifts), get(scatter))
        return self.mixture.signed(moments, len(values), float(weights @ likelihoods))

    def assign(self, values: np.ndarray) -> Assignment:
        found = []
        for tile in self._arrays.put(values).split(self._tile_rows):
            posteriors, likelihoods = self._posteriors(tile.double())
            found.append((posteriors.argmax(dim=1), posteriors.amax(dim=1), likelihoods))
        return Assignment(*(self._arrays.get(torch.cat(column)) for column in zip(*found, strict=True)))

    def _posteriors(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scores = self._log_densities(values) / self.temperature + self._log_weights
        return scores.softmax(dim=1), scores.logsumexp(dim=1)


def _full_log_densities(mixture: Full, arrays: Tensors) -> LogDensities:
    means = arrays.put(mixture.means)
    inverses = arrays.put(mixture.inverse_cholesky)
    peaks = arrays.put(mixture.log_peaks)

    def log_densities(values: torch.Tensor) -> torch.Tensor:
        z = (values - means[:, None]) @ inverses.mT  # (K, N, D)
        return peaks - (z * z).sum(dim=2).T / 2

    return log_densities


def _poisson_log_densities(mixture: Poisson, arrays: Tensors) -> LogDensities:
    log_rates = arrays.put(mixture.log_rates)
    total_rates = arrays.put(mixture.means.sum(axis=1))

    def log_densities(values: torch.Tensor) -> torch.Tensor:
        return values @ log_rates.T - total_rates - torch.lgamma(values + 1).sum(dim=1, keepdim=True)

    return log_densities


LOG_DENSITIES: dict[str, Callable[[Any, Tensors], LogDensities]] = {
    Full.name: _full_log_densities,
    Poisson.name: _poisson_log_densities,
}
