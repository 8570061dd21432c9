"""The C kernel. Rows are (N, D) in float32, float64, float16 or uint8, and weights (N,) in float64.

Weights count relative to their mean, within each span. Likelihoods are base-2 logarithms, less the layout's
`reference`. A row that is not finite makes a likelihood, or an error, that is not finite.
"""

import numpy as np

from fvcli.backends.layout import Layout, Steps
from fvcli.backends.scorer import FusedOptions

def instruction_sets() -> list[str]:
    """Those that this processor runs, fastest first."""

def prepare(steps: Steps, values: np.ndarray, *, out: np.ndarray) -> bool:
    """Fills `out` (N, D), in float32, and returns whether all of it is finite."""

def accumulate(
    layout: Layout,
    values: np.ndarray,
    weights: np.ndarray | None,
    *,
    tolerance: float,
    mass: np.ndarray,
    sums: np.ndarray,
) -> float:
    """Fills `mass` (K,) and `sums` (K, 2, D), in float64, and returns the rows' likelihood."""

def encode(
    layout: Layout,
    values: np.ndarray,
    weights: np.ndarray | None,
    offsets: np.ndarray,
    options: FusedOptions,
    *,
    steps: Steps | None,
    tolerance: float,
    rounded: bool,
    improved: bool,
    vectors: np.ndarray,
    errors: np.ndarray,
) -> None:
    """Fills `vectors` and `errors`, in float32, for spans between int64 `offsets`: see kernel_finish.h."""

def assign(
    layout: Layout,
    values: np.ndarray,
    *,
    components: np.ndarray,
    posteriors: np.ndarray,
    likelihoods: np.ndarray,
) -> None:
    """Fills the three (N,) arrays, of int64, float64 and float64."""
