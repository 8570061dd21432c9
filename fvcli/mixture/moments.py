"""Mergeable moments: what is kept of a block of rows, and how two blocks add."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import TypeVar

import numpy as np

from fvcli.batch import Rows
from fvcli.errors import FvError

Addable = TypeVar("Addable")


@dataclass(frozen=True)
class Moments:
    """Per component, in float64. Scatter is about the component's own mean, so adding cancels nothing."""

    mass: np.ndarray  # (K,) total posterior
    mean: np.ndarray  # (K, D)
    scatter: np.ndarray  # (K, D), or (K, D, D) when full
    rows: int = 0
    log_likelihood: float = 0.0
    model: str = ""  # the fingerprint of the mixture that gave the posteriors

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")  # whoever estimates from them reports it
    def of(cls, values: np.ndarray, posteriors: np.ndarray, full: bool) -> Moments:
        """The moments of `values` (N, D) under `posteriors` (N, K), by two passes in float64."""
        components = posteriors.shape[1]
        dims = values.shape[1]
        mass = posteriors.sum(axis=0, dtype=np.float64)
        mean = np.zeros((components, dims))
        scatter = np.zeros((components, dims, dims) if full else (components, dims))
        for k in np.flatnonzero(mass):
            members = np.flatnonzero(posteriors[:, k])
            share = posteriors[members, k].astype(np.float64)
            offsets = values[members].astype(np.float64, copy=False)
            # Measuring from one of the rows makes a constant column's scatter exactly zero.
            origin = offsets[share.argmax()].copy()
            offsets -= origin
            shift = share @ offsets / mass[k]
            offsets -= shift
            offsets *= np.sqrt(share)[:, None]
            mean[k] = origin + shift
            scatter[k] = offsets.T @ offsets if full else np.einsum("nd,nd->d", offsets, offsets)
        return cls(mass, mean, scatter, len(values))

    @classmethod
    def of_rows(cls, rows: Rows, full: bool) -> Moments:
        """The moments of `rows` as one component."""
        weights = np.ones(len(rows.values)) if rows.weights is None else rows.weights
        return cls.of(rows.values, weights[:, None], full)

    @classmethod
    def about(cls, anchors: np.ndarray, mass: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> Moments:
        """From the sums of g (x - anchor) and of g (x - anchor)^2, each (K, D).

        The mean lies shift = sums / mass from the anchor, and the scatter about it is less by mass shift^2.
        Rounding can take that difference below zero.
        """
        shift = sums / np.where(mass > 0, mass, 1)[:, None]
        return cls(mass, anchors + shift, np.maximum(squares - shift * sums, 0))

    @property
    def full(self) -> bool:
        return self.scatter.ndim > self.mean.ndim

    @property
    def diagonal(self) -> np.ndarray:
        """(K, D): each dimension's own scatter."""
        return self.scatter.diagonal(axis1=1, axis2=2) if self.full else self.scatter

    def per_mass(self, array: np.ndarray) -> np.ndarray:
        """`array` (K, ...) divided by each component's mass."""
        return array / self.mass.reshape(-1, *[1] * (array.ndim - 1))

    def scaled(self, factor: float) -> Moments:
        """As if every row's weight were multiplied by `factor`."""
        return replace(
            self,
            mass=self.mass * factor,
            scatter=self.scatter * factor,
            log_likelihood=self.log_likelihood * factor,
        )

    def __add__(self, other: Moments) -> Moments:
        """With masses a and b, and `gap` between the means, the joint mean is b / (a + b) of the way across.

        About it, the two scatters grow by a b / (a + b) gap^2 together. Every term is positive.
        """
        if self.model != other.model:
            raise FvError(f"moments under model {self.model} do not add to those under {other.model}")
        mass = self.mass + other.mass
        share = other.mass / np.where(mass > 0, mass, 1)
        gap = other.mean - self.mean
        weighted = gap * np.sqrt(self.mass * share)[:, None]
        scatter = weighted[:, :, None] * weighted[:, None, :] if self.full else weighted * weighted
        scatter += self.scatter
        scatter += other.scatter
        mean = self.mean + gap * share[:, None]
        empty = self.mass == 0  # such a mean is arbitrary, and must not round the other one
        mean[empty] = other.mean[empty]
        likelihood = self.log_likelihood + other.log_likelihood
        return Moments(mass, mean, scatter, self.rows + other.rows, likelihood, self.model)


def total(parts: Iterable[Addable]) -> Addable:
    """The sum, in the order given."""
    return reduce(add, parts)
