"""fit-gmm and encode as one scikit-learn transformer."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from fvcli.encode.encoder import Encoder
from fvcli.encode.information import with_information
from fvcli.encode.options import CLI_OPTIONS, DEFAULT_PRESET, VectorOptions, vector_options
from fvcli.encode.recipe import Recipe
from fvcli.engine.executor import Machine
from fvcli.errors import FvError
from fvcli.fit.options import FitOptions
from fvcli.fit.outliers import far_names, warn_of_far_items
from fvcli.io.read.catalog import Catalog
from fvcli.io.stages import Stages
from fvcli.mixture.file import SavedRecipe, save_model
from fvcli.pipeline import Pipeline
from fvcli.sklearn.conventions import (
    Path,
    RandomState,
    fit_model,
    fit_options,
    fit_parameters,
    machine_for,
    model_output,
    reading_files,
)
from fvcli.upstream import stored_arrays


# A dataclass writes the __init__ that scikit-learn wants: one that only stores its arguments.
@dataclass(eq=False, repr=False)
class FisherVectorEncoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Turns a list of (N, D) arrays or data frames into one Fisher vector each.

    The parameters are the options of `fvcli fit-gmm` and `fvcli encode`. None leaves one to the data or to
    the preset. Data frames' columns are matched by name.

    Parameters
    ----------
    n_components : int, optional
        By default 64, or a smaller power of two that leaves each component 128 rows.
    covariance_type : {"diag", "spherical", "full"}
    arcsinh : float, optional
        The cofactor c of asinh(x / c), which comes before the other steps.
    root : bool, optional
        Take each row's L1 norm and signed square root. Arrays do not tell that they hold SIFT, so for
        SIFT ask for `root=True, pca=80`.
    pca : int, optional
        Project on this many principal axes.
    whiten : bool
        Scale those axes to unit variance.
    positions : bool
        Append each row's x and y. The items must be feature maps, each (H, W, D).
    sample, sample_per_item : int, optional
        Fit on at most this many rows in all, and of each item.
    n_init : int, optional
        The number of starts, of which the best is kept. By default 1 to 8, by size.
    max_iter : int, optional
        By default 1000.
    tol : float, optional
        Stop when a row has this many nats left to gain. By default it follows the size.
    variance_floor : float
        The least variance, as a share of a typical one.
    random_state : int, RandomState or None
        A number gives the model of that `--seed`.
    preset : str
        Sets the parameters from `parts` to `pyramid`, each of which overrides it.
    parts : str or list of str, optional
        Any of "weights", "means" and "variances".
    information : {"closed-form", "identity", "exact", "empirical"}, optional
        The Fisher information to divide by. The empirical one comes from the items given to `fit`.
    diagonal : bool
        Use only the diagonal of the exact or empirical information.
    temperature : float, optional
        Posteriors follow w p(x)^(1 / temperature).
    pool : {"mean", "sum"}, optional
        Over an item's rows.
    power : float, optional
        The signed power: 0.5 is the square root, and 1 is none.
    norm : {"l2", "intra", "none"}, optional
    pyramid : str, optional
        Spatial cells of feature maps, such as "1x1,3x1".
    backend : {"auto", "native", "numpy", "cuda"}
    precision : {"auto", "double"}
    n_jobs : int, optional
        The number of threads: None is one, -1 every core and -2 all but one.
    """

    n_components: int | None = None
    _: KW_ONLY
    covariance_type: str = "diag"
    arcsinh: float | None = None
    root: bool | None = None
    pca: int | None = None
    whiten: bool = False
    positions: bool = False
    sample: int | None = None
    sample_per_item: int | None = None
    n_init: int | None = None
    max_iter: int | None = None
    tol: float | None = None
    variance_floor: float = FitOptions.floor
    random_state: RandomState = 0
    preset: str = DEFAULT_PRESET
    parts: str | Sequence[str] | None = None
    information: str | None = None
    diagonal: bool = False
    temperature: float | None = None
    pool: str | None = None
    power: float | None = None
    norm: str | None = None
    pyramid: str | None = None
    backend: str = "auto"
    precision: str = "auto"
    n_jobs: int | None = None

    def fit(self, X: Sequence[ArrayLike], y: object = None) -> FisherVectorEncoder:
        options = fit_options(self)
        vector = self._options()  # a wrong option should not wait for the fit
        catalog = _catalog(X, Stages())
        self.model_ = fit_model(catalog, options, None, self._machine())
        reference = catalog if vector.information == "empirical" else None
        self._last_recipe = with_information(Recipe(self.model_, vector), reference, self._machine())
        return self

    def transform(self, X: Sequence[ArrayLike]) -> np.ndarray:
        check_is_fitted(self)
        catalog = _catalog(X, self.model_.stages)
        machine = self._machine()
        encoder = Encoder.for_recipe(self._recipe(), machine)
        encoder.check(catalog)
        warn_of_far_items(far_names(self.model_, catalog.items))
        blocks = encoder.blocks(catalog, catalog.items)
        return np.concatenate([vectors for _, vectors in encoder.vectors(catalog, blocks, machine)])

    def save(self, path: Path) -> None:
        """Write the model file that `fvcli encode -m` takes, with the vector options."""
        check_is_fitted(self)
        recipe = self._recipe()
        changed = {name: value for name, value in self._vector_parameters().items() if value}
        if changed["preset"] == DEFAULT_PRESET:
            del changed["preset"]
        saved = SavedRecipe(changed, recipe.whitener, recipe.reference)
        save_model(model_output(path, self.model_), self.model_, saved)

    @classmethod
    def load(cls, path: Path, **parameters: Any) -> FisherVectorEncoder:
        """An encoder for any file that `fvcli encode -m` takes. It ends at the vectors, before any reduction.

        `parameters` override the vector options that were saved, and a `preset` replaces them all.
        """
        with reading_files() as files:
            pipeline = Pipeline.load(files, os.fspath(path))
        model = replace(pipeline.required_model(), stages=pipeline.rows)
        kept = {} if "preset" in parameters else pipeline.options.typed()
        encoder = cls(**fit_parameters(model.settled_options()), **(kept | parameters))
        encoder.model_ = model
        encoder._last_recipe = Recipe(model, pipeline.options, pipeline.whitener, pipeline.reference)
        return encoder

    @property
    def _n_features_out(self) -> int:
        """From which scikit-learn makes `get_feature_names_out`."""
        return Recipe(self.model_, self._options()).length

    def _machine(self) -> Machine:
        return machine_for(self.n_jobs, self.backend, self.precision)

    def _vector_parameters(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in ("preset", *CLI_OPTIONS)}
        if not (self.parts is None or isinstance(self.parts, str)):
            given["parts"] = ",".join(self.parts)
        return given

    def _options(self) -> VectorOptions:
        return vector_options(**self._vector_parameters())

    def _recipe(self) -> Recipe:
        """The last one, if the options still give it: its information is costly, or rests on fit's X."""
        options = self._options()
        if options != self._last_recipe.options:
            return with_information(Recipe(self.model_, options), None, self._machine())
        return self._last_recipe


def _catalog(X: Sequence[ArrayLike], stored: Stages) -> Catalog:
    if isinstance(X, np.ndarray) and X.ndim == 2:
        raise FvError("X is one 2-D array", "Give a list with an (N, D) array for each item.")
    return stored_arrays(X, stored)
