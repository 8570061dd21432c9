"""From an item's summed score to its vector: parts, information, pooling, power and norm."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from fvcli.batch import Rows
from fvcli.encode.options import VectorOptions
from fvcli.errors import FvError
from fvcli.mixture.base import Mixture
from fvcli.mixture.gaussian import Diagonal
from fvcli.mixture.model import Model
from fvcli.mixture.softening import Softening

NEGLIGIBLE = 1e-9


@dataclass(frozen=True)
class Recipe:
    model: Model
    options: VectorOptions
    whitener: np.ndarray | None = None  # C^(-1/2) of the exact or empirical information, or its diagonal
    reference: str = ""  # the fingerprint of the rows behind the empirical information

    def __post_init__(self) -> None:
        if not self.cell_length:
            raise FvError(f"a {self.model.mixture.name} model has no variances part", "Change --parts.")

    @property
    def softening(self) -> Softening | None:
        return self.model.softening if self.options.soften else None

    @cached_property
    def row_model(self) -> Model:
        """The model that prepares and takes the rows. The plain mean leaves them as they were read."""
        if not self.options.mean:
            return self.model
        shape = (1, self.model.input_dims)
        return Model(Diagonal(np.ones(1), np.zeros(shape), np.ones(shape)))

    @cached_property
    def mixture(self) -> Mixture:
        """The one whose posteriors and score make the vector."""
        return self.softening.widened(self.model.mixture) if self.softening else self.row_model.mixture

    @property
    def temperature(self) -> float:
        return float(self.options.temperature or (self.softening.temperature if self.softening else 1))

    @property
    def mean_share(self) -> float:
        """What `add_mean` gives the item's mean. Only a vector of unit length with a means part has room."""
        room = self.options.norm != "none" and "means" in self.options.parts
        return self.softening.mean_share if self.softening and room else 0.0

    @property
    def magnifies_errors(self) -> bool:
        """Whether float32 would miss the promise for nearly every item, so that it is not worth a try."""
        options = self.options
        # Without the weights part, a component that the item barely touches is all error, and is scaled to 1.
        scales_components = options.norm == "intra" and "weights" not in options.parts
        # A posterior of 2^-29 is left out. Its square root is 4e-5, but its cube root is 1e-3.
        return self.whitener is not None or scales_components or options.power < 0.5

    @property
    def recorded(self) -> dict[str, Any]:
        """As a file holds it. Vectors of one model mix if this is the same."""
        return self.options.recorded() | {
            "temperature": self.temperature,
            "softening": self.softening.fingerprint if self.softening else "",
            "reference": self.reference,
        }

    @cached_property
    def _parts(self) -> list[slice]:
        """Where each chosen part lies in the whole score."""
        sizes = self.mixture.part_sizes
        ends = dict(zip(sizes, accumulate(sizes.values()), strict=True))
        return [slice(ends[part] - sizes[part], ends[part]) for part in self.options.parts]

    @cached_property
    def signs(self) -> np.ndarray | None:
        """A factor for each entry of the whole score: 0 for a constant column, -1 where a preset negates."""
        if not (self.row_model.constant or self.options.negate_variances):
            return None
        k = self.mixture.components
        constant = np.isin(np.arange(self.mixture.dims), self.row_model.constant)
        spreads = ~self.mixture.spread_entries(constant) * (-1 if self.options.negate_variances else 1)
        return np.concatenate([np.ones(k), np.tile(~constant, k), np.tile(spreads, k)]).astype(np.float32)

    @cached_property
    def owners(self) -> np.ndarray:
        """(cell_length,): the component of each entry of a cell's vector."""
        k = self.mixture.components
        return np.concatenate([np.arange(k).repeat((part.stop - part.start) // k) for part in self._parts])

    @cached_property
    def cell_length(self) -> int:
        return sum(part.stop - part.start for part in self._parts)

    @cached_property
    def length(self) -> int:
        return self.options.cells * self.cell_length

    def select(self, scores: np.ndarray) -> np.ndarray:
        """The chosen parts of whole scores (..., F), in a new array."""
        scores = scores if self.signs is None else scores * self.signs
        return np.concatenate([scores[..., part] for part in self._parts], axis=-1)

    def cells(self, rows: Rows) -> list[Rows]:
        """The rows of each cell of the pyramid: level by level, then row by row."""
        cells = []
        for down, across in self.options.pyramid:
            if down * across == 1:
                cells.append(rows)
                continue
            assert rows.positions is not None
            # A position of exactly 1 belongs to the last cell.
            x, y = np.minimum((rows.positions * (across, down)).astype(int), (across - 1, down - 1)).T
            cells += [rows.take(y * across + x == cell) for cell in range(down * across)]
        return cells

    def finish_cell(self, score: np.ndarray, total: float) -> np.ndarray:
        """One cell's part of the vector, from its rows' summed closed-form score (F,) and total weight.

        It runs again on a perturbed score, to estimate the error, so it must leave `score` as it is.
        `join_cells` and `add_mean` come after it.
        """
        options = self.options
        if options.information == "identity" and not options.sums_offsets:
            score = self.mixture.gradient(score)
        cell = self.select(score)
        if self.whitener is not None:
            cell = cell @ self.whitener if self.whitener.ndim == 2 else cell * self.whitener
        if options.pool == "mean" and total > 0:
            cell *= 1 / float(total)
        if options.power != 1:
            signed_power(cell, options.power)
        if options.norm == "intra":
            lengths = np.sqrt(np.bincount(self.owners, np.square(cell, dtype=np.float64)))
            # A component at the level of rounding errors must not be blown up to length 1.
            cell /= np.where(lengths > NEGLIGIBLE * lengths.max(), lengths, np.inf)[self.owners]
        if options.norm != "none":
            normalise(cell)
        return cell

    def join_cells(self, vector: np.ndarray) -> None:
        """Finish, in place, the `vector` that holds the finished cells end to end."""
        if self.options.norm != "none" and self.options.cells > 1:
            normalise(vector)

    def add_mean(self, vector: np.ndarray, mean: np.ndarray) -> None:
        """Mix the `mean` (D,) of an item's prepared rows into its finished `vector`, in place.

        In the means part of every cell, component k gets the mean's direction from the model's centre, times
        sqrt(w_k). The weights sum to 1, so the K copies are as long as one, and the vector keeps its layout.
        """
        centre, inverse_scales = self.mean_frame
        direction = (mean - centre) * inverse_scales
        normalise(direction)
        copies = np.outer(self.mean_factors, direction).ravel()
        self._means_parts(vector)[...] += copies.astype(vector.dtype)
        vector /= float(np.linalg.norm(vector)) or 1.0

    def _means_parts(self, vector: np.ndarray) -> np.ndarray:
        """A view (cells, K D) of `vector`."""
        start = self.mixture.components if "weights" in self.options.parts else 0
        return vector.reshape(self.options.cells, -1)[:, start : start + self.mixture.means.size]

    @cached_property
    def mean_factors(self) -> np.ndarray:
        """(K,): how much of the mean's direction each component gets."""
        # The vector is scaled back to unit length at the end, so only the ratio of the shares matters.
        ratio = self.mean_share / (1 - self.mean_share)
        return np.sqrt(self.mixture.weights * ratio / self.options.cells)

    @cached_property
    def mean_frame(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre (D,) from which an item's mean is measured, and 1 over each column's unit (D,)."""
        assert self.softening
        mixture = self.model.mixture
        inverse_scales = self.softening.scales(mixture) ** -0.5
        inverse_scales[list(self.model.constant)] = 0
        return mixture.weights @ mixture.means, inverse_scales


def signed_power(values: np.ndarray, power: float) -> None:
    """sign(x) |x|^power, in place. It keeps the sign bits, which is many times faster than copysign."""
    sizes = np.abs(values)
    bits = values.view(f"u{values.itemsize}")
    bits ^= sizes.view(bits.dtype)  # only the signs are left
    sizes **= power
    bits |= sizes.view(bits.dtype)


def normalise(vector: np.ndarray) -> None:
    """Scale to unit length in place. Zeros stay zeros."""
    squared = float(vector @ vector)
    if not 1e-20 < squared < 1e30 and vector.any():  # the squares may have left float32's range
        vector /= np.abs(vector).max()
        squared = float(vector @ vector)
    vector *= 1 / np.sqrt(squared or 1).item()
