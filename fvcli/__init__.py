"""Fisher vectors and Fisher kernels from sets of local descriptors."""

from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = ["FisherVectorEncoder", "GaussianMixture"]

if TYPE_CHECKING:
    from fvcli.sklearn import FisherVectorEncoder, GaussianMixture


def __getattr__(name: str) -> type:
    # The estimators import scikit-learn, which takes a second: only those who use them pay.
    if name not in __all__:
        raise AttributeError(f"module 'fvcli' has no attribute {name!r}")
    from fvcli import sklearn

    return getattr(sklearn, name)
