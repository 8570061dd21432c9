"""The numpy backend, which is also the interface of the others."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fvcli.backends.diagonal import CHECKED_REACH, in_float32_range, near_origin
from fvcli.backends.encoder import BatchEncoder
from fvcli.backends.full import full_scorer
from fvcli.backends.products import DOUBLE_PRECISION_REACH, ProductScorer
from fvcli.backends.scorer import Scorer
from fvcli.backends.vlad import VladScorer
from fvcli.batch import Rows
from fvcli.encode.recipe import Recipe
from fvcli.mixture.base import Mixture
from fvcli.mixture.gaussian import Diagonal, Full
from fvcli.mixture.preprocess import Preprocess


@dataclass(frozen=True)
class Backend:
    double: bool = False
    name = "numpy"
    runs_on_workers = True  # whether its scorers can be sent to a cluster
    device = "cpu"  # as PyTorch names it: where extract runs a network

    def encoder(self, recipe: Recipe) -> BatchEncoder:
        """What turns batches of raw rows into vectors. It owns their size and their preprocessing."""
        if recipe.options.sums_offsets:
            return BatchEncoder(recipe, VladScorer(recipe.mixture), self.double)
        backend = self.in_double() if recipe.magnifies_errors else self
        scorer = backend.scorer(recipe.mixture, recipe.temperature)
        return BatchEncoder(recipe, scorer, double=not scorer.approximate)

    def scorer(self, mixture: Mixture, temperature: float = 1.0) -> Scorer:
        """What computes under `mixture`, with posteriors that follow w p(x)^(1 / temperature)."""
        if isinstance(mixture, Diagonal):
            return self.diagonal_scorer(mixture, temperature)
        if isinstance(mixture, Full):
            return full_scorer(mixture, temperature, double=self.double)
        return Scorer(mixture, temperature)

    def diagonal_scorer(self, mixture: Diagonal, temperature: float) -> Scorer:
        if self.double:
            return ProductScorer(mixture, temperature, float32=False, reach=DOUBLE_PRECISION_REACH)
        float32 = in_float32_range(mixture) and near_origin(mixture, temperature, CHECKED_REACH)
        return ProductScorer(mixture, temperature, float32=float32)

    def log_density(self, mixture: Mixture) -> Callable[[np.ndarray], np.ndarray]:
        """What gives the log-likelihoods (N,) of rows (N, D), in float64."""
        scorer = self.scorer(mixture).in_float64
        return lambda values: scorer.soft_assign(values)[1]

    def prepare(self, preprocess: Preprocess, rows: Rows, double: bool = False) -> Rows:
        """The rows after `preprocess`."""
        return preprocess.apply(rows, double)

    def in_double(self) -> Backend:
        return replace(self, double=True)

    def details(self) -> dict[str, str]:
        """What `fvcli info` says of it."""
        return {}
