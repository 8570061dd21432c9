"""A recipe in plain, differentiable PyTorch: the card's encode, and the inside of fvcli.torch.FisherVector.

It follows encode/recipe.py step by step. Nothing here looks at a tensor's values, so the host never waits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fvcli.backends.cuda.families import Family, Nearest, Tensors, family_of
from fvcli.encode.recipe import NEGLIGIBLE, Recipe
from fvcli.mixture.preprocess import Preprocess


class TileSums(NamedTuple):
    """For each of B tiles. Those of one item add."""

    cells: Tensor  # (B, C, K, W): see families.py
    rows: Tensor  # (B, D): of the weighted rows
    weight: Tensor  # (B, 1)


class Constants(nn.Module):
    """Arrays that move with their module. They are in its state, so a checkpoint holds the whole model."""

    def __init__(self, **arrays: np.ndarray | None) -> None:
        super().__init__()
        self.names = tuple(arrays)
        for name, array in arrays.items():
            own = (
                None
                if array is None
                else np.array(array, "i8" if array.dtype.kind == "i" else "f8", order="C")
            )
            self.register_buffer(name, None if own is None else torch.from_numpy(own))

    def tensors(self) -> Tensors:
        return {name: getattr(self, name) for name in self.names if getattr(self, name) is not None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Constants:
        """A network around it may be cast to 16 bits. That would ruin a mixture, so these only move."""

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return tensor.to(converted.device) if converted.itemsize < 4 else converted

        return super()._apply(convert, recurse)


class Preprocessor(nn.Module):
    """`Preprocess.apply`, for rows (..., D) of any type."""

    def __init__(self, steps: Preprocess) -> None:
        super().__init__()
        self.arcsinh = steps.arcsinh
        self.root = steps.root
        self.positions = steps.positions
        centred = steps.origin is not None and steps.origin.any()
        self.pca = Constants(projection=steps.projection, origin=steps.origin if centred else None)

    def forward(
        self, x: Tensor, positions: Tensor | None = None, dtype: torch.dtype = torch.float64
    ) -> Tensor:
        x = x.to(dtype)
        pca = self.pca.tensors()
        if self.arcsinh:
            x = torch.asinh(x / self.arcsinh)
        if self.root:
            x = signed_power(_divided(x, torch.linalg.vector_norm(x, ord=1, dim=-1, keepdim=True)), 0.5)
        if "origin" in pca:
            x = x - pca["origin"].to(dtype)
        if "projection" in pca:
            x = x @ pca["projection"].to(dtype).T
        if self.positions:
            assert positions is not None
            x = torch.cat([x, (positions - 0.5).to(dtype)], dim=-1)
        return x


def preprocessor(steps: Preprocess, device: str) -> Preprocessor:
    return Preprocessor(steps).to(device)


class TensorRecipe(nn.Module):
    """Rows go through `sums`, and the sums of each item through `vectors`. Both take the `family()`."""

    def __init__(self, recipe: Recipe, reach: float, trainable: bool = False) -> None:
        super().__init__()
        model = recipe.row_model
        mixture = recipe.mixture
        self.options = recipe.options
        self.temperature = recipe.temperature
        self.kind = Nearest if recipe.options.sums_offsets else family_of(mixture)
        self.preprocess = Preprocessor(model.preprocess)
        self.mixture = Constants(**self.kind.arrays(mixture, reach))
        shapes = self.kind.step_shapes(self.mixture.tensors()) if trainable else {}
        self.steps = nn.ParameterDict({name: torch.zeros(shape).double() for name, shape in shapes.items()})

        arrays = {"whitener": recipe.whitener}
        if model.constant:
            arrays["constant"] = np.array(model.constant)
            arrays["constant_values"] = model.mixture.means[0, model.constant]
        if recipe.signs is not None:
            arrays["signs"] = recipe.select(np.ones(mixture.length))
        if recipe.mean_share:
            arrays["mean_centre"], arrays["mean_scales"] = recipe.mean_frame
            arrays["mean_factors"] = recipe.mean_factors
        self.constants = Constants(**arrays)
        # How many entries of a cell's vector each component has, in each part.
        self.widths = [mixture.part_sizes[part] // mixture.components for part in recipe.options.parts]

    def family(self) -> Family:
        """The mixture as it is now, after any training."""
        tensors = self.mixture.tensors()
        if len(self.steps):
            dtype = tensors["means"].dtype
            tensors = self.kind.moved(tensors, {name: step.to(dtype) for name, step in self.steps.items()})
        return self.kind(tensors, self.temperature)

    def sums(self, family: Family, x: Tensor, weights: Tensor, positions: Tensor | None) -> TileSums:
        """Of raw rows (B, T, D), with `weights` (B, T) that are 0 for padding, and positions (B, T, 2)."""
        constants = self.constants.tensors()
        x = self.preprocess(x, positions, family.means.dtype)
        weights = weights.to(x.dtype)
        if "constant" in constants:
            usual = constants["constant_values"].to(x.dtype).expand(*x.shape[:-1], -1)
            x = x.index_copy(-1, constants["constant"], usual)
        terms = family.terms(x)
        g = family.posteriors(terms)[:, :, None] * self._cell_weights(weights, positions)[..., None]
        return TileSums(family.sums(terms, g), (weights[:, None] @ x)[:, 0], weights.sum(dim=1, keepdim=True))

    def vectors(self, family: Family, sums: TileSums) -> Tensor:
        """(S, length), from the sums of S items."""
        options = self.options
        constants = {name: tensor.to(sums.cells.dtype) for name, tensor in self.constants.tensors().items()}
        parts = self.score_parts(family, sums.cells, gradient=options.information == "identity")
        cells = torch.cat([parts[name].flatten(2) for name in options.parts], dim=2)  # (S, C, cell length)
        if "signs" in constants:
            cells = cells * constants["signs"]
        if "whitener" in constants:
            whitener = constants["whitener"]
            cells = cells @ whitener if whitener.ndim == 2 else cells * whitener
        if options.pool == "mean":
            cells = _divided(cells, sums.cells[..., -1].sum(dim=2, keepdim=True))
        if options.power != 1:
            cells = signed_power(cells, options.power)
        if options.norm == "intra":
            cells = self._components_normalised(cells)
        if options.norm != "none":
            cells = normalised(cells)
            if options.cells > 1:
                cells = normalised(cells.flatten(1)).view_as(cells)
        if "mean_factors" not in constants:
            return cells.flatten(1)
        # As `Recipe.add_mean`. An item with no rows has no mean, and keeps its zeros.
        offsets = _divided(sums.rows - sums.weight * constants["mean_centre"], sums.weight)
        copies = constants["mean_factors"][:, None] * normalised(offsets * constants["mean_scales"])[:, None]
        before = family.means.shape[0] if "weights" in options.parts else 0
        after = cells.shape[2] - before - family.means.numel()
        return normalised((cells + nn.functional.pad(copies.flatten(1), (before, after))[:, None]).flatten(1))

    def score_parts(self, family: Family, sums: Tensor, gradient: bool = False) -> Tensors:
        """`Mixture.score` or `Mixture.gradient`, as parts (..., K, width), from `sums` (..., K, W)."""
        mass = sums[..., -1:]
        weights = family.weights[:, None]
        surplus = mass - mass.sum(dim=-2, keepdim=True) * weights
        means, spreads = family.standard_sums(sums)
        if gradient:
            means, spreads = family.to_gradient(means, spreads)
            return {"weights": surplus, "means": means, "variances": spreads}
        scale = weights.rsqrt()
        return {"weights": surplus * scale, "means": means * scale, "variances": spreads * scale}

    def _cell_weights(self, weights: Tensor, positions: Tensor | None) -> Tensor:
        """(B, T, C): each row's weight in the cells that hold it, in the order of `Recipe.cells`."""
        levels = []
        for down, across in self.options.pyramid:
            if down * across == 1:
                levels.append(weights[..., None])
                continue
            assert positions is not None
            # A position of exactly 1 belongs to the last cell.
            x = (positions[..., 0] * across).long().clamp(0, across - 1)
            y = (positions[..., 1] * down).long().clamp(0, down - 1)
            inside = (y * across + x)[..., None] == torch.arange(down * across, device=weights.device)
            levels.append(weights[..., None] * inside)
        return torch.cat(levels, dim=-1)

    def _components_normalised(self, cells: Tensor) -> Tensor:
        components = cells.shape[2] // sum(self.widths)
        flat_parts = cells.split([components * width for width in self.widths], dim=2)
        parts = [part.unflatten(2, (components, w)) for part, w in zip(flat_parts, self.widths, strict=True)]
        lengths = torch.linalg.vector_norm(torch.cat(parts, dim=3), dim=3, keepdim=True)
        # A component at the level of rounding errors must not be blown up to length 1.
        lengths = torch.where(lengths > NEGLIGIBLE * lengths.amax(dim=2, keepdim=True), lengths, math.inf)
        return torch.cat([(part / lengths).flatten(2) for part in parts], dim=2)


def signed_power(values: Tensor, power: float) -> Tensor:
    """sign(x) |x|^power.

    Its slope at zero is infinite. So an entry that is zero, or only rounding beside the largest along the
    last axis, keeps its value and passes no gradient back.
    """
    sizes = values.abs()
    if not values.requires_grad:
        return sizes.pow(power).copysign(values)
    limits = torch.finfo(values.dtype)
    fixed = sizes.detach()
    negligible = fixed <= limits.eps * fixed.amax(dim=-1, keepdim=True)
    return values.sign() * torch.where(negligible, fixed, sizes).clamp_min(limits.tiny).pow(power)


def normalised(values: Tensor) -> Tensor:
    """At unit length along the last axis. Zeros stay zeros."""
    # Dividing by the largest first keeps the squares in range. It does not change the result or its slope.
    values = _divided(values, values.detach().abs().amax(dim=-1, keepdim=True))
    return _divided(values, torch.linalg.vector_norm(values, dim=-1, keepdim=True))


def _divided(values: Tensor, totals: Tensor) -> Tensor:
    """`values` over `totals`, which are 0 only where the values are."""
    return values / torch.where(totals == 0, 1, totals)
