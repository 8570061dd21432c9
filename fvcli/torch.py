"""The encoder as a PyTorch layer."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor, nn

from fvcli.backends.cuda.vectors import TensorRecipe
from fvcli.backends.products import FLOAT64_REACH
from fvcli.encode.recipe import Recipe
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.io.write.publish import Output
from fvcli.pipeline import Pipeline

__all__ = ["FisherVector"]


class FisherVector(nn.Module):
    """Pools each item's descriptors into the vector that `fvcli encode` gives, differentiably.

    Make one with `load`. It computes in float64, also under autocast, until `.float()` asks for float32.

    Attributes:
        in_features: D, the length of a descriptor.
        out_features: F, the length of a vector.
        columns: the names of a descriptor's values in their order, if the model was fitted on a table.
    """

    def __init__(
        self, recipe: Recipe, trainable: bool = False, reading: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        if trainable and recipe.options.mean:
            raise FvError("the preset mean has no mixture to train", "Leave trainable out.")
        self.recipe = TensorRecipe(recipe, FLOAT64_REACH, trainable)
        self.in_features = recipe.model.input_dims
        self.out_features = recipe.length
        self.columns = recipe.model.columns
        self._needs_positions = recipe.row_model.preprocess.positions or any(
            level != (1, 1) for level in recipe.options.pyramid
        )
        reading = reading or {}
        self._drop_rows: int = reading.get("drop_rows") or 0
        self._grid: tuple[int, int] | None = tuple(reading["grid"]) if reading.get("grid") else None
        self._needs_weights = bool(reading.get("weights"))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, trainable: bool = False, **options: Any) -> FisherVector:
        """From any file that `fvcli encode -m` takes, with the recipe that the file holds.

        Args:
            path: a model, or the vectors, codes or classifier that were made with one.
            trainable: whether the mixture's weights, means and spreads are parameters.
            **options: encode's vector options, as they are typed: `preset="vlad"`, `pyramid="1x1,2x2"`.
        """
        with Job(Output("-")) as job:
            pipeline = Pipeline.load(job.files, os.fspath(path), centres=options.get("preset") == "vlad")
            pipeline = pipeline.overridden(**options)
            return cls(pipeline.encoder(job).recipe, trainable, pipeline.rows.settings("reading"))

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """(B, F), in float64 if `x` is, and otherwise in float32.

        Args:
            x: (B, N, D) descriptors, or (B, H, W, D) feature maps, whose cells give the positions.
            mask: (B, N) or (B, H, W), true for real rows. The others may hold anything.
            weights: of the same shape, and none below zero.
            positions: (B, N, 2), each row's x and y from 0 to 1, for a pyramid or a model with positions.
        """
        self._check(x, mask, weights, positions)
        grid = (x.shape[1], x.shape[2]) if x.ndim == 4 else self._grid
        if positions is None and grid and self._needs_positions:
            positions = _cell_middles(grid, 0 if x.ndim == 4 else self._drop_rows, x).expand(len(x), -1, -1)
        if weights is None:
            weights = x.new_ones(x.shape[:-1])
        if mask is not None:
            # Multiplying by zero would not get rid of a NaN, in the vector or in the gradient.
            mask = mask.bool()
            x = torch.where(mask[..., None], x, 0)
            weights = torch.where(mask, weights, 0)
        real = slice(self._drop_rows, None)
        if positions is not None:
            positions = positions.flatten(1, -2)[:, real].nan_to_num()
        with torch.autocast(x.device.type, enabled=False):
            family = self.recipe.family()
            sums = self.recipe.sums(family, x.flatten(1, -2)[:, real], weights.flatten(1)[:, real], positions)
            vectors = self.recipe.vectors(family, sums)
        return vectors.to(torch.float64 if x.dtype == torch.float64 else torch.float32)

    def mixture(self) -> dict[str, Tensor]:
        """The mixture as it is now, under the names that a model's file gives its arrays."""
        return self.recipe.family().parameters()

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def _check(
        self, x: Tensor, mask: Tensor | None, weights: Tensor | None, positions: Tensor | None
    ) -> None:
        """Shapes only: looking at values would make the host wait for the card."""
        if x.ndim not in (3, 4) or x.shape[-1] != self.in_features:
            cause = f"x is {tuple(x.shape)}, and the model takes (B, N, {self.in_features})"
            raise FvError(cause, "Put each descriptor's values last. Give one item as x[None].")
        rows = tuple(x.shape[:-1])
        for name, given, shape in [
            ("mask", mask, rows),
            ("weights", weights, rows),
            ("positions", positions, (*rows, 2)),
        ]:
            if given is not None and tuple(given.shape) != shape:
                raise FvError(f"{name} is {tuple(given.shape)}, and x needs {shape}")
        if self._needs_weights and weights is None:
            raise FvError("the file's items had a weight for each row", "Give weights, which may be ones.")
        if self._needs_positions and positions is None and x.ndim == 3:
            if not self._grid:
                raise FvError(
                    "these vectors need each row's position", "Give positions, or x as (B, H, W, D)."
                )
            if x.shape[1] - self._drop_rows != self._grid[0] * self._grid[1]:
                cause = f"{x.shape[1] - self._drop_rows} rows do not fill the file's grid, {self._grid}"
                raise FvError(cause, "Give positions.")


def _cell_middles(grid: tuple[int, int], leading: int, like: Tensor) -> Tensor:
    """(leading + H W, 2): x and y from 0 to 1 in reading order, after some rows that will be dropped."""
    height, width = grid
    cells = torch.arange(-leading, height * width, device=like.device)
    # Float32 could put a middle that lies on a pyramid's border on its other side.
    dtype = torch.float32 if like.device.type == "mps" else torch.float64
    return torch.stack(
        [((cells % width).to(dtype) + 0.5) / width, ((cells // width).to(dtype) + 0.5) / height], dim=1
    )
