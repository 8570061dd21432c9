"""Who computes one block: NumPy, the C kernel or a GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from importlib.util import find_spec

import numpy as np

from fvcli.backends.blas import BlasScorer
from fvcli.backends.scorer import Scorer, in_float32_range
from fvcli.core.gaussian import Diagonal
from fvcli.core.mixture import Mixture
from fvcli.core.moments import Rows
from fvcli.core.options import BACKENDS, PRECISIONS, require_choice
from fvcli.errors import FvError


@dataclass(frozen=True)
class Backend:
    """The numpy backend, and the interface of the others."""

    double: bool = False
    name = "numpy"

    def scorer(self, mixture: Mixture, temperature: float = 1.0) -> Scorer:
        """What computes under `mixture`, with posteriors that follow w p(x)^(1 / temperature)."""
        if isinstance(mixture, Diagonal):
            return self.diagonal_scorer(mixture, temperature)
        return Scorer(mixture, temperature)

    def diagonal_scorer(self, mixture: Diagonal, temperature: float) -> Scorer:
        float32 = not self.double and in_float32_range(mixture)
        return BlasScorer(mixture, temperature, float32=float32, precise=self.double)

    def dot_products(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
        np.matmul(left, right.T, out=out)

    def in_double(self) -> Backend:
        return replace(self, double=True)

    def details(self) -> dict[str, str]:
        return {}

    def cache_room(self, memory: int) -> int:
        """The bytes of rows that may be kept between iterations, given `memory` on the host."""
        return memory

    def keep(self, rows: Rows) -> Rows:
        """`rows` in the form in which they wait for the next iteration."""
        return rows


def choose_backend(name: str = "auto", precision: str = "auto") -> Backend:
    require_choice("backend", name, BACKENDS)
    require_choice("precision", precision, PRECISIONS)
    double, built = precision == "double", find_spec("fvcli.backends._kernel") is not None
    if name == "cuda":
        if not (find_spec("torch") and find_spec("triton")):
            raise FvError("--backend cuda needs PyTorch and Triton", "Install fvcli with its `gpu` extra.")
        from fvcli.backends.cuda import CudaBackend, require_gpu

        require_gpu()
        return CudaBackend(double)
    if name == "native" and not built:
        raise FvError("the native kernel was not built", "Install fvcli again with a C compiler present.")
    if name == "numpy" or not built:
        return Backend(double)
    from fvcli.backends.native import NativeBackend

    return NativeBackend(double)
