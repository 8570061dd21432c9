"""Fisher vectors and Fisher kernels from sets of local descriptors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"
__all__ = ["FisherVectorEncoder", "GaussianMixture", "load"]

if TYPE_CHECKING:
    from fvcli.loading import load
    from fvcli.sklearn import FisherVectorEncoder, GaussianMixture


def __getattr__(name: str) -> Any:
    # The estimators import scikit-learn, which takes a second: only those who use them pay.
    if name not in __all__:
        raise AttributeError(f"module 'fvcli' has no attribute {name!r}")
    return getattr(import_module("fvcli.loading" if name == "load" else "fvcli.sklearn"), name)
