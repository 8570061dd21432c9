"""`fvcli.load`: a file's pipeline, for arrays and images in a Python program."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from joblib import effective_n_jobs

from fvcli.backends import choose_backend
from fvcli.encode.run import check, vector_pieces
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.io.read.catalog import Catalog
from fvcli.io.write.publish import Output
from fvcli.learn.head import Head
from fvcli.pipeline import Pipeline
from fvcli.upstream import Inputs, stored_arrays

if TYPE_CHECKING:
    from fvcli.extract.extraction import Extraction

Path = str | os.PathLike[str]
Items = Sequence[Any] | np.ndarray  # paths of images, arrays of descriptors, or one matrix of vectors
Weights = Sequence[np.ndarray] | None


def load(
    path: Path,
    *,
    network: Path | None = None,
    backend: str = "auto",
    precision: str = "auto",
    n_jobs: int | None = -1,
) -> LoadedPipeline:
    """The pipeline that a model, vectors, codes, a PCA, a classifier or a regressor holds.

    Parameters
    ----------
    path : the file. A PCA's projection is read from it on each call, so it must stay where it is.
    network : the folder in which the file's network is now.
    backend, precision : as the commands' options.
    n_jobs : the threads, with joblib's meanings. The default is every core.
    """
    machine = Machine(threads=effective_n_jobs(n_jobs), backend=choose_backend(backend, precision))
    with _job(machine) as job:
        pipeline = Pipeline.load(job.files, os.fspath(path))
    return LoadedPipeline(pipeline, machine, {"network": os.fspath(network)} if network else {})


@dataclass(frozen=True, repr=False)
class LoadedPipeline:
    """Each method takes a list of image paths, or of arrays of descriptors, or one matrix of vectors.

    `weights` has an array for each item, if the pipeline was made with --weights.
    """

    pipeline: Pipeline
    machine: Machine
    describing: dict[str, Any]

    def __repr__(self) -> str:
        return f"fvcli.load({self.pipeline.file!r})"

    @property
    def classes_(self) -> np.ndarray:
        """In the order of the columns of `predict_proba`."""
        return np.array(self._head.classes)

    def transform(self, X: Items, weights: Weights = None) -> np.ndarray:
        """(items, F). Codes come as the unit vectors that they stand for."""
        return self._vectors(X, weights)[0]

    def predict(self, X: Items, weights: Weights = None) -> np.ndarray:
        """(items,): the class, the number, or the log of the relative hazard. An empty item has "" or NaN."""
        head = self._head
        vectors, filled = self._vectors(X, weights)
        return np.where(filled, head.predict(vectors), "" if head.classes else np.nan)

    def predict_proba(self, X: Items, weights: Weights = None) -> np.ndarray:
        """(items, classes), with NaN for an empty item."""
        head = self._head
        if not head.classes:
            raise FvError(f"{self.pipeline.file} is a regressor, which has no classes", "Use predict.")
        vectors, filled = self._vectors(X, weights)
        return np.where(filled[:, None], head.probabilities(vectors), np.nan)

    @property
    def _head(self) -> Head:
        if not self.pipeline.head:
            cause = f"{self.pipeline.file} has no classifier or regressor"
            raise FvError(cause, "Use transform, or make one with fit-classifier or evaluate --save.")
        return self.pipeline.head

    def _vectors(self, X: Items, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        """And whether each item has any rows."""
        pipeline = self.pipeline
        is_matrix = isinstance(X, np.ndarray) and X.ndim == 2
        if is_matrix and pipeline.product and np.shape(X)[1] == pipeline.product.length:
            return np.asarray(X), np.any(X, axis=1)
        pipeline.require_reductions()
        with _job(self.machine) as job:
            encoder = pipeline.encoder(job)
            if not is_matrix:
                items = self._items(job, X, weights)
                check(items, encoder)
                vectors = np.concatenate(list(vector_pieces(items, encoder, self.machine)))
                filled = items.table.get("counts") > 0
            elif pipeline.reductions and np.shape(X)[1] == encoder.recipe.length:
                vectors, filled = np.asarray(X), np.any(X, axis=1)
            else:
                raise FvError("X is one 2-D array", "Give a list with an (N, D) array for each item.")
            for step in pipeline.reductions:
                holding = step.holding([vectors])
                vectors = holding.reduction.from_codes(holding.codes(vectors))
        return vectors, filled

    def _items(self, job: Job, X: Items, weights: Weights) -> Catalog | Extraction:
        rows = self.pipeline.rows
        if isinstance(X, str | os.PathLike) or not len(X):
            raise FvError("X is not a list of items", "Give a list of image paths, or of (N, D) arrays.")
        if isinstance(X[0], str | os.PathLike):
            return Inputs([os.fspath(path) for path in X], describing=self.describing).items(job, rows)
        return stored_arrays(list(X), rows, weights)


@contextmanager
def _job(machine: Machine) -> Iterator[Job]:
    """One that writes nothing. It closes the files that it opens, so that the caller can open them too."""
    with Job(Output(os.devnull, "txt"), machine) as job:
        yield job
