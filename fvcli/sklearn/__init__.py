"""The scikit-learn face: thin estimators over the same code as the command line."""

from fvcli.sklearn.encoder import FisherVectorEncoder
from fvcli.sklearn.mixture import GaussianMixture

__all__ = ["FisherVectorEncoder", "GaussianMixture"]
