"""Moments and assignments on the card, in float64, for any family."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from fvcli.backends.cuda.device import is_card, to_device, using
from fvcli.backends.cuda.families import Diagonal, family_of
from fvcli.backends.cuda.vectors import Constants
from fvcli.backends.scorer import Assignment, Scorer
from fvcli.batch import Rows
from fvcli.mixture.base import Mixture
from fvcli.mixture.moments import Moments, total

# Values held at once. Every thread may be in a tile, so the card's is no larger than it must be to fill it.
CARD_TILE_VALUES = 1 << 24
CPU_TILE_VALUES = 1 << 19


class CardScorer(Scorer):
    """Rows may be NumPy's, or tensors on the card. Each call waits once, for its result."""

    def __init__(self, mixture: Mixture, temperature: float, device: str, reach: float) -> None:
        super().__init__(mixture, temperature)
        self.device = device
        kind = family_of(mixture)
        with using(device):
            self._family = kind(Constants(**kind.arrays(mixture, reach)).to(device).tensors(), temperature)
        row = self._family.row_values + 3 * mixture.components
        if not isinstance(self._family, Diagonal):
            row += mixture.means.size  # its offset from every mean
        self._tile_rows = max((CARD_TILE_VALUES if is_card(device) else CPU_TILE_VALUES) // row, 16)

    def log_joint(self, values: Tensor) -> Tensor:
        """(N, K): log(weight x density^(1 / temperature)) of rows on the card, all at once."""
        return self._family.log_joint(self._family.terms(values.double()[None]))[0]

    def soft_assign(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with using(self.device):
            scores = torch.cat([self.log_joint(tile) for tile in self._split(values)])
            return scores.softmax(dim=1).cpu().numpy(), scores.logsumexp(dim=1).cpu().numpy()

    def assign(self, values: np.ndarray) -> Assignment:
        with using(self.device):
            found = []
            for tile in self._split(values):
                scores = self.log_joint(tile)
                posteriors = scores.softmax(dim=1)
                best = scores.argmax(dim=1).double()
                found.append(torch.stack([best, posteriors.amax(dim=1), scores.logsumexp(dim=1)]))
            components, best_posteriors, likelihoods = torch.cat(found, dim=1).cpu().numpy()
        return Assignment(components.astype(np.int64), best_posteriors, likelihoods)

    def piece_moments(self, rows: Rows) -> Moments:
        with using(self.device):
            values = self._split(rows.values)
            if rows.weights is None:
                weights = [torch.ones(len(tile), dtype=torch.float64, device=self.device) for tile in values]
            else:
                weights = [tile.double() for tile in self._split(rows.weights)]
            tiles = list(zip(values, weights, strict=True))
            if isinstance(self._family, Diagonal):
                moments, likelihood = self._by_products(self._family, tiles)
            else:
                moments, likelihood = self._by_two_passes(tiles)
        return self.mixture.signed(moments, len(rows.values), likelihood)

    @np.errstate(all="ignore")  # whoever estimates from them reports an overflow
    def _by_products(self, family: Diagonal, tiles: list[tuple[Tensor, Tensor]]) -> tuple[Moments, float]:
        components, dims = self.mixture.means.shape
        sums = family.means.new_zeros((components, 2 * dims + 1))
        likelihood = family.means.new_zeros(())
        for values, weights in tiles:
            terms = family.terms(values.double()[None])
            scores = family.log_joint(terms)
            sums += family.sums(terms, (scores.softmax(dim=2) * weights[:, None])[:, :, None])[0, 0]
            likelihood += weights @ scores[0].logsumexp(dim=1)
        z, z_squared = family.standard_moments(sums)
        offsets, squares = z * family.deviations, z_squared * family.deviations.square()
        *moments, likelihoods = _download([sums[:, -1], offsets, squares, likelihood])
        return Moments.about(self.mixture.means, *moments), float(likelihoods)

    def _by_two_passes(self, tiles: list[tuple[Tensor, Tensor]]) -> tuple[Moments, float]:
        """As `Moments.of`, for each tile."""
        found = []
        for values, weights in tiles:
            values = values.double()
            scores = self.log_joint(values)
            g = (scores.softmax(dim=1) * weights[:, None]).T  # (K, N)
            mass = g.sum(dim=1)
            # Measuring from one of the rows makes a constant column's scatter exactly zero.
            origins = values[g.argmax(dim=1)]
            offsets = values - origins[:, None]  # (K, N, D)
            shifts = (g[:, None] @ offsets)[:, 0] / torch.where(mass > 0, mass, 1)[:, None]
            offsets -= shifts[:, None]
            offsets *= g.sqrt()[:, :, None]
            scatter = offsets.mT @ offsets if self.mixture.full else offsets.square().sum(dim=1)
            found += [mass, origins + shifts, scatter, weights @ scores.logsumexp(dim=1)]
        arrays = _download(found)
        parts = zip(arrays[0::4], arrays[1::4], arrays[2::4], strict=True)
        return total(Moments(*part) for part in parts), float(sum(arrays[3::4]))

    def _split(self, array: np.ndarray | Tensor) -> tuple[Tensor, ...]:
        return to_device(array, self.device).split(self._tile_rows)


def _download(tensors: list[Tensor]) -> list[np.ndarray]:
    """In one copy."""
    flat = torch.cat([tensor.flatten() for tensor in tensors]).cpu().split([t.numel() for t in tensors])
    return [own.numpy().reshape(tensor.shape) for own, tensor in zip(flat, tensors, strict=True)]
