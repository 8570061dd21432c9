"""scikit-learn's conventions, in fvcli's terms."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from joblib import effective_n_jobs
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from fvcli.backends import choose_backend
from fvcli.engine.executor import Machine
from fvcli.fit.options import FIT_OPTIONS, FitOptions
from fvcli.fit.run import Fit
from fvcli.io.containers import close_all
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.files import Files
from fvcli.io.write.publish import Output
from fvcli.mixture.model import Model

RandomState = int | np.random.RandomState | None
Path = str | os.PathLike[str]
# scikit-learn's name for each fit option.
PARAMETERS = {name: declared.metadata["parameter"] or name for name, declared in FIT_OPTIONS.items()}


def fit_options(estimator: BaseEstimator) -> FitOptions:
    """From those of its parameters that are fit options."""
    own = estimator.get_params(deep=False)
    given = {name: own[parameter] for name, parameter in PARAMETERS.items() if parameter in own}
    given["seed"] = _seed_of(given["seed"])
    return FitOptions(**given)


def fit_parameters(options: dict[str, Any]) -> dict[str, Any]:
    return {PARAMETERS[name]: value for name, value in options.items()}


def _seed_of(random_state: RandomState) -> int:
    """A number is the command line's --seed."""
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


def machine_for(n_jobs: int | None, backend: str = "auto", precision: str = "auto") -> Machine:
    """None is one thread, unless a joblib context says otherwise. -1 is every core, and -2 all but one."""
    return Machine(threads=effective_n_jobs(n_jobs), backend=choose_backend(backend, precision))


def fit_model(catalog: Catalog, options: FitOptions, init: Model | None, machine: Machine) -> Model:
    model = Fit.of(catalog, options, init, machine).run()
    if not model.report["converged"] and options.max_iter != 0:
        message = f"EM did not converge in {model.report['iterations']} iterations. Raise max_iter or tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return model


def model_output(path: Path, model: Model) -> Output:
    output = Output(os.fspath(path), kind="estimate" if model.classes else "mixture")
    output.check_replaceable()
    return output


@contextmanager
def reading_files() -> Iterator[Files]:
    try:
        yield Files()
    finally:
        close_all()  # so that the caller can open them too
