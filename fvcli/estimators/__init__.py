"""The scikit-learn face: thin estimators over the same code as the command line."""

from fvcli.estimators.encoder import FisherVectorEncoder
from fvcli.estimators.mixture import GaussianMixture

__all__ = ["FisherVectorEncoder", "GaussianMixture"]
