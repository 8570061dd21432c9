"""Each family's formulas in plain, differentiable PyTorch. mixture/ has them in NumPy, with the reasons.

Rows come as B tiles of T rows, (B, T, D). Each row has a weighted posterior g (B, T, C, K) for each of C
cells and K components. A tile's *sums* (B, C, K, W) are linear in its rows, so the tiles of an item add.
Their last entry is the mass, the sum of g.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fvcli.backends.diagonal import origin_of
from fvcli.mixture import gaussian, poisson
from fvcli.mixture.base import Mixture

Tensors = dict[str, Tensor]
SQRT_2 = math.sqrt(2)


class Family(ABC):
    """It is made from the tensors of `arrays`, and holds what follows from them."""

    def __init__(self, tensors: Tensors, temperature: float) -> None:
        self.weights = tensors["weights"]  # (K,)
        self.means = tensors["means"]  # (K, D)
        self.temperature = temperature
        self._log_weights = self.weights.log()

    @classmethod
    def arrays(cls, mixture: Any, reach: float) -> dict[str, np.ndarray]:
        """All that the formulas need of `mixture`. `reach` is as in backends/diagonal.py."""
        return {"weights": mixture.weights, "means": mixture.means}

    @classmethod
    def step_shapes(cls, tensors: Tensors) -> dict[str, torch.Size]:
        """Of the parameters by which training moves the mixture."""
        return {"weights": tensors["weights"].shape, "means": tensors["means"].shape}

    @classmethod
    def moved(cls, tensors: Tensors, steps: Tensors) -> Tensors:
        """The tensors after those steps. Any steps give a valid mixture, and they have no units."""
        return tensors | {"weights": (tensors["weights"].log() + steps["weights"]).softmax(dim=0)}

    @abstractmethod
    def parameters(self) -> Tensors:
        """As `Mixture.arrays`."""

    @abstractmethod
    def terms(self, x: Tensor) -> Any:
        """What both `log_joint` and `sums` need of the rows."""

    @abstractmethod
    def log_joint(self, terms: Any) -> Tensor:
        """(B, T, K): log(weight x density^(1 / temperature))."""

    def posteriors(self, terms: Any) -> Tensor:
        return self.log_joint(terms).softmax(dim=-1)

    @abstractmethod
    def sums(self, terms: Any, g: Tensor) -> Tensor: ...

    @abstractmethod
    def standard_sums(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """The means part (..., K, D) and the variances part (..., K, V), before dividing by sqrt(w)."""

    @abstractmethod
    def to_gradient(self, means: Tensor, spreads: Tensor) -> tuple[Tensor, Tensor]:
        """Those two parts as derivatives by the parameters."""

    @property
    def row_values(self) -> int:
        """About how many values a row takes while its sums are found, beside its posteriors."""
        return 4 * self.means.shape[1]


class Diagonal(Family):
    """With u = x - origin, the scores and the sums are products with the terms u and u^2.

    That cancels for a tight component far from the origin, so a *far* one is computed from its own mean.
    """

    def __init__(self, tensors: Tensors, temperature: float) -> None:
        super().__init__(tensors, temperature)
        self.deviations = tensors["deviations"].expand_as(self.means)
        self._origin = tensors["origin"]
        self._far = far = tensors["far"]
        self._has_far = far.shape[0] > 0
        # A row's offset from a mean, in deviations, is z = u stretch + shift. A far component sums z itself.
        self._stretches = (1 / self.deviations).index_fill(0, far, 1)
        self._shifts = ((self._origin - self.means) / self.deviations).index_fill(0, far, 0)
        log_peaks = -self.deviations.log().sum(dim=1) - self.means.shape[1] * gaussian.LOG_2PI / 2
        constants = (log_peaks - self._shifts.square().sum(dim=1) / 2) / temperature + self._log_weights
        self._constants = constants
        self._linear = -self._stretches * self._shifts / temperature
        self._square = -self._stretches.square() / (2 * temperature)
        self._far_means = self.means[far]
        self._far_deviations = self.deviations[far]
        self._far_peaks = constants[far]

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")  # such a component is far
    def arrays(cls, mixture: gaussian.Diagonal, reach: float) -> dict[str, np.ndarray]:
        origin = origin_of(mixture)
        reaches = (((mixture.means - origin) / mixture.deviations) ** 2).sum(axis=1)
        own = {"deviations": mixture.deviations, "origin": origin, "far": np.flatnonzero(~(reaches <= reach))}
        return super().arrays(mixture, reach) | own

    @classmethod
    def step_shapes(cls, tensors: Tensors) -> dict[str, torch.Size]:
        return super().step_shapes(tensors) | {"spreads": tensors["deviations"].shape}

    @classmethod
    def moved(cls, tensors: Tensors, steps: Tensors) -> Tensors:
        return super().moved(tensors, steps) | {
            "means": tensors["means"] + tensors["deviations"] * steps["means"],
            "deviations": tensors["deviations"] * steps["spreads"].exp(),
        }

    def parameters(self) -> Tensors:
        return {"weights": self.weights, "means": self.means, "variances": self.deviations.square()}

    def terms(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """u and u^2 (B, T, D), and z (B, T, far components, D). Joining them would copy them all."""
        u = x - self._origin
        return u, u * u, (x[..., None, :] - self._far_means) / self._far_deviations

    def log_joint(self, terms: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        u, u_squared, z = terms
        scores = u @ self._linear.T + u_squared @ self._square.T + self._constants
        if not self._has_far:
            return scores
        direct = self._far_peaks - z.square().sum(dim=-1) / (2 * self.temperature)
        return scores.index_copy(-1, self._far, direct)

    def sums(self, terms: tuple[Tensor, Tensor, Tensor], g: Tensor) -> Tensor:
        u, u_squared, z = terms
        sums = torch.cat(
            [_weighted_sums(g, u), _weighted_sums(g, u_squared), g.sum(dim=1)[..., None]], dim=-1
        )
        if not self._has_far:
            return sums
        g = g.index_select(-1, self._far)[..., None]
        gz = g * z[:, :, None]
        direct = torch.cat([gz.sum(dim=1), (gz * z[:, :, None]).sum(dim=1), g.sum(dim=1)], dim=-1)
        return sums.index_copy(-2, self._far, direct)

    def standard_moments(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """The sums of g z and of g z^2, each (..., K, D)."""
        dims = self.means.shape[1]
        y = sums[..., :dims] * self._stretches
        z = y + sums[..., -1:] * self._shifts
        return z, sums[..., dims:-1] * self._stretches.square() + self._shifts * (y + z)

    def standard_sums(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        z, z_squared = self.standard_moments(sums)
        return z, (z_squared - sums[..., -1:]) / SQRT_2

    def to_gradient(self, means: Tensor, spreads: Tensor) -> tuple[Tensor, Tensor]:
        return means / self.deviations, spreads * SQRT_2 / self.deviations

    @property
    def row_values(self) -> int:
        return super().row_values + 3 * self._far_means.numel()


class Spherical(Diagonal):
    @classmethod
    def arrays(cls, mixture: gaussian.Diagonal, reach: float) -> dict[str, np.ndarray]:
        return super().arrays(mixture, reach) | {"deviations": mixture.deviations[:, :1]}

    def standard_sums(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        means, spreads = super().standard_sums(sums)
        return means, spreads.sum(dim=-1, keepdim=True) / math.sqrt(self.means.shape[1])

    def to_gradient(self, means: Tensor, spreads: Tensor) -> tuple[Tensor, Tensor]:
        return means / self.deviations, spreads * math.sqrt(2 * self.means.shape[1]) / self.deviations[:, :1]


class Full(Family):
    """Every row is put in every component's standard units, z = S^(-1/2) (x - mean), so nothing cancels."""

    def __init__(self, tensors: Tensors, temperature: float) -> None:
        super().__init__(tensors, temperature)
        self._whiteners = tensors["whiteners"]  # (K, D, D): S^(-1/2)
        self._peaks = tensors["log_peaks"] / temperature + self._log_weights
        self._row, self._column = tensors["upper"].unbind()  # of each entry of the variances part
        self._on_diagonal = (self._row == self._column).to(self.means.dtype)
        # An entry off the diagonal stands for two, so it gets sqrt(2). All are then divided by that.
        self._entry_scales = 1 + self._on_diagonal * (1 / SQRT_2 - 1)

    @classmethod
    def arrays(cls, mixture: gaussian.Full, reach: float) -> dict[str, np.ndarray]:
        return super().arrays(mixture, reach) | {
            "whiteners": mixture.whitener,
            "log_peaks": mixture.log_peaks,
            "deviations": np.sqrt(mixture.covariances.diagonal(axis1=1, axis2=2)),
            "upper": np.stack(np.triu_indices(mixture.dims)),
        }

    @classmethod
    def step_shapes(cls, tensors: Tensors) -> dict[str, torch.Size]:
        return super().step_shapes(tensors) | {"spreads": tensors["whiteners"].shape}

    @classmethod
    def moved(cls, tensors: Tensors, steps: Tensors) -> Tensors:
        # The exponential E of a symmetric matrix keeps E W E symmetric and positive definite.
        symmetric = (steps["spreads"] + steps["spreads"].mT) / 2
        factors = torch.linalg.matrix_exp(-symmetric / 2)
        return super().moved(tensors, steps) | {
            "means": tensors["means"] + tensors["deviations"] * steps["means"],
            "whiteners": factors @ tensors["whiteners"] @ factors,
            "log_peaks": tensors["log_peaks"] - symmetric.diagonal(dim1=1, dim2=2).sum(dim=1),
        }

    def parameters(self) -> Tensors:
        roots = torch.linalg.inv(self._whiteners)
        return {"weights": self.weights, "means": self.means, "covariances": roots @ roots.mT}

    def terms(self, x: Tensor) -> Tensor:
        """z (B, T, K, D)."""
        return torch.einsum("kde,btke->btkd", self._whiteners, x[..., None, :] - self.means)

    def log_joint(self, terms: Tensor) -> Tensor:
        return self._peaks - terms.square().sum(dim=-1) / (2 * self.temperature)

    def sums(self, terms: Tensor, g: Tensor) -> Tensor:
        gz = g[..., None] * terms[:, :, None]
        products = torch.einsum("btckd,btke->bckde", gz, terms)[..., self._row, self._column]
        return torch.cat([gz.sum(dim=1), products, g.sum(dim=1)[..., None]], dim=-1)

    def standard_sums(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        dims = self.means.shape[1]
        excess = sums[..., dims:-1] - sums[..., -1:] * self._on_diagonal  # of g (z z' - 1)
        return sums[..., :dims], excess * self._entry_scales

    def to_gradient(self, means: Tensor, spreads: Tensor) -> tuple[Tensor, Tensor]:
        row, column = self._row, self._column
        excess = means.new_zeros((*means.shape, means.shape[-1]))
        excess[..., row, column] = spreads / self._entry_scales
        excess[..., column, row] = spreads / self._entry_scales
        slope = self._whiteners @ excess
        by_root = (slope[..., row, column] + slope[..., column, row]) * (1 - self._on_diagonal / 2)
        return (self._whiteners @ means[..., None])[..., 0], by_root

    @property
    def row_values(self) -> int:
        return 4 * self.means.numel()


class Poisson(Family):
    """The means are the rates. A rate of 0 has no score, and training leaves it at 0."""

    def __init__(self, tensors: Tensors, temperature: float) -> None:
        super().__init__(tensors, temperature)
        rates = self.means.clamp_min(torch.finfo(self.means.dtype).tiny)
        self._precisions = torch.where(self.means > 0, rates, math.inf).rsqrt()
        constants = self._log_weights - self.means.sum(dim=1) / temperature
        self._coefficients = torch.cat([rates.log() / temperature, constants[:, None]], dim=1)

    @classmethod
    def moved(cls, tensors: Tensors, steps: Tensors) -> Tensors:
        return super().moved(tensors, steps) | {"means": tensors["means"] * steps["means"].exp()}

    def parameters(self) -> Tensors:
        return {"weights": self.weights, "rates": self.means}

    def terms(self, x: Tensor) -> Tensor:
        return torch.cat([x, torch.ones_like(x[..., :1])], dim=-1)

    def log_joint(self, terms: Tensor) -> Tensor:
        log_factorials = torch.lgamma(terms[..., :-1] + 1).sum(dim=-1, keepdim=True)
        return terms @ self._coefficients.T - log_factorials / self.temperature

    def posteriors(self, terms: Tensor) -> Tensor:
        return (terms @ self._coefficients.T).softmax(dim=-1)  # the factorials are the same for all

    def sums(self, terms: Tensor, g: Tensor) -> Tensor:
        return _weighted_sums(g, terms)

    def standard_sums(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        means = (sums[..., :-1] - sums[..., -1:] * self.means) * self._precisions
        return means, means[..., :0]

    def to_gradient(self, means: Tensor, spreads: Tensor) -> tuple[Tensor, Tensor]:
        return means * self._precisions, spreads


class Nearest(Family):
    """VLAD: each row goes wholly to its nearest mean, and its offset from that mean is summed."""

    def __init__(self, tensors: Tensors, temperature: float) -> None:
        super().__init__(tensors, temperature)
        # The nearest mean m has the highest x . m - m . m / 2. Centring keeps that from cancelling.
        self._centre = self.means.mean(dim=0)
        self._centred = self.means - self._centre
        self._half_squares = self._centred.square().sum(dim=1) / 2
        self._numbers = torch.arange(self.means.shape[0], device=self.means.device)

    @classmethod
    def step_shapes(cls, tensors: Tensors) -> dict[str, torch.Size]:
        return {"means": tensors["means"].shape}

    @classmethod
    def moved(cls, tensors: Tensors, steps: Tensors) -> Tensors:
        # Centres alone have no deviations, so the unit is their own spread.
        unit = tensors["means"].var(dim=0, correction=0).mean().sqrt()
        return tensors | {"means": tensors["means"] + torch.where(unit > 0, unit, 1) * steps["means"]}

    def parameters(self) -> Tensors:
        return {"means": self.means}

    def terms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's nearest mean (B, T), and its offset with a 1 after it (B, T, D + 1)."""
        nearest = ((x - self._centre) @ self._centred.T - self._half_squares).argmax(dim=-1)
        return nearest, torch.cat([x - self.means[nearest], torch.ones_like(x[..., :1])], dim=-1)

    def log_joint(self, terms: tuple[Tensor, Tensor]) -> Tensor:
        return self.posteriors(terms).log()

    def posteriors(self, terms: tuple[Tensor, Tensor]) -> Tensor:
        return (terms[0][..., None] == self._numbers).to(self.means.dtype)

    def sums(self, terms: tuple[Tensor, Tensor], g: Tensor) -> Tensor:
        return _weighted_sums(g, terms[1])

    def standard_sums(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        return sums[..., :-1], sums[..., :0]

    def to_gradient(self, means: Tensor, spreads: Tensor) -> tuple[Tensor, Tensor]:
        return means, spreads


def _weighted_sums(g: Tensor, terms: Tensor) -> Tensor:
    """(B, C, K, W), from g (B, T, C, K) and terms (B, T, W), as one batched product."""
    return (g.flatten(2).mT @ terms).unflatten(1, g.shape[2:])


def family_of(mixture: Mixture) -> type[Family]:
    families: dict[str, type[Family]] = {
        gaussian.Diagonal.name: Diagonal,
        gaussian.Spherical.name: Spherical,
        gaussian.Full.name: Full,
        poisson.Poisson.name: Poisson,
    }
    return families[mixture.name]
