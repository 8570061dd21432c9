"""The cuda backend. FVCLI_TORCH_DEVICE=cpu runs the same code with no card.

device.py                 the card, its settings and its memory
families.py, vectors.py   the formulas in plain PyTorch, which fvcli.torch uses too
encoder.py, feed.py       batches from files to vectors
scorer.py                 moments and assignments
kernels.py, fit.py        a fit's E step in Triton; fvcli/fit/card.py runs the fit
products.py               kernel, --top and fit-pca
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fvcli.backends.base import Backend
from fvcli.backends.cuda.device import choose_device, is_card
from fvcli.backends.cuda.encoder import CardEncoder
from fvcli.backends.cuda.scorer import CardScorer
from fvcli.backends.products import DOUBLE_PRECISION_REACH, FLOAT64_REACH
from fvcli.backends.vlad import VladScorer
from fvcli.encode.recipe import Recipe
from fvcli.mixture.base import Mixture


@dataclass(frozen=True)
class CudaBackend(Backend):
    device: str = "cuda:0"
    name = "cuda"
    runs_on_workers = False

    @classmethod
    def found(cls, double: bool) -> CudaBackend:
        return cls(double, choose_device())

    @property
    def _reach(self) -> float:
        return DOUBLE_PRECISION_REACH if self.double else FLOAT64_REACH

    def encoder(self, recipe: Recipe) -> CardEncoder:
        vlad = recipe.options.sums_offsets
        scorer = VladScorer(recipe.mixture) if vlad else self.scorer(recipe.mixture, recipe.temperature)
        # A low power magnifies the digits that cancel, as does scaling up a faint component.
        reach = DOUBLE_PRECISION_REACH if recipe.magnifies_errors else self._reach
        return CardEncoder.of(recipe, scorer, self.device, reach)

    def scorer(self, mixture: Mixture, temperature: float = 1.0) -> CardScorer:
        return CardScorer(mixture, temperature, self.device, self._reach)

    def details(self) -> dict[str, str]:
        return {"device": torch.cuda.get_device_name(self.device) if is_card(self.device) else self.device}
