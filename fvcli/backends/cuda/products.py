"""Products of vectors on a card: tiles of a kernel, each row's highest scores, and the passes of a PCA.

Copies and products are queued, and nothing waits for the card until a result is wanted. So the host reads
the next vectors while the card multiplies the last ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fvcli.backends.cuda.device import is_card, to_device, using

# Of one side of a tile. These are fixed, so that the bits do not follow the card's free memory.
MAX_SIDE = 8192  # vectors
MAX_SIDE_BYTES = 1 << 31
HOST_SHRINK = 8  # PyTorch's CPU device works in the host's memory, with sides this many times shorter


def upload(array: np.ndarray, device: str) -> Tensor:
    """In its own type, so that small codes cross the bus small. It does not wait for the copy."""
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        return upload(array.T, device).T
    tensor = to_device(array, "cpu")
    return tensor.pin_memory().to(device, non_blocking=True) if is_card(device) else tensor


@dataclass(frozen=True)
class Card:
    device: str
    dtype: np.dtype  # to compute in

    def side(self, length: int) -> int:
        """How many vectors of that length make a side of a tile."""
        most = min(MAX_SIDE, MAX_SIDE_BYTES // (length * self.dtype.itemsize))
        return max(most if is_card(self.device) else min(MAX_SIDE // HOST_SHRINK, most // HOST_SHRINK**2), 1)

    def host_bytes(self, count: int, length: int) -> int:
        """What the tiles of `count` vectors take of the host's memory."""
        side = min(self.side(length), count)
        return 0 if is_card(self.device) else side * (3 * length + 6 * side) * self.dtype.itemsize

    def load(self, pieces: Iterator[np.ndarray], count: int, length: int) -> Tensor:
        """(count, length), from as many of the `pieces` as that takes."""
        with using(self.device):
            dtype = torch.float64 if self.dtype == np.float64 else torch.float32
            vectors = torch.empty((count, length), dtype=dtype, device=self.device)
            start = 0
            while start < count:
                piece = next(pieces)
                vectors[start : start + len(piece)] = upload(piece, self.device)
                start += len(piece)
            return vectors

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        with using(self.device):
            tile = left @ right.T
            # The two halves of a square may be summed in different orders.
            return tile.triu() + tile.triu(1).T if left is right else tile

    def download(self, values: Tensor) -> np.ndarray:
        with using(self.device):
            return values.cpu().numpy()

    def highest(
        self, queries: Tensor, sides: Iterator[Tensor], count: int
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Each query's `count` highest scores with the vectors of all the `sides`, and their columns.

        Ties go to the earlier column. A vector of zeros scores -inf, and the column of such a score is -1.
        The result is None if a product is not finite.
        """
        with using(self.device):
            best = queries.new_full((len(queries), count), -torch.inf)
            columns = torch.full_like(best, -1, dtype=torch.int64)
            finite = torch.ones((), dtype=torch.bool, device=self.device)
            start = 0
            for side in sides:
                scores = queries @ side.T
                finite &= torch.stack(scores.aminmax()).isfinite().all()
                scores.masked_fill_(~side.any(dim=1), -torch.inf)
                places = _earliest_highest(scores, min(count, len(side)))
                # The sort is stable, and the earlier columns come first.
                joined = torch.cat([best, scores.gather(1, places)], dim=1)
                best, order = (part[:, :count] for part in joined.sort(dim=1, descending=True, stable=True))
                columns = torch.cat([columns, places + start], dim=1).gather(1, order)
                start += len(side)
            best = best.masked_fill(~queries.any(dim=1, keepdim=True), -torch.inf)
            columns = columns.masked_fill(best.isneginf(), -1)
            return (best.cpu().numpy(), columns.cpu().numpy()) if finite else None


def _earliest_highest(scores: Tensor, count: int) -> Tensor:
    """(rows, count): the rising columns of each row's highest scores. topk alone breaks ties as it likes."""
    least = scores.topk(count, dim=1).values[:, -1:]
    width = scores.shape[1]
    earliness = torch.arange(width, 0, -1, dtype=torch.int32, device=scores.device)
    priority = (earliness * (scores == least)).masked_fill_(scores > least, width + 1)
    return priority.topk(count, dim=1, sorted=False).indices.sort(dim=1).values


class CardMatrix:
    """A tall matrix A, in strips of whole rows. It stays on the card between passes if there is room."""

    def __init__(
        self, device: str, shape: tuple[int, int], tiles: Callable[[np.dtype], Iterator[np.ndarray]]
    ) -> None:
        """`tiles` reads A in a type: each strip from left to right, and the strips from the top."""
        self._device = device
        self._shape = shape
        self._tiles = tiles
        self._kept: dict[np.dtype, list[Tensor]] = {}

    def square(self) -> np.ndarray:
        """A'A, in float64."""
        with using(self._device):
            width = self._shape[1]
            square = torch.zeros((width, width), dtype=torch.float64, device=self._device)
            for strip in self._read(np.dtype("f8")):
                square.addmm_(strip.T, strip)
            return square.cpu().numpy()

    def square_times(self, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the basis Q, A'AQ in its type and Q'A'AQ in float64."""
        with using(self._device):
            on_card = upload(basis, self._device)
            product = torch.zeros_like(on_card)
            square = on_card.new_zeros((basis.shape[1], basis.shape[1]), dtype=torch.float64)
            for strip in self._strips(basis.dtype):
                inner = strip @ on_card
                product.addmm_(strip.T, inner)
                square.addmm_(inner.double().T, inner.double())
            return product.cpu().numpy(), square.cpu().numpy()

    def times(self, matrix: np.ndarray) -> Iterator[np.ndarray]:
        """A @ matrix, a strip at a time."""
        with using(self._device):
            on_card = upload(matrix, self._device)
        strips = self._read(matrix.dtype)
        while True:
            with using(self._device):  # which must not stay in force while the caller works
                strip = next(strips, None)
                if strip is None:
                    return
                product = (strip @ on_card).cpu().numpy()
            yield product

    def orthonormal(self, matrix: np.ndarray) -> np.ndarray:
        with using(self._device):
            return torch.linalg.qr(upload(matrix, self._device)).Q.cpu().numpy()

    def _strips(self, dtype: np.dtype) -> Iterator[Tensor]:
        if dtype not in self._kept and self._shape[0] * self._shape[1] * dtype.itemsize < self._room():
            self._kept[dtype] = list(self._read(dtype))
        return iter(self._kept[dtype]) if dtype in self._kept else self._read(dtype)

    def _room(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0] // 2 if is_card(self._device) else 0

    def _read(self, dtype: np.dtype) -> Iterator[Tensor]:
        parts: list[Tensor] = []
        for tile in self._tiles(dtype):
            parts.append(upload(tile, self._device))
            if sum(part.shape[1] for part in parts) == self._shape[1]:
                yield torch.cat(parts, dim=1)
                parts = []
