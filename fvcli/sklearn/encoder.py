"""fit-gmm and encode as one scikit-learn transformer."""

from __future__ import annotations

import os
from collections.abc import Sequence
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
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.items import Item
from fvcli.mixture.file import SavedRecipe, load_model, load_recipe, save_model
from fvcli.sklearn.conventions import (
    Path,
    RandomState,
    fit_model,
    machine_for,
    model_output,
    reading_files,
    seed_of,
)


class FisherVectorEncoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Turns a list of (N, D) arrays into one Fisher vector each.

    The parameters are the options of `fvcli fit-gmm` and `fvcli encode`; None leaves one to its
    default or to the preset. The empirical information comes from the descriptors given to `fit`.
    A pyramid or positions take feature maps, each (H, W, D).
    """

    def __init__(
        self,
        n_components: int = 64,
        *,
        covariance_type: str = "diag",
        root: bool = False,
        pca: int | None = None,
        whiten: bool = False,
        positions: bool = False,
        sample: int | None = None,
        sample_per_item: int | None = None,
        n_init: int | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        variance_floor: float = FitOptions.floor,
        random_state: RandomState = 0,
        preset: str = DEFAULT_PRESET,
        parts: str | Sequence[str] | None = None,
        information: str | None = None,
        diagonal: bool = False,
        temperature: float | None = None,
        pool: str | None = None,
        power: float | None = None,
        norm: str | None = None,
        pyramid: str | None = None,
        backend: str = "auto",
        precision: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.root = root
        self.pca = pca
        self.whiten = whiten
        self.positions = positions
        self.sample = sample
        self.sample_per_item = sample_per_item
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.variance_floor = variance_floor
        self.random_state = random_state
        self.preset = preset
        self.parts = parts
        self.information = information
        self.diagonal = diagonal
        self.temperature = temperature
        self.pool = pool
        self.power = power
        self.norm = norm
        self.pyramid = pyramid
        self.backend = backend
        self.precision = precision
        self.n_jobs = n_jobs

    def fit(self, X: Sequence[ArrayLike], y: object = None) -> FisherVectorEncoder:
        options = FitOptions(
            components=self.n_components,
            covariance=self.covariance_type,
            root=self.root,
            pca=self.pca,
            whiten=self.whiten,
            positions=self.positions,
            sample=self.sample,
            sample_per_item=self.sample_per_item,
            seed=seed_of(self.random_state),
            restarts=self.n_init,
            max_iter=self.max_iter,
            tol=self.tol,
            floor=self.variance_floor,
        )
        vector = self._options()  # a wrong option should not wait for the fit
        catalog = _catalog(X)
        self.model_ = fit_model(catalog, options, None, self._machine())
        reference = catalog if vector.information == "empirical" else None
        self._last_recipe = with_information(Recipe(self.model_, vector), reference, self._machine())
        return self

    def transform(self, X: Sequence[ArrayLike]) -> np.ndarray:
        check_is_fitted(self)
        catalog = _catalog(X)
        machine = self._machine()
        encoder = Encoder.for_recipe(self._recipe(), machine)
        encoder.check(catalog)
        blocks = encoder.blocks(catalog, catalog.items)
        return np.concatenate([vectors for _, vectors in encoder.vectors(catalog, blocks, machine)])

    def save(self, path: Path) -> None:
        """Write the model file that `fvcli encode -m` takes, with the vector options that `load` restores."""
        check_is_fitted(self)
        recipe = self._recipe()
        changed = {name: value for name, value in self._vector_parameters().items() if value}
        if changed["preset"] == DEFAULT_PRESET:
            del changed["preset"]
        saved = SavedRecipe(changed, recipe.whitener, recipe.reference)
        save_model(model_output(path, self.model_), self.model_, saved)

    @classmethod
    def load(cls, path: Path, **parameters: Any) -> FisherVectorEncoder:
        """An encoder for any model that `fvcli encode -m` takes.

        `parameters` override the vector options that were saved, and a `preset` replaces them all.
        """
        with reading_files() as files:
            model = load_model(files, os.fspath(path))
            saved = load_recipe(files, os.fspath(path))
        settled = model.settled_options()
        components = settled.pop("components")
        covariance = settled.pop("covariance")
        kept = {} if "preset" in parameters else saved.options
        encoder = cls(components, covariance_type=covariance, **settled, **(kept | parameters))
        encoder.model_ = model
        encoder._last_recipe = Recipe(model, vector_options(**saved.options), saved.whitener, saved.reference)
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


def _catalog(X: Sequence[ArrayLike]) -> Catalog:
    if isinstance(X, np.ndarray) and X.ndim == 2:
        raise FvError("X is one 2-D array", "Give a list with an (N, D) array for each item.")
    # OpenCV gives None for an image with no keypoints.
    return Catalog([Item.in_memory(str(i), np.asarray([] if x is None else x)) for i, x in enumerate(X)])
